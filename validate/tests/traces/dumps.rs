//! What real engines wrote while they served, and dumps that are made from that.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use dsconform_golden::{ImportOptions, TraceFile};
use dsconform_reference::profile::Profile;
use dsconform_reports::{Phase, Place, StageResult, ValidateReport, Verdict};
use dsconform_tensor::{DType, Tensor, TensorFile};
use dsconform_validate::{CheckpointVocabulary, ValidateOptions, diff_traces, validate};

use crate::bench::Bench;

/// The golden whose model all the dumps are of.
pub const MODEL: &str = "vllm-0.9.0/v3-served.float32";

fn real(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../golden/dumps").join(name)
}

pub fn judge(bench: &Bench, source: &Path, import: ImportOptions) -> Result<ValidateReport, String> {
    let options = ValidateOptions { import, ..Default::default() };
    validate(&bench.checkpoint(), source, &options, &bench.job(&|_| ControlFlow::Continue(())))
        .map_err(|error| format!("{error:#}"))
}

fn report(name: &str) -> ValidateReport {
    judge(&Bench::new(MODEL), &real(name), ImportOptions::default()).unwrap()
}

fn first_failure(report: &ValidateReport) -> &StageResult {
    report.stages.iter().find(|stage| stage.verdict == Verdict::Fail).unwrap()
}

fn verdicts(report: &ValidateReport) -> Vec<Verdict> {
    report.phases.values().map(|phase| phase.verdict).collect()
}

#[test]
fn sound_captures_and_dumps_pass_in_both_phases() {
    let bench = Bench::new(MODEL);
    for (name, ranks, tokens, stages, phases) in [
        ("transformers", None, 32, 16, 2),
        ("two-ranks", None, 32, 16, 2),
        ("vllm", None, 32, 16, 2),
        ("sglang", None, 32, 14, 2),
        ("sglang-dumpers/dumper", None, 15, 12, 2),
        ("sglang-dumpers/hooks", Some(1), 15, 10, 2),
        ("transformers-debugger", None, 10, 11, 1),
    ] {
        let report = judge(&bench, &real(name), ImportOptions { ranks, ..Default::default() }).unwrap();
        let found = (report.tokens, report.stages.len(), report.skipped.len(), verdicts(&report));
        assert_eq!(found, (tokens, stages, 0, vec![Verdict::Pass; phases]), "{name}: {report}");
    }
}

#[test]
fn a_fault_in_decode_alone_is_located() {
    let report = report("transformers-decode-fault");
    let decode = &report.phases[&Phase::Decode];
    assert_eq!(verdicts(&report), [Verdict::Pass, Verdict::Fail]);
    assert_eq!(decode.first_divergence.as_deref(), Some("layers.1.attn.heads"));
    assert_eq!(decode.place, Some(Place { sequence: 0, step: 2, position: 5 }));
}

#[test]
fn a_fault_on_rank_1_alone_is_located() {
    for (name, stage) in
        [("two-ranks-heads-fault", "layers.1.attn.heads"), ("two-ranks-norm-fault", "layers.1.ffn_in")]
    {
        let report = report(name);
        assert_eq!(
            (first_failure(&report).name.as_str(), &first_failure(&report).ranks[..]),
            (stage, &[1][..]),
            "{report}"
        );
    }
    let rank_1 = ImportOptions { rank: Some(1), ..Default::default() };
    let report = judge(&Bench::new(MODEL), &real("two-ranks-norm-fault"), rank_1).unwrap();
    assert!(first_failure(&report).ranks == [1] && first_failure(&report).breach.is_some(), "{report}");
}

#[test]
fn diff_reads_dumps_and_holds_replicas_together() {
    let open = |name| {
        TraceFile::import(&real(name), &ImportOptions::default(), &CheckpointVocabulary::of(None)).unwrap()
    };
    assert_eq!(diff_traces(open("vllm"), open("two-ranks")).unwrap().verdict, Verdict::Pass);
    let report = diff_traces(open("two-ranks"), open("two-ranks-norm-fault")).unwrap();
    assert_eq!(report.first_divergence.as_deref(), Some("layers.1.ffn_in"));
}

