//! Plays the journal to a simulator.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::{Ask, Ending, FileOperation, Outcome, decider_setup};

use super::simulator::{Judged, Simulator};
use super::{Draft, nanoseconds};
use crate::hearing::Fate;
use crate::journal::{self, Entry, Heard, Setting};
use crate::policy::Policy;
use crate::vocabulary::Vocabulary;

const SECOND: i64 = 1_000_000_000;

pub struct Player<'a> {
    /// `None` to use each policy that was in force.
    draft: Option<&'a Draft>,
    folder: PathBuf,
    pub keeps_past: bool,
    /// `None` before the first entry.
    pub simulator: Option<Simulator>,
    pub setting: Arc<Setting>,
    /// The commands and HTTP requests whose status a rule would read, and that was not recorded.
    pub unknown_statuses: usize,
}

impl<'a> Player<'a> {
    pub fn new(folder: &Path, draft: Option<&'a Draft>) -> Self {
        Self {
            draft,
            folder: folder.into(),
            keeps_past: false,
            simulator: None,
            setting: Arc::default(),
            unknown_statuses: 0,
        }
    }

    /// `steer` gets each step beside what was recorded of it.
    pub fn play(
        &mut self,
        time: i64,
        entry: &Entry,
        mut steer: impl FnMut(Judged<'_, '_>, &Heard) -> Fate,
    ) -> Result<(), String> {
        if let Entry::Setting(setting) = entry {
            self.enter(setting)?;
        }
        let Some(simulator) = &mut self.simulator else { return Ok(()) };
        let ahead = i64::try_from(self.setting.clock_ahead_seconds)
            .unwrap_or_default()
            .saturating_mul(SECOND);
        simulator.set_time(time, ahead);
        match entry {
            Entry::Setting(_) => {}
            Entry::Outcome(outcome) => simulator.settle(outcome),
            Entry::Abandoned(id) => simulator.abandon(id),
            Entry::Turn(steps) => {
                simulator.operation(steps.iter().map(|heard| &heard.ask), |judged| {
                    match steps.get(judged.index) {
                        Some(heard) => steer(judged, heard),
                        None => Fate::Denied,
                    }
                });
                let happened = steps.iter().all(|heard| heard.fate == Fate::Allowed);
                for Heard { ask, .. } in steps.iter().filter(|heard| !heard.awaited || !happened) {
                    let has_status = matches!(
                        ask.input,
                        Some(Input::Command(_) | Input::Http(_) | Input::Python(_))
                    );
                    let ending = match happened {
                        _ if !simulator.awaits(&ask.id) => continue,
                        false => Ending::Withdrawn,
                        true if has_status => Ending::Indeterminate,
                        true => success(ask),
                    };
                    self.unknown_statuses += usize::from(ending == Ending::Indeterminate);
                    simulator.settle(&Outcome {
                        id: ask.id.clone(),
                        ending: ending.into(),
                        ..Outcome::default()
                    });
                }
            }
        }
        Ok(())
    }

    /// Plays an entry with the verdicts that it had.
    pub fn relive(&mut self, time: i64, entry: &Entry) -> Result<(), String> {
        let has_history = self.simulator.as_ref().is_some_and(|it| !it.policy.clauses().is_empty());
        match entry {
            Entry::Turn(_) if !has_history => Ok(()),
            _ => self.play(time, entry, |_, heard| heard.fate),
        }
    }

    fn enter(&mut self, setting: &Arc<Setting>) -> Result<(), String> {
        let old = std::mem::replace(&mut self.setting, Arc::clone(setting));
        if let Some(simulator) = &mut self.simulator {
            if old.run_id != setting.run_id {
                simulator.abandon_all();
            }
            // Loading a policy takes longer than playing a short run.
            if (Setting { run_id: setting.run_id.clone(), ..Setting::clone(&old) }) == **setting {
                return Ok(());
            }
        }
        let (policy, vocabulary) = match self.draft {
            Some(draft) => {
                let vocabulary = draft.vocabulary()?;
                (draft.load(&setting.added, &vocabulary)?, vocabulary)
            }
            None => {
                let label = |(name, patterns): (String, Vec<String>)| decider_setup::Label {
                    git_objects: Vec::new(),
                    name,
                    patterns,
                };
                let labels: Vec<_> = setting.labels.iter().cloned().map(label).collect();
                let score = |(name, actions)| decider_setup::Score { name, actions, timeout_ms: 0 };
                let scores: Vec<_> = setting.scores.iter().cloned().map(score).collect();
                let vocabulary = Vocabulary::new(&setting.home, &labels, &setting.fields)?
                    .with_scores(&scores)
                    .with_servers(&setting.servers)?;
                (Policy::load(&setting.policy_path, &setting.policy, &vocabulary)?.0, vocabulary)
            }
        };
        match &mut self.simulator {
            Some(simulator) => simulator.install(policy, vocabulary),
            None => {
                let simulator =
                    self.simulator.insert(Simulator::new(policy, vocabulary, &self.folder)?);
                simulator.past = self.keeps_past.then(Vec::new);
                Ok(())
            }
        }
    }
}

/// The draft's policy after all that the box has done. `note` sees each recorded step.
pub fn up_to_now(draft: &Draft, mut note: impl FnMut(&Heard)) -> Result<Simulator, String> {
    let (folder, vocabulary) = (&draft.described.history_folder, draft.vocabulary()?);
    let mut player = Player::new(folder, None);
    player.keeps_past = true;
    if journal::exists(folder) {
        journal::read(folder, |time, entry| {
            if let Entry::Turn(steps) = &entry {
                steps.iter().for_each(&mut note);
            }
            player.relive(time, &entry).map(|()| true)
        })?;
    }
    // The last run's has its flags and its agent's model.
    let policy = draft.load(
        if player.simulator.is_some() { &player.setting.added } else { &draft.added },
        &vocabulary,
    )?;
    let simulator = match player.simulator {
        Some(mut simulator) => simulator.install(policy, vocabulary).map(|()| simulator)?,
        None => Simulator::new(policy, vocabulary, folder)?,
    };
    simulator.set_time(nanoseconds(SystemTime::now()), 0);
    Ok(simulator)
}

/// What the policy under study makes of a step. If it asks, the answer is what became of the step.
pub fn own_fate(judged: &Judged<'_, '_>, heard: &Heard) -> Fate {
    if judged.ruling.may_pass() && !judged.ruling.permits() {
        heard.fate
    } else {
        Fate::of(judged.ruling)
    }
}

/// How a request ends when all goes well.
pub fn success(ask: &Ask) -> Ending {
    match &ask.input {
        Some(Input::File(file)) if file.operation() == FileOperation::ReadContent => {
            Ending::DescriptorIssued
        }
        _ => Ending::Completed,
    }
}
