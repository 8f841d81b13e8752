//! From what was tried and what the host says, to one check for each need and its fix.

use bulkhead_sandbox::linux::trial::{Namespace, Outcome};

use super::facts::{APPARMOR_RESTRICTION, Facts, PTRACE_SCOPE, UNPRIVILEGED_CLONE};
use super::trials::{Landlock, Trials, limit_on};
use super::{Check, Fix, Status, fixes};

/// Of each kind, for one user. A box takes a few for each sandbox in it.
const ENOUGH_NAMESPACES: u64 = 16384;

type Verdict = (Status, String, Option<Fix>);

pub(super) fn diagnose(facts: &Facts, trials: &Trials) -> Vec<Check> {
    let check = |name, (status, finding, fix): Verdict| Check { name, status, finding, fix };
    let mut checks = vec![
        check("programs", programs(facts)),
        check("bash", bash(facts)),
        check("namespaces", namespaces(facts, trials)),
        check("apparmor", apparmor(facts, trials)),
        check("proc", proc(facts, trials.proc.as_ref())),
        check("landlock", landlock(facts, &trials.landlock)),
        check("seccomp", seccomp(facts, &trials.seccomp)),
        check("ptrace", ptrace(facts, &trials.ptrace)),
        check("fuse", unless_portable(fuse(facts, trials), trials)),
        check("nftables", nftables(facts, trials.nftables.as_ref())),
        check("cgroup", cgroup(facts, trials)),
    ];
    let explained = checks.iter().any(|check| check.status == Status::Failure);
    checks.push(Check::of_the_box(&trials.whole_box, explained));
    checks
}

fn ok(finding: impl Into<String>) -> Verdict {
    (Status::Ok, finding.into(), None)
}

fn warning(finding: impl Into<String>, fix: Fix) -> Verdict {
    (Status::Warning, finding.into(), Some(fix))
}

fn failure(finding: impl Into<String>, fix: Fix) -> Verdict {
    (Status::Failure, finding.into(), Some(fix))
}

fn skipped() -> Verdict {
    (Status::Skipped, "it needs namespaces".into(), None)
}

fn programs(facts: &Facts) -> Verdict {
    let folder = facts.launcher.parent().unwrap_or(&facts.launcher).display();
    let names = facts.missing_programs.iter().filter_map(|path| path.file_name()?.to_str());
    match names.collect::<Vec<_>>().join(", ").as_str() {
        "" => ok(format!("all are in {folder}")),
        names => {
            failure(format!("missing from {folder}, or cannot run: {names}"), fixes::programs())
        }
    }
}

fn bash(facts: &Facts) -> Verdict {
    match &facts.bash {
        Some(path) => ok(path.display().to_string()),
        None => failure("it is in no system folder", fixes::bash(facts)),
    }
}

fn namespaces(facts: &Facts, trials: &Trials) -> Verdict {
    let Err((kind, error)) = &trials.namespaces else {
        return ok("user, pid, mount, IPC and network");
    };
    let (name, option) = match kind {
        Namespace::User => ("user", "CONFIG_USER_NS"),
        Namespace::Pid => ("pid", "CONFIG_PID_NS"),
        Namespace::Mount => ("mount", "CONFIG_TMPFS"),
        Namespace::Ipc => ("IPC", "CONFIG_IPC_NS"),
        Namespace::Network => ("network", "CONFIG_NET_NS"),
    };
    let (cause, fix) = if error.raw_os_error() == Some(libc::ENOSPC) {
        used_up(facts, limit_on(*kind))
    } else if clone_is_off(facts) {
        (format!("{UNPRIVILEGED_CLONE} is 0"), fixes::sysctl(facts, UNPRIVILEGED_CLONE, 1))
    } else if apparmor_refuses(facts, trials) {
        (error.to_string(), apparmor_fix(facts))
    } else if *kind == Namespace::User && facts.is_root && facts.lacks_setfcap {
        let fix = match facts.container {
            Some(engine) => fixes::container(facts, engine),
            None => Fix::new("Run Bulkhead as an ordinary user.", &[]),
        };
        ("root needs CAP_SETFCAP to enter one".into(), fix)
    } else {
        (error.to_string(), fixes::refused(facts, option))
    };
    failure(format!("no {name} namespace: {cause}"), fix)
}

