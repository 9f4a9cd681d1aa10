//! numpy's `.npy`: a Python literal that describes one array, and then its bytes.

use std::io::Read;
use std::sync::LazyLock;

use dsconform_tensor::DType;
use regex::Regex;

use super::{Cause, Contents, Location, row_major};

/// numpy's own limit is 10,000.
const MAX_HEADER_BYTES: u64 = 1 << 16;

const TYPES: [(&str, DType); 12] = [
    ("f8", DType::F64),
    ("f4", DType::F32),
    ("f2", DType::F16),
    ("i8", DType::I64),
    ("i4", DType::I32),
    ("i2", DType::I16),
    ("i1", DType::I8),
    ("u8", DType::U64),
    ("u4", DType::U32),
    ("u2", DType::U16),
    ("u1", DType::U8),
    ("b1", DType::Bool),
];

static ENTRY: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"['"](descr|fortran_order|shape)['"]\s*:\s*(?:['"]([^'"]*)['"]|\(([^)]*)\)|(\w+))"#)
        .expect("it is valid")
});

pub(super) fn index(file: &mut impl Read, size: u64) -> Result<Contents, Cause> {
    let mut take = |count: u64| {
        let mut bytes = Vec::new();
        match file.by_ref().take(count).read_to_end(&mut bytes)? as u64 == count {
            true => Ok(bytes),
            false => Err(Cause::from("the file is truncated within its header")),
        }
    };
    let width = match take(8)?[..] {
        [0x93, b'N', b'U', b'M', b'P', b'Y', major @ 1..=3, _] => {
            if major == 1 {
                2
            } else {
                4
            }
        }
        _ => return Err("this is not an `.npy` file of version 1 to 3".into()),
    };
    let length = take(width)?.iter().rev().fold(0, |length, &byte| length << 8 | u64::from(byte));
    if length > MAX_HEADER_BYTES {
        return Err(format!("its header claims {length} bytes; the limit is {MAX_HEADER_BYTES}").into());
    }
    let header = String::from_utf8_lossy(&take(length)?).into_owned();
    let entry = |key: &str| {
        let found = ENTRY.captures_iter(&header).find(|found| &found[1] == key);
        let value = found.and_then(|found| found.iter().skip(2).flatten().next()).map(|value| value.as_str());
        value.ok_or_else(|| format!("its header has no plain `{key}`; it must hold an array of numbers"))
    };
    let extents = entry("shape")?
        .split(',')
        .map(|extent| extent.trim().trim_end_matches('L'))
        .filter(|extent| !extent.is_empty());
    let shape: Vec<usize> = extents
        .map(str::parse)
        .collect::<Result<_, _>>()
        .map_err(|_| "its shape is not made of whole numbers")?;
    let strides = match entry("fortran_order")? {
        "False" => row_major(&shape),
        "True" => row_major(&Vec::from_iter(shape.iter().rev().copied())).into_iter().rev().collect(),
        _ => return Err("its `fortran_order` is neither True nor False".into()),
    };
    let location = Location::new(dtype(entry("descr")?)?, shape, strides, 8 + width + length..size)?;
    Ok(Contents { tensors: vec![(String::new(), location)], ..Contents::default() })
}

fn dtype(description: &str) -> Result<DType, Cause> {
    let code = description.trim_start_matches(['<', '|', '=']);
    let hint = match (TYPES.iter().find(|(own, _)| *own == code), code) {
        (Some(&(_, dtype)), _) => return Ok(dtype),
        (None, "O") => "objects are pickled, and a pickle is never executed",
        (None, "V2" | "V1") => "numpy does not record bfloat16 or FP8 as such; save it as float32",
        (None, _) => "only little-endian floats, integers and booleans are read",
    };
    Err(format!("its type is `{}`: {hint}", description.escape_debug()).into())
}
