//! System call filters. A service may make only the calls listed for it. A workload runs programs
//! that nobody can predict, so it may make all but those listed.

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;

use bulkhead_service_spec::{NetworkAccess, Privileges, Syscalls};
use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, apply_filter, sock_filter,
};

use super::RefusedCalls;
use crate::{Sandbox, SandboxKind};

type Rules = BTreeMap<c_long, Vec<SeccompRule>>;
type Result<T> = std::result::Result<T, seccompiler::Error>;

pub(super) const NEW_NAMESPACES: c_int = CLONE_NEWUSER
    | CLONE_NEWNS
    | CLONE_NEWPID
    | CLONE_NEWNET
    | CLONE_NEWIPC
    | CLONE_NEWUTS
    | CLONE_NEWCGROUP;

macro_rules! with_names {
    ($($call:ident,)*) => { &[$(($call, stringify!($call))),*] };
}

#[rustfmt::skip]
const WORKLOAD_REFUSED: &[(c_long, &str)] = with_names![
    // Changing what the sandbox sees.
    SYS_mount, SYS_umount2, SYS_pivot_root, SYS_chroot, SYS_setns, SYS_open_tree, SYS_move_mount,
    SYS_fsopen, SYS_fsconfig, SYS_fsmount, SYS_fspick, SYS_mount_setattr, SYS_open_by_handle_at,
    // The operator's session keyring is inherited, and no namespace covers it.
    SYS_add_key, SYS_request_key, SYS_keyctl,
    // Its operations, opening a socket of any family among them, do not pass this filter.
    SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register,
    // It could rewrite a program's arguments while init is reading them.
    SYS_process_vm_writev,
    // Large parts of the kernel that an agent has no use for.
    SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_fanotify_init, SYS_syslog, SYS_acct,
    SYS_quotactl, SYS_swapon, SYS_swapoff, SYS_reboot, SYS_kexec_load, SYS_kexec_file_load,
    SYS_init_module, SYS_finit_module, SYS_delete_module,
];

#[rustfmt::skip]
const EVERY_SERVICE: &[c_long] = &[
    // The filter is installed before the service's own exec, and the loader then finds libraries.
    SYS_execve, SYS_close_range, SYS_openat, SYS_faccessat, SYS_faccessat2, SYS_readlinkat,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_getcwd,
    // Memory.
    SYS_brk, SYS_mmap, SYS_mremap, SYS_munmap, SYS_mprotect, SYS_madvise,
    // Threads, signals and time.
    SYS_futex, SYS_set_robust_list, SYS_set_tid_address, SYS_rseq, SYS_sched_yield,
    SYS_sched_getaffinity, SYS_prctl, SYS_getpid, SYS_gettid,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
    SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep, SYS_exit, SYS_exit_group,
    // The C library makes this call only where the clock cannot be read without one, as in some virtual machines.
    SYS_gettimeofday,
    // Identity and randomness.
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_uname, SYS_getrandom,
    // Descriptors that it already holds.
    SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_lseek, SYS_close, SYS_dup,
    SYS_dup3, SYS_pipe2, SYS_eventfd2, SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl,
    SYS_epoll_pwait,
    // The bus and channels.
    SYS_socketpair, SYS_connect, SYS_sendmsg, SYS_sendto, SYS_recvmsg, SYS_recvfrom, SYS_shutdown,
    SYS_getsockopt, SYS_setsockopt, SYS_getsockname, SYS_getpeername,
];

#[rustfmt::skip]
const STORES_FILES: &[c_long] = &[
    SYS_pwrite64, SYS_fsync, SYS_fdatasync, SYS_ftruncate, SYS_fallocate, SYS_flock, SYS_getdents64,
    SYS_mkdirat, SYS_unlinkat, SYS_renameat, SYS_renameat2, SYS_linkat, SYS_fchmod, SYS_fchmodat,
    SYS_statfs, SYS_fstatfs,
];

