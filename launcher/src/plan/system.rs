//! The host's own folders, which every workload can read without a decision.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_config::Config;
use bulkhead_sandbox::{Access, Network, Sandbox, links_along};

use crate::keeper::RESOLVER_SETTINGS;
use crate::{Result, trust};

const RESOLVER: &str = "/etc/resolv.conf";

#[rustfmt::skip]
const FOLDERS: &[&str] = &[
    "/bin", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/sbin",
    "/sys/devices/system/cpu", "/usr",
];

pub(crate) struct System {
    /// Canonical.
    pub folders: Vec<PathBuf>,
    /// What the operator can read in `/etc` and others cannot. For root, that is every host key.
    pub secrets: BTreeSet<PathBuf>,
    /// Canonical files of the host, each with the one in the stage that leads a client to the gateway.
    replaced: Vec<(PathBuf, &'static str)>,
}

impl System {
    pub fn inspect() -> Self {
        let real = FOLDERS.iter().filter_map(|folder| Path::new(folder).canonicalize().ok());
        let mut replaced = trust::stores();
        // Without this file, the C library asks 127.0.0.1 in any case.
        replaced.extend(Path::new(RESOLVER).canonicalize().map(|path| (path, RESOLVER_SETTINGS)));
        Self {
            folders: super::outermost(real),
            secrets: private_entries(Path::new("/etc")),
            replaced,
        }
    }

    pub fn holds(&self, path: &Path) -> bool {
        super::lies_in(path, &self.folders)
    }

    /// A file here is hidden by a mount over it, which is lost when the file is renewed.
    pub fn check_secret_files(&self, config: &Config) -> Result<()> {
        let Some(path) = config.secret_files().find(|path| self.holds(path)) else { return Ok(()) };
        Err(format!(
            "the secret file {} lies in a system folder, which a box can read\n  fix: move it to your home, or under /run",
            path.display()
        )
        .into())
    }

    /// Also under the names that are links, as `/bin` often is: a `#!` line uses those.
    pub fn spellings(&self) -> impl Iterator<Item = &Path> {
        self.folders.iter().map(PathBuf::as_path).chain(FOLDERS.iter().map(Path::new))
    }

    pub fn show_folders_in(&self, sandbox: &mut Sandbox) {
        FOLDERS.iter().for_each(|folder| sandbox.expose_resolved(Path::new(folder)));
        sandbox.hidden.extend(self.secrets.iter().cloned());
    }

    pub fn show_in(&self, sandbox: &mut Sandbox, stage: &Path) {
        self.show_folders_in(sandbox);
        if sandbox.network == Network::Host {
            return sandbox.expose_resolved(Path::new(RESOLVER));
        }
        sandbox.links.extend(links_along(Path::new(RESOLVER)));
        for (path, ours) in &self.replaced {
            sandbox.expose_as(&stage.join(ours), path, Access::Read);
        }
    }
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
                folders.extend(metadata.is_dir().then(|| entry.path()));
            } else if rustix::fs::access(entry.path(), rustix::fs::Access::READ_OK).is_ok() {
                private.insert(entry.path());
            }
        }
    }
    private
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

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
