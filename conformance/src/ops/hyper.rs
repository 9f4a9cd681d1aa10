//! The hyper-connection steps: V4's `hc/pre`, `hc/post`, `hc/post_pre` and `hc/head`, and V4.1's late ones.

use dsconform_reference::Probe;
use dsconform_reference::blocks::hyper::{HyperConnections, HyperWeights};
use dsconform_reference::blocks::late_hyper::LateStreams;
use dsconform_reference::blocks::norm::norm_factor;

use super::prelude::*;

const STREAMS: usize = 4;

/// The operations, which share their inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Pre,
    Post,
    PostPre,
    Head,
    LatePre,
    LatePostPre,
}

#[derive(Clone, Debug)]
struct Streams {
    step: Step,
    tokens: usize,
    hidden: usize,
    /// The magnitude of the first stream. The others differ from it, or a transposed `comb` would go unnoticed.
    magnitude: f64,
    /// `rms_norm_eps` and `hc_eps`. V4 sets them equal, which hides a mix-up.
    epsilons: (f64, f64),
    /// The standard deviation of the coefficients' logits. From 3 on, Sinkhorn does not converge, so its order matters.
    spread: f64,
    iterations: usize,
    /// Whether the call has a `norm_factor` input. It differs from the streams' own, so a kernel that ignores it fails.
    handed: bool,
    /// The second token is all zeros, and the third has channels 300 times the size of the others.
    extreme_rows: bool,
    /// Whether a late step is the model's first, which reads only the first stream.
    is_first: bool,
    /// The SMs to plan for, or 0 for all. With one, a block loops over all the channels.
    sms: usize,
}

impl Shape for Streams {
    fn build(&self, call: &mut CallBuilder) {
        let Self { tokens, hidden, .. } = *self;
        let dtype = call.dtype;
        let n = STREAMS;
        let size = |token: usize, channel: usize| match token {
            1 if self.extreme_rows => 0.0,
            2 if self.extreme_rows && channel % 61 == 7 => 300.0 * self.magnitude,
            _ => self.magnitude,
        };
        call.draw("streams", dtype, &[tokens, n, hidden], 0, |index, z| {
            size(index / (n * hidden), index % hidden)
                * (z + 0.2)
                * [1.0, 0.5, 2.0, 1.3, 0.8][index / hidden % 5]
        });
        call.set("norm_epsilon", self.epsilons.0);
        call.limit_sms(self.sms);
        if self.step.mixes() {
            call.draw("update", dtype, &[tokens, hidden], 0, |index, z| {
                size(index / hidden, index % hidden) * z
            });
            call.draw("post", DType::F32, &[tokens, n], 0, |_, z| 1.0 + 0.28 * z);
            call.draw("comb", DType::F32, &[tokens, n, n], 0, |_, z| 0.15 * z.exp());
            call.output(self.step.name_of("out", "streams_out"), dtype, &[tokens, n, hidden], 0);
        }
        if self.step == Step::Post {
            call.output("norm_factor", DType::F32, &[tokens], 0);
            return;
        }
        let (mixes, parts) = if self.step != Step::Head { ((2 + n) * n, 3) } else { (n, 1) };
        call.draw("projection", DType::F32, &[mixes, n * hidden], 0, |_, z| z / ((n * hidden) as f64).sqrt());
        call.draw("base", DType::F32, &[mixes], 0, |_, z| 0.7 * self.spread * z);
        call.draw("alpha", DType::F32, &[parts], 0, |part, z| {
            self.spread * ([0.6, 0.4, 0.8][part] + 0.02 * z)
        });
        call.set("hc_epsilon", self.epsilons.1);
        call.output("out", dtype, &[tokens, hidden], 0);
        if self.step != Step::Head {
            if self.handed && self.step == Step::Pre {
                call.draw("norm_factor", DType::F32, &[tokens], 0, |_, z| (1.5 + 0.1 * z) / self.magnitude);
            }
            if self.step.is_late() {
                call.draw("earlier_pre", DType::F32, &[tokens, n], 0, |index, z| {
                    if self.is_first { f64::from(index % n == 0) } else { 0.5 + 0.14 * z }
                });
                call.output(self.step.name_of("pre", "next_pre"), DType::F32, &[tokens, n], 0);
            }
            call.set("iterations", self.iterations);
            call.output(self.step.name_of("post", "next_post"), DType::F32, &[tokens, n], 0);
            call.output(self.step.name_of("comb", "next_comb"), DType::F32, &[tokens, n, n], 0);
        }
    }
}

