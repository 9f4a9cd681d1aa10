//! The name and shape of every weight that the blocks read.

use crate::blocks::compressed_attention::CompressedAttention;
use crate::blocks::compressor::Compressor;
use crate::blocks::engram::Engram;
use crate::blocks::mla::{LatentAttention, Sparsity};
use crate::stage::Owner;
use crate::{Attention, FeedForward, LayerSettings, ModelSettings};

/// What a weight is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A matrix `[out, in]` or an embedding table.
    Matrix,
    /// A table too large to hold, of which a token reads a few rows.
    Table,
    /// The weight of a norm.
    Norm,
    /// A bias in the model's type.
    Bias,
    /// A small tensor that published checkpoints keep in float32.
    Wide,
    /// Rows of distinct expert ids, below the given count.
    ExpertIds(usize),
}

/// One weight.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightSpec {
    /// The reference's name for it, such as `layers.3.attn.wq_a`.
    pub name: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// What it is for.
    pub role: Role,
}

/// Every weight of a model, prediction modules included.
pub fn weight_specs(settings: &ModelSettings) -> Vec<WeightSpec> {
    let mut list = List { settings, specs: Vec::new() };
    let d = settings.hidden;
    list.matrix("", "embed", settings.vocabulary, d);
    for (index, layer) in settings.layers.iter().enumerate() {
        list.layer(&format!("layers.{index}."), layer);
    }
    list.head("");
    if !settings.tied_embeddings {
        list.matrix("", "head", settings.vocabulary, d);
    }
    for (depth, layer) in settings.prediction_layers.iter().enumerate() {
        let at = &format!("mtp.{depth}.");
        list.norm(at, "enorm", d);
        list.norm(at, "hnorm", d);
        if settings.hyper_connections.is_some() {
            list.matrix(at, "e_proj", d, d);
            list.matrix(at, "h_proj", d, d);
        } else {
            list.matrix(at, "eh_proj", d, 2 * d);
        }
        list.layer(at, layer);
        list.head(at);
    }
    list.specs
}

struct List<'a> {
    settings: &'a ModelSettings,
    specs: Vec<WeightSpec>,
}

