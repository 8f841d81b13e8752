//! The URL of a git remote that is reached over HTTPS or SSH.

use std::fmt;

use crate::{canonical_path, has_dot_segment, split_authority};

const HTTPS_PORT: u16 = 443;

/// It does not implement `Debug`, and `Display` leaves an HTTPS URL's user out, since that may be a token.
#[derive(Clone, PartialEq)]
pub struct GitUrl {
    pub is_ssh: bool,
    /// What stands before the `@`.
    pub user: Option<String>,
    /// Canonical.
    pub host: String,
    /// With its capitals, since ssh matches the names in its config by them.
    pub written_host: String,
    pub port: Option<u16>,
    /// As git gives it to the server.
    pub path: String,
    /// The name by which rules know it.
    pub repository: String,
}

impl GitUrl {
    /// Reads `https://…`, `ssh://…` and `user@host:path`. No part of the result can be taken for an option of ssh.
    pub fn parse(text: &str) -> Option<Self> {
        let (is_ssh, authority, path) = match text.split_once("://") {
            Some((scheme, rest)) => {
                let (authority, path) = rest.split_at(rest.find('/')?);
                match scheme {
                    "https" if !rest.contains(['?', '#']) => (false, authority, path),
                    // Git would decode an escape.
                    "ssh" | "git+ssh" | "ssh+git" if !rest.contains('%') => (
                        true,
                        authority,
                        if path.starts_with("/~") { path.get(1..)? } else { path },
                    ),
                    _ => return None,
                }
            }
            None => {
                let (authority, path) = text.split_once(':')?;
                // With a slash it is a folder, and with a second colon it names a helper program.
                if authority.contains('/') || path.starts_with(':') {
                    return None;
                }
                (true, authority, path)
            }
        };
        let (user, server) = authority
            .rsplit_once('@')
            .map_or((None, authority), |(user, server)| (Some(user), server));
        let (host, port) = split_authority(server).ok()?;
        let is_a_name =
            |user: &str| user.chars().all(|c| c.is_ascii_alphanumeric() || "._-@+".contains(c));
        let is_plain = !text.contains(char::is_control)
            && [user.unwrap_or_default(), &host, path].iter().all(|part| !part.starts_with('-'))
            && (!is_ssh || user.is_none_or(is_a_name));
        let rooted = format!("/{}", path.trim_start_matches('/'));
        if !is_plain || has_dot_segment(&rooted) {
            return None;
        }
        let repository = repository_name(&canonical_path(&rooted).ok()?).to_owned();
        let written =
            server.get(..host.len()).filter(|it| is_ssh && it.eq_ignore_ascii_case(&host));
        let written_host = written.unwrap_or(&host).into();
        Some(Self {
            is_ssh,
            user: user.map(Into::into),
            host,
            written_host,
            port,
            path: path.into(),
            repository,
        })
    }

    /// `host:port/repository`, by which the gateway knows it. An SSH remote has this for Git LFS.
    pub fn https_key(&self) -> String {
        let port = if self.is_ssh { None } else { self.port };
        format!("{}:{}/{}", self.bracketed_host(), port.unwrap_or(HTTPS_PORT), self.repository)
    }

    /// Resolves a submodule's URL that starts with `./` or `../`.
    pub fn join(&self, relative: &str) -> Option<Self> {
        let mut names: Vec<_> = self.path.trim_end_matches('/').split('/').collect();
        for name in relative.split('/') {
            match name {
                "." | "" => {}
                ".." => _ = names.pop().filter(|name| !name.is_empty())?,
                _ => names.push(name),
            }
        }
        let joined = Self::parse(&Self { path: names.join("/"), ..self.clone() }.to_string())?;
        Some(Self { user: self.user.clone(), ..joined })
    }

    fn bracketed_host(&self) -> String {
        if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() }
    }
}

impl fmt::Display for GitUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { is_ssh, user, port, path, .. } = self;
        let host =
            if self.host.contains(':') { self.bracketed_host() } else { self.written_host.clone() };
        let user = user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let port = port.map(|port| format!(":{port}")).unwrap_or_default();
        if !is_ssh {
            write!(formatter, "https://{host}{port}{path}")
        } else if path.starts_with('/') && !path.starts_with("/~") && !path.contains('%') {
            write!(formatter, "ssh://{user}{host}{port}{path}")
        } else if port.is_empty() && !self.host.contains(':') {
            write!(formatter, "{user}{host}:{path}")
        } else {
            write!(formatter, "ssh://{user}{host}{port}/{path}")
        }
    }
}

/// The name of the repository at a URL's canonical path. Servers take it with and without `.git`.
pub fn repository_name(path: &str) -> &str {
    let name = path.trim_matches('/');
    name.strip_suffix(".git").unwrap_or(name).trim_end_matches('/')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_write_a_remote_gives_one_name() {
        for text in [
            "https://Git.test/me/tides",
            "https://me:secret@git.test:443/me/%74ides.git/",
            "git@git.test:me/tides.git",
            "ssh://git@git.test:2222/me/tides/.git",
        ] {
            let url = GitUrl::parse(text).unwrap();
            assert_eq!(url.https_key(), "git.test:443/me/tides", "{text}");
            assert!(!url.to_string().contains("secret"));
            let sibling = url.join("../../you/charts.git").unwrap();
            assert!(
                sibling.repository.ends_with("you/charts") && sibling.user == url.user,
                "{text}"
            );
        }
    }

    #[test]
    fn what_is_no_such_remote_or_could_be_an_option_is_refused() {
        for text in [
            "../tides",
            "./a:b",
            "http://a.test/b",
            "ext::sh -c a",
            "-oProxyCommand=a:b",
            "ssh://-a/b",
            "-l@a.test:b",
            "a.test:-b",
            "$(a)@a.test:b",
            "a.test:b/../c",
            "a.test:b\nc",
        ] {
            assert!(GitUrl::parse(text).is_none(), "{text}");
        }
    }

    #[test]
    fn what_is_shown_is_read_back_as_the_same_remote() {
        let pieces = ["a", "git@", ":", "22", "/", "~", ".git", "[::1]", " ", "é", "%20", "-", "."];
        let mut random = fastrand::Rng::with_seed(21);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let rest: String =
                (0..random.usize(2..7)).map(|_| random.choice(pieces).unwrap()).collect();
            let text = format!("{}{rest}", random.choice(["", "https://", "ssh://"]).unwrap());
            let Some(url) = GitUrl::parse(&text) else { continue };
            accepted += 1;
            let user = if url.is_ssh { url.user.clone() } else { None };
            assert!(GitUrl::parse(&url.to_string()) == Some(GitUrl { user, ..url }), "{text}");
        }
        assert!(accepted > 200, "{accepted}");
    }
}
