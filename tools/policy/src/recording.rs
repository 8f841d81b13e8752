//! Gives a simulator what a box has done: step by step from the journal, or all at once from its history.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_policy::action::Action;
use bulkhead_policy::evaluation::Disposition;
use bulkhead_policy::history::{Store, SystemClock};
use bulkhead_policy::journal::{Entry, JournaledAsk, Setting};
use bulkhead_policy::policy::Policy;
use bulkhead_policy::request::describe;
use bulkhead_policy::vocabulary::Vocabulary;
use bulkhead_proto::v1::ask::Input;
use bulkhead_proto::v1::{Ask, Ending, FileOperation, Outcome, decider_setup};

use super::memory_history::MemoryHistory;
use super::simulator::{Simulated, Simulator};
use super::{Draft, Result, journal};

const SECOND: i64 = 1_000_000_000;

pub struct Replayer<'a> {
    /// `None` to use each policy that was in force.
    draft: Option<&'a Draft>,
    folder: PathBuf,
    /// A copy of the box's history, if it has one.
    store: Option<Rc<Store>>,
    /// The resets that have yet to be played, each with its time.
    resets: VecDeque<(i64, String)>,
    /// `None` before the first entry.
    pub simulator: Option<Simulator>,
    pub setting: Arc<Setting>,
    /// The commands and HTTP requests whose status a rule would read, and that was not recorded.
    pub unknown_statuses: usize,
}

impl<'a> Replayer<'a> {
    pub fn new(folder: &Path, draft: Option<&'a Draft>) -> Result<Self> {
        Self::on(Store::snapshot(folder)?.map(Rc::new), folder, draft)
    }

    /// Starts another replay of the same box, on the same copy of its history.
    pub fn with_draft(&self, draft: &'a Draft) -> Result<Self> {
        Self::on(self.store.clone(), &self.folder, Some(draft))
    }

    fn on(store: Option<Rc<Store>>, folder: &Path, draft: Option<&'a Draft>) -> Result<Self> {
        let saved = store.as_deref().map(Store::saved).transpose()?;
        Ok(Self {
            draft,
            folder: folder.into(),
            store,
            resets: saved.unwrap_or_default().resets.into(),
            simulator: None,
            setting: Arc::default(),
            unknown_statuses: 0,
        })
    }

    /// Before an entry is played, adds the events that history has and the journal has lost to a crash or to its size.
    pub fn catch_up(&mut self, time: i64, entry: &Entry) -> Result<()> {
        self.advance(time)?;
        let (Some(simulator), Some(store), Entry::Operation(steps)) =
            (&mut self.simulator, &self.store, entry)
        else {
            return Ok(());
        };
        let own: Vec<_> = steps.iter().map(|journaled| journaled.ask.id.as_str()).collect();
        simulator.complete_from(store, &own)
    }

    fn advance(&mut self, time: i64) -> Result<()> {
        let Some(simulator) = &self.simulator else { return Ok(()) };
        let ahead = i64::try_from(self.setting.clock_ahead_seconds).unwrap_or_default();
        simulator.set_time(time, ahead.saturating_mul(SECOND));
        while let Some((at, rule)) = self.resets.pop_front_if(|(at, _)| *at <= simulator.now()) {
            simulator.reset(&rule, at)?;
        }
        Ok(())
    }

