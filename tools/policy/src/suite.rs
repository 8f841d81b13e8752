//! `bulkhead policy test` plays files of scenarios, and reports the rules that none has reached.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bulkhead_cli_args::{Describe, Test};
use bulkhead_policy::decision::Decision;
use bulkhead_policy::evaluation::Disposition;
use bulkhead_policy::policy::Origin;
use bulkhead_proto::text::{as_text, printable};

use super::request_text::{Operation, Scene, suggest};
use super::scenario::{self, Scenario, Step};
use super::simulator::{Expectation, Simulator, deciders};
use super::{Draft, Outcome, Result, counted, explain, read_text, say};

const EXTENSION: &str = "scenarios";
const MAX_DEPTH: usize = 8;
/// Each request takes this long, in nanoseconds.
const TICK: i64 = 1000;

/// By a rule's file and line: its id, and whether it has decided a step.
type Coverage = BTreeMap<(String, usize), (String, bool)>;

/// A step's line, and the lines that say what happened instead.
type Failure = (usize, Vec<String>);

/// One file of scenarios, ready to run.
struct Suite {
    simulator: Simulator,
    workspace: PathBuf,
    /// By a rule's id, its file and line.
    places: BTreeMap<String, (String, usize)>,
    time: i64,
}

pub fn run(options: &Test, describe: Describe) -> Outcome {
    let mut files = Vec::new();
    let mut paths = options.paths.clone();
    if paths.is_empty() {
        let config = describe(options.subject.config.as_deref(), true)?.config;
        paths.push(config.as_deref().and_then(Path::parent).unwrap_or(Path::new("")).into());
    }
    for path in &paths {
        let before = files.len();
        find(path, 0, &mut files);
        if files.len() == before {
            let folder = as_text(Path::new(".").join(path));
            return Err(format!(
                "{folder} has no *.{EXTENSION} file\n  fix: write one as docs/authoring.md shows, or name one"
            ).into());
        }
    }
    let mut passed = 0;
    let mut failed = 0;
    let mut coverage = Coverage::new();
    for path in &files {
        let at =
            |line: usize, cause: &str| printable(&format!("{}:{line}: {cause}", as_text(path)));
        let file = scenario::parse(&read_text(path)?).map_err(|(line, cause)| at(line, &cause))?;
        let mut suite = Suite::new(path, &file, options, describe)?;
        for (id, place) in &suite.places {
            coverage.entry(place.clone()).or_insert((id.clone(), false));
        }
        for scenario in &file.scenarios {
            match suite.play(scenario, &mut coverage).map_err(|(line, cause)| at(line, &cause))? {
                None => passed += 1,
                Some((line, lines)) => {
                    failed += 1;
                    say(format!("FAILED {}", at(line, &scenario.name)));
                    lines.iter().for_each(|line| say(format!("  {line}").trim_end()));
                    say("");
                }
            }
        }
    }
    let unreached: Vec<_> = coverage.iter().filter(|(_, (_, has_decided))| !has_decided).collect();
    for ((file, line), (id, _)) in &unreached {
        say(format!("no scenario reached {id} ({file}:{line})"));
    }
    let reached = format!(
        "{} of {} reached",
        coverage.len() - unreached.len(),
        counted(coverage.len(), "rule")
    );
    say(format!("{} passed, {failed} failed; {reached}", counted(passed, "scenario")));
    Ok(failed == 0 && (unreached.is_empty() || !options.strict))
}

/// A path that is named is taken whatever it is. Below it, links to folders are not followed, and only files are read.
fn find(path: &Path, depth: usize, files: &mut Vec<PathBuf>) {
    if depth > 0 && !path.is_file() && !path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
        return;
    }
    match Path::new(".").join(path).read_dir() {
        Ok(entries) if depth < MAX_DEPTH => {
            let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
            names.sort();
            let shown = names.iter().filter(|name| !as_text(name).starts_with('.'));
            shown.for_each(|name| find(&path.join(name), depth + 1, files));
        }
        Err(_) if depth == 0 || path.extension().is_some_and(|end| end == EXTENSION) => {
            files.push(path.into())
        }
        _ => {}
    }
}

impl Suite {
    /// Finds the policy from a flag first, then what the file names, then a `box.toml` beside it,
    /// then the current folder's box.
    fn new(path: &Path, file: &scenario::File, options: &Test, describe: Describe) -> Result<Self> {
        let beside = |name: &str| path.with_file_name("").join(name);
        let own = file
            .config
            .as_deref()
            .map(beside)
            .or_else(|| Some(beside("box.toml")).filter(|it| it.exists()));
        let policies: Vec<_> = match &options.subject.policy {
            Some(policy) => vec![policy.clone()],
            None => file.policies.iter().map(|name| beside(name)).collect(),
        };
        let described =
            describe(options.subject.config.clone().or(own).as_deref(), !policies.is_empty())?;
        let mut draft = Draft::of(described, policies.first().map(PathBuf::as_path))?;
        for policy in policies.iter().skip(1) {
            draft.text += &Origin::Own.part(&as_text(policy), &read_text(policy)?);
        }
        let vocabulary = draft.vocabulary()?;
        let policy = draft.load(&draft.added, &vocabulary)?;
        let source = policy.source();
        let mut places = BTreeMap::new();
        for rule in policy.rules() {
            let place = source.line_of(rule.span.start).map(|(file, line)| (file.to_owned(), line));
            // Only the box's own rules need scenarios.
            if rule.origin == Origin::Own {
                places.extend(place.map(|place| (rule.label.id.clone(), place)));
            }
        }
        let simulator = Simulator::new(policy, vocabulary, &draft.described.history_folder)?;
        Ok(Self { simulator, workspace: draft.described.workspace, places, time: 0 })
    }

