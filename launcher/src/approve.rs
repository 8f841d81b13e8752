//! `bulkhead approve`. All text in a question, apart from a rule's, comes from an agent and must be escaped.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use bulkhead_config::HostEnv;
use bulkhead_preset::KnownBox;
use bulkhead_proto::text::{printable, printable_json};
use bulkhead_proto::v1::questions::Question;
use clap::Args;
use humantime::format_duration;
use rustix::termios::{QueueSelector, tcflush};
use serde_json::json;

use crate::options::Which;
use crate::questions::{self, Choice};
use crate::{Result, output};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
const PROMPT: &str = "Approve? y = once, 15m = this request for that long, wider 15m = the wider scope, n = deny, Enter = skip: ";

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    which: Which,
    /// Answer this request. Without one, each is shown and an answer is read.
    id: Option<String>,
    /// Approve that same request for this long, such as 15m, and not only once
    #[arg(long = "for", value_name = "TIME", value_parser = time, requires = "id")]
    time: Option<Duration>,
    /// With --for, approve all of its wider scope, such as the program with any arguments
    #[arg(long, requires = "time")]
    wider: bool,
    /// Refuse it now
    #[arg(long, requires = "id", conflicts_with_all = ["time", "wider"])]
    deny: bool,
    /// Show the requests, and answer none
    #[arg(long, conflicts_with = "id")]
    list: bool,
    /// The same, with one JSON object for each
    #[arg(long, conflicts_with = "id")]
    json: bool,
    /// Keep waiting for further requests, until the box stops
    #[arg(long, conflicts_with = "id")]
    follow: bool,
}

/// Talks to the decider of each of the box's runs.
struct ApprovalClient {
    known: KnownBox,
    /// The box directory of each question that was last listed, by its id.
    owners: BTreeMap<String, PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let operator = HostEnv::from_environment()?;
    let mut client =
        ApprovalClient { known: options.which.find(&operator)?, owners: BTreeMap::new() };
    let mut questions = client.list()?;
    if let Some(id) = &options.id {
        // An empty id would only ask for the list.
        let question = questions.iter().find(|it| it.id == *id).ok_or_else(|| {
            format!("no request {id:?} is waiting\n  fix: `bulkhead approve --list` shows those that are")
        })?;
        let choice = match options.time {
            Some(time) if options.wider => Choice::Wider(time),
            Some(time) => Choice::Timed(time),
            None if options.deny => Choice::Deny,
            None => Choice::Once,
        };
        client.answer(question, choice)?;
        return Ok(ExitCode::SUCCESS);
    }
    if questions.is_empty() && !options.json {
        output::print(&[format!(
            "bulkhead: no request is waiting{}",
            if options.follow { " yet" } else { "" }
        )]);
    }
    let mut seen = BTreeSet::new();
    loop {
        seen.retain(|id| questions.iter().any(|it| it.id == *id));
        match questions.iter().find(|it| !seen.contains(&it.id)) {
            Some(question) => {
                seen.insert(question.id.clone());
                writeln!(
                    io::stdout(),
                    "{}",
                    if options.json { as_json(question) } else { shown(question) }
                )?;
                if !options.list && !options.json && !prompt(&client, question)? {
                    return Ok(ExitCode::SUCCESS);
                }
            }
            None if options.follow => std::thread::sleep(FOLLOW_INTERVAL),
            None => return Ok(ExitCode::SUCCESS),
        }
        // A project may have got a further run.
        if let Ok(known) = options.which.find(&operator) {
            client.known = known;
        }
        questions = match client.list() {
            Ok(questions) => questions,
            Err(_) if client.known.running().is_empty() => return Ok(ExitCode::SUCCESS),
            // A decider is being restarted.
            Err(_) => Vec::new(),
        };
    }
}

impl ApprovalClient {
    fn list(&mut self) -> Result<Vec<Question>> {
        let running = self.known.running();
        if running.is_empty() {
            return Err("this box is not running, so no request is waiting".into());
        }
        self.owners.clear();
        let mut all = Vec::new();
        for box_dir in running {
            let own = questions::list(&box_dir, ANSWER_TIMEOUT)?;
            self.owners.extend(own.iter().map(|question| (question.id.clone(), box_dir.clone())));
            all.extend(own);
        }
        Ok(all)
    }

