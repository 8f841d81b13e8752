//! Lists and answers the questions of one run's decider. All text in them, apart from a rule's, comes from an agent.

use std::path::Path;
use std::time::Duration;

use bulkhead_proto::v1::questions::{Earlier, Question};
use bulkhead_proto::v1::{Answer, Questions};
use bulkhead_proto::{APPROVALS_SOCKET, VERSION};

use crate::paths::BUS;
use crate::{Result, running};

#[derive(Clone, Copy)]
pub(crate) enum Choice {
    Deny,
    Once,
    Timed(Duration),
    Wider(Duration),
}

/// Oldest first. A box that has stopped has none.
pub(crate) fn list(box_dir: &Path, timeout: Duration) -> Result<Vec<Question>> {
    send(box_dir, Answer::default(), timeout)
}

pub(crate) fn answer(box_dir: &Path, id: &str, choice: Choice, timeout: Duration) -> Result<()> {
    let for_seconds = match choice {
        Choice::Timed(time) | Choice::Wider(time) => time.as_secs(),
        Choice::Deny | Choice::Once => 0,
    };
    let answer = Answer {
        id: id.into(),
        approves: !matches!(choice, Choice::Deny),
        for_seconds,
        wider: matches!(choice, Choice::Wider(_)),
        ..Answer::default()
    };
    send(box_dir, answer, timeout).map(drop)
}

/// What history knows, as sentences such as "It read ~/project/a.csv 4 minutes ago."
pub(crate) fn earlier(question: &Question) -> impl Iterator<Item = String> {
    question.earlier.iter().map(|Earlier { action, subject, kind, seconds_ago }| {
        let (past, present) = match action.as_str() {
            "fs:read" => ("read", "read"),
            "fs:write" => ("wrote", "write"),
            "fs:move" => ("moved", "move"),
            "fs:delete" => ("deleted", "delete"),
            "shell:exec" | "shell:spawn" | "python:run" => ("ran", "run"),
            "git:fetch" => ("fetched from", "fetch from"),
            "git:push" => ("pushed to", "push to"),
            _ => ("called", "call"),
        };
        let has_happened = matches!(kind.as_str(), "allowed" | "response");
        let verb = if has_happened { past.into() } else { format!("tried to {present}") };
        let (count, unit) = match *seconds_ago {
            seconds @ ..60 => (seconds, "second"),
            seconds @ ..3600 => (seconds / 60, "minute"),
            seconds @ ..172_800 => (seconds / 3600, "hour"),
            seconds => (seconds / 86_400, "day"),
        };
        let subject = if subject.is_empty() { action } else { subject };
        format!("It {verb} {subject} {count} {unit}{} ago.", if count == 1 { "" } else { "s" })
    })
}

fn send(box_dir: &Path, answer: Answer, timeout: Duration) -> Result<Vec<Question>> {
    let Some(decider) = running::connect(box_dir, &format!("{BUS}/{APPROVALS_SOCKET}"))? else {
        return if answer.id.is_empty() {
            Ok(Vec::new())
        } else {
            Err("the box has stopped".into())
        };
    };
    decider.set_receive_timeout(Some(timeout))?;
    let reply =
        decider.send(&Answer { version: VERSION, ..answer }).and_then(|()| decider.receive());
    let Questions { questions, refused } =
        reply.map_err(|error| format!("the box did not answer: {error}"))?;
    refused.map_or(Ok(questions), |refusal| Err(refusal.into()))
}
