//! Replicas on threads of their own, which meet at each matrix so that it is read once for all of them.
//!
//! Their choices are frozen, so they ask for the same matrices in the same order.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use dsconform_reference::{Error, Linear, Result, Tensor, Weights};

/// Runs `replica(index, weights)` on `count` threads.
pub(crate) fn in_lockstep<T: Send>(
    weights: &dyn Weights,
    count: usize,
    replica: impl Fn(usize, &dyn Weights) -> anyhow::Result<T> + Sync,
) -> anyhow::Result<Vec<T>> {
    let round = Round { requests: vec![None; count], answers: vec![None; count], closed: None };
    let table = Table { round: Mutex::new(round), changed: Condvar::new() };
    std::thread::scope(|scope| {
        let table = &table;
        let replica = &replica;
        let spawn = |index| {
            scope.spawn(move || {
                let seat = Seat { table, index, weights };
                replica(index, &seat).inspect_err(|error| table.close(format!("{error:#}")))
            })
        };
        let threads = Vec::from_iter((0..count).map(spawn));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

struct Table {
    round: Mutex<Round>,
    changed: Condvar,
}

struct Round {
    /// Each seat's request, once it has arrived: rows to multiply, or nothing more to say.
    requests: Vec<Option<Option<Tensor>>>,
    answers: Vec<Option<Tensor>>,
    /// Why no further round can complete.
    closed: Option<String>,
}

impl Table {
    fn close(&self, reason: String) {
        self.round.lock().unwrap_or_else(PoisonError::into_inner).closed.get_or_insert(reason);
        self.changed.notify_all();
    }
}

struct Seat<'a> {
    table: &'a Table,
    index: usize,
    weights: &'a dyn Weights,
}

/// A replica that leaves, even by a panic, must not keep the others waiting.
impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.table.close("the replicas fell out of step".to_owned());
    }
}

impl Seat<'_> {
    /// Waits for every seat. The last to arrive runs `serve`, which gives an answer for each.
    fn meet(
        &self,
        request: Option<Tensor>,
        serve: impl FnOnce(Vec<Tensor>, usize) -> Result<Vec<Tensor>>,
    ) -> Result<Tensor> {
        let mut round = self.table.round.lock().unwrap_or_else(PoisonError::into_inner);
        round.requests[self.index] = Some(request);
        if round.requests.iter().all(Option::is_some) {
            let requests = round.requests.iter_mut().filter_map(|request| request.take()?).collect();
            round.answers = serve(requests, round.answers.len())?.into_iter().map(Some).collect();
            self.table.changed.notify_all();
        }
        let is_waiting = |round: &mut Round| round.answers[self.index].is_none() && round.closed.is_none();
        let mut round =
            self.table.changed.wait_while(round, is_waiting).unwrap_or_else(PoisonError::into_inner);
        round.answers[self.index].take().ok_or_else(|| Error::Msg(round.closed.clone().unwrap_or_default()))
    }
}

impl Weights for Seat<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.weights.tensor(name)
    }

    fn linear(&self, name: &str) -> Result<Arc<dyn Linear + '_>> {
        Ok(Arc::new(SharedMatrix { seat: self, matrix: self.weights.linear(name)? }))
    }
}

struct SharedMatrix<'a> {
    seat: &'a Seat<'a>,
    matrix: Arc<dyn Linear + 'a>,
}

impl Linear for SharedMatrix<'_> {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.seat.meet(Some(x.clone()), |inputs, seats| {
            self.matrix.apply(&Tensor::cat(&inputs, 0)?)?.chunk(seats, 0)
        })
    }

    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        // One row of a table is not worth a meeting.
        if rows.len() == 1 {
            return self.matrix.rows(rows);
        }
        self.seat.meet(None, |_, seats| Ok(vec![self.matrix.rows(rows)?; seats]))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use dsconform_reference::math::{tensor, values};

    use super::*;

    fn doubling() -> BTreeMap<String, Tensor> {
        BTreeMap::from([("w".to_owned(), tensor(vec![2.0], (1, 1)).unwrap())])
    }

    #[test]
    fn each_replica_gets_its_own_rows_back() {
        let results = in_lockstep(&doubling(), 5, |index, weights| {
            let matrix = weights.linear("w")?;
            let x = tensor(vec![index as f64, 10.0], (2, 1))?;
            Ok(values(&matrix.apply(&matrix.apply(&x)?)?)?)
        });
        assert_eq!(results.unwrap(), Vec::from_iter((0..5).map(|index| vec![4.0 * f64::from(index), 40.0])));
    }

    #[test]
    fn one_failure_ends_them_all_with_its_cause() {
        let result = in_lockstep(&doubling(), 4, |index, weights| {
            anyhow::ensure!(index != 2, "the disk is gone");
            Ok(weights.linear("w")?.apply(&tensor(vec![1.0], (1, 1))?)?)
        });
        assert!(result.unwrap_err().to_string().contains("the disk is gone"));
    }
}
