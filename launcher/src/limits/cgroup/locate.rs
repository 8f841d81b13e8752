//! Finds the folder of this process's cgroup in the v2 hierarchy.

use std::fs;
use std::path::{Component, Path, PathBuf};

pub(super) fn own_cgroup() -> Option<PathBuf> {
    let read = |file| fs::read(file).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    folder(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
}

fn folder(memberships: &str, mounts: &str) -> Option<PathBuf> {
    let own = Path::new(memberships.lines().find_map(|line| line.strip_prefix("0::"))?);
    // A later mount may cover an earlier one.
    mounts.lines().rev().find_map(|line| {
        let (mount, _) = line.split_once(" - cgroup2 ")?;
        let mut paths = mount.split(' ').skip(3).map(unescape);
        let shown = paths.next()?;
        let point = paths.next()?;
        let below = own.strip_prefix(shown).ok()?;
        // One outside this process's cgroup namespace starts with `..`.
        let is_inside = below.components().all(|part| matches!(part, Component::Normal(_)));
        is_inside.then(|| Path::new(&point).components().chain(below.components()).collect())
    })
}

fn unescape(field: &str) -> String {
    field.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str = "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n";

    #[test]
    fn a_cgroup_is_found_below_whatever_its_mount_shows() {
        let mut random = fastrand::Rng::with_seed(11);
        for _ in 0..500 {
            let mut path = || -> String {
                let names = ["a", "b c", "run\\x2d1.scope", "\\040", " - cgroup2 ", "0::"];
                (0..random.usize(1..3)).flat_map(|_| ["/", names[random.usize(..6)]]).collect()
            };
            let shown = path();
            let point = path();
            let below = path();
            let escape = |path: &str| path.replace('\\', "\\134").replace(' ', "\\040");
            let mounts = format!(
                "{OLD}4 3 0:4 {} {} rw shared:9 - cgroup2 none rw\n{OLD}",
                escape(&shown),
                escape(&point)
            );
            let found = folder(&format!("1:cpu:/x\n0::{shown}{below}\n"), &mounts);
            assert_eq!(found, Some(format!("{point}{below}").into()), "{mounts}");
        }
    }

    #[test]
    fn a_cgroup_that_no_mount_shows_is_not_found() {
        let mount = |shown| format!("4 3 0:4 {shown} /sys/fs/cgroup rw - cgroup2 none rw\n");
        assert_eq!(folder("0::/\n", &mount("/")), Some("/sys/fs/cgroup".into()));
        assert_eq!(folder("0::/\n", OLD), None);
        assert_eq!(folder("1:cpu:/\n", &mount("/")), None);
        assert_eq!(folder("0::/../other\n", &mount("/")), None);
        assert_eq!(folder("0::/ab\n", &mount("/a")), None);
    }
}
