//! The canonical form of a resource's URI, following RFC 3986.
//!
//! A server may look a URI up as plain text, so only what the RFC calls equivalent is changed.

/// Parsers give these schemes a meaning beyond the RFC's: a backslash is a slash, and slashes can
/// be left out.
const SPECIAL: [&str; 6] = ["file", "ftp", "http", "https", "ws", "wss"];

/// The error completes "MCP frame refused: ...".
pub fn canonical(uri: &str) -> Result<String, &'static str> {
    if uri.contains(char::is_control) || uri.trim() != uri {
        return Err("its URI has a control character, or a space at one end");
    }
    let uri = unescaped(uri);
    // What was decoded after a stray `%` has completed an escape.
    if unescaped(&uri) != uri {
        return Err("its URI has a broken escape");
    }
    let is_scheme = |(scheme, _): &(&str, &str)| {
        scheme.starts_with(|first: char| first.is_ascii_alphabetic())
            && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
    };
    let (scheme, rest) = uri.split_once(':').filter(is_scheme).unwrap_or(("", &uri));
    let scheme = scheme.to_ascii_lowercase();
    let (place, tail) = rest.split_at(rest.find(['?', '#']).unwrap_or(rest.len()));
    let (mut host, path) = match place.strip_prefix("//") {
        Some(rest) => {
            let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            (format!("//{host}"), path)
        }
        None => (String::new(), place),
    };
    let is_file = scheme == "file";
    if SPECIAL.contains(&scheme.as_str()) {
        let is_odd = if is_file {
            !path.starts_with('/') && host.is_empty()
                || path.contains("%2F")
                || path.contains("%00")
        } else {
            host.len() <= 2
        };
        if is_odd || place.contains('\\') {
            return Err("its URI has a backslash, an escaped slash or a missing one");
        }
        host.make_ascii_lowercase();
        if is_file && matches!(host.as_str(), "" | "//localhost") {
            host = "//".into();
        }
    }
    // In a scheme such as `s3`, `a/../b` and `b` are two resources. Some servers still resolve it.
    let has_dots = path.starts_with('/') && path.split('/').any(|it| matches!(it, "." | ".."));
    if has_dots && !SPECIAL.contains(&scheme.as_str()) {
        return Err(
            "its URI has a `.` or `..` segment, which a server may take for part of a name",
        );
    }
    let path = without_dots(path, is_file);
    if host.is_empty() && path.starts_with("//") {
        return Err("its URI's path would be read as a host");
    }
    let colon = if scheme.is_empty() { "" } else { ":" };
    Ok(format!("{scheme}{colon}{host}{path}{tail}"))
}

/// The URI as a rule sees it: a space is always `%20`, however the client wrote it.
pub fn escaped(uri: &str) -> String {
    let encode = |byte: u8| {
        if byte.is_ascii_graphic() && !b"\"<>\\^`{|}".contains(&byte) {
            char::from(byte).to_string()
        } else {
            format!("%{byte:02X}")
        }
    };
    uri.bytes().map(encode).collect()
}

/// Decodes what needs no escape, and writes the other escapes in capitals.
fn unescaped(uri: &str) -> String {
    let mut pieces = uri.split('%');
    let mut plain = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let escape = piece
            .split_at_checked(2)
            .filter(|(digits, _)| digits.bytes().all(|byte| byte.is_ascii_hexdigit()));
        match escape.and_then(|(digits, rest)| Some((u8::from_str_radix(digits, 16).ok()?, rest))) {
            Some((byte, rest)) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                plain.push(byte.into());
                plain += rest;
            }
            Some((byte, rest)) => plain += &format!("%{byte:02X}{rest}"),

            None => plain += &format!("%{piece}"),
        }
    }
    plain
}

fn without_dots(path: &str, merges_slashes: bool) -> String {
    let Some(path) = path.strip_prefix('/') else { return path.into() };
    let mut kept = Vec::new();
    let mut segments = path.split('/').peekable();
    while let Some(segment) = segments.next() {
        let is_dropped = matches!(segment, "." | "..") || merges_slashes && segment.is_empty();
        if segment == ".." {
            kept.pop();
        }
        if !is_dropped {
            kept.push(segment);
        } else if segments.peek().is_none() {
            kept.push("");
        }
    }
    format!("/{}", kept.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_spellings_become_one_and_others_stay() {
        for (written, expected) in [
            ("FILE://LocalHost/a/./b/..//%63?x=/../y", "file:///a/c?x=/../y"),
            ("file:/a/%2E%2e/../b/", "file:///b/"),
            ("https://Example.COM", "https://example.com"),
            ("demo://Notes/a//%c3%a9 100%", "demo://Notes/a//%C3%A9 100%"),
            ("urn:isbn:0451450523", "urn:isbn:0451450523"),
            ("notes", "notes"),
        ] {
            assert_eq!(canonical(written).as_deref(), Ok(expected));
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
            assert!(canonical(odd).is_err(), "{odd}");
        }
    }

    #[test]
    fn a_canonical_uri_stays_as_it_is_and_has_no_dot_segment() {
        let mut random = fastrand::Rng::with_seed(4);
        let parts = ["/", "/", ".", "..", "%2e", "%", "2", "%32", "%65", "e", "é", "A", ":"];
        for _ in 0..50_000 {
            let mut uri = ["file:/", "x://h/", "x:/"][random.usize(..3)].to_owned();
            uri.extend((0..random.usize(..9)).map(|_| parts[random.usize(..parts.len())]));
            let Ok(once) = canonical(&uri) else { continue };
            assert_eq!(canonical(&once).as_ref(), Ok(&once), "{uri}");
            assert!(!once.split('/').skip(3).any(|segment| matches!(segment, "." | "..")), "{uri}");
        }
    }
}