#[rustfmt::skip]
const SERVES_FILES: &[c_long] = &[
    // Whatever a caller can do to a file.
    SYS_openat2, SYS_symlinkat, SYS_mknodat, SYS_utimensat,
    SYS_umask, SYS_pwritev, SYS_pwritev2,
    SYS_getxattr, SYS_listxattr, SYS_setxattr, SYS_removexattr, SYS_lremovexattr,
    // Saving a file before it is changed, as a reflink where that can be done.
    SYS_copy_file_range,
    // Seeing edits made outside the box.
    SYS_inotify_init1, SYS_inotify_add_watch, SYS_inotify_rm_watch,
];

#[rustfmt::skip]
const RUNTIMES: &[c_long] = &[
    // Looking at the machine and at itself.
    SYS_sysinfo, SYS_getppid, SYS_getpgid, SYS_getrusage, SYS_times, SYS_capget, SYS_getgroups, SYS_getcpu,
    SYS_clock_getres, SYS_sched_getparam, SYS_sched_getscheduler, SYS_getpriority,
    SYS_chdir, SYS_fchdir, SYS_umask,
    // Other ways to wait, to accept and to manage memory.
    SYS_pselect6, SYS_epoll_pwait2, SYS_timerfd_create, SYS_timerfd_settime, SYS_rt_sigtimedwait,
    SYS_rt_sigsuspend, SYS_listen, SYS_accept, SYS_recvmmsg, SYS_membarrier, SYS_mincore, SYS_memfd_create,
];

/// Older variants of the calls above, which the C library still uses on x86-64.
#[cfg(target_arch = "x86_64")]
mod legacy {
    use libc::*;
    pub const EVERY_SERVICE: &[c_long] = &[
        SYS_arch_prctl,
        SYS_access,
        SYS_open,
        SYS_stat,
        SYS_lstat,
        SYS_readlink,
        SYS_poll,
        SYS_epoll_wait,
        SYS_pipe,
        SYS_dup2,
    ];
    pub const STORES_FILES: &[c_long] =
        &[SYS_mkdir, SYS_rmdir, SYS_unlink, SYS_rename, SYS_link, SYS_chmod];
    pub const RUNTIMES: &[c_long] = &[SYS_select, SYS_epoll_create, SYS_time];
    pub const DISPLACES: &[c_long] = &[SYS_rmdir, SYS_rename];
}
#[cfg(not(target_arch = "x86_64"))]
mod legacy {
    pub const EVERY_SERVICE: &[libc::c_long] = &[];
    pub const STORES_FILES: &[libc::c_long] = &[];
    pub const RUNTIMES: &[libc::c_long] = &[];
    pub const DISPLACES: &[libc::c_long] = &[];
}

pub(super) fn restrict(sandbox: &Sandbox) -> Result<()> {
    match &sandbox.kind {
        SandboxKind::Workload { .. } => {
            apply_filter(&absent_calls())?;
            install(workload_refusals()?, SeccompAction::Allow, SeccompAction::Errno(EPERM as u32))
        }
        // "Not implemented" makes a library fall back to an older call where it has one.
        SandboxKind::Service(privileges) => install(
            service_calls(privileges, sandbox)?,
            SeccompAction::Errno(ENOSYS as u32),
            SeccompAction::Allow,
        ),
    }
}

