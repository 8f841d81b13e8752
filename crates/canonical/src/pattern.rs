//! One entry of a `destinations` list.

use std::net::IpAddr;
use std::str::FromStr;

use crate::{HostError, PathError, canonical_path, split_authority};

/// The ports of an entry that names none.
const WEB_PORTS: [u16; 2] = [443, 80];

/// `host` or `*.domain`, then an optional `:port`, then an optional `/prefix` or `/*/suffix`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    hosts: Hosts,
    ports: Vec<u16>,
    paths: Paths,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Hosts {
    Exact(String),
    /// A domain with its leading dot.
    Below(String),
}

/// Each text is whole segments: empty, or with a leading slash and no trailing one.
#[derive(Debug, Clone, PartialEq, Eq)]
enum Paths {
    Prefix(String),
    Suffix(String),
}

/// Why text is not a destination. The message gives the cause and the fix; the caller names the
/// text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DestinationError {
    #[error("`*` would send the credential to every host; name a host or `*.domain`")]
    EveryHost,
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Path(#[from] PathError),
    #[error("a query or fragment is never matched; remove it")]
    Query,
    #[error("a destination has no scheme; start with the host, as in api.example.com/v1")]
    Scheme,
    #[error("`*` is out of place; write `*.domain`, `host/prefix` or `host/*/suffix`")]
    Wildcard,
}

impl Destination {
    /// Whether a request goes here. `host` and `path` must be canonical.
    pub fn matches(&self, host: &str, port: u16, path: &str) -> bool {
        self.hosts.contains(host) && self.ports.contains(&port) && self.paths.contains(path)
    }

    /// Whether this destination names the given canonical host, on whatever port and path.
    pub fn has_host(&self, host: &str) -> bool {
        self.hosts.contains(host)
    }

    /// Whether some host matches both destinations.
    pub fn shares_a_host(&self, other: &Self) -> bool {
        self.hosts.overlaps(&other.hosts)
    }

    /// Whether some request would match both.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.hosts.overlaps(&other.hosts)
            && self.ports.iter().any(|port| other.ports.contains(port))
            && self.paths.overlaps(&other.paths)
    }
}

impl FromStr for Destination {
    type Err = DestinationError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains("://") {
            return Err(DestinationError::Scheme);
        }
        if text.contains(['?', '#']) {
            return Err(DestinationError::Query);
        }
        let (authority, path) = text.split_at(text.find('/').unwrap_or(text.len()));
        if authority == "*" || authority.starts_with("*:") {
            return Err(DestinationError::EveryHost);
        }
        let domain = authority.strip_prefix("*.");
        let suffix = path.strip_prefix("/*").filter(|rest| rest.starts_with('/') && *rest != "/");
        let authority = domain.unwrap_or(authority);
        let path = suffix.unwrap_or(path);
        if authority.contains('*') || path.contains('*') {
            return Err(DestinationError::Wildcard);
        }

        let (host, port) = split_authority(authority)?;
        let hosts = match domain {
            None => Hosts::Exact(host),
            Some(_) if host.parse::<IpAddr>().is_ok() => return Err(DestinationError::Wildcard),
            Some(_) => Hosts::Below(format!(".{host}")),
        };
        let path = if path.is_empty() { String::new() } else { canonical_path(path)? };
        let segments = path.trim_end_matches('/').to_owned();
        let paths = match suffix {
            None => Paths::Prefix(segments),
            Some(_) if segments.is_empty() => return Err(DestinationError::Wildcard),
            Some(_) => Paths::Suffix(segments),
        };
        Ok(Self { hosts, ports: port.map_or(WEB_PORTS.to_vec(), |port| vec![port]), paths })
    }
}

impl Hosts {
    fn contains(&self, host: &str) -> bool {
        match self {
            Self::Exact(name) => host == name,
            Self::Below(domain) => host.ends_with(domain),
        }
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (Self::Exact(ours) | Self::Below(ours)) = self;
        let (Self::Exact(theirs) | Self::Below(theirs)) = other;
        self.contains(theirs) || other.contains(ours)
    }
}

