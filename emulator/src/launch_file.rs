//! The launch file: one kernel run, described in JSON.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use dsconform_tensor::{DType, FileError, Tensor, TensorFile, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::tensor_map_encoding::Im2col;
use crate::trace::Trace;
use crate::{
    Argument, Card, Counters, Emulator, Fault, Hazards, Launch, LaunchError, Module, Options, TensorMap,
    Waiver,
};

const FORMAT: &str = "dsconform-launch-1";
const MAX_JSON_BYTES: u64 = 1 << 20;
const MAX_PTX_BYTES: u64 = 64 << 20;
/// The limit on all outputs and scratch buffers together.
const MAX_FRESH_BYTES: usize = 4 << 30;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    format: Option<String>,
    ptx: String,
    entry: String,
    grid: Vec<u32>,
    block: Vec<u32>,
    cluster: Option<Vec<u32>>,
    #[serde(default, alias = "sharedBytes", alias = "shared-bytes")]
    shared_bytes: u32,
    #[serde(default)]
    args: Vec<Map<String, Value>>,
    #[serde(default)]
    cooperative: bool,
    #[serde(default)]
    waivers: Vec<Waiver>,
}

#[derive(Debug)]
enum Source {
    Input(String),
    Output {
        name: String,
        dtype: DType,
        shape: Vec<usize>,
    },
    Scratch(usize),
    Scalar(Argument),
    /// Of an input or an output.
    TensorMap {
        tensor: Box<Source>,
        box_shape: Vec<usize>,
        swizzle: u32,
        im2col: Option<Im2col>,
    },
    /// The multimem address of an input or an output.
    Multimem(Box<Source>),
}

/// A tensor in the emulator's memory.
struct Placed<'a> {
    address: u64,
    dtype: DType,
    shape: &'a [usize],
    /// `None` for an output.
    input: Option<&'a Tensor>,
}

/// By name. An input that is named twice is one buffer.
type Tensors<'a> = BTreeMap<&'a str, Placed<'a>>;

/// A launch file with its PTX.
#[derive(Debug)]
pub struct LaunchFile {
    path: PathBuf,
    ptx_path: PathBuf,
    ptx: String,
    module: Module,
    entry: String,
    grid: [u32; 3],
    block: [u32; 3],
    cluster: Option<[u32; 3]>,
    shared_bytes: u32,
    args: Vec<Source>,
    cooperative: bool,
    waivers: Vec<Waiver>,
}

/// What running a launch file gave.
#[derive(Debug)]
pub struct Outcome {
    /// The outputs, and each input that the kernel changed. Bytes that it did not write are poison.
    pub outputs: TensorFile,
    /// The counters; all zero after a fault.
    pub counters: Counters,
    /// What stopped the kernel, if anything.
    pub fault: Option<Fault>,
    /// What else it did wrong. The outputs are complete all the same.
    pub hazards: Hazards,
    /// The [remarks](Hazards::remarks) on the file's waivers, and the notices.
    pub remarks: Vec<String>,
    /// Its trace, if the options ask for one.
    pub trace: Option<Trace>,
    /// What it printed.
    pub printed: String,
}

fn dimensions(key: &str, sizes: &[u32]) -> Result<[u32; 3], String> {
    if !(1..=3).contains(&sizes.len()) {
        return Err(format!("`{key}` must have one to three sizes, not {}", sizes.len()));
    }
    Ok(std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(1)))
}

impl Source {
    fn parse(object: &Map<String, Value>) -> Result<Self, String> {
        fn field<T: serde::de::DeserializeOwned>(
            object: &Map<String, Value>,
            key: &str,
        ) -> Result<T, String> {
            let value = object.get(key).ok_or_else(|| format!("`{key}` is missing"))?;
            T::deserialize(value).map_err(|error| format!("`{key}`: {error}"))
        }
        // JSON has no infinity or NaN, so a float may be a string too.
        let float = |key| match &object[key] {
            Value::String(text) => text.parse().map_err(|_| format!("`{key}`: `{text}` is not a number")),
            _ => field::<f64>(object, key),
        };
        let keys: Vec<&str> = object.keys().map(String::as_str).collect();
        Ok(match keys[..] {
            ["tensor"] => Self::Input(field(object, "tensor")?),
            ["tensor_map"] => {
                let mut map: Map<String, Value> = field(object, "tensor_map")?;
                let box_shape = field(&map, "box")?;
                let swizzle = if map.contains_key("swizzle") { field(&map, "swizzle")? } else { 0 };
                let im2col = map.contains_key("im2col").then(|| field(&map, "im2col")).transpose()?;
                map.retain(|key, _| !matches!(key.as_str(), "box" | "swizzle" | "im2col"));
                Self::TensorMap {
                    tensor: Self::parse_tensor(&map, "tensor_map")?,
                    box_shape,
                    swizzle,
                    im2col,
                }
            }
            ["multimem"] => Self::Multimem(Self::parse_tensor(&field(object, "multimem")?, "multimem")?),
            ["scratch"] => Self::Scratch(field(object, "scratch")?),
            ["i32"] => Self::Scalar(Argument::I32(field(object, "i32")?)),
            ["u32"] => Self::Scalar(Argument::U32(field(object, "u32")?)),
            ["i64"] => Self::Scalar(Argument::I64(field(object, "i64")?)),
            ["u64"] => Self::Scalar(Argument::U64(field(object, "u64")?)),
            ["f32"] => Self::Scalar(Argument::F32(float("f32")? as f32)),
            ["f64"] => Self::Scalar(Argument::F64(float("f64")?)),
            _ if keys.contains(&"output") && keys.len() <= 3 => Self::Output {
                name: field(object, "output")?,
                dtype: field::<String>(object, "dtype")?.parse().map_err(|error| format!("{error}"))?,
                shape: field(object, "shape")?,
            },
            _ => {
                return Err(format!(
                    "has the keys {keys:?}; expected `output` with `dtype` and `shape`, or just one of \
                     `tensor`, `tensor_map`, `multimem`, `scratch`, `i32`, `u32`, `i64`, `u64`, `f32` and `f64`"
                ));
            }
        })
    }

