//! Renders a description as a Seatbelt profile. Touches no file, so it runs and is tested on any host.
//!
//! Of the rules on one operation, the last that matches wins, and a rule that names the operation wins over
//! one with a wildcard. So paths go from the top down, and every rule on files names its operations too.

mod basics;
mod quoting;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::{Access, Network, Sandbox, SandboxError, SandboxKind};
use quoting::{any_case, quoted};

const LOOK: &str = "file-read-metadata file-test-existence";
const READ: &str =
    "file-read* file-read-data file-read-metadata file-test-existence file-map-executable";
const WRITE: &str = "file-write-create file-write-data file-write-mode file-write-times \
                     file-write-unlink file-write-xattr file-link";
/// Adds `setattrlist`, which sets set-ID bits and ACLs past the rules that name them. So no workload is allowed this,
/// although `utimensat` needs it too.
const ANY_WRITE: &str = "file-write*";
const RUN: &str = "process-exec";
const SOCKETS: &str = "network-bind network-inbound network-outbound";
/// The volume with the user's files is also reached under this path.
const DATA_VOLUME: &str = "/System/Volumes/Data";

type Result<T> = std::result::Result<T, SandboxError>;

struct Profile<'a> {
    sandbox: &'a Sandbox,
    text: String,
}

pub fn profile(sandbox: &Sandbox) -> Result<String> {
    let mut profile = Profile { sandbox, text: basics::FIRST.into() };
    profile.text += match sandbox.kind {
        SandboxKind::Workload { .. } => basics::WORKLOAD,
        SandboxKind::Service(_) => basics::SERVICE,
    };
    profile.network();
    profile.files()?;
    profile.ancestors()?;
    Ok(profile.text + basics::LAST)
}

impl Profile<'_> {
    fn rule(&mut self, verdict: &str, operations: &str, filter: &str) {
        self.text += &format!("({verdict} {operations} {filter})\n");
    }

    fn network(&mut self) {
        let Sandbox { network, dials, listens, kind, .. } = self.sandbox;
        if *network == Network::Host {
            self.text += basics::INTERNET;
            if matches!(kind, SandboxKind::Workload { .. }) {
                self.text += basics::TRUST;
            }
        }
        for port in dials.iter().chain(listens) {
            self.rule("allow", "network-outbound", &format!("(remote tcp \"localhost:{port}\")"));
        }
        for port in listens {
            self.rule(
                "allow",
                "network-bind network-inbound",
                &format!("(local tcp \"localhost:{port}\")"),
            );
        }
        // The gateway is handed its listeners, and can bind no other.
        if matches!(kind, SandboxKind::Service(_)) && *network == Network::Host {
            self.rule("allow", "network-inbound", "(local tcp \"localhost:*\")");
        }
    }

    fn files(&mut self) -> Result<()> {
        let Sandbox { mounts, hidden, frozen, programs, .. } = self.sandbox;
        let mut accesses = BTreeMap::<&PathBuf, BTreeSet<Access>>::new();
        for mount in mounts {
            if mount.source != mount.path {
                let path = mount.source.clone();
                let cause = "it would be shown under another path";
                return Err(SandboxError::UnrepresentablePath { path, cause });
            }
            accesses.entry(&mount.path).or_default().insert(mount.access);
        }
        let listed = programs.iter().flatten();
        let paths: BTreeSet<_> =
            accesses.keys().copied().chain(hidden).chain(frozen).chain(listed).collect();
        for path in paths {
            for access in accesses.get(path).into_iter().flatten() {
                self.allow(path, *access)?;
            }
            if programs.as_ref().is_some_and(|programs| programs.contains(path)) {
                self.rule("allow", RUN, &format!("(subpath {})", quoted(path)?));
            }
            if hidden.contains(path) {
                self.deny(path, &format!("{READ} {ANY_WRITE} {WRITE} {RUN} {SOCKETS}"))?;
            } else if frozen.contains(path) {
                self.deny(path, &format!("{ANY_WRITE} {WRITE}"))?;
            }
        }
        // These rules come last, since the rules of a nested grant would override them.
        let writable = || mounts.iter().filter(|mount| mount.access.writes());
        let is_writable = |path: &&Path| writable().any(|mount| path.starts_with(&mount.path));
        let above = hidden.iter().chain(frozen).flat_map(|path| path.ancestors().skip(1));
        let tops = writable().map(|mount| mount.path.as_path());
        // A rename would take a rule's path away from its file, and a link would lead it to another.
        for path in above.filter(is_writable).chain(tops).collect::<BTreeSet<_>>() {
            let itself = format!("(literal {})", quoted(path)?);
            self.rule("deny", "file-write-unlink", &itself);
            self.rule(
                "deny",
                "file-write-create",
                &format!("(require-all {itself} (vnode-type SYMLINK))"),
            );
        }
        Ok(())
    }

    fn allow(&mut self, path: &Path, access: Access) -> Result<()> {
        let tree = format!("(subpath {})", quoted(path)?);
        self.rule("allow", if access.reads() { READ } else { LOOK }, &tree);
        if access == Access::List {
            self.rule(
                "allow",
                "file-read-data",
                &format!("(require-all {tree} (vnode-type DIRECTORY))"),
            );
        }
        if access.reads() && self.sandbox.programs.is_none() {
            self.rule("allow", RUN, &tree);
        }
        if access.writes() {
            self.rule("allow", WRITE, &tree);
            if matches!(self.sandbox.kind, SandboxKind::Service(_)) {
                self.rule("allow", ANY_WRITE, &tree);
            }
        }
        match access {
            Access::Connect => self.rule("allow", "network-outbound", &tree),
            Access::Full => self.rule("allow", SOCKETS, &tree),
            _ => {}
        }
        Ok(())
    }

    fn deny(&mut self, path: &Path, operations: &str) -> Result<()> {
        let twin = Path::new(DATA_VOLUME).join(path.strip_prefix("/").unwrap_or(path));
        let mut filters = format!("(subpath {}) (subpath {})", quoted(path)?, quoted(&twin)?);
        // If the path is absent, the sandbox could create it in another letter case, which the volume treats as the
        // same name.
        let mut around = self.sandbox.mounts.iter().filter(|mount| mount.access.writes());
        if let Some(tree) = around.find(|mount| path.starts_with(&mount.path) && path != mount.path)
        {
            filters += &format!(
                " (require-all (subpath {}) (regex #\"{}\"))",
                quoted(&tree.path)?,
                any_case(path, &tree.path)
            );
        }
        self.rule("deny", operations, &filters);
        Ok(())
    }

    /// Lets the sandbox look up the folders and symbolic links that lead to what it can see.
    fn ancestors(&mut self) -> Result<()> {
        let Sandbox { mounts, hidden, folders, links, .. } = self.sandbox;
        let shown = mounts.iter().map(|mount| &mount.path).filter(|path| !hidden.contains(*path));
        let above = shown.flat_map(|path| path.ancestors().skip(1));
        let entered = folders.iter().chain(links.keys()).flat_map(|path| path.ancestors());
        for path in above.chain(entered).collect::<BTreeSet<_>>() {
            self.rule("allow", LOOK, &format!("(literal {})", quoted(path)?));
        }
        Ok(())
    }
}
