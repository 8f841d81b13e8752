//! Starts a program in a new sandbox. Confinement reads top to bottom in [`Enclosure::confine`].

use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use bulkhead_wire::proto::InitSetup;
use bulkhead_wire::text;
use rustix::io::Errno;
use rustix::process::{Pid, Resource, getrlimit, setrlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType};

use super::{Enclosure, Restraints, landlock, layout, root, seccomp, sys};
use crate::{Network, Occupant, Sandbox, SandboxError, Service};

/// The first program of a sandbox.
pub struct Launch<'a> {
    /// As the sandbox sees it.
    pub program: &'a Path,
    pub argv: Vec<Vec<u8>>,
    /// Its whole environment.
    pub env: &'a [Vec<u8>],
    /// Standard input, output and error, the only descriptors that it gets.
    pub stdio: [BorrowedFd<'a>; 3],
}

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
        if sandbox.occupant != Occupant::Service(Service::Files) {
            namespaces |= libc::CLONE_NEWPID;
        }
        let restraints = match sandbox.occupant {
            Occupant::Workload { .. } => &self.restraints,
            _ => &Restraints::NONE,
        };
        if let Some(child) = restraints.fork_into(namespaces).map_err(SandboxError::Fork)? {
            return Ok(child);
        }
        forked();
        let Err(error) = self.confine(sandbox, restraints).and_then(|setup| {
            confined(setup);
            launch.exec()
        });
        failed(error);
        sys::exit_now(125)
    }

    fn confine(
        &self,
        sandbox: &Sandbox,
        restraints: &Restraints,
    ) -> Result<InitSetup, SandboxError> {
        self.join(sandbox.network).map_err(SandboxError::Network)?;
        if let Occupant::Workload { .. } = sandbox.occupant {
            // When memory runs out, the kernel is to kill the agent's code before a service or one of
            // the operator's programs. It fails only if the operator's score is higher already.
            let _ = std::fs::write("/proc/self/oom_score_adj", "500");
        }
        let tmp = self.tmp(if let Network::Box(number) = sandbox.network { number } else { 0 });
        let layout = layout::lay_out(sandbox, &tmp);
        // Scaffolds must be open to their occupant whatever the operator's umask.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        restraints.before_root(&tmp)?;
        root::enter(&layout, self.stage())?;
        restraints.after_root()?;
        drop_privileges(&sandbox.occupant).map_err(SandboxError::DropPrivileges)?;
        let setup = landlock::restrict(sandbox, &layout, self.landlock)?;
        seccomp::restrict(sandbox)?;
        Ok(setup)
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

impl Launch<'_> {
    fn exec(&self) -> Result<Infallible, SandboxError> {
        sys::reset_signals(0);
        let descriptors: Vec<_> = (0..).zip(self.stdio).collect();
        sys::exec(&text::bytes(self.program), &self.argv, self.env, &descriptors, || ())
            .map_err(|source| SandboxError::Exec { path: self.program.into(), source })
    }
}

fn drop_privileges(occupant: &Occupant) -> io::Result<()> {
    rustix::process::setsid()?;
    if let Occupant::Service(_) = occupant {
        // A core file would put secrets and file contents on disk.
        setrlimit(Resource::Core, rustix::process::Rlimit { current: Some(0), maximum: Some(0) })?;
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files)?;
    }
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
