//! Groups changes into steps.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::record::{Record, Step};
use crate::{SaveError, Saver};

/// A pause this long can end a step.
const PAUSE: Duration = Duration::from_secs(2);

/// Whoever makes a change: one command, or a program that runs commands and also edits files itself.
#[derive(Debug, Clone, Default)]
pub struct Actor {
    /// Tells it from every other actor of the run.
    pub key: u64,
    pub command: Arc<str>,
    /// It is the agent or an interactive shell, and so no single command.
    pub is_session: bool,
    pub step_end: StepEnd,
}

/// What makes an actor's next change begin a new step. To be interrupted is to have another actor make a change.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum StepEnd {
    /// For a session, each burst of whose edits is a step.
    PauseOrInterruption,
    /// For a program that may be the agent, behind another that has started it.
    Interruption,
    /// For a command, which becomes several steps only if it goes on in the background.
    #[default]
    PauseAndInterruption,
}

#[derive(Default)]
pub(super) struct Steps {
    /// Each actor's step, and the moment of its last change.
    by_key: HashMap<u64, (u32, Instant)>,
    count: u32,
    /// The step of the last change.
    latest: u32,
}

impl Steps {
    pub fn resume(records: &[(u64, Record)]) -> Self {
        let mut steps = Self::default();
        for (_, record) in records {
            if let Record::Step(Step { number, key, .. }) = record {
                steps.by_key.insert(*key, (*number, Instant::now()));
                steps.count = *number;
                steps.latest = *number;
            }
        }
        steps
    }

    /// The actor's last step, or else a new one. This interrupts nobody.
    pub fn number_aside(&mut self, actor: &Actor, saver: &mut Saver) -> Result<u32, SaveError> {
        if let Some((number, _)) = self.by_key.get(&actor.key) {
            return Ok(*number);
        }
        let latest = self.latest;
        let number = self.number_for(actor, saver)?;
        self.latest = latest;
        Ok(number)
    }

    /// The step of the change that the actor is about to make. A new step is written to the journal.
    pub fn number_for(&mut self, actor: &Actor, saver: &mut Saver) -> Result<u32, SaveError> {
        let goes_on = |(number, last_change): &&(u32, Instant)| {
            let has_paused = last_change.elapsed() >= PAUSE;
            let was_interrupted = self.latest != *number;
            match actor.step_end {
                StepEnd::PauseOrInterruption => !has_paused && !was_interrupted,
                StepEnd::Interruption => !was_interrupted,
                StepEnd::PauseAndInterruption => !has_paused || !was_interrupted,
            }
        };
        if let Some((number, _)) = self.by_key.get(&actor.key).filter(goes_on) {
            self.latest = *number;
        } else {
            let number = self.count.saturating_add(1);
            let command = actor.command.as_ref().into();
            let step = Step { number, key: actor.key, command, is_session: actor.is_session };
            saver.append(&[Record::Step(step)])?;
            self.count = number;
            self.latest = number;
        }
        self.by_key.insert(actor.key, (self.latest, Instant::now()));
        Ok(self.latest)
    }
}
