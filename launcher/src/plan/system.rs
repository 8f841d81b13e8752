//! The host's own folders, which every workload can read without a decision.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use bulkhead_config::Config;
use bulkhead_preset::Account;
use bulkhead_sandbox::{Access, Backend, Enclosure, Network, Sandbox, links_along};

use crate::paths::RESOLVER_SETTINGS;
use crate::{Result, trust};

const RESOLVER: &str = "/etc/resolv.conf";
/// Relative to the box's runtime directory.
const SNAPSHOT: &str = "etc";

#[rustfmt::skip]
const FOLDERS: &[&str] = &[
    "/bin", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/sbin",
    "/sys/devices/system/cpu", "/usr",
];

const LIBRARIES: &[&str] =
    &["/etc/ld.so.cache", "/lib", "/lib64", "/nix/store", "/usr/lib", "/usr/lib64"];

/// The resolver's settings, and the places that the system's root certificates are linked from.
#[rustfmt::skip]
const NAMES_AND_ROOTS: &[&str] = &[
    "/etc", "/etc/hosts", "/etc/resolv.conf", "/usr/local/share/ca-certificates",
    "/usr/share/ca-certificates", "/usr/share/pki", "/var/lib/ca-certificates",
];

/// These are canonical as they stand, so a Mac's profile is the same wherever it is made.
#[rustfmt::skip]
mod macos {
    pub const LIBRARIES: &[&str] = &[
        "/System/Cryptexes", "/System/Library", "/System/Volumes/Preboot/Cryptexes", "/private/var/db/dyld",
        "/private/var/db/timezone", "/usr/lib", "/usr/share",
    ];
    /// Homebrew's `var` and the rest of its `etc` are left out, since they hold databases and their passwords.
    pub const FOLDERS: &[&str] = &[
        "/Applications/Xcode.app", "/Library/Apple", "/Library/Developer/CommandLineTools", "/Library/Frameworks",
        "/Library/Java", "/bin", "/nix/store", "/opt/homebrew/Cellar", "/opt/homebrew/bin",
        "/opt/homebrew/etc/ca-certificates", "/opt/homebrew/etc/gitconfig", "/opt/homebrew/etc/openssl@3",
        "/opt/homebrew/include",
        "/opt/homebrew/lib", "/opt/homebrew/opt", "/opt/homebrew/share", "/private/etc",
        "/private/var/db/xcode_select_link", "/private/var/select", "/sbin", "/usr",
    ];
    pub const NAMES_AND_ROOTS: &[&str] = &["/private/etc", "/private/var/run/resolv.conf"];
    pub const LINKS: [&str; 3] = ["etc", "tmp", "var"];
}

#[derive(Clone)]
pub(crate) struct System {
    backend: Backend,
    /// These paths are canonical.
    pub folders: Vec<PathBuf>,
    /// What the operator can read in `/etc` and others cannot. For root, that is every host key.
    secrets: OnceCell<BTreeSet<PathBuf>>,
    /// Canonical files of the host, each with the one in the runtime directory that takes its place.
    replaced: Vec<(PathBuf, String)>,
    /// The public part of `/etc`, if workloads get that in its place.
    snapshot: Option<PathBuf>,
    /// The files in `snapshot` have no owner.
    hides_owners: bool,
}

impl System {
    pub fn inspect(backend: Backend) -> Self {
        if backend == Backend::Seatbelt {
            let folders = super::outermost(
                [macos::FOLDERS, macos::LIBRARIES].concat().into_iter().map(Into::into),
            );
            return Self {
                backend,
                folders,
                secrets: OnceCell::new(),
                replaced: Vec::new(),
                snapshot: None,
                hides_owners: false,
            };
        }
        let real = FOLDERS.iter().filter_map(|folder| Path::new(folder).canonicalize().ok());
        let mut replaced = trust::stores();
        // Without this file, the C library asks 127.0.0.1 in any case.
        replaced.extend(Path::new(RESOLVER).canonicalize().map(|path| (path, RESOLVER_SETTINGS)));
        Self {
            backend,
            folders: super::outermost(real),
            secrets: OnceCell::new(),
            replaced: replaced.into_iter().map(|(path, ours)| (path, ours.into())).collect(),
            snapshot: None,
            hides_owners: false,
        }
    }

