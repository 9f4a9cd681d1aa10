//! A candidate that is neither Python nor ours: this test program, which speaks the protocol from its description.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dsconform_tensor::DType;
use serde_json::{Value, json};

use super::{Run, assert_says, case, cases, with_candidate};

fn manifest(misdeed: &str) -> String {
    let own = std::env::current_exe().unwrap();
    let arguments = "'process::serve', '--exact', '--ignored', '--nocapture'";
    format!(
        "op = 'hc/post'\ntimeout = 100\ncommand = ['env', 'MISDEED={misdeed}', '{}', {arguments}]\n",
        own.display()
    )
}

/// `bench` checks a candidate first, and this one is too slow for serving sizes.
fn bench(misdeed: &str) -> Run {
    let supports = "supports = 'tokens == 32 and hidden == 7168 and dtype == \"bf16\"'";
    with_candidate("bench", &format!("{}{supports}", manifest(misdeed)), &["decode"])
}

/// `hc/post`, in place in the file of a call.
fn mix(request: &Value, file: &mut [u8]) {
    let number = |value: &Value| value.as_u64().unwrap() as usize;
    let start = |tensor: &Value| {
        let dtype: DType = tensor["dtype"].as_str().unwrap().parse().unwrap();
        (
            tensor["name"].as_str().unwrap().to_owned(),
            dtype,
            number(&tensor["start"]) + number(&tensor["offset"]),
        )
    };
    let starts = Vec::from_iter(request["tensors"].as_array().unwrap().iter().map(start));
    let place = |name: &str, index: usize| {
        let &(_, dtype, start) = starts.iter().find(|own| own.0 == name).unwrap();
        (dtype, start + index * dtype.size()..start + (index + 1) * dtype.size())
    };
    let get = |file: &[u8], name, index| {
        let (dtype, bytes) = place(name, index);
        dtype.decode(&file[bytes])
    };
    let set = |file: &mut [u8], name, index, value| {
        let (dtype, bytes) = place(name, index);
        dtype.encode(value, &mut file[bytes]);
    };
    let [tokens, hidden] = ["tokens", "hidden"].map(|name| number(&request["dimensions"][name]));
    for token in 0..tokens {
        let mut squares = 0.0;
        for (j, channel) in (0..4 * hidden).map(|at| (at / hidden, at % hidden)) {
            let kept = (4 * token..4 * token + 4)
                .map(|i| get(file, "comb", 4 * i + j) * get(file, "streams", i * hidden + channel));
            let sum = kept.sum::<f64>()
                + get(file, "post", 4 * token + j) * get(file, "update", token * hidden + channel);
            set(file, "out", (4 * token + j) * hidden + channel, sum);
            squares += get(file, "out", (4 * token + j) * hidden + channel).powi(2);
        }
        let epsilon = request["settings"]["norm_epsilon"].as_f64().unwrap();
        set(file, "norm_factor", token, (squares / (4 * hidden) as f64 + epsilon).powf(-0.5));
    }
}

#[test]
#[ignore = "this is the process that the other tests start"]
fn serve() {
    let misdeed = std::env::var("MISDEED").expect("only a manifest runs this");
    for line in std::io::stdin().lines() {
        let request: Value = serde_json::from_str(&line.unwrap()).unwrap();
        let is_fp16 = request["tensors"].to_string().contains("\"F16\"");
        let reply = match (request["type"].as_str().unwrap(), misdeed.as_str()) {
            ("open", "old") => json!({"type": "ready", "protocol": "dsconform-protocol-0", "device": "cpu"}),
            ("open", _) => json!({"type": "ready", "protocol": "dsconform-protocol-1", "device": "cpu"}),
            ("load", _) => json!({"type": "done"}),
            ("time", _) => {
                let start = Instant::now();
                let seconds = request["calls"].as_f64().unwrap() / 1024.0;
                std::thread::sleep(Duration::from_secs_f64(seconds));
                match misdeed.as_str() {
                    "slow-clock" => json!({"type": "done", "seconds": seconds / 2.0}),
                    "fast-clock" => json!({"type": "done", "seconds": 1e4 * seconds}),
                    _ => {
                        json!({"type": "done", "seconds": seconds, "untimed": start.elapsed().as_secs_f64() - seconds})
                    }
                }
            }
            (_, "crash") if is_fp16 => {
                eprintln!("last words");
                std::process::abort()
            }
            (_, "hang") => loop {
                eprintln!("hanging as {}", std::process::id());
                std::thread::sleep(Duration::from_secs(100));
            },
            (_, "nonsense") if is_fp16 => json!([]),
            (_, "error") if is_fp16 => json!({"type": "error", "message": "out of ideas"}),
            (_, "idle") if is_fp16 => json!({"type": "done"}),
            (_, "decline") if is_fp16 => json!({"type": "unsupported", "message": "no fp16"}),
            _ => {
                let path = Path::new(request["file"].as_str().unwrap());
                let mut file = std::fs::read(path).unwrap();
                mix(&request, &mut file);
                file[0] ^= u8::from(misdeed == "scribble" && is_fp16);
                file.truncate(if misdeed == "truncate" && is_fp16 { 9 } else { usize::MAX });
                std::fs::write(path, file).unwrap();
                json!({"type": "done"})
            }
        };
        println!("{{\"type\": \"error\"}}\nstray words without an end@dsconform {reply}");
    }
}

