//! The canonical form of a host.

use std::net::{IpAddr, Ipv6Addr};

const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// Why text is not a host. The message gives the cause and the fix; the caller names the text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HostError {
    #[error("the host holds {0:?}; use letters, digits, '-', '_' and '.'")]
    Character(char),
    #[error("the host is empty; write a name such as api.example.com")]
    Empty,
    #[error("the host has an empty label; remove the extra '.'")]
    EmptyLabel,
    #[error("the host is not an IPv6 address; write one such as [2001:db8::1], without a zone")]
    Ipv6,
    #[error("the host is not ASCII; write its xn-- (Punycode) form")]
    NotAscii,
    #[error("the host ends in a number but is not an IPv4 address; write four decimal numbers")]
    Numeric,
    #[error("the port is not a number from 1 to 65535; correct it or leave it out")]
    Port,
    #[error("the host is too long; a name has at most 253 bytes, and a label 63")]
    TooLong,
}

/// Returns a host as the policy sees it: lowercase and without a trailing dot.
///
/// An IPv6 address is compressed and has no brackets, and an IPv4-mapped one becomes IPv4.
pub fn canonical_host(text: &str) -> Result<String, HostError> {
    if text.starts_with('[') || text.matches(':').count() > 1 {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        let address: Ipv6Addr = bare.parse().map_err(|_| HostError::Ipv6)?;
        return Ok(address.to_canonical().to_string());
    }
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    if name.is_empty() {
        return Err(HostError::Empty);
    }
    if !name.is_ascii() {
        return Err(HostError::NotAscii);
    }
    if let Some(odd) = name.chars().find(|c| !c.is_ascii_alphanumeric() && !"-_.".contains(*c)) {
        return Err(HostError::Character(odd));
    }
    if name.split('.').any(str::is_empty) {
        return Err(HostError::EmptyLabel);
    }
    if name.len() > MAX_NAME_BYTES || name.split('.').any(|label| label.len() > MAX_LABEL_BYTES) {
        return Err(HostError::TooLong);
    }
    // A resolver reads `127.1` and `0x7f000001` as addresses, which a rule on the host would miss.
    if name.rsplit('.').next().is_some_and(is_number) && name.parse::<IpAddr>().is_err() {
        return Err(HostError::Numeric);
    }
    Ok(name)
}

/// Splits `host` or `host:port` into the canonical host and the port.
pub fn split_authority(text: &str) -> Result<(String, Option<u16>), HostError> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    };
    if host.contains(':') && !host.starts_with('[') {
        return Err(HostError::Ipv6);
    }
    Ok((canonical_host(host)?, port.map(parse_port).transpose()?))
}

fn parse_port(text: &str) -> Result<u16, HostError> {
    let port = text.parse().ok().filter(|port| *port != 0 && !text.starts_with('+'));
    port.ok_or(HostError::Port)
}

fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_has_one_canonical_form() {
        for (text, canonical) in [
            ("API.Example.COM.", "api.example.com"),
            ("_srv.a-b.test", "_srv.a-b.test"),
            ("1password.test", "1password.test"),
            ("192.0.2.1.", "192.0.2.1"),
            ("[2001:DB8:0::1]", "2001:db8::1"),
            ("[::ffff:192.0.2.1]", "192.0.2.1"),
        ] {
            assert_eq!(canonical_host(text).unwrap(), canonical);
        }
    }

    #[test]
    fn an_odd_host_is_refused_with_its_cause() {
        for (text, error) in [
            (".", HostError::Empty),
            ("a.test..", HostError::EmptyLabel),
            ("user@a.test", HostError::Character('@')),
            ("a%2etest", HostError::Character('%')),
            ("café.test", HostError::NotAscii),
            ("127.1", HostError::Numeric),
            ("0X7f000001", HostError::Numeric),
            ("0177.0.0.1", HostError::Numeric),
            ("[2001:db8::1%eth0]", HostError::Ipv6),
            (&"a".repeat(64), HostError::TooLong),
        ] {
            assert_eq!(canonical_host(text), Err(error), "{text}");
        }
    }

    #[test]
    fn an_authority_splits_at_its_port() {
        assert_eq!(split_authority("A.test:8443"), Ok(("a.test".into(), Some(8443))));
        assert_eq!(split_authority("[::2]"), Ok(("::2".into(), None)));
        assert_eq!(split_authority("[::2]:80"), Ok(("::2".into(), Some(80))));
        assert_eq!(split_authority("2001:db8::1:80"), Err(HostError::Ipv6));
        for text in ["a.test:0", "a.test:", "a.test:+1", "a.test:65536"] {
            assert_eq!(split_authority(text), Err(HostError::Port), "{text}");
        }
    }

    #[test]
    fn a_canonical_host_is_its_own_canonical_form() {
        let pieces = ["a", "B", "0", "1", "0x", "ffff", ".", ".", ":", "::", "[", "]", "-", "é"];
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let text: String =
                (0..random.u8(0..8)).map(|_| random.choice(pieces).unwrap()).collect();
            if let Ok(host) = canonical_host(&text) {
                assert_eq!(canonical_host(&host).as_ref(), Ok(&host), "{text}");
                accepted += 1;
            }
        }
        assert!(accepted > 1000);
    }
}
