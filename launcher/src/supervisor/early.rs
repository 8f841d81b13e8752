//! Starts a service's program before its set-up is known, so that its sandbox is built while the policy loads.
//!
//! The sandbox is a guess. The program does nothing until it gets its set-up, and gets that only if the guess turns out
//! to be the very sandbox that the plan gives it.

use std::fs::File;

use bulkhead_sandbox::{Enclosure, Sandbox};
use bulkhead_service_spec::Service;
use rustix::process::Pid;

use super::process::{Launched, ProcessSpec, signal};
use crate::Result;
use crate::context::LaunchContext;
use crate::plan::Program;

#[derive(Default)]
pub(super) struct EarlyStarts(Vec<(Service, Sandbox, Launched)>);

impl EarlyStarts {
    pub fn add(
        &mut self,
        enclosure: &Enclosure,
        context: &LaunchContext<'_>,
        (service, mut sandbox): (Service, Sandbox),
        diagnostics: &File,
    ) -> Result<()> {
        // A replacement might not wait for its set-up.
        if !context.config.checkpoints.contains_key(service.name) {
            let program = Program::install(context, service, &mut sandbox);
            let launched = Launched::new(enclosure, &sandbox, &program, false, diagnostics)?;
            self.0.push((service, sandbox, launched));
        }
        Ok(())
    }

    /// The service's process, if it has one in the right sandbox. One in another sandbox is killed.
    pub fn take(&mut self, spec: &ProcessSpec) -> Option<Launched> {
        let place = self.0.iter().position(|(service, ..)| *service == spec.service)?;
        let (_, sandbox, launched) = self.0.remove(place);
        if sandbox != spec.sandbox {
            signal(launched.pid, libc::SIGKILL);
            return None;
        }
        Some(launched)
    }

    /// Forgets a process that has been reaped.
    pub fn forget(&mut self, pid: Pid) {
        self.0.retain(|(.., launched)| launched.pid != pid);
    }

    pub fn kill_all(&mut self) {
        self.0.drain(..).for_each(|(.., launched)| signal(launched.pid, libc::SIGKILL));
    }
}
