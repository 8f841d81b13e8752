//! Where a request goes, in the canonical form that is both decided and sent.

use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use bulkhead_canonical::{HostError, split_authority};
use http::header::HOST;
use http::request::Parts;
use http::{Uri, Version};

/// Why a request names no usable server.
#[derive(Debug, thiserror::Error)]
pub enum TargetError {
    #[error(transparent)]
    Host(#[from] HostError),
    #[error("the target of a CONNECT must be host:port")]
    NotHostAndPort,
    #[error("a proxy needs a whole http:// or https:// URL")]
    NotWholeUrl,
}

/// A canonical host and a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Server {
    pub host: String,
    pub port: u16,
}

/// A server, and whether it is spoken to over TLS.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Origin {
    pub server: Server,
    pub tls: bool,
}

/// Where the requests of a client's connection go.
pub enum Scope {
    /// The client speaks to the proxy itself, and each request has an absolute URL.
    Proxy,
    /// All requests go to one origin, as in a tunnel or on a captured connection.
    Fixed { origin: Origin, intercepted: bool },
    /// Plain HTTP to an address that stands for no name. Each request names its host.
    ByHost { port: u16 },
}

impl Scope {
    pub fn origin_of(&self, request: &Parts) -> Result<Origin, TargetError> {
        match self {
            Self::Proxy => Origin::of_url(&request.uri),
            Self::Fixed { origin, .. } => Ok(origin.clone()),
            Self::ByHost { port } => {
                let (host, _) = split_authority(names_in(request).next().unwrap_or_default())?;
                Ok(Origin { server: Server { host, port: *port }, tls: false })
            }
        }
    }
}

impl Server {
    pub fn at(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }

    /// Whether the host is a loopback name or address. No lookup is made.
    pub fn is_loopback(&self) -> bool {
        self.host.rsplit('.').next() == Some("localhost")
            || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// The target of a CONNECT.
    pub fn of_tunnel(uri: &Uri) -> Result<Self, TargetError> {
        match (uri.scheme(), authority_of(uri)?) {
            (None, (host, Some(port))) => Ok(Self { host, port }),
            _ => Err(TargetError::NotHostAndPort),
        }
    }

    /// Whether a request inside a tunnel to this server names it, and no other.
    ///
    /// One front end often serves many hosts, and would route by the inner name.
    pub fn is_named_by(&self, request: &Parts) -> bool {
        let is_this = |authority: &str| {
            split_authority(authority).is_ok_and(|(host, port)| {
                host == self.host && port.is_none_or(|port| port == self.port)
            })
        };
        let hosts = request.headers.get_all(HOST).iter().count();
        let is_named = hosts == 1 || hosts == 0 && request.version != Version::HTTP_11;
        is_named && names_in(request).all(is_this)
    }

    fn bracketed_host(&self) -> String {
        if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() }
    }
}

impl fmt::Display for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.bracketed_host(), self.port)
    }
}

impl Origin {
    /// The target of a request made to the proxy itself, outside a tunnel.
    pub fn of_url(uri: &Uri) -> Result<Self, TargetError> {
        let tls = match uri.scheme_str() {
            Some("http") => false,
            Some("https") => true,
            _ => return Err(TargetError::NotWholeUrl),
        };
        let (host, port) = authority_of(uri)?;
        Ok(Self { server: Server { host, port: port.unwrap_or(default_port(tls)) }, tls })
    }

    /// The value of `Host`.
    pub fn authority(&self) -> String {
        if self.server.port == default_port(self.tls) {
            self.server.bracketed_host()
        } else {
            self.server.to_string()
        }
    }
}

/// Escapes what clients send and servers accept, but a [`Uri`] cannot hold. Control characters stay, and are refused.
pub fn escape(target: &[u8]) -> Cow<'_, [u8]> {
    let is_utf8 = std::str::from_utf8(target).is_ok();
    let query = memchr::memchr(b'?', target).unwrap_or(target.len());
    let needs_escape = |(at, byte): (usize, &u8)| match byte {
        b' ' | b'"' | b'<' | b'>' => true,
        b'`' => at < query,
        _ => !byte.is_ascii() && !is_utf8,
    };
    if !target.iter().enumerate().any(needs_escape) {
        return target.into();
    }
    let mut escaped = Vec::new();
    for (at, byte) in target.iter().enumerate() {
        if needs_escape((at, byte)) {
            escaped.extend(format!("%{byte:02X}").bytes());
        } else {
            escaped.push(*byte);
        }
    }
    escaped.into()
}

/// Each authority that a request states. One that is not text is given as empty.
fn names_in(request: &Parts) -> impl Iterator<Item = &str> {
    let hosts = request.headers.get_all(HOST).iter().map(|host| host.to_str().unwrap_or_default());
    request.uri.authority().map(|authority| authority.as_str()).into_iter().chain(hosts)
}

fn default_port(tls: bool) -> u16 {
    if tls { 443 } else { 80 }
}

fn authority_of(uri: &Uri) -> Result<(String, Option<u16>), HostError> {
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    split_authority(authority)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_omits_only_the_default_port() {
        for (url, authority) in [
            ("http://A.test.:80/", "a.test"),
            ("http://a.test:443/", "a.test:443"),
            ("https://[2001:DB8::1]/", "[2001:db8::1]"),
            ("https://[2001:db8::1]:80/", "[2001:db8::1]:80"),
        ] {
            assert_eq!(Origin::of_url(&url.parse().unwrap()).unwrap().authority(), authority);
        }
    }

    #[test]
    fn the_host_that_is_sent_leads_back_to_the_server_that_was_decided() {
        let pieces =
            ["a", "B", "1", "80", "443", ".", ":", ":", "@", "[::2]", "[", "%41", "/", "#"];
        let mut random = fastrand::Rng::with_seed(4);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let scheme = random.choice(["http", "https"]).unwrap();
            let rest: String =
                (0..random.u8(1..7)).map(|_| random.choice(pieces).unwrap()).collect();
            let Ok(url) = format!("{scheme}://{rest}").parse() else { continue };
            let Ok(origin) = Origin::of_url(&url) else { continue };
            let sent = format!("{scheme}://{}/", origin.authority()).parse().unwrap();
            assert_eq!(Origin::of_url(&sent).unwrap(), origin, "{url}");
            let tunnel = Server::of_tunnel(&origin.server.to_string().parse().unwrap());
            assert_eq!(tunnel.unwrap(), origin.server, "{url}");
            accepted += 1;
        }
        assert!(accepted > 1000);
    }

    #[test]
    fn an_incomplete_or_odd_target_is_malformed() {
        for url in ["/path", "ftp://a.test/", "http://user@a.test/", "http://0x7f.1/"] {
            assert!(Origin::of_url(&url.parse().unwrap()).is_err(), "{url}");
        }
        for target in ["a.test", "a.test:0", "http://a.test:80/", "/"] {
            assert!(Server::of_tunnel(&target.parse().unwrap()).is_err(), "{target}");
        }
    }
}