    /// Stops at the first step that does not go as expected.
    fn play(
        &mut self,
        scenario: &Scenario,
        coverage: &mut Coverage,
    ) -> Result<Option<Failure>, (usize, String)> {
        self.simulator.forget().map_err(|cause| (1, cause.to_string()))?;
        self.time = 0;
        for (line, step) in &scenario.steps {
            let (times, words, verdict, rules) = match step {
                Step::Request { times, words, verdict, rules } => (*times, words, *verdict, rules),
                Step::Wait(time) => {
                    self.time = self.time.saturating_add(time.as_nanos() as i64);
                    continue;
                }
                Step::Reset(rule) => {
                    let reset = self.simulator.policy.check_sticky(rule).map_err(Box::from);
                    let reset = reset.and_then(|()| self.simulator.reset(rule, self.time));
                    reset.map_err(|cause| (*line, cause.to_string().replace("\n  fix:", ";")))?;
                    continue;
                }
            };
            let scene = Scene {
                vocabulary: &self.simulator.vocabulary,
                workspace: &self.workspace,
                is_real: false,
            };
            let operation = scene.read(words).map_err(|cause| (*line, cause))?;
            self.check_ids(rules).map_err(|cause| (*line, cause))?;
            for time in 1..=times {
                let (decisions, permits, why) = self.perform(&operation, verdict);
                for id in
                    decisions.iter().flat_map(Decision::rules).map(|rule| &rule.id).chain(&permits)
                {
                    self.places
                        .get(id)
                        .and_then(|place| coverage.get_mut(place))
                        .into_iter()
                        .for_each(|(_, has_decided)| *has_decided = true);
                }
                let got = decisions.iter().map(Expectation::of).max().unwrap_or(Expectation::Deny);
                let mut by: Vec<_> = decisions
                    .iter()
                    .filter(|decision| Expectation::of(decision) == got)
                    .flat_map(deciders)
                    .collect();
                by.sort();
                by.dedup();
                if got != verdict || !rules.iter().all(|id| by.contains(id)) {
                    let which = if times > 1 {
                        format!(" (time {time} of {times})")
                    } else {
                        String::new()
                    };
                    let lines = [
                        words.join(" ") + which.as_str(),
                        format!("expected: {} {}", verdict.name(), rules.join(" ")),
                        format!("got:      {} {}", got.name(), by.join(" ")),
                    ];
                    return Ok(Some((*line, lines.into_iter().chain(why).collect())));
                }
            }
        }
        Ok(None)
    }

    /// Also returns the permits without which nobody would have been asked, and explains the last step whose verdict is not the expected one.
    fn perform(
        &mut self,
        operation: &Operation,
        expected: Expectation,
    ) -> (Vec<Decision>, Vec<String>, Vec<String>) {
        let mut decisions = Vec::new();
        let mut permits = Vec::new();
        let mut why = Vec::new();
        self.time = self.time.saturating_add(TICK);
        self.simulator.set_time(self.time, 0);
        for (number, turn) in operation.turns.iter().enumerate() {
            let passes = self.simulator.operation(turn.iter(), |mut simulated| {
                let disposition = if operation.is_approved && simulated.decision.may_pass() {
                    Disposition::Allowed
                } else {
                    Disposition::of(simulated.decision)
                };
                let is_last = !disposition.goes_on()
                    || number + 1 == operation.turns.len() && simulated.index + 1 == turn.len();
                decisions.push(simulated.decision.clone());
                if Expectation::of(simulated.decision) == Expectation::Ask {
                    permits.extend(explain::matching_permits(&mut simulated));
                }
                if is_last && decisions.iter().map(Expectation::of).max() != Some(expected) {
                    why = explain::reasons(&mut simulated, false);
                }
                disposition
            });
            if !passes {
                break;
            }
            turn.iter().for_each(|ask| self.simulator.settle(&operation.outcome_of(number, ask)));
        }
        (decisions, permits, why)
    }

    fn check_ids(&self, ids: &[String]) -> Result<(), String> {
        let rules = self.simulator.policy.rules().iter().map(|rule| rule.label.id.as_str());
        let known: Vec<_> = rules.chain(["default-deny", "no-permit-needed"]).collect();
        match ids.iter().find(|id| !known.contains(&id.as_str()) && !id.starts_with("enforcement:"))
        {
            Some(id) => Err(format!("the policy has no rule `{id}`; {}", suggest(id, &known))),
            None => Ok(()),
        }
    }
}
