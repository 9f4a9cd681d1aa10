//! Faults in V4.1's attention: its compressor, what its layers share, and the two levels of its selection.

use super::compression::each_layer;
use super::edits::*;

/// Its README lists what llama.cpp's first port of V4.1 left out.
const PORT_NOTES: &str = "patrickbdevaney/deepseek-v4.1-flash-reap-thor (read in llamacpp/README.md)";

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "v41-query-heads-normalised",
        MODEL,
        "V4.1's query heads keep V4's RMS norm.",
        "Apply RoPE directly to the output of `wq_b`.",
    )
    .from(&["ikawrakow/ik_llama.cpp/pull/2455"])
    .by(&[Edit::Model(|model| each_layer(model, |own| own.normalizes_heads = true))]),
    fault(
        "shared-entries-unread",
        MODEL,
        "V4.1's layers without an indexer attend to their sliding window alone.",
        "Attend to the latest KV source's entries too, under the latest indexer's top-k.",
    )
    .from(&["anthony-chaudhary/fak/issues/12896"])
    .by(&[Edit::Value("attn.shared_selection", |_, mask| each(&mask, |_| f64::NEG_INFINITY))]),
    fault(
        "shared-selection-ignored",
        MODEL,
        "V4.1's layers without an indexer attend to every compressed KV entry.",
        "Use the top-k of the latest layer in `index_source_layer_ids`.",
    )
    .from(&[PORT_NOTES])
    .by(&[Edit::Value("attn.shared_selection", |site, _| Ok(site.latest("compressor.visible")?.clone()))]),
    fault(
        "shared-selection-unwritten",
        MODEL,
        "V4.1's layers without an indexer read a list of indices that nothing has written, and so attend to entry 0.",
        "Give those layers the buffer that the latest indexer wrote.",
    )
    .from(&["JustVugg/colibri (read in docs/deepseek-v41.md)"])
    .by(&[Edit::Value("attn.shared_selection", |site, _| {
        each_row(site.latest("compressor.visible")?, |_, row| row.iter_mut().skip(1).for_each(|own| *own = f64::NEG_INFINITY))
    })]),
    fault(
        "candidate-blocks-ignored",
        MODEL,
        "V4.1's later indexers choose among all compressed KV entries.",
        "Confine them to the blocks that `candidate_source_layer_id` picks.",
    )
    .from(&[PORT_NOTES])
    .by(&[Edit::Model(|model| each_layer(model, |own| own.sharing.iter_mut().for_each(|shared| shared.candidates = None)))]),
    fault(
        "newest-block-unpinned",
        MODEL,
        "The candidate block with the newest entry competes like any other, and may be dropped.",
        "Always keep the block of the query's last visible entry.",
    )
    .by(&[Edit::Value("indexer.block_scores", |site, _| Ok(site.latest("indexer.block_maxima")?.clone()))]),
    fault(
        "index-keys-from-rotated-latent",
        MODEL,
        "V4.1's indexer keys are projected from the compressed KV entry after its RoPE.",
        "Project the latent before RoPE, and rotate the key afterwards.",
    )
    .by(&[Edit::Value("indexer.wk.input", |site, _| Ok(site.latest("compressor.entries")?.clone()))]),
    fault(
        "one-gate-for-a-token",
        MODEL,
        "The compressor weights a token by one gate, the mean of its logits, in all channels.",
        "Take a softmax over the block for each channel.",
    )
    .from(&["hw-native-sys/pypto-lib/issues/1238"])
    .by(&[Edit::Value("compressor.wgate", |_, logits| Ok(logits.mean_keepdim(1)?.broadcast_as(logits.shape())?))]),
    fault(
        "open-block-unsaved",
        MODEL,
        "The compressor does not save the tokens of an incomplete block, so the next call pools zeros in their place.",
        "Write the compressor's state in every call, also in a decode step that completes no block.",
    )
    .from(&["local-inference-lab/vllm/pull/926"])
    .in_each_call()
    .by(&[Edit::State(|start, _| {
        let unsaved = std::mem::take(&mut start.compressor.open);
        unsaved.all().map_or(Ok(()), |rows| start.compressor.open.append(&rows.zeros_like()?).map(drop))
    })]),
];
