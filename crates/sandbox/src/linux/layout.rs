//! Turns a description into the mounts, folders and links of a root. Touches no file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bulkhead_service_spec::Privileges;

use crate::{Access, Sandbox, SandboxKind};

pub(super) const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Entry {
    Bind {
        source: PathBuf,
        access: Access,
    },
    /// Hides a path behind an empty, read-only file or folder. Later entries can be built inside such a folder.
    Mask,
    Device,
    Folder,
    Link(PathBuf),
    Proc(Access),
    /// A new folder, or this one.
    SharedMemory(Option<PathBuf>),
    Terminals,
}

/// Entries by path. A path sorts before everything below it, which is the order to apply them in.
pub(super) type Layout = BTreeMap<PathBuf, Entry>;

pub(super) fn lay_out(sandbox: &Sandbox, tmp: &Path) -> Layout {
    let mut layout = Layout::new();
    add_standard_entries(&mut layout, sandbox, tmp);
    if sandbox.has_a_runtime {
        layout.extend(
            DEVICES
                .iter()
                .filter(|path| **path != "/dev/tty")
                .map(|path| (path.into(), Entry::Device)),
        );
        layout.insert("/dev/shm".into(), Entry::SharedMemory(None));
    }

    let mut binds = BTreeMap::new();
    for mount in &sandbox.mounts {
        let bind = binds.entry(mount.path.as_path()).or_insert(mount);
        if mount.access > bind.access {
            *bind = mount;
        }
    }
    let mut paths: Vec<&Path> = binds.keys().copied().collect();
    paths.extend(sandbox.hidden.iter().chain(&sandbox.frozen).map(PathBuf::as_path));
    paths.sort();
    paths.dedup();
    for path in paths {
        let inherited = shown_from(&layout, path);
        let entry = match (binds.get(path), inherited) {
            (None, Some((source, _))) if source == path && sandbox.hidden.contains(path) => {
                Entry::Mask
            }
            (None, Some((source, access))) if source == path && access.writes() => Entry::Bind {
                source,
                access: if access.reads() { Access::Read } else { Access::Metadata },
            },
            (None, _) => continue,
            (Some(bind), _) if bind.source == path && sandbox.hidden.contains(path) => Entry::Mask,
            // Rights add up, so a grant inside one that gives as much needs no mount.
            (Some(bind), Some((source, access)))
                if source == bind.source && access.covers(bind.access) =>
            {
                continue;
            }
            (Some(bind), _) => Entry::Bind { source: bind.source.clone(), access: bind.access },
        };
        pin_folders_above(&mut layout, path);
        layout.insert(path.into(), entry);
    }

    for (path, copy) in &sandbox.snapshots {
        if let Some(Entry::Bind { source, access }) = layout.get_mut(path)
            && source == path
            && !access.writes()
        {
            source.clone_from(copy);
        }
    }

    let links = sandbox.links.iter().map(|(path, target)| (path, Entry::Link(target.clone())));
    for (path, entry) in links.chain(sandbox.folders.iter().map(|path| (path, Entry::Folder))) {
        let vacant = path.parent().is_some() && !layout.keys().any(|other| other.starts_with(path));
        if vacant && in_scaffold(&layout, path) {
            layout.insert(path.clone(), entry);
        }
    }
    layout
}

pub(super) fn share_memory(layout: &mut Layout, folder: PathBuf) {
    if let Some(Entry::SharedMemory(source)) = layout.get_mut(Path::new("/dev/shm")) {
        *source = Some(folder);
    }
}

fn add_standard_entries(layout: &mut Layout, sandbox: &Sandbox, tmp: &Path) {
    match &sandbox.kind {
        SandboxKind::Workload { reserved } => {
            layout.extend(DEVICES.map(|path| (path.into(), Entry::Device)));
            layout.extend(sandbox.devices.iter().map(|path| (path.clone(), Entry::Device)));
            layout.extend(
                DEVICE_LINKS.map(|(path, target)| (path.into(), Entry::Link(target.into()))),
            );
            layout.insert("/dev/pts".into(), Entry::Terminals);
            layout.insert("/dev/shm".into(), Entry::SharedMemory(None));
            layout.insert("/proc".into(), Entry::Proc(sandbox.proc));
            layout.insert("/tmp".into(), Entry::Bind { source: tmp.into(), access: Access::Full });
            layout.extend(reserved.iter().map(|path| (path.clone(), Entry::Mask)));
        }
        SandboxKind::Service(Privileges { sees_processes: true, .. }) => {
            drop(layout.insert("/proc".into(), Entry::Proc(Access::Read)))
        }
        SandboxKind::Service(_) => {}
    }
}

