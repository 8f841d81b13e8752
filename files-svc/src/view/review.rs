//! Gives the host each change of a substitute that needs no review or is plainly safe, and tells the agent of the rest.
//!
//! A call only asks for a review. That is done after the call has let go of its locks and before it is answered, with
//! every other call kept out.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use bulkhead_change_store::Actor;
use bulkhead_checkpoint::proto::{FileOperation as Operation, notice};
use bulkhead_checkpoint::text;
use bulkhead_substitutes::{Lock, Origin, Proposal, Substitute, Version};

use super::View;
use crate::accesses::Access;
use crate::callers::Thread;
use crate::failure::Failure;
use crate::handles::Handle;
use crate::lock;
use crate::substitutes::Substitutes;

/// Git replaces a file by deleting it and making it anew. If the new one is held, the host must still have the old.
const DELETION_DELAY: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_millis(250);
const MAX_NOTICES: usize = 200;

/// What is left to do after a call.
#[derive(Default)]
pub(super) struct FollowUps {
    is_any: AtomicBool,
    /// Each path with the process to tell if its change stays held.
    reviews: Mutex<Vec<(PathBuf, Option<notice::Process>)>>,
    notices: Mutex<Vec<(notice::Process, String)>>,
    /// By sandbox, since an agent that reads a file as it starts shows its model no notice.
    told: Mutex<HashSet<(u64, String)>>,
}

impl FollowUps {
    pub fn review(&self, thread: Option<&Thread>, path: &Path) {
        lock(&self.reviews).push((path.into(), thread.map(Thread::subject)));
        self.is_any.store(true, Ordering::SeqCst);
    }

    pub fn tell_once(&self, thread: &Thread, notice: String) {
        self.tell(thread.subject(), notice);
        self.is_any.store(true, Ordering::SeqCst);
    }

    fn tell(&self, process: notice::Process, notice: String) {
        let mut told = lock(&self.told);
        if told.len() < MAX_NOTICES && told.insert((process.sandbox, notice.clone())) {
            lock(&self.notices).push((process, notice));
        }
    }
}

impl View {
    /// Does the reviews that calls have asked for, and returns the notices to print. No lock may be held.
    pub fn follow_up(&self) -> Vec<(notice::Process, String)> {
        let FollowUps { is_any, reviews, notices, .. } = &self.follow_ups;
        if !is_any.load(Ordering::SeqCst) || !is_any.swap(false, Ordering::SeqCst) {
            return Vec::new();
        }
        let due = std::mem::take(&mut *lock(reviews));
        if !due.is_empty() {
            let _paths = self.paths.write().unwrap_or_else(PoisonError::into_inner);
            for (path, process) in due {
                if let Some((process, notice)) = process.zip(self.review(&path, false)) {
                    self.follow_ups.tell(process, notice);
                }
            }
        }
        std::mem::take(&mut *lock(notices))
    }

    /// Asks for the review of a substitute that has been open for writing.
    pub fn review_after_close(&self, thread: Option<&Thread>, handle: &Handle) {
        let (typed, is_named) = self.last_path(handle.opening().node);
        if let Some(path) =
            self.substitutes.as_ref().filter(|_| is_named).and_then(|it| it.path_for(&typed))
        {
            self.follow_ups.review(thread, &path);
        }
    }

    /// Starts the thread that applies safe deletions.
    pub fn keep_reviewing(self: &Arc<Self>) -> io::Result<()> {
        let view = Arc::clone(self);
        let sweep = move || {
            while let Some(substitutes) = &view.substitutes {
                std::thread::sleep(SWEEP_INTERVAL);
                if substitutes.store.take_restored()
                    && let Err(error) =
                        substitutes.store.lock().and_then(|lock| substitutes.load(&lock))
                {
                    tracing::warn!(%error, "restored changes were not loaded");
                }
                let is_due = |time: Instant| time.elapsed() >= DELETION_DELAY;
                let due = substitutes.paths_where(|slot| slot.deleted_at.is_some_and(is_due));
                if !due.is_empty() {
                    let _paths = view.paths.write().unwrap_or_else(PoisonError::into_inner);
                    view.finish(&due);
                }
            }
        };
        std::thread::Builder::new().name("review".into()).spawn(sweep).map(drop)
    }

    /// Called when the box ends.
    pub fn finish_reviews(&self) {
        let _paths = self.paths.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(substitutes) = &self.substitutes {
            self.finish(
                &substitutes.paths_where(|slot| slot.needs_a_look || slot.deleted_at.is_some()),
            );
        }
    }

    /// Applies the safe deletions at and below a path without delay. The caller has `paths` locked for writing.
    pub(super) fn finish_deletions(&self, top: &Path) {
        if let Some(substitutes) = &self.substitutes {
            let mut due = substitutes.paths_where(|slot| slot.deleted_at.is_some());
            due.retain(|path| path.starts_with(top));
            self.finish(&due);
        }
    }

    /// Reviews these paths with no delay, and then whatever may have waited for them to go.
    fn finish(&self, due: &[PathBuf]) {
        let Some(substitutes) = self.substitutes.as_ref().filter(|_| !due.is_empty()) else {
            return;
        };
        due.iter().for_each(|path| drop(self.review(path, true)));
        for path in substitutes.paths_where(|slot| slot.awaits_deletions) {
            substitutes.with_slot(&path, |slot| slot.needs_a_look = true);
            self.review(&path, true);
        }
    }

