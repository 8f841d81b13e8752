//! What the host says about itself. A fact never fails a check: it explains a trial that failed.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Access, access};
use rustix::thread::{CapabilitySet, capabilities};

use bulkhead_launcher::host;
use bulkhead_launcher::test_switch;
use bulkhead_proto::procfs::ProcFile;

pub(super) const APPARMOR_RESTRICTION: &str = "kernel.apparmor_restrict_unprivileged_userns";
pub(super) const UNPRIVILEGED_CLONE: &str = "kernel.unprivileged_userns_clone";
pub(super) const PTRACE_SCOPE: &str = "kernel.yama.ptrace_scope";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Engine {
    Docker,
    Podman,
}

#[derive(Debug, Default)]
pub(super) struct Facts {
    /// With no link in it, which is how AppArmor names it.
    pub launcher: PathBuf,
    /// Someone other than root can put another program at that path.
    pub launcher_is_replaceable: bool,
    /// Those of Bulkhead's programs that cannot be run.
    pub missing_programs: Vec<PathBuf>,
    pub bash: Option<PathBuf>,
    /// The command that installs a package.
    pub installer: Option<&'static str>,
    pub is_root: bool,
    /// Without CAP_SETFCAP, root may not be root in a user namespace.
    pub lacks_setfcap: bool,
    pub container: Option<Engine>,
    pub has_systemd: bool,
    pub kernel: String,
    pub sysctls: BTreeMap<&'static str, u64>,
    /// Absent without AppArmor.
    pub apparmor_label: Option<String>,
    /// The active security modules, if they can be read.
    pub modules: Option<String>,
    pub under_seccomp: bool,
    /// Mount points below `/proc`.
    pub proc_covers: Vec<String>,
    /// The variables that make a box use less than the host has.
    pub landlock_cap: Option<u32>,
    pub no_cgroup: bool,
    pub no_nftables: bool,
    /// The permissions of `/dev/fuse`, if it is there.
    pub fuse_mode: Option<u32>,
}

impl Facts {
    pub fn gather() -> io::Result<Self> {
        let launcher = std::env::current_exe()?;
        let can_run = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
        let status = ProcFile::read("/proc/self/status").unwrap_or_default();
        let held = capabilities(None).map(|sets| sets.effective);
        Ok(Self {
            launcher_is_replaceable: launcher.ancestors().any(is_open_to_a_user),
            missing_programs: host::binaries_beside(&launcher).filter(|it| !can_run(it)).collect(),
            launcher,
            bash: host::shell("bash"),
            installer: installer(),
            is_root: rustix::process::geteuid().is_root(),
            lacks_setfcap: held.is_ok_and(|held| !held.contains(CapabilitySet::SETFCAP)),
            container: container(),
            has_systemd: Path::new("/run/systemd/system").is_dir(),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            sysctls: sysctls(),
            apparmor_label: read("/proc/self/attr/apparmor/current"),
            modules: read("/sys/kernel/security/lsm"),
            under_seccomp: status.field("Seccomp") == Some("2"),
            proc_covers: proc_covers(&read("/proc/self/mountinfo").unwrap_or_default()),
            landlock_cap: host::landlock_cap().unwrap_or_default(),
            no_cgroup: test_switch::read(test_switch::NO_CGROUP).is_some(),
            no_nftables: test_switch::read(test_switch::NO_NFTABLES).is_some(),
            fuse_mode: fs::metadata("/dev/fuse").ok().map(|device| device.mode() & 0o777),
        })
    }

    pub fn sysctl(&self, name: &str) -> Option<u64> {
        self.sysctls.get(name).copied()
    }

    pub fn apparmor_restricts(&self) -> bool {
        self.sysctl(APPARMOR_RESTRICTION) == Some(1)
    }

    /// The AppArmor profile that this process is held to, if there is one.
    pub fn enforced_profile(&self) -> Option<&str> {
        self.apparmor_label.as_deref()?.strip_suffix(" (enforce)")
    }
}

fn read(path: &str) -> Option<String> {
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned())
}

fn sysctls() -> BTreeMap<&'static str, u64> {
    let limits = super::trials::NAMESPACES.map(super::trials::limit_on);
    let value = |name: &str| read(&format!("/proc/sys/{}", name.replace('.', "/")))?.parse().ok();
    let names = [APPARMOR_RESTRICTION, UNPRIVILEGED_CLONE, PTRACE_SCOPE].into_iter().chain(limits);
    names.filter_map(|name| Some((name, value(name)?))).collect()
}

fn container() -> Option<Engine> {
    let marks = [("/run/.containerenv", Engine::Podman), ("/.dockerenv", Engine::Docker)];
    marks.into_iter().find(|(mark, _)| Path::new(mark).is_file()).map(|(_, engine)| engine)
}

fn installer() -> Option<&'static str> {
    let commands = ["apt-get install", "dnf install", "zypper install", "pacman -S", "apk add"];
    commands.into_iter().find(|command| {
        let program = command.split(' ').next().unwrap_or_default();
        ["/usr/bin", "/sbin"].iter().any(|folder| Path::new(folder).join(program).is_file())
    })
}

fn is_open_to_a_user(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.uid() != 0 || found.mode() & 0o022 != 0)
}

fn proc_covers(mounts: &str) -> Vec<String> {
    let points = mounts.lines().filter_map(|line| line.split(' ').nth(4));
    // The kernel keeps that folder empty for a mount, so one there hides nothing.
    let hides = |point: &&str| point.starts_with("/proc/") && !point.ends_with("/binfmt_misc");
    points.filter(hides).map(String::from).collect()
}
