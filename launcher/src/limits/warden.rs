//! The keeper's part: puts the limits in force, and says when one of them must stop the box.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use bulkhead_config::{Bytes, Limits};
use bulkhead_proto::v1::InitSetup;
use bulkhead_sandbox::SandboxError;
use bulkhead_sandbox::linux::{Enclosure, PidLimit};
use rustix::process::Pid;

use super::Means;
use super::cgroup::Controller;
use super::watchdog::Watchdog;
use crate::Result;

/// In the workloads' cgroup, or in the stage where the watchdog stands in for one.
const MEMORY_EVENTS: &str = "memory.events";
const BY_CGROUP: &str = "cgroup v2";

#[derive(Default)]
pub(crate) struct Warden {
    limits: Limits,
    /// Each limit, with its means.
    pub enforced: Vec<String>,
    memory_events: Option<PathBuf>,
    watchdog: Option<Watchdog>,
}

impl Warden {
    /// To be called once the box has its networks, and before it has a workload.
    pub fn start(
        means: &Means,
        enclosure: &mut bulkhead_sandbox::Enclosure,
        networks: usize,
    ) -> Result<Self> {
        // Any other box has none of these limits.
        let bulkhead_sandbox::Enclosure::Namespaces(enclosure) = enclosure else {
            return Ok(Self::default());
        };
        let Limits { memory, processes, cpus, .. } = means.limits;
        let mut warden = Self { limits: means.limits, ..Self::default() };
        let cgroup = means.cgroup.as_ref().ok();
        let proc = enclosure.stage().join("proc");
        if memory.is_some() && !means.has(Controller::Memory)
            || processes.is_some() && !means.has(Controller::Pids)
        {
            enclosure.mount_proc(&proc)?;
        }

        let entrance = cgroup.map(|cgroup| cgroup.entrance()).transpose();
        enclosure.resource_limits.cgroup =
            entrance.map_err(|error| format!("the box's cgroup cannot be opened: {error}"))?;
        if let Some(memory) = memory {
            enclosure.resource_limits.memory = Some(memory.0);
            let (events, by) = match cgroup.filter(|cgroup| cgroup.has(Controller::Memory)) {
                Some(cgroup) => (cgroup.file(MEMORY_EVENTS), BY_CGROUP),
                None => (warden.start_watchdog(memory, &proc, enclosure, networks)?, "watchdog"),
            };
            warden.memory_events = Some(events);
            warden.enforced.push(format!("memory {memory} ({by})"));
        }
        if let Some(processes) = processes {
            let pid_limit = (!means.has(Controller::Pids)).then(|| count(means, processes, &proc));
            enclosure.resource_limits.pid_limit = pid_limit.transpose()?;
            let by = match enclosure.resource_limits.pid_limit {
                None => BY_CGROUP,
                Some(PidLimit::Rlimit { .. }) => "RLIMIT_NPROC",
                Some(PidLimit::Pids { .. }) => "pid namespace",
            };
            warden.enforced.push(format!("processes {processes} ({by})"));
        }
        if let Some(cpus) = cpus {
            enclosure.resource_limits.cpus = means.affinity.map(Box::new);
            let by = if means.affinity.is_some() { "affinity" } else { BY_CGROUP };
            warden.enforced.push(format!("cpus {cpus} ({by})"));
        }
        Ok(warden)
    }

    /// Gives the file in which it counts its kills.
    fn start_watchdog(
        &mut self,
        memory: Bytes,
        proc: &Path,
        enclosure: &Enclosure,
        networks: usize,
    ) -> Result<PathBuf> {
        let events = enclosure.stage().join(MEMORY_EVENTS);
        let tmps = (0..networks).map(|network| enclosure.tmp(network)).collect();
        let started =
            fs::write(&events, "").and_then(|()| Watchdog::start(memory.0, proc, tmps, &events));
        self.watchdog =
            Some(started.map_err(|error| format!("the memory watchdog cannot start: {error}"))?);
        Ok(events)
    }

    /// For the operator, once the box has stopped.
    pub fn last_warning(&self) -> Option<String> {
        let kills =
            bulkhead_alias::memory_kills(&self.memory_events()?).filter(|kills| *kills > 0)?;
        let (memory, noun) =
            (self.limits.memory?, if kills == 1 { "process" } else { "processes" });
        Some(format!("bulkhead: warning: the memory limit of {memory} killed {kills} {noun}"))
    }

    /// What an init needs in order to explain the limits to the agent, with [`Self::memory_events`].
    pub fn context(&self, setup: InitSetup) -> InitSetup {
        let memory_limit = self.limits.memory.map(|memory| memory.to_string());
        InitSetup { memory_limit, process_limit: self.limits.processes, ..setup }
    }

    pub fn memory_events(&self) -> Option<File> {
        File::open(self.memory_events.as_ref()?).ok()
    }

    /// Takes a new sandbox's init. If this fails, the sandbox must get no job, and then ends by itself.
    pub fn watch(&self, spawned: std::result::Result<Pid, SandboxError>) -> Result<Pid> {
        let init = match (spawned, self.limits.processes) {
            (Err(SandboxError::Fork(error)), Some(limit))
                if error.kind() == ErrorKind::WouldBlock =>
            {
                return Err(bulkhead_alias::too_many_processes(limit).into());
            }
            (spawned, _) => spawned?,
        };
        let watched = self.watchdog.as_ref().map_or(Ok(()), |watchdog| watchdog.watch(init));
        watched.map_err(|error| format!("the memory watchdog does not answer: {error}"))?;
        Ok(init)
    }

    /// The box must stop, with [`Self::ALARM`], once this can be read.
    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.watchdog.as_ref().map(AsFd::as_fd)
    }

    pub const ALARM: &str = "the memory watchdog has ended, so the box has stopped";
}

fn count(means: &Means, most: u32, proc: &Path) -> Result<PidLimit> {
    let subject = "`limits.processes` cannot be enforced";
    let pid_limit = PidLimit::new(most, proc).map_err(|error| format!("{subject}: {error}"))?;
    Ok(pid_limit.ok_or_else(|| {
        let subject = format!("{subject}: root, before Linux 6.14,");
        means.refusal(&subject, Controller::Pids, "run as an ordinary user")
    })?)
}
