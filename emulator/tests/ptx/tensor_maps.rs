//! im2col, and the rarer swizzles of TMA. Dimensions go innermost first, and modes have the driver's codes. The source of
//! a copy is a ramp: the 16-bit numbers from 1 on.

use std::collections::BTreeMap;

use dsconform_emulator::FaultKind::{self, OutOfBounds, Race, Uninitialized};
use dsconform_emulator::{Argument, DriverIm2col, DriverTensorMap, Emulator, Launch, LaunchError, Module};
use serde_json::{Value, json};

const CHUNK: usize = 16;
const GLOBAL_BYTES: usize = 131_040;
/// Where the tensor starts in global memory.
const BASE: usize = 16384;
const SHARED_BYTES: usize = 20480;
/// What the destination holds before a copy. That of a reduction holds zeros.
const BLANK: u8 = 0xee;

/// A map, and a copy with it.
#[derive(Clone, Debug, Default)]
struct Case {
    element: u32,
    shape: Vec<u64>,
    strides: Vec<u64>,
    steps: Vec<u32>,
    interleave: u32,
    swizzle: u32,
    fill: u32,
    /// Empty for im2col.
    box_shape: Vec<u32>,
    lower: Vec<i32>,
    upper: Vec<i32>,
    channels: u32,
    pixels: u32,
    wide: Option<u32>,
    /// Whether the second half of the map is zero, as in one that a library makes by itself.
    is_foreign: bool,
    /// `load`, `store` or `add`.
    op: String,
    /// The instruction's, unless it is the map's.
    mode: Option<String>,
    at: Vec<i32>,
    offsets: Vec<u32>,
    /// The offset of the copy in shared memory.
    near: u32,
}

/// By index, the chunks of the destination that a copy has changed: the index of the ramp's chunk that each then equals,
/// `"z"` for zeros, or else its bytes in hexadecimal.
type Chunks = BTreeMap<usize, Value>;

fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn ramp(bytes: usize) -> Vec<u8> {
    (1..=(bytes / 2) as u16).flat_map(u16::to_le_bytes).collect()
}

fn changed(destination: &[u8], blank: u8) -> Chunks {
    let source = ramp(GLOBAL_BYTES);
    let describe = |chunk: &[u8]| {
        let index = usize::from(u16::from_le_bytes([chunk[0], chunk[1]]) / 8);
        match source.chunks(CHUNK).nth(index) {
            Some(same) if same == chunk => json!(index),
            _ if chunk == [0; CHUNK] => json!("z"),
            _ => json!(hexadecimal(chunk)),
        }
    };
    let chunks = destination.chunks(CHUNK).enumerate().filter(|(_, chunk)| *chunk != [blank; CHUNK]);
    chunks.map(|(index, chunk)| (index, describe(chunk))).collect()
}

fn list(values: &[impl ToString]) -> String {
    format!("{{{}}}", Vec::from_iter(values.iter().map(ToString::to_string)).join(", "))
}

impl Case {
    fn encode(&self, address: u64) -> Result<[u8; 128], LaunchError> {
        let &Self { element, interleave, swizzle, fill, channels, pixels, wide, .. } = self;
        let Self { shape, strides, box_shape, steps, lower, upper, .. } = self;
        let map =
            DriverTensorMap { element, address, shape, strides, box_shape, steps, interleave, swizzle, fill };
        match box_shape.is_empty() {
            true => map.encode_im2col(&DriverIm2col { lower, upper, channels, pixels, wide }),
            false => map.encode(),
        }
    }

