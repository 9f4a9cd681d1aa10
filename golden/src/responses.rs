//! Builds a trace from saved OpenAI-style responses, whose top log-probabilities are all that a server shows.

use dsconform_tensor::TensorFile;
use serde_json::Value;

use crate::cause::{Cause, bail, ensure};
use crate::predictions::{Sequence, TopLogprobs, Vocabulary, trace};
use crate::trace_file::MAX_TOKENS;

/// OpenAI's placeholder for a log-probability that it does not report.
const WITHHELD: f64 = -9999.0;
/// Sampling parameters that servers may apply before they compute log-probabilities, each with its no-op values.
const NEUTRAL: [(&str, &[f64]); 7] = [
    ("temperature", &[0.0, 1.0]),
    ("top_p", &[1.0]),
    ("top_k", &[-1.0, 0.0]),
    ("min_p", &[0.0]),
    ("presence_penalty", &[0.0]),
    ("frequency_penalty", &[0.0]),
    ("repetition_penalty", &[1.0]),
];

/// The trace of `text`: responses, each by itself or as `{"request", "response"}`, in a list or one after another.
pub fn responses_trace(text: &str, vocabulary: &dyn Vocabulary) -> Result<TensorFile, Cause> {
    let mut sequences = Vec::new();
    let values =
        serde_json::Deserializer::from_str(text).into_iter::<Value>().collect::<Result<Vec<_>, _>>()?;
    let saved =
        values.iter().flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    for (saved, number) in saved.zip(1..) {
        sequences.extend(parse(saved, vocabulary).map_err(|cause| format!("response {number}: {cause}"))?);
        let tokens: usize = sequences.iter().map(|own| own.ids.len()).sum();
        ensure!(tokens <= MAX_TOKENS, "it has more than the limit of {MAX_TOKENS} tokens");
    }
    trace(&sequences)
}

fn parse(saved: &Value, vocabulary: &dyn Vocabulary) -> Result<Vec<Sequence>, Cause> {
    let wrapped = [&saved["response"]["body"], &saved["response"]];
    let response = wrapped.into_iter().find(|own| own.is_object()).unwrap_or(saved);
    let request = saved.get("request").unwrap_or(saved);
    for (key, neutral) in NEUTRAL {
        if let Some(value) = request[key].as_f64().filter(|value| !neutral.contains(value)) {
            bail!(
                "its request has `{key}` {value}, which may have changed the log-probabilities; ask again without it"
            );
        }
    }
    let choices =
        response["choices"].as_array().ok_or("it has no `choices`, so it is not an OpenAI-style response")?;
    choices.iter().map(|choice| Choice { choice, response, request, vocabulary }.sequence()).collect()
}

struct Choice<'a> {
    choice: &'a Value,
    response: &'a Value,
    request: &'a Value,
    vocabulary: &'a dyn Vocabulary,
}

fn id_list(value: &Value) -> Option<Vec<usize>> {
    let id = |id: &Value| Some(u32::try_from(id.as_u64()?).ok()? as usize);
    value.as_array()?.iter().map(id).collect()
}

