//! Has a folder decided ahead at its first use, and unmounted before it is removed or renamed.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::AheadFolder;
use bulkhead_checkpoint::proto::ahead_request::{Body, Keep, Unmount};
use bulkhead_checkpoint::text;
use bulkhead_service_spec::files::IN_USE;
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::View;
use crate::ahead::survey::{self, Obstacle};
use crate::ahead::{Reply, Turn};
use crate::callers::Thread;
use crate::disk::{self, FileInfo, Identity};
use crate::edits::{Arrival, Edit, Place};
use crate::failure::Result;
use crate::lock;

/// The list is asked for this often, since a reload changes it, and so does an outside edit that is not watched.
const LIST_INTERVAL: Duration = Duration::from_secs(1);
/// A survey is made again if a hard link may have moved meanwhile.
const MAX_SURVEYS: usize = 3;

impl View {
    /// The node that the kernel has for a name, if a folder of that name may be decided ahead.
    pub fn candidate_node(&self, parent: u64, name: &OsStr) -> Option<u64> {
        let path = self.ahead.has_name(name).then(|| self.path_in(parent, name).ok())??;
        lock(&self.nodes).at(&path).map(|(id, _)| id)
    }

    /// Sends the reply to a thread's lookup of this node, once the thread may go on.
    pub fn decide_ahead(self: &Arc<Self>, thread: u32, node: u64, was_known: bool, reply: Reply) {
        let found = lock(&self.nodes).get(node).map(|it| (Arc::clone(&it.path), it.identity));
        let Some((path, identity)) = found else { return reply() };
        // A rename has two paths, and both must stay in the view.
        let has_entered = self.ahead.entered_by(thread).is_some_and(|folder| folder == path);
        if !self.ahead.is_open(&path, identity) {
            if has_entered {
                self.ahead.leave(thread);
            }
        } else if !has_entered && (self.ahead.is_running(&path) || self.prove(&path)) {
            if was_known {
                self.start_deciding(&path, identity);
                return self.ahead.after_decision(&path, reply);
            }
            self.ahead.enter(thread, path);
        }
        reply();
    }

    /// Whether the node is in a folder that the thread has entered without waiting for its mount.
    pub fn is_entered(&self, thread: u32, node: u64) -> bool {
        self.ahead
            .entered_by(thread)
            .is_some_and(|folder| self.last_path(node).0.starts_with(folder))
    }

    /// Whether the thread's call on this node must start again, so that it reaches the mount. That is so only once.
    pub fn sends_back(&self, thread: u32, node: u64) -> bool {
        let is_entered = self.is_entered(thread, node);
        if is_entered {
            self.ahead.leave(thread);
        }
        is_entered
    }

    /// Answers init's question. The error is the one that the program's own call must get.
    pub fn unmount_for_init(&self, parent: u64, name: &OsStr, is_moved: bool) -> Result<()> {
        let path = self.path_in(parent, name)?;
        if !self.ahead.is_candidate(&path) {
            return Ok(());
        }
        let may_be_mounted =
            || self.ahead.is_running(&path) || self.ahead.is_any_listed(|folder| folder == path);
        let is_full = || disk::children(&path).is_ok_and(|(_, entries)| !entries.is_empty());
        // Many programs try this first, and then empty the folder, which is quicker while it is mounted.
        if !is_moved && may_be_mounted() && is_full() {
            return Err(Errno::NOTEMPTY.into());
        }
        self.ahead.hold(&path);
        if !may_be_mounted() {
            return Ok(());
        }
        let unmount = Unmount { path: text::bytes(&path), is_forced: !is_moved };
        let is_unmounted =
            self.ask_supervisor(&self.ahead.take_turn(), Some(Body::Unmount(unmount)));
        // That may have taken a while.
        self.ahead.hold(&path);
        if is_moved && !is_unmounted { Err(Errno::XDEV.into()) } else { Ok(()) }
    }