/// A copy of the real dump `name`, in which `edit` may change each file. One that it empties is left out.
fn edited(bench: &Bench, name: &str, edit: impl Fn(usize, usize, &mut TensorFile)) -> PathBuf {
    let folder = tempfile::tempdir_in(bench.folder.path()).unwrap().keep();
    std::fs::copy(real(name).join("map.toml"), folder.join("map.toml")).unwrap();
    for (rank, step) in (0..2).flat_map(|rank| (0..20).map(move |step| (rank, step))) {
        let Ok(mut file) = TensorFile::read(&real(name).join(format!("rank{rank}/step{step}.safetensors")))
        else {
            continue;
        };
        edit(rank, step, &mut file);
        if !file.tensors.is_empty() {
            file.write(&folder.join(format!("step={step}.rank={rank}.safetensors"))).unwrap();
        }
    }
    folder
}

#[test]
fn a_bias_in_decode_is_not_lost_among_the_prefill() {
    let bench = Bench::new(MODEL);
    let dump = edited(&bench, "transformers", |_, step, file| {
        let norm = file.tensors.get_mut("final_norm").unwrap();
        let values = norm.to_f64();
        let factor = if step == 2 || step > 5 || step == 4 { 1.011 } else { 1.0 };
        *norm = Tensor::from_fn(DType::F32, norm.shape(), |index| factor * values[index]);
    });
    let report = judge(&bench, &dump, ImportOptions::default()).unwrap();
    assert_eq!(verdicts(&report), [Verdict::Pass, Verdict::Fail], "{report}");
    assert_eq!(
        first_failure(&report).breach.as_ref().unwrap().test,
        "the systematic relative error of its decode tokens"
    );
}

#[test]
fn sequences_are_told_apart_by_their_positions() {
    let bench = Bench::new(MODEL);
    let dump = edited(&bench, "vllm", |_, _, file| drop(file.tensors.remove("sequence_ids")));
    assert_eq!(judge(&bench, &dump, ImportOptions::default()).unwrap().verdict, Verdict::Pass);
}

#[test]
fn a_map_undoes_sums_padding_scales_and_a_separate_residual() {
    let bench = Bench::new(MODEL);
    let dump = edited(&bench, "two-ranks", |rank, _, file| {
        let out = file.tensors.remove("layers.0.out").unwrap();
        let values = out.to_f64();
        let rows = out.shape()[1];
        let padded = |share: f64| {
            let element = |index: usize| {
                values
                    .get(index / 70 * 64 + index % 70)
                    .filter(|_| index % 70 < 64)
                    .map_or(f64::NAN, |own| share * own)
            };
            Tensor::from_fn(DType::F32, &[rows + 3, 70], element)
        };
        file.tensors.extend([
            ("block_0.delta".to_owned(), padded([0.375, -0.25][rank])),
            ("block_0.skip".to_owned(), padded(0.125)),
        ]);
    });
    let map = std::fs::read_to_string(dump.join("map.toml")).unwrap();
    let with = |entry: &str| {
        std::fs::write(
            dump.join("map.toml"),
            format!("\u{feff}{map}\"layers.{{layer}}.out\" = {{ name = '*_{{layer}}.delta', {entry} }}\r\n"),
        )
        .unwrap();
        judge(&bench, &dump, ImportOptions::default())
    };
    let report =
        with("ranks = 'summed', residual = 'block_{layer}.skip', padded_rows = true, width = 64, scale = 4")
            .unwrap();
    assert_eq!((report.verdict, report.stages.len()), (Verdict::Pass, 16), "{report}");
    assert_eq!(
        with("ranks = 'summed', padded_rows = true, width = 64, scale = 4").unwrap().verdict,
        Verdict::Fail
    );
    for (entry, cause) in [
        ("width = 64", "it is padded"),
        ("rank = 'summed'", "unknown field `rank`"),
        ("padded_rows = true, residual = 'x{layer}'", "its residual"),
    ] {
        assert!(with(entry).unwrap_err().contains(cause), "{entry}");
    }
}

