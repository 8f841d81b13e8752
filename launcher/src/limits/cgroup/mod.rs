//! A box's cgroups, made below the launcher's own.
//!
//! A cgroup that enables controllers for its children may hold no process. So the launcher moves itself, and with
//! it the services to come, into `bulkhead-<pid>/services`. The limits are on `workloads` beside it.

mod locate;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bulkhead_config::Limits;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

const PREFIX: &str = "bulkhead-";
const SERVICES: &str = "services";
const WORKLOADS: &str = "workloads";
const MEMBERS: &str = "cgroup.procs";
const SUBTREE_CONTROL: &str = "cgroup.subtree_control";
/// In microseconds.
const CPU_PERIOD: u64 = 100_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Controller {
    Cpu,
    Memory,
    Pids,
}

/// The operations that change a cgroup hierarchy. Tests implement them to imitate the kernel's rules.
pub(super) trait Hierarchy {
    fn make(&self, cgroup: &Path) -> io::Result<()>;
    fn remove(&self, cgroup: &Path) -> io::Result<()>;
    fn write(&self, file: &Path, text: &str) -> io::Result<()>;
}

pub(super) struct Kernel;

/// A box's cgroups. Dropping this removes them, and restores the launcher's own cgroup.
pub(super) struct Cgroup<H: Hierarchy = Kernel> {
    hierarchy: H,
    /// The cgroup in which the launcher was started.
    home: PathBuf,
    top: PathBuf,
    controllers: Vec<Controller>,
    /// The controllers that `home` had not enabled for its children before.
    added: Vec<Controller>,
}

impl Cgroup {
    /// Enforces those limits whose controllers are delegated. Says why if there are none.
    pub fn create(limits: &Limits) -> Result<Self, String> {
        if wanted(limits).is_empty() {
            return Err("no limit needs one".into());
        }
        let home = locate::own_cgroup().ok_or("cgroup v2 is not mounted")?;
        Self::create_in(Kernel, &home, limits)
    }
}

impl<H: Hierarchy> Cgroup<H> {
    fn create_in(hierarchy: H, home: &Path, limits: &Limits) -> Result<Self, String> {
        let words = |file: &str| -> Vec<String> {
            let text = fs::read_to_string(home.join(file)).unwrap_or_default();
            text.split_whitespace().map(String::from).collect()
        };
        let lists = |file, controller: &Controller| words(file).contains(&controller.name().into());
        // The root may hold processes, but only the host may choose which controllers it enables.
        let is_root = !home.join("cgroup.type").exists();
        let offer = if is_root { SUBTREE_CONTROL } else { "cgroup.controllers" };
        let place = home.display();
        let pid = std::process::id().to_string();

        let mut controllers = wanted(limits);
        controllers.retain(|controller| lists(offer, controller));
        if controllers.is_empty() {
            return Err(format!("{place} offers no controller for it"));
        }
        if !is_root && words(MEMBERS).iter().any(|member| *member != pid) {
            return Err(format!("{place} holds other processes"));
        }
        let mut added = controllers.clone();
        added.retain(|controller| !lists(SUBTREE_CONTROL, controller));

        remove_stale(&hierarchy, home);
        let top = home.join(format!("{PREFIX}{pid}"));
        hierarchy.make(&top).map_err(|error| format!("{place} is not delegated ({error})"))?;
        let cgroup = Self { hierarchy, home: home.into(), top, controllers, added };
        cgroup.configure(limits).map_err(|error| format!("{place} cannot be divided ({error})"))?;
        Ok(cgroup)
    }

