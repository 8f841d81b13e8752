//! What this service knows of the folders that are decided ahead, and of those that are about to be.
//!
//! A program must not see such a folder change its device and inode number, or `rm -r` and its like give up. So a lookup
//! of the folder waits for the mount. The kernel's very first one cannot, since it holds the name meanwhile and the
//! supervisor needs it. That lookup is answered, and the call that it belongs to is sent back when it arrives. The kernel
//! then walks the path again, and that lookup waits.

pub(crate) mod survey;

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::ahead_request::Body;
use bulkhead_checkpoint::proto::{AheadAnswer, AheadFolder, AheadRequest, FilesSetup};
use bulkhead_checkpoint::{Channel, ChannelError, sockets, text};
use bulkhead_policy_schema::label_tops;
use bulkhead_service_spec::files::{BEFORE_MOVE, BEFORE_REMOVAL};
use globset::GlobSet;
use rustix::io::Errno;

use crate::disk::Identity;
use crate::failure::Result;
use crate::lock;

/// A folder that is about to be removed or renamed is not mounted for this long.
const HOLD_TIME: Duration = Duration::from_secs(1);
/// A refusal that may not last, such as the policy's, stands for this long.
const RETRY_TIME: Duration = Duration::from_secs(10);
/// Beyond this many folders that are being decided at once, a further one stays in the view.
const MAX_RUNNING: usize = 64;
/// Each table is emptied at this size, which only costs some requests again.
const MAX_REMEMBERED: usize = 16_384;

pub(crate) type Reply = Box<dyn FnOnce() + Send>;

pub(crate) struct Ahead {
    names: Vec<String>,
    globs: Vec<String>,
    compiled: OnceLock<GlobSet>,
    socket: PathBuf,
    /// Taken before the view's `paths`.
    turn: Mutex<()>,
    /// No other lock is taken while it is held.
    state: Mutex<State>,
    /// Counts the calls that could move a hard link out of a survey's sight.
    link_moves: AtomicU64,
    pub follower: Once,
}

/// Held from a request to the use of its answer, so that the list here is never older than the supervisor's.
pub(crate) struct Turn<'a> {
    _guard: MutexGuard<'a, ()>,
}

#[derive(Default)]
struct State {
    /// The supervisor's list, and perhaps some more. After a restart it is unknown until it has been asked for.
    listed: Option<Vec<AheadFolder>>,
    /// The folders that are being decided, with the lookups that wait for them.
    running: HashMap<PathBuf, Vec<Reply>>,
    settled: HashMap<PathBuf, Settled>,
    /// The nodes of the candidates whose last lookup has failed.
    failed: HashSet<u64>,
    /// By a thread's id, the folder that it has entered without waiting, until its call has been sent back.
    entering: HashMap<u32, Arc<Path>>,
}

enum Settled {
    /// It is mounted, or will not be.
    ForGood(Identity),
    RetriedAt(Instant),
    HeldUntil(Instant),
}

/// The name in one of init's questions, and whether that folder is to be moved and not removed.
pub(crate) fn displaced_name(attribute: &OsStr) -> Option<(&OsStr, bool)> {
    let attribute = attribute.to_str()?;
    let moved = attribute.strip_prefix(BEFORE_MOVE).map(|name| (name.as_ref(), true));
    moved.or_else(|| Some((attribute.strip_prefix(BEFORE_REMOVAL)?.as_ref(), false)))
}

/// A listed folder, and those that share files with it.
fn paths_of(folder: &AheadFolder) -> impl Iterator<Item = &Path> {
    [&folder.path].into_iter().chain(&folder.linked).map(|path| text::path(path))
}

impl Ahead {
    pub fn new(setup: &FilesSetup, endpoint: &str, is_restarted: bool) -> Self {
        let is_known = !is_restarted || setup.ahead_names.is_empty();
        Self {
            names: setup.ahead_names.clone(),
            globs: setup.ahead_globs.clone(),
            compiled: OnceLock::new(),
            socket: sockets::ahead(endpoint),
            turn: Mutex::default(),
            state: State { listed: is_known.then(Vec::new), ..State::default() }.into(),
            link_moves: AtomicU64::new(0),
            follower: Once::new(),
        }
    }

