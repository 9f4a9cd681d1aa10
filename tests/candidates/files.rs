//! Manifests as people write them, and as `new` does.

use super::common::{dsconform, dsconform_in};
use super::{assert_says, ptx, with_candidate};

#[test]
fn a_mistake_is_refused_with_the_file_and_the_cause() {
    let router = "op = 'routing/topk'\npython = 'router.py:run'\n";
    let own = "command = ['a']\nreference = 'ref.py:reference'\ninputs = 'ref.py:inputs'\n";
    let table = [
        (format!("{own}op = 'hc/pre'"), "leave out `op`"),
        (own.replace("inputs =", "# inputs ="), "needs both `reference` and `inputs`"),
        (own.replace(":inputs", ""), "names no function"),
        (format!("{own}conventions.rounds = 'all'"), "cast those values in the reference"),
        (format!("{own}interpreter = './absent'"), "cannot start"),
        (String::new(), "`op` is missing"),
        ("op = 'routing/topk'".into(), "one of `python`"),
        (format!("{router}triton = 'a:b'"), "one of `python`"),
        (router.replace("topk", "top"), "there is no operation `routing/top`"),
        (router.replace("routing/topk", "layer/forward"), "there is no operation"),
        (router.replace(":run", ""), "names no function"),
        (format!("{router}suports = []"), "line 3: there is no key `suports`; the nearest is `supports`"),
        (format!("{router}far-pages = true"), "the nearest is `far_pages`"),
        (format!("{router}conventions.lse-base = 2"), "the nearest is `lse_base`"),
        (
            format!("{router}conventions.rotation = 'half-split'"),
            "no value `half-split`; the nearest is `half_split`",
        ),
        (format!("{router}conventions.axes.logit = ['tokens']"), "the nearest is `logits`"),
        (
            format!("{router}workspaces.a = {{ dtype = 'fp32', shape = 1, zero = true }}"),
            "the nearest is `zeroed`",
        ),
        (format!("{router}[[launch]]\nshared = 1"), "the nearest is `shared_bytes`"),
        (format!("{router}kwargs.a = {{ b = 1 }}"), "write a Python expression"),
        (format!("{router}grid = [1, 1, 1, 1]"), "one to three"),
        (
            "op = 'hc/pre'\ncommand = ['a']\nreturns = 'out'".into(),
            "go with `python`, `triton` or `launcher`",
        ),
        (format!("{router}supports = 'expert < 3'"), "there is no name `expert`; the nearest is `experts`"),
        (format!("{router}supports = 'experts <'"), "`supports`"),
        (format!("{router}supports = '{}1{}'", "(".repeat(9999), ")".repeat(9999)), "limit of 500 bytes"),
        (format!("{router}supports = {}", "[".repeat(99_999)), "own.toml"),
        (format!("{router}#{}", " ".repeat(1 << 20)), "limit"),
        (format!("{router}timeout = -1"), "`timeout`"),
        (format!("{router}format = 'dsconform-candidate-2'"), "this release reads"),
        (format!("{router}conventions.lse_base = 2"), "does not apply to routing/topk"),
        (format!("{router}conventions.lse_base = 10"), "is 2 or"),
        (format!("{router}conventions.rounds = 'score'"), "there is no `score`"),
        (format!("{router}conventions.omits = 'ids'"), "cannot be left out"),
        (format!("{router}conventions.axes.logits = ['tokens', 'tokens']"), "list each once"),
        (format!("{router}workspaces.bias = {{ dtype = 'fp32', shape = 1 }}"), "cannot be called `bias`"),
        (format!("{router}interpreter = './absent'"), "cannot start"),
        (
            "op = 'hc/pre'\ncuda = 'absent.cu'\nlaunch = [{ entry = 'a', grid = 1, block = 1, args = [] }]"
                .into(),
            "absent.cu",
        ),
    ];
    for (text, words) in table {
        let run = with_candidate("check", &text, &[]);
        assert_eq!(run.code, 2, "{words}");
        assert_says(&run.json["error"], "own.toml");
        assert_says(&run.json["error"], words);
    }
}

#[test]
fn a_file_from_windows_is_read() {
    let text = format!("\u{feff}{}", ptx::manifest().replace('\n', "\r\n"));
    assert_eq!(with_candidate("check", &text, &["narrow.bf16"]).code, 0);
}

#[test]
fn two_candidates_for_one_operation_are_refused() {
    let run = with_candidate("check", &ptx::manifest(), &["--candidate", "own.toml"]);
    assert_says(&run.json["error"], "are both for fp16/add_norm");
}

#[test]
fn every_listed_operation_has_a_starter_which_overwrites_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let list = dsconform(&["list"]);
    let ops = list.json["ops"].as_array().unwrap();
    assert!(ops.len() > 20);
    for op in ops.iter().map(|op| op["name"].as_str().unwrap()) {
        let written = dsconform_in(folder.path(), &["new", op, "-o", "gate"]);
        let manifest = folder.path().join(written.json["files"][0].as_str().unwrap());
        assert_eq!(dsconform::Candidate::read(manifest).unwrap().op(), op);
    }
    let source = folder.path().join("gate/hc_pre.py");
    std::fs::write(&source, "mine").unwrap();
    assert_eq!(dsconform_in(folder.path(), &["new", "hc/pre", "-o", "gate"]).code, 2);
    assert_eq!(std::fs::read_to_string(source).unwrap(), "mine");
    assert_says(
        &dsconform(&["new", "hc/pre", "--language", "cuda"]).json["error"],
        "only for fp16/add_norm, hc/post",
    );
}