    /// The search waits until it is needed, so that it does not delay the decider's start.
    pub fn secrets(&self) -> &BTreeSet<PathBuf> {
        let top = if self.backend == Backend::Seatbelt { "/private/etc" } else { "/etc" };
        self.secrets.get_or_init(|| private_entries(Path::new(top)))
    }

    /// A mount that hides a file is lost when the host replaces that file, and a new one has none. So where the
    /// operator can read private files in `/etc`, as root can, workloads get only the rest: through a mount that hides
    /// owners, or else as a copy. It must be a copy if a file that all can read is to stay hidden too.
    pub fn take_snapshot(
        &mut self,
        enclosure: &mut Enclosure,
        runtime_dir: &Path,
        hides_public_files: bool,
    ) -> Result<()> {
        let reads_private_files =
            !self.secrets().is_empty() || rustix::process::geteuid().is_root();
        if !reads_private_files || self.backend.is_in_place() {
            return Ok(());
        }
        let place = self.snapshot.insert(runtime_dir.join(SNAPSHOT));
        self.hides_owners = !hides_public_files
            && enclosure
                .mount_public_etc(place)
                .map_err(|error| format!("cannot mount /etc for the box: {error}"))?;
        if !self.hides_owners {
            copy_public(Path::new("/etc"), place)
                .map_err(|error| format!("cannot copy /etc for the box: {error}"))?;
        }
        Ok(())
    }

    /// Has workloads see this account in place of the operator's.
    pub fn replace_account(&mut self, account: &Account, runtime_dir: &Path) -> io::Result<()> {
        for (name, text) in [("passwd", &account.passwd), ("group", &account.group)] {
            fs::write(runtime_dir.join(name), text)?;
            self.replaced.extend(
                Path::new("/etc").join(name).canonicalize().map(|path| (path, name.into())),
            );
        }
        Ok(())
    }

    /// Has workloads see copies of the files that ssh includes. They are the operator's, so ssh accepts them.
    pub fn replace_ssh_includes(&mut self, runtime_dir: &Path) -> io::Result<()> {
        // Root's files are root's in a box that root starts, and wherever there is no user namespace.
        if self.backend.is_in_place() || rustix::process::geteuid().is_root() && !self.hides_owners
        {
            return Ok(());
        }
        for (number, (path, text)) in super::ssh_includes::find(self).into_iter().enumerate() {
            let name = format!("ssh-include-{number}");
            fs::write(runtime_dir.join(&name), text)?;
            fs::set_permissions(runtime_dir.join(&name), fs::Permissions::from_mode(0o644))?;
            self.replaced.push((path, name));
        }
        Ok(())
    }

    pub fn holds(&self, path: &Path) -> bool {
        super::lies_in(path, &self.folders)
    }

    /// Refuses a secret file in a system folder. A mount would hide it, and is lost when the file is renewed.
    pub fn check_secret_files(&self, config: &Config) -> Result<()> {
        let Some(path) = config.secret_files().find(|path| self.holds(path)) else { return Ok(()) };
        Err(format!(
            "the secret file {} lies in a system folder, which a box can read\n  fix: move it to your home, or under /run",
            path.display()
        )
        .into())
    }

    /// The system folders, also under the names that are symbolic links, as `/bin` often is. A `#!` line uses those.
    pub fn folder_names(&self) -> impl Iterator<Item = &Path> {
        self.folders.iter().map(PathBuf::as_path).chain(FOLDERS.iter().map(Path::new))
    }

    pub fn show_folders_in(&self, sandbox: &mut Sandbox) {
        show(sandbox, self.backend, FOLDERS, &[macos::FOLDERS, macos::LIBRARIES].concat());
        sandbox.hidden.extend(self.secrets().iter().cloned());
    }