#[test]
fn what_a_dump_lacks_gives_no_verdict() {
    let bench = Bench::new(MODEL);
    type Edit = fn(usize, usize, &mut TensorFile);
    let table: [(_, Edit, _); 6] = [
        ("two-ranks", |rank, _, file| file.tensors.retain(|_, _| rank == 0), "lacks rank 1 of 2"),
        (
            "two-ranks",
            |rank, step, file| file.tensors.retain(|_, _| (rank, step) != (1, 3)),
            "in step 3, it is missing on rank 1",
        ),
        ("two-ranks", |_, _, file| drop(file.metadata.remove("ranks")), "--ranks"),
        (
            "vllm",
            |_, step, file| file.tensors.retain(|name, _| step != 1 || name != "final_norm"),
            "`final_norm`: in step 1",
        ),
        (
            "vllm",
            |_, step, file| file.tensors.retain(|name, _| step > 0 && name != "sequence_ids"),
            "earlier tokens are not in the dump",
        ),
        ("vllm", |_, step, file| file.tensors.retain(|_, _| step != 1), "earlier tokens are not in the dump"),
    ];
    for (name, edit, cause) in table {
        let error = judge(&bench, &edited(&bench, name, edit), ImportOptions::default()).unwrap_err();
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn a_capture_that_lost_its_last_steps_gives_no_verdict() {
    let bench = Bench::new(MODEL);
    let with_steps = |count: usize| {
        let dump = edited(&bench, "vllm", |_, step, file| {
            file.metadata.insert("planned_tokens".to_owned(), "32".to_owned());
            file.tensors.retain(|_, _| step < count);
        });
        judge(&bench, &dump, ImportOptions::default())
    };
    assert_eq!(with_steps(8).unwrap().verdict, Verdict::Pass);
    assert!(with_steps(7).unwrap_err().contains("of the 32 tokens that were captured"));
}

#[test]
fn what_would_go_unjudged_is_refused_unless_the_map_ignores_it() {
    let bench = Bench::new(MODEL);
    let import = |dump: &Path| {
        let imported = TraceFile::import(dump, &ImportOptions::default(), &CheckpointVocabulary::of(None));
        imported.map(drop).map_err(|error| error.to_string())
    };
    let ignore = |dump: &Path, pattern: &str| {
        let map = std::fs::read_to_string(dump.join("map.toml")).unwrap();
        std::fs::write(dump.join("map.toml"), format!("ignore = ['{pattern}']\n{map}")).unwrap();
    };
    for (name, pattern) in [
        ("layers.1.attn_output", "layers.{layer}.attn_output"),
        ("layer_1.out", "layer_*"),
        ("mtp.0.out", "mtp.*"),
    ] {
        let dump = edited(&bench, "vllm", |_, _, file| {
            file.tensors.insert(name.to_owned(), file.tensors["embed"].clone());
        });
        assert!(import(&dump).unwrap_err().contains(&format!("`{name}` looks like a stage")));
        ignore(&dump, pattern);
        import(&dump).unwrap();
    }

    let dump = edited(&bench, "vllm", |_, _, _| {});
    std::fs::write(dump.join("engine.log"), "").unwrap();
    std::fs::write(dump.join("step8.npz"), "").unwrap();
    assert!(import(&dump).unwrap_err().contains("step8.npz cannot be read"));
    ignore(&dump, "*.npz");
    import(&dump).unwrap();
    std::fs::create_dir_all(dump.join("1/2/3/4/5/6/7/8")).unwrap();
    assert!(import(&dump).unwrap_err().contains("deeper than the limit"));
}

#[test]
fn contradictions_about_a_dump_give_no_verdict() {
    let bench = Bench::new(MODEL);
    let mixed = edited(&bench, "vllm", |_, step, file| {
        file.metadata.extend((step == 7).then(|| ("dtype".to_owned(), "bfloat16".to_owned())));
    });
    assert!(judge(&bench, &mixed, ImportOptions::default()).unwrap_err().contains("must hold one run"));

    // The fault is on the rank that is gone.
    let half = edited(&bench, "two-ranks-norm-fault", |rank, _, file| {
        file.tensors.retain(|name, _| rank == 0 && !name.ends_with("heads"));
    });
    let one_rank = ImportOptions { ranks: Some(1), ..Default::default() };
    assert!(judge(&bench, &half, one_rank).unwrap_err().contains("2 ranks ran"));
}

#[test]
fn a_capture_selects_the_profile_of_the_model_that_ran() {
    let scales_fp16 = |engine| Profile::of(engine, "0.36.0").unwrap().scales_fp16;
    assert!(scales_fp16("vllm") && !scales_fp16("vllm-dsa"));
    assert_eq!(report("sglang").profile, "sglang");
}
