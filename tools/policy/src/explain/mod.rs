//! `bulkhead policy explain` says why a recorded or an imagined request gets its verdict.

mod reasons;
mod remedy;

use std::path::Path;

use bulkhead_cli_args::{Describe, Explain};
use bulkhead_policy::decision::Decision;
use bulkhead_policy::evaluation::Disposition;
use bulkhead_policy::home::Home;
use bulkhead_policy::journal::{Entry, JournaledAsk};
use bulkhead_policy::request;
use bulkhead_policy::subject::Details;
use serde::Deserialize;

use super::recording::{Replayer, up_to_now};
use super::request_text::Scene;
use super::simulator::{Expectation, Simulated, deciders};
use super::{Draft, Outcome, Result, journal, moment, nanoseconds, say, words};
pub use reasons::{matching_permits, reasons};

/// The fields that tell a line of the log from its neighbours. The journal has each decision a
/// little before the log does.
#[derive(Deserialize)]
struct Logged {
    time: String,
    resource: String,
    caller: String,
    cause: String,
    operation: Option<String>,
    method: Option<String>,
}

impl Logged {
    fn is(&self, journaled: &JournaledAsk, home: &Home) -> bool {
        let subject = (journaled.cause == self.cause && journaled.ask.caller == self.caller)
            .then(|| request::describe(&journaled.ask, home, |_| true));
        subject.flatten().is_some_and(|subject| {
            subject.resource == self.resource
                && match &subject.details {
                    Details::File { operation, .. } => self.operation.as_deref() == Some(operation),
                    Details::Network { method, .. } => self.method == *method,
                    _ => self.operation.is_none(),
                }
        })
    }
}

pub fn run(options: &Explain, describe: Describe) -> Outcome {
    if options.request.is_empty() {
        let described = describe(options.subject.config.as_deref(), false)?;
        let folder = described.history_folder.clone();
        let draft = options
            .subject
            .policy
            .as_deref()
            .map(|file| Draft::of(described, Some(file)))
            .transpose()?;
        recorded(&folder, draft.as_ref(), options)?;
    } else {
        imagined(&Draft::open(&options.subject, describe, false)?, &options.request)?;
    }
    Ok(true)
}

/// Explains a recorded decision under the policy of its time, or under the draft if there is one.
fn recorded(folder: &Path, draft: Option<&Draft>, options: &Explain) -> Result<()> {
    let (wanted, index) = choose(folder, options)?;
    let mut replayer = Replayer::new(folder, draft)?;
    let mut number = 0;
    journal::read(folder, |time, entry| {
        number += 1;
        if number < wanted {
            return replayer.relive(time, &entry).map(|()| true);
        }
        replayer.catch_up(time, &entry)?;
        replayer.play(time, &entry, |mut simulated, journaled| {
            if simulated.index == index {
                say(format!(
                    "{}  {}  {}",
                    moment(time),
                    simulated.subject.caller,
                    simulated.words()
                ));
                print(&mut simulated);
                if let Some(line) = remark_on(journaled, simulated.decision, draft.is_some()) {
                    say(line);
                }
            }
            journaled.disposition
        })?;
        Ok(false)
    })
}

/// Finds the decision to explain. Returns the number of its entry, from 1, and the index of its
/// step.
fn choose(folder: &Path, Explain { find, at, decision, .. }: &Explain) -> Result<(u64, usize)> {
    let logged = decision.as_deref().map(serde_json::from_str::<Logged>).transpose();
    let logged = logged
        .map_err(|error| format!("--decision is not a line of `bulkhead log --json`: {error}"))?;
    let until = at
        .as_deref()
        .or(logged.as_ref().map(|it| &*it.time))
        .map(end_of)
        .transpose()?
        .unwrap_or(i64::MAX);
    let mut home = Home::new("/");
    let mut number = 0;
    let mut chosen = None;
    journal::read(folder, |time, entry| {
        number += 1;
        let is_wanted = |journaled: &JournaledAsk| match (find, &logged) {
            (_, Some(logged)) => logged.is(journaled, &home),
            (Some(text), _) => {
                let subject = request::describe(&journaled.ask, &home, |_| true);
                subject.is_some_and(|subject| words::of(&journaled.ask, &subject).contains(text))
                    || journaled.rule.as_ref().is_some_and(|rule| rule.contains(text))
            }
            _ => journaled.disposition != Disposition::Allowed || journaled.cause == "shadowed",
        };
        match &entry {
            Entry::Setting(setting) => home = Home::new(&setting.home),
            Entry::Operation(steps) if time <= until => {
                chosen = steps.iter().rposition(is_wanted).map(|index| (number, index)).or(chosen);
            }
            _ => {}
        }
        Ok(true)
    })?;
    let missing = || {
        match find {
        Some(text) => format!("no recorded decision has {text:?}\n  fix: take some words from `bulkhead log`"),
        None if logged.is_some() => "the journal does not have that decision: it is too old, or it closed an open connection".into(),
        None => "no denial is recorded\n  fix: choose a permit with --find, or name a request, as in `bulkhead policy explain run git push`".into(),
    }
    };
    Ok(chosen.ok_or_else(missing)?)
}

