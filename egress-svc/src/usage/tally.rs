//! What the documents and events of Anthropic, OpenAI and Bedrock say of tokens.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Usage;

/// For a reply that gives no counts. English text has about this many bytes to a token.
const BYTES_PER_TOKEN: u64 = 4;

/// Each dialect has one name in each list. OpenAI's input count has the cached tokens in it already.
const INPUT: [&str; 4] = ["input_tokens", "prompt_tokens", "inputTokens", "inputTokenCount"];
const OUTPUT: [&str; 4] =
    ["output_tokens", "completion_tokens", "outputTokens", "outputTokenCount"];
const CACHE_READ: [&str; 3] =
    ["cache_read_input_tokens", "cacheReadInputTokens", "cacheReadInputTokenCount"];
const CACHE_WRITE: [&str; 3] =
    ["cache_creation_input_tokens", "cacheWriteInputTokens", "cacheWriteInputTokenCount"];
const LAST_EVENTS: [&str; 4] =
    ["message_stop", "response.completed", "response.failed", "response.incomplete"];

#[derive(Clone, Default)]
pub struct Tally {
    request_bytes: u64,
    /// The highest that any event gave, since a stream's counts are running totals.
    reported: Usage,
    /// The output count is the last word, and not that of a stream's first event.
    is_final: bool,
    /// From the text that was streamed, if it was a model's.
    estimated_output: Option<u64>,
    is_complete: bool,
}

/// Only these places are read, so nothing that the model wrote can pass for a count.
#[derive(Deserialize)]
struct Document<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<&'a RawValue>,
    usage: Option<&'a RawValue>,
    #[serde(rename = "amazon-bedrock-invocationMetrics")]
    metrics: Option<&'a RawValue>,
    message: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
    delta: Option<&'a RawValue>,
    choices: Option<&'a RawValue>,
    /// Bedrock wraps a model's own event in this.
    bytes: Option<&'a RawValue>,
}

impl Tally {
    pub fn new(request_bytes: u64) -> Self {
        Self { request_bytes, ..Self::default() }
    }

    /// Whether Bedrock has put counts there.
    pub fn read_headers(&mut self, headers: &HeaderMap) -> bool {
        let count = |name: &str| {
            headers.get(format!("x-amzn-bedrock-{name}-token-count"))?.to_str().ok()?.parse().ok()
        };
        self.add(
            [count("input"), count("cache-read-input"), count("cache-write-input")],
            count("output"),
            true,
        );
        self.reported != Usage::default()
    }

    pub fn read(&mut self, json: &[u8]) {
        self.is_complete |= json == b"[DONE]";
        let Some(document) = Document::parse(json) else { return };
        let inner =
            |raw: Option<&RawValue>| Document::parse(raw?.get().as_bytes())?.usage.map(value);
        for (counts, is_final) in [
            (inner(document.message), false),
            (inner(document.response), true),
            (document.usage.map(value), true),
            (document.metrics.map(value), true),
        ] {
            let count =
                |names: &[&str]| names.iter().find_map(|name| counts.as_ref()?.get(name)?.as_u64());
            self.add(
                [count(&INPUT), count(&CACHE_READ), count(&CACHE_WRITE)],
                count(&OUTPUT),
                is_final,
            );
        }
        if let Some(text) = document.delta.or(document.choices) {
            let tokens = text_bytes(&value(text)).div_ceil(BYTES_PER_TOKEN);
            self.estimated_output =
                Some(self.estimated_output.unwrap_or_default().saturating_add(tokens));
        }
        let kind = document.kind.map(value);
        self.is_complete |= kind.is_some_and(|kind| LAST_EVENTS.iter().any(|last| kind == *last));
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

    /// Something was too large to read, and may have held the counts.
    pub fn missed_something(&mut self) {
        self.estimated_output.get_or_insert(0);
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// A model's reply that ends without its counts is estimated, or leaving them out would be free.
    pub fn usage(&self) -> Usage {
        let Usage { input_tokens, output_tokens } = self.reported;
        let estimated_input =
            self.estimated_output.map(|_| self.request_bytes.div_ceil(BYTES_PER_TOKEN));
        Usage {
            input_tokens: input_tokens.or(estimated_input),
            output_tokens: output_tokens.max(self.estimated_output.filter(|_| !self.is_final)),
        }
    }

    fn add(&mut self, inputs: [Option<u64>; 3], output: Option<u64>, is_final: bool) {
        let Usage { input_tokens, output_tokens } = &mut self.reported;
        *input_tokens = inputs.into_iter().flatten().reduce(u64::saturating_add).max(*input_tokens);
        *output_tokens = output.max(*output_tokens);
        self.is_final |= is_final && output.is_some();
    }
}

impl<'a> Document<'a> {
    fn parse(json: &'a [u8]) -> Option<Self> {
        // An array would be read by position.
        json.trim_ascii_start()
            .starts_with(b"{")
            .then(|| serde_json::from_slice(json).ok())
            .flatten()
    }
}

fn value(raw: &RawValue) -> Value {
    serde_json::from_str(raw.get()).unwrap_or_default()
}

fn text_bytes(value: &Value) -> u64 {
    match value {
        Value::String(text) => text.len() as u64,
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => {
            let is_text =
                |key: &str| !matches!(key, "type" | "role" | "finish_reason" | "stop_reason");
            fields.iter().filter(|(key, _)| is_text(key)).map(|(_, value)| text_bytes(value)).sum()
        }
        _ => 0,
    }
}
