//! Says which changes of a git config are safe: those that neither run a program nor send existing work elsewhere.
//!
//! Git itself parses both texts. Every key that is not listed here must keep its values and their order.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use bulkhead_preset::plumbing::Repository;

use crate::places::{GitFile, Places};
use crate::{Safe, TIMEOUT};

/// These are safe with any value. One that ends in a dot stands for its section.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "advice.", "color.", "column.", "branch.autosetupmerge", "branch.autosetuprebase", "branch.sort",
    "checkout.defaultremote", "commit.cleanup", "commit.verbose", "core.abbrev", "core.autocrlf", "core.bare",
    "core.eol", "core.filemode", "core.ignorecase", "core.logallrefupdates", "core.longpaths",
    "core.precomposeunicode", "core.quotepath", "core.repositoryformatversion", "core.safecrlf",
    "core.sparsecheckout", "core.sparsecheckoutcone", "core.symlinks", "core.untrackedcache", "core.whitespace",
    "diff.algorithm", "diff.renames", "extensions.objectformat", "extensions.refstorage",
    "extensions.relativeworktrees", "extensions.worktreeconfig", "fetch.prune", "gc.auto", "index.sparse",
    "init.defaultbranch", "lfs.repositoryformatversion", "log.date", "merge.conflictstyle", "merge.ff", "pull.ff",
    "pull.rebase", "push.autosetupremote", "rebase.autosquash", "rebase.autostash", "rerere.enabled",
    "submodule.active", "tag.sort", "user.email", "user.name",
];
/// These give up a protection, so they are safe only in a repository that a box has made.
const HARMLESS_IF_OWN: [&str; 3] = ["commit.gpgsign", "push.default", "tag.gpgsign"];
const REMOTE_SCHEMES: [&str; 4] = ["git://", "http://", "https://", "ssh://"];

/// A larger config is held. A section's name is repeated in each of its keys, so both are limited.
const MAX_CONFIG_BYTES: usize = 256 << 10;
const MAX_LINE_BYTES: usize = 4096;
const MAX_ENTRIES: usize = 4000;

type Entries = [(String, String)];

#[derive(Default)]
pub(crate) struct ConfigReview {
    /// The remotes that this run has added, by config. No existing work goes to them, so they may be changed again.
    added_remotes: HashSet<(PathBuf, String)>,
    /// The names of the remotes that any box has added to the repository.
    pub box_remotes: BTreeSet<String>,
}

/// One change of one config.
struct Comparison<'a> {
    file: &'a GitFile<'a>,
    before: &'a Entries,
    after: &'a Entries,
    is_own: bool,
    places: &'a Places,
    review: &'a ConfigReview,
    pinned: Vec<PathBuf>,
}

impl ConfigReview {
    pub fn check(
        &mut self,
        git: &Path,
        file: &GitFile<'_>,
        texts: [&[u8]; 2],
        is_own: bool,
        places: &Places,
    ) -> Option<Safe> {
        let parse = |text: &[u8]| {
            let is_small = text.len() <= MAX_CONFIG_BYTES
                && text.split(|byte| *byte == b'\n').all(|line| line.len() <= MAX_LINE_BYTES)
                && text.iter().filter(|byte| **byte == b'\n').count() <= MAX_ENTRIES;
            match text {
                [] => Some(Vec::new()),
                _ if is_small => Repository::parse_config(git, text, TIMEOUT).ok(),
                _ => None,
            }
        };
        let [before, after] = texts.map(parse);
        let (before, after) = (&before?, &after?);
        let mut comparison =
            Comparison { file, before, after, is_own, places, review: self, pinned: Vec::new() };
        let keys: BTreeSet<&str> =
            before.iter().chain(after).map(|(key, _)| key.as_str()).collect();
        let changed: BTreeSet<&str> =
            keys.into_iter().filter(|key| values(before, key) != values(after, key)).collect();
        // The order says whether a key or an included file wins.
        let others = |entries: &'_ Entries| -> Vec<(String, String)> {
            entries.iter().filter(|(key, _)| !changed.contains(key.as_str())).cloned().collect()
        };
        if others(before) != others(after) || !changed.iter().all(|key| comparison.is_safe(key)) {
            return None;
        }
        let pinned = comparison.pinned;
        for name in remotes(after).difference(&remotes(before)) {
            self.added_remotes.insert((file.path.into(), (*name).into()));
            self.box_remotes.extend((!is_own).then(|| (*name).into()));
        }
        let urls = |entries: &Entries| -> BTreeSet<String> {
            entries
                .iter()
                .filter(|(key, _)| key.ends_with(".url"))
                .map(|(_, url)| url.clone())
                .collect()
        };
        Some(Safe { pinned, urls: &urls(after) - &urls(before) })
    }
}

