//! Git's settings, parted into those that may name a program and those that may not.

use bulkhead_preset::{GitSetting, TrustedPaths};

pub(crate) const SSH_COMMAND: &str = "core.sshcommand";

pub(crate) struct Settings {
    /// The user's and the system's, from files that no box can write. Their includes have been expanded.
    pub own: Vec<GitSetting>,
    /// The repository's. They may have come with a download.
    pub local: Vec<GitSetting>,
}

impl Settings {
    pub fn new(all: &[GitSetting], trusted_paths: &TrustedPaths<'_>) -> Self {
        let (local, mut own): (Vec<_>, Vec<_>) = all.iter().cloned().partition(|it| it.is_local);
        let mut files: Vec<_> = own.iter().map(|it| it.file.clone()).collect();
        files.dedup();
        files.retain(|file| trusted_paths.real_if_trusted(file).is_some());
        own.retain(|it| files.contains(&it.file) && !it.key.starts_with("include"));
        Self { own, local }
    }

    pub fn own(&self, key: &str) -> Option<&str> {
        self.own.iter().rfind(|it| it.key == key).map(|it| it.value.as_str())
    }

    /// Only for a setting that picks among what the user has, and runs nothing.
    pub fn any(&self, key: &str) -> Option<&str> {
        self.local.iter().rfind(|it| it.key == key).map(|it| it.value.as_str()).or(self.own(key))
    }

    /// The key that the repository picks with `core.sshCommand = ssh -i KEY`, if the command says no more than that.
    pub fn local_identity(&self) -> Option<String> {
        let words = shlex::split(&self.local.iter().rfind(|it| it.key == SSH_COMMAND)?.value)?;
        let mut words: Vec<_> = words.iter().map(String::as_str).collect();
        words.retain(|word| {
            !["-o", "IdentitiesOnly=yes", "-oIdentitiesOnly=yes", "-F", "/dev/null"].contains(word)
        });
        if let ["ssh", "-i", key] = words[..] { Some(key.into()) } else { None }
    }

    /// Applies the user's longest `url.<base>.<kind>` that fits, as git does.
    pub fn rewrite(&self, url: &str, kind: &str) -> Option<String> {
        let rewritten = |it: &GitSetting| {
            let base = it.key.strip_prefix("url.")?.strip_suffix(kind)?.strip_suffix('.')?;
            Some((it.value.len(), format!("{base}{}", url.strip_prefix(&it.value)?)))
        };
        self.own
            .iter()
            .rev()
            .filter_map(rewritten)
            .max_by_key(|(length, _)| *length)
            .map(|(_, url)| url)
    }
}
