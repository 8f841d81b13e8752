//! Has the steps of an operation decided, lets it happen, and reports how it ended.

use std::path::PathBuf;

use bulkhead_checkpoint::proto::{Ask, Ending, FileInput, FileOperation, Floor, Outcome, ask};
use bulkhead_checkpoint::{Client, text};
use rustix::io::Errno;

use crate::failure::{Failure, Result};
use crate::leases::Leases;
use crate::reach::{Reach, Standing};
use crate::spelling::Spellings;

/// Steps in one message. With the longest paths they still fit the bus.
const BATCH: usize = 512;

/// One thing that an operation does to one path.
#[derive(Debug, Clone)]
pub(crate) struct Step {
    pub path: PathBuf,
    pub operation: FileOperation,
    pub folder: bool,
    /// The calling program has just created the file.
    pub fresh: bool,
    /// It is another spelling of a step's path, for a volume that ignores case.
    pub respelled: bool,
    /// A permit is not logged, because another step stands for the operation.
    pub quiet: bool,
    /// What a success is recorded as, if anything.
    pub ending: Option<Ending>,
    /// Why the step is refused whatever the policy says.
    pub refusal: Option<String>,
}

pub(crate) struct Gate {
    pub reach: Reach,
    pub bus: Client,
    /// Only Linux lets the decider read what is left in a ledger that it has shut.
    pub leases: Option<Leases>,
    pub spellings: Spellings,
}

impl Step {
    pub fn new(operation: FileOperation, path: impl Into<PathBuf>) -> Self {
        let (path, ending) = (path.into(), Some(Ending::Completed));
        Self {
            path,
            operation,
            folder: false,
            fresh: false,
            respelled: false,
            quiet: false,
            ending,
            refusal: None,
        }
    }

    pub fn quiet(operation: FileOperation, path: impl Into<PathBuf>) -> Self {
        Self { quiet: true, ..Self::new(operation, path) }
    }
}

impl Gate {
    /// Runs `effect` only if every step is permitted.
    pub fn pass<T>(
        &self,
        caller: &(impl AsRef<str> + ?Sized),
        steps: impl IntoIterator<Item = Step>,
        effect: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut awaited = Vec::new();
        let mut removes = false;
        let steps = steps.into_iter().flat_map(|step| {
            removes |=
                matches!(step.operation, FileOperation::RemoveFile | FileOperation::RemoveDir);
            self.spellings.with_others(step)
        });
        let decided = self.decide(caller.as_ref(), steps, &mut awaited);
        let instead = decided.is_err().then_some(Ending::Withdrawn);
        let result = decided.and_then(|()| {
            let _trials = removes.then(|| self.spellings.folders.hold_trials());
            effect()
        });
        if let Some(ending) = instead.or(result.is_err().then_some(Ending::Failed)) {
            awaited.iter_mut().for_each(|outcome| outcome.set_ending(ending));
        }
        for outcomes in awaited.chunks(BATCH) {
            if let Err(error) = self.bus.report(outcomes.to_vec()) {
                tracing::error!(%error, "an outcome was not recorded");
                // The caller must not go on as if history knew.
                return result.and(Err(Failure::Unrecorded(format!(
                    "a file operation was not recorded: {error}"
                ))));
            }
        }
        result
    }

    fn decide(
        &self,
        caller: &str,
        steps: impl IntoIterator<Item = Step>,
        awaited: &mut Vec<Outcome>,
    ) -> Result<()> {
        let mut questions = steps.into_iter().filter_map(|step| self.question(caller, step));
        loop {
            let (asks, endings): (Vec<_>, Vec<_>) = questions.by_ref().take(BATCH).unzip();
            let is_leased =
                |ask| self.leases.as_ref().is_some_and(|leases| leases.admit(&self.bus, ask));
            // A lone ask is the last, as a batch is full otherwise.
            if asks.is_empty() || matches!(asks.as_slice(), [ask] if is_leased(ask)) {
                return Ok(());
            }
            let floored = asks.iter().any(|ask| ask.floor.is_some());
            let permit =
                self.bus.decide(asks).map_err(|denial| Failure::Denied(denial.text.into()))?;
            let verdicts = permit.verdicts().iter().zip(endings);
            awaited.extend(verdicts.filter(|(verdict, _)| verdict.awaits_outcome).map(
                |(verdict, ending)| Outcome {
                    id: verdict.id.clone(),
                    ending: ending.into(),
                    ..Outcome::default()
                },
            ));
            // A floor holds even against a decider that ignores it.
            if floored {
                return Err(Errno::ACCESS.into());
            }
        }
    }

    /// `None` for a step that needs no decision.
    fn question(&self, caller: &str, step: Step) -> Option<(Ask, Ending)> {
        let floor = match (step.refusal, self.reach.standing(caller, &step.path, step.operation)) {
            (Some(reason), _) => Some(Floor { gate: "limit".into(), reason, before_policy: true }),
            // Another spelling needs no grant, as it needs no permit.
            (_, Standing::Outside(_)) if step.respelled => return None,
            (_, Standing::Refused(floor) | Standing::Outside(floor)) => Some(floor),
            (_, Standing::Granted) => return None,
            (_, Standing::Governed) => None,
        };
        let input = FileInput {
            path: text::as_text(&step.path),
            operation: step.operation.into(),
            folder: step.folder,
            fresh: step.fresh && floor.is_none(),
            respelled: step.respelled,
        };
        let ask = Ask {
            caller: caller.into(),
            intermediate: step.quiet,
            no_outcome: step.ending.is_none(),
            floor,
            input: Some(ask::Input::File(input)),
            ..Ask::default()
        };
        Some((ask, step.ending.unwrap_or(Ending::Completed)))
    }
}