impl Choice<'_> {
    /// Servers put their extension fields in either the choice or the response.
    fn extra(&self, key: &str) -> &Value {
        if self.choice[key].is_null() { &self.response[key] } else { &self.choice[key] }
    }

    fn id(&self, token: &str) -> Result<Option<usize>, Cause> {
        match token.strip_prefix("token_id:").and_then(|id| id.parse::<u32>().ok()) {
            Some(id) => Ok(Some(id as usize)),
            None => Ok(self.vocabulary.id_of(token)?),
        }
    }

    /// A list of `{token, logprob}`, or an object from tokens to numbers. A token with an ambiguous id is left out.
    fn top(&self, value: &Value) -> Result<TopLogprobs, Cause> {
        let listed = value.as_array().into_iter().flatten();
        let listed = listed.filter_map(|own| Some((own["token"].as_str()?, &own["logprob"])));
        let keyed = value.as_object().into_iter().flatten().map(|(token, number)| (token.as_str(), number));
        let mut top = TopLogprobs::new();
        for (token, number) in listed.chain(keyed) {
            top.extend(self.id(token)?.zip(number.as_f64()));
        }
        Ok(top)
    }

    fn sequence(&self) -> Result<Sequence, Cause> {
        let logprobs = &self.choice["logprobs"];
        let tops = &logprobs["top_logprobs"];
        let steps: Vec<_> = match (logprobs["content"].as_array(), logprobs["tokens"].as_array()) {
            (Some(content), _) => {
                content.iter().map(|step| (&step["token"], &step["top_logprobs"])).collect()
            }
            (_, Some(tokens)) => {
                tokens.iter().enumerate().map(|(index, token)| (token, &tops[index])).collect()
            }
            _ => Vec::new(),
        };
        // With `echo` the prompt's tokens come first, and nothing predicts the very first.
        let echoes = logprobs["token_logprobs"].get(0).is_some_and(Value::is_null);
        let prompt = self.prompt()?;
        let generated = id_list(&self.choice["token_ids"]).filter(|_| prompt.is_some());
        let mut sequence = Sequence::default();
        match (&prompt, echoes) {
            (Some(prompt), false) => sequence.ids.clone_from(prompt),
            (None, false) => bail!(
                "its prompt is not known: save it with its `request`, or ask for `return_token_ids` or `echo`"
            ),
            (_, true) => {}
        }
        let known = Vec::from_iter(prompt.iter().chain(&generated).flatten().copied());
        for (token, top) in steps {
            let index = sequence.ids.len();
            let text = token.as_str().unwrap_or_default();
            let id = known.get(index).copied().map_or_else(|| self.id(text), |id| Ok(Some(id)))?;
            let Some(id) = id else {
                bail!(
                    "the token `{}` is not exactly one id; ask for `return_token_ids`",
                    text.escape_debug()
                );
            };
            sequence.ids.push(id);
            sequence.tops.extend(index.checked_sub(1).zip(Some(self.top(top)?)));
        }
        let is_only_choice = self.response["choices"][1].is_null();
        let counted = self.response["usage"]["prompt_tokens"].as_u64().filter(|_| is_only_choice);
        sequence.prompt_length =
            prompt.map(|ids| ids.len()).or(counted.map(|count| count as usize)).unwrap_or(sequence.ids.len());
        if let Some(count) = counted.filter(|&count| count as usize != sequence.prompt_length) {
            let own = sequence.prompt_length;
            bail!(
                "the server counted {count} tokens in its prompt, but it has {own}; send the prompt as ids"
            );
        }
        // vLLM's `prompt_logprobs` are keyed by token id.
        for (index, top) in self.extra("prompt_logprobs").as_array().into_iter().flatten().enumerate().skip(1)
        {
            let entry = |(id, own): (&String, &Value)| {
                Some((id.parse::<u32>().ok()? as usize, own["logprob"].as_f64()?))
            };
            let entries = top.as_object().into_iter().flatten().filter_map(entry);
            sequence.tops.insert(index - 1, entries.collect());
        }
        let length = sequence.ids.len();
        sequence.tops.retain(|&index, top| {
            top.retain(|&(_, number)| number > WITHHELD);
            top.sort_by(|a, b| b.1.total_cmp(&a.1));
            index < length && !top.is_empty()
        });
        // Later tokens cannot have affected any log-probability.
        sequence.ids.truncate(sequence.tops.last_key_value().map_or(0, |(last, _)| last + 1));
        Ok(sequence)
    }

    fn prompt(&self) -> Result<Option<Vec<usize>>, Cause> {
        let given = id_list(self.extra("prompt_token_ids")).or_else(|| id_list(&self.request["prompt"]));
        let text = self.request["prompt"].as_str().filter(|_| given.is_none());
        Ok(given.or(text.map(|text| self.vocabulary.encode(text)).transpose()?))
    }
}