/// Restricts a workload in the same way, and has each refusal reported. Returns `None` where the kernel reports none.
pub(super) fn restrict_and_report(sandbox: &Sandbox) -> Result<Option<RefusedCalls>> {
    apply_filter(&absent_calls())?;
    let mut rules = workload_refusals()?;
    // Once init had gone, a listener of the workload's own could let the refused calls go on.
    let listens = SECCOMP_FILTER_FLAG_NEW_LISTENER;
    let listens = condition(1, SeccompCmpOp::MaskedEq(listens), listens as c_int)?;
    let filters = condition(0, SeccompCmpOp::Eq, SECCOMP_SET_MODE_FILTER as c_int)?;
    rules.insert(SYS_seccomp, vec![SeccompRule::new(vec![filters, listens])?]);
    // Tracing is reported and not refused. Init cannot wait for itself, and is known by an option that it sets.
    let mut tracing = any_of(0, &[PTRACE_TRACEME as c_int, PTRACE_ATTACH as c_int])?;
    tracing.push(SeccompRule::new(vec![
        condition(0, SeccompCmpOp::Eq, PTRACE_SEIZE as c_int)?,
        condition(3, SeccompCmpOp::MaskedEq(PTRACE_O_EXITKILL as u64), 0)?,
    ])?);
    rules.insert(SYS_ptrace, tracing);
    if sandbox.reports_displacements {
        rules.extend(unconditional(&[&[SYS_renameat, SYS_renameat2], legacy::DISPLACES]));
        // Init removes a folder by its absolute path and `ABS`, and so does not wait for itself.
        let removes_a_folder = SeccompRule::new(vec![
            condition(2, SeccompCmpOp::Eq, AT_REMOVEDIR)?,
            condition(0, SeccompCmpOp::Ne, rustix::fs::ABS.as_raw_fd())?,
        ])?;
        rules.insert(SYS_unlinkat, vec![removes_a_folder]);
    }

    // seccompiler has no name for this verdict, so it takes the place of another.
    let mut filter = compile(rules, SeccompAction::Allow, SeccompAction::Trap)?;
    for step in &mut filter {
        if u32::from(step.code) == BPF_RET | BPF_K && step.k == SECCOMP_RET_TRAP {
            step.k = SECCOMP_RET_USER_NOTIF;
        }
    }
    let reports = RefusedCalls::install(&filter).ok();
    if reports.is_none() {
        install(workload_refusals()?, SeccompAction::Allow, SeccompAction::Errno(EPERM as u32))?;
    }
    Ok(reports)
}

/// The name of a call that a workload is refused whatever its arguments.
pub(super) fn name_of(number: c_long) -> &'static str {
    let named = WORKLOAD_REFUSED.iter().find(|(call, _)| *call == number);
    named.and_then(|(_, name)| name.strip_prefix("SYS_")).unwrap_or_default()
}

/// Keeps a workload on the cpus that it has now.
pub(super) fn freeze_affinity() -> Result<()> {
    let rules = unconditional(&[&[SYS_sched_setaffinity]]);
    install(rules, SeccompAction::Allow, SeccompAction::Errno(EPERM as u32))
}

/// Refuses untraced children to a command that has a tracer and no sandbox, since they could run programs undecided.
pub(super) fn keep_children_traced() -> Result<()> {
    apply_filter(&absent_calls())?;
    let rules = Rules::from([(SYS_clone, vec![has_flag(CLONE_UNTRACED)?])]);
    install(rules, SeccompAction::Allow, SeccompAction::Errno(EPERM as u32))
}

/// What a workload in the host's namespaces may open.
pub(super) struct Sockets {
    pub unix: bool,
    pub tcp: bool,
    pub listens: bool,
    /// UDP, and every other protocol of the internet.
    pub other_protocols: bool,
}

/// Restricts a workload that has no namespace between it and the host's sockets and IPC objects.
pub(super) fn restrict_on_the_host(sockets: &Sockets) -> Result<()> {
    #[rustfmt::skip]
    const SHARED_WITH_THE_HOST: &[c_long] = &[
        SYS_shmget, SYS_shmat, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl,
        SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open, SYS_mq_unlink,
    ];
    let mut rules = unconditional(&[SHARED_WITH_THE_HOST]);
    // A limit set on another process of the user can end or cripple it.
    rules.insert(SYS_prlimit64, vec![SeccompRule::new(vec![condition(0, SeccompCmpOp::Ne, 0)?])?]);
    if !sockets.unix {
        // One of a pair of datagram sockets can still send to any that has a name. The number of that
        // kind, and of the raw kind that stands for it, has this bit.
        let datagram = condition(1, SeccompCmpOp::MaskedEq(2), 2)?;
        rules.insert(SYS_socketpair, vec![SeccompRule::new(vec![datagram])?]);
    }
    let mut refused = any_of(0, if sockets.unix { &[] } else { &[AF_UNIX] })?;
    if !sockets.other_protocols {
        for family in [AF_INET, AF_INET6] {
            let of_family = |more: Vec<SeccompCondition>| -> Result<SeccompRule> {
                let family = condition(0, SeccompCmpOp::Eq, family)?;
                Ok(SeccompRule::new([vec![family], more].concat())?)
            };
            if !sockets.tcp {
                refused.push(of_family(Vec::new())?);
            }
            // The number of every kind but a stream has one of these bits.
            for bit in [2, 4, 8] {
                refused.push(of_family(vec![condition(
                    1,
                    SeccompCmpOp::MaskedEq(bit),
                    bit as c_int,
                )?])?);
            }
            // Landlock knows no stream but TCP.
            let other = [0, IPPROTO_TCP].map(|known| condition(2, SeccompCmpOp::Ne, known));
            refused.push(of_family(other.into_iter().collect::<Result<_>>()?)?);
        }
        // Nor does it see a connection that sending makes, or a port that listening picks.
        let fast_open = SeccompCmpOp::MaskedEq(MSG_FASTOPEN as u64);
        for (call, flags) in [(SYS_sendto, 3), (SYS_sendmsg, 2), (SYS_sendmmsg, 3)] {
            let opens = condition(flags, fast_open.clone(), MSG_FASTOPEN)?;
            rules.insert(call, vec![SeccompRule::new(vec![opens])?]);
        }
        if sockets.tcp && !sockets.listens {
            rules.insert(SYS_listen, Vec::new());
        }
    }
    // An empty list would match every call.
    if !refused.is_empty() {
        rules.insert(SYS_socket, refused);
    }
    install(rules, SeccompAction::Allow, SeccompAction::Errno(EACCES as u32))
}

