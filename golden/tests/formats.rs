//! The readers of `.pt` and `.npy`, on files that torch and numpy wrote and on hostile ones.

use std::io::{Cursor, Write};

use dsconform_golden::Format;

fn sample(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/dumps/files/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// A tensor's name, shape and values.
type Named = (String, Vec<usize>, Vec<f64>);

fn read(format: Format, bytes: &[u8]) -> Result<Vec<Named>, String> {
    let mut file = Cursor::new(bytes);
    let tensors = format.index(&mut file).map_err(|cause| cause.to_string())?.tensors.into_iter();
    let tensors = tensors.map(|(name, location)| (name, location.read(&mut file).unwrap()));
    Ok(tensors.map(|(name, tensor)| (name, tensor.shape().to_vec(), tensor.to_f64())).collect())
}

fn archive_of(pickle: &[u8]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in [("a/data.pkl", pickle), ("a/data/0", &[0; 8])] {
        let stored =
            zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        archive.start_file(name, stored).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

const SAMPLES: [(Format, &str, usize); 4] = [
    (Format::Torch, "protocol-2.pt", 6),
    (Format::Torch, "protocol-5.pt", 6),
    (Format::Npy, "rows.npy", 1),
    (Format::Npy, "columns.npy", 1),
];

#[test]
fn views_types_and_orders_all_give_the_same_values() {
    for (format, file, count) in SAMPLES {
        let tensors = read(format, &sample(file)).unwrap();
        assert_eq!(tensors.len(), count, "{file}");
        for (name, shape, values) in &tensors {
            assert_eq!(
                (&shape[..], values),
                (&[2, 3, 4][..], &Vec::from_iter((0..24).map(f64::from))),
                "{file}: {name}"
            );
        }
        assert!(count == 1 || tensors[5].0 == "nested.1.deeper.1");
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    for (format, file, _) in SAMPLES {
        let bytes = sample(file);
        for length in (0..bytes.len()).step_by(7) {
            assert!(read(format, &bytes[..length]).unwrap_err().contains("truncated"), "{file} at {length}");
        }
    }
}

#[test]
fn a_pickle_that_does_anything_else_is_refused() {
    let tensor = |shape: &str| {
        let storage = "(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x02tQ";
        format!("ctorch._utils\n_rebuild_tensor_v2\n({storage}K\0({shape}t(K\x01ttR.").into_bytes()
    };
    assert_eq!(read(Format::Torch, &archive_of(&tensor("K\x02"))).unwrap()[0].2, [0.0; 2]);
    let doubling = [b"]q\0".to_vec(), b"h\0\x86q\0".repeat(30), b".".to_vec()].concat();
    for (pickle, cause) in [
        (&b"cbuiltins\nprint\nU\x02hi\x85R."[..], "names `builtins.print`"),
        (b"\x80\x04\x8c\x05torch\x8c\x04load\x93)R.", "names `torch.load`"),
        (b"ctorch\nFloatStorage\n)R.", "not a tensor constructor"),
        (b"(ibuiltins\nprint\n.", "opcode 0x69"),
        (b"]q\0h\0a.", "beyond the limits"),
        (&doubling, "beyond the limits"),
        (&tensor("K\x03"), "has only 8 bytes"),
        (b"X\xff\xff\xff\xff", "truncated"),
    ] {
        let error = read(Format::Torch, &archive_of(pickle)).unwrap_err();
        assert!(error.contains(cause), "{cause}: {error}");
    }
    let objects = String::from_utf8_lossy(&sample("rows.npy")[10..128]).replace("'<f2'", "'|O' ");
    let objects = [&sample("rows.npy")[..10], objects.as_bytes(), &[b' '; 64]].concat();
    assert!(read(Format::Npy, &objects).unwrap_err().contains("never executed"));
}

/// An `.npy` file of `version` with this header and 16 bytes of data.
fn npy(version: u8, header: &str) -> Vec<u8> {
    let length = (header.len() as u32).to_le_bytes();
    [
        b"\x93NUMPY",
        &[version, 0][..],
        &length[..if version == 1 { 2 } else { 4 }],
        header.as_bytes(),
        &[0; 16],
    ]
    .concat()
}

fn npy_header(descr: &str, shape: &str) -> String {
    format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}\n")
}

#[test]
fn every_npy_version_and_numeric_type_is_read() {
    let types = ["<f2", "<f4", "<f8", "|i1", "<i2", "<i4", "<i8", "|u1", "<u2", "<u4", "<u8", "|b1"];
    let names = ["F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "BOOL"];
    for ((descr, name), version) in types.into_iter().zip(names).zip((1..=3).cycle()) {
        let mut file = Cursor::new(npy(version, &npy_header(&format!("'{descr}'"), "(2,)")));
        let (_, location) = &Format::Npy.index(&mut file).unwrap().tensors[0];
        assert_eq!(format!("{:?}", location.read(&mut file).unwrap()), format!("{name}[2]"));
    }
}

#[test]
fn an_unusable_npy_header_is_refused_with_its_cause() {
    for (header, cause) in [
        (npy_header("'>f4'", "(2,)"), "little-endian"),
        (npy_header("'<V2'", "(2,)"), "bfloat16"),
        (npy_header("[('a', '<f4')]", "(2,)"), "structured"),
        (npy_header("'<f4'", "(-2,)"), "negative"),
        (npy_header("'<f4'", "(4294967296, 4294967296, 4)"), "has only 16 bytes"),
        (npy_header("'<f4'", "(2,"), "not valid"),
        ("[".repeat(60_000), "array of numbers"),
        (" ".repeat(70_000), "the limit is 65536"),
    ] {
        let error = read(Format::Npy, &npy(2, &header)).unwrap_err();
        assert!(error.contains(cause) && error.len() < 200, "{cause}: {error}");
    }
}
