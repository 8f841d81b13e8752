//! Lets the runs of one project share a history, though each has a decider of its own.
//!
//! One decider at a time has the file open, and keeps it until another asks. It gives it up only between transactions
//! and with nothing pending. The next one first reads what has been added. So all events still have one order, and a
//! run that is alone pays nothing.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::error::{HistoryError, WriteError};
use super::state::State;
use super::store::Store;
use super::{History, Shared};

/// An open request's number has its run's slot above this bit.
const SLOT_SHIFT: u32 = 48;

/// How a decider agrees with the others on whose turn it is.
pub trait Turns: Send + Sync {
    /// This run's number among the project's.
    fn slot(&self) -> u32;
    /// Returns once no other decider has the file.
    fn take(&self) -> io::Result<()>;
    fn give_up(&self) -> io::Result<()>;
    fn is_running(&self, slot: u32) -> bool;
}

/// Where the store stood when this decider gave it up.
pub(super) struct Absence {
    path: PathBuf,
    pub next: u64,
    pub time: i64,
}

impl History {
    /// Lets another run have the file, if this one has it.
    pub fn give_up_turn(&self) {
        let Shared { turns: Some(turns), .. } = &*self.shared else { return };
        let mut state = self.shared.lock_between_commits();
        // After a failure the others can still go on.
        let _ = self.shared.write_pending(&mut state);
        let Some(store) = state.store.take().and_then(Arc::into_inner) else { return };
        let (path, next, time) = store.close();
        state.absence = Some(Absence { path, next, time });
        if let Err(error) = turns.give_up() {
            self.shared.fail(error.into());
        }
    }
}

impl Shared {
    /// Gets the file back if another run has it. After a failure every verdict is a denial.
    pub(super) fn take_turn(&self, state: &mut State) {
        let (Some(turns), Some(absence)) = (&self.turns, state.absence.take()) else { return };
        let mut come_back = || -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
            turns.take()?;
            let store = Store::reopen(&absence.path)?;
            state.catch_up(&store, &absence)?;
            abandon_orphans(state, &store, |slot| slot == turns.slot() || turns.is_running(slot))?;
            state.store = Some(Arc::new(store));
            Ok(())
        };
        if let Err(error) = come_back() {
            self.fail(error);
            let _ = turns.give_up();
        }
    }

    /// The number under which a request is stored while it is open.
    pub(super) fn open_number(&self, number: u64) -> u64 {
        number | self.turns.as_ref().map_or(0, |turns| u64::from(turns.slot()) << SLOT_SHIFT)
    }

    pub(super) fn fail(&self, error: Box<dyn std::error::Error + Send + Sync>) {
        tracing::error!(%error, "denying every request from now on: history was not stored");
        self.failure.get_or_init(|| WriteError::Commit(error.into()));
    }
}

/// Gives the requests that an ended run has left open their indeterminate response.
pub(super) fn abandon_orphans(
    state: &mut State,
    store: &Store,
    is_running: impl Fn(u32) -> bool,
) -> Result<(), HistoryError> {
    let mut open = store.left_open()?;
    open.retain(|(number, _)| !is_running((number >> SLOT_SHIFT) as u32));
    state.abandon(open);
    Ok(())
}
