//! The diagnosis, for hosts that a test cannot make.

use std::io;

use bulkhead_sandbox::linux::trial::Namespace;

use super::diagnosis::diagnose;
use super::facts::{APPARMOR_RESTRICTION, Engine, Facts, PTRACE_SCOPE, UNPRIVILEGED_CLONE};
use super::trials::{Landlock, Trials};
use super::{Check, Status};

const DOCKER_FLAGS: &str = include_str!("../../../../deploy/docker.flags");

struct Host {
    facts: Facts,
    trials: Trials,
}

fn errno(number: i32) -> io::Error {
    io::Error::from_raw_os_error(number)
}

impl Host {
    fn good() -> Self {
        let facts = Facts {
            launcher: "/home/ada/.cargo/bin/bulkhead".into(),
            launcher_is_replaceable: true,
            bash: Some("/usr/bin/bash".into()),
            has_systemd: true,
            kernel: "6.8.0-31-generic".into(),
            fuse_mode: Some(0o666),
            ..Facts::default()
        };
        let trials = Trials {
            namespaces: Ok(()),
            proc: Some(Ok(())),
            landlock: Landlock::Works(4),
            seccomp: Ok(()),
            ptrace: Ok(()),
            fuse_device: Ok(()),
            fuse_mount: Some(Ok(())),
            nftables: Some(Ok(())),
            cgroup: Ok(Vec::new()),
            whole_box: Ok(()),
        };
        Self { facts, trials }
    }

    fn without(kind: Namespace, number: i32) -> Self {
        let mut host = Self::good();
        host.trials.namespaces = Err((kind, errno(number)));
        host.trials.proc = None;
        host.trials.fuse_mount = None;
        host.trials.nftables = None;
        host
    }

    fn restricted(mut self, label: &str) -> Self {
        self.facts.sysctls.insert(APPARMOR_RESTRICTION, 1);
        self.facts.apparmor_label = Some(label.into());
        self
    }

    fn check(&self, name: &str) -> Check {
        diagnose(&self.facts, &self.trials).into_iter().find(|check| check.name == name).unwrap()
    }

    /// The advice, then the commands.
    fn fix(&self, name: &str) -> String {
        let fix = self.check(name).fix.unwrap();
        [vec![fix.advice], fix.commands].concat().join("\n")
    }
}

#[test]
fn settings_that_stopped_nothing_are_not_blamed() {
    let mut host = Host::good().restricted("bulkhead (unconfined)");
    host.facts.sysctls.extend([(UNPRIVILEGED_CLONE, 0), (PTRACE_SCOPE, 3)]);
    host.facts.container = Some(Engine::Docker);
    for check in diagnose(&host.facts, &host.trials) {
        assert!(check.status == Status::Ok && check.fix.is_none(), "{check:?}");
    }
}

#[test]
fn ubuntu_gets_a_profile_for_its_path_whichever_step_is_refused() {
    for (kind, number) in [(Namespace::User, libc::EPERM), (Namespace::Mount, libc::EACCES)] {
        let host = Host::without(kind, number).restricted("unconfined");
        assert_eq!(host.check("apparmor").status, Status::Failure);
        assert_eq!(host.check("proc").status, Status::Skipped);
        assert_eq!(host.fix("namespaces"), host.fix("apparmor"));
        assert_eq!(
            host.check("apparmor").fix.unwrap().commands.join("\n"),
            r#"printf '%s\n' \
  'abi <abi/4.0>,' \
  'profile bulkhead-home-ada-cargo-bin "/home/ada/.cargo/bin/bulkhead" flags=(unconfined) {' \
  '  userns,' \
  '}' \
  | sudo tee /etc/apparmor.d/bulkhead-home-ada-cargo-bin
sudo apparmor_parser -r /etc/apparmor.d/bulkhead-home-ada-cargo-bin"#
        );
    }
}

#[test]
fn only_a_path_that_a_user_can_write_draws_the_caution() {
    let mut host = Host::without(Namespace::User, libc::EPERM).restricted("unconfined");
    assert!(host.fix("apparmor").contains("any program put there"));
    host.facts.launcher = "/usr/bin/bulkhead".into();
    host.facts.launcher_is_replaceable = false;
    let fix = host.fix("apparmor");
    assert!(!fix.contains("any program") && fix.contains("bulkhead /usr/{,local/}bin/"), "{fix}");
}

#[test]
fn apparmor_is_not_blamed_for_a_limit_or_once_its_profile_is_loaded() {
    let used_up = Host::without(Namespace::User, libc::ENOSPC).restricted("unconfined");
    let loaded = Host::without(Namespace::User, libc::EPERM).restricted("bulkhead (unconfined)");
    for host in [used_up, loaded] {
        assert_eq!(host.check("apparmor").status, Status::Ok);
        assert!(!host.fix("namespaces").contains("apparmor_parser"));
    }
}

