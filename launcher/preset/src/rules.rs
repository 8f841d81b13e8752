//! The permits that a run adds to its policy.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use bulkhead_canonical::{canonical_host, split_authority};

/// A host, or every name below a domain, on one port or on any.
///
/// INVARIANT: `name` is canonical, so it needs no escaping in a rule.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host {
    name: String,
    port: Option<u16>,
    is_domain: bool,
}

/// Where a URL leads.
pub(crate) struct Server {
    pub host: Host,
    /// Whether the URL is `http://`, which has no TLS.
    pub is_plain: bool,
    /// With no `/` at its end.
    pub path: String,
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('/') || text == "*" || text.starts_with("*.[") {
            return Err("write a host, such as github.com, github.com:443 or '*.github.com'".into());
        }
        let below = text.strip_prefix("*.");
        let (name, port) =
            split_authority(below.unwrap_or(text)).map_err(|error| error.to_string())?;
        Ok(Self { name, port, is_domain: below.is_some() })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.is_domain, self.name.contains(':')) {
            (true, _) => write!(formatter, "*.{}", self.name)?,
            (_, true) => write!(formatter, "[{}]", self.name)?,
            _ => formatter.write_str(&self.name)?,
        }
        if let Some(port) = self.port
            && port != 443
        {
            write!(formatter, ":{port}")?;
        }
        Ok(())
    }
}

impl Host {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the port, or 443 for a host that is permitted on any port.
    pub fn port(&self) -> u16 {
        self.port.unwrap_or(443)
    }

    pub fn has_a_port(&self) -> bool {
        self.port.is_some()
    }

    /// As a destination. One with no port would also cover plain HTTP.
    pub(crate) fn with_port(&self) -> String {
        if self.port() == 443 { format!("{self}:443") } else { self.to_string() }
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.name == "localhost"
            || self
                .name
                .parse()
                .is_ok_and(|ip: std::net::IpAddr| ip.is_loopback() || ip.is_unspecified())
    }

    /// The test for it in a rule.
    pub fn condition(&self) -> String {
        let port =
            self.port.map(|port| format!(" && context.input.port == {port}")).unwrap_or_default();
        if self.is_domain {
            format!("context.input.host like \"*.{}\"{port}", self.name)
        } else {
            format!("context.input.host == \"{}\"{port}", self.name)
        }
    }
}

impl Server {
    pub fn below(&self, path: &str) -> Option<Self> {
        let scheme = if self.is_plain { "http" } else { "https" };
        Self::of(&format!("{scheme}://{}{}{path}", self.host, self.path))
    }

    /// Parses an http or https URL. A URL with a password gives `None`, since that must not reach
    /// the box.
    pub fn of(url: &str) -> Option<Self> {
        if url.contains(['"', '\\', '$']) {
            return None;
        }
        let url: http::Uri = url.parse().ok()?;
        let is_plain = match url.scheme_str()? {
            "http" => true,
            "https" => false,
            _ => return None,
        };
        let authority = url.authority().filter(|authority| !authority.as_str().contains('@'))?;
        let port = Some(authority.port_u16().unwrap_or(if is_plain { 80 } else { 443 }));
        Some(Self {
            host: Host { name: canonical_host(authority.host()).ok()?, port, is_domain: false },
            is_plain,
            path: url.path().trim_end_matches('/').into(),
        })
    }
}

pub(crate) const DOWNLOADS_ONLY: &str = r#"
unless { context.input has method && !["GET", "HEAD"].contains(context.input.method) }
unless { context.input has body_bytes && context.input.body_bytes > 0 }"#;

/// Returns a rule that permits connections and requests to `hosts`, or an empty string if
/// there is none.
pub(crate) fn permit(id: &str, hosts: &BTreeSet<Host>, conditions: &str) -> String {
    if hosts.is_empty() {
        return String::new();
    }
    let hosts: Vec<_> = hosts.iter().map(Host::condition).collect();
    format!(
        "@id(\"{id}\")\n\
         permit (principal, action in [Box::Action::\"net:connect\", Box::Action::\"http:request\"], resource)\n\
         when {{ {} }}{conditions};\n",
        hosts.join(" ||\n       ")
    )
}

/// Returns a rule that permits connections to these servers, and requests for their paths and what lies below.
pub(crate) fn permit_paths(id: &str, servers: &[Server], conditions: &str) -> String {
    // INVARIANT: `Server::of` takes no URL with a quote or a backslash.
    let test = |Server { host, path, .. }: &Server| {
        let pattern = path.replace('*', r"\*");
        format!(
            "{} && (context.input.path == \"{path}\" || context.input.path like \"{pattern}/*\")",
            host.condition()
        )
    };
    let tests: Vec<_> = servers.iter().map(test).collect();
    let hosts = servers.iter().map(|server| server.host.clone()).collect();
    permit(
        id,
        &hosts,
        &format!(
            "\nunless {{ context.input has path && !(\n    {}) }}{conditions}",
            tests.join(" ||\n    ")
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_becomes_more_than_a_host_in_a_rule() {
        let mut random = fastrand::Rng::with_seed(11);
        let pieces =
            ["a", "B.", "*.", "*", ":", "8", "\"", "\\", " ", "}", "é", "[::1]", "/", "@", "\n"];
        let mut accepted = 0;
        for _ in 0..5000 {
            let text: String =
                (0..random.usize(1..5)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let from_url = Server::of(&format!("https://{text}")).map(|server| server.host);
            for host in text.parse::<Host>().into_iter().chain(from_url) {
                accepted += 1;
                assert!(
                    host.name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '.' | ':')),
                    "{text:?}"
                );
                let again: Host = host.to_string().parse().unwrap();
                assert_eq!((again.name(), again.port()), (host.name(), host.port()));
            }
        }
        assert!(accepted > 100);
    }

    #[test]
    fn a_url_gives_its_port_and_one_with_a_password_gives_nothing() {
        let host = |url| Server::of(url).map(|server| (server.host.to_string(), server.is_plain));
        assert_eq!(host("https://API.example.com/v1"), Some(("api.example.com".into(), false)));
        assert_eq!(host("http://localhost:11434/v1"), Some(("localhost:11434".into(), true)));
        for url in ["https://me:secret@example.com/", "example.com", "ftp://example.com", ""] {
            assert_eq!(host(url), None, "{url}");
        }
    }
}
