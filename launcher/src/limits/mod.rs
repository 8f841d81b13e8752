//! Enforces `[limits]` on the workloads, and never on a service: by a cgroup where one is delegated,
//! and otherwise by the best means that there is.
//!
//! The launcher chooses the [`Means`] and owns the cgroup. In the box, the [`Warden`] applies them.

mod cgroup;
mod warden;
mod watchdog;

use bulkhead_config::{Bytes, Cpus, Limits};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::Result;
use cgroup::{Cgroup, Controller};
pub(crate) use warden::Warden;

/// Must be dropped after the box has stopped.
pub(crate) struct Means {
    limits: Limits,
    /// Or why there is none.
    cgroup: std::result::Result<Cgroup, String>,
    affinity: Option<CpuSet>,
}

impl Means {
    pub fn choose(limits: Limits) -> Result<Self> {
        let mut means = Self { limits, cgroup: cgroup_for(&limits), affinity: None };
        if let Some(cpus) = limits.cpus.filter(|_| !means.has(Controller::Cpu)) {
            means.affinity = Some(means.choose_cpus(cpus)?);
        }
        Ok(means)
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
        // So that boxes side by side do not all take the first cpus.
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
pub(crate) fn try_cgroup() -> std::result::Result<Vec<&'static str>, String> {
    let (memory, processes, cpus) = (Some(Bytes(1 << 30)), Some(64), Some(Cpus(1000)));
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
