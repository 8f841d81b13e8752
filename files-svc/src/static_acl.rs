//! What the config decides before the policy is asked: hard denies, then direct grants. Touches no file.

use std::path::Path;

use bulkhead_checkpoint::proto::files_setup::{Caller, Grant, Protected};
use bulkhead_checkpoint::proto::{FileOperation as Operation, Floor};
use bulkhead_checkpoint::text;

#[derive(Debug, PartialEq)]
pub(crate) enum AclResult {
    /// No decision is needed.
    Granted,
    /// The policy decides.
    Governed,
    /// A hard deny, which no permit overrides.
    Refused(Floor),
    /// Refused only because nothing grants or governs the path.
    Outside(Floor),
}

pub(crate) struct StaticAcl {
    pub callers: Vec<Caller>,
    pub protected: Vec<Protected>,
}

impl StaticAcl {
    /// The callers whose sandboxes may have the path in the view.
    #[cfg(target_os = "linux")]
    pub fn callers_with<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a str> {
        let has_it = |caller: &&Caller| {
            lies_in(path, &caller.governed)
                || caller.grants.iter().any(|grant| is_within(bytes(path), &grant.path))
        };
        self.callers.iter().filter(has_it).map(|caller| caller.name.as_str())
    }

    /// The paths at which a sandbox may have the view mounted.
    #[cfg(target_os = "linux")]
    pub fn tops(&self) -> impl Iterator<Item = &Path> {
        let grants = self.callers.iter().flat_map(|caller| &caller.grants).map(|grant| &grant.path);
        let governed = self.callers.iter().flat_map(|caller| &caller.governed);
        governed.chain(grants).map(|top| text::path(top))
    }

    pub fn check(&self, caller: &str, path: &Path, operation: Operation) -> AclResult {
        let Some(caller) = self.callers.iter().find(|known| known.name == caller) else {
            return refused("is asked for by a caller that has no view", false);
        };
        let passes_through = matches!(operation, Operation::ReadMetadata | Operation::ChangeDir);
        let granted = caller.grants.iter().any(|grant| covers(grant, path, operation));
        let governed = lies_in(path, &caller.governed);
        let ask_policy = governed && !granted;

        let leads_to_a_grant =
            passes_through && caller.grants.iter().any(|grant| is_above(path, &grant.path));

        for Protected { path: protected, reason, read_only, unless_granted } in &self.protected {
            let readable =
                || lies_in(path, read_only) || passes_through && leads_to(path, read_only);
            let excepted = || {
                only_reads(operation) && readable()
                    || *unless_granted && (granted || leads_to_a_grant)
            };
            if is_within(bytes(path), protected) && !excepted() {
                return refused(reason, ask_policy);
            }
            let displaces =
                matches!(operation, Operation::Rename | Operation::RemoveDir | Operation::Symlink);
            if displaces && is_above(path, protected) {
                return refused(&format!("leads to a path that {reason}"), ask_policy);
            }
        }
        // A link above a denied path would let it be filled under another name.
        if lies_in(path, &caller.deny)
            || operation == Operation::Symlink && leads_to(path, &caller.deny)
        {
            return refused("is, or leads to, a path in the `deny` list of box.toml", ask_policy);
        }
        if granted || leads_to_a_grant || passes_through && leads_to(path, &caller.governed) {
            AclResult::Granted
        } else if governed {
            AclResult::Governed
        } else {
            AclResult::Outside(hard_deny("is not granted for this in box.toml", false))
        }
    }
}

/// Whether a direct grant permits the operation on the path.
fn covers(grant: &Grant, path: &Path, operation: Operation) -> bool {
    let top = text::path(&grant.path);
    let allowed = match operation {
        Operation::Unspecified => false,
        Operation::ReadMetadata | Operation::ChangeDir | Operation::Exec | Operation::ReadLink => {
            grant.metadata || grant.list || grant.read || grant.write
        }
        Operation::Enumerate => grant.list || grant.read,
        Operation::ReadContent => grant.read,
        Operation::WriteContent | Operation::SetPermissions => grant.write,
        Operation::CreateDir
        | Operation::Symlink
        | Operation::RemoveFile
        | Operation::RemoveDir
        | Operation::Rename => grant.write && path != top,
    };
    allowed && is_within(bytes(path), &grant.path) && !lies_in(path, &grant.except)
}

