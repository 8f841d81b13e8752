//! What a model call may spend, judged from its request alone.
//!
//! The bounds err on the high side. A bound that is too high makes other calls wait for this one,
//! whereas one that is too low lets them pass a budget together.

use std::fmt;

pub use bulkhead_checkpoint::{CONTEXT_WINDOW, LONGEST_OUTPUT};
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::{codings, tokens_in};

/// The length that is assumed of a reply that nobody saw, if the request states no limit.
const USUAL_OUTPUT: u64 = 4096;
/// What a provider adds to a prompt, such as its instructions for using tools.
const ADDED_INPUT: u64 = 2048;
const MAX_MODEL_BYTES: usize = 255;
/// No count is larger, so that a budget can add up millions of them without overflow.
const MAX_COUNT: u64 = 1 << 40;

// Keys are compared in lowercase and without underscores, since Gemini takes both camelCase and
// snake_case.
#[rustfmt::skip]
const OUTPUT_LIMITS: [&str; 8] = [
    "maxcompletiontokens", "maxgenlen", "maxnewtokens", "maxoutputtokens", "maxtokencount",
    "maxtokens", "maxtokenstosample", "numpredict",
];
const CHOICES: [&str; 3] = ["bestof", "candidatecount", "n"];
/// The objects that hold those settings, in dialects that do not have them at the top.
const SETTINGS: [&str; 5] =
    ["generationconfig", "inferenceconfig", "options", "parameters", "textgenerationconfig"];
/// Text under one of these keys names content that is elsewhere, or is a picture, a recording or a
/// document, whose size in bytes says little about its tokens.
#[rustfmt::skip]
const OTHER_CONTENT: [&str; 14] = [
    "bytes", "cachedcontent", "data", "filedata", "fileid", "fileuri", "fileurl", "images",
    "imageurl", "inputfileid", "previousinteractionid", "previousresponseid", "uri", "url",
];
/// At the top of a request, each of these has the provider add content of its own.
#[rustfmt::skip]
const SERVER_FEATURES: [&str; 8] = [
    "assistantid", "container", "conversation", "mcpservers", "plugins", "promptvariables",
    "searchparameters", "websearchoptions",
];
/// The ends of the paths at which Bedrock and Gemini always stream.
const STREAMING_PATHS: [&str; 2] = ["-stream", ":streamGenerateContent"];
/// The ends of the paths at which a model turns text into numbers, and writes nothing.
const EMBEDDING_PATHS: [&str; 4] =
    [":batchEmbedContents", ":embedContent", "/embeddings", "/embed"];
/// Gemini and Bedrock name a tool that runs on their side by a key, and the others by a `type`.
#[rustfmt::skip]
const SERVER_TOOLS: [&str; 9] = [
    "codeexecution", "enterprisewebsearch", "filesearch", "googlemaps", "googlesearch",
    "googlesearchretrieval", "retrieval", "systemtool", "urlcontext",
];

#[derive(Debug, Clone, PartialEq)]
pub struct Estimate {
    /// Absent unless the request names exactly one.
    pub model: Option<String>,
    /// It asks for the faster service, which costs more.
    pub is_fast: bool,
    /// Recorded if the reply gives no count.
    pub input_tokens: u64,
    /// Recorded if the gateway sees nothing of what the model writes.
    pub unseen_output_tokens: u64,
    pub max_input_tokens: u64,
    pub max_output_tokens: u64,
    /// The model goes on after the reply, as in a batch or a background job.
    pub is_deferred: bool,
    pub is_embedding: bool,
}

/// What a request's JSON says about its cost.
#[derive(Default)]
struct RequestSettings {
    /// The first two that differ.
    models: Vec<String>,
    is_fast: bool,
    output_limit: Option<u64>,
    choices: u64,
    /// The prompts of a batch, or of the older completions API.
    prompts: u64,
    is_streamed: bool,
    is_deferred: bool,
    has_other_content: bool,
}

enum Value<'a> {
    Text(&'a str),
    Number(f64),
    Flag(bool),
    Object,
}