fn used_up(facts: &Facts, limit: &str) -> (String, Fix) {
    let value = facts.sysctl(limit).unwrap_or(0);
    // A user namespace shows a limit of its own, and is held to those above it as well.
    if value >= i32::MAX as u64 {
        let advice = format!("Raise {limit} outside this sandbox or container.");
        return (format!("{limit} is used up further out"), Fix::new(advice, &[]));
    }
    let fix = fixes::sysctl(facts, limit, ENOUGH_NAMESPACES.max(2 * value));
    (format!("{limit} is {value}"), fix)
}

fn clone_is_off(facts: &Facts) -> bool {
    facts.sysctl(UNPRIVILEGED_CLONE) == Some(0) && (!facts.is_root || facts.container.is_some())
}

/// Ubuntu's restriction lets the namespace be made, and takes away the capabilities in it. So it
/// shows as a refusal of whichever step first needs one.
fn apparmor_refuses(facts: &Facts, trials: &Trials) -> bool {
    let Err((_, error)) = &trials.namespaces else { return false };
    // A profile that only names the process is the fix, so it is not the cause.
    let is_exempt =
        facts.apparmor_label.as_deref().is_some_and(|label| label.ends_with(" (unconfined)"));
    let is_restricted = facts.apparmor_restricts() && !is_exempt;
    match error.raw_os_error() {
        Some(libc::EPERM) => is_restricted,
        Some(libc::EACCES) => is_restricted || facts.enforced_profile().is_some(),
        _ => false,
    }
}

fn apparmor_fix(facts: &Facts) -> Fix {
    match (facts.container, facts.enforced_profile()) {
        (None, None) => fixes::apparmor(facts),
        _ => fixes::refused(facts, "CONFIG_USER_NS"),
    }
}

fn apparmor(facts: &Facts, trials: &Trials) -> Verdict {
    let label = facts.apparmor_label.as_deref();
    let label = label.map(|label| format!("; this process is `{label}`")).unwrap_or_default();
    match facts.apparmor_restricts() {
        true if apparmor_refuses(facts, trials) => {
            failure(format!("{APPARMOR_RESTRICTION} is 1{label}"), apparmor_fix(facts))
        }
        false if apparmor_refuses(facts, trials) => {
            failure(format!("a step was denied{label}"), apparmor_fix(facts))
        }
        true => ok(format!("it restricts user namespaces, and has not refused one{label}")),
        false if label.is_empty() => ok("not in use"),
        false => ok(format!("it has no general ban on user namespaces{label}")),
    }
}

fn proc(facts: &Facts, outcome: Option<&Outcome>) -> Verdict {
    let cause = match (outcome, facts.proc_covers.as_slice()) {
        (None, _) => return skipped(),
        (Some(Ok(())), _) => return ok("a new /proc can be mounted"),
        (Some(Err(error)), []) => error.to_string(),
        (Some(Err(_)), [only]) => format!("{only} is covered"),
        (Some(Err(_)), [first, more @ ..]) => {
            format!("{first} and {} more are covered", more.len())
        }
    };
    failure(format!("a new /proc cannot be mounted: {cause}"), fixes::covered_proc(facts))
}

fn landlock(facts: &Facts, landlock: &Landlock) -> Verdict {
    match landlock {
        Landlock::Works(abi) => ok(format!("ABI {abi}")),
        Landlock::TooOld(abi) if facts.landlock_cap.is_some_and(|cap| cap <= *abi) => failure(
            format!("ABI 2 is needed, and BULKHEAD_LANDLOCK_ABI is {abi}"),
            fixes::unset("BULKHEAD_LANDLOCK_ABI"),
        ),
        Landlock::TooOld(0) => failure("the kernel offers none", fixes::landlock(facts)),
        Landlock::TooOld(abi) => {
            failure(format!("ABI 2 is needed, and the kernel has {abi}"), fixes::landlock(facts))
        }
        Landlock::Fails(error) => {
            failure(error.to_string(), fixes::refused(facts, "CONFIG_SECURITY_LANDLOCK"))
        }
    }
}