    /// `steer` gets each step beside what was recorded of it.
    pub fn play(
        &mut self,
        time: i64,
        entry: &Entry,
        mut steer: impl FnMut(Simulated<'_, '_>, &JournaledAsk) -> Disposition,
    ) -> Result<()> {
        if let Entry::Setting(setting) = entry {
            self.enter(setting)?;
        }
        self.advance(time)?;
        let Some(simulator) = &mut self.simulator else { return Ok(()) };
        match entry {
            Entry::Setting(_) | Entry::Resumed(_) => {}
            Entry::Outcome(outcome) => simulator.settle(outcome),
            Entry::Abandoned(id) => simulator.abandon(id),
            Entry::Operation(steps) => {
                simulator.operation(steps.iter().map(|journaled| &journaled.ask), |simulated| {
                    match steps.get(simulated.index) {
                        Some(journaled) => steer(simulated, journaled),
                        None => Disposition::Denied,
                    }
                });
                let happened = steps.iter().all(|journaled| journaled.disposition.goes_on());
                for JournaledAsk { ask, .. } in
                    steps.iter().filter(|journaled| !journaled.awaited || !happened)
                {
                    if !simulator.awaits(&ask.id) {
                        continue;
                    }
                    let action = action_of(ask, &simulator.vocabulary);
                    let has_status =
                        action.is_some_and(|it| it.is_process() || it == Action::HttpRequest);
                    let ending = if !happened {
                        Ending::Withdrawn
                    } else if has_status {
                        Ending::Indeterminate
                    } else {
                        success(ask)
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
    pub fn relive(&mut self, time: i64, entry: &Entry) -> Result<()> {
        let has_history = self.simulator.as_ref().is_some_and(|it| !it.policy.clauses().is_empty());
        match entry {
            Entry::Operation(_) if !has_history => Ok(()),
            _ => self.play(time, entry, |_, journaled| journaled.disposition),
        }
    }

    fn enter(&mut self, setting: &Arc<Setting>) -> Result<()> {
        let old = std::mem::replace(&mut self.setting, Arc::clone(setting));
        if let Some(simulator) = &mut self.simulator {
            if old.run_id != setting.run_id && !setting.beside_others {
                simulator.abandon_all();
            }
            // Loading a policy takes longer than playing a short run.
            let Setting { run_id, beside_others, labels, roots, .. } = Setting::clone(setting);
            let has_same_names =
                labels.iter().map(|it| &it.0).eq(old.labels.iter().map(|it| &it.0));
            if has_same_names
                && (Setting { run_id, beside_others, labels, roots, ..Setting::clone(&old) })
                    == **setting
            {
                if self.draft.is_none() && old.labels != setting.labels {
                    simulator.vocabulary.replace_labels(&labels_of(setting))?;
                }
                return Ok(());
            }
        }
        let labels = labels_of(setting);
        let (policy, vocabulary) = match self.draft {
            Some(draft) => {
                let vocabulary = draft.vocabulary()?;
                (draft.load(&setting.added, &vocabulary)?, vocabulary)
            }
            None => {
                let score = |(name, actions)| decider_setup::Score { name, actions, timeout_ms: 0 };
                let scores: Vec<_> = setting.scores.iter().cloned().map(score).collect();
                let vocabulary = Vocabulary::new(&setting.home, &labels, &setting.fields)?
                    .with_scores(&scores)
                    .with_servers(&setting.servers)?;
                (Policy::load(&setting.policy_path, &setting.policy, &vocabulary)?.0, vocabulary)
            }
        };
        let policy = policy.with_git_objects(&labels, &vocabulary);
        match &mut self.simulator {
            Some(simulator) => simulator.install(policy, vocabulary)?,
            None => self.simulator = Some(Simulator::new(policy, vocabulary, &self.folder)?),
        }
        Ok(())
    }
}

/// The labels of a recorded setting, as the decider's set-up had them.
fn labels_of(setting: &Setting) -> Vec<decider_setup::Label> {
    let label = |(name, patterns): &(String, Vec<String>)| {
        let own = setting.git_objects.iter().filter(|(label, ..)| label == name).cloned();
        let git_objects =
            own.map(|(_, git_folder, reason)| decider_setup::GitObjects { git_folder, reason });
        decider_setup::Label {
            name: name.clone(),
            patterns: patterns.clone(),
            git_objects: git_objects.collect(),
        }
    };
    setting.labels.iter().map(label).collect()
}

pub fn action_of(ask: &Ask, vocabulary: &Vocabulary) -> Option<Action> {
    Some(describe(ask, &vocabulary.home, |_| true)?.action)
}

/// The draft's policy after all that the box has done. The events come from the history that verdicts rest on, and
/// not from the journal, which a crash can cut short. `note` sees each step that the journal has.
pub fn up_to_now(draft: &Draft, mut note: impl FnMut(&JournaledAsk)) -> Result<Simulator> {
    let described = &draft.described;
    let folder = &described.history_folder;
    // The last run's rules have its flags and its agent's model.
    let mut added = draft.added.clone();
    if journal::exists(folder) {
        journal::read(folder, |_, entry| {
            match &entry {
                Entry::Setting(setting) => added.clone_from(&setting.added),
                Entry::Operation(steps) => steps.iter().for_each(&mut note),
                Entry::Resumed(_) | Entry::Outcome(_) | Entry::Abandoned(_) => {}
            }
            Ok(true)
        })?;
    }
    let vocabulary = draft.vocabulary()?;
    let policy = draft.with_git_objects(draft.load(&added, &vocabulary)?, &vocabulary);
    let Some(store) = Store::snapshot(folder)? else {
        return Simulator::new(policy, vocabulary, folder);
    };
    let clock = SystemClock::new(Duration::ZERO, &described.boot_id);
    let history = MemoryHistory::resume(&store, &policy, Box::new(clock), described.is_running)?;
    Ok(Simulator::with_history(policy, vocabulary, folder, history))
}

/// What the simulated policy makes of a step. If it asks the operator, the recorded answer is used.
pub fn own_disposition(simulated: &Simulated<'_, '_>, journaled: &JournaledAsk) -> Disposition {
    if matches!(simulated.decision, bulkhead_policy::decision::Decision::Held { .. }) {
        journaled.disposition
    } else {
        Disposition::of(simulated.decision)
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