impl Step {
    /// Whether it starts with the post step.
    fn mixes(self) -> bool {
        matches!(self, Self::Post | Self::PostPre | Self::LatePostPre)
    }

    /// Whether it computes `post` and `comb`.
    fn has_sinkhorn(self) -> bool {
        !matches!(self, Self::Post | Self::Head)
    }

    fn is_late(self) -> bool {
        matches!(self, Self::LatePre | Self::LatePostPre)
    }

    /// An output's name. The fused step renames those that would clash with its inputs or other outputs.
    fn name_of(self, apart: &'static str, fused: &'static str) -> &'static str {
        if self.mixes() && self.has_sinkhorn() { fused } else { apart }
    }

    fn v4(self, tokens: usize, hidden: usize) -> Streams {
        Streams {
            step: self,
            tokens,
            hidden,
            magnitude: 1.0,
            epsilons: (if self.is_late() { 1e-20 } else { 1e-6 }, 1e-6),
            spread: 1.0,
            iterations: 20,
            handed: false,
            extreme_rows: false,
            is_first: false,
            sms: 0,
        }
    }
}

impl Op for Step {
    fn name(&self) -> &'static str {
        match self {
            Self::Pre => "hc/pre",
            Self::Post => "hc/post",
            Self::PostPre => "hc/post_pre",
            Self::Head => "hc/head",
            Self::LatePre => "hc/late_pre",
            Self::LatePostPre => "hc/late_post_pre",
        }
    }

    fn domain(&self) -> Domain {
        let streams = "tokens stream_count hidden";
        let hidden = "tokens hidden";
        let post = "tokens stream_count";
        let comb = "tokens stream_count stream_count";
        let mixing = [("update", hidden), ("post", post), ("comb", comb)];
        let weights = [("projection", "mixes all_channels"), ("base", "mixes"), ("alpha", "alphas")];
        let rest = match self {
            Self::Pre => {
                [&weights[..], &[("norm_factor", "tokens"), ("out", hidden), ("post", post), ("comb", comb)]]
                    .concat()
            }
            Self::Post => [&mixing[..], &[("out", streams), ("norm_factor", "tokens")]].concat(),
            Self::PostPre => {
                let outputs =
                    [("streams_out", streams), ("out", hidden), ("next_post", post), ("next_comb", comb)];
                [&mixing[..], &weights, &outputs].concat()
            }
            Self::Head => [&weights[..], &[("out", hidden)]].concat(),
            Self::LatePre => {
                let rest =
                    [("earlier_pre", post), ("out", hidden), ("pre", post), ("post", post), ("comb", comb)];
                [&weights[..], &rest].concat()
            }
            Self::LatePostPre => {
                let next = [("next_pre", post), ("next_post", post), ("next_comb", comb)];
                let rest = [("earlier_pre", post), ("streams_out", streams), ("out", hidden)];
                [&mixing[..], &weights, &rest, &next].concat()
            }
        };
        let tensors =
            [("streams", streams)].into_iter().chain(rest).map(|(name, dimensions)| dense(name, dimensions));
        let features = [
            (!self.is_late(), Feature::setting("norm_epsilon", &["1e-6", "1e-2"])),
            (self.is_late(), Feature::setting("norm_epsilon", &["1e-20", "1e-2"])),
            (true, Feature::of_values("values", &["usual", "small", "large", "zero-and-outlier-rows"])),
            (*self != Self::Post, Feature::setting("hc_epsilon", &["1e-6", "2e-2"])),
            (*self != Self::Post, Feature::of_values("logits", &["usual", "wide", "extreme"])),
            (self.has_sinkhorn(), Feature::setting("iterations", &["20", "1", "7"])),
            (*self == Self::Pre, Feature::flag("norm_factor")),
        ];
        let features = features.into_iter().filter_map(|(applies, feature)| applies.then_some(feature));
        let published: &[_] = if self.is_late() { &[5120] } else { &[4096, 7168] };
        let axes = vec![TOKENS, Axis::width("hidden", 8, [&[8, 264, 776], published], 8192)];
        Domain {
            far: vec![Far::TOKENS],
            independent: &["tokens"],
            // Any subset of the projection's columns is a valid projection.
            reducible: &[&["hidden", "all_channels"]],
            rounded: &["out", "streams_out"],
            published_cases: if self.is_late() { &["v4.1"] } else { &["v4-flash"] },
            resident: &["projection", "base", "alpha"],
            ..Domain::new(tensors.collect(), axes, features.collect())
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let shape = Streams {
            magnitude: at.pick("values", &[1.0, 3e-3, 200.0, 1.0]),
            extreme_rows: at.text("values") == "zero-and-outlier-rows",
            spread: if *self == Self::Post { 1.0 } else { at.pick("logits", &[1.0, 5.0, 40.0]) },
            handed: at.feature("norm_factor") == Some("yes"),
            ..self.v4(at.size("tokens"), at.size("hidden"))
        };
        Case::at(at, shape)
    }

    fn cases(&self) -> Vec<Case> {
        let small = self.v4(9, 520);
        let mut shapes = match self.is_late() {
            true => vec![
                ("v4.1", self.v4(5, 5120)),
                ("first-sublayer", Streams { is_first: true, ..small }),
                // V4.1's `rms_norm_eps` is so small that V4's would show here.
                ("small-streams", Streams { magnitude: 1e-3, ..small }),
            ],
            false => vec![("v4-flash", self.v4(5, 4096)), ("v4-pro", self.v4(3, 7168))],
        };
        shapes.extend([
            ("narrow", self.v4(35, 8)),
            ("unequal-epsilons", Streams { magnitude: 3e-3, epsilons: (1e-5, 2e-2), ..small }),
            ("large-streams", Streams { magnitude: 1000.0, ..small }),
            ("zero-and-outlier-rows", Streams { extreme_rows: true, ..self.v4(6, 264) }),
        ]);
        if *self != Self::Post {
            shapes.push(("extreme-logits", Streams { spread: 40.0, ..small }));
            shapes.push(("one-sm", Streams { sms: 1, ..self.v4(10, 2088) }));
        }
        if self.has_sinkhorn() {
            shapes.push(("unconverged-sinkhorn", Streams { spread: 5.0, ..small }));
            shapes.push(("one-iteration", Streams { spread: 2.0, iterations: 1, ..small }));
        }
        if *self == Self::Pre {
            shapes.push(("two-iterations", Streams { spread: 2.0, iterations: 2, ..small }));
            shapes.push(("handed-norm-factor", Streams { handed: true, ..small }));
        }
        // Rows that end early and late in a block's first loop iterations, for each number of tokens in a block.
        let sizes = [(1, 72), (2, 200), (7, 328), (4, 408), (3, 776), (2, 1544)];
        let sizes = sizes.map(|(tokens, hidden)| (format!("{tokens}-by-{hidden}"), self.v4(tokens, hidden)));
        [Case::table(self.name(), &DTYPES, &shapes), Case::table(self.name(), &DTYPES, &sizes)].concat()
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let fits = |hyper: &&HyperConnections| {
            hyper.streams == STREAMS && (hyper.is_late == self.is_late() || *self == Self::Post)
        };
        let shapes = model.hyper_connections.iter().filter(fits).flat_map(|hyper| {
            let own = Streams {
                epsilons: (hyper.norm_epsilon, hyper.epsilon),
                iterations: hyper.iterations,
                ..self.v4(3, model.hidden)
            };
            [
                ("usual", own.clone()),
                ("small-streams", Streams { magnitude: 3e-3, ..own }),
                ("unconverged-sinkhorn", Streams { spread: 5.0, ..own }),
            ]
        });
        Case::of_model(self.name(), &DTYPES, shapes)
    }

    fn workloads(&self) -> Workloads {
        let workloads = Workloads::new(self.name(), DType::BF16);
        if self.is_late() {
            return workloads
                .gpu_benchmark("prefill-8192-tokens", self.v4(8192, 5120))
                .gpu_benchmark("1-token", self.v4(1, 5120))
                .memory_bound("v4.1", Streams { sms: 4, ..self.v4(4, 5120) });
        }
        workloads
            .benchmark("v4-pro-decode-32-tokens", self.v4(32, 7168))
            .benchmark("v4-pro-prefill-1024-tokens", self.v4(1024, 7168))
            .benchmark("v4-flash-prefill-1024-tokens", self.v4(1024, 4096))
            .gpu_benchmark("v4-pro-prefill-8192-tokens", self.v4(8192, 7168))
            .gpu_benchmark("v4-pro-1-token", self.v4(1, 7168))
            .memory_bound("v4-pro", self.v4(4, 7168))
            .rereading((*self != Self::Post).then(|| self.name_of("streams", "streams_out")))
    }

    fn reference(&self, call: &Call, fault: &'static Fault) -> Result<Computation<'static>> {
        let input = |name| exact_input(call, name);
        let streams = input("streams")?;
        let norm_epsilon = call.settings.number("norm_epsilon")?;
        let mixing = self
            .mixes()
            .then(|| anyhow::Ok([input("update")?, input("post")?, input("comb")?]))
            .transpose()?;
        let out = self.name_of("out", "streams_out");
        let streams = move |probe: &Probe| match &mixing {
            Some([update, post, comb]) => {
                // A candidate may declare that it rounds this input, and likewise `comb`, which is `carried.input`.
                let post = probe.given("written.input", post.clone())?;
                probe.given(out, HyperConnections::post(probe, &streams, update, &post, comb)?)
            }
            None => Ok(streams.clone()),
        };
        if *self == Self::Post {
            return Ok(Box::new(move |probe| {
                norm_factor(probe, &streams(probe)?.flatten_from(1)?, norm_epsilon).map(drop)
            }));
        }
        let weights =
            HyperWeights { projection: input("projection")?, base: input("base")?, alpha: input("alpha")? };
        let mut hyper = HyperConnections {
            streams: call.inputs.dims::<3>("streams")?[1],
            norm_epsilon,
            epsilon: call.settings.number("hc_epsilon")?,
            iterations: if *self == Self::Head { 0 } else { call.settings.count("iterations")? },
            is_late: self.is_late(),
        };
        fault.edit_hyper_connections(&mut hyper);
        if *self == Self::Head {
            return Ok(Box::new(move |probe| {
                probe.given("out", hyper.head(probe, &weights, &streams(probe)?)?).map(drop)
            }));
        }
        if let Some(pre) = optional_input(call, "earlier_pre")? {
            return Ok(Box::new(move |probe| {
                let state = LateStreams { streams: streams(probe)?, pre: pre.clone() };
                let own = hyper.coefficients(probe, &weights, &state.streams, None)?;
                probe.given("next_pre", own.pre)?;
                probe.given("next_post", own.post)?;
                probe.given("next_comb", own.comb)?;
                probe.given("out", state.collapse(probe)?).map(drop)
            }));
        }
        let handed = optional_input(call, "norm_factor")?.map(|factor| factor.unsqueeze(1)).transpose()?;
        Ok(Box::new(move |probe| {
            let read = hyper.pre(probe, &weights, &streams(probe)?, handed.as_ref())?;
            probe.given("next_post", read.post)?;
            probe.given("next_comb", read.comb)?;
            probe.given("out", read.mixed).map(drop)
        }))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let output = |name| observed(call, name);
        Ok(match self {
            Self::Pre => {
                [output("post")?.elementwise(), output("comb")?.elementwise(), output("out")?].into()
            }
            // The norm factor is that of the kernel's own rounded output.
            Self::Post => [output("out")?.follow(), output("norm_factor")?.elementwise()].into(),
            Self::PostPre => {
                let [post, comb] = [output("next_post")?, output("next_comb")?].map(Observation::elementwise);
                [output("streams_out")?.follow(), post, comb, output("out")?].into()
            }
            Self::Head => [output("out")?].into(),
            Self::LatePre | Self::LatePostPre => {
                let names = [("pre", "next_pre"), ("post", "next_post"), ("comb", "next_comb")];
                let coefficients =
                    names.map(|(apart, fused)| Ok(output(self.name_of(apart, fused))?.elementwise()));
                let streams = self.mixes().then(|| Ok(output("streams_out")?.follow()));
                streams.into_iter().chain(coefficients).chain([output("out")]).collect::<Result<_>>()?
            }
        })
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, n, hidden] = call.inputs.dims("streams")?;
        // Multiply-adds for each element of the streams: one for its square, and one for each of its matmul terms.
        let products = 1 + match self {
            Self::Pre | Self::LatePre => (2 + n) * n + 1,
            Self::Post | Self::Head => n + 1,
            Self::PostPre | Self::LatePostPre => (3 + n) * n + 2,
        };
        Ok(streaming_work(call, &[], 0, 2 * products * tokens * n * hidden, tokens))
    }
}