#[test]
fn a_misdeed_fails_its_own_case_and_no_other() {
    let table = [
        ("crash", "SIGABRT"),
        ("crash", "last words"),
        ("nonsense", "cannot be read"),
        ("error", "out of ideas"),
        ("idle", "never written"),
        ("scribble", "input `comb` was written"),
        ("truncate", "corrupted"),
    ];
    for (misdeed, words) in table {
        let run = with_candidate("check", &manifest(misdeed), &["narrow"]);
        assert_eq!(run.code, 1, "{misdeed}: {}", run.json);
        assert_says(case(&run, ".fp16"), words);
        assert_eq!(
            [&case(&run, ".bf16")["verdict"], &case(&run, ".fp32")["verdict"]],
            ["pass"; 2],
            "{misdeed}"
        );
    }
}

#[test]
fn stray_printing_is_harmless_and_a_declined_case_is_skipped() {
    let run = with_candidate("check", &manifest("decline"), &["narrow"]);
    assert_eq!((run.code, cases(&run).len(), &run.json["skipped"][0]["reason"]), (0, 2, &"no fp16".into()));
    assert!(run.stderr.contains("stray words"));
}

#[test]
fn a_hang_is_undecided_and_after_three_in_a_row_the_rest_are_hurried() {
    let run = with_candidate("check", &manifest("hang").replace("= 100", "= 0.2"), &[".fp16"]);
    assert!(cases(&run).iter().all(|case| case["verdict"] == "inconclusive"), "{}", run.json);
    let hurried = cases(&run).iter().filter(|case| case["message"].to_string().contains("hangs in a row"));
    assert_eq!((run.code, hurried.count()), (2, cases(&run).len() - 3));
}

#[test]
fn a_process_that_cannot_start_gives_no_verdict() {
    assert_says(&with_candidate("check", &manifest("old"), &[]).json["error"], "dsconform-protocol-0");
    assert_says(
        &with_candidate("check", &manifest(""), &["--device", "gpu"]).json["error"],
        "not on the gpu",
    );
    let run = with_candidate("check", "op = 'hc/post'\ncommand = ['sh', '-c', 'echo no luck; exit 3']", &[]);
    assert_eq!(run.code, 2);
    assert_says(&run.json["error"], "no luck");
}

#[test]
fn the_time_is_that_of_the_process_itself() {
    let run = bench("");
    let timing = &run.json["timings"][0];
    assert_eq!(
        (run.code, &timing["backend"], &timing["form"]),
        (0, &"candidate".into(), &"own".into()),
        "{}",
        run.json
    );
    assert!((1024.0 * timing["rounds"][0].as_f64().unwrap() - 1.0).abs() < 1e-5, "{timing}");
    assert_says(&run.json["notes"], "lacks the ability `timing`");
}

#[test]
fn a_clock_that_disagrees_with_ours_gives_no_time() {
    for misdeed in ["slow-clock", "fast-clock"] {
        let run = bench(misdeed);
        assert_eq!((run.code, &run.json["timings"]), (2, &json!([])), "{}", run.json);
        assert_says(&run.json["untimed"], "its clock disagrees");
    }
}

#[test]
fn an_interrupted_run_leaves_no_file_and_no_process() {
    use std::io::BufRead;
    use std::os::unix::process::ExitStatusExt;

    let signal = |name: &str, id: &str| {
        Command::new("sh")
            .args(["-c", &format!("kill -{name} {id}")])
            .stderr(Stdio::null())
            .status()
            .unwrap()
            .success()
    };
    for (command, name, number) in [("check", "INT", 2), ("bench", "TERM", 15)] {
        let [folder, temporary] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        std::fs::write(folder.path().join("own.toml"), manifest("hang")).unwrap();
        let mut run = Command::new(env!("CARGO_BIN_EXE_dsconform"));
        run.args([command, "--candidate", "own.toml"]).current_dir(&folder).env("TMPDIR", temporary.path());
        let mut run = run.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = std::io::BufReader::new(run.stderr.take().unwrap()).lines();
        let hanging =
            lines.find_map(|line| Some(line.ok()?.strip_prefix("hanging as ")?.to_owned())).unwrap();
        let files = || temporary.path().read_dir().unwrap().count();
        assert!(files() > 0 && signal(name, &run.id().to_string()));
        assert_eq!(run.wait().unwrap().signal(), Some(number));
        // A process that nobody reaps lingers as a zombie.
        let is_zombie = || {
            std::fs::read_to_string(format!("/proc/{hanging}/stat")).is_ok_and(|stat| stat.contains(") Z"))
        };
        let start = Instant::now();
        while files() > 0 || (signal("0", &hanging) && !is_zombie()) {
            assert!(start.elapsed() < Duration::from_secs(60), "{command} left something behind");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