    /// The kernel detaches the mounts at and below a name whose lookup fails. Their next use has them made again.
    pub fn note_failed_lookup(&self, parent: u64, name: &OsStr) {
        let Ok(path) = self.path_in(parent, name) else { return };
        let detached =
            self.ahead.listed_where(|folder| text::path(&folder.path).starts_with(&path));
        detached.iter().flatten().for_each(|folder| self.ahead.forget(text::path(&folder.path)));
    }

    /// A mount would follow a folder above it to its new name.
    pub(super) fn unmount_for_rename(
        &self,
        thread: &Thread,
        places: [(u64, &OsStr); 2],
    ) -> Result<()> {
        for (parent, name) in places {
            let path = self.path_in(parent, name)?;
            let unmount = || {
                let unmount = Unmount { path: text::bytes(&path), is_forced: false };
                self.ask_supervisor(&self.ahead.take_turn(), Some(Body::Unmount(unmount)))
            };
            if self.ahead.is_any_listed(|folder| folder.starts_with(&path)) && !unmount() {
                let notice = format!("'{}' {IN_USE}", text::printable(&text::as_text(&path)));
                self.follow_ups.tell_once(thread, notice);
                // On `EXDEV`, `mv` would copy the masked version of each secret in it.
                return Err(Errno::BUSY.into());
            }
        }
        Ok(())
    }

    /// Tells the supervisor if one of these edits has removed or renamed a mounted folder, or moved a folder out of one.
    pub(super) fn follow_native_folders(&self, edits: &[(Place, Edit)]) {
        if !self.ahead.is_any_listed(|_| true) {
            return;
        }
        let is_native = |place: &Place| {
            self.path_of(place)
                .is_some_and(|path| self.ahead.is_any_listed(|folder| path.starts_with(folder)))
        };
        let has_come_out = |(place, edit): &(Place, Edit)| {
            matches!(&edit.arrival, Some(Arrival::Moved(source)) if source.as_ref().is_none_or(is_native))
                && !is_native(place)
                && self.path_of(place).is_some_and(|path| disk::open(&path, disk::SEARCH).is_ok())
        };
        if edits.iter().any(has_come_out) {
            self.ask_supervisor(&self.ahead.take_turn(), Some(Body::Sweep(true)));
        }
        let edited: BTreeSet<PathBuf> =
            edits.iter().filter_map(|(place, _)| self.path_of(place)).collect();
        let is_edited = |folder: &AheadFolder| {
            text::path(&folder.path).ancestors().any(|it| edited.contains(it))
        };
        let has_gone = |folder: &AheadFolder| {
            !disk::stat(text::path(&folder.path))
                .is_ok_and(|stat| FileInfo::of(&stat).identity.inode == folder.inode)
        };
        if self.ahead.listed_where(is_edited).is_none_or(|folders| folders.iter().any(has_gone)) {
            self.ask_supervisor(&self.ahead.take_turn(), None);
        }
    }

    /// An earlier process may have had folders mounted.
    pub fn resume_ahead(self: &Arc<Self>) {
        if self.ahead.is_any_listed(|_| true) {
            self.keep_the_list();
        }
    }

    pub fn finish_ahead(&self) {
        let start = Instant::now();
        self.ahead.listed_where(|_| true).iter().flatten().for_each(|it| self.look_over(it, start));
    }

    /// A folder that fails is settled.
    fn prove(&self, path: &Path) -> bool {
        let is_proved = self.ahead.ask_decider(Body::Prove(text::bytes(path)));
        if !is_proved && self.ahead.begin(path) {
            self.ahead.finish(path, None);
        }
        is_proved
    }

    fn start_deciding(self: &Arc<Self>, path: &Arc<Path>, identity: Identity) {
        let (view, folder) = (Arc::clone(self), Arc::clone(path));
        let decide = move || {
            let turn = view.ahead.take_turn();
            let is_final = view.survey_and_mount(&turn, &folder, identity);
            view.ahead.finish(&folder, is_final.then_some(identity));
            view.keep_the_list();
        };
        if self.ahead.begin(path)
            && std::thread::Builder::new().name("ahead".into()).spawn(decide).is_err()
        {
            self.ahead.finish(path, None);
        }
    }

