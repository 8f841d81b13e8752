//! What `taskset`, `chrt`, `ionice` and `setarch` set, and a child inherits.
#![allow(unsafe_code)]

use bulkhead_proto::v1::inheritance::Scheduling;
use libc::{SYS_ioprio_get, SYS_ioprio_set, SYS_personality, syscall};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const IOPRIO_WHO_PROCESS: libc::c_int = 1;
const QUERY_PERSONALITY: u32 = u32::MAX;

pub fn current() -> Scheduling {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let cpus = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).map(|cpu| cpu as u32);
    // SAFETY: none of these calls takes a pointer.
    unsafe {
        Scheduling {
            cpus: cpus.collect(),
            policy: libc::sched_getscheduler(0),
            io_priority: syscall(SYS_ioprio_get, IOPRIO_WHO_PROCESS, 0) as i32,
            personality: syscall(SYS_personality, QUERY_PERSONALITY) as u32,
        }
    }
}

/// Whatever the kernel or the box's limits refuse stays as it is.
pub fn apply(scheduling: &Scheduling) {
    let mut allowed = CpuSet::new();
    let cpus = scheduling.cpus.iter().map(|cpu| *cpu as usize);
    cpus.filter(|cpu| *cpu < CpuSet::MAX_CPU).for_each(|cpu| allowed.set(cpu));
    // Under a limit on cpus the filter refuses this.
    let _ = sched_setaffinity(None, &allowed);
    // SAFETY: all zeroes is a valid `sched_param`, which the kernel only reads. The personality takes effect at the
    // exec that follows.
    unsafe {
        libc::sched_setscheduler(0, scheduling.policy, &std::mem::zeroed());
        syscall(SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, scheduling.io_priority);
        syscall(SYS_personality, scheduling.personality);
    }
}