    /// The input or the output within the argument `key`.
    fn parse_tensor(object: &Map<String, Value>, key: &str) -> Result<Box<Self>, String> {
        if !object.contains_key("tensor") && !object.contains_key("output") {
            return Err(format!("`{key}` needs `tensor` or `output`"));
        }
        Self::parse(object).map(Box::new)
    }

    /// Puts what the argument `index` needs on the device.
    fn pass<'a>(
        &'a self,
        index: usize,
        inputs: &'a TensorFile,
        emulator: &mut Emulator,
        tensors: &mut Tensors<'a>,
    ) -> Result<Argument, String> {
        let &Placed { address, dtype, shape, .. } = match self.target() {
            Self::Scratch(bytes) => {
                return Ok(Argument::U64(emulator.allocate(&format!("args[{index}]"), *bytes)));
            }
            Self::Input(name) if tensors.contains_key(name.as_str()) => &tensors[name.as_str()],
            Self::Input(name) => {
                let tensor = inputs.tensors.get(name).ok_or_else(|| {
                    format!(
                        "the inputs have no tensor `{name}`, only {:?}",
                        Vec::from_iter(inputs.tensors.keys())
                    )
                })?;
                let bytes = tensor.to_bytes();
                let address = emulator.allocate(name, bytes.len());
                emulator.write(address, &bytes).map_err(|error| error.to_string())?;
                &*tensors.entry(name).or_insert(Placed {
                    address,
                    dtype: tensor.dtype(),
                    shape: tensor.shape(),
                    input: Some(tensor),
                })
            }
            Self::Output { name, dtype, shape } => {
                let address = emulator.allocate(name, self.fresh_bytes());
                &*tensors.entry(name).or_insert(Placed { address, dtype: *dtype, shape, input: None })
            }
            Self::Scalar(scalar) => return Ok(scalar.clone()),
            Self::TensorMap { .. } | Self::Multimem(_) => unreachable!("arguments nest only once"),
        };
        let (box_shape, swizzle, im2col) = match self {
            Self::TensorMap { box_shape, swizzle, im2col, .. } => (box_shape, swizzle, im2col),
            Self::Multimem(_) => return Ok(Argument::U64(Emulator::multimem_address(address))),
            _ => return Ok(Argument::U64(address)),
        };
        let stride =
            |axis| shape[axis..].iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        let strides = &Vec::from_iter((1..shape.len()).map(stride));
        let map = TensorMap { address, dtype, shape, strides, box_shape, swizzle: *swizzle };
        Ok(Argument::Bytes(map.encode_as(im2col.as_ref())?.into()))
    }

    /// What the argument points to, directly or not.
    fn target(&self) -> &Self {
        match self {
            Self::TensorMap { tensor, .. } | Self::Multimem(tensor) => tensor,
            _ => self,
        }
    }

    fn fresh_bytes(&self) -> usize {
        match self.target() {
            Self::Output { dtype, shape, .. } => Tensor::byte_size(*dtype, shape).unwrap_or(usize::MAX),
            Self::Scratch(bytes) => *bytes,
            _ => 0,
        }
    }
}

