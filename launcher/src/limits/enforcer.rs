//! Runs in the supervisor: puts the limits in force, and says when one of them must stop the box.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use bulkhead_config::{Bytes, Limits};
use bulkhead_proto::v1::InitSetup;
use bulkhead_sandbox::SandboxError;
use bulkhead_sandbox::linux::{Enclosure, PidLimit};
use rustix::process::Pid;

use super::LimitMechanisms;
use super::cgroup::Controller;
use super::watchdog::Watchdog;
use crate::Result;

/// This file is in the workloads' cgroup, or in the runtime directory if the watchdog stands in for a cgroup.
const MEMORY_EVENTS: &str = "memory.events";
const BY_CGROUP: &str = "cgroup v2";

#[derive(Default)]
pub(crate) struct LimitEnforcer {
    limits: Limits,
    /// Each limit with its mechanism, for the start-up report.
    pub enforced: Vec<String>,
    memory_events: Option<PathBuf>,
    watchdog: Option<Watchdog>,
}

impl LimitEnforcer {
    /// To be called once the box has its networks, and before it has a workload.
    pub fn start(
        mechanisms: &LimitMechanisms,
        enclosure: &mut bulkhead_sandbox::Enclosure,
        networks: usize,
    ) -> Result<Self> {
        // A box without namespaces has none of these limits.
        let bulkhead_sandbox::Enclosure::Namespaces(enclosure) = enclosure else {
            return Ok(Self::default());
        };
        let Limits { memory, processes, cpus, .. } = mechanisms.limits;
        let mut enforcer = Self { limits: mechanisms.limits, ..Self::default() };
        let cgroup = mechanisms.cgroup.as_ref().ok();
        let proc = enclosure.runtime_dir().join("proc");
        if memory.is_some() && !mechanisms.has(Controller::Memory)
            || processes.is_some() && !mechanisms.has(Controller::Pids)
        {
            enclosure.mount_proc(&proc)?;
        }

        let members_file = cgroup.map(|cgroup| cgroup.members_file()).transpose();
        enclosure.resource_limits.cgroup =
            members_file.map_err(|error| format!("the box's cgroup cannot be opened: {error}"))?;
        if let Some(memory) = memory {
            enclosure.resource_limits.memory = Some(memory.0);
            let (events, by) = match cgroup.filter(|cgroup| cgroup.has(Controller::Memory)) {
                Some(cgroup) => (cgroup.file(MEMORY_EVENTS), BY_CGROUP),
                None => (enforcer.start_watchdog(memory, &proc, enclosure, networks)?, "watchdog"),
            };
            enforcer.memory_events = Some(events);
            enforcer.enforced.push(format!("memory {memory} ({by})"));
        }
        if let Some(processes) = processes {
            let pid_limit = (!mechanisms.has(Controller::Pids))
                .then(|| pid_limit_without_cgroup(mechanisms, processes, &proc));
            enclosure.resource_limits.pid_limit = pid_limit.transpose()?;
            let by = match enclosure.resource_limits.pid_limit {
                None => BY_CGROUP,
                Some(PidLimit::Rlimit { .. }) => "RLIMIT_NPROC",
                Some(PidLimit::Pids { .. }) => "pid namespace",
            };
            enforcer.enforced.push(format!("processes {processes} ({by})"));
        }
        if let Some(cpus) = cpus {
            enclosure.resource_limits.cpus = mechanisms.affinity.map(Box::new);
            let by = if mechanisms.affinity.is_some() { "affinity" } else { BY_CGROUP };
            enforcer.enforced.push(format!("cpus {cpus} ({by})"));
        }
        Ok(enforcer)
    }

    /// Starts the watchdog, and returns the file in which it counts its kills.
    fn start_watchdog(
        &mut self,
        memory: Bytes,
        proc: &Path,
        enclosure: &Enclosure,
        networks: usize,
    ) -> Result<PathBuf> {
        let events = enclosure.runtime_dir().join(MEMORY_EVENTS);
        let tmps = (0..networks).map(|network| enclosure.tmp(network)).collect();
        let started =
            fs::write(&events, "").and_then(|()| Watchdog::start(memory.0, proc, tmps, &events));
        self.watchdog =
            Some(started.map_err(|error| format!("the memory watchdog cannot start: {error}"))?);
        Ok(events)
    }

    /// A warning about memory kills, for the operator to read once the box has stopped.
    pub fn last_warning(&self) -> Option<String> {
        let kills =
            bulkhead_alias::memory_kills(&self.memory_events()?).filter(|kills| *kills > 0)?;
        let memory = self.limits.memory?;
        let noun = if kills == 1 { "process" } else { "processes" };
        Some(format!("bulkhead: warning: the memory limit of {memory} killed {kills} {noun}"))
    }

    /// Adds the limits to an init's set-up. Init explains them to the agent, with the help of [`Self::memory_events`].
    pub fn add_limits_to(&self, setup: InitSetup) -> InitSetup {
        let memory_limit = self.limits.memory.map(|memory| memory.to_string());
        InitSetup { memory_limit, process_limit: self.limits.processes, ..setup }
    }

    pub fn memory_events(&self) -> Option<File> {
        File::open(self.memory_events.as_ref()?).ok()
    }

    /// Puts a new sandbox's init under the watchdog. If this fails, the sandbox must get no job, and then ends by
    /// itself.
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

fn pid_limit_without_cgroup(
    mechanisms: &LimitMechanisms,
    most: u32,
    proc: &Path,
) -> Result<PidLimit> {
    let subject = "`limits.processes` cannot be enforced";
    let pid_limit = PidLimit::new(most, proc).map_err(|error| format!("{subject}: {error}"))?;
    Ok(pid_limit.ok_or_else(|| {
        let subject = format!("{subject}: root, before Linux 6.14,");
        mechanisms.refusal(&subject, Controller::Pids, "run as an ordinary user")
    })?)
}
