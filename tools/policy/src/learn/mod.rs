//! `bulkhead policy learn`.
//!
//! The run is played against the policy without its plain permits. Whatever then lacks only a permit is needed, and so
//! nothing that a forbid refuses is learned. The result is played again before it is printed.

mod files;
mod others;
mod plain;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bulkhead_cli_args::{Describe, Learn};
use bulkhead_policy::action::{ACTION_TYPE, Action};
use bulkhead_policy::decision::Decision;
use bulkhead_policy::evaluation::Disposition;
use bulkhead_policy::journal::{Entry, JournaledAsk};
use bulkhead_policy::policy::{Origin, Rule, Text, statements};
use bulkhead_policy::request::{Exemption, Request};

use super::recording::{Replayer, own_disposition};
use super::simulator::{Expectation, Simulated, deciders};
use super::{Draft, Outcome, Result, counted, journal, remark, say};

/// The runs to learn from, and the governed roots that they had.
#[derive(Default)]
struct Runs {
    ids: BTreeSet<String>,
    roots: BTreeSet<String>,
    /// When the first of them began, in nanoseconds.
    start: i64,
}

#[derive(Default)]
struct Needs {
    files: files::Needs,
    plain: plain::Needs,
    others: others::Needs,
}

/// A rule to be written.
struct Permit {
    name: String,
    description: String,
    actions: Vec<Action>,
    /// Each is one `when`, which holds if any of its alternatives does.
    conditions: Vec<Vec<String>>,
}

pub fn run(options: &Learn, describe: Describe) -> Outcome {
    let mut draft = Draft::open(&options.subject, describe, true)?;
    let vocabulary = draft.vocabulary()?;
    let runs = Runs::find(&draft.described.history_folder, options.all_runs)?;
    let kept = if options.missing { draft.text.clone() } else { without_plain_permits(&draft)? };
    let left_out = if options.missing { Vec::new() } else { remove_default_permits(&mut draft)? };
    draft.text.clone_from(&kept);
    let before = draft.load("", &vocabulary)?;
    let taken: Vec<_> = before.rules().iter().map(|rule| rule.label.id.clone()).collect();
    let roots: Vec<_> = runs.roots.iter().map(|root| vocabulary.home.canonical(root)).collect();

    let mut needs = Needs::default();
    let mut permits = Vec::new();
    let mut learned = String::new();
    // A folder on the way to a permitted path needs no permit, so those wait until the rest is known.
    for takes_folders in [false, true] {
        runs.play(&draft, |simulated, journaled| {
            let lacking = simulated
                .evaluation
                .map(|evaluation| evaluation.request)
                .filter(|request| lacks_only_a_permit(&simulated, request));
            if let Some(request) = lacking
                .filter(|it| takes_folders || !matches!(it.exemption, Exemption::OnTheWay(_)))
            {
                needs.add(request, &roots);
            }
            journaled.disposition
        })?;
        permits = needs
            .files
            .permits(&vocabulary.home)
            .into_iter()
            .chain(needs.others.permits())
            .chain(needs.plain.permits())
            .collect();
        learned = permits
            .iter()
            .map(|permit: &Permit| permit.written(&taken))
            .collect::<Vec<_>>()
            .join("\n");
        draft.text = format!("{learned}\n{kept}");
    }

    let mut refused = BTreeMap::<String, (usize, String)>::new();
    runs.play(&draft, |simulated, journaled| {
        if Expectation::of(simulated.decision) == Expectation::Deny {
            refused
                .entry(deciders(simulated.decision).join(", "))
                .or_insert_with(|| (0, simulated.words()))
                .0 += 1;
        }
        own_disposition(&simulated, journaled)
    })?;
    learned.lines().for_each(say);
    if !options.missing && !kept.trim().is_empty() {
        // This is the operator's own text, tabs and all.
        let _ = std::io::Write::write_all(
            &mut std::io::stdout(),
            format!("\n{}\n", kept.trim()).as_bytes(),
        );
    }
    let kept = if options.missing {
        String::new()
    } else {
        format!(", and kept {}", counted(taken.len(), "rule"))
    };
    remark(&format!(
        "bulkhead: learned {} from {}{kept}. Read it before you use it.",
        counted(permits.len(), "permit"),
        counted(runs.ids.len(), "shadow run")
    ));
    if !left_out.is_empty() {
        remark(&format!(
            "bulkhead: warning: the default permits allow more than these. To have only these, put this at the top of the config: skip_defaults = {left_out:?}"
        ));
    }
    let folder = &draft.described.history_folder;
    journal::warn_of_dropped_reads(folder, runs.start, "the permits may not cover those")?;
    for rule in before
        .rules()
        .iter()
        .filter(|rule| rule.permits && (rule.is_temporal() || rule.reads_findings()))
    {
        if permits.iter().flat_map(|permit| &permit.actions).any(|action| rule.reaches(*action)) {
            remark(&format!(
                "bulkhead: warning: permits add up, so {} limits nothing that a learned permit also covers. Write the limit as a forbid.",
                rule.label.id
            ));
        }
    }
    for (rules, (count, first)) in refused {
        remark(&format!(
            "bulkhead: {rules} would still refuse {}, such as: {first}",
            counted(count, "operation")
        ));
    }
    Ok(true)
}

