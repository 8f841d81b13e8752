//! Adds up the token counts in the replies and events of Anthropic, OpenAI, Gemini, Bedrock and
//! Ollama.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Cache, Counts, tokens_in};

/// Each dialect has at most one name in each list, and the lists of one side are added up. The input
/// counts of OpenAI and Gemini have the cached tokens in them already.
const INPUT: [&[&str]; 4] = [
    &["input_tokens", "prompt_tokens", "inputTokens", "inputTokenCount", "promptTokenCount"],
    &["cache_read_input_tokens", "cacheReadInputTokens", "cacheReadInputTokenCount"],
    &["cache_creation_input_tokens", "cacheWriteInputTokens", "cacheWriteInputTokenCount"],
    &["toolUsePromptTokenCount"],
];
#[rustfmt::skip]
const OUTPUT: [&[&str]; 2] = [
    &["output_tokens", "completion_tokens", "outputTokens", "outputTokenCount", "candidatesTokenCount"],
    &["thoughtsTokenCount"],
];
/// JSON pointers into a reply's usage, of which each dialect has at most one in each list.
#[rustfmt::skip]
const CACHE: [&[&str]; 3] = [
    &[
        "/cache_read_input_tokens", "/cacheReadInputTokens", "/cacheReadInputTokenCount", "/cachedContentTokenCount",
        "/input_tokens_details/cached_tokens", "/prompt_tokens_details/cached_tokens", "/prompt_cache_hit_tokens",
    ],
    &[
        "/cache_creation_input_tokens", "/cacheWriteInputTokens", "/cacheWriteInputTokenCount",
        "/input_tokens_details/cache_write_tokens", "/prompt_tokens_details/cache_write_tokens",
    ],
    &["/cache_creation/ephemeral_1h_input_tokens"],
];
const TOTAL: [&[&str]; 1] = [&["total_tokens", "totalTokens", "totalTokenCount"]];
const LAST_EVENTS: [&str; 4] =
    ["message_stop", "response.completed", "response.failed", "response.incomplete"];
/// The strings beside a model's text that it did not write.
const NOT_TEXT: [&str; 6] =
    ["finishReason", "finish_reason", "role", "stop_reason", "thoughtSignature", "type"];

/// The counts and the text in the documents or events of one reply so far.
#[derive(Clone, Default)]
pub struct Tally {
    /// The highest counts that any event gave, since a stream's counts are running totals.
    reported: Reported,
    /// The output count is the final one, and not that of a stream's first event.
    is_final: bool,
    /// Gemini has counts in every event, and they are final only from the one with a `finishReason`.
    has_finished: bool,
    /// The tokens of the text that has arrived, if the reply has a shape that is known.
    text_tokens: Option<u64>,
    is_complete: bool,
}

#[derive(Clone, Copy, Default)]
struct Reported {
    input: Option<u64>,
    output: Option<u64>,
    cache: Cache,
}

/// Only these places are read, so nothing that the model wrote can pass for a count.
#[derive(Deserialize)]
struct Document<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<&'a RawValue>,
    usage: Option<&'a RawValue>,
    #[serde(rename = "usageMetadata")]
    usage_metadata: Option<&'a RawValue>,
    #[serde(rename = "amazon-bedrock-invocationMetrics")]
    metrics: Option<&'a RawValue>,
    prompt_eval_count: Option<&'a RawValue>,
    eval_count: Option<&'a RawValue>,
    message: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
    delta: Option<&'a RawValue>,
    choices: Option<&'a RawValue>,
    candidates: Option<&'a RawValue>,
    /// Bedrock wraps a model's own event in this.
    bytes: Option<&'a RawValue>,
}

impl Tally {
    /// Reads the counts that Bedrock puts in a reply's headers.
    pub fn read_headers(&mut self, headers: &HeaderMap) {
        let count = |name: &str| {
            headers.get(format!("x-amzn-bedrock-{name}-token-count"))?.to_str().ok()?.parse().ok()
        };
        let input = sum(["input", "cache-read-input", "cache-write-input"].map(count));
        let [read, written] =
            ["cache-read-input", "cache-write-input"].map(|it| count(it).unwrap_or_default());
        let cache = Cache { read, written, ..Cache::default() };
        self.add(Reported { input, output: count("output"), cache }, true);
    }

    pub fn read(&mut self, json: &[u8]) {
        self.is_complete |= json == b"[DONE]";
        let Some(document) = Document::parse(json) else { return };
        self.read_document(&document);
        let inner =
            |raw: Option<&RawValue>| Document::parse(raw?.get().as_bytes())?.usage.map(value);
        if let Some(usage) = inner(document.message) {
            self.add(Reported::read(&usage), false);
        }
        if let Some(response) =
            document.response.and_then(|it| Document::parse(it.get().as_bytes()))
        {
            self.read_document(&response);
        }
        let kind = document.kind.map(value).unwrap_or_default();
        // This event repeats the request's instructions, which are not the model's text.
        if kind == "response.created" {
            self.text_tokens.get_or_insert(0);
        }
        self.is_complete |= LAST_EVENTS.iter().any(|last| kind == *last);
    }