    fn configure(&self, limits: &Limits) -> io::Result<()> {
        self.hierarchy.make(&self.top.join(SERVICES))?;
        self.hierarchy.write(&self.top.join(SERVICES).join(MEMBERS), "0")?;
        self.set_subtree_control(&self.home, '+', &self.added)?;
        self.set_subtree_control(&self.top, '+', &self.controllers)?;
        self.hierarchy.make(&self.top.join(WORKLOADS))?;

        let set = |file: &str, value: String| self.hierarchy.write(&self.file(file), &value);
        if let Some(memory) = limits.memory
            && self.has(Controller::Memory)
        {
            set("memory.max", memory.0.to_string())?;
            // Otherwise the excess would go to swap. A kernel that does not count swap has no such file.
            if self.file("memory.swap.max").exists() {
                set("memory.swap.max", "0".into())?;
            }
        }
        if let Some(processes) = limits.processes
            && self.has(Controller::Pids)
        {
            set("pids.max", processes.to_string())?;
        }
        if let Some(cpus) = limits.cpus
            && self.has(Controller::Cpu)
        {
            set("cpu.max", format!("{} {CPU_PERIOD}", cpus.0 * CPU_PERIOD / 1000))?;
        }
        Ok(())
    }

    pub fn has(&self, controller: Controller) -> bool {
        self.controllers.contains(&controller)
    }

    /// A file of the workloads' cgroup.
    pub fn file(&self, name: &str) -> PathBuf {
        self.top.join(WORKLOADS).join(name)
    }

    /// A process joins the workloads by writing to this.
    pub fn members_file(&self) -> io::Result<File> {
        File::options().write(true).open(self.file(MEMBERS))
    }

    fn set_subtree_control(
        &self,
        cgroup: &Path,
        sign: char,
        controllers: &[Controller],
    ) -> io::Result<()> {
        controllers.iter().try_for_each(|controller| {
            self.hierarchy
                .write(&cgroup.join(SUBTREE_CONTROL), &format!("{sign}{}", controller.name()))
        })
    }
}

impl<H: Hierarchy> Drop for Cgroup<H> {
    /// Errors are ignored, since a step fails if it has nothing to undo. The next run removes anything that is left.
    fn drop(&mut self) {
        let _ = self.hierarchy.remove(&self.top.join(WORKLOADS));
        let _ = self.set_subtree_control(&self.top, '-', &self.controllers);
        let _ = self.set_subtree_control(&self.home, '-', &self.added);
        let _ = self.hierarchy.write(&self.home.join(MEMBERS), "0");
        remove_box(&self.hierarchy, &self.top);
    }
}

fn wanted(limits: &Limits) -> Vec<Controller> {
    let cpu = limits.cpus.map(|_| Controller::Cpu);
    let memory = limits.memory.map(|_| Controller::Memory);
    [cpu, memory, limits.processes.map(|_| Controller::Pids)].into_iter().flatten().collect()
}

/// Removes the cgroups that killed launchers have left behind.
fn remove_stale(hierarchy: &impl Hierarchy, home: &Path) {
    for entry in fs::read_dir(home).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse::<u32>().ok());
        let is_gone = |owner: u32| {
            let pid = i32::try_from(owner).ok().and_then(Pid::from_raw);
            owner == std::process::id() || pid.map(test_kill_process) == Some(Err(Errno::SRCH))
        };
        if owner.is_some_and(is_gone) {
            remove_box(hierarchy, &entry.path());
        }
    }
}

fn remove_box(hierarchy: &impl Hierarchy, top: &Path) {
    // Its owner may be alive in another pid namespace. It is then in `services`, which stays.
    let _ = hierarchy.remove(&top.join(SERVICES));
    if !top.join(SERVICES).exists() {
        let _ = hierarchy.remove(&top.join(WORKLOADS));
        let _ = hierarchy.remove(top);
    }
}

impl Controller {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Pids => "pids",
        }
    }
}

impl Hierarchy for Kernel {
    fn make(&self, cgroup: &Path) -> io::Result<()> {
        fs::create_dir(cgroup)
    }

    fn remove(&self, cgroup: &Path) -> io::Result<()> {
        fs::remove_dir(cgroup)
    }

    fn write(&self, file: &Path, text: &str) -> io::Result<()> {
        File::options().write(true).open(file)?.write_all(text.as_bytes())
    }
}
