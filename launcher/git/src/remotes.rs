//! Finds the remotes that the user has set: in the project's config, and in a `.gitmodules` that the user has committed.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use bulkhead_canonical::{Destination, GitUrl};
use bulkhead_config::{Config, HostEnv};
use bulkhead_preset::plumbing::Repository;
use bulkhead_review::{BoxUrls, Reviewer};

use crate::settings::Settings;

const MAX_REMOTES: usize = 1000;
const MAX_MODULES_BYTES: u64 = 1 << 20;
const PARSE_TIMEOUT: Duration = Duration::from_secs(2);
const SSH_PORT: u16 = 22;
const HTTPS_PORT: u16 = 443;

#[derive(Default)]
pub(crate) struct Remotes {
    /// After the user's rewrites. One may hold a password.
    pub urls: Vec<GitUrl>,
    /// Git's settings for the same rewrites in the box, for these remotes alone and with no password.
    pub rewrites: Vec<(String, String)>,
    /// Those that a tunnel of the config's reaches.
    pub tunnelled: Vec<GitUrl>,
}

impl Remotes {
    pub fn find(
        config: &Config,
        host_env: &HostEnv,
        settings: &Settings,
        reviewer: &Reviewer,
    ) -> Self {
        let box_urls = BoxUrls::new(host_env);
        let mut remotes = Self::default();
        for setting in settings.own.iter().chain(&settings.local) {
            if names_a_remote(&setting.key) && !box_urls.has(&setting.file, &setting.value) {
                remotes.add(&setting.value, settings);
            }
        }
        let named = remotes.urls.clone();
        let main = Repository::around(&config.workspace).filter(|_| !settings.local.is_empty());
        // Each submodule comes after the repository that holds it.
        for repository in main.iter().cloned().chain(main.iter().flat_map(Repository::submodules)) {
            let above = remotes.urls.clone();
            for url in
                submodule_urls(&repository.top, config, host_env, reviewer).unwrap_or_default()
            {
                if url.starts_with("./") || url.starts_with("../") {
                    remotes.urls.extend(above.iter().filter_map(|it| it.join(&url)));
                } else {
                    remotes.add(&url, settings);
                }
                remotes.urls.truncate(MAX_REMOTES);
            }
        }
        // A stranger may have written `.gitmodules`, and no gateway checks the address that ssh dials.
        let is_a_known_server = |url: &GitUrl| {
            named
                .iter()
                .any(|it| it.host == url.host && (it.port == url.port || url.port.is_none()))
        };
        remotes.urls.retain(|url| !url.is_ssh || is_a_known_server(url));
        remotes.tunnelled = remotes
            .urls
            .extract_if(.., |url| is_in_the_config(url, config))
            .filter(|url| url.is_ssh)
            .collect();
        remotes
    }

    fn add(&mut self, written: &str, settings: &Settings) {
        let mut urls = vec![written.to_owned()];
        for kind in ["insteadof", "pushinsteadof"] {
            let Some(text) = settings.rewrite(written, kind) else { continue };
            // The box sees a URL's password masked, so such a rewrite could not match.
            let has_no_password =
                GitUrl::parse(written).is_none_or(|it| it.is_ssh || it.user.is_none());
            if let Some(url) = GitUrl::parse(&text).filter(|_| has_no_password) {
                self.rewrites.push((format!("url.{url}.{kind}"), written.into()));
            }
            if kind == "insteadof" {
                urls.clear();
            }
            urls.push(text);
        }
        self.urls.extend(urls.iter().filter_map(|url| GitUrl::parse(url)));
    }
}

/// Whether the config has its own way to this remote, as a tunnel or as a credential. That way is then the only one.
pub(crate) fn is_in_the_config(url: &GitUrl, config: &Config) -> bool {
    let covers = |entry: &String, port: u16, path: &str| {
        entry
            .parse::<Destination>()
            .is_ok_and(|it| it.matches(&url.host, url.port.unwrap_or(port), path))
    };
    if url.is_ssh {
        return config.network.tunnels.iter().any(|(entry, _)| covers(entry, SSH_PORT, "/"));
    }
    let path = format!("{}/info/refs", url.path.trim_end_matches('/'));
    config
        .routes
        .iter()
        .filter(|route| route.download_paths.is_none())
        .flat_map(|route| &route.destinations)
        .any(|entry| covers(entry, HTTPS_PORT, &path))
}

fn names_a_remote(key: &str) -> bool {
    key.starts_with("remote.") && (key.ends_with(".url") || key.ends_with(".pushurl"))
        || key.starts_with("submodule.") && key.ends_with(".url")
}

fn submodule_urls(
    top: &Path,
    config: &Config,
    host_env: &HostEnv,
    reviewer: &Reviewer,
) -> Option<Vec<String>> {
    let path = top.join(".gitmodules");
    path.symlink_metadata().ok().filter(|it| it.is_file())?;
    let mut text = Vec::new();
    std::fs::File::open(&path).ok()?.take(MAX_MODULES_BYTES).read_to_end(&mut text).ok()?;
    if !reviewer.is_the_users(&path, &text) {
        return None;
    }
    let git = bulkhead_preset::git_program(config, host_env)?;
    let entries = Repository::parse_config(&git, &text, PARSE_TIMEOUT).ok()?;
    Some(entries.into_iter().filter(|(key, _)| names_a_remote(key)).map(|(_, url)| url).collect())
}