    fn answer(&self, question: &Question, choice: Choice) -> Result<()> {
        let box_dir = self.owners.get(&question.id).ok_or("that request is no longer waiting")?;
        questions::answer(box_dir, &question.id, choice, ANSWER_TIMEOUT)?;
        let Question { request, wider_scope, .. } = question;
        let said = match choice {
            Choice::Deny => format!("denied: {request}"),
            Choice::Once if question.is_waiting => format!("approved once: {request}"),
            Choice::Once => format!("approved once, for when it is tried again: {request}"),
            Choice::Timed(time) => format!("approved for {}: {request}", format_duration(time)),
            Choice::Wider(time) => format!("approved for {}: {wider_scope}", format_duration(time)),
        };
        output::print(&[format!("bulkhead: {said}")]);
        Ok(())
    }
}

/// Returns false at the end of the input.
fn prompt(client: &ApprovalClient, question: &Question) -> Result<bool> {
    // What was typed before this question was shown is no answer to it.
    if io::stdin().is_terminal() {
        tcflush(io::stdin(), QueueSelector::IFlush)?;
    }
    loop {
        write!(io::stdout(), "{PROMPT}").and_then(|()| io::stdout().flush())?;
        let mut line = String::new();
        if io::stdin().read_line(&mut line)? == 0 {
            writeln!(io::stdout())?;
            return Ok(false);
        }
        let line = line.trim().to_lowercase();
        let choice = match line.as_str() {
            "" => return Ok(true),
            "y" | "yes" => Ok(Choice::Once),
            "n" | "no" => Ok(Choice::Deny),
            other => match other.strip_prefix("wider ") {
                Some(rest) => time(rest.trim()).map(Choice::Wider),
                None => time(other).map(Choice::Timed),
            },
        };
        let Ok(choice) = choice else { continue };
        let answered = client.answer(question, choice);
        answered.unwrap_or_else(|error| output::print_error(&error.to_string()));
        return Ok(true);
    }
}

fn shown(question: &Question) -> String {
    let Question { id, caller, request, rules, is_waiting, seconds_left, wider_scope, .. } =
        question;
    let left = format_duration(Duration::from_secs(*seconds_left));
    let state = if *is_waiting {
        format!("it waits another {left}")
    } else {
        format!("it was refused, and an approval within {left} admits its retry")
    };
    let rules = rules.iter().map(|rule| match &rule.description {
        Some(description) => format!("      rule {}: {description}", rule.id),
        None => format!("      rule {}", rule.id),
    });
    let earlier = questions::earlier(question).map(|sentence| format!("      {sentence}"));
    let lines = [format!("{id}  {request}")].into_iter().chain(rules).chain(earlier).chain([
        format!("      from {caller}; {state}"),
        format!("      wider scope: {wider_scope}"),
    ]);
    lines.map(|line| printable(&line)).collect::<Vec<_>>().join("\n")
}

fn as_json(question: &Question) -> String {
    let Question {
        id,
        caller,
        action,
        resource,
        request,
        rules,
        is_waiting,
        seconds_left,
        wider_scope,
        ..
    } = question;
    let rules: Vec<_> = rules
        .iter()
        .map(|rule| json!({ "id": rule.id, "description": rule.description }))
        .collect();
    let object = json!({
        "id": id, "caller": caller, "action": action, "resource": resource, "request": request, "rules": rules,
        "waiting": is_waiting, "seconds_left": seconds_left, "wider_scope": wider_scope,
    });
    printable_json(&object.to_string())
}

fn time(text: &str) -> std::result::Result<Duration, &'static str> {
    let time = humantime::parse_duration(text)
        .ok()
        .filter(|time| (1..=24 * 60 * 60).contains(&time.as_secs()));
    time.ok_or("write a time from 1s to 24h, such as 15m")
}