/// The last nanosecond that is printed as this time.
fn end_of(text: &str) -> Result<i64> {
    let time = humantime::parse_rfc3339_weak(text)
        .map_err(|_| format!("{text:?} is not a time\n  fix: write it as `bulkhead log` does, as in 2026-01-31T09:30:00Z"))?;
    Ok(nanoseconds(time).saturating_add(if text.contains('.') { 999_999 } else { 999_999_999 }))
}

fn remark_on(
    journaled: &JournaledAsk,
    decision: &Decision,
    is_another_policy: bool,
) -> Option<String> {
    let then = match (&*journaled.cause, journaled.disposition) {
        ("approved", _) if !is_another_policy => return Some("The operator approved it.".into()),
        ("shadowed", _)
            if !is_another_policy && Expectation::of(decision) != Expectation::Permit =>
        {
            return Some("It passed, in shadow mode.".into());
        }
        (_, disposition) if (disposition == Disposition::Allowed) == decision.permits() => {
            return None;
        }
        (cause, _) => format!(
            "The log has it as {cause}{}",
            journaled.rule.as_ref().map(|rule| format!(" ({rule})")).unwrap_or_default()
        ),
    };
    if is_another_policy {
        return Some(format!("{then}."));
    }
    Some(format!(
        "{then}. The journal lacks a hidden argument or an old event, or a check on the tool's definition refused it."
    ))
}

/// Explains an imagined request under the policy in the file, after all that the box has done.
fn imagined(draft: &Draft, words: &[String]) -> Result<()> {
    let vocabulary = draft.vocabulary()?;
    let words = match words {
        [one] => shlex::split(one).ok_or("a quote is not closed")?,
        several => several.into(),
    };
    let operation =
        Scene { vocabulary: &vocabulary, workspace: &draft.described.workspace, is_real: true }
            .read(&words)?;
    let mut simulator = up_to_now(draft, |_| ())?;
    let mut steps_left: usize = operation.turns.iter().map(Vec::len).sum();
    let mut has_spoken = false;
    for turn in &operation.turns {
        simulator.operation(turn.iter(), |mut simulated| {
            steps_left -= 1;
            // A connection is decided twice, and once is enough to show.
            let is_repeat = has_spoken
                && simulated.subject.action == bulkhead_policy::action::Action::NetConnect;
            if (steps_left == 0 || Expectation::of(simulated.decision) != Expectation::Permit)
                && !is_repeat
            {
                if std::mem::replace(&mut has_spoken, true) {
                    say("");
                }
                say(format!("If it were asked now: {}", simulated.words()));
                print(&mut simulated);
            }
            Disposition::Allowed
        });
    }
    Ok(())
}

fn print(simulated: &mut Simulated<'_, '_>) {
    say(format!(
        "verdict: {} ({})",
        Expectation::of(simulated.decision).name(),
        deciders(simulated.decision).join(", ")
    ));
    let findings = simulated
        .ask
        .findings
        .iter()
        .flat_map(|it| &it.kinds)
        .map(|kind| format!("finding: {kind}"));
    let scores = simulated
        .ask
        .scores
        .iter()
        .filter_map(|it| Some(format!("score: {} is {}", it.name, it.value?)));
    findings.chain(scores).for_each(say);
    reasons(simulated, true).into_iter().chain(remedy::find(simulated)).for_each(say);
}
