//! Layouts, tensor files and text files.

use dsconform_tensor::{DType, Generator, Header, Tensor, TensorFile, read_text};

fn sample_file() -> (tempfile::TempDir, std::path::PathBuf, Tensor) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.safetensors");
    let tensor = Generator::new(1, "x").tensor(DType::BF16, &[2, 3, 5], 0.0, 1.0);
    let mut file = TensorFile::default();
    file.tensors.insert("x".to_owned(), tensor.padded(3, 64));
    file.metadata.insert("engine".to_owned(), "test".to_owned());
    file.write(&path).unwrap();
    (folder, path, tensor)
}

#[test]
fn padding_keeps_the_values_and_poisons_the_rest() {
    let tensor = Tensor::from_fn(DType::U8, &[2, 2], |index| index as f64);
    let padded = tensor.padded(1, 2);
    assert_eq!(padded.storage(), [255, 255, 0, 1, 255, 2, 3, 255, 255, 255]);
    assert_eq!(
        (padded.strides(), padded.is_contiguous(), padded.to_f64()),
        (&[3, 1][..], false, tensor.to_f64())
    );
}

#[test]
fn any_strides_keep_the_values_within_a_limit() {
    let tensor = Tensor::from_fn(DType::U8, &[2, 2], |index| index as f64);
    let transposed = tensor.with_strides(&[1, 3], 1, 99).unwrap();
    assert_eq!(transposed.storage(), [255, 0, 2, 255, 1, 3, 255]);
    assert_eq!((transposed.is_contiguous(), transposed.to_f64()), (false, tensor.to_f64()));
    assert!(
        tensor.with_strides(&[usize::MAX, 1], 1, 99).is_none() && tensor.with_strides(&[1], 1, 99).is_none()
    );
}

#[test]
fn a_clone_does_not_see_later_writes() {
    let original = Tensor::zeros(DType::F32, &[2]);
    let mut copy = original.clone();
    copy.elements_mut::<f32>()[1] = 7.0;
    assert_eq!((original.to_f64(), copy.to_f64()), (vec![0.0, 0.0], vec![0.0, 7.0]));
}

#[test]
fn a_strided_tensor_is_stored_contiguously() {
    let (_folder, path, tensor) = sample_file();
    let file = TensorFile::read(&path).unwrap();
    assert_eq!((file.tensors["x"].to_bytes(), file.metadata["engine"].as_str()), (tensor.to_bytes(), "test"));
}

#[test]
fn every_truncation_is_an_error_that_names_the_file() {
    let bytes = std::fs::read(&sample_file().1).unwrap();
    for length in 0..bytes.len() {
        assert!(TensorFile::parse("cut", &bytes[..length]).unwrap_err().to_string().starts_with("cut: "));
    }
}

#[test]
fn an_lfs_pointer_is_recognised() {
    let error = TensorFile::parse("x", b"version https://git-lfs.github.com/spec/v1\n").unwrap_err();
    assert!(error.to_string().contains("git lfs pull"));
}

#[test]
fn text_reads_alike_in_every_encoding() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    for bytes in [&b"a\nb"[..], b"\xef\xbb\xbfa\r\nb", b"a\rb", b"\xff\xfea\0\n\0b\0", b"\xfe\xff\0a\0\n\0b"]
    {
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(read_text(&path, 10).unwrap(), "a\nb");
        assert!(read_text(&path, 2).unwrap_err().cause.contains("limit"));
    }
}

#[test]
fn bytes_that_are_not_text_are_rejected() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    for bytes in [&b"caf\xe9"[..], b"a\0b\0", b"\xff\xfea\0b", b"\xff\xfe\0\xd8"] {
        std::fs::write(&path, bytes).unwrap();
        assert!(read_text(&path, 10).unwrap_err().cause.contains("not UTF-8"), "{bytes:?}");
    }
}

#[test]
fn a_streamed_file_is_one_that_the_safetensors_library_reads() {
    let metadata = [("engine".to_owned(), "test".to_owned())].into();
    let header = Header::encode(&metadata, [("b", DType::F32, &[1][..]), ("a", DType::U8, &[2][..])]);
    let bytes = [&header[..], &1.5f32.to_le_bytes(), &[7, 9]].concat();
    assert_eq!(safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor("a").unwrap().data(), [7, 9]);
    let file = TensorFile::parse("streamed", &bytes).unwrap();
    assert_eq!((file.tensors["b"].to_f64(), file.metadata), (vec![1.5], metadata));
}