/// A permit that has a limit in history or in findings must not be widened by one that has none.
fn lacks_only_a_permit(simulated: &Simulated<'_, '_>, request: &Request) -> bool {
    *simulated.decision == Decision::NoMatch
        && simulated.ask.floor.is_none()
        && !simulated.policy.could_match(request, |rule| rule.permits)
}

fn is_plain_permit(rule: &Rule) -> bool {
    rule.permits && !rule.is_temporal() && !rule.reads_findings()
}

/// Returns their ids.
fn remove_default_permits(draft: &mut Draft) -> Result<Vec<String>> {
    let policy = draft.load("", &draft.vocabulary()?)?;
    let permits =
        policy.rules().iter().filter(|it| it.origin == Origin::Defaults && is_plain_permit(it));
    let permits: Vec<_> = permits.collect();
    let (own_bytes, shared) = (draft.text.len(), &mut draft.described.shared);
    for span in statements(shared).into_iter().rev() {
        if permits.iter().any(|rule| span.contains(&(rule.span.start - own_bytes))) {
            shared.replace_range(span, "");
        }
    }
    Ok(permits.iter().map(|rule| rule.label.id.clone()).collect())
}

/// The draft's text without its plain permits, and without the comments directly above them.
fn without_plain_permits(draft: &Draft) -> Result<String> {
    let policy = draft.load("", &draft.vocabulary()?)?;
    let mut text = draft.text.clone();
    let holds_one = |span: &std::ops::Range<usize>| {
        policy.rules().iter().any(|rule| is_plain_permit(rule) && span.contains(&rule.span.start))
    };
    for span in statements(&draft.text).into_iter().filter(holds_one).rev() {
        let before = text.get(..span.start).unwrap_or_default();
        let after = text.get(span.end..).unwrap_or_default();
        let above = before.trim_end_matches([' ', '\t']);
        let comments = above
            .split_inclusive('\n')
            .rev()
            .take_while(|line| line.trim_start().starts_with("//"));
        let start = above.len() - comments.map(str::len).sum::<usize>();
        text.replace_range(start..text.len() - after.trim_start().len(), "");
    }
    Ok(text)
}

