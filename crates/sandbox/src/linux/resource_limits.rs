//! The limits that each workload's sandbox is put under before its first program runs.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use rustix::mount::{MountFlags, mount_remount};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::{PidLimit, seccomp, sys};
use crate::SandboxError;

#[derive(Debug)]
pub struct ResourceLimits {
    /// The `cgroup.procs` of the workloads' cgroup.
    pub cgroup: Option<File>,
    /// The box's memory in bytes. Its temporary folders are too small to use it all, so that a
    /// full one fails a write and kills nothing.
    pub memory: Option<u64>,
    pub cpus: Option<Box<CpuSet>>,
    pub pid_limit: Option<PidLimit>,
}

impl ResourceLimits {
    /// No limits. Applying this makes no system call.
    pub(super) const NONE: Self = Self { cgroup: None, memory: None, cpus: None, pid_limit: None };

    /// As [`sys::fork_into`].
    pub(super) fn fork_into(&self, namespaces: libc::c_int) -> io::Result<Option<Pid>> {
        match &self.pid_limit {
            Some(pid_limit) => pid_limit.fork_into(namespaces),
            None => sys::fork_into(namespaces),
        }
    }

    /// `tmp` is what the sandbox will see as `/tmp`.
    pub(super) fn before_root(&self, tmp: &Path) -> Result<(), SandboxError> {
        if let Some(mut members) = self.cgroup.as_ref() {
            members.write_all(b"0").map_err(SandboxError::Limit)?;
        }
        if let Some(cpus) = &self.cpus {
            sched_setaffinity(None, cpus).map_err(|errno| SandboxError::Limit(errno.into()))?;
            seccomp::freeze_affinity()?;
        }
        if let Some(memory) = self.memory {
            resize(tmp, memory / 2)?;
        }
        Ok(())
    }

    /// Applies the limits that need the new root. The process may have lost the right to mount afterwards.
    pub(super) fn after_root(&self) -> Result<(), SandboxError> {
        if let Some(memory) = self.memory {
            resize("/dev/shm".as_ref(), memory / 4)?;
        }
        if let Some(pid_limit) = &self.pid_limit {
            pid_limit.join().map_err(SandboxError::Limit)?;
        }
        Ok(())
    }
}

fn resize(tmpfs: &Path, bytes: u64) -> Result<(), SandboxError> {
    // An empty file takes memory too. One for each page is the kernel's own proportion.
    let options = format!("size={bytes},nr_inodes={}", bytes / 4096);
    mount_remount(tmpfs, MountFlags::NOSUID | MountFlags::NODEV, options)
        .map_err(SandboxError::mount(tmpfs))
}
