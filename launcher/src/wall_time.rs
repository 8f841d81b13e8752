//! `[limits] wall_time`, the one limit that needs nothing of the kernel.

use bulkhead_config::Limits;
use bulkhead_sandbox::Backend;
use humantime::format_duration;

use crate::Result;

/// The exit status when it ends, as for `timeout`.
pub(crate) const OUT_OF_TIME: u8 = 124;

pub(crate) fn check_no_other_is_needed(limits: &Limits, backend: Backend) -> Result<()> {
    let set = [
        ("memory", limits.memory.is_some()),
        ("processes", limits.processes.is_some()),
        ("cpus", limits.cpus.is_some()),
    ];
    match set.into_iter().find(|(_, is_set)| *is_set && backend.is_in_place()) {
        Some((key, _)) => Err(format!(
            "`limits.{key}` cannot be enforced without Linux's namespaces\n  fix: remove it"
        )
        .into()),
        None => Ok(()),
    }
}

/// The start-up report's line on limits. `others` are the other limits, each with its mechanism.
pub(crate) fn report(limits: &Limits, others: &[String]) -> Option<String> {
    let own = limits.wall_time.map(|time| format!("wall_time {} (timer)", format_duration(time)));
    let all: Vec<_> = others.iter().cloned().chain(own).collect();
    (!all.is_empty()).then(|| format!("bulkhead: limits: {}", all.join(" · ")))
}

/// The error for the operator once the wall time has ended.
pub(crate) fn ended(limits: &Limits) -> String {
    let time = format_duration(limits.wall_time.unwrap_or_default());
    format!(
        "the box has used its wall time of {time}, so it has stopped\n  fix: raise `limits.wall_time`"
    )
}
