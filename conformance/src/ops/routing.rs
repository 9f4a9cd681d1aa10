//! `routing/topk`: scoring, grouped top-k and weights, fused.

use anyhow::Context;
use dsconform_judge::ObservedSelection;
use dsconform_reference::blocks::attention::selection_mask;
use dsconform_reference::blocks::routing::Router;
use dsconform_reference::math::{matrix, top_k_rows};

use super::prelude::*;
use super::reading::variant;
use super::store::write_rows;

pub(super) struct TopK;

#[derive(Clone, Debug)]
struct Routing {
    tokens: usize,
    experts: usize,
    top_k: usize,
    scoring: &'static str,
    method: &'static str,
    /// The number of groups, and how many of them are kept.
    groups: (usize, usize),
    normalize: bool,
    scale: f64,
    /// The logits' mean and standard deviation.
    logits: (f64, f64),
    /// The correction bias's mean and standard deviation.
    bias: Option<(f64, f64)>,
    /// Logits are whole numbers, so many scores are equal.
    tied: bool,
    /// Added to the logits of every third token. NaN makes them padding.
    third_rows: f64,
    row_gap: usize,
    /// For hash routing, the rows of the table that lists each token's experts.
    vocabulary: Option<usize>,
}

/// The vocabulary of a small hash-routing table.
const VOCABULARY: usize = 50;

const V3: Routing = Routing {
    tokens: 37,
    experts: 256,
    top_k: 8,
    scoring: "sigmoid",
    method: "noaux_tc",
    groups: (8, 4),
    normalize: true,
    scale: 2.5,
    logits: (0.0, 1.5),
    bias: Some((0.0, 0.1)),
    tied: false,
    third_rows: 0.0,
    row_gap: 0,
    vocabulary: None,
};
const V2: Routing = Routing {
    experts: 160,
    top_k: 6,
    scoring: "softmax",
    method: "group_limited_greedy",
    groups: (8, 3),
    normalize: false,
    scale: 16.0,
    bias: None,
    ..V3
};
const V2_LITE: Routing = Routing { experts: 64, method: "greedy", groups: (1, 1), scale: 1.0, ..V2 };
const KIMI_K2: Routing = Routing { experts: 384, groups: (1, 1), scale: 2.827, ..V3 };
const V4: Routing = Routing { top_k: 6, scoring: "sqrtsoftplus", scale: 2.5, ..KIMI_K2 };

impl Shape for Routing {
    fn build(&self, call: &mut CallBuilder) {
        call.draw("logits", call.dtype, &[self.tokens, self.experts], self.row_gap, |index, z| {
            let offset = if index / self.experts % 3 == 1 { self.third_rows } else { 0.0 };
            let logit = self.logits.0 + self.logits.1 * z + offset;
            if self.tied { logit.round() } else { logit }
        });
        if let Some((mean, deviation)) = self.bias {
            call.draw("bias", DType::F32, &[self.experts], 0, |_, z| mean + deviation * z);
        }
        if let Some(vocabulary) = self.vocabulary {
            let table = Vec::from_iter((0..vocabulary).flat_map(|_| call.distinct(self.top_k, self.experts)));
            call.counts("table", &[vocabulary, self.top_k], &table);
            let id = |token| if token == 1 { vocabulary - 1 } else { call.random.below(vocabulary) } as i64;
            let ids = Vec::from_iter((0..self.tokens).map(id));
            call.integers("token_ids", DType::I64, &[self.tokens], &ids);
        }
        call.set("scoring", self.scoring);
        call.set("method", self.method);
        call.set("groups", self.groups.0);
        call.set("kept_groups", self.groups.1);
        call.set("normalize", self.normalize);
        call.set("scale", self.scale);
        call.output("ids", DType::I32, &[self.tokens, self.top_k], 0);
        call.output("weights", DType::F32, &[self.tokens, self.top_k], 0);
    }
}

/// The router that the settings of `call` describe.
pub(crate) fn router(call: &Call) -> Result<Router> {
    Ok(Router {
        scoring: variant(call, "scoring")?,
        method: variant(call, "method")?,
        groups: call.settings.count("groups")?,
        kept_groups: call.settings.count("kept_groups")?,
        top_k: call.outputs.require("ids")?.row_len(),
        normalize: call.settings.flag("normalize")?,
        scale: call.settings.number("scale")?,
    })
}

