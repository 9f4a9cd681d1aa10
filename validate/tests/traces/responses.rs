//! Saved responses, made of the logits that a real engine gave.

use dsconform_golden::ImportOptions;
use dsconform_reports::{ValidateReport, Verdict};
use serde_json::{Value, json};

use crate::bench::Bench;
use crate::dumps::{MODEL, judge};

const PROMPT: usize = 6;

/// A word for each token.
fn write_tokenizer(bench: &Bench) {
    let vocabulary = Value::Object((0..48).map(|id| (format!("w{id}"), id.into())).collect());
    let model = json!({"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"});
    let tokenizer = json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model});
    std::fs::write(bench.path("model/tokenizer.json"), tokenizer.to_string()).unwrap();
}

/// The golden as a chat, as a completion in words, and as an echo, after its logits are multiplied by `factor`.
fn responses(bench: &Bench, factor: f64) -> [Value; 3] {
    let ids = bench.trace.tensors["input_ids"].to_i64();
    let logits = bench.trace.tensors["logits"].to_f64();
    let top = |index: usize, prefix: &str| {
        let row = &logits[48 * (index - 1)..][..48];
        let total = row.iter().map(|logit| (factor * logit).exp()).sum::<f64>().ln();
        let mut all = Vec::from_iter(
            row.iter().zip(0..).map(|(logit, id)| (format!("{prefix}{id}"), factor * logit - total)),
        );
        all.sort_by(|a, b| b.1.total_cmp(&a.1));
        all.into_iter().take(5)
    };
    let chat = (PROMPT..ids.len()).map(|index| {
        let listed = Vec::from_iter(
            top(index, "token_id:").map(|(token, logprob)| json!({"token": token, "logprob": logprob})),
        );
        json!({"token": format!("token_id:{}", ids[index]), "top_logprobs": listed})
    });
    let words = Vec::from_iter(ids.iter().map(|id| format!("w{id}")));
    let completion = |first: usize| {
        let tops = (first..ids.len()).map(|index| (index > 0).then(|| Value::from_iter(top(index, "w"))));
        let own = Vec::from_iter((first..ids.len()).map(|index| (index > 0).then_some(-1.0)));
        let logprobs =
            json!({"tokens": words[first..], "token_logprobs": own, "top_logprobs": Vec::from_iter(tops)});
        json!({"choices": [{"logprobs": logprobs}], "usage": {"prompt_tokens": PROMPT}})
    };
    [
        json!({"prompt_token_ids": ids[..PROMPT], "choices": [{"logprobs": {"content": Vec::from_iter(chat)}}]}),
        json!({"request": {"prompt": words[..PROMPT].join(" "), "temperature": 0}, "response": completion(PROMPT)}),
        completion(0),
    ]
}

fn judged(bench: &Bench, responses: &[Value], dtype: Option<&str>) -> Result<ValidateReport, String> {
    let lines = String::from_iter(responses.iter().map(|response| format!("{response}\r\n")));
    std::fs::write(bench.path("responses.jsonl"), lines).unwrap();
    judge(
        bench,
        &bench.path("responses.jsonl"),
        ImportOptions { dtype: dtype.map(str::to_owned), ..Default::default() },
    )
}

#[test]
fn each_style_of_response_is_judged() {
    let bench = Bench::new(MODEL);
    write_tokenizer(&bench);
    for (factor, verdict) in [(1.0, Verdict::Pass), (1.01, Verdict::Fail)] {
        for response in responses(&bench, factor) {
            let report = judged(&bench, &[response.clone(), response], Some("float32")).unwrap();
            assert_eq!(
                Vec::from_iter(report.phases.values().map(|phase| phase.verdict)),
                [verdict; 2],
                "{report}"
            );
        }
    }
}

#[test]
fn what_rounding_could_hide_is_inconclusive_and_says_what_to_capture() {
    let bench = Bench::new(MODEL);
    let [mut chat, ..] = responses(&bench, 1.0);
    assert_eq!(judged(&bench, std::slice::from_ref(&chat), None).unwrap().verdict, Verdict::Pass);
    // With a head this steep, bfloat16 moves a log-probability by tenths.
    let mut steep = Bench::new(MODEL);
    steep.scale("head", 32.0);
    [chat, ..] = responses(&steep, 32.0);
    let report = judged(&steep, &[chat], None).unwrap();
    assert!(
        report.verdict == Verdict::Inconclusive && report.to_string().contains("dsconform-capture"),
        "{report}"
    );
}

#[test]
fn a_response_that_cannot_be_trusted_is_refused() {
    let bench = Bench::new(MODEL);
    write_tokenizer(&bench);
    type Edit = fn(&mut Value);
    let table: [(Edit, _); 5] = [
        (|saved| saved["request"]["temperature"] = 0.7.into(), "`temperature` 0.7"),
        (|saved| saved["request"] = json!({}), "its prompt is not known"),
        (|saved| saved["response"]["usage"]["prompt_tokens"] = 7.into(), "counted 7 tokens"),
        (
            |saved| saved["response"]["choices"][0]["logprobs"]["tokens"][1] = "\u{fffd}".into(),
            "not exactly one id",
        ),
        (|saved| saved["response"]["choices"][0]["logprobs"] = Value::Null, "no top log-probabilities"),
    ];
    for (edit, cause) in table {
        let [_, mut saved, _] = responses(&bench, 1.0);
        edit(&mut saved);
        let error = judged(&bench, &[saved], None).unwrap_err();
        assert!(error.contains("responses.jsonl") && error.contains(cause), "{cause}: {error}");
    }
}
