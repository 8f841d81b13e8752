//! Paths that a config may not hand to a box.

use std::path::{Path, PathBuf};

use crate::error::Diagnostic;
use crate::model::{HostEnv, List};
use crate::paths::{Resolved, overlap, strictly_inside};

/// These hold devices, processes and the sockets of the host's services. A config can name
/// nothing in them.
const KERNEL_TREES: &[&str] = &["/dev", "/proc", "/run", "/sys"];

/// A config can name a path inside one of these, but not the folder itself.
#[rustfmt::skip]
const SYSTEM_FOLDERS: &[&str] = &[
    "/", "/Library", "/System", "/Users", "/bin", "/boot", "/etc", "/home", "/lib", "/lib64",
    "/opt", "/opt/homebrew", "/private", "/private/etc", "/private/tmp", "/private/var", "/root",
    "/sbin", "/srv", "/tmp", "/usr", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local",
    "/usr/sbin", "/usr/share", "/var", "/var/tmp",
];

/// System folders that `read` may name whole.
const LIBRARY_FOLDERS: &[&str] = &["/lib", "/lib64", "/usr/lib", "/usr/lib64"];

/// System folders that `exec` may name whole.
const PROGRAM_FOLDERS: &[&str] = &["/bin", "/sbin", "/usr", "/usr/bin", "/usr/sbin"];

/// System folders that `metadata` may name. Every box has its own, so the entry adds nothing.
const ALWAYS_PRESENT: &[&str] = &["/", "/etc", "/tmp", "/private/tmp", "/var"];

/// The system's own credentials. A config can name no path at, in or above one of these.
#[rustfmt::skip]
const SYSTEM_SECRETS: &[&str] = &[
    "/Library/Application Support/com.apple.TCC", "/Library/Keychains", "/etc/gshadow",
    "/etc/master.passwd", "/etc/shadow", "/etc/sudoers", "/etc/sudoers.d",
    "/private/etc/master.passwd", "/private/etc/sudoers", "/private/etc/sudoers.d",
    "/private/var/db/SystemKey", "/private/var/db/dslocal", "/var/db/SystemKey", "/var/db/dslocal",
];

/// Where other programs keep credentials, relative to the operator's home.
#[rustfmt::skip]
const CREDENTIAL_STORES: &[&str] = &[
    ".aws", ".config/gcloud", ".config/google-chrome", ".docker", ".gnupg", ".kube", ".mozilla",
    ".netrc", ".ssh", "Library/Application Support/Firefox",
    "Library/Application Support/Google/Chrome", "Library/Keychains",
];

/// Further places with a log-in. A config may name one, and a grant on a command line may not.
#[rustfmt::skip]
pub(crate) const LOGINS: &[&str] = &[
    ".azure", ".cargo/credentials.toml", ".claude/.credentials.json", ".codex/auth.json",
    ".config/gh", ".git-credentials", ".gemini/oauth_creds.json", ".local/share/keyrings",
    ".local/share/opencode/auth.json", ".password-store", ".pi/agent/auth.json",
];

/// The paths that [`crate::grantable`] refuses, by their usual names. No file is looked at, so the lists say nothing of
/// what the host has.
pub struct Ungrantable {
    /// No grant may be at, in or above one of these.
    pub closed: Vec<PathBuf>,
    /// No grant may be at or above one of these.
    pub too_wide: Vec<PathBuf>,
}

impl Ungrantable {
    pub fn by_name(host_env: &HostEnv) -> Self {
        // Both are links into /run.
        let in_run = ["/var/lock", "/var/run"].as_slice();
        let names = [KERNEL_TREES, in_run, SYSTEM_SECRETS, CREDENTIAL_STORES, LOGINS].concat();
        let closed = names.into_iter().map(|name| host_env.home.join(name));
        let too_wide = SYSTEM_FOLDERS.iter().map(PathBuf::from);
        Self {
            closed: closed.chain(host_env.own_folders().map(PathBuf::from)).collect(),
            too_wide: too_wide.chain([host_env.home.clone()]).collect(),
        }
    }
}

fn is_one_of(path: &Path, list: &[&str]) -> bool {
    list.iter().any(|listed| path == Path::new(listed))
}

fn refuse(path: &Path, reason: &str, fix: &str) -> Diagnostic {
    Diagnostic::new(format!("{} is refused beneath every grant: {reason}", path.display()), fix)
}

pub(crate) fn adds_nothing(list: List, path: &Path) -> bool {
    list == List::Metadata && is_one_of(path, ALWAYS_PRESENT)
}

pub(crate) fn check_outside_kernel_trees(path: &Path) -> Result<(), Diagnostic> {
    let Some(tree) = KERNEL_TREES.iter().find(|tree| path.starts_with(tree)) else { return Ok(()) };
    let reason = format!("{tree} leads to the host's devices, processes or services");
    Err(refuse(path, &reason, "remove it; a box has its own /dev and /proc"))
}

/// Refuses a kernel tree, a whole system folder and the system's credentials. `list` is
/// `None` for a workspace or a root.
pub(crate) fn check_system(resolved: &Resolved, list: Option<List>) -> Result<(), Diagnostic> {
    for path in [&resolved.written, &resolved.path] {
        check_outside_kernel_trees(path)?;
        let library = list == Some(List::Read) && is_one_of(path, LIBRARY_FOLDERS);
        let programs = list == Some(List::Exec) && is_one_of(path, PROGRAM_FOLDERS);
        if is_one_of(path, SYSTEM_FOLDERS) && !library && !programs {
            return Err(refuse(path, "it is a system directory", "name a path inside it"));
        }
        if let Some(secret) = SYSTEM_SECRETS.iter().find(|secret| overlap(path, Path::new(secret)))
        {
            let reason = format!("{secret} holds the system's own credentials");
            return Err(refuse(path, &reason, "name a path that does not reach it"));
        }
    }
    Ok(())
}

/// The places where other programs keep the operator's credentials.
pub(crate) struct CredentialStores(Vec<Resolved>);

impl CredentialStores {
    pub fn under(home: &Path) -> Self {
        let stores = CREDENTIAL_STORES.iter().map(|name| {
            let written = home.join(name);
            // A path that the operator cannot resolve is out of the box's reach too, so it stays as
            // written.
            Resolved::new(written.clone()).unwrap_or_else(|_| Resolved {
                path: written.clone(),
                written,
                links: Vec::new(),
            })
        });
        Self(stores.collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Resolved> {
        self.0.iter()
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.0.iter().map(|store| store.path.clone()).collect()
    }

    /// The usual name of the store that `path` is, or lies in.
    pub fn holding(&self, path: &Path) -> Option<&Path> {
        let store = self.0.iter().find(|store| path.starts_with(&store.path))?;
        Some(&store.written)
    }

    /// Refuses a path that contains a store. A missing store counts, since it may be created
    /// while the box runs.
    pub fn check_not_enclosed_by(&self, path: &Path) -> Result<(), Diagnostic> {
        let encloses = |store: &&Resolved| {
            [&store.path].into_iter().chain(&store.links).any(|part| strictly_inside(part, path))
        };
        let Some(store) = self.0.iter().find(encloses) else { return Ok(()) };
        let reason = format!("it encloses the credential store {}", store.written.display());
        Err(refuse(path, &reason, "name the paths inside it that are needed"))
    }
}
