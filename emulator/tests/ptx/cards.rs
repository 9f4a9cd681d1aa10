//! Which card runs which target, and which target has which instruction.

use dsconform_emulator::Card::{A100, B200, H100, Rtx4090, Rtx5090};
use dsconform_emulator::{Argument, Card, Emulator, Launch, LaunchError, Module};

use crate::Program;

#[test]
fn a_target_runs_on_the_cards_that_a_driver_would_allow() {
    for (target, cards) in [
        ("sm_80", &Card::ALL[..]),
        ("sm_89", &[H100, B200, Rtx4090, Rtx5090]),
        ("sm_90", &[H100, B200, Rtx5090]),
        ("sm_90a", &[H100]),
        ("sm_100", &[B200, Rtx5090]),
        ("sm_100a", &[B200]),
        ("sm_100f", &[B200]),
        ("sm_120f", &[Rtx5090]),
        ("sm_103a", &[]),
        ("sm_121f", &[]),
        ("compute_90", &[]),
    ] {
        let module = Module::parse(&Program::on(target, 1, "").source).unwrap();
        let running = Vec::from_iter(Card::ALL.into_iter().filter(|&card| module.card(Some(card)).is_ok()));
        assert_eq!(running, cards, "{target}");
        assert_eq!(module.card(None).ok(), cards.first().copied(), "{target}");
    }
    assert_eq!(Card::ALL.map(|card| card.to_string().parse()), Card::ALL.map(Ok));
}

#[test]
fn an_instruction_that_the_target_lacks_is_an_error() {
    for (instruction, lacking, having) in [
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 1.0, 1.0", "sm_86", "sm_89"),
        ("add.bf16x2 %r0, 0, 0", "sm_89", "sm_90"),
        ("wgmma.fence.sync.aligned", "sm_100a", "sm_90a"),
        ("setmaxnreg.inc.sync.aligned.u32 64", "sm_100", "sm_100f"),
        ("add.f32x2 %d0, 0, 0", "sm_90a", "sm_120"),
        ("max.f32 %r0, 1.0, 2.0, 3.0", "sm_90a", "sm_100"),
        ("tcgen05.wait::ld.sync.aligned", "sm_120a", "sm_100f"),
        ("ld.global.v4.b64 {%d0, %d1, %d2, %d3}, [%in]", "sm_90a", "sm_100"),
    ] {
        let body = format!("{instruction};");
        let error = Program::on(lacking, 32, &body).run().unwrap_err();
        assert!(
            matches!(&error, LaunchError::Instruction { reason, .. } if reason.contains(lacking)),
            "{error}"
        );
        Program::on(having, 32, &body).run().unwrap();
    }
}

#[test]
fn a_block_must_fit_its_card() {
    let launch = |card, registers: u32, threads, shared_bytes| {
        let module = Module::parse(&Program::new(1, "").source)
            .unwrap()
            .with_registers([("test".into(), registers)].into());
        let mut emulator = Emulator::default();
        emulator.options_mut().card = Some(card);
        let args = &[Argument::U64(0), Argument::U64(0)];
        let launch =
            Launch { entry: "test", grid: [1; 3], block: [threads, 1, 1], cluster: None, shared_bytes, args };
        emulator.launch(&module, &launch).map(drop).map_err(|error| error.to_string())
    };
    launch(H100, 168, 384, 0).unwrap();
    // 13 warps of 152 have fewer registers than an SM, but four of them share one quarter.
    assert!(launch(H100, 152, 416, 0).unwrap_err().contains("room for 384"));
    assert!(launch(B200, 65, 1024, 0).unwrap_err().contains("room for 896"));
    launch(A100, 32, 32, 100 << 10).unwrap();
    assert!(launch(Rtx4090, 32, 32, 100 << 10).unwrap_err().contains("shared memory"));
}