    pub fn has_name(&self, name: &OsStr) -> bool {
        self.names.iter().any(|known| name == known.as_str())
    }

    /// Whether a folder at this path may be decided ahead. One that lies in another of its name shares that one's fate.
    pub fn is_candidate(&self, path: &Path) -> bool {
        let compile = || label_tops(&self.globs).unwrap_or_default();
        let matches =
            |path: &Path| self.compiled.get_or_init(compile).is_match(text::as_text(path));
        let mut above = path.ancestors().skip(1).filter(|it| it.file_name() == path.file_name());
        path.file_name().is_some_and(|name| self.has_name(name))
            && matches(path)
            && !above.any(matches)
    }

    /// Whether it is a candidate that has been neither mounted nor refused.
    pub fn is_open(&self, path: &Path, identity: Identity) -> bool {
        identity.format == libc::S_IFDIR
            && self.is_candidate(path)
            && match lock(&self.state).settled.get(path) {
                Some(Settled::ForGood(known)) => *known != identity,
                Some(Settled::RetriedAt(time) | Settled::HeldUntil(time)) => {
                    *time <= Instant::now()
                }
                None => true,
            }
    }

    /// Whether every walk through a folder must come to the view, so that the first to need its mount is seen.
    pub fn is_uncached(&self, path: &Path, identity: Identity) -> bool {
        self.is_open(path, identity) || self.is_candidate(path) && self.is_held(path)
    }

    /// Notes how the lookup of a node has ended, and returns whether the one before it had failed. The kernel has then
    /// dropped the name, though it may still have the node.
    pub fn note_lookup(&self, node: u64, has_failed: bool) -> bool {
        let failed = &mut lock(&self.state).failed;
        if failed.len() >= MAX_REMEMBERED {
            failed.clear();
        }
        if has_failed { !failed.insert(node) } else { failed.remove(&node) }
    }

    /// Returns whether the caller is to decide the folder, and then to call [`Self::finish`].
    pub fn begin(&self, path: &Path) -> bool {
        let running = &mut lock(&self.state).running;
        let is_new = running.len() < MAX_RUNNING && !running.contains_key(path);
        is_new && running.insert(path.into(), Vec::new()).is_none()
    }

    pub fn is_running(&self, path: &Path) -> bool {
        lock(&self.state).running.contains_key(path)
    }

    /// Sends the reply once the folder is no longer being decided.
    pub fn after_decision(&self, path: &Path, reply: Reply) {
        let mut state = lock(&self.state);
        if let Some(waiting) = state.running.get_mut(path) {
            return waiting.push(reply);
        }
        drop(state);
        reply();
    }

    pub fn enter(&self, thread: u32, path: Arc<Path>) {
        let entering = &mut lock(&self.state).entering;
        if entering.len() >= MAX_REMEMBERED {
            entering.clear();
        }
        entering.insert(thread, path);
    }

    pub fn entered_by(&self, thread: u32) -> Option<Arc<Path>> {
        lock(&self.state).entering.get(&thread).cloned()
    }

    pub fn leave(&self, thread: u32) {
        lock(&self.state).entering.remove(&thread);
    }

    /// Without `for_good`, the folder is tried again later.
    pub fn finish(&self, path: &Path, for_good: Option<Identity>) {
        let is_held = self.is_held(path);
        let mut state = lock(&self.state);
        if !is_held {
            let retried = Settled::RetriedAt(Instant::now() + RETRY_TIME);
            state.settle(path, for_good.map_or(retried, Settled::ForGood));
        }
        let waiting = state.running.remove(path).unwrap_or_default();
        drop(state);
        waiting.into_iter().for_each(|reply| reply());
    }

    pub fn hold(&self, path: &Path) {
        lock(&self.state).settle(path, Settled::HeldUntil(Instant::now() + HOLD_TIME));
    }

    pub fn is_held(&self, path: &Path) -> bool {
        matches!(lock(&self.state).settled.get(path), Some(Settled::HeldUntil(time)) if Instant::now() < *time)
    }

    /// The removal that it was held for has come, and may well fail.
    pub fn end_hold(&self, path: &Path) {
        if self.is_held(path) {
            self.forget(path);
        }
    }