fn workload_refusals() -> Result<Rules> {
    let mut rules: Rules = WORKLOAD_REFUSED.iter().map(|(call, _)| (*call, Vec::new())).collect();
    let with_any = |flags: c_int| -> Result<_> {
        (0..c_int::BITS)
            .map(|bit| 1 << bit)
            .filter(|flag| flags & flag != 0)
            .map(has_flag)
            .collect()
    };
    // A new user namespace brings capabilities back, and every other kind needs those.
    rules.insert(SYS_unshare, with_any(NEW_NAMESPACES)?);
    // An untraced child could run programs undecided.
    rules.insert(SYS_clone, with_any(NEW_NAMESPACES | CLONE_UNTRACED)?);
    // These push input into a terminal, as if the operator had typed it.
    rules.insert(SYS_ioctl, any_of(1, &[TIOCSTI as c_int, TIOCLINUX as c_int])?);
    // Other families, such as vsock, are not all confined by a network namespace.
    let other_family = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK]
        .map(|family| condition(0, SeccompCmpOp::Ne, family))
        .into_iter()
        .collect::<Result<_>>()?;
    rules.insert(SYS_socket, vec![SeccompRule::new(other_family)?]);
    Ok(rules)
}

fn members(group: Syscalls) -> &'static [&'static [c_long]] {
    match group {
        Syscalls::Accept => &[&[SYS_accept4]],
        Syscalls::Listen => &[&[SYS_bind, SYS_listen, SYS_accept]],
        Syscalls::ListFolders => &[&[SYS_getdents64]],
        // The resolver binds a netlink socket, and sends its queries in pairs.
        Syscalls::ResolveNames => &[&[SYS_bind, SYS_sendmmsg]],
        Syscalls::ServeFiles => &[SERVES_FILES],
        Syscalls::StoreFiles => &[STORES_FILES, legacy::STORES_FILES],
        Syscalls::SyncOpenFiles => &[&[SYS_fdatasync, SYS_ftruncate]],
    }
}