    /// The copy of thread 0, with its wait. A load expects `bytes`.
    fn instructions(&self, bytes: usize) -> String {
        let own_mode = match self.wide {
            _ if !self.box_shape.is_empty() => "tile",
            None if self.op == "load" => "im2col",
            None => "im2col_no_offs",
            Some(mode) => ["im2col::w", "im2col::w::128"][mode as usize],
        };
        let mode = self.mode.as_deref().unwrap_or(own_mode);
        let form = format!("tensor.{}d", self.at.len());
        let (near, far) = (format!("[tile+{}]", self.near), format!("[%map, {}]", list(&self.at)));
        if self.op != "load" {
            let (reduce, add) = if self.op == "add" { ("reduce.", "add.") } else { ("", "") };
            return format!(
                "cp.{reduce}async.bulk.{form}.global.shared::cta.{add}{mode}.bulk_group {far}, {near};
                cp.async.bulk.commit_group; /*before the wait*/ cp.async.bulk.wait_group 0;"
            );
        }
        let offsets = if mode == "tile" { String::new() } else { format!(", {}", list(&self.offsets)) };
        format!(
            "cp.async.bulk.prefetch.{form}.L2.global.{mode} {far}{offsets};
            mbarrier.arrive.expect_tx.shared.b64 _, [full], {bytes};
            cp.async.bulk.{form}.shared::cluster.global.{mode}.mbarrier::complete_tx::bytes {near}, {far}, [full]{offsets};
            /*before the wait*/ again: mbarrier.try_wait.parity.shared.b64 %p, [full], 0; @!%p bra again;"
        )
    }

    fn run(&self, bytes: usize) -> Result<Chunks, LaunchError> {
        self.run_after(bytes, "", |_, _| ())
    }

    /// `early` runs before the wait, and `prepare` takes the tensor's address.
    fn run_after(
        &self,
        bytes: usize,
        early: &str,
        prepare: impl Fn(&mut Emulator, u64),
    ) -> Result<Chunks, LaunchError> {
        let source = format!(
            ".version 8.8 .target {} .address_size 64
            .entry copy(.param .align 64 .b8 map[128], .param .u64 image) {{
            .reg .pred %p; .reg .b32 %r; .reg .b64 %map, %image; .shared .align 1024 .b8 tile[{SHARED_BYTES}];
            .shared .b64 filled, full; mov.u64 %map, map; cvta.param.u64 %map, %map; ld.param.u64 %image, [image];
            mbarrier.init.shared.b64 [filled], 1; mbarrier.init.shared.b64 [full], 1; fence.proxy.async;
            mbarrier.arrive.expect_tx.shared.b64 _, [filled], {SHARED_BYTES};
            cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%image], {SHARED_BYTES}, [filled];
            filling: mbarrier.try_wait.parity.shared.b64 %p, [filled], 0; @!%p bra filling;
            {}
            cp.async.bulk.global.shared::cta.bulk_group [%image], [tile], {SHARED_BYTES};
            cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; }}",
            if self.wide.is_some() || self.swizzle > 3 { "sm_100a" } else { "sm_90a" },
            self.instructions(bytes).replace("/*before the wait*/", early),
        );
        let loads = self.op == "load";
        let blank = if self.op == "add" { 0 } else { BLANK };
        let mut emulator = Emulator::default();
        let [global, image] = [("global", GLOBAL_BYTES, loads), ("image", SHARED_BYTES, !loads)].map(
            |(label, size, is_source)| {
                let address = emulator.allocate(label, size);
                emulator.write(address, &if is_source { ramp(size) } else { vec![blank; size] }).unwrap();
                address
            },
        );
        prepare(&mut emulator, global + BASE as u64);
        let mut map = self.encode(global + BASE as u64)?;
        if self.is_foreign {
            map[64..].fill(0);
        }
        let args = &[Argument::Bytes(map.into()), Argument::U64(image)];
        let launch =
            Launch { entry: "copy", grid: [1; 3], block: [1; 3], cluster: None, shared_bytes: 0, args };
        emulator.launch(&Module::parse(&source).unwrap(), &launch)?;
        let mut destination = vec![0; if loads { SHARED_BYTES } else { GLOBAL_BYTES }];
        emulator.read(if loads { image } else { global }, &mut destination).unwrap();
        Ok(changed(&destination, blank))
    }
}

#[track_caller]
fn assert_fault(result: Result<Chunks, LaunchError>, kind: FaultKind, words: &str) {
    let is_expected =
        matches!(&result, Err(LaunchError::Fault(own)) if own.kind == kind && own.message.contains(words));
    assert!(is_expected, "{result:?}");
}