/// Shows every value to [`RequestSettings::note`], and builds no tree, which could be many times the body's size.
struct SettingsVisitor<'a> {
    settings: &'a mut RequestSettings,
    /// The keys that lead to the value. An array adds none.
    keys: &'a mut Vec<String>,
}

impl Estimate {
    /// `codings` is the request's `Content-Encoding`.
    pub fn of_body(path: &str, codings: &str, body: &[u8]) -> Self {
        let Some(body) = codings::uncompressed(body, codings) else {
            return Self::of_unread_body(path, codings, body.len() as u64);
        };
        let settings = RequestSettings::read(&body).unwrap_or_else(RequestSettings::unknown);
        Self::new(path, body.len() as u64, &settings)
    }

    /// The estimate for a body that is too large or too slow to hold, or that cannot be
    /// uncompressed.
    pub fn of_unread_body(path: &str, codings: &str, bytes: u64) -> Self {
        let mut estimate = Self::new(path, bytes, &RequestSettings::unknown());
        if codings::layers(codings).next().is_some() {
            estimate.input_tokens = estimate.input_tokens.max(CONTEXT_WINDOW);
        }
        estimate
    }

    fn new(path: &str, bytes: u64, settings: &RequestSettings) -> Self {
        let prompts = settings.prompts.max(1);
        let replies = prompts.saturating_mul(settings.choices.max(1));
        let output_with = |default: u64| {
            settings.output_limit.unwrap_or(default).saturating_mul(replies).min(MAX_COUNT)
        };
        // A token is at least one byte of text.
        let mut max_input_tokens = bytes.saturating_add(ADDED_INPUT * prompts);
        if settings.has_other_content {
            max_input_tokens = max_input_tokens.max(CONTEXT_WINDOW * prompts);
        }
        // A model stops when its stream is closed. Otherwise it writes the whole reply, seen or not.
        let is_streamed =
            settings.is_streamed || STREAMING_PATHS.iter().any(|end| path.ends_with(end));
        let stops = is_streamed && !settings.is_deferred;
        let is_embedding = EMBEDDING_PATHS.iter().any(|end| path.ends_with(end));
        let in_body =
            if let [model] = settings.models.as_slice() { Some(model.clone()) } else { None };
        let is_a_name = |name: &String| {
            (1..=MAX_MODEL_BYTES).contains(&name.len())
                && name.bytes().all(|it| it.is_ascii_graphic())
        };
        Self {
            model: model_in(path).or(in_body).filter(is_a_name),
            is_fast: settings.is_fast,
            is_embedding,
            input_tokens: tokens_in(bytes).clamp(1, MAX_COUNT),
            unseen_output_tokens: if stops { 1 } else { output_with(USUAL_OUTPUT) },
            max_input_tokens: max_input_tokens.min(MAX_COUNT),
            max_output_tokens: if is_embedding { 0 } else { output_with(LONGEST_OUTPUT) },
            is_deferred: settings.is_deferred,
        }
    }
}

/// Gemini, Vertex, Bedrock and Azure take the model from the path, whatever the body says.
fn model_in(path: &str) -> Option<String> {
    if !super::is_model_call(path) {
        return None;
    }
    let in_google = || path.rsplit_once("/models/")?.1.rsplit_once(':');
    let in_bedrock = || path.strip_prefix("/model/")?.rsplit_once('/');
    let in_azure = || path.strip_prefix("/openai/deployments/")?.split_once('/');
    let (name, _) = in_google().or_else(in_bedrock).or_else(in_azure)?;
    Some(name.replace("%3A", ":").replace("%2F", "/").replace("%40", "@"))
}

impl RequestSettings {
    fn read(json: &[u8]) -> Option<Self> {
        let mut settings = Self::default();
        let mut parser = serde_json::Deserializer::from_slice(json);
        SettingsVisitor { settings: &mut settings, keys: &mut Vec::new() }
            .deserialize(&mut parser)
            .ok()?;
        parser.end().ok()?;
        Some(settings)
    }

    fn unknown() -> Self {
        Self { has_other_content: true, ..Self::default() }
    }

