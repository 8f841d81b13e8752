//! `bulkhead ask`, which runs as the operator.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;

use bulkhead_checkpoint::MAX_SCORED_BYTES;
use bulkhead_checkpoint::text::{printable, printable_json};
use bulkhead_cli_args::{Ask, FindModel};
use serde_json::{Map, json};

use crate::api::{Answer, Question};
use crate::model::{BoxError, Model, ModelError, Roots};

const FLAGS: [&str; 7] =
    ["--choice", "--config", "--endpoint", "--json", "--level", "--question", "--score"];

#[derive(Debug, thiserror::Error)]
enum AskError {
    #[error("the question is empty\n  fix: write it after -q")]
    EmptyQuestion,
    #[error(transparent)]
    FindModel(BoxError),
    #[error(
        "{0} comes after the text has begun\n  fix: put it first or, if it is part of the text, put `--` before the text"
    )]
    FlagInText(String),
    /// The message may quote a server, so its line breaks are escaped too.
    #[error("{}", printable(&.0.to_string()))]
    Model(#[from] ModelError),
    #[error("there is no text to ask about\n  fix: write it last, or send it to standard input")]
    NoText,
    #[error("the text is not UTF-8\n  fix: save it as UTF-8")]
    NotUtf8,
    #[error(
        "there is only one answer to pick from\n  fix: give --level or --choice at least twice"
    )]
    OneAnswer,
    #[error("cannot read standard input: {0}")]
    Stdin(io::Error),
    #[error("the text is over {MAX_SCORED_BYTES} bytes\n  fix: ask about a part of it")]
    TooLong,
}

pub fn run(options: &Ask, find: FindModel) -> ExitCode {
    let (lines, mut output, status): (_, Box<dyn Write>, _) = match ask(options, find) {
        Ok(answer) if options.json => (as_json(&answer), Box::new(io::stdout()), ExitCode::SUCCESS),
        Ok(answer) => (as_text(&answer), Box::new(io::stdout()), ExitCode::SUCCESS),
        Err(error) => {
            (format!("bulkhead: error: {error}"), Box::new(io::stderr()), ExitCode::FAILURE)
        }
    };
    // Output that is closed early, as by `head`, is no failure.
    let _ = lines.lines().try_for_each(|line| writeln!(output, "{}", printable(line)));
    status
}

fn ask(options: &Ask, find: FindModel) -> Result<Answer, AskError> {
    let is_own_flag = |word: &&String| FLAGS.contains(&word.split('=').next().unwrap_or_default());
    let has_separator = std::env::args_os().any(|word| word == "--");
    if !has_separator && let Some(flag) = options.text.iter().find(is_own_flag) {
        return Err(AskError::FlagInText(flag.clone()));
    }
    if options.question.as_ref().is_some_and(|question| question.trim().is_empty()) {
        return Err(AskError::EmptyQuestion);
    }
    let found = find(options).map_err(|error| AskError::FindModel(error.into()))?;
    let choice = |text: &String| match text.split_once('=') {
        Some((name, about)) => (name.into(), Some(about.into())),
        None => (text.clone(), None),
    };
    let choices: Vec<_> = options.choice.iter().map(choice).collect();
    let levels = if options.level.is_empty() && choices.is_empty() {
        &found.score.levels
    } else {
        &options.level
    };
    if levels.len() == 1 || BTreeSet::from_iter(choices.iter().map(|(name, _)| name)).len() == 1 {
        return Err(AskError::OneAnswer);
    }
    let question = Question { text: found.score.question.clone(), levels: levels.clone(), choices };
    let model = Model::new(&found.score, Roots::new(found.extra_roots_pem).into())?;
    Ok(model.ask(&question, &text(options)?, &|attempt| Ok((found.dial)(attempt)?))?)
}

fn text(options: &Ask) -> Result<String, AskError> {
    let mut bytes = options.text.join(" ").into_bytes();
    if options.text.is_empty() && !io::stdin().is_terminal() {
        let read = io::stdin().take(MAX_SCORED_BYTES as u64 + 1).read_to_end(&mut bytes);
        read.map_err(AskError::Stdin)?;
    }
    if bytes.trim_ascii().is_empty() {
        return Err(AskError::NoText);
    }
    if bytes.len() > MAX_SCORED_BYTES {
        return Err(AskError::TooLong);
    }
    let text = String::from_utf8(bytes).map_err(|_| AskError::NotUtf8)?;
    Ok(text.trim_start_matches('\u{feff}').trim_end().into())
}

fn as_text(Answer { answer, confidence, score, probabilities, .. }: &Answer) -> String {
    let score = score.map(|score| format!(", score {score}")).unwrap_or_default();
    let rows: String = probabilities
        .iter()
        .map(|(name, probability)| format!("\n  {probability:.2}  {name}"))
        .collect();
    format!("{answer} (confidence {confidence:.2}{score}){rows}")
}

fn as_json(Answer { answer, confidence, score, probabilities, .. }: &Answer) -> String {
    let probabilities: Map<_, _> = probabilities
        .iter()
        .map(|(name, probability)| (name.clone(), json!(probability)))
        .collect();
    let object = json!({ "answer": answer, "confidence": confidence, "score": score, "probabilities": probabilities });
    printable_json(&object.to_string())
}
