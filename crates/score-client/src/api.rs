//! The messages of `POST /v1/systemone`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

const QUESTION_KEY: &str = "question";
const MAX_DETAIL_CHARACTERS: usize = 200;

/// A question for a decision model. With neither levels nor choices, its answer is yes or no.
pub struct Question {
    pub text: String,
    /// From low to high.
    pub levels: Vec<String>,
    /// Each may have a description.
    pub choices: Vec<(String, Option<String>)>,
}

pub struct Answer {
    /// The likeliest of `probabilities`.
    pub answer: String,
    pub confidence: f64,
    /// From 0 to 100. A choice has none.
    pub score: Option<u32>,
    /// In the question's order.
    pub probabilities: Vec<(String, f64)>,
    /// 0 if the server does not say.
    pub input_tokens: u64,
}

/// No message repeats anything of the reply, which may quote the agent's text.
#[derive(Debug, thiserror::Error)]
pub enum MalformedAnswer {
    #[error("its answer is malformed: it does not fit the question")]
    Mismatch,
    #[error("its answer is malformed: it lacks the question")]
    NoAnswer,
    #[error("its answer is malformed: it is not the API's JSON")]
    NotJson,
}

#[derive(Deserialize)]
struct Reply {
    answers: BTreeMap<String, RawAnswer>,
    #[serde(default)]
    usage: Usage,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Usage {
    input_tokens: u64,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum RawAnswer {
    /// The API's name for a yes-or-no answer. The number is the probability of yes.
    Noul {
        noul: f64,
    },
    Choice {
        choice: String,
        probabilities: BTreeMap<String, f64>,
        confidence: f64,
    },
    Score {
        score: f64,
        probabilities: BTreeMap<String, f64>,
        confidence: f64,
    },
}

impl Question {
    /// Returns the request's body. The agent's text goes in `state`, and is no part of the
    /// question.
    pub fn to_request(&self, state: &str) -> Vec<u8> {
        let choices: Map<_, _> =
            self.choices.iter().map(|(name, about)| (name.clone(), json!(about))).collect();
        let question = if !self.levels.is_empty() {
            json!({ "type": "score", "instructions": self.text, "criteria": self.levels })
        } else if !choices.is_empty() {
            json!({ "type": "choice", "instructions": self.text, "criteria": choices })
        } else {
            json!({ "type": "noul", "instructions": self.text })
        };
        json!({ "state": state, "questions": { QUESTION_KEY: question } }).to_string().into()
    }

    /// Parses the server's reply.
    pub fn parse_reply(&self, reply: &[u8]) -> Result<Answer, MalformedAnswer> {
        let mut reply: Reply =
            serde_json::from_slice(reply).map_err(|_| MalformedAnswer::NotJson)?;
        let raw = reply.answers.remove(QUESTION_KEY).ok_or(MalformedAnswer::NoAnswer)?;
        let answer = self.check(raw).ok_or(MalformedAnswer::Mismatch)?;
        Ok(Answer { input_tokens: reply.usage.input_tokens, ..answer })
    }

    /// Returns `None` unless the answer is of the question's kind, with every probability in range.
    fn check(&self, raw: RawAnswer) -> Option<Answer> {
        // A server rounds its sums, so a value just outside 0 to 1 is accepted.
        let probability =
            |number: f64| (-0.001..=1.001).contains(&number).then(|| number.clamp(0.0, 1.0));
        let percent = |number: f64| {
            probability(number).map(|probability| (probability * 100.0).round() as u32)
        };
        let (score, chosen, confidence, probabilities): (_, _, _, Vec<(String, f64)>) = match raw {
            RawAnswer::Noul { noul } if self.levels.is_empty() && self.choices.is_empty() => {
                let yes = probability(noul)?;
                (
                    Some(percent(yes)?),
                    None,
                    (2.0 * yes - 1.0).abs(),
                    vec![("yes".into(), yes), ("no".into(), 1.0 - yes)],
                )
            }
            RawAnswer::Score { score, probabilities, confidence } if !self.levels.is_empty() => {
                let level = |(index, name): (usize, &String)| {
                    Some((name.clone(), probability(*probabilities.get(&index.to_string())?)?))
                };
                let levels = self.levels.iter().enumerate().map(level).collect::<Option<_>>()?;
                (Some(percent(score / (self.levels.len() - 1) as f64)?), None, confidence, levels)
            }
            RawAnswer::Choice { choice, probabilities, confidence }
                if self.choices.iter().any(|(name, _)| *name == choice) =>
            {
                let option = |(name, _): &(String, _)| {
                    Some((name.clone(), probability(*probabilities.get(name)?)?))
                };
                (
                    None,
                    Some(choice),
                    confidence,
                    self.choices.iter().map(option).collect::<Option<_>>()?,
                )
            }
            _ => return None,
        };
        let likeliest =
            probabilities.iter().max_by(|one, other| one.1.total_cmp(&other.1))?.0.clone();
        let answer = chosen.unwrap_or(likeliest);
        let confidence = probability(confidence)?;
        Some(Answer { answer, confidence, score, probabilities, input_tokens: 0 })
    }
}

/// The reason in a refusal. A list of details also has the request's own values, which are left out.
pub fn detail(reply: &[u8]) -> Option<String> {
    let reply: Value = serde_json::from_slice(reply).ok()?;
    let detail = reply.get("detail")?;
    let text = detail.as_str().or_else(|| detail.pointer("/0/msg")?.as_str())?;
    Some(text.chars().take(MAX_DETAIL_CHARACTERS).collect())
}

/// The model's context window in tokens, from the reply to `GET /health`.
pub fn window(reply: &[u8]) -> Option<u64> {
    serde_json::from_slice::<Value>(reply).ok()?.get("max_length")?.as_u64()
}