    fn note(&mut self, keys: &[String], value: &Value<'_>) {
        // Nothing that matters lies deeper than its last three keys show.
        let key = |from_end: usize| keys.iter().nth_back(from_end).map_or("", String::as_str);
        let name = key(0);
        let parent = key(1);
        let is_setting = match keys.len() {
            1 => true,
            2 => SETTINGS.contains(&parent),
            3 => (key(2), parent) == ("requests", "params"),
            _ => false,
        };
        if is_setting {
            self.note_setting(name, value);
        }
        self.has_other_content |= match (parent, name, value) {
            ("tools", "type", Value::Text(kind)) => !matches!(*kind, "function" | "custom"),
            ("tools", name, _) => SERVER_TOOLS.contains(&name),
            ("edits" | "contextmanagement", "type", Value::Text(kind)) => {
                kind.starts_with("compact")
            }
            // A stored prompt, or an item of an earlier response.
            ("prompt" | "input", "id", _) => keys.len() == 2,
            (_, name, Value::Text(_)) => OTHER_CONTENT.contains(&name),
            _ => false,
        };
    }

    fn note_setting(&mut self, name: &str, value: &Value<'_>) {
        // A repeated key counts with its highest value, whichever of them the server takes.
        match (name, value) {
            ("stream", Value::Flag(true)) => self.is_streamed = true,
            ("background", Value::Flag(true)) | ("inputfileid", _) => self.is_deferred = true,
            ("requests", Value::Object) => {
                self.prompts += 1;
                self.is_deferred = true;
            }
            ("model", Value::Text(model)) => {
                // OpenRouter then searches the web.
                self.has_other_content |= model.ends_with(":online");
                if self.models.len() < 2 && self.models.iter().all(|known| known != model) {
                    self.models.push((*model).into());
                }
            }
            ("servicetier" | "speed", Value::Text(tier)) => {
                self.is_fast |= ["fast", "priority"].contains(&&*tier.to_lowercase())
            }
            ("prompt", Value::Text(_)) => self.prompts += 1,
            _ if OUTPUT_LIMITS.contains(&name) => {
                // Some servers read 0 or -1 as no limit.
                let limit = value.positive_number().unwrap_or(LONGEST_OUTPUT);
                self.output_limit = self.output_limit.max(Some(limit));
            }
            _ if CHOICES.contains(&name) => {
                self.choices = self.choices.max(value.positive_number().unwrap_or_default());
            }
            _ => self.has_other_content |= SERVER_FEATURES.contains(&name),
        }
    }
}

impl Value<'_> {
    /// Gemini also takes a number as a string.
    fn positive_number(&self) -> Option<u64> {
        let number = match self {
            Self::Number(number) => *number,
            Self::Text(text) => text.parse().ok()?,
            Self::Flag(_) | Self::Object => return None,
        };
        (number > 0.0).then(|| number.ceil() as u64)
    }
}

impl SettingsVisitor<'_> {
    fn note<E>(self, value: &Value<'_>) -> Result<(), E> {
        self.settings.note(self.keys, value);
        Ok(())
    }

    fn inner(&mut self) -> SettingsVisitor<'_> {
        SettingsVisitor { settings: self.settings, keys: self.keys }
    }
}

impl<'de> DeserializeSeed<'de> for SettingsVisitor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for SettingsVisitor<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, flag: bool) -> Result<(), E> {
        self.note(&Value::Flag(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Result<(), E> {
        self.note(&Value::Number(number as f64))
    }

    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        self.note(&Value::Number(number as f64))
    }

    fn visit_f64<E>(self, number: f64) -> Result<(), E> {
        self.note(&Value::Number(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.note(&Value::Text(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self.inner())?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        self.settings.note(self.keys, &Value::Object);
        while let Some(mut key) = members.next_key::<String>()? {
            key.make_ascii_lowercase();
            key.retain(|letter| letter != '_');
            self.keys.push(key);
            members.next_value_seed(self.inner())?;
            self.keys.pop();
        }
        Ok(())
    }
}
