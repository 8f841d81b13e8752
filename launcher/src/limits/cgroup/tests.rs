//! Against a folder that imitates the kernel's files and its rules for them.

use std::cell::Cell;
use std::collections::BTreeMap;

use bulkhead_config::{Bytes, Cpus};

use super::*;

const ALL: Limits = Limits {
    memory: Some(Bytes(1 << 30)),
    processes: Some(64),
    cpus: Some(Cpus(1500)),
    wall_time: None,
};
/// Above any pid that a kernel gives out.
const DEAD: u32 = 5_000_000;

struct Imitation {
    folder: tempfile::TempDir,
    /// The one change, counted from now, that fails.
    failing: Cell<Option<usize>>,
}

fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap()
}

fn children(cgroup: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(cgroup).unwrap().map(|entry| entry.unwrap().path());
    entries.filter(|path| path.is_dir()).collect()
}

fn contents(cgroup: &Path) -> BTreeMap<PathBuf, String> {
    let entries = fs::read_dir(cgroup).unwrap().map(|entry| entry.unwrap().path());
    let content = |path: PathBuf| {
        if path.is_dir() {
            contents(&path)
        } else {
            [(path.clone(), read(path).trim().into())].into()
        }
    };
    entries.flat_map(content).collect()
}

impl Imitation {
    /// A delegated cgroup that holds only this process.
    fn offering(controllers: &str) -> Self {
        let imitation = Self { folder: tempfile::tempdir().unwrap(), failing: Cell::new(None) };
        Self::fill(imitation.home(), controllers);
        fs::write(imitation.home().join(MEMBERS), std::process::id().to_string()).unwrap();
        imitation
    }

    fn fill(cgroup: &Path, controllers: &str) {
        fs::write(cgroup.join("cgroup.controllers"), controllers).unwrap();
        let limits = controllers.split_whitespace().map(|name| format!("{name}.max"));
        let swap = controllers.contains("memory").then_some("memory.swap.max");
        let fixed = [MEMBERS, SUBTREE_CONTROL, "cgroup.type"].into_iter().chain(swap);
        for file in limits.chain(fixed.map(String::from)) {
            fs::write(cgroup.join(file), "").unwrap();
        }
    }

    fn home(&self) -> &Path {
        self.folder.path()
    }

    fn create(&self) -> Result<Cgroup<&Self>, String> {
        Cgroup::create_in(self, self.home(), &ALL)
    }

    fn allow(&self, is_lawful: bool) -> io::Result<()> {
        let left = self.failing.get();
        self.failing.set(left.and_then(|left| left.checked_sub(1)));
        if is_lawful && left != Some(0) { Ok(()) } else { Err(Errno::BUSY.into()) }
    }
}

impl Hierarchy for &Imitation {
    fn make(&self, cgroup: &Path) -> io::Result<()> {
        self.allow(true).and_then(|()| fs::create_dir(cgroup))?;
        Imitation::fill(cgroup, &read(cgroup.with_file_name(SUBTREE_CONTROL)));
        Ok(())
    }

    fn remove(&self, cgroup: &Path) -> io::Result<()> {
        let members = fs::read_to_string(cgroup.join(MEMBERS))?;
        self.allow(members.is_empty() && children(cgroup).is_empty())?;
        fs::remove_dir_all(cgroup)
    }

