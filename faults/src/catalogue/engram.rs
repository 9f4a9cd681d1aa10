//! Faults in V4.1's Engram.

use dsconform_reference::ModelSettings;
use dsconform_reference::blocks::ngram_hash::NgramHash;
use dsconform_reference::math::sigmoid;

use super::edits::*;

pub(super) const FAULTS: &[Fault] = &[
    fault("engram-skipped", MODEL, "Engram adds nothing to the streams.", "Run it ahead of each of `engram_layer_ids`.")
        .from(&["anthony-chaudhary/fak/issues/13007"])
        .by(&[Edit::Value("engram.added", zeros)]),
    fault(
        "engram-rows-zero-in-prefill",
        MODEL,
        "Engram's rows are fetched for decode steps only, and are zero for the prompt.",
        "Look up the rows of every token.",
    )
    .from(&["ROCm/ATOM/pull/2185"])
    .in_each_call()
    .by(&[Edit::Value("engram.rows", |site, rows| only_if(rows.dim(0)? > 1).and_then(|()| zeros(site, rows)))]),
    fault(
        "engram-history-lost",
        MODEL,
        "Engram hashes the tokens of one forward call alone, with pad tokens in place of the earlier ones.",
        "Keep each sequence's last `engram_max_ngram_size - 1` token ids.",
    )
    .from(&["ROCm/ATOM/pull/2185"])
    .in_each_call()
    .by(&[Edit::State(|start, _| {
        start.tokens.clear();
        Ok(())
    })]),
    fault(
        "engram-history-inherited",
        MODEL,
        "A new sequence's first n-grams reach back into the previous sequence.",
        "Use the pad token before a sequence's start.",
    )
    .from(&["Avarok-Cybersecurity/atlas/issues/1059"])
    .in_each_call()
    .by(&[Edit::State(|start, previous| {
        start.tokens.clone_from(&previous.left.tokens);
        Ok(())
    })]),
    fault(
        "engram-multipliers-in-32-bits",
        MODEL,
        "Engram's hash multipliers are cut to 32 bits.",
        "Hold the multipliers and the products in 64-bit integers.",
    )
    .from(&["Avarok-Cybersecurity/atlas/issues/1059"])
    .by(&[Edit::Model(|model| each_multiplier(model, |own| u64::from(own as u32)))]),
    fault(
        "engram-multipliers-as-doubles",
        MODEL,
        "Engram's hash multipliers pass through float64, which loses bits if there are fewer than 1,024 token classes.",
        "Read the multipliers as integers.",
    )
    .from(&["JustVugg/colibri (read in docs/deepseek-v41.md)"])
    .by(&[Edit::Model(|model| each_multiplier(model, |own| own as f64 as u64))]),
    fault(
        "engram-shard-offset-dropped",
        MODEL,
        "The second of two ranks counts Engram's rows from its own first row, but reads from the start of the whole table.",
        "Add the shard's first row to the offset in the file.",
    )
    .from(&["GFTR-Technology/DeepSeek-V4.1-Flash-vLLM-DGX-Spark-4x-6x (read in docs/boot3-wedge-and-engram-offset.md)"])
    .by(&[Edit::Value("engram.row_ids", |site, ids| {
        let hash = &here(site.layer()?.engram.as_ref())?.hash;
        let first_row = hash.primes.iter().flatten().take(hash.lookups() / 2).sum::<usize>() as f64;
        each(&ids, |id| if id >= first_row { id - first_row } else { id })
    })]),
    fault(
        "engram-hashes-images",
        MODEL,
        "Engram treats the tokens of an image as text.",
        "Add nothing to an image token, and end each n-gram at the nearest one.",
    )
    .by(&[Edit::Model(|model| each_hash(model, |hash| hash.image_token = None))]),
    fault(
        "engram-gate-without-root",
        MODEL,
        "Engram's gate is the sigmoid of the dot product itself.",
        "Take the signed square root of the dot product first.",
    )
    .by(&[Edit::Value("engram.opening", |site, _| each(site.latest("engram.dots")?, sigmoid))]),
];

fn each_hash(model: &mut ModelSettings, edit: impl Fn(&mut NgramHash)) {
    model
        .layers
        .iter_mut()
        .filter_map(|layer| layer.engram.as_mut())
        .for_each(|engram| edit(&mut engram.hash));
}

fn each_multiplier(model: &mut ModelSettings, edit: fn(u64) -> u64) {
    each_hash(model, |hash| hash.multipliers.iter_mut().for_each(|own| *own = edit(*own)));
}
