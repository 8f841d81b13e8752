//! Explains to the agent what the box's `[limits]` have done to its processes.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use bulkhead_proto::v1::InitSetup;

use crate::client::Ended;

pub(crate) struct LimitNotices {
    /// The limit as people read it, and the box's `memory.events`.
    memory: Option<(String, File)>,
    processes: Option<u32>,
    explained_kills: u64,
}

impl LimitNotices {
    pub fn new(setup: &InitSetup, memory_events: Option<OwnedFd>) -> Self {
        let memory = setup.memory_limit.clone().zip(memory_events.map(File::from));
        let kills = memory.as_ref().and_then(|(_, events)| memory_kills(events));
        Self { memory, processes: setup.process_limit, explained_kills: kills.unwrap_or(0) }
    }

    /// Explains a SIGKILL if the box has had a new memory kill. The count is the whole box's and names no victim, so
    /// the text must be true even if something else killed this process.
    pub fn explain_end(&mut self, ended: Ended) -> Option<String> {
        if ended != Ended::Killed(libc::SIGKILL) {
            return None;
        }
        let (limit, events) = self.memory.as_ref()?;
        let kills = memory_kills(events)?;
        (std::mem::replace(&mut self.explained_kills, kills) < kills).then(|| {
            format!(
                "the box went over its memory limit of {limit}, so its largest process was killed"
            )
        })
    }

    pub fn explain_failed_start(&self, error: &io::Error) -> String {
        match self.processes {
            Some(limit) if error.kind() == io::ErrorKind::WouldBlock => too_many_processes(limit),
            _ => error.to_string(),
        }
    }
}

pub fn too_many_processes(limit: u32) -> String {
    format!("the box is at its limit of {limit} processes and threads")
}

/// The number of kills in a cgroup's `memory.events`, or in the watchdog's file of the same form.
pub fn memory_kills(events: &File) -> Option<u64> {
    let mut bytes = [0; 512];
    let length = events.read_at(&mut bytes, 0).ok()?;
    let text = std::str::from_utf8(bytes.get(..length)?).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