impl Comparison<'_> {
    fn is_safe(&mut self, key: &str) -> bool {
        let new = values(self.after, key);
        let Some((section, subsection, name)) = parts(key) else {
            let is_listed =
                |listed: &&str| key == *listed || listed.ends_with('.') && key.starts_with(listed);
            return HARMLESS.iter().any(is_listed)
                || self.is_own && HARMLESS_IF_OWN.contains(&key)
                || key == "core.worktree" && new.iter().all(|path| self.is_a_work_tree(path));
        };
        // A worktree's own config is read together with another, which this review does not see.
        if self.file.path.ends_with("config.worktree") {
            return false;
        }
        match (section, name) {
            ("color", _)
            | ("branch", "description" | "merge" | "rebase" | "vscode-merge-base")
            | ("submodule", "active") => true,
            ("branch", "gh-merge-base")
            | ("lfs", "access" | "locksverify")
            | ("remote", "gh-resolved") => true,
            ("submodule", "update") => {
                new.iter().all(|how| ["checkout", "merge", "none", "rebase"].contains(how))
            }
            ("branch", "remote") => new.iter().all(|remote| self.may_follow(key, remote)),
            ("remote", "url") => {
                self.may_set(subsection) && new.iter().all(|url| self.is_a_plain_url(url))
            }
            ("remote", "fetch") => self.is_own || new.iter().all(|refspec| only_tracks(refspec)),
            ("remote", "partialclonefilter" | "promisor" | "tagopt") => self.is_own,
            // It is only used to clone the submodule, whose own config is then reviewed.
            ("submodule", "url") => new.iter().all(|url| self.is_a_plain_url(url)),
            _ => false,
        }
    }

    /// Whether no push that worked before goes elsewhere once this remote has another URL, or none.
    fn may_set(&self, remote: &str) -> bool {
        let existing = remotes(self.before);
        let is_named = |entries: &Entries| {
            let names_a_remote = |key: &str| {
                [".remote", ".pushremote", ".pushdefault"].iter().any(|it| key.ends_with(it))
            };
            entries.iter().any(|(key, value)| value == remote && names_a_remote(key))
        };
        let is_removed = !remotes(self.after).contains(remote);
        if self.is_own || self.was_added(remote) && (is_removed || !is_named(self.before)) {
            return true;
        }
        let has_includes = self.before.iter().any(|(key, _)| key.starts_with("include"));
        // Without an upstream, a push goes to `origin` if there is one. A name with `/` or `:` would stand in for a URL.
        let takes_over = remote == "origin" && !existing.is_empty()
            || remote.contains(['/', ':'])
            || remote == ".";
        !existing.contains(remote) && !is_named(self.before) && !has_includes && !takes_over
    }

    /// Whether a branch may get this remote, which its pushes then go to.
    fn may_follow(&self, key: &str, remote: &str) -> bool {
        let existing = remotes(self.after);
        let url = format!("remote.{remote}.url");
        let is_in_the_project = values(self.after, &url)
            .iter()
            .all(|url| !is_remote(url) && self.local_path(url).is_some());
        let is_usual =
            remote == "origin" || existing.len() == 1 || !self.review.box_remotes.contains(remote);
        let is_new = values(self.before, key).is_empty();
        // A remote that this very change adds is the box's too.
        let is_known = remotes(self.before).contains(remote);
        remote == "." || is_known && (self.is_own || is_new && (is_usual || is_in_the_project))
    }

    fn was_added(&self, remote: &str) -> bool {
        self.review.added_remotes.contains(&(self.file.path.into(), remote.into()))
    }

    fn is_a_plain_url(&mut self, url: &str) -> bool {
        if is_remote(url) {
            return true;
        }
        self.local_path(url).map(|path| self.pinned.push(path.join(".git"))).is_some()
    }

    /// A push to a folder runs its hooks, so that must be a place where hooks are reviewed.
    fn local_path(&self, url: &str) -> Option<PathBuf> {
        // Git decodes the escapes in a URL, and takes `a:b` for a host.
        let text = url.strip_prefix("file://").unwrap_or(url);
        let is_from_the_top = self.file.names == ["config"] && self.file.folder.ends_with(".git");
        if text.contains(['%', ':']) || !(text.starts_with('/') || is_from_the_top && text == url) {
            return None;
        }
        let top = self.file.folder.parent()?;
        let path = self.places.resolve(top, text, top)?;
        // Git would follow a file of any name, if it has the form of a `.git` file.
        let is_no_file = path.symlink_metadata().is_ok_and(|it| it.is_dir()) || !path.exists();
        (is_no_file && self.places.git_file(&path).is_none_or(|it| it.names.is_empty()))
            .then_some(path)
    }

    /// A submodule's config names its folder, in which git will write.
    fn is_a_work_tree(&mut self, text: &str) -> bool {
        let GitFile { path, folder, names } = self.file;
        let Some((own, top)) =
            path.parent().zip(folder.parent()).filter(|_| names.contains(&"modules"))
        else {
            return false;
        };
        let tree =
            self.places.resolve(own, text, top).filter(|tree| self.places.git_file(tree).is_none());
        // Otherwise git would put the submodule's files among an editor's or an agent's settings.
        let is_hidden = |tree: &PathBuf| {
            let below = tree.strip_prefix(top).unwrap_or(tree);
            let below = below.strip_prefix(".claude/worktrees").unwrap_or(below);
            below.as_os_str().is_empty()
                || below.iter().any(|name| name.as_encoded_bytes().starts_with(b"."))
        };
        // An index would call cargo's output just `debug` in a work tree that is its `target`.
        let is_above_output = |tree: &PathBuf| self.places.is_unreviewed(&tree.join("debug"));
        let tree = tree.filter(|tree| !is_above_output(tree));
        tree.filter(|tree| !is_hidden(tree)).map(|tree| self.pinned.push(tree)).is_some()
    }
}