impl Paths {
    fn contains(&self, path: &str) -> bool {
        match self {
            Self::Prefix(prefix) => path
                .strip_prefix(prefix.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/')),
            Self::Suffix(suffix) => path.ends_with(suffix),
        }
    }

    fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Prefix(ours), Self::Prefix(theirs))
            | (Self::Suffix(ours), Self::Suffix(theirs)) => {
                self.contains(theirs) || other.contains(ours)
            }
            // The prefix followed by the suffix matches both.
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn destination(text: &str) -> Destination {
        text.parse().unwrap()
    }

    #[test]
    fn each_form_matches_what_it_names_and_no_more() {
        for (text, host, port, path, expected) in [
            ("API.test", "api.test", 443, "/", true),
            ("api.test", "api.test", 80, "/x", true),
            ("api.test", "api.test", 8443, "/", false),
            ("api.test", "x.api.test", 443, "/", false),
            ("api.test:8443", "api.test", 8443, "/", true),
            ("api.test:8443", "api.test", 443, "/", false),
            ("*.api.test", "a.b.api.test", 443, "/", true),
            ("*.api.test", "api.test", 443, "/", false),
            ("*.api.test", "myapi.test", 443, "/", false),
            ("api.test/v1/", "api.test", 443, "/v1", true),
            ("api.test/v1", "api.test", 443, "/v1/x", true),
            ("api.test/v1", "api.test", 443, "/v10", false),
            ("api.test/v1", "api.test", 443, "/V1", false),
            ("api.test/*/refs", "api.test", 443, "/a/b/refs", true),
            ("api.test/*/refs", "api.test", 443, "/a/prefs", false),
            ("api.test/*/refs", "api.test", 443, "/a/refs/b", false),
            ("[2001:db8::1]:444/café", "2001:db8::1", 444, "/caf%C3%A9", true),
        ] {
            assert_eq!(destination(text).matches(host, port, path), expected, "{text} {path}");
        }
    }

    #[test]
    fn a_bad_entry_names_its_cause_and_fix() {
        for (text, message) in [
            ("", "the host is empty; write a name"),
            ("*", "`*` would send the credential to every host; name a host"),
            ("*:443/v1", "`*` would send"),
            ("api.test:0", "the port is not a number from 1 to 65535; correct it"),
            ("https://api.test", "a destination has no scheme; start with the host"),
            ("api.test/v1?key=1", "a query or fragment is never matched; remove it"),
            ("api.*.test", "`*` is out of place; write"),
            ("api.test/v1/*", "`*` is out of place"),
            ("api.test/*/", "`*` is out of place"),
            ("*.192.0.2.1", "`*` is out of place"),
            ("api.test ", "the host holds ' '; use letters"),
        ] {
            let error = text.parse::<Destination>().unwrap_err().to_string();
            assert!(error.starts_with(message), "{text}: {error}");
        }
    }

    #[test]
    fn two_entries_overlap_exactly_when_a_request_matches_both() {
        let mut entries = Vec::new();
        for host in ["a.test", "b.a.test", "*.test", "*.a.test", "*.b.test"] {
            for port in ["", ":80", ":8080"] {
                for path in ["", "/x", "/x/y", "/y", "/*/y", "/*/x/y", "/*/x"] {
                    entries.push(destination(&format!("{host}{port}{path}")));
                }
            }
        }
        let mut requests = Vec::new();
        for host in ["a.test", "b.a.test", "a.b.test"] {
            for port in [80, 443, 8080] {
                for start in ["/x", "/x/y", "/y"] {
                    requests.extend(["/x", "/x/y"].map(|end| (host, port, [start, end].concat())));
                }
            }
        }
        for one in &entries {
            for other in &entries {
                let shared = requests.iter().any(|(host, port, path)| {
                    one.matches(host, *port, path) && other.matches(host, *port, path)
                });
                assert_eq!(one.overlaps(other), shared, "{one:?} {other:?}");
            }
        }
    }
}