fn seccomp(facts: &Facts, outcome: &Outcome) -> Verdict {
    match outcome {
        Ok(()) => ok("a filter can be installed"),
        Err(error) => failure(error.to_string(), fixes::refused(facts, "CONFIG_SECCOMP_FILTER")),
    }
}

fn ptrace(facts: &Facts, outcome: &Outcome) -> Verdict {
    let Err(error) = outcome else { return ok("a process can trace its child") };
    let (cause, fix) = match facts.sysctl(PTRACE_SCOPE) {
        Some(2) => (format!("{PTRACE_SCOPE} is 2"), fixes::sysctl(facts, PTRACE_SCOPE, 1)),
        Some(3) => (format!("{PTRACE_SCOPE} is 3"), fixes::locked_ptrace(facts)),
        _ => (error.to_string(), fixes::refused(facts, "no security module that denies ptrace")),
    };
    failure(format!("a process cannot trace its child: {cause}"), fix)
}

/// A box that has worked without FUSE had the portable engine, which the operator must have chosen.
fn unless_portable((status, finding, mut fix): Verdict, trials: &Trials) -> Verdict {
    if status == Status::Failure && trials.whole_box.is_ok() {
        return (Status::Warning, format!("{finding}, so only the portable engine can run"), fix);
    }
    // Without namespaces no engine runs.
    if let Some(fix) = &mut fix
        && trials.namespaces.is_ok()
    {
        fix.advice += "\nIf you cannot, BULKHEAD_ENGINE=portable chooses an engine that needs no FUSE. \
            Its rules on files and programs bind only its shell, and not the agent itself.";
    }
    (status, finding, fix)
}

fn fuse(facts: &Facts, trials: &Trials) -> Verdict {
    let Err(error) = &trials.fuse_device else {
        return match &trials.fuse_mount {
            None => (Status::Skipped, "/dev/fuse opens, but a mount needs namespaces".into(), None),
            Some(Ok(())) => ok("/dev/fuse can be opened and mounted"),
            Some(Err(error)) => failure(
                format!("/dev/fuse opens, but cannot be mounted: {error}"),
                fixes::refused(facts, "CONFIG_FUSE_FS"),
            ),
        };
    };
    let absent = || match facts.container {
        Some(engine) => fixes::container(facts, engine),
        None => fixes::fuse_module(facts),
    };
    match (facts.fuse_mode, error.raw_os_error()) {
        (None, _) => failure("/dev/fuse is missing", absent()),
        (Some(mode), Some(libc::EACCES)) if mode & 0o006 != 0o006 => {
            failure(format!("/dev/fuse has mode {mode:04o}"), fixes::fuse_mode(facts))
        }
        (_, Some(libc::ENODEV | libc::ENXIO)) => {
            failure("the kernel has no driver for /dev/fuse", fixes::fuse_module(facts))
        }
        _ if facts.container.is_some() => failure(format!("/dev/fuse: {error}"), absent()),
        _ => failure(
            format!("/dev/fuse: {error}"),
            Fix::new("Allow the device. A systemd unit needs `DeviceAllow=/dev/fuse rw`.", &[]),
        ),
    }
}

fn nftables(facts: &Facts, outcome: Option<&Outcome>) -> Verdict {
    let effect = "a client that ignores the proxy variables reaches only some ports";
    match outcome {
        None => skipped(),
        Some(_) if facts.no_nftables => {
            warning(format!("switched off, so {effect}"), fixes::unset("BULKHEAD_NO_NFTABLES"))
        }
        Some(Ok(())) => ok("every port can be led to the gateway"),
        Some(Err(error)) => warning(format!("{error}, so {effect}"), fixes::nftables(facts)),
    }
}

fn cgroup(facts: &Facts, trials: &Trials) -> Verdict {
    match &trials.cgroup {
        Ok(missing) if missing.is_empty() => ok("cpu, memory and pids are delegated"),
        Ok(missing) => {
            warning(format!("not delegated: {}", missing.join(", ")), fixes::controllers(facts))
        }
        Err(why) if facts.no_cgroup => warning(why, fixes::unset("BULKHEAD_NO_CGROUP")),
        Err(why) => warning(format!("limits get no cgroup: {why}"), fixes::cgroup(facts)),
    }
}
