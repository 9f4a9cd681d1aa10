//! The mock driver must read parameters where real cubins do.

use std::collections::BTreeMap;

use dsconform_emulator::Module;
use dsconform_kernels::ptx::{self, Assembler};
use dsconform_mock_driver::parameter_layout;

/// That of our Hopper kernels: a structure that starts with tensor maps.
const MAPS: &str = ".param .align 64 .b8 a[384]";
const MIXED: &str = ".param .u32 a, .param .align 64 .b8 b[128], .param .u8 c, .param .u64 d, \
    .param .align 16 .b8 e[16], .param .align 32 .b8 f[32]";

/// A target, a kernel's parameters, and their offsets in the cubin of ptxas 12.4.131.
const RECORDED: [(&str, &str, &[usize]); 6] = [
    ("sm_80", MAPS, &[0x20]),
    ("sm_90", MAPS, &[0x30]),
    ("sm_90a", MAPS, &[0x30]),
    ("sm_90", ".param .align 8 .b8 a[96]", &[0]),
    ("sm_80", MIXED, &[0, 0x20, 0xa0, 0xa8, 0xb0, 0xc0]),
    ("sm_90", MIXED, &[0, 0x30, 0xb0, 0xb8, 0xc0, 0xd0]),
];

fn kernel_with(target: &str, parameters: &str) -> String {
    format!(".version 8.4\n.target {target}\n.address_size 64\n.visible .entry k({parameters}) {{ ret; }}\n")
}

fn mock_offsets(ptx: &str, target: &str, entry: &str) -> Vec<usize> {
    let layout = parameter_layout(ptx, &Module::parse(ptx).unwrap(), entry, target).unwrap();
    layout.into_iter().map(|bytes| bytes.start).collect()
}

/// Where the cubin reads each parameter. The kernel's `.nv.info` section has a record for each, whose halfwords are its
/// length, the parameter's index, and the offset.
fn cubin_offsets(assembler: &Assembler, ptx: &str, target: &str, entry: &str) -> Vec<usize> {
    let (_, listing) = assembler.listing(ptx, target, Some(&[])).unwrap();
    let (_, rest) = listing.split_once(&format!(".section\t.nv.info.{entry},")).unwrap();
    let section = rest.split(".section\t").next().unwrap();
    let offset = |record: &str| {
        let mut halfwords = record.split(".short").skip(2).map(|rest| {
            usize::from_str_radix(rest.split_whitespace().next().unwrap().trim_start_matches("0x"), 16)
                .unwrap()
        });
        (halfwords.next().unwrap(), halfwords.next().unwrap())
    };
    BTreeMap::from_iter(section.split("EIATTR_KPARAM_INFO").skip(1).map(offset)).into_values().collect()
}

#[test]
fn the_mock_has_the_recorded_layouts() {
    for (target, parameters, offsets) in RECORDED {
        assert_eq!(
            mock_offsets(&kernel_with(target, parameters), target, "k"),
            offsets,
            "{target}: {parameters}"
        );
    }
}

#[test]
#[ignore = "needs NVIDIA's ptxas and nvdisasm, which pip installs"]
fn ptxas_has_the_recorded_layouts() {
    let assembler = Assembler::new(None).unwrap();
    for (target, parameters, offsets) in RECORDED {
        let found = cubin_offsets(&assembler, &kernel_with(target, parameters), target, "k");
        assert_eq!(found, offsets, "{target}: {parameters}");
    }
    for (_, text) in ptx::modules().unwrap().into_iter().filter(|(name, _)| name.ends_with("_sm90a")) {
        let module = Module::parse(text).unwrap();
        let entry = module.entries().next().unwrap();
        let found = cubin_offsets(&assembler, text, "sm_90a", entry);
        assert_eq!(found, mock_offsets(text, "sm_90a", entry), "{entry}");
    }
}
