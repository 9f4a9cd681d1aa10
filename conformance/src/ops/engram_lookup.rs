//! `engram/lookup`: gathers rows of Engram's FP8 table, and dequantises them.

use dsconform_reference::math::tensor;

use super::prelude::*;

pub(super) struct Lookup;

/// The channels that share a scale.
const GROUP: usize = 32;
/// The rows of V4.1's larger table.
const MOST_ROWS: usize = 384_016_682;

/// The part of the table that a rank holds.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Shard {
    Whole,
    /// A third of the looked-up rows lie before it, and a third after.
    Middle,
}

#[derive(Clone, Debug)]
struct Rows {
    tokens: usize,
    lookups: usize,
    width: usize,
    table_rows: usize,
    shard: Shard,
}

fn rows(tokens: usize) -> Rows {
    Rows { tokens, lookups: 24, width: 256, table_rows: 53, shard: Shard::Whole }
}

impl Shape for Rows {
    fn build(&self, call: &mut CallBuilder) {
        let Self { tokens, lookups, width, table_rows, shard } = *self;
        call.draw("table", DType::F8E4M3, &[table_rows, width], 0, |_, z| 100.0 * z);
        call.draw("scales", DType::F8E8M0, &[table_rows, width / GROUP], 0, |_, z| {
            (2.0 * z - 7.0).round().exp2()
        });
        // Float32 cannot tell rows this far into the table apart.
        let (first, margin) = if shard == Shard::Whole { (0, 0) } else { (MOST_ROWS / 2, table_rows) };
        // The shard's last and first rows, and their neighbours outside it, come first.
        let edges = [table_rows - 1, 0].map(|row| margin + row);
        let outside = [margin + table_rows, margin.wrapping_sub(1)].into_iter().filter(|_| margin > 0);
        let drawn = std::iter::repeat_with(|| call.random.below(table_rows + 2 * margin));
        let rows = edges.into_iter().chain(outside).chain(drawn).map(|row| first - margin + row);
        let rows = Vec::from_iter(rows.take(tokens * lookups));
        call.counts("rows", &[tokens, lookups], &rows);
        call.set("first_row", first);
        call.output("out", call.dtype, &[tokens, lookups, width], 0);
    }
}

impl Op for Lookup {
    fn name(&self) -> &'static str {
        "engram/lookup"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            dense("table", "table_rows width"),
            dense("scales", "table_rows groups"),
            dense("rows", "tokens lookups").holding(Indices::Into("table_rows")),
            dense("out", "tokens lookups width"),
        ];
        let axes = vec![
            TOKENS,
            Axis::width("lookups", 1, [&[2, 5], &[3, 24]], 32),
            Axis::width("width", GROUP, [&[32, 96], &[256]], 512),
        ];
        let table =
            Far { most: MOST_ROWS, is_idle: true, ..Far::rows(&["table_rows"], "tokens=3,shard=whole") };
        Domain {
            far: vec![table, Far::TOKENS],
            independent: &["tokens", "lookups"],
            published_cases: &["v4.1"],
            ..Domain::new(tensors, axes, vec![Feature::one_of("shard", &["whole", "middle"])])
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let shard = at.pick("shard", &[Shard::Whole, Shard::Middle]);
        Case::at(
            at,
            Rows { lookups: at.size("lookups"), width: at.size("width"), shard, ..rows(at.size("tokens")) },
        )
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = [
            ("v4.1", rows(5)),
            ("one-shard-of-three", Rows { shard: Shard::Middle, ..rows(3) }),
            ("narrow", Rows { lookups: 3, width: 96, shard: Shard::Middle, ..rows(23) }),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let engrams = model_parts::engrams(model).filter(|own| own.row_width.is_multiple_of(GROUP));
        let shapes = engrams.map(|own| {
            (
                "shard",
                Rows { lookups: own.hash.lookups(), width: own.row_width, shard: Shard::Middle, ..rows(3) },
            )
        });
        Case::of_model(self.name(), &[DType::BF16], shapes)
    }

    fn workloads(&self) -> Workloads {
        // The table is larger than L2.
        let cold = |tokens| Rows { table_rows: 1 << 19, ..rows(tokens) };
        Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("decode-128-tokens", cold(128))
            .gpu_benchmark("prefill-8192-tokens", cold(8192))
            .memory_bound("v4.1", rows(16))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let [table, scales] = [call.inputs.require("table")?, call.inputs.require("scales")?];
        let [table_rows, width] = call.inputs.dims("table")?;
        let first_row = call.settings.count("first_row")?;
        let dequantized = |row: usize| match row.checked_sub(first_row).filter(|&own| own < table_rows) {
            Some(own) => {
                let scales = row_values(scales, own).flat_map(|scale| [scale; GROUP]);
                row_values(table, own).zip(scales).map(|(code, scale)| code * scale).collect()
            }
            None => vec![0.0; width],
        };
        let rows = counts(call, "rows")?;
        let out = tensor(rows.iter().copied().flat_map(dequantized).collect(), (rows.len(), width))?;
        Ok(Box::new(move |probe| probe.given("out", out.clone()).map(drop)))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        Ok(Precision::fused(call.outputs.require("out")?.dtype(), &["out"]))
    }

    /// A row's groups have scales far apart, so each element gets its own budget.
    fn evidence(&self, call: &Call) -> Result<Evidence> {
        Ok([observed(call, "out")?.elementwise()].into())
    }

    /// Assumes that the shard holds every row, and that no row is looked up twice.
    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, lookups, width] = call.outputs.dims("out")?;
        let codes = tokens * lookups * width;
        Ok(streaming_work(call, &["table", "scales"], codes + codes / GROUP, codes, tokens))
    }
}
