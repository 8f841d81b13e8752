//! Serves the portable engine: an interpreter sends each file call, and this module makes it.
//!
//! No descriptor leaves this process, since whoever held one could change its file's mode undecided.

mod content;
mod names;
mod walk;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::Instant;

use bulkhead_checkpoint::proto::file_call::Call;
use bulkhead_checkpoint::proto::file_reply::{self, Reply};
use bulkhead_checkpoint::proto::{FileCall, FileReply, FilesGreeting, FilesSetup};
use bulkhead_checkpoint::service::{self, ServiceError};
use bulkhead_checkpoint::{Channel, ChannelError, Client, text};
use rustix::io::Errno;

use crate::accesses::{Access, Searcher};
use crate::case_folding::CaseFolding;
use crate::disk::Identity;
use crate::enforcer::Enforcer;
use crate::failure::{self, Failure};
use crate::hard_links::HardLinks;
use crate::static_acl::StaticAcl;

/// The limit for each caller, which is also how many commands can run at once.
const MAX_CONNECTIONS: usize = 512;

struct Roots {
    paths: Vec<PathBuf>,
    enforcer: Enforcer,
    /// Held for writing by any call that changes where a path leads, so that no path changes between a decision and its
    /// effect.
    names: RwLock<()>,
    hard_links: Mutex<HardLinks>,
}

/// One interpreter's connection.
struct Session<'a> {
    roots: &'a Roots,
    caller: &'a str,
    handles: HashMap<u64, content::Handle>,
    last_handle: u64,
    /// The command that the present call is made for.
    command: u64,
    /// The files that it has created, each with the command that created it and its state after the last change.
    newly_created: HashMap<Identity, (u64, content::SizeAndTime)>,
    /// When each folder's lookup was last permitted.
    permitted_lookups: HashMap<PathBuf, Instant>,
}

/// Why a call was not made.
enum CallError {
    Failed(Failure),
    /// The path leads through this symbolic link, which the interpreter must resolve itself.
    Link(file_reply::Link),
}

type CallResult = Result<Option<Reply>, CallError>;

impl<E: Into<Failure>> From<E> for CallError {
    fn from(failure: E) -> Self {
        Self::Failed(failure.into())
    }
}

pub(crate) fn start(
    setup: FilesSetup,
    bus: Client,
    listeners: Vec<OwnedFd>,
) -> Result<(), ServiceError> {
    let paths: Vec<PathBuf> =
        setup.roots.iter().map(|root| text::path(&root.path).into()).collect();
    let roots = Arc::new(Roots {
        enforcer: Enforcer {
            static_acl: StaticAcl { callers: setup.callers, protected: setup.protected },
            bus,
            leases: cfg!(target_os = "linux").then(Default::default),
            case_folding: CaseFolding::new(paths.clone()),
        },
        names: RwLock::default(),
        hard_links: Mutex::new(HardLinks::new(paths.clone())),
        paths,
    });
    for (caller, listener) in setup.interpreters.into_iter().zip(listeners) {
        let roots = Arc::clone(&roots);
        let serve = move |channel: Channel| roots.serve(&caller, &channel);
        let accept =
            move || service::accept(&UnixListener::from(listener), MAX_CONNECTIONS, |_| (), serve);
        std::thread::Builder::new().name("calls".into()).spawn(accept)?;
    }
    Ok(())
}

impl Roots {
    fn serve(&self, caller: &str, channel: &Channel) -> Result<(), ChannelError> {
        channel.send(&FilesGreeting { roots: self.paths.iter().map(text::bytes).collect() })?;
        let mut session = Session {
            roots: self,
            caller,
            handles: HashMap::new(),
            last_handle: 0,
            command: 0,
            newly_created: HashMap::new(),
            permitted_lookups: HashMap::new(),
        };
        loop {
            let FileCall { call, command } = channel.receive()?;
            session.command = command;
            let reply = match call.map_or(Err(Errno::NOSYS.into()), |call| session.make(call)) {
                Ok(reply) => reply,
                Err(CallError::Link(link)) => Some(Reply::Link(link)),
                Err(CallError::Failed(Failure::Os(errno))) => {
                    Some(Reply::Errno(errno.raw_os_error()))
                }
                Err(CallError::Failed(Failure::Denied(denial))) => {
                    Some(Reply::Denied(denial.as_ref().into()))
                }
                Err(CallError::Failed(Failure::Unrecorded(sentence))) => {
                    Some(Reply::Denied(sentence))
                }
            };
            channel.send(&FileReply { reply })?;
        }
    }
}

impl Session<'_> {
    fn make(&mut self, call: Call) -> CallResult {
        let names = &self.roots.names;
        let changes_a_name = matches!(
            call,
            Call::RemoveFile(_)
                | Call::RemoveFolder(_)
                | Call::Rename(_)
                | Call::Symlink(_)
                | Call::HardLink(_)
        );
        let _exclusive =
            changes_a_name.then(|| names.write().unwrap_or_else(PoisonError::into_inner));
        let _shared =
            (!changes_a_name).then(|| names.read().unwrap_or_else(PoisonError::into_inner));
        match call {
            Call::Stat(stat) => self.stat(&stat.path, stat.follow),
            Call::Open(open) => self.open(&open),
            Call::Read(handle) => self.read(handle),
            Call::Write(write) => self.write(write.handle, &write.data),
            Call::Lock(handle) => self.lock(handle),
            Call::Close(handle) => Ok(self.handles.remove(&handle).and(None)),
            Call::List(path) => self.list(&path),
            Call::ReadLink(path) => self.read_link(&path),
            Call::MakeFolder(folder) => self.make_folder(&folder.path, folder.mode),
            Call::RemoveFile(path) => self.remove(&path, false),
            Call::RemoveFolder(path) => self.remove(&path, true),
            Call::Rename(pair) => self.rename(&pair.from, &pair.to),
            Call::Symlink(pair) => self.symlink(&pair.from, &pair.to),
            Call::HardLink(pair) => self.hard_link(&pair.from, &pair.to),
            Call::SetMode(change) => self.set_mode(&change.path, change.mode),
            Call::SetTime(change) => self.set_time(&change),
            Call::Enter(path) => self.enter(&path),
        }
    }

    fn searcher(&self) -> Searcher<'_> {
        self.roots.enforcer.searcher(&self.roots.hard_links, self.caller)
    }

    /// Runs `effect` only if every access is permitted.
    fn enforce<T>(
        &self,
        accesses: impl IntoIterator<Item = Access>,
        effect: impl FnOnce() -> failure::Result<T>,
    ) -> failure::Result<T> {
        self.roots.enforcer.enforce(self.caller, accesses, effect)
    }
}