/// Three images of 4 rows of 5 pixels, each with `chunks` times 16 bytes. A copy takes whole pixels.
fn images(chunks: u64) -> Case {
    Case {
        element: 1,
        shape: vec![8 * chunks, 5, 4, 3],
        strides: [16, 80, 320].map(|stride| stride * chunks).into(),
        steps: vec![1; 4],
        lower: vec![0; 2],
        upper: vec![0; 2],
        channels: 8 * chunks as u32,
        pixels: 8,
        op: "load".into(),
        at: vec![0; 4],
        offsets: vec![0; 2],
        ..Case::default()
    }
}

/// The index in [`images`] of each pixel that a copy of 64 bytes a pixel loads with the swizzle of that width.
fn wide_pixels(case: Case, count: usize) -> Vec<Option<u64>> {
    let chunks = Case { swizzle: 2, ..case }.run(64 * count).unwrap();
    assert_eq!(chunks.len(), 4 * count);
    (0..count)
        .map(|pixel| chunks[&(4 * pixel)].as_u64().map(|chunk| (chunk - (BASE / CHUNK) as u64) / 4))
        .collect()
}

#[test]
fn a_wide_copy_keeps_to_one_row_of_each_image() {
    let wide =
        Case { wide: Some(0), lower: vec![0], upper: vec![-1], pixels: 5, at: vec![0, 2, 1, 0], ..images(4) };
    assert_eq!(wide_pixels(wide.clone(), 5), [7, 8, 25, 26, 27].map(Some));
    let with_halo_and_offset = Case { offsets: vec![2, 1], ..wide.clone() };
    assert_eq!(wide_pixels(with_halo_and_offset, 7), [8, 9, 26, 27, 28, 29, 46].map(Some));
    let strided_from_the_left = Case { steps: vec![1, 2, 1, 1], at: vec![0, -1, 0, 1], ..wide.clone() };
    assert_eq!(wide_pixels(strided_from_the_left, 5), [None, Some(21), Some(23), Some(40), Some(42)]);
    let fixed = wide_pixels(Case { wide: Some(1), ..wide }, 128);
    assert_eq!(fixed[8..11], [Some(47), Some(48), None]);
}

#[test]
fn a_wide_copy_keeps_the_manuals_limits() {
    let wide = Case { wide: Some(0), lower: vec![0], upper: vec![0], swizzle: 2, ..images(4) };
    assert_fault(Case { offsets: vec![0, 32], ..wide.clone() }.run(512), OutOfBounds, "`wOffset` below 32");
    assert_fault(
        Case { mode: Some("im2col".into()), ..wide.clone() }.run(512),
        OutOfBounds,
        "the instruction's mode",
    );
    assert!(matches!(Case { swizzle: 0, ..wide.clone() }.encode(0), Err(LaunchError::Refused(_))));
    let error = Case { wide: Some(1), offsets: vec![2, 0], ..wide }.run(512).unwrap_err();
    assert!(error.to_string().contains("the emulator lacks halos"), "{error}");
}

#[test]
fn the_flipping_swizzle_swaps_halves_in_every_second_line() {
    let case = Case { box_shape: vec![64, 4, 1, 1], swizzle: 4, ..images(8) };
    let plain = case.run(512).unwrap();
    let flipped = Case { swizzle: 5, ..case.clone() }.run(512).unwrap();
    assert_eq!(flipped.len(), 32);
    for (index, chunk) in plain {
        let mut bytes = ramp(GLOBAL_BYTES)[CHUNK * chunk.as_u64().unwrap() as usize..][..CHUNK].to_vec();
        bytes.rotate_left(8);
        assert_eq!(flipped[&index], if index / 8 % 2 == 1 { json!(hexadecimal(&bytes)) } else { chunk });
    }
    let error = Case { swizzle: 5, op: "store".into(), ..case }.run(0).unwrap_err();
    assert!(error.to_string().contains("the emulator lacks stores"), "{error}");
}

