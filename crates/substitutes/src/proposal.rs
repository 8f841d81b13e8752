//! Works out what a substitute's change would do to the host, and does it.

use std::io;
use std::path::Path;

use bulkhead_change_store::disk::{self, Found};
use bulkhead_change_store::hash_of;
use bulkhead_change_store::record::State;
use bulkhead_masking::{Uncovers, adds_marker, mask};

use crate::{Origin, Saving, Store, Substitute, Version};

pub struct Proposal {
    /// What the host has now.
    pub before: Version,
    /// What it would get. Each line that the box has left masked has its real text.
    pub after: Version,
    /// What the box has.
    pub own: Version,
    /// It removes or replaces content that the box was not shown.
    pub loses_secrets: bool,
    /// Why it cannot be applied.
    pub obstacle: Option<Obstacle>,
    /// The box's own version has masked text in place of a secret.
    pub has_masked_text: bool,
    /// The box has what it was shown, or what the host has now.
    pub is_no_change: bool,
    state: State,
}

#[derive(Debug, thiserror::Error, PartialEq)]
pub enum Obstacle {
    #[error("it has been changed outside the box since")]
    Newer,
    #[error("it has masked text in place of a secret")]
    MaskedText,
    #[error(transparent)]
    Uncovers(Uncovers),
}

impl Substitute {
    /// Whether the host still has the base. Its file may have been touched, or replaced by an equal one.
    pub fn has_base(&self, now: &State) -> bool {
        match (&self.base, now) {
            (State::File { mode, content, .. }, State::File { mode: now, content: hash, .. }) => {
                mode == now && content == hash
            }
            (State::Folder { .. }, State::Folder { .. }) => true,
            (base, now) => base == now,
        }
    }
}

impl Proposal {
    pub fn verb(&self) -> &'static str {
        match (&self.before, &self.after) {
            (Version::Absent, _) => "added",
            (_, Version::Absent) => "deleted",
            _ => "modified",
        }
    }
}

impl Store {
    /// Each change that the host lacks, sorted by path. A deleted folder is not one, since it goes with its content.
    pub fn held(&self) -> io::Result<Vec<(Substitute, io::Result<Proposal>)>> {
        let pending =
            self.all()?.into_iter().filter(|it| it.is_pending && !it.is_a_deleted_folder());
        let proposed = pending.map(|substitute| {
            let proposal = self.propose(&substitute);
            (substitute, proposal)
        });
        Ok(proposed
            .filter(|(_, proposal)| !proposal.as_ref().is_ok_and(|it| it.is_no_change))
            .collect())
    }

    pub fn propose(&self, substitute: &Substitute) -> io::Result<Proposal> {
        let (before, state) = Version::read(&substitute.path)?;
        let own = self.version_of(substitute)?;
        let mut after = own.clone();
        let has_masked_text = adds_marker(&[], after.bytes());
        let mut obstacle = (!substitute.has_base(&state)).then_some(Obstacle::Newer);
        let mut loses_secrets = substitute.origin != Origin::Whole;
        let mut is_as_shown = false;
        match (substitute.origin, &before, &mut after) {
            (Origin::Masked, Version::File { bytes: real, .. }, Version::File { bytes, .. }) => {
                match mask(&substitute.path, real).merge(bytes) {
                    Ok(merged) => {
                        *bytes = merged.text;
                        loses_secrets = merged.loses_secrets;
                    }
                    Err(error) => obstacle = obstacle.or(Some(Obstacle::Uncovers(error))),
                }
            }
            (
                Origin::Committed(shown),
                Version::File { mode: real, .. },
                Version::File { mode, bytes },
            ) => {
                is_as_shown = hash_of(bytes) == shown && real == mode;
            }
            _ => {}
        }
        if adds_marker(before.bytes(), after.bytes()) {
            obstacle = obstacle.or(Some(Obstacle::MaskedText));
        }
        let is_no_change = is_as_shown || before == after;
        Ok(Proposal {
            own,
            before,
            after,
            loses_secrets,
            obstacle,
            has_masked_text,
            is_no_change,
            state,
        })
    }

    /// Gives the host the change, which must have no obstacle. The substitute stays, so that the box sees the same file as
    /// before. The caller holds the lock.
    pub fn apply(
        &self,
        substitute: &mut Substitute,
        proposal: &Proposal,
        saving: Saving<'_>,
    ) -> io::Result<()> {
        if Found::at(&substitute.path)?.state != proposal.state.clone().with_content(None) {
            return Err(io::Error::other(Obstacle::Newer));
        }
        proposal.after.write(&substitute.path, saving)?;
        let hash = hash_of(proposal.after.bytes());
        substitute.base = Found::at(&substitute.path)?.state.with_content(Some(hash));
        // Unless real text was merged in, the host now has nothing that the box has not seen.
        if proposal.own == proposal.after {
            substitute.origin = Origin::Whole;
        }
        self.settle(substitute)?;
        match substitute.path.parent().filter(|_| substitute.is_deleted) {
            Some(folder) => self.remove_emptied_folders(folder, saving),
            None => Ok(()),
        }
    }

    /// Removes this folder and those above it from the host, as far as the box has removed them and they are empty. The
    /// caller holds the lock.
    pub fn remove_emptied_folders(&self, folder: &Path, saving: Saving<'_>) -> io::Result<()> {
        for folder in folder.ancestors() {
            if !self.read(folder)?.is_some_and(|it| it.is_a_deleted_folder())
                || !disk::children(folder)?.is_empty()
            {
                break;
            }
            Version::Absent.write(folder, saving)?;
            self.remove(folder)?;
        }
        Ok(())
    }

    /// Notes that nothing is pending. The caller holds the lock.
    pub fn settle(&self, substitute: &mut Substitute) -> io::Result<()> {
        substitute.is_pending = false;
        if substitute.is_deleted { self.remove(&substitute.path) } else { self.write(substitute) }
    }
}