    /// Returns what to tell the agent, if the change stays held.
    fn review(&self, path: &Path, is_final: bool) -> Option<String> {
        let substitutes = self.substitutes.as_ref()?;
        let was_due = substitutes.with_slot(path, |slot| {
            let has_waited = is_final && slot.deleted_at.take().is_some();
            std::mem::take(&mut slot.needs_a_look) || has_waited
        });
        let review = || {
            let store_lock = substitutes.store.lock()?;
            match substitutes.current(&store_lock, path)?.filter(|it| it.is_pending) {
                Some(substitute) => {
                    self.review_change(substitutes, &store_lock, substitute, is_final)
                }
                None => Ok(None),
            }
        };
        if !was_due? {
            return None;
        }
        substitutes.with_slot(path, |slot| slot.awaits_deletions = false);
        review().unwrap_or_else(|error| {
            substitutes.with_slot(path, |slot| slot.awaits_deletions = true);
            Some(only_in_the_box(path, &error))
        })
    }

    fn review_change(
        &self,
        substitutes: &Substitutes,
        store_lock: &Lock,
        mut substitute: Substitute,
        is_final: bool,
    ) -> io::Result<Option<String>> {
        let path = substitute.path.0.clone();
        if substitute.is_a_deleted_folder() {
            let actor = actor_of(&substitute);
            return substitutes
                .store
                .remove_emptied_folders(&path, self.saving_for(&actor))
                .map(|()| None);
        }
        let proposal = substitutes.store.propose(&substitute)?;
        substitute.has_masked_text = proposal.has_masked_text;
        if proposal.is_no_change {
            return substitutes.store.settle(&mut substitute).map(|()| None);
        }
        let is_its_own_deletion = substitute.is_deleted && substitute.is_own;
        let needs_review = (substitute.reason.is_some() || substitute.origin != Origin::Whole)
            && !is_its_own_deletion;
        let pinned = if proposal.obstacle.is_some() || proposal.loses_secrets {
            None
        } else if needs_review {
            substitutes.reviewer.check(&substitute, &proposal)
        } else {
            Some(Vec::new())
        };
        let Some(pinned) = pinned else {
            // Git's record of a worktree may go once the worktree has.
            substitutes.with_slot(&path, |slot| {
                slot.awaits_deletions = substitute.is_deleted && substitute.author.is_git
            });
            return substitutes
                .store
                .write(&substitute)
                .map(|()| notice_of(&substitute, &proposal));
        };
        if substitute.is_deleted && needs_review && !is_final {
            substitutes.with_slot(&path, |slot| slot.deleted_at = Some(Instant::now()));
            return Ok(None);
        }
        substitutes.add_pinned(store_lock, pinned)?;
        self.release_change(substitutes, &mut substitute, &proposal)
    }

    /// A change that was held has not been permitted yet, so it is decided now. History and the log then have it.
    fn release_change(
        &self,
        substitutes: &Substitutes,
        substitute: &mut Substitute,
        proposal: &Proposal,
    ) -> io::Result<Option<String>> {
        let operation =
            if substitute.is_deleted { Operation::RemoveFile } else { Operation::WriteContent };
        let access = Access {
            is_known: true,
            is_reviewed: true,
            ..Access::new(operation, &*substitute.path)
        };
        let access = substitute.reason.is_some().then_some(access);
        let caller = substitute.author.caller.clone();
        let actor = actor_of(substitute);
        let saving = self.saving_for(&actor);
        let path = substitute.path.0.clone();
        let apply = |_: &_| {
            self.as_own_change(&[&path], None, || {
                Ok(substitutes.store.apply(substitute, proposal, saving))
            })
        };
        match self.enforcer.enforce_or_divert(&caller, access, true, apply) {
            Ok(applied) => applied.map(|()| None),
            Err(Failure::Denied(denial)) => Ok(Some(denial.to_string())),
            Err(Failure::Unrecorded(sentence)) => Ok(Some(sentence)),
            Err(Failure::Os(errno)) => Err(errno.into()),
        }
    }
}

fn actor_of(Substitute { author, .. }: &Substitute) -> Actor {
    let command = author.command.as_str().into();
    Actor { key: author.step, command, is_session: author.is_session, ..Actor::default() }
}

fn notice_of(substitute: &Substitute, proposal: &Proposal) -> Option<String> {
    // Git deletes a file before it makes the new version, and makes a link to see whether it can.
    let is_in_git = substitute.path.iter().any(|name| name.as_encoded_bytes().ends_with(b".git"));
    let is_passing =
        substitute.is_deleted || is_in_git && matches!(proposal.after, Version::Link(_));
    match (&substitute.reason, &proposal.obstacle) {
        _ if substitute.author.is_git && is_passing => None,
        (_, Some(obstacle)) => Some(only_in_the_box(&substitute.path, obstacle)),
        (Some(reason), None) => {
            Some(format!("{reason} The user can apply it with `bulkhead accept`."))
        }
        (None, None) => Some(only_in_the_box(&substitute.path, &"the box has not seen all of it")),
    }
}

fn only_in_the_box(path: &Path, cause: &dyn std::fmt::Display) -> String {
    text::printable(&format!(
        "'{}' has changed only in this box, since {cause}.",
        text::as_text(path)
    ))
}
