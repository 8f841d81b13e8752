//! The canonical form of a resource's URI, following RFC 3986.
//!
//! A server may look a URI up as plain text, so only what the RFC calls equivalent is changed.

use crate::path::{EmptySegments, is_dot_segment, remove_dot_segments};
use crate::percent;

/// Parsers give these schemes a meaning beyond the RFC's: a backslash is a slash, and slashes can
/// be left out.
const SPECIAL_SCHEMES: [&str; 6] = ["file", "ftp", "http", "https", "ws", "wss"];
/// What a URI may hold unescaped, besides the unreserved characters.
const URI_CHARACTERS: &str = "%/:?#@!$&'()*+,;=[]";

/// Why servers could read a URI in different ways. The message speaks of the request that holds it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum UriError {
    #[error("its URI has a control character, or a space at one end")]
    Character,
    #[error("its URI has a `.` or `..` segment, which a server may take for part of a name")]
    DotSegment,
    #[error("its URI has a broken escape")]
    Escape,
    #[error("its URI's path would be read as a host")]
    PathLikeHost,
    #[error("its URI has a backslash, an escaped slash or a missing one")]
    Slash,
}

/// Returns a URI as the server is to get it. Unlike [`crate::canonical_path`], it adds no escape.
pub fn canonical_uri(text: &str) -> Result<String, UriError> {
    if text.contains(char::is_control) || text.trim() != text {
        return Err(UriError::Character);
    }
    let uri = percent::normalise(text);
    // Decoding turns `%%32e` into `%2e`, which a server would decode again.
    if percent::normalise(&uri) != uri {
        return Err(UriError::Escape);
    }
    let (scheme, rest) = split_scheme(&uri);
    let scheme = scheme.to_ascii_lowercase();
    let (location, query_and_fragment) = rest.split_at(rest.find(['?', '#']).unwrap_or(rest.len()));
    let (authority, path) = split_before_path(location);

    let mut authority = authority.to_owned();
    let is_file = scheme == "file";
    if SPECIAL_SCHEMES.contains(&scheme.as_str()) {
        let is_ambiguous = if is_file {
            !path.starts_with('/') && authority.is_empty()
                || path.contains("%2F")
                || path.contains("%00")
        } else {
            matches!(authority.as_str(), "" | "//")
        };
        if is_ambiguous || location.contains('\\') {
            return Err(UriError::Slash);
        }
        authority.make_ascii_lowercase();
        if is_file && matches!(authority.as_str(), "" | "//localhost") {
            authority = "//".into();
        }
    } else if path.starts_with('/') && path.split('/').any(is_dot_segment) {
        // In a scheme such as `s3`, `a/../b` and `b` are two resources. Some servers still resolve it.
        return Err(UriError::DotSegment);
    }

    let empty_segments = if is_file { EmptySegments::Remove } else { EmptySegments::Keep };
    let path = remove_dot_segments(path, empty_segments);
    if authority.is_empty() && path.starts_with("//") {
        return Err(UriError::PathLikeHost);
    }
    let colon = if scheme.is_empty() { "" } else { ":" };
    Ok(format!("{scheme}{colon}{authority}{path}{query_and_fragment}"))
}

/// Returns a canonical URI as a rule sees it: a space is always `%20`, however the client wrote it.
pub fn escaped_uri(uri: &str) -> String {
    percent::encode(uri, URI_CHARACTERS)
}

/// The scheme is empty if the URI has none.
fn split_scheme(uri: &str) -> (&str, &str) {
    let is_scheme = |(scheme, _): &(&str, &str)| {
        scheme.starts_with(|first: char| first.is_ascii_alphabetic())
            && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
    };
    uri.split_once(':').filter(is_scheme).unwrap_or(("", uri))
}

/// Splits `//host/path` into `//host` and `/path`. The first part is empty if there is no `//`.
fn split_before_path(location: &str) -> (&str, &str) {
    let Some(rest) = location.strip_prefix("//") else { return ("", location) };
    location.split_at("//".len() + rest.find('/').unwrap_or(rest.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_forms_become_one_and_others_stay() {
        for (written, expected) in [
            ("FILE://LocalHost/a/./b/..//%63?x=/../y", "file:///a/c?x=/../y"),
            ("file:/a/%2E%2e/../b/", "file:///b/"),
            ("https://Example.COM", "https://example.com"),
            ("demo://Notes/a//%c3%a9 100%", "demo://Notes/a//%C3%A9 100%"),
            ("urn:isbn:0451450523", "urn:isbn:0451450523"),
            ("notes", "notes"),
        ] {
            assert_eq!(canonical_uri(written).as_deref(), Ok(expected));
        }
        for odd in [
            "file:///a\\..\\b",
            "file:///a/..%2fb",
            "file:a",
            "s3://bucket/a/%2e./b",
            "https:a.test",
            " a:b",
            "a:/.\t./b",
            "a:/%%32e",
        ] {
            assert!(canonical_uri(odd).is_err(), "{odd}");
        }
    }

    #[test]
    fn only_what_a_uri_cannot_hold_is_escaped() {
        for character in (0..=255).map(char::from) {
            let is_kept = character.is_ascii_graphic() && !"\"<>\\^`{|}".contains(character);
            let text = character.to_string();
            assert_eq!(escaped_uri(&text) == text, is_kept, "{character:?}");
        }
    }

    #[test]
    fn a_canonical_uri_stays_as_it_is_and_has_no_dot_segment() {
        let mut random = fastrand::Rng::with_seed(4);
        let parts = ["/", "/", ".", "..", "%2e", "%", "2", "%32", "%65", "e", "é", "A", ":"];
        for _ in 0..50_000 {
            let mut uri = ["file:/", "x://h/", "x:/"][random.usize(..3)].to_owned();
            uri.extend((0..random.usize(..9)).map(|_| parts[random.usize(..parts.len())]));
            let Ok(once) = canonical_uri(&uri) else { continue };
            assert_eq!(canonical_uri(&once).as_ref(), Ok(&once), "{uri}");
            assert!(!once.split('/').skip(3).any(|segment| matches!(segment, "." | "..")), "{uri}");
        }
    }
}
