//! `[score.<name>]`: a question to a decision model, whose answer a policy reads as `input.scores.<name>`.

use std::time::Duration;

use http::Uri;

use crate::document::{Entry, Table, policy_names, refusing};
use crate::error::Diagnostic;

const ACTIONS: [&str; 5] = ["shell:exec", "shell:spawn", "python:run", "http:request", "mcp:call"];
const KEYS: [&str; 6] = ["endpoint", "question", "levels", "actions", "timeout", "window"];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_QUESTION_BYTES: usize = 4096;
const MAX_LEVELS: usize = 10;

#[derive(Debug, Clone)]
pub struct Score {
    pub name: String,
    pub endpoint: Endpoint,
    pub question: String,
    /// The possible answers, from low to high. With none, the answer is yes or no.
    pub levels: Vec<String>,
    pub actions: Vec<String>,
    pub timeout: Duration,
    /// The model's context window, in tokens.
    pub window: Option<u64>,
}

#[derive(Debug, Clone)]
pub struct Endpoint {
    /// The base URL, without the API's own path.
    pub url: String,
    /// Lowercase, without a trailing dot or brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub const FIX: &str = "write a base such as \"http://127.0.0.1:8000\"";

    pub fn parse(text: &str) -> Option<Self> {
        let base =
            text.trim_end_matches('/').trim_end_matches("/v1/systemone").trim_end_matches("/v1");
        if text.contains(['@', '#', '?']) {
            return None;
        }
        let url = base.parse::<Uri>().ok()?;
        let default_port = match url.scheme_str()? {
            "http" => 80,
            "https" => 443,
            _ => return None,
        };
        // The parser ignores a port that is out of range, so the length tells whether one was
        // written.
        let has_port = url.authority()?.as_str().len() > url.host()?.len();
        let port = if has_port { url.port_u16().filter(|port| *port > 0)? } else { default_port };
        Some(Self {
            url: base.into(),
            host: bulkhead_canonical::canonical_host(url.host()?).ok()?,
            port,
        })
    }
}

pub(crate) fn read(scores: &Table<'_>) -> Result<Vec<Score>, Diagnostic> {
    policy_names(scores, "score")?
        .into_iter()
        .zip(&scores.entries)
        .map(|(name, entry)| score(name, entry))
        .collect()
}

fn score(name: String, entry: &Entry<'_>) -> Result<Score, Diagnostic> {
    let unnamed = || {
        Diagnostic::new(
            "`[score]` has no name",
            "write `[score.NAME]`, which a rule reads as `input.scores.NAME`",
        )
        .at(&entry.span())
    };
    let table = entry
        .table()
        .map_err(|diagnostic| if KEYS.contains(&name.as_str()) { unnamed() } else { diagnostic })?;
    table.allow_only(&KEYS)?;
    let key = |key: &str| format!("`[score.{name}]` {key}");

    let text = table.require("endpoint", "\"http://127.0.0.1:8000\"")?.text()?;
    // The value is not repeated, since a URL may hold a password.
    let endpoint = Endpoint::parse(text.value).ok_or_else(|| {
        let diagnostic = Diagnostic::new("it is not a plain http or https URL", Endpoint::FIX);
        diagnostic.refusing(&key("endpoint")).at(&text.span).unquoted()
    })?;

    let question = table.require("question", "\"Does this command destroy data?\"")?.text()?;
    if question.value.trim().is_empty() || question.value.len() > MAX_QUESTION_BYTES {
        let cause = format!("{} is empty, or over {MAX_QUESTION_BYTES} bytes", key("question"));
        return Err(Diagnostic::new(cause, "ask one short question").at(&question.span));
    }

    let listed = table.require("actions", "[\"shell:exec\", \"shell:spawn\"]")?;
    let actions = listed.texts()?;
    let fix = format!("name one or more of {}", ACTIONS.join(", "));
    if let Some(other) = actions.iter().find(|action| !ACTIONS.contains(&action.value)) {
        return Err(refusing(
            &key("action"),
            other,
            Diagnostic::new("a model is not asked about it", fix),
        ));
    } else if actions.is_empty() {
        return Err(Diagnostic::new(format!("{} is empty", key("actions")), fix).at(&listed.span()));
    }

    let levels = table.texts("levels")?;
    if let Some(entry) = table.get("levels")
        && !(2..=MAX_LEVELS).contains(&levels.len())
    {
        let fix =
            format!("write 2 to {MAX_LEVELS}, from low to high, or remove it for a yes or no");
        return Err(Diagnostic::new(format!("{} has {}", key("levels"), levels.len()), fix)
            .at(&entry.span()));
    }

    let timeout = table.text("timeout")?.map(|text| {
        let time = humantime::parse_duration(text.value).ok();
        time.filter(|time| (Duration::from_millis(1)..=MAX_TIMEOUT).contains(time)).ok_or_else(
            || {
                refusing(
                    &key("timeout"),
                    &text,
                    Diagnostic::new("it is not a time of up to 2 minutes", "write \"10s\""),
                )
            },
        )
    });
    Ok(Score {
        endpoint,
        question: question.value.into(),
        levels: levels.iter().map(|level| level.value.into()).collect(),
        actions: actions.iter().map(|action| action.value.into()).collect(),
        timeout: timeout.unwrap_or(Ok(DEFAULT_TIMEOUT))?,
        window: table.get("window").map(|window| window.number(1..=u32::MAX.into())).transpose()?,
        name,
    })
}