fn service_calls(privileges: &Privileges, sandbox: &Sandbox) -> Result<Rules> {
    let mut rules = unconditional(&[EVERY_SERVICE, legacy::EVERY_SERVICE]);
    for group in privileges.syscalls {
        rules.extend(unconditional(members(*group)));
    }
    if privileges.network == NetworkAccess::HandedSockets {
        // The sockets that it is handed are the host's. Either of these could point one elsewhere.
        rules.remove(&SYS_connect);
        for (call, flags) in [(SYS_sendto, 3), (SYS_sendmsg, 2)] {
            let does_not_open = condition(flags, SeccompCmpOp::MaskedEq(MSG_FASTOPEN as u64), 0)?;
            rules.insert(call, vec![SeccompRule::new(vec![does_not_open])?]);
        }
    }
    if let Some(child) = sandbox.child {
        rules.insert(SYS_wait4, Vec::new());
        rules.insert(SYS_kill, any_of(0, &[child])?);
    }
    if sandbox.has_a_runtime {
        rules.extend(unconditional(&[
            RUNTIMES,
            legacy::RUNTIMES,
            STORES_FILES,
            legacy::STORES_FILES,
        ]));
    }
    rules.extend(calls_on_itself()?);
    // Threads, but no processes.
    rules.insert(SYS_clone, vec![has_flag(CLONE_THREAD)?]);
    rules.insert(SYS_ioctl, any_of(1, &[FIONBIO as c_int, FIONREAD as c_int, FIOCLEX as c_int])?);
    let mut families = vec![AF_UNIX];
    if matches!(privileges.network, NetworkAccess::BoxLoopback | NetworkAccess::Host) {
        families.extend([AF_INET, AF_INET6]);
    }
    if privileges.syscalls.contains(&Syscalls::ResolveNames) {
        families.push(AF_NETLINK);
    }
    rules.insert(SYS_socket, any_of(0, &families)?);
    Ok(rules)
}

/// The calls that could act on another process. The files service shares its pids with the whole box,
/// and a service without namespaces shares them with the host. A call that only reads a process's
/// scheduling, group or capabilities is not narrowed, since runtimes make those for each thread.
fn calls_on_itself() -> Result<Rules> {
    /// The libc crate lacks this number.
    const F_SETOWN_EX: c_int = 15;
    // A service starts no process, and an exec keeps the pid.
    let own = rustix::process::getpid().as_raw_nonzero().get();
    // The owner of a descriptor is sent a signal of the caller's choice.
    let sets_no_owner =
        [F_SETOWN, F_SETOWN_EX].map(|command| condition(1, SeccompCmpOp::Ne, command));
    Ok(Rules::from([
        (SYS_prlimit64, any_of(0, &[0, own])?),
        (SYS_tgkill, any_of(0, &[own])?),
        (SYS_fcntl, vec![SeccompRule::new(sets_no_owner.into_iter().collect::<Result<_>>()?)?]),
    ]))
}

/// Answers "not implemented" to `clone3`, whose flags a filter cannot read, so that callers fall back
/// to `clone`; and to the x32 calls, which would pass a list of refusals under other numbers.
fn absent_calls() -> BpfProgram {
    const X32_BIT: u32 = 0x4000_0000;
    let step = |code: u32, k: u32, jt: u8| sock_filter { code: code as u16, jt, jf: 0, k };
    vec![
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JGE | BPF_K, X32_BIT, 2),
        step(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone3 as u32, 1),
        step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0),
        step(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS as u32, 0),
    ]
}

fn install(rules: Rules, otherwise: SeccompAction, on_match: SeccompAction) -> Result<()> {
    apply_filter(&compile(rules, otherwise, on_match)?)
}

fn compile(rules: Rules, otherwise: SeccompAction, on_match: SeccompAction) -> Result<BpfProgram> {
    // The filter kills a process that makes a call of another architecture.
    let filter =
        SeccompFilter::new(rules, otherwise, on_match, std::env::consts::ARCH.try_into()?)?;
    Ok(BpfProgram::try_from(filter)?)
}

fn unconditional(lists: &[&[c_long]]) -> Rules {
    lists.iter().copied().flatten().map(|call| (*call, Vec::new())).collect()
}

fn has_flag(flag: c_int) -> Result<SeccompRule> {
    Ok(SeccompRule::new(vec![condition(0, SeccompCmpOp::MaskedEq(flag as u64), flag)?])?)
}

fn any_of(argument: u8, values: &[c_int]) -> Result<Vec<SeccompRule>> {
    let rule =
        |value: &c_int| Ok(SeccompRule::new(vec![condition(argument, SeccompCmpOp::Eq, *value)?])?);
    values.iter().map(rule).collect()
}

/// Compares the low 32 bits, which are all that the kernel reads of these arguments.
fn condition(argument: u8, operator: SeccompCmpOp, value: c_int) -> Result<SeccompCondition> {
    Ok(SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, (value as u32).into())?)
}