    /// Something else has the path now, though perhaps with the same inode number.
    pub fn forget(&self, path: &Path) {
        if path.file_name().is_some_and(|name| self.has_name(name)) {
            lock(&self.state).settled.remove(path);
        }
    }

    /// `None` while the list is unknown.
    pub fn listed_where(
        &self,
        is_wanted: impl Fn(&AheadFolder) -> bool,
    ) -> Option<Vec<AheadFolder>> {
        Some(
            lock(&self.state).listed.as_ref()?.iter().filter(|it| is_wanted(it)).cloned().collect(),
        )
    }

    /// It takes in the linked folders, and is true while the list is unknown.
    pub fn is_any_listed(&self, is_wanted: impl Fn(&Path) -> bool) -> bool {
        let listed = &lock(&self.state).listed;
        listed.as_ref().is_none_or(|listed| listed.iter().flat_map(paths_of).any(is_wanted))
    }

    /// Whether a folder at or below the path is listed, or is being decided.
    pub fn may_have_a_mount(&self, path: &Path) -> bool {
        let state = lock(&self.state);
        let listed = state.listed.iter().flatten().map(|folder| text::path(&folder.path));
        listed.chain(state.running.keys().map(PathBuf::as_path)).any(|it| it.starts_with(path))
    }

    /// Treats a folder as listed until the next answer.
    pub fn reserve(&self, _: &Turn<'_>, folder: AheadFolder) {
        if let Some(listed) = &mut lock(&self.state).listed {
            listed.retain(|known| known.path != folder.path);
            listed.push(folder);
        }
    }

    /// Refuses a rename or a hard link by which a file could be reached both natively and under a name that is decided.
    /// The kernel refuses the same across a mount. Call it while the view's `paths` is held.
    pub fn check_new_name(&self, old: &Path, new: &Path, moves_links: bool) -> Result<()> {
        if moves_links {
            self.link_moves.fetch_add(1, Ordering::SeqCst);
        }
        let is_crossed = |folder: &Path| {
            old.starts_with(folder) != new.starts_with(folder)
                || folder.starts_with(old)
                || folder.starts_with(new)
        };
        if self.is_any_listed(is_crossed) { Err(Errno::XDEV.into()) } else { Ok(()) }
    }

    pub fn link_moves(&self) -> u64 {
        self.link_moves.load(Ordering::SeqCst)
    }

    pub fn take_turn(&self) -> Turn<'_> {
        Turn { _guard: lock(&self.turn) }
    }

    /// For a request that the decider answers by itself. Returns whether it is granted.
    pub fn ask_decider(&self, body: Body) -> bool {
        self.call(Some(body)).is_ok_and(|answer| answer.refused.is_none())
    }

    /// Returns whether the request is granted, and the folders that have left the list. If no answer comes, the list
    /// stays as it is.
    pub fn ask_supervisor(&self, _: &Turn<'_>, body: Option<Body>) -> (bool, Vec<AheadFolder>) {
        let Ok(answer) = self.call(body) else { return (false, Vec::new()) };
        let mut state = lock(&self.state);
        let mut gone = state.listed.take().unwrap_or_default();
        gone.retain(|old| {
            !answer.folders.iter().any(|new| (&new.path, new.since) == (&old.path, old.since))
        });
        for folder in &gone {
            let path = text::path(&folder.path);
            if matches!(state.settled.get(path), Some(Settled::ForGood(_))) {
                state.settled.remove(path);
            }
        }
        state.listed = Some(answer.folders);
        (answer.refused.is_none(), gone)
    }

    /// It has no time limit, since a mount that was made after it would be missing from the list.
    fn call(&self, body: Option<Body>) -> std::result::Result<AheadAnswer, ChannelError> {
        let decider = Channel::from(UnixStream::connect(&self.socket)?);
        decider.send(&AheadRequest { body })?;
        decider.receive()
    }
}

impl State {
    fn settle(&mut self, path: &Path, how: Settled) {
        if self.settled.len() >= MAX_REMEMBERED {
            self.settled.clear();
        }
        self.settled.insert(path.into(), how);
    }
}
