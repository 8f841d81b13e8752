//! `bulkhead policy explain`.

mod reasons;
mod remedy;

use std::path::Path;

use bulkhead_cli_args::{Describe, Explain};
use serde::Deserialize;

use super::phrase::Scene;
use super::recording::{Player, up_to_now};
use super::simulator::{Judged, Verdict, deciders};
use super::{Draft, Outcome, moment, nanoseconds, say};
use crate::hearing::Fate;
use crate::home::Home;
use crate::journal::{self, Entry, Heard};
use crate::policy::Rule;
use crate::ruling::Ruling;
use crate::telemetry::Details;
use crate::{request, words};
pub use reasons::reasons;

/// What tells a line of the log from its neighbours. The journal has each decision a little before the log does.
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
    fn is(&self, heard: &Heard, home: &Home) -> bool {
        let subject = (heard.cause == self.cause && heard.ask.caller == self.caller)
            .then(|| request::describe(&heard.ask, home, |_| true));
        subject.flatten().is_some_and(|subject| {
            subject.resource == self.resource
                && match &subject.details {
                    Details::File { operation } => self.operation.as_deref() == Some(operation),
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

/// Under the policy of its time, unless there is a draft.
fn recorded(folder: &Path, draft: Option<&Draft>, options: &Explain) -> Result<(), String> {
    let (wanted, index) = choose(folder, options)?;
    let mut player = Player::new(folder, draft)?;
    let mut number = 0;
    journal::read(folder, |time, entry| {
        number += 1;
        if number < wanted {
            return player.relive(time, &entry).map(|()| true);
        }
        let own_bytes = own_bytes(draft, &player);
        player.catch_up(time, &entry)?;
        player.play(time, &entry, |mut judged, heard| {
            if judged.index == index {
                say(format!("{}  {}  {}", moment(time), judged.subject.caller, judged.words()));
                print(&mut judged, own_bytes);
                remark_on(heard, judged.ruling, draft.is_some()).into_iter().for_each(say);
            }
            heard.fate
        })?;
        Ok(false)
    })
}

/// The number of its entry, from 1, and the index of its step.
fn choose(
    folder: &Path,
    Explain { find, at, decision, .. }: &Explain,
) -> Result<(u64, usize), String> {
    let logged = decision.as_deref().map(serde_json::from_str::<Logged>).transpose();
    let logged = logged
        .map_err(|error| format!("--decision is not a line of `bulkhead log --json`: {error}"))?;
    let until = at
        .as_deref()
        .or(logged.as_ref().map(|it| &*it.time))
        .map(end_of)
        .transpose()?
        .unwrap_or(i64::MAX);
    let (mut home, mut number, mut chosen) = (Home::new("/"), 0, None);
    journal::read(folder, |time, entry| {
        number += 1;
        let is_wanted = |heard: &Heard| match (find, &logged) {
            (_, Some(logged)) => logged.is(heard, &home),
            (Some(text), _) => {
                let subject = request::describe(&heard.ask, &home, |_| true);
                subject.is_some_and(|subject| words::of(&heard.ask, &subject).contains(text))
                    || heard.rule.as_ref().is_some_and(|rule| rule.contains(text))
            }
            _ => heard.fate != Fate::Allowed || heard.cause == "shadowed",
        };
        match &entry {
            Entry::Setting(setting) => home = Home::new(&setting.home),
            Entry::Turn(steps) if time <= until => {
                chosen = steps.iter().rposition(is_wanted).map(|index| (number, index)).or(chosen);
            }
            _ => {}
        }
        Ok(true)
    })?;
    chosen.ok_or_else(|| match find {
        Some(text) => format!("no recorded decision has {text:?}\n  fix: take some words from `bulkhead log`"),
        None if logged.is_some() => "the journal does not have that decision: it is too old, or it closed an open connection".into(),
        None => "no denial is recorded\n  fix: choose a permit with --find, or name a request, as in `bulkhead policy explain run git push`".into(),
    })
}

/// The last nanosecond that is printed as this time.
fn end_of(text: &str) -> Result<i64, String> {
    let time = humantime::parse_rfc3339_weak(text)
        .map_err(|_| format!("{text:?} is not a time\n  fix: write it as `bulkhead log` does, as in 2026-01-31T09:30:00Z"))?;
    Ok(nanoseconds(time).saturating_add(if text.contains('.') { 999_999 } else { 999_999_999 }))
}

fn remark_on(heard: &Heard, ruling: &Ruling, is_another_policy: bool) -> Option<String> {
    let then = match (&*heard.cause, heard.fate) {
        ("approved", _) if !is_another_policy => return Some("The operator approved it.".into()),
        ("shadowed", _) if !is_another_policy && Verdict::of(ruling) != Verdict::Permit => {
            return Some("It passed, in shadow mode.".into());
        }
        (_, fate) if (fate == Fate::Allowed) == ruling.permits() => return None,
        (cause, _) => format!(
            "The log has it as {cause}{}",
            heard.rule.as_ref().map(|rule| format!(" ({rule})")).unwrap_or_default()
        ),
    };
    Some(match is_another_policy {
        true => format!("{then}."),
        false => format!(
            "{then}. The journal lacks a hidden argument or an old event, or a check on the tool's definition refused it."
        ),
    })
}

/// Under the policy as it stands in its file, after all that the box has done.
fn imagined(draft: &Draft, words: &[String]) -> Result<(), String> {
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
        simulator.operation(turn.iter(), |mut judged| {
            steps_left -= 1;
            // A connection is decided twice, and once is enough to show.
            let is_repeat =
                has_spoken && judged.subject.action == crate::action::Action::NetConnect;
            if (steps_left == 0 || Verdict::of(judged.ruling) != Verdict::Permit) && !is_repeat {
                if std::mem::replace(&mut has_spoken, true) {
                    say("");
                }
                say(format!("If it were asked now: {}", judged.words()));
                print(&mut judged, draft.text.len());
            }
            Fate::Allowed
        });
    }
    Ok(())
}

/// The length of the policy without what a run has added.
fn own_bytes(draft: Option<&Draft>, player: &Player<'_>) -> usize {
    draft.map_or(player.setting.policy.len().saturating_sub(player.setting.added.len()), |draft| {
        draft.text.len()
    })
}

fn print(judged: &mut Judged<'_, '_>, own_bytes: usize) {
    say(format!(
        "verdict: {} ({})",
        Verdict::of(judged.ruling).name(),
        deciders(judged.ruling).join(", ")
    ));
    let findings =
        judged.ask.findings.iter().flat_map(|it| &it.kinds).map(|kind| format!("finding: {kind}"));
    let scores = judged
        .ask
        .scores
        .iter()
        .filter_map(|it| Some(format!("score: {} is {}", it.name, it.value?)));
    findings.chain(scores).for_each(say);
    let source = judged.policy.source();
    let place = |rule: &Rule| {
        let (line, _) =
            source.line_and_column(Some(rule.span.start).filter(|start| *start < own_bytes))?;
        Some((source.path.to_owned(), line))
    };
    reasons(judged, &place, true).into_iter().chain(remedy::find(judged)).for_each(say);
}
