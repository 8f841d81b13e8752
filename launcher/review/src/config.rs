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

type Entries = [(String, String)];

#[derive(Default)]
pub(crate) struct ConfigReview {
    /// The remotes that this run has added, by config. No existing work goes to them, so they may be changed again.
    added_remotes: HashSet<(PathBuf, String)>,
}

/// One change of one config.
struct Comparison<'a> {
    file: &'a GitFile<'a>,
    before: &'a Entries,
    after: &'a Entries,
    is_own: bool,
    places: &'a Places,
    added_remotes: &'a HashSet<(PathBuf, String)>,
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
            if text.is_empty() {
                Some(Vec::new())
            } else {
                Repository::parse_config(git, text, TIMEOUT).ok()
            }
        };
        let [before, after] = texts.map(parse);
        let (before, after) = (&before?, &after?);
        let added_remotes = &self.added_remotes;
        let mut comparison =
            Comparison { file, before, after, is_own, places, added_remotes, pinned: Vec::new() };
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
        let added = remotes(after).into_iter().filter(|name| !remotes(before).contains(name));
        self.added_remotes.extend(added.map(|name| (file.path.into(), name.into())));
        Some(Safe { pinned })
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
        if self.is_own || self.was_added(remote) {
            return true;
        }
        let existing = remotes(self.before);
        let is_named = self.before.iter().any(|(key, value)| {
            value == remote
                && [".remote", ".pushremote", ".pushdefault"].iter().any(|it| key.ends_with(it))
        });
        let has_includes = self.before.iter().any(|(key, _)| key.starts_with("include"));
        // Without an upstream, a push goes to `origin` if there is one. A name with `/` or `:` would stand in for a URL.
        let takes_over = remote == "origin" && !existing.is_empty()
            || remote.contains(['/', ':'])
            || remote == ".";
        !existing.contains(remote) && !is_named && !has_includes && !takes_over
    }

    /// Whether a branch may get this remote, which its pushes then go to.
    fn may_follow(&self, key: &str, remote: &str) -> bool {
        let existing = remotes(self.after);
        let is_in_use = self.before.iter().any(|(key, value)| {
            value == remote
                && parts(key)
                    .is_some_and(|(section, _, name)| (section, name) == ("branch", "remote"))
        });
        let url = format!("remote.{remote}.url");
        let is_in_the_project = values(self.after, &url)
            .iter()
            .all(|url| !is_remote(url) && self.local_path(url).is_some());
        let is_usual = remote == "origin" || existing.len() == 1 || is_in_use;
        let is_new = values(self.before, key).is_empty();
        remote == "."
            || existing.contains(remote) && (self.is_own || is_in_the_project || is_new && is_usual)
    }

    fn was_added(&self, remote: &str) -> bool {
        self.added_remotes.contains(&(self.file.path.into(), remote.into()))
    }

    fn is_a_plain_url(&mut self, url: &str) -> bool {
        if is_remote(url) {
            return true;
        }
        self.local_path(url).map(|path| self.pinned.push(path)).is_some()
    }

    /// A push to a folder runs its hooks, so that must be a place where hooks are reviewed.
    fn local_path(&self, url: &str) -> Option<PathBuf> {
        // Git decodes the escapes in a URL, and takes `a:b` for a host.
        let text = url.strip_prefix("file://").unwrap_or(url);
        let is_from_the_top = self.file.names == ["config"] && self.file.folder.ends_with(".git");
        if text.contains(['%', ':']) || !text.starts_with('/') && !(is_from_the_top && text == url)
        {
            return None;
        }
        let top = self.file.folder.parent()?;
        let path = self.places.resolve(top, text, top)?;
        self.places.git_file(&path).is_none_or(|it| it.names.is_empty()).then_some(path)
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
            below.file_name().is_none_or(|name| name.as_encoded_bytes().starts_with(b"."))
        };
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