fn only_reads(operation: Operation) -> bool {
    use Operation::{ChangeDir, Enumerate, Exec, ReadContent, ReadLink, ReadMetadata};
    matches!(operation, ChangeDir | Enumerate | Exec | ReadContent | ReadLink | ReadMetadata)
}

fn refused(reason: &str, ask_policy: bool) -> AclResult {
    AclResult::Refused(hard_deny(reason, ask_policy))
}

fn hard_deny(reason: &str, ask_policy: bool) -> Floor {
    Floor { gate: "reach-floor".into(), reason: reason.into(), before_policy: !ask_policy }
}

fn lies_in(path: &Path, trees: &[Vec<u8>]) -> bool {
    trees.iter().any(|tree| is_within(bytes(path), tree))
}

/// Whether `place` lies strictly below `path`.
fn is_above(path: &Path, place: &[u8]) -> bool {
    is_within(place, bytes(path)) && !is_within(bytes(path), place)
}

/// Whether one of `places` lies at or below `path`.
fn leads_to(path: &Path, places: &[Vec<u8>]) -> bool {
    places.iter().any(|place| is_within(place, bytes(path)))
}

/// A faster `Path::starts_with`. Most paths outside the tree lack its last name, which a byte comparison shows.
fn is_within(path: &[u8], tree: &[u8]) -> bool {
    let last_name = tree.rsplit(|byte| *byte == b'/').find(|name| !matches!(name, [] | [b'.']));
    last_name.is_none_or(|name| path.split(|byte| *byte == b'/').any(|own| own == name))
        && text::path(path).starts_with(text::path(tree))
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_encoded_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn static_acl() -> StaticAcl {
        let grant = |path: &str| Grant { path: path.into(), ..Grant::default() };
        let agent = Caller {
            name: "agent".into(),
            grants: vec![
                Grant { read: true, except: vec!["/h/docs/box".into()], ..grant("/h/docs") },
                Grant { write: true, ..grant("/out") },
                Grant { list: true, ..grant("/names") },
            ],
            deny: vec!["/h/docs/private".into()],
            governed: vec!["/h".into(), "/h/a/project".into()],
        };
        let state = Protected {
            path: "/h/x/state".into(),
            reason: "is the box's own".into(),
            unless_granted: false,
            read_only: vec!["/h/x/state/trust/cert.pem".into()],
        };
        StaticAcl { callers: vec![agent], protected: vec![state] }
    }

    fn letter(path: &str, operation: Operation) -> char {
        match static_acl().check("agent", Path::new(path), operation) {
            AclResult::Granted => 'G',
            AclResult::Governed => 'P',
            AclResult::Refused(_) | AclResult::Outside(_) => 'R',
        }
    }

    #[test]
    fn hard_denies_come_before_grants_and_grants_before_the_policy() {
        use Operation::*;
        for (path, operation, expected) in [
            ("/h/docs/a", ReadContent, 'G'),
            ("/h/docs/a", WriteContent, 'P'),
            ("/h/docs2/a", ReadContent, 'P'),
            ("/h/docs/box/a", ReadContent, 'P'),
            ("/h/docs/private/a", ReadContent, 'R'),
            ("/out/a", WriteContent, 'G'),
            ("/out/a", ReadContent, 'R'),
            ("/out", RemoveDir, 'R'),
            ("/names/a", Enumerate, 'G'),
            ("/names/a", ReadContent, 'R'),
            ("/h/a", ChangeDir, 'G'),
            ("/h/a/project", ChangeDir, 'G'),
            ("/h/a/project", Enumerate, 'P'),
            ("/h/x/state/private", ReadMetadata, 'R'),
            ("/h/x/state/trust", ReadMetadata, 'P'),
            ("/h/x/state/trust", Enumerate, 'R'),
            ("/h/x/state/trust/cert.pem", ReadContent, 'P'),
            ("/h/x/state/trust/cert.pem", WriteContent, 'R'),
            ("/h/x", Rename, 'R'),
            ("/h/x", Enumerate, 'P'),
        ] {
            assert_eq!(letter(path, operation), expected, "{operation:?} {path}");
        }
    }

    #[test]
    fn a_caller_that_the_setup_does_not_name_reaches_nothing() {
        let result = static_acl().check("tool.x", Path::new("/h/docs/a"), Operation::ReadMetadata);
        assert!(matches!(result, AclResult::Refused(hard_deny) if hard_deny.before_policy));
    }
}