#[test]
fn a_profile_that_holds_the_terminal_is_named() {
    let host = Host::without(Namespace::User, libc::EACCES).restricted("snap.editor (enforce)");
    assert!(host.fix("namespaces").contains("`snap.editor`"));
    let mut host = Host::without(Namespace::Mount, libc::EACCES);
    host.facts.apparmor_label = Some("held (enforce)".into());
    assert_eq!(host.check("apparmor").status, Status::Failure);
    assert!(host.fix("apparmor").contains("`held`"));
}

#[test]
fn docker_gets_the_shipped_flags_once_for_all_that_it_lacks() {
    let mut host = Host::without(Namespace::User, libc::EPERM);
    host.facts.container = Some(Engine::Docker);
    host.facts.fuse_mode = None;
    host.trials.fuse_device = Err(errno(libc::ENOENT));
    let fix = host.fix("namespaces");
    let flags = DOCKER_FLAGS.replace("deploy/", "bulkhead-");
    assert!(fix.contains("docker run") && flags.lines().all(|flag| fix.contains(flag)));
    assert_eq!(host.fix("fuse"), fix);

    let fix = host.restricted("docker-default (enforce)").fix("namespaces");
    assert!(fix.contains("sudo apparmor_parser -r /etc/apparmor.d/bulkhead\n"), "{fix}");
    assert!(fix.contains("apparmor=bulkhead ") && !fix.contains("apparmor=unconfined"), "{fix}");
}

#[test]
fn a_sysctl_is_set_with_sudo_without_it_or_outside_the_container() {
    let mut host = Host::without(Namespace::User, libc::EPERM);
    host.facts.sysctls.insert(UNPRIVILEGED_CLONE, 0);
    let set = "\nsudo sysctl -w kernel.unprivileged_userns_clone=1\n";
    assert!(host.fix("namespaces").contains(set));
    host.facts.container = Some(Engine::Podman);
    host.facts.is_root = true;
    assert!(host.fix("namespaces").contains(&format!("outside the container.{set}")));

    let mut host = Host::without(Namespace::Network, libc::ENOSPC);
    host.facts.is_root = true;
    host.facts.sysctls.insert("user.max_net_namespaces", 20_000);
    assert!(host.fix("namespaces").contains("\nsysctl -w user.max_net_namespaces=40000\n"));
}

#[test]
fn yama_can_be_lowered_from_two_and_needs_a_reboot_from_three() {
    let mut host = Host::good();
    host.trials.ptrace = Err(errno(libc::EPERM));
    host.facts.sysctls.insert(PTRACE_SCOPE, 2);
    assert!(host.fix("ptrace").contains("sudo sysctl -w kernel.yama.ptrace_scope=1"));
    host.facts.sysctls.insert(PTRACE_SCOPE, 3);
    assert!(host.fix("ptrace").contains("reboot") && !host.fix("ptrace").contains("sysctl -w"));
}

#[test]
fn landlock_needs_a_newer_kernel_or_a_place_among_the_modules() {
    let mut host = Host::good();
    host.trials.landlock = Landlock::TooOld(0);
    host.facts.modules = Some("capability,yama".into());
    assert!(host.fix("landlock").contains("`lsm=landlock,capability,yama`"));
    host.trials.landlock = Landlock::TooOld(1);
    host.facts.kernel = "5.15.0-91-generic".into();
    assert!(host.fix("landlock").contains("Linux 5.15.0-91-generic is too old"));
}

#[test]
fn a_lack_of_cgroups_or_nftables_is_a_warning_with_its_command() {
    let mut host = Host::good();
    host.trials.nftables = Some(Err(errno(libc::EPROTONOSUPPORT)));
    host.trials.cgroup = Err("it holds other processes".into());
    assert_eq!(["nftables", "cgroup"].map(|name| host.check(name).status), [Status::Warning; 2]);
    assert!(host.fix("nftables").contains("modprobe -a nf_tables"));
    assert!(host.fix("cgroup").contains("systemd-run --user --scope -p Delegate=yes"));
    host.trials.cgroup = Ok(vec!["cpu"]);
    assert_eq!(host.check("cgroup").finding, "not delegated: cpu");
    assert!(host.fix("cgroup").contains("Delegate=cpu memory pids"));
}

#[test]
fn bash_is_installed_with_the_hosts_own_manager() {
    let mut host = Host::good();
    host.facts.bash = None;
    host.facts.installer = Some("apk add");
    assert!(host.fix("bash").ends_with("\nsudo apk add bash"));
}