#[test]
fn the_sanitizers_watch_each_pixel() {
    let last_pixel = Case { at: vec![0, 3, 3, 2], ..images(1) };
    let unwritten = |pixel: u64| {
        move |emulator: &mut Emulator, base: u64| emulator.mark_uninitialized(base + 16 * pixel, 16).unwrap()
    };
    last_pixel.run_after(128, "", unwritten(57)).unwrap();
    assert_fault(last_pixel.run_after(128, "", unwritten(59)), Uninitialized, "buffer `global`");
    assert_fault(
        Case { strides: vec![16, 80, 1 << 16], ..last_pixel.clone() }.run(128),
        OutOfBounds,
        "buffer `global`",
    );
    assert_fault(
        Case { near: SHARED_BYTES as u32 - 128, pixels: 9, ..images(1) }.run(144),
        OutOfBounds,
        "shared `tile`",
    );
    for op in ["load", "store"] {
        let case = Case { op: op.into(), ..images(1) };
        case.run_after(128, "st.shared.u32 [tile+128], 0; fence.proxy.async;", |_, _| ()).unwrap();
        assert_fault(case.run_after(128, "st.shared.u32 [tile+112], 0;", |_, _| ()), Race, "shared `tile`");
    }
}

#[test]
fn a_narrow_row_takes_the_width_of_its_swizzle_and_leaves_the_rest_alone() {
    let case = Case { box_shape: vec![8, 2, 1, 1], swizzle: 3, ..images(1) };
    assert_eq!(case.run(32).unwrap(), [(0, source_chunk(0)), (9, source_chunk(1))].into());
    let store = Case { op: "store".into(), ..case.clone() };
    assert_eq!(store.run(0).unwrap(), [(BASE / CHUNK, json!(0)), (BASE / CHUNK + 1, json!(9))].into());
    case.run_after(32, "st.shared.u32 [tile+128], 0; fence.proxy.async;", |_, _| ()).unwrap();
    assert_fault(case.run_after(32, "st.shared.u32 [tile+144], 0;", |_, _| ()), Race, "shared `tile`");
}

/// The chunk of the ramp that lies so many chunks after the start of the tensor.
fn source_chunk(index: usize) -> Value {
    json!(BASE / CHUNK + index)
}

/// Every tap of a filter, against the definition of a convolution. The corners are those that CUTLASS computes.
#[test]
fn im2col_loads_the_inputs_of_a_convolution() {
    const IMAGES: i32 = 2;
    // By axis: the size, the padding before and after, the filter's size, the stride and the dilation.
    let axes = [[7, 2, 1, 3, 2, 2], [4, 0, 1, 2, 1, 1], [5, 1, 0, 2, 3, 1]];
    for axes in [&axes[..1], &axes[..2], &axes] {
        let of = |value: fn([i32; 6]) -> i32| Vec::from_iter(axes.iter().copied().map(value));
        let outputs = of(|[size, before, after, filter, stride, dilation]| {
            (size + before + after - (filter - 1) * dilation - 1) / stride + 1
        });
        let (sizes, filters) = (of(|axis| axis[0]), of(|axis| axis[3]));
        let all_outputs = IMAGES * outputs.iter().product::<i32>();
        for tap in 0..filters.iter().product() {
            let first = tap % all_outputs;
            // The position of an output's input along each axis, and its image.
            let input = |output: i32, tap: i32| {
                let (mut place, taps) = (digits(output, &outputs), digits(tap, &filters));
                for ((own, tap), [_, before, _, _, stride, dilation]) in place.iter_mut().zip(taps).zip(axes)
                {
                    *own = *own * stride - before + tap * dilation;
                }
                place
            };
            let shape =
                Vec::from_iter([&[8], &sizes[..], &[IMAGES]].concat().into_iter().map(|size| size as u64));
            let case = Case {
                strides: (1..shape.len()).map(|axis| 2 * shape[..axis].iter().product::<u64>()).collect(),
                steps: [&[1], &of(|axis| axis[4])[..], &[1]]
                    .concat()
                    .into_iter()
                    .map(|step| step as u32)
                    .collect(),
                lower: of(|axis| -axis[1]),
                upper: of(|[_, _, after, filter, _, dilation]| after - (filter - 1) * dilation),
                pixels: all_outputs as u32,
                at: [vec![0], input(first, 0)].concat(),
                offsets: digits(tap, &filters)
                    .iter()
                    .zip(axes)
                    .map(|(tap, axis)| (tap * axis[5]) as u32)
                    .collect(),
                shape,
                ..images(1)
            };
            let expected = (first..first + all_outputs).map(|output| {
                let mut places = input(output, tap).into_iter().zip([&sizes[..], &[IMAGES]].concat()).rev();
                let pixel = places
                    .try_fold(0, |outer, (own, size)| (0..size).contains(&own).then_some(outer * size + own));
                pixel.map_or(json!("z"), |pixel| source_chunk(pixel as usize))
            });
            assert_eq!(
                case.run(CHUNK * all_outputs as usize).unwrap(),
                expected.enumerate().collect(),
                "{case:?}"
            );
        }
    }
}