    pub fn read_aws_event(&mut self, json: &[u8]) {
        let Some(document) = Document::parse(json) else { return };
        match document.bytes.and_then(|raw| STANDARD.decode(value(raw).as_str()?).ok()) {
            Some(inner) => self.read(&inner),
            None => self.read(json),
        }
        // A Converse stream gives its counts last.
        self.is_complete |= document.usage.is_some();
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Some servers fill in zeros where they do not count, so a zero beside a prompt or text is no count.
    pub fn counts(&self, reply_bytes: u64) -> Counts {
        let input = self.reported.input.filter(|count| *count > 0);
        // A reply that counts its input and has no text is an embedding, whose numbers are not tokens.
        let unknown_text = if input.is_some() { 0 } else { tokens_in(reply_bytes) };
        let text_tokens = self.text_tokens.unwrap_or(unknown_text);
        let is_credible = |count: &u64| self.is_final && (*count > 0 || text_tokens == 0);
        Counts {
            input,
            output: self.reported.output.filter(is_credible),
            output_so_far: self.reported.output.unwrap_or_default().max(text_tokens),
            cache: self.reported.cache,
        }
    }

    fn read_document(&mut self, document: &Document<'_>) {
        if let Some(text) = document.delta.or(document.choices).or(document.candidates).map(value) {
            let tokens = self.text_tokens.get_or_insert(0);
            *tokens = tokens.saturating_add(tokens_in(text_bytes(&text)));
            let mut candidates = text.as_array().into_iter().flatten();
            self.has_finished |= candidates.any(|it| it.get("finishReason").is_some());
        }
        for (usage, is_final) in [
            (document.usage, true),
            (document.metrics, true),
            (document.usage_metadata, self.has_finished),
        ] {
            if let Some(usage) = usage {
                self.add(Reported::read(&value(usage)), is_final);
            }
        }
        let count = |raw: Option<&RawValue>| value(raw?).as_u64();
        let input = count(document.prompt_eval_count);
        let output = count(document.eval_count);
        self.add(Reported { input, output, ..Reported::default() }, true);
    }

    fn add(&mut self, Reported { input, output, cache }: Reported, is_final: bool) {
        let known = &mut self.reported.cache;
        known.read = known.read.max(cache.read);
        known.written = known.written.max(cache.written);
        known.written_for_an_hour = known.written_for_an_hour.max(cache.written_for_an_hour);
        self.reported.input = self.reported.input.max(input);
        self.reported.output = self.reported.output.max(output);
        self.is_final |= is_final && output.is_some();
    }
}

impl Reported {
    fn read(usage: &Value) -> Self {
        // Anthropic lists each pass of the model there, and leaves some of them out of the outer counts.
        let iterations = usage.get("iterations").and_then(Value::as_array);
        let count = |lists: &[&[&str]]| {
            let in_one = |usage: &Value| {
                sum(lists.iter().map(|names| names.iter().find_map(|it| usage.get(it)?.as_u64())))
            };
            in_one(usage).max(sum(iterations.into_iter().flatten().map(in_one)))
        };
        let input = count(&INPUT);
        let output = count(&OUTPUT);
        // Some servers count reasoning tokens only in the total.
        let rest =
            |side: Option<u64>| Some(count(&TOTAL)?.saturating_sub(side.unwrap_or_default()));
        let [read, written, written_for_an_hour] = CACHE.map(|pointers| {
            let in_one = |usage: &Value| pointers.iter().find_map(|it| usage.pointer(it)?.as_u64());
            in_one(usage).max(sum(iterations.into_iter().flatten().map(in_one))).unwrap_or_default()
        });
        let cache = Cache { read, written, written_for_an_hour };
        match input {
            Some(_) => Self { input, output: output.max(rest(input)), cache },
            None => Self { input: rest(output), output, cache },
        }
    }
}

impl<'a> Document<'a> {
    fn parse(json: &'a [u8]) -> Option<Self> {
        // Only an object is accepted, since serde would read an array's items as the fields.
        json.trim_ascii_start()
            .starts_with(b"{")
            .then(|| serde_json::from_slice(json).ok())
            .flatten()
    }
}

/// `None` if there is no count at all.
fn sum(counts: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    counts.into_iter().flatten().reduce(u64::saturating_add)
}

fn value(raw: &RawValue) -> Value {
    serde_json::from_str(raw.get()).unwrap_or_default()
}

fn text_bytes(value: &Value) -> u64 {
    match value {
        Value::String(text) => text.len() as u64,
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => {
            let is_text = |key: &str| !NOT_TEXT.contains(&key);
            fields.iter().filter(|(key, _)| is_text(key)).map(|(_, value)| text_bytes(value)).sum()
        }
        _ => 0,
    }
}