impl List<'_> {
    fn add(&mut self, at: &str, leaf: &str, shape: &[usize], role: Role) {
        self.specs.push(WeightSpec { name: format!("{at}{leaf}"), shape: shape.to_vec(), role });
    }

    fn matrix(&mut self, at: &str, leaf: &str, outputs: usize, inputs: usize) {
        self.add(at, leaf, &[outputs, inputs], Role::Matrix);
    }

    fn affine(&mut self, at: &str, leaf: &str, outputs: usize, inputs: usize, biased: bool) {
        self.matrix(at, leaf, outputs, inputs);
        if biased {
            self.add(at, &format!("{leaf}.bias"), &[outputs], Role::Bias);
        }
    }

    fn norm(&mut self, at: &str, leaf: &str, width: usize) {
        self.add(at, leaf, &[width], Role::Norm);
    }

    fn head(&mut self, at: &str) {
        if !self.settings.has_late_streams() {
            self.hyper(&format!("{at}head_hc."), |streams| streams, 1);
        }
        self.norm(at, "norm", self.settings.hidden);
    }

    fn hyper(&mut self, at: &str, mixes: fn(usize) -> usize, scales: usize) {
        if let Some(hyper) = &self.settings.hyper_connections {
            let mixes = mixes(hyper.streams);
            self.add(at, "projection", &[mixes, hyper.streams * self.settings.hidden], Role::Wide);
            self.add(at, "base", &[mixes], Role::Wide);
            self.add(at, "alpha", &[scales], Role::Wide);
        }
    }

    fn layer(&mut self, at: &str, layer: &LayerSettings) {
        let d = self.settings.hidden;
        if let Some(engram) = &layer.engram {
            self.engram(&format!("{at}engram."), engram);
        }
        for sublayer in ["attn", "ffn"] {
            self.norm(at, &format!("{sublayer}_norm"), d);
            self.hyper(&format!("{at}{sublayer}_hc."), |streams| (2 + streams) * streams, 3);
        }
        match &layer.attention {
            Attention::MultiHead(mha) => {
                self.affine(at, "attn.wq", mha.heads * mha.head_width, d, mha.biased);
                self.affine(at, "attn.wk", mha.key_heads * mha.head_width, d, mha.biased);
                self.affine(at, "attn.wv", mha.key_heads * mha.head_width, d, mha.biased);
                self.affine(at, "attn.wo", d, mha.heads * mha.head_width, mha.biased);
            }
            Attention::Latent(mla) => self.latent_attention(at, mla),
            Attention::Compressed(attention) => self.compressed_attention(at, attention),
        }
        match &layer.feed_forward {
            FeedForward::Dense { width } => self.swiglu(&format!("{at}ffn."), *width),
            FeedForward::Experts(moe) => {
                self.matrix(at, "router.gate", moe.routed, d);
                if moe.hashed {
                    let shape = [self.settings.vocabulary, moe.router.top_k];
                    self.add(at, "router.tid2eid", &shape, Role::ExpertIds(moe.routed));
                } else if moe.biased {
                    self.add(at, "router.bias", &[moe.routed], Role::Wide);
                    if moe.image_token.is_some() {
                        self.add(at, "router.bias_vl", &[moe.routed], Role::Wide);
                    }
                }
                for expert in 0..moe.routed {
                    self.swiglu(&format!("{at}ffn.experts.{expert}."), moe.width);
                }
                if moe.shared > 0 {
                    self.swiglu(&format!("{at}ffn.shared_experts."), moe.shared * moe.width);
                }
            }
        }
    }

    fn engram(&mut self, at: &str, engram: &Engram) {
        let d = self.settings.hidden;
        let n = self.settings.hyper_connections.as_ref().map_or(1, |hyper| hyper.streams);
        self.add(at, "embed", &[engram.rows, engram.row_width], Role::Table);
        self.matrix(at, "wkv", (n + 1) * d, engram.hash.lookups() * engram.row_width);
        self.add(at, "q", &[n, d], Role::Norm);
        self.add(at, "k", &[n, d], Role::Norm);
    }

    fn swiglu(&mut self, at: &str, width: usize) {
        self.matrix(at, "w1", width, self.settings.hidden);
        self.matrix(at, "w3", width, self.settings.hidden);
        self.matrix(at, "w2", self.settings.hidden, width);
    }

    fn latent_attention(&mut self, at: &str, mla: &LatentAttention) {
        let d = self.settings.hidden;
        let queries = mla.heads * mla.query_width();
        if let Some(rank) = mla.query_rank {
            self.affine(at, "attn.wq_a", rank, d, mla.biased);
            self.norm(at, "attn.q_norm", rank);
            self.matrix(at, "attn.wq_b", queries, rank);
        } else {
            self.matrix(at, "attn.wq", queries, d);
        }
        self.affine(at, "attn.wkv_a", mla.kv_lora_rank + mla.rotary.width, d, mla.biased);
        self.norm(at, "attn.kv_norm", mla.kv_lora_rank);
        self.matrix(at, "attn.wkv_b", mla.heads * (mla.qk_nope_head_dim + mla.v_head_dim), mla.kv_lora_rank);
        self.affine(at, "attn.wo", d, mla.heads * mla.v_head_dim, mla.biased);
        if let Sparsity::Indexed(indexer) = &mla.sparsity {
            self.matrix(at, "indexer.wq_b", indexer.heads * indexer.width, mla.query_rank.unwrap_or(d));
            self.matrix(at, "indexer.weights_proj", indexer.heads, d);
            self.matrix(at, "indexer.wk", indexer.width, d);
            self.norm(at, "indexer.k_norm", indexer.width);
            self.add(at, "indexer.k_norm.bias", &[indexer.width], Role::Bias);
        }
    }

    fn compressed_attention(&mut self, at: &str, attention: &CompressedAttention) {
        let d = self.settings.hidden;
        let rank = attention.query_rank;
        let width = attention.head_width;
        let low_rank = attention.output_groups * attention.output_rank;
        self.matrix(at, "attn.wq_a", rank, d);
        self.norm(at, "attn.q_norm", rank);
        self.matrix(at, "attn.wq_b", attention.heads * width, rank);
        self.matrix(at, "attn.wkv", width, d);
        self.norm(at, "attn.kv_norm", width);
        self.add(at, "attn.attn_sink", &[attention.heads], Role::Wide);
        self.matrix(at, "attn.wo_a", low_rank, attention.heads * width / attention.output_groups);
        self.matrix(at, "attn.wo_b", d, low_rank);
        let own_compressor = |width| attention.compressor(width).filter(|_| attention.sharing.is_none());
        if let Some(compressor) = own_compressor(width) {
            self.compressor(&format!("{at}attn.compressor."), &compressor);
        }
        let is_source =
            attention.sharing.as_ref().is_some_and(|shared| Owner::layer_of(at) == Some(shared.source));
        if is_source {
            self.matrix(at, "attn.compressor.wkv", width, d);
            if attention.ratio > 1 {
                self.matrix(at, "attn.compressor.wgate", width, d);
            }
            self.norm(at, "attn.compressor.norm", width);
        }
        if let Some(indexer) = &attention.indexer {
            self.matrix(at, "indexer.wq_b", indexer.heads * indexer.width, rank);
            self.matrix(at, "indexer.weights_proj", indexer.heads, d);
            if let Some(compressor) = own_compressor(indexer.width) {
                self.compressor(&format!("{at}indexer.compressor."), &compressor);
            }
            if is_source {
                self.matrix(at, "indexer.wk", indexer.width, width);
                self.norm(at, "indexer.k_norm", indexer.width);
            }
        }
    }

    fn compressor(&mut self, at: &str, compressor: &Compressor) {
        self.matrix(at, "wkv", compressor.projected_width(), self.settings.hidden);
        self.matrix(at, "wgate", compressor.projected_width(), self.settings.hidden);
        self.add(at, "ape", &[compressor.ratio, compressor.projected_width()], Role::Wide);
        self.norm(at, "norm", compressor.width);
    }
}