/// The position of `index` along axes of these `sizes`, and then what is left of it.
fn digits(mut index: i32, sizes: &[i32]) -> Vec<i32> {
    let mut digits = Vec::new();
    for size in sizes {
        digits.push(index % size);
        index /= size;
    }
    [digits, vec![index]].concat()
}

#[test]
fn im2col_stores_and_reductions_keep_to_the_bounding_box_and_the_batch() {
    for op in ["store", "add"] {
        let (lower, upper) = (vec![1, 2], vec![-2, 0]);
        let case = Case {
            op: op.into(),
            element: 2,
            shape: vec![4, 5, 4, 3],
            channels: 4,
            lower,
            upper,
            at: vec![0, 2, 3, 1],
            ..images(1)
        };
        let expected = [37, 51, 52, 56, 57]
            .into_iter()
            .enumerate()
            .map(|(index, pixel)| (BASE / CHUNK + pixel, json!(index)));
        assert_eq!(case.run(0).unwrap(), expected.collect());
        assert_fault(Case { upper: vec![1, 0], ..case }.run(0), OutOfBounds, "to lie within the tensor");
    }
}

#[test]
fn im2col_keeps_the_manuals_limits() {
    for (case, words) in [
        (Case { at: vec![0, -1, 0, 0], ..images(1) }, "within its bounding box"),
        (Case { at: vec![0, 0, 4, 0], ..images(1) }, "within its bounding box"),
        (Case { offsets: vec![256, 0], ..images(1) }, "offsets below"),
        (Case { mode: Some("tile".into()), ..images(1) }, "the instruction's mode"),
        (
            Case { mode: Some("im2col".into()), box_shape: vec![8, 1, 1, 1], ..images(1) },
            "the instruction's mode",
        ),
    ] {
        assert_fault(case.run(128), OutOfBounds, words);
    }
}

#[test]
fn the_encoder_keeps_the_drivers_limits() {
    Case { lower: vec![-128, 0], upper: vec![0, 127], pixels: 1024, ..images(1) }.encode(0).unwrap();
    for (case, words) in [
        (Case { lower: vec![-129, 0], ..images(1) }, "corners from -128 to 127"),
        (Case { lower: vec![3, 0], upper: vec![-2, 0], ..images(1) }, "not empty"),
        (Case { pixels: 1025, ..images(1) }, "1 to 1024 pixels"),
        (Case { channels: 264, ..images(1) }, "1 to 256"),
        (Case { swizzle: 1, ..images(4) }, "no wider than its swizzle"),
        (Case { shape: vec![8, 5], ..images(1) }, "3 to 5 dimensions"),
        (Case { strides: vec![16, 88, 320], ..images(1) }, "multiples of 16"),
        (Case { fill: 1, ..images(1) }, "filled with zeros"),
    ] {
        let result = case.encode(0);
        assert!(matches!(&result, Err(LaunchError::Refused(flaw)) if flaw.contains(words)), "{result:?}");
    }
}

#[test]
fn maps_that_no_source_describes_are_refused() {
    for (case, words) in [
        (Case { interleave: 1, ..images(1) }, "an interleave"),
        (Case { steps: vec![1, 1, 1, 2], ..images(1) }, "between images"),
        (Case { is_foreign: true, ..images(1) }, "without the driver"),
    ] {
        let error = case.run(128).unwrap_err().to_string();
        assert!(error.contains("the emulator lacks") && error.contains(words), "{error}");
    }
}