    /// Returns whether the outcome is final.
    fn survey_and_mount(&self, turn: &Turn<'_>, path: &Path, identity: Identity) -> bool {
        if self.ahead.is_held(path) || !self.ask_supervisor(turn, None) {
            return false;
        }
        let around = self.ahead.listed_where(|folder| path.starts_with(text::path(&folder.path)));
        if let Some(listed) = around.into_iter().flatten().next() {
            // No link has crossed its edge while it was listed, so it needs no other survey.
            if text::path(&listed.path) == path {
                self.ask_supervisor(turn, Some(Body::Mount(listed)));
            }
            return true;
        }
        // Until it has been mounted, it has no changes to look for.
        let mut folder = AheadFolder {
            path: text::bytes(path),
            inode: identity.inode,
            linked: Vec::new(),
            since: i64::MAX,
        };
        self.ahead.reserve(turn, folder.clone());
        for _ in 0..MAX_SURVEYS {
            // This waits for the renames and links that were let through before.
            let paths = self.paths.write().unwrap_or_else(PoisonError::into_inner);
            let link_moves = self.ahead.link_moves();
            drop(paths);
            match self.survey(path) {
                Ok(linked) => folder.linked = linked.iter().map(text::bytes).collect(),
                Err(obstacle) => {
                    self.ahead.ask_decider(Body::Keep(Keep {
                        path: folder.path,
                        reason: obstacle.to_string(),
                    }));
                    self.ask_supervisor(turn, None);
                    return true;
                }
            }
            self.ahead.reserve(turn, folder.clone());
            if self.ahead.link_moves() == link_moves {
                let now = clock_gettime(ClockId::RealtimeCoarse);
                folder.since = now.tv_sec.saturating_mul(1_000_000_000).saturating_add(now.tv_nsec);
                self.ask_supervisor(turn, Some(Body::Mount(folder)));
                return true;
            }
        }
        self.ask_supervisor(turn, None);
        false
    }

    fn survey(&self, path: &Path) -> std::result::Result<BTreeSet<PathBuf>, Obstacle> {
        if !matches!(self.enforcer.case_folding.real_path(path), Ok(None)) {
            return Err(Obstacle::IgnoresCase);
        }
        if self.substitutes.as_ref().is_some_and(|it| !it.paths_below(path).is_empty()) {
            return Err(Obstacle::Substitutes);
        }
        let is_proved = |folder: &&Path| {
            self.ahead.is_candidate(folder)
                && self.ahead.ask_decider(Body::Prove(text::bytes(folder)))
        };
        survey::before_mount(path, &self.hard_links, |name| {
            name.ancestors().skip(1).find(is_proved).map(Into::into)
        })
    }

    /// Returns whether the request is granted.
    fn ask_supervisor(&self, turn: &Turn<'_>, body: Option<Body>) -> bool {
        let (is_granted, gone) = self.ahead.ask_supervisor(turn, body);
        gone.iter()
            .filter(|folder| folder.since != i64::MAX)
            .for_each(|folder| self.look_over(folder, Instant::now()));
        is_granted
    }

    fn look_over(&self, folder: &AheadFolder, start: Instant) {
        let path = text::path(&folder.path);
        if survey::after_mount(path, folder.since, start) {
            self.note_native_change(path);
        }
    }

    fn keep_the_list(self: &Arc<Self>) {
        let view = Arc::clone(self);
        let follow = move || {
            loop {
                if view.ahead.is_any_listed(|_| true) {
                    view.ask_supervisor(&view.ahead.take_turn(), None);
                }
                std::thread::sleep(LIST_INTERVAL);
            }
        };
        self.ahead.follower.call_once(|| {
            if let Err(error) = std::thread::Builder::new().name("folders".into()).spawn(follow) {
                bulkhead_checkpoint::service::fail(format!("cannot start a thread: {error}"));
            }
        });
    }
}