    pub fn show_libraries_in(sandbox: &mut Sandbox, backend: Backend) {
        show(sandbox, backend, LIBRARIES, macos::LIBRARIES);
    }

    pub fn show_names_and_roots_in(&self, sandbox: &mut Sandbox) {
        show(sandbox, self.backend, NAMES_AND_ROOTS, macos::NAMES_AND_ROOTS);
        sandbox.hidden.extend(self.secrets().iter().cloned());
    }

    pub fn show_in(&self, sandbox: &mut Sandbox, runtime_dir: &Path) {
        self.show_folders_in(sandbox);
        sandbox.snapshots.extend(self.snapshot.clone().map(|copy| ("/etc".into(), copy)));
        if self.backend == Backend::Seatbelt {
            return;
        }
        if sandbox.network == Network::Host || self.backend.is_in_place() {
            return sandbox.expose_resolved(Path::new(RESOLVER));
        }
        sandbox.links.extend(links_along(Path::new(RESOLVER)));
        for (path, ours) in &self.replaced {
            sandbox.expose_as(&runtime_dir.join(ours), path, Access::Read);
        }
    }
}

fn show(sandbox: &mut Sandbox, backend: Backend, on_linux: &[&str], on_macos: &[&str]) {
    if backend != Backend::Seatbelt {
        return on_linux.iter().for_each(|path| sandbox.expose_resolved(Path::new(path)));
    }
    on_macos.iter().for_each(|path| sandbox.expose(Path::new(path), Access::Read));
    sandbox.links.extend(
        macos::LINKS.map(|name| (Path::new("/").join(name), Path::new("private").join(name))),
    );
}

fn private_entries(top: &Path) -> BTreeSet<PathBuf> {
    let mut private = BTreeSet::new();
    let mut folders = vec![top.to_path_buf()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                continue;
            }
            let Ok(metadata) = entry.metadata() else { continue };
            if metadata.mode() & 0o004 != 0 {
                if metadata.is_dir() {
                    folders.push(entry.path());
                }
            } else if rustix::fs::access(entry.path(), rustix::fs::Access::READ_OK).is_ok() {
                private.insert(entry.path());
            }
        }
    }
    private
}

/// Copies a tree, and leaves empty whatever others cannot read. Only a failure to write the copy is an error.
fn copy_public(folder: &Path, copy: &Path) -> io::Result<()> {
    let is_public = |found: &fs::Metadata| found.mode() & 0o004 != 0;
    fs::create_dir(copy)?;
    if !folder.metadata().is_ok_and(|found| is_public(&found)) {
        return Ok(());
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(kind) = entry.file_type() else { continue };
        let path = entry.path();
        let target = copy.join(entry.file_name());
        if kind.is_dir() {
            copy_public(&path, &target)?;
        } else if kind.is_symlink() {
            if let Ok(link) = path.read_link() {
                symlink(link, &target)?;
            }
        } else if kind.is_file() {
            let mut written = File::create_new(target)?;
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            let Ok(mut file) = File::options().read(true).custom_flags(flags).open(path) else {
                continue;
            };
            // The mode is that of the open file, since the host may be replacing it.
            let found = file.metadata()?;
            if is_public(&found) && found.is_file() {
                io::copy(&mut file, &mut written)?;
                written.set_permissions(fs::Permissions::from_mode(found.mode() & 0o755))?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_others_cannot_read_is_private() {
        let top = tempfile::tempdir().unwrap();
        let at = |name: &str| top.path().join(name);
        fs::create_dir_all(at("ssl/private")).unwrap();
        for file in ["hosts", "ssl/key", "ssl/private/inner"] {
            fs::write(at(file), "").unwrap();
        }
        for (name, mode) in
            [("hosts", 0o644), ("ssl", 0o755), ("ssl/key", 0o640), ("ssl/private", 0o700)]
        {
            fs::set_permissions(at(name), fs::Permissions::from_mode(mode)).unwrap();
        }
        assert_eq!(private_entries(top.path()), [at("ssl/key"), at("ssl/private")].into());
    }
}