/// Whether a path lies in a tmpfs of the sandbox's own, where it can be created.
pub(super) fn in_scaffold(layout: &Layout, path: &Path) -> bool {
    matches!(enclosing(layout, path), None | Some((_, Entry::Mask | Entry::Folder)))
}

/// The nearest entry strictly above a path.
fn enclosing<'a>(layout: &'a Layout, path: &Path) -> Option<(&'a PathBuf, &'a Entry)> {
    path.ancestors().skip(1).find_map(|above| layout.get_key_value(above))
}

/// Where a path's content comes from, when a mount above it shows it.
fn shown_from(layout: &Layout, path: &Path) -> Option<(PathBuf, Access)> {
    match enclosing(layout, path)? {
        (top, Entry::Bind { source, access }) => {
            Some((source.join(path.strip_prefix(top).ok()?), *access))
        }
        _ => None,
    }
}

/// A mount follows a rename of a folder above it, which would leave its path free to be filled with
/// something else, and its real content at a path that no rule names. A mount point cannot be
/// renamed, so each writable folder on the way becomes one.
fn pin_folders_above(layout: &mut Layout, path: &Path) {
    let pins: Vec<(PathBuf, Entry)> = (path.ancestors().skip(1))
        .take_while(|above| !layout.contains_key(*above))
        .filter_map(|above| match shown_from(layout, above) {
            Some((source, access)) if access.writes() => {
                Some((above.into(), Entry::Bind { source, access }))
            }
            _ => None,
        })
        .collect();
    layout.extend(pins);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service() -> Sandbox {
        Sandbox::of_service(Privileges::with(&[]))
    }

    /// What the mounts give at a path: `None` for nothing, else whether it can be written.
    fn reach(layout: &Layout, path: &Path) -> Option<bool> {
        shown_from(layout, &path.join("file")).map(|(_, access)| access.writes())
    }

    #[test]
    fn folders_above_a_hidden_path_in_a_writable_tree_are_pinned() {
        let mut sandbox = service();
        sandbox.expose(Path::new("/w"), Access::Write);
        sandbox.hidden.insert("/w/a/b/secret".into());
        let layout = lay_out(&sandbox, Path::new("/stage/tmp"));
        let paths: Vec<_> = layout.keys().map(|path| path.to_str().unwrap()).collect();
        assert_eq!(paths, ["/w", "/w/a", "/w/a/b", "/w/a/b/secret"]);
    }

    #[test]
    fn a_link_is_made_only_where_nothing_else_stands() {
        let mut sandbox = service();
        sandbox.expose(Path::new("/usr"), Access::Read);
        sandbox.links.insert("/bin".into(), "usr/bin".into());
        sandbox.links.insert("/usr/bin/sh".into(), "dash".into());
        let layout = lay_out(&sandbox, Path::new("/stage/tmp"));
        assert_eq!(layout.get(Path::new("/bin")), Some(&Entry::Link("usr/bin".into())));
        assert_eq!(layout.get(Path::new("/usr/bin/sh")), None);
    }

    #[test]
    fn mounts_give_the_union_of_the_grants_below_the_nearest_hidden_path() {
        let mut random = fastrand::Rng::with_seed(7);
        let path = |random: &mut fastrand::Rng| -> PathBuf {
            (0..random.usize(1..5))
                .fold("/".into(), |path: PathBuf, _| path.join(["a", "b"][random.usize(..2)]))
        };
        for _ in 0..500 {
            let mut sandbox = service();
            for _ in 0..random.usize(1..6) {
                let access = if random.bool() { Access::Read } else { Access::Write };
                sandbox.expose(&path(&mut random), access);
            }
            sandbox.hidden = (0..random.usize(..3)).map(|_| path(&mut random)).collect();
            let layout = lay_out(&sandbox, Path::new("/stage/tmp"));
            for _ in 0..20 {
                let probe = path(&mut random);
                let expected = (probe.ancestors())
                    .take_while(|above| !sandbox.hidden.contains(*above))
                    .flat_map(|above| {
                        sandbox.mounts.iter().filter(move |mount| mount.path == above)
                    })
                    .map(|mount| mount.access.writes())
                    .max();
                assert_eq!(reach(&layout, &probe), expected, "{probe:?} in {sandbox:?}");
            }
        }
    }
}
