//! Enforces `[limits]` on the workloads, and never on a service. It uses a cgroup where one is delegated, and otherwise
//! the best mechanism that the host has.
//!
//! The launcher chooses the [`LimitMechanisms`] and owns the cgroup. In the box, the [`LimitEnforcer`] applies them.

mod cgroup;
mod enforcer;
mod watchdog;

use bulkhead_config::{Bytes, Cpus, Limits};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::Result;
use cgroup::{Cgroup, Controller};
pub(crate) use enforcer::LimitEnforcer;

/// How each limit is enforced on this host. It must be dropped only after the box has stopped.
pub(crate) struct LimitMechanisms {
    limits: Limits,
    /// The box's cgroup, or why there is none.
    cgroup: std::result::Result<Cgroup, String>,
    affinity: Option<CpuSet>,
}

impl LimitMechanisms {
    pub fn choose(limits: Limits) -> Result<Self> {
        let mut mechanisms = Self { limits, cgroup: cgroup_for(&limits), affinity: None };
        if let Some(cpus) = limits.cpus
            && !mechanisms.has(Controller::Cpu)
        {
            mechanisms.affinity = Some(mechanisms.choose_cpus(cpus)?);
        }
        Ok(mechanisms)
    }

    /// Removes the cgroup.
    pub fn release(self) {}

    fn has(&self, controller: Controller) -> bool {
        self.cgroup.as_ref().is_ok_and(|cgroup| cgroup.has(controller))
    }

    fn choose_cpus(&self, cpus: Cpus) -> Result<CpuSet> {
        let count = cpus.whole().ok_or_else(|| {
            let cause = format!("`limits.cpus` = {cpus} cannot be enforced: a fraction of a cpu");
            self.refusal(&cause, Controller::Cpu, "write a whole number")
        })?;
        let allowed = sched_getaffinity(None)?;
        let mut numbers: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
        // The choice starts at an arbitrary cpu, so that boxes side by side do not all take the first ones.
        let first = (std::process::id() as usize).checked_rem(numbers.len()).unwrap_or(0);
        numbers.rotate_left(first);
        let mut chosen = CpuSet::new();
        numbers.into_iter().take(count).for_each(|cpu| chosen.set(cpu));
        Ok(chosen)
    }

    fn refusal(&self, subject: &str, controller: Controller, other_fix: &str) -> String {
        let lack = match &self.cgroup {
            Ok(_) => format!("the {} controller is not delegated", controller.name()),
            Err(lack) => lack.clone(),
        };
        let manager = if rustix::process::geteuid().is_root() { "" } else { " --user" };
        format!(
            "{subject} needs a cgroup, and {lack}\n  fix: {other_fix}, or start the box with \
             `systemd-run{manager} --scope -p Delegate=yes bulkhead ...`"
        )
    }
}

/// Makes the cgroups of a box that has every limit, and removes them. Gives the names of the
/// controllers that are not delegated, or why none is.
///
/// A child cannot do this for its parent: a cgroup with two processes in it cannot be divided.
pub fn try_cgroup() -> std::result::Result<Vec<&'static str>, String> {
    let memory = Some(Bytes(1 << 30));
    let processes = Some(64);
    let cpus = Some(Cpus(1000));
    let cgroup = cgroup_for(&Limits { memory, processes, cpus, wall_time: None })?;
    let all = [Controller::Cpu, Controller::Memory, Controller::Pids].into_iter();
    Ok(all.filter(|controller| !cgroup.has(*controller)).map(Controller::name).collect())
}

fn cgroup_for(limits: &Limits) -> std::result::Result<Cgroup, String> {
    match crate::test_switch::read(crate::test_switch::NO_CGROUP) {
        Some(_) => Err("BULKHEAD_NO_CGROUP is set".into()),
        None => Cgroup::create(limits),
    }
}
