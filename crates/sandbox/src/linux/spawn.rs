//! Starts a program in a new sandbox. Confinement reads top to bottom in [`Enclosure::confine`].

use std::io;
use std::os::fd::AsFd;

use bulkhead_proto::v1::InitSetup;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use rustix::thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType, ThreadNameSpaceType};

use super::{
    Enclosure, Launch, RefusedCalls, ResourceLimits, landlock, layout, root, seccomp, sys,
};
use crate::{Network, Processes, Sandbox, SandboxError, SandboxKind};

impl Enclosure {
    /// Returns at once. In the child, `forked` runs first and `confined` just before the exec. If a
    /// step fails, `failed` runs and the child exits.
    pub fn spawn(
        &self,
        sandbox: &Sandbox,
        launch: &Launch<'_>,
        forked: impl FnOnce(),
        confined: impl FnOnce(InitSetup),
        failed: impl FnOnce(SandboxError),
    ) -> Result<Pid, SandboxError> {
        let mut namespaces = libc::CLONE_NEWNS | libc::CLONE_NEWIPC;
        // The files checkpoint must see every caller, so it stays above their pid namespaces.
        if !sandbox.sees_processes() {
            namespaces |= libc::CLONE_NEWPID;
        }
        let resource_limits = match sandbox.kind {
            SandboxKind::Workload { .. } => &self.resource_limits,
            _ => &ResourceLimits::NONE,
        };
        let child = match sandbox.processes {
            Processes::Joins(first) => fork_beside(first),
            _ => resource_limits.fork_into(namespaces),
        };
        if let Some(child) = child.map_err(SandboxError::Fork)? {
            return Ok(child);
        }
        forked();
        let report = |(setup, refused_calls)| {
            confined(setup);
            refused_calls
        };
        launch.exec_if(self.confine(sandbox, resource_limits).map(report), failed)
    }

    fn confine(
        &self,
        sandbox: &Sandbox,
        resource_limits: &ResourceLimits,
    ) -> Result<(InitSetup, Option<RefusedCalls>), SandboxError> {
        self.join(sandbox.network).map_err(SandboxError::Network)?;
        if let SandboxKind::Workload { .. } = sandbox.kind {
            // When memory runs out, the kernel is to kill the agent's code before a service or one of
            // the operator's programs. It fails only if the operator's score is higher already.
            let _ = std::fs::write("/proc/self/oom_score_adj", "500");
        }
        let network = if let Network::Box(number) = sandbox.network { number } else { 0 };
        let tmp = self.tmp(network);
        let mut layout = layout::lay_out(sandbox, &tmp);
        if sandbox.shares_memory {
            layout::share_memory(&mut layout, self.shared_memory(network));
        }
        // The sandbox must be able to enter its scaffold folders, whatever the operator's umask.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        resource_limits.before_root(&tmp)?;
        root::enter(&layout, self.runtime_dir())?;
        resource_limits.after_root()?;
        drop_privileges(&sandbox.kind).map_err(SandboxError::DropPrivileges)?;
        let setup = landlock::restrict(sandbox, &layout, self.landlock)?;
        if sandbox.explains_calls {
            return Ok((setup, seccomp::restrict_and_report(sandbox)?));
        }
        seccomp::restrict(sandbox)?;
        Ok((setup, None))
    }

    fn join(&self, network: Network) -> io::Result<()> {
        match network {
            Network::Host => Ok(()),
            Network::None => Ok(nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET)?),
            Network::Box(number) => {
                let namespace = self.networks.get(number).ok_or(Errno::NETDOWN)?;
                Ok(thread::move_into_link_name_space(
                    namespace.as_fd(),
                    Some(LinkNameSpaceType::Network),
                )?)
            }
        }
    }
}

/// Forks into the pid and IPC namespaces of `first`, and a new mount namespace. Gives `None` in the child.
fn fork_beside(first: Pid) -> io::Result<Option<Pid>> {
    let theirs = pidfd_open(first, PidfdFlags::empty())?;
    let ours = pidfd_open(getpid(), PidfdFlags::empty())?;
    thread::move_into_thread_name_spaces(theirs.as_fd(), ThreadNameSpaceType::PROCESS_ID)?;
    let child = sys::fork_into(libc::CLONE_NEWNS | libc::CLONE_NEWIPC);
    if let Ok(None) = child {
        // It fails only if `first` has ended, and the kernel then kills this process too.
        let _ = thread::move_into_thread_name_spaces(
            theirs.as_fd(),
            ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION,
        );
    } else {
        thread::move_into_thread_name_spaces(ours.as_fd(), ThreadNameSpaceType::PROCESS_ID)?;
    }
    child
}

fn drop_privileges(kind: &SandboxKind) -> io::Result<()> {
    crate::launch::detach(kind)?;
    // With an empty bounding set, not even uid 0 gets a capability back at exec.
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit))
        {
            // The kernel knows no further capability.
            Err(Errno::INVAL) => break,
            other => other?,
        }
    }
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    Ok(thread::set_no_new_privs(true)?)
}