    fn write(&self, file: &Path, text: &str) -> io::Result<()> {
        let old = fs::read_to_string(file)?;
        let cgroup = file.parent().unwrap();
        let is_root = !cgroup.join("cgroup.type").exists();
        let pid = std::process::id().to_string();
        if file.ends_with(MEMBERS) {
            self.allow(is_root || read(cgroup.join(SUBTREE_CONTROL)).trim().is_empty())?;
            let mut files = contents(self.home()).into_iter();
            let former = files.find(|(file, members)| file.ends_with(MEMBERS) && *members == pid);
            fs::write(former.unwrap().0, "")?;
            return fs::write(file, pid);
        }
        if let Some(name) = text.strip_prefix('+') {
            let offer = if cgroup == self.home() {
                cgroup.join("cgroup.controllers")
            } else {
                cgroup.with_file_name(SUBTREE_CONTROL)
            };
            self.allow(read(offer).contains(name) && read(cgroup.join(MEMBERS)).is_empty())?;
            return fs::write(file, format!("{old} {name}"));
        }
        if let Some(name) = text.strip_prefix('-') {
            let uses = |child: &PathBuf| read(child.join(SUBTREE_CONTROL)).contains(name);
            self.allow(!children(cgroup).iter().any(uses))?;
            return fs::write(file, old.replace(name, ""));
        }
        self.allow(true).and_then(|()| fs::write(file, text))
    }
}

#[test]
fn the_workloads_get_the_limits_and_the_launcher_stays_beside_them() {
    let imitation = Imitation::offering("cpu io memory pids");
    let before = contents(imitation.home());
    let cgroup = imitation.create().unwrap();
    let files = ["memory.max", "memory.swap.max", "pids.max", "cpu.max", MEMBERS];
    assert_eq!(
        files.map(|name| read(cgroup.file(name))),
        ["1073741824", "0", "64", "150000 100000", ""]
    );
    assert_eq!(read(cgroup.top.join(SERVICES).join(MEMBERS)), std::process::id().to_string());
    drop(cgroup);
    assert_eq!(contents(imitation.home()), before);
}

#[test]
fn only_delegated_controllers_are_used() {
    let imitation = Imitation::offering("memory pids");
    assert_eq!(imitation.create().unwrap().controllers, [Controller::Memory, Controller::Pids]);
    assert!(Imitation::offering("io").create().err().unwrap().contains("offers no controller"));
}

#[test]
fn a_cgroup_with_other_processes_is_left_alone() {
    let imitation = Imitation::offering("memory");
    fs::write(imitation.home().join(MEMBERS), format!("1\n{}\n", std::process::id())).unwrap();
    assert!(imitation.create().err().unwrap().contains("holds other processes"));
    assert!(children(imitation.home()).is_empty());
}

#[test]
fn what_the_root_hands_down_is_not_changed() {
    let imitation = Imitation::offering("cpu memory pids");
    fs::remove_file(imitation.home().join("cgroup.type")).unwrap();
    fs::write(imitation.home().join(SUBTREE_CONTROL), "pids").unwrap();
    let before = contents(imitation.home());
    assert_eq!(imitation.create().unwrap().controllers, [Controller::Pids]);
    assert_eq!(contents(imitation.home()), before);
}

#[test]
fn a_failure_at_any_step_leaves_nothing() {
    for step in 0.. {
        let imitation = Imitation::offering("cpu memory pids");
        let before = contents(imitation.home());
        imitation.failing.set(Some(step));
        if imitation.create().is_ok() {
            return assert!(step > 10);
        }
        assert_eq!(contents(imitation.home()), before, "step {step}");
    }
}

#[test]
fn only_the_empty_cgroups_of_dead_launchers_are_swept() {
    let imitation = Imitation::offering("pids");
    let leave = |name: String| {
        let top = imitation.home().join(name);
        for cgroup in [top.clone(), top.join(SERVICES), top.join(WORKLOADS)] {
            (&imitation).make(&cgroup).unwrap();
        }
        top
    };
    let [dead, namesake, alive, elsewhere] =
        [DEAD, std::process::id(), 1, DEAD + 1].map(|pid| leave(format!("{PREFIX}{pid}")));
    let foreign = leave(format!("{PREFIX}decider.service"));
    fs::write(elsewhere.join(SERVICES).join(MEMBERS), "0").unwrap();
    drop(imitation.create().unwrap());
    assert!(!dead.exists() && !namesake.exists());
    assert!([alive, elsewhere, foreign].iter().all(|top| top.join(WORKLOADS).exists()));
}
