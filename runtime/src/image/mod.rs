//! Finds the PTX in the images that programs load: fat binaries, cubins and text.

mod cubin;
mod fat_binary;
mod ptx;
mod registers;
mod source_lines;

pub use cubin::{ELF_MAGIC, elf_size};
pub use fat_binary::{FAT_MAGIC, fat_size};
pub use ptx::Ptx;

/// The PTX of the code that a GPU of `architecture` would run from `image`, or why there is none.
pub fn ptx_of(image: &[u8], architecture: u32) -> Result<Ptx, String> {
    let ptx = if image.starts_with(&FAT_MAGIC) {
        fat_binary::ptx_of(image, architecture).ok_or("its fat binary cannot be read")?
    } else if image.starts_with(&ELF_MAGIC) {
        cubin::ptx_of(image).map(|text| Ptx::assembled(text, image))
    } else {
        Some(Ptx::from_text(image))
    };
    ptx.ok_or_else(|| {
        format!(
            "it has no PTX for sm_{architecture}, as wheels mostly hold only SASS. Build it from its source under the \
             emulator, which makes nvcc keep the PTX: `dsconform emulate -- pip install --no-build-isolation SOURCE`. \
             If it is compiled just in time, clear that cache first. NVRTC needs `-lineinfo`"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PTX: u16 = 1;
    const SASS: u16 = 2;

    fn fat(entries: &[(u16, u32, &str)]) -> Vec<u8> {
        let mut body = Vec::new();
        for &(kind, architecture, text) in entries {
            let mut header = [0; 64];
            header[..2].copy_from_slice(&kind.to_le_bytes());
            header[4] = 64;
            header[8] = text.len() as u8;
            header[28] = architecture as u8;
            body.extend(header.iter().chain(text.as_bytes()));
        }
        [&FAT_MAGIC[..], &[1, 0, 16, 0], &body.len().to_le_bytes(), &body].concat()
    }

    #[test]
    fn the_newest_ptx_that_the_gpu_can_run_is_taken() {
        let image = fat(&[(PTX, 80, "old"), (SASS, 80, "sass"), (PTX, 89, "newer"), (PTX, 100, "too new")]);
        assert_eq!(ptx_of(&image, 90).unwrap().text, "newer");
        assert_eq!(ptx_of(&image, 80).unwrap().text, "old");
    }

    /// The GPU would run the SASS, which may take other branches on `__CUDA_ARCH__`.
    #[test]
    fn older_ptx_does_not_stand_for_the_gpus_own_sass() {
        let image = fat(&[(PTX, 80, "old"), (SASS, 90, "sass")]);
        assert!(ptx_of(&image, 90).unwrap_err().contains("no PTX for sm_90"));
        assert_eq!(ptx_of(&fat(&[(SASS, 90, "sass"), (PTX, 90, "same")]), 90).unwrap().text, "same");
    }

    #[test]
    fn a_truncated_image_is_refused() {
        let image = fat(&[(PTX, 90, "text")]);
        assert!((FAT_MAGIC.len()..image.len()).all(|size| ptx_of(&image[..size], 90).is_err()));
    }
}