fn values<'a>(entries: &'a Entries, key: &str) -> Vec<&'a str> {
    entries.iter().filter(|(own, _)| own == key).map(|(_, value)| value.as_str()).collect()
}

/// The section, subsection and name of a key that has all three.
fn parts(key: &str) -> Option<(&str, &str, &str)> {
    let (section, rest) = key.split_once('.')?;
    let (subsection, name) = rest.rsplit_once('.')?;
    Some((section, subsection, name))
}

fn remotes(entries: &Entries) -> BTreeSet<&str> {
    let keys = entries.iter().filter_map(|(key, _)| parts(key));
    keys.filter(|(section, _, name)| (*section, *name) == ("remote", "url"))
        .map(|(_, remote, _)| remote)
        .collect()
}

/// Whether it names a host, for a transport that is built into git. Any other runs a helper program.
fn is_remote(url: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
    let authority = match REMOTE_SCHEMES.iter().find_map(|scheme| url.strip_prefix(scheme)) {
        Some(rest) => rest.split(['/', ':']).next(),
        None => url
            .split_once(':')
            .filter(|(_, path)| !path.starts_with([':', '-']) && !path.starts_with("//"))
            .map(|it| it.0),
    };
    let is_a_host = |text: &str| {
        text.chars().all(is_plain)
            && text.split('@').all(|it| !it.is_empty() && !it.starts_with('-'))
    };
    authority.is_some_and(is_a_host) && !url.contains(|c: char| c.is_control() || c.is_whitespace())
}

/// Whether a fetch writes only remote-tracking branches.
fn only_tracks(refspec: &str) -> bool {
    refspec
        .split_once(':')
        .is_some_and(|(_, to)| to.starts_with("refs/remotes/") && !to.contains(':'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_transport_of_gits_own_is_a_plain_remote() {
        for url in ["https://a.test/b.git", "ssh://git@a.test:22/b", "git@a.test:b/c.git"] {
            assert!(is_remote(url), "{url}");
        }
        for url in [
            "ext::sh -c a",
            "a::b",
            "s3://a/b",
            "-oProxyCommand=a:b",
            "ssh://-a/b",
            "a@-b:c",
            "./a:b",
            "/a",
            "a:-b",
        ] {
            assert!(!is_remote(url), "{url}");
        }
    }
}