/// The tokens of `call`, and its padding rows: those with a NaN logit.
fn tokens_and_padding(call: &Call) -> Result<(Vec<usize>, Vec<usize>)> {
    let logits = call.inputs.require("logits")?;
    let is_token =
        Vec::from_iter(logits.to_f64().chunks(logits.row_len()).map(|row| !row.iter().any(|z| z.is_nan())));
    Ok((0..is_token.len()).partition(|&row| is_token[row]))
}

/// The rows of the table for these `tokens`, if the call has a table.
fn listed_experts(call: &Call, tokens: &[usize]) -> Result<Option<Vec<Vec<usize>>>> {
    let Some(top_k) = call.inputs.get("table").map(|table| table.row_len()) else { return Ok(None) };
    let table = counts(call, "table")?;
    let ids = counts(call, "token_ids")?;
    Ok(Some(tokens.iter().map(|&token| table[ids[token] * top_k..][..top_k].to_vec()).collect()))
}

impl Op for TopK {
    fn name(&self) -> &'static str {
        "routing/topk"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            strided("logits", "tokens experts"),
            dense("bias", "experts"),
            dense("table", "vocabulary top_k"),
            dense("token_ids", "tokens"),
            dense("ids", "tokens top_k"),
            dense("weights", "tokens top_k"),
        ];
        let axes = vec![
            TOKENS,
            Axis::width("experts", 1, [&[16, 20, 72], &[64, 128, 160, 256, 384]], 1024),
            Axis::width("top_k", 1, [&[2, 1, 7], &[6, 8]], 32).needing("experts=256"),
            Axis::width("groups", 1, [&[1, 4], &[8, 16]], 32).needing("experts=256,method=noaux_tc"),
            Axis::width("kept_groups", 1, [&[1, 2, 4], &[3, 4]], 16)
                .needing("experts=256,groups=16,method=noaux_tc"),
            Axis::width("vocabulary", 1, [&[50], &[129_280]], 163_840)
                .needing("hashed=yes,scoring=sqrtsoftplus,bias=none,tokens=37"),
        ];
        let features = vec![
            Feature::setting("scoring", &["sigmoid", "softmax", "sqrtsoftplus"]),
            Feature::setting("method", &["noaux_tc", "group_limited_greedy", "greedy"]),
            Feature::setting("normalize", &["true", "false"]),
            Feature::setting("scale", &["2.5", "1.0"]),
            Feature::one_of("bias", &["small", "none", "negative", "large"]),
            Feature::of_values("logits", &["usual", "clustered", "wide", "tied"]),
            Feature::flag("hashed"),
            Feature::flag("padding"),
        ];
        Domain {
            far: vec![Far::TOKENS],
            independent: &["tokens"],
            main_outputs: &["ids"],
            published_cases: &["v2-lite", "v2", "v3", "v4-pro"],
            resident: &["bias"],
            ..Domain::new(tensors, axes, features)
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let [experts, top_k, groups, kept] =
            ["experts", "top_k", "groups", "kept_groups"].map(|name| at.size(name));
        let shape = Routing {
            tokens: at.size("tokens"),
            experts,
            top_k,
            groups: (groups, kept),
            logits: (0.0, at.pick("logits", &[1.5, 0.004, 12.0, 1.5])),
            tied: at.text("logits") == "tied",
            bias: at.pick("bias", &[Some((0.0, 0.1)), None, Some((-1.5, 0.05)), Some((7.0, 0.05))]),
            third_rows: if at.has("padding") { f64::NAN } else { 0.0 },
            vocabulary: at.has("hashed").then(|| at.size("vocabulary")),
            ..V3
        };
        let size = experts / groups;
        let is_valid = experts == groups * size && size >= 2 && kept <= groups && top_k <= kept * size;
        // Only V4 has hash-routed layers, and they use neither groups nor a bias.
        let is_served = match at.has("hashed") {
            true => at.text("scoring") == "sqrtsoftplus" && shape.bias.is_none() && groups == 1,
            false => at.size("vocabulary") == VOCABULARY,
        };
        (is_valid && is_served).then(|| Case::at(at, shape))?
    }

    fn cases(&self) -> Vec<Case> {
        let published = [("v2-lite", V2_LITE), ("v2", V2), ("v3", V3), ("kimi-k2", KIMI_K2), ("v4-pro", V4)];
        let exposing = [
            // Rejected groups that rank as 0, or as the least positive float, win here.
            ("negative-bias", Routing { bias: Some((-1.5, 0.05)), ..V3 }),
            // Rounding the bias to 16 bits changes half of the selections here.
            ("offset-bias", Routing { bias: Some((7.0, 0.05)), ..V3 }),
            // The biases take 8 values in bfloat16, and the scores are as close together.
            ("narrow-bias", Routing { logits: (0.0, 0.1), bias: Some((6.94, 0.04)), ..V3 }),
            // Scores that are rounded to 16 bits tie here.
            ("clustered-sigmoid", Routing { logits: (0.0, 0.004), bias: Some((0.0, 0.001)), ..V3 }),
            ("clustered-softmax", Routing { logits: (0.0, 0.004), ..V2 }),
            // Recovering a score as `(score + bias) − bias` gives 0 here.
            ("tiny-scores", Routing { logits: (-17.0, 1.0), bias: Some((12.0, 0.05)), ..V3 }),
            ("extreme-sigmoid", Routing { logits: (0.0, 40.0), bias: Some((0.0, 2.0)), ..V3 }),
            ("extreme-softmax", Routing { logits: (100.0, 12.0), ..V2 }),
            // A maximum that misses one expert overflows.
            ("steep-softmax", Routing { logits: (0.0, 300.0), top_k: 1, ..V2_LITE }),
            ("large-softplus", Routing { logits: (20.0, 50.0), ..V4 }),
            ("small-softplus", Routing { logits: (-30.0, 8.0), ..V4 }),
            // The chosen scores underflow, so their sum needs its floor.
            ("vanishing-sigmoid", Routing { third_rows: -120.0, ..V3 }),
            ("vanishing-softplus", Routing { third_rows: -240.0, ..V4 }),
            ("scores-near-the-floor", Routing { third_rows: -49.0, ..V3 }),
            // Scores of exactly 0 must rank below the others.
            ("mostly-zero-scores", Routing { logits: (-140.0, 60.0), bias: None, groups: (32, 5), ..V3 }),
            ("mostly-zero-of-384", Routing { logits: (-140.0, 60.0), bias: None, ..KIMI_K2 }),
            ("padding-rows", Routing { third_rows: f64::NAN, ..V3 }),
            ("padding-rows-softmax", Routing { third_rows: f64::NAN, ..V2_LITE }),
            ("v4-hashed", Routing { vocabulary: Some(VOCABULARY), bias: None, ..V4 }),
            ("ties", Routing { tied: true, bias: None, ..V3 }),
            ("unnormalized", Routing { normalize: false, ..V3 }),
            ("normalized-softmax", Routing { normalize: true, ..V2 }),
            ("greedy-ignores-groups", Routing { method: "greedy", ..V2 }),
            ("384-experts-in-groups", Routing { experts: 384, groups: (8, 2), ..V3 }),
            (
                "1024-experts-in-groups",
                Routing { experts: 1024, groups: (32, 5), top_k: 32, tokens: 5, ..V3 },
            ),
            (
                "mostly-zero-of-1024",
                Routing { experts: 1024, logits: (-160.0, 60.0), bias: None, tokens: 5, ..KIMI_K2 },
            ),
            ("32-groups-top-32", Routing { groups: (32, 5), top_k: 32, ..V3 }),
            ("strided-20-experts", Routing { experts: 20, groups: (4, 2), top_k: 3, row_gap: 8, ..V3 }),
            ("top-1", Routing { top_k: 1, tokens: 1, ..V2_LITE }),
        ];
        // The last expert falls in each group of 32 in turn, and then in some groups of the wider kernel.
        let counts = Vec::from_iter((0..12).chain([12, 21, 29]).flat_map(|run| {
            let experts = 32 * run + 5 + run;
            let sized = |base| Routing { experts, tokens: 5, top_k: 32.min(experts - 1), ..base };
            // Whatever value a kernel pads the experts with must rank below these negative ones.
            let negative = [
                ("softmax", sized(Routing { logits: (-200.0, 2.0), ..V2_LITE })),
                ("biased", sized(Routing { bias: Some((-3.0, 0.1)), ..[KIMI_K2, V4][run % 2].clone() })),
            ];
            negative.map(|(kind, shape)| (format!("{experts}-experts-{kind}"), shape))
        }));
        let cases = |shapes: &[(&str, Routing)]| Case::table(self.name(), &DTYPES, shapes);
        [cases(&published), cases(&exposing), Case::table(self.name(), &DTYPES, &counts)].concat()
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::experts(model).flat_map(|experts| {
            let router = &experts.router;
            let bias = |bias| Some(bias).filter(|_| experts.biased && !experts.hashed);
            let own = Routing {
                experts: experts.routed,
                top_k: router.top_k,
                scoring: ["softmax", "sigmoid", "sqrtsoftplus"][router.scoring as usize],
                method: ["greedy", "group_limited_greedy", "noaux_tc"][router.method as usize],
                groups: (router.groups, router.kept_groups),
                normalize: router.normalize,
                scale: router.scale,
                bias: bias((0.0, 0.1)),
                vocabulary: experts.hashed.then_some(VOCABULARY),
                ..V3
            };
            [
                (if experts.hashed { "hashed" } else { "usual" }, own.clone()),
                ("negative-bias", Routing { bias: bias((-1.5, 0.05)), ..own }),
                ("offset-bias", Routing { bias: bias((7.0, 0.05)), ..own }),
                ("clustered", Routing { logits: (0.0, 0.004), bias: bias((0.0, 0.001)), ..own }),
                ("extreme", Routing { logits: (0.0, 12.0), bias: bias((0.0, 2.0)), ..own }),
                ("padding-rows", Routing { third_rows: f64::NAN, ..own }),
            ]
        });
        Case::of_model(self.name(), &DTYPES, shapes)
    }

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::F32)
            .benchmark("v2-lite-decode-32-tokens", Routing { tokens: 32, ..V2_LITE })
            .benchmark("v4-pro-decode-32-tokens", Routing { tokens: 32, ..V4 })
            .benchmark("v3-decode-32-tokens", Routing { tokens: 32, ..V3 })
            .benchmark("v3-prefill-4096-tokens", Routing { tokens: 4096, ..V3 })
            .benchmark("v2-prefill-4096-tokens", Routing { tokens: 4096, ..V2 })
            .benchmark("v4-pro-prefill-4096-tokens", Routing { tokens: 4096, ..V4 })
            .compute_bound("v3", V3)
            .compute_bound("v2", V2)
            .compute_bound("1024-experts", Routing { experts: 1024, ..V3 })
    }

    fn reference(&self, call: &Call, fault: &'static Fault) -> Result<Computation<'static>> {
        let mut router = router(call)?;
        fault.edit_router(&mut router);
        let (tokens, padding) = tokens_and_padding(call)?;
        let all = exact_input(call, "logits")?;
        let experts = all.dim(1)?;
        let rows = all.to_vec2::<f64>()?;
        let logits = matrix(tokens.len(), experts, |token, expert| rows[tokens[token]][expert])?;
        // A padding token may select any distinct experts, as if all were tied.
        let tied = matrix(padding.len(), experts, |_, _| 0.0)?;
        let bias = optional_input(call, "bias")?;
        let listed = listed_experts(call, &tokens)?;
        Ok(Box::new(move |probe| {
            let scores = router.scores(probe, &logits)?;
            let chosen = match &listed {
                Some(listed) => {
                    probe.choose("ids", &selection_mask(listed, experts)?, None, listed.clone())?
                }
                None => router.select(probe, &scores, bias.as_ref())?,
            };
            router.weights(probe, &scores, &chosen)?;
            probe.choose("padding.ids", &tied, None, top_k_rows(&tied, router.top_k)?).map(drop)
        }))
    }

    fn precision(&self, _call: &Call) -> Result<Precision> {
        Ok(Precision::fused(DType::F32, &[]))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let (tokens, padding) = tokens_and_padding(call)?;
        let weights = observed(call, "weights")?.of_rows(tokens.clone());
        let ids = ObservedSelection::new("ids", call.outputs.require("ids")?);
        let choice = |name: &str, rows: Vec<usize>| ObservedSelection {
            masks_afterwards: false,
            name: name.to_owned(),
            rows: rows.into_iter().map(|row| ids.rows[row].clone()).collect(),
        };
        Ok(Evidence {
            values: vec![weights.elementwise()],
            choices: vec![choice("ids", tokens), choice("padding.ids", padding)],
        })
    }

    fn store(&self, call: &mut Call, stages: &Evidence) -> Result<()> {
        let (tokens, padding) = tokens_and_padding(call)?;
        let [ids, weights] = call.outputs.require_mut(["ids", "weights"])?;
        write_rows(weights, tokens.clone(), &stages.value("weights").context("there are no weights")?.values);
        for (choice, rows) in stages.choices.iter().zip([tokens, padding]) {
            write_rows(ids, rows, &Vec::from_iter(choice.rows.iter().flatten().map(|&id| id as f64)));
        }
        Ok(())
    }

    /// Counts a score and its bias as two operations, and comparisons as none.
    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, experts] = call.inputs.dims("logits")?;
        Ok(streaming_work(call, &[], 0, 2 * tokens * experts, tokens))
    }
}