impl Runs {
    fn find(folder: &Path, takes_all: bool) -> Result<Self> {
        let mut runs = Self::default();
        journal::read(folder, |time, entry| {
            if let Entry::Setting(setting) = entry
                && setting.shadow
            {
                let is_new = !runs.ids.contains(&setting.run_id);
                if runs.ids.is_empty() || is_new && !takes_all {
                    runs = Self { start: time, ..Self::default() };
                }
                runs.ids.insert(setting.run_id.clone());
                runs.roots.extend(setting.roots.iter().cloned());
            }
            Ok(true)
        })?;
        if runs.ids.is_empty() {
            Err("this box has recorded no shadow run\n  fix: do the work once under `bulkhead run --shadow`".into())
        } else {
            Ok(runs)
        }
    }

    /// Plays the journal. The runs that are not learned from only add to history.
    fn play(
        &self,
        draft: &Draft,
        mut steer: impl FnMut(Simulated<'_, '_>, &JournaledAsk) -> Disposition,
    ) -> Result<()> {
        let folder = &draft.described.history_folder;
        let mut replayer = Replayer::new(folder, Some(draft))?;
        journal::read(folder, |time, entry| {
            if self.ids.contains(&replayer.setting.run_id) {
                replayer.play(time, &entry, &mut steer)?
            } else {
                replayer.relive(time, &entry)?
            }
            Ok(true)
        })
    }
}

impl Needs {
    fn add(&mut self, request: &Request, roots: &[String]) {
        if request.action.is_file() {
            self.files.add(request, roots)
        } else if request.action.plain().is_some() {
            self.plain.add(request)
        } else {
            self.others.add(request)
        }
    }
}

impl Permit {
    fn new(name: &str, description: &str, actions: &[Action], alternatives: Vec<String>) -> Self {
        Self {
            name: name.into(),
            description: description.into(),
            actions: actions.into(),
            conditions: vec![alternatives],
        }
    }

    fn written(&self, taken: &[String]) -> String {
        let name: String =
            self.name.chars().map(|it| if it.is_ascii_alphanumeric() { it } else { '_' }).collect();
        let ids = (1..).map(|number| {
            if number == 1 { format!("learned_{name}") } else { format!("learned_{name}_{number}") }
        });
        let id = ids.take(taken.len() + 1).find(|id| !taken.contains(id)).unwrap_or_default();
        let actions: Vec<_> = self
            .actions
            .iter()
            .map(|action| format!("{ACTION_TYPE}::\"{}\"", action.name()))
            .collect();
        let scope = match actions.as_slice() {
            [one] => format!("== {one}"),
            several => format!("in [{}]", several.join(", ")),
        };
        let when = |alternatives: &Vec<String>| match alternatives.as_slice() {
            [one] if !one.contains('\n') => format!("\nwhen {{ {one} }}"),
            several => format!("\nwhen {{\n  {}\n}}", several.join(" ||\n  ")),
        };
        let conditions: String = self.conditions.iter().map(when).collect();
        format!(
            "@id(\"{id}\")\n@description({})\npermit (principal, action {scope}, resource){conditions};\n",
            Text::literal(&self.description)
        )
    }
}

/// A condition that the field has one of these values.
fn one_of<'a>(field: &str, values: impl IntoIterator<Item = &'a String>) -> String {
    const WIDTH: usize = 90;
    let values: Vec<_> = values.into_iter().map(|value| Text::literal(value).to_string()).collect();
    if let [one] = values.as_slice() {
        return format!("context.input.{field} == {one}");
    }
    let mut rows = vec![Vec::new()];
    for value in values {
        match rows.last_mut() {
            Some(row) if row.is_empty() || row.join(", ").len() + value.len() < WIDTH => {
                row.push(value)
            }
            _ => rows.push(vec![value]),
        }
    }
    let rows: Vec<_> = rows.iter().map(|row| row.join(", ")).collect();
    format!("[{}].contains(context.input.{field})", rows.join(",\n   "))
}

fn text_of<'a>(request: &'a Request, field: &str) -> Option<&'a String> {
    match request.field(field)? {
        dogwood_language::Value::String(text)
        | dogwood_language::Value::Entity { id: text, .. } => Some(text),
        _ => None,
    }
}
