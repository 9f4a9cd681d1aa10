//! numpy's `.npy`: npyz parses the header, and the array's bytes follow it.

use std::io::{ErrorKind, Read};

use dsconform_tensor::DType;
use npyz::NpyHeader;

use super::location::{Contents, Location};
use crate::cause::{Cause, bail, ensure};

/// numpy's own limit is 10,000.
const MAX_HEADER_BYTES: u32 = 1 << 16;
/// The header of an array of numbers opens two. The time to parse one doubles with each level of nesting.
const MAX_BRACKETS: usize = 8;
const STRUCTURED: &str = "it holds a structured array, but must hold an array of numbers";

pub(super) fn index(file: &mut dyn Read, size: u64) -> Result<Contents, Cause> {
    let bytes = header_bytes(file)?;
    let header = NpyHeader::from_reader(&bytes[..]).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => "the file is truncated within its header".to_owned(),
        // A syntax error goes on to quote the whole header.
        _ => format!("its header is not valid: {}", error.to_string().lines().next().unwrap_or_default()),
    })?;
    let [shape, strides] =
        [header.shape(), header.strides()].map(|axes| axes.iter().map(|&value| value as usize).collect());
    let location = Location::new(dtype(header.dtype())?, shape, strides, bytes.len() as u64..size)?;
    Ok(Contents { tensors: vec![(String::new(), location)], ..Contents::default() })
}

/// Everything before the array's data, within the limits. npyz has no limits of its own.
fn header_bytes(file: &mut dyn Read) -> Result<Vec<u8>, Cause> {
    let mut bytes = Vec::new();
    file.take(12).read_to_end(&mut bytes)?;
    let length = match *bytes.strip_prefix(b"\x93NUMPY").unwrap_or_default() {
        [1, _, a, b, _, _] => u32::from_le_bytes([a, b, 0, 0]).saturating_sub(2),
        [_, _, a, b, c, d] => u32::from_le_bytes([a, b, c, d]),
        _ => bail!("this is not an `.npy` file, or it is truncated"),
    };
    ensure!(length <= MAX_HEADER_BYTES, "its header claims {length} bytes; the limit is {MAX_HEADER_BYTES}");
    file.take(length.into()).read_to_end(&mut bytes)?;
    let brackets = bytes.iter().filter(|byte| b"([{".contains(byte)).count();
    ensure!(brackets <= MAX_BRACKETS, "{STRUCTURED}");
    Ok(bytes)
}

fn dtype(description: npyz::DType) -> Result<DType, Cause> {
    let npyz::DType::Plain(scalar) = description else { return Err(STRUCTURED.into()) };
    let name = scalar.to_string();
    let hint = match name.trim_start_matches(['<', '|']) {
        "b1" => return Ok(DType::Bool),
        "f2" => return Ok(DType::F16),
        "f4" => return Ok(DType::F32),
        "f8" => return Ok(DType::F64),
        code if code.starts_with(['i', 'u']) => {
            return Ok(format!("{}{}", &code[..1], 8 * scalar.size_field()).parse()?);
        }
        "V2" | "V1" => "numpy does not record bfloat16 or FP8 as such; save it as float32",
        _ if scalar.uses_pickled_array() => "objects are pickled, and a pickle is never executed",
        _ => "only little-endian floats, integers and booleans are read",
    };
    Err(format!("its type is `{name}`: {hint}").into())
}
