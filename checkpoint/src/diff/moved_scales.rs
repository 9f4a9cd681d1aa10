//! Tells the weights between which a quantiser has moved scales from damaged ones. See [`crate::channels`].

use std::collections::BTreeMap;

use dsconform_reference::Role;
use rayon::prelude::*;

use super::difference::Difference;
use super::pair::{Pair, Piece};
use crate::error::Result;

/// Measures again, under the factors that explain them better, the `pairs` whose `differences` are violations. Returns how many
/// weights have given up a scale.
pub(super) fn allow_for(pairs: &[Pair], differences: &mut [Difference]) -> Result<usize> {
    let layout = pairs[0].layouts[0];
    let mut takers: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (number, pair) in pairs.iter().enumerate() {
        layout
            .source_of(pair.name())
            .into_iter()
            .for_each(|source| takers.entry(&source.name).or_default().push(number));
    }
    let sources = |role: Role| {
        let of_role = pairs
            .iter()
            .enumerate()
            .filter(move |(_, pair)| pair.weights[0].spec.role == role && pair.piece == Piece::Whole);
        Vec::from_iter(of_role.filter_map(|(number, pair)| Some((number, &takers.get(pair.name())?[..]))))
    };

    // The factors of each norm that has moved. They apply to a matrix that is a source in its turn.
    let mut of_norms = BTreeMap::new();
    for (norm, takers) in sources(Role::Norm) {
        if differences[norm].violation.is_none() {
            continue;
        }
        let [a, b] = [pairs[norm].matrix(0)?.values(), pairs[norm].matrix(1)?.values()];
        let factors = Vec::from_iter(a.iter().zip(&b).map(|(a, b)| if a == b { 1.0 } else { a / b }));
        // A quantiser moves nearly every channel.
        let moved = factors.iter().filter(|&&factor| factor != 1.0).count();
        if 2 * moved < factors.len() || !factors.iter().all(|factor| factor.is_normal()) {
            continue;
        }
        let measure = |&taker: &usize| Ok((taker, pairs[taker].measure(None, Some(factors.clone()))?));
        let again: Vec<_> = takers.par_iter().map(measure).collect::<Result<_>>()?;
        // A taker whose rows have moved too fits neither way, and one that was left out fits only as it was.
        let errors = again
            .iter()
            .map(|(taker, own)| own.squares.relative_error() - differences[*taker].squares.relative_error());
        let deciding =
            errors.zip(takers).filter(|&(_, &taker)| layout.sink_of(pairs[taker].name()).is_none());
        if deciding.map(|(change, _)| if change == 0.0 { 0.0 } else { change.signum() }).sum::<f64>() < 0.0 {
            differences[norm] = Difference::default();
            again.into_iter().for_each(|(taker, own)| differences[taker] = after(own, &pairs[norm]));
            of_norms.insert(pairs[norm].name(), factors);
        }
    }

    let is_suspect = |&(source, _): &(usize, &[usize])| differences[source].violation.is_some();
    let measure = |(source, takers): (usize, &[usize])| {
        let pair = &pairs[source];
        let of_columns =
            layout.source_of(pair.name()).and_then(|norm| of_norms.get(norm.name.as_str())).cloned();
        let [a, b] = [pair.matrix(0)?.rescaled(None, of_columns.clone()), pair.matrix(1)?]
            .map(|matrix| matrix.row_norms());
        let of_rows = Vec::from_iter(
            a.iter().zip(b).map(|(a, b)| Some(b / a).filter(|ratio| ratio.is_normal()).unwrap_or(1.0)),
        );
        let of_taker =
            pairs[takers[0]].measure(None, Some(of_rows.iter().map(|factor| factor.recip()).collect()))?;
        Ok([(source, pair.measure(Some(of_rows), of_columns)?), (takers[0], after(of_taker, pair))])
    };
    let again: Vec<_> =
        sources(Role::Matrix).into_par_iter().filter(is_suspect).map(measure).collect::<Result<_>>()?;
    let mut count = of_norms.len();
    for [(source, of_source), (taker, of_taker)] in again {
        // If the source alone is damaged, its factors make the taker fit worse.
        let fits_better = of_taker.squares.relative_error() < differences[taker].squares.relative_error();
        if fits_better {
            count += 1;
            (differences[source], differences[taker]) = (of_source, of_taker);
        }
    }
    Ok(count)
}

/// Says that `difference` was measured under the factors of `source`.
fn after(difference: Difference, source: &Pair) -> Difference {
    let name = source.stored(1).values.name;
    let violation = difference
        .violation
        .map(|own| format!("{own}, once it has taken up the channel scales that `{name}` has lost"));
    Difference { violation, ..difference }
}