fn parse_arguments(objects: &[Map<String, Value>]) -> Result<Vec<Source>, String> {
    let parse = |(index, object)| Source::parse(object).map_err(|cause| format!("args[{index}]: {cause}"));
    let args: Vec<Source> = objects.iter().enumerate().map(parse).collect::<Result<_, _>>()?;
    if args.iter().map(Source::fresh_bytes).fold(0, usize::saturating_add) > MAX_FRESH_BYTES {
        return Err(format!("outputs and scratch exceed the limit of {} GiB", MAX_FRESH_BYTES >> 30));
    }
    let mut is_output = BTreeMap::new();
    for source in args.iter().map(Source::target) {
        let (Source::Input(name) | Source::Output { name, .. }) = source else { continue };
        let output = matches!(source, Source::Output { .. });
        if is_output.insert(name, output).is_some_and(|earlier| earlier || output) {
            return Err(format!("the output `{name}` shares its name with another argument"));
        }
    }
    Ok(args)
}

impl LaunchFile {
    /// Reads the launch file at `path`, and parses the PTX that it names.
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let failed = |cause: String| FileError::new(path.display(), cause);
        let stored: Stored = serde_json::from_str(&read_text(path, MAX_JSON_BYTES)?)
            .map_err(|error| failed(format!("not a launch file: {error}")))?;
        if let Some(format) = stored.format.filter(|format| format != FORMAT) {
            return Err(failed(format!("the format is `{format}`, but this version reads `{FORMAT}`")));
        }
        let grid = dimensions("grid", &stored.grid).map_err(failed)?;
        let block = dimensions("block", &stored.block).map_err(failed)?;
        let cluster =
            stored.cluster.map(|sizes| dimensions("cluster", &sizes)).transpose().map_err(failed)?;
        let args = parse_arguments(&stored.args).map_err(failed)?;
        let ptx_path = path.parent().unwrap_or(path).join(stored.ptx.replace('\\', "/"));
        let ptx = read_text(&ptx_path, MAX_PTX_BYTES)?;
        let module = Module::parse(&ptx).map_err(|error| FileError::new(ptx_path.display(), error))?;
        let Stored { entry, shared_bytes, cooperative, waivers, .. } = stored;
        Ok(Self {
            path: path.to_owned(),
            ptx_path,
            ptx,
            module,
            entry,
            grid,
            block,
            cluster,
            shared_bytes,
            args,
            cooperative,
            waivers,
        })
    }

    /// The PTX file that it names.
    pub fn ptx_path(&self) -> &Path {
        &self.ptx_path
    }

    /// As [`Module::ask_for_registers`], or [`Module::require_registers`] if `always`.
    /// `count` takes the PTX, and the GPU that runs it if that is `card`.
    pub fn ask_for_registers(
        &self,
        always: bool,
        card: Option<Card>,
        count: impl FnOnce(&str, Card) -> HashMap<String, u32>,
    ) {
        if let Ok(card) = self.module.card(card) {
            let count = || count(&self.ptx, card);
            if always {
                self.module.require_registers(count)
            } else {
                self.module.ask_for_registers(&self.entry, self.block, count)
            }
        }
    }

    /// Runs the kernel on `inputs`. A fault is an outcome; an error means that the input is unusable.
    pub fn run(&self, inputs: &TensorFile, options: Options) -> Result<Outcome, FileError> {
        let failed = |cause: &dyn ToString| FileError::new(self.path.display(), cause.to_string());
        let mut emulator = Emulator::new(Options { is_cooperative: self.cooperative, ..options });
        let mut tensors = Tensors::new();
        let mut args = Vec::new();
        for (index, source) in self.args.iter().enumerate() {
            let argument = source.pass(index, inputs, &mut emulator, &mut tensors);
            args.push(argument.map_err(|cause| failed(&format!("args[{index}]: {cause}")))?);
        }

        let Self { grid, block, cluster, shared_bytes, .. } = *self;
        let launch = Launch { entry: &self.entry, grid, block, cluster, shared_bytes, args: &args };
        let mut hazards = Hazards::default();
        emulator.waive(self.waivers.clone());
        let (counters, fault) = match emulator.launch_noting(&self.module, &launch, &mut hazards) {
            Ok(counters) => (counters, None),
            Err(LaunchError::Fault(fault)) => (Counters::default(), Some(fault)),
            Err(error @ LaunchError::Instruction { .. }) => {
                return Err(FileError::new(self.ptx_path.display(), error));
            }
            Err(error) => return Err(failed(&error)),
        };

        let mut outputs = TensorFile::default();
        for (name, Placed { address, dtype, shape, input }) in tensors {
            let mut after = Tensor::zeros(dtype, shape);
            emulator.read(address, after.storage_mut()).map_err(|error| failed(&error))?;
            let is_output =
                |source: &Source| matches!(source, Source::Output { name: output, .. } if output == name);
            if self.args.iter().map(Source::target).any(is_output)
                || input.is_some_and(|input| after.storage() != input.to_bytes())
            {
                outputs.tensors.insert(name.to_owned(), after);
            }
        }
        let remarks = hazards.remarks(&self.waivers);
        Ok(Outcome {
            outputs,
            counters,
            fault,
            hazards,
            remarks,
            trace: emulator.take_trace(),
            printed: emulator.take_printed(),
        })
    }
}
