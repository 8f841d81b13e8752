//! The canonical form of a URL path (RFC 3986, section 6.2.2).

/// Why text is not a usable path. The message gives the cause and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PathError {
    #[error("the path has a '%' without two hexadecimal digits; write a percent sign as %25")]
    Escape,
    #[error("the path has '..' beside an escaped separator or ';'; write the path that it means")]
    HiddenParent,
    #[error("the path is not absolute; start it with '/'")]
    Relative,
}

/// Returns a path, given without its query, as the policy and the server see it.
///
/// Unreserved characters are unescaped, other escapes are uppercase, whatever a URL cannot hold is
/// escaped, and dot segments are removed.
pub fn canonical_path(text: &str) -> Result<String, PathError> {
    let escaped = canonical_escapes(text.strip_prefix('/').ok_or(PathError::Relative)?)?;
    let mut kept = Vec::new();
    let mut segments = escaped.split('/').peekable();
    while let Some(segment) = segments.next() {
        if segment == ".." {
            kept.pop();
        }
        match segment {
            "." | ".." if segments.peek().is_none() => kept.push(""),
            "." | ".." => {}
            _ if hides_parent(segment) => return Err(PathError::HiddenParent),
            _ => kept.push(segment),
        }
    }
    Ok(format!("/{}", kept.join("/")))
}

/// Whether [`canonical_path`] removes a `.` or a `..`, however it is escaped.
///
/// That is the one step that can change what a path names. A web server resolves these segments, but to
/// an object store they are part of the key.
pub fn has_dot_segment(text: &str) -> bool {
    canonical_escapes(text).is_ok_and(|path| path.split('/').any(|it| matches!(it, "." | "..")))
}

fn canonical_escapes(text: &str) -> Result<String, PathError> {
    let mut canonical = String::with_capacity(text.len());
    let mut bytes = text.bytes();
    while let Some(written) = bytes.next() {
        let mut digit = || bytes.next().and_then(|byte| char::from(byte).to_digit(16));
        let byte = if written == b'%' {
            digit().zip(digit()).map(|(high, low)| (high * 16 + low) as u8)
        } else {
            Some(written)
        };
        let byte = byte.ok_or(PathError::Escape)?;
        let unreserved = byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
        if unreserved || b"/:@!$&'()*+,;=[]".contains(&written) {
            canonical.push(char::from(byte));
        } else {
            canonical.push_str(&format!("%{byte:02X}"));
        }
    }
    Ok(canonical)
}

/// Some servers split at `%2F` or `%5C`, or drop `;parameters`, before they resolve `..`. They
/// would then serve a path outside the prefix that was permitted.
fn hides_parent(segment: &str) -> bool {
    let mut parts = segment.split("%2F").flat_map(|part| part.split("%5C"));
    parts.any(|part| part == ".." || part.starts_with("..;"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_has_one_spelling() {
        for (text, canonical) in [
            ("/", "/"),
            ("/a/b/c/./../../g", "/a/g"),
            ("/public/%2e%2E/%61dmin", "/admin"),
            ("/../../a/..", "/"),
            ("/a/b/.", "/a/b/"),
            ("/a//b/", "/a//b/"),
            ("/@scope%2fname", "/@scope%2Fname"),
            ("/café menu\\", "/caf%C3%A9%20menu%5C"),
            ("/%252e%252e/v1...v2", "/%252e%252e/v1...v2"),
        ] {
            assert_eq!(canonical_path(text).unwrap(), canonical);
        }
    }

    #[test]
    fn an_ambiguous_path_is_refused() {
        assert_eq!(canonical_path("*"), Err(PathError::Relative));
        for text in ["/100%", "/%4", "/%zz", "/%+1"] {
            assert_eq!(canonical_path(text), Err(PathError::Escape), "{text}");
        }
        for text in ["/a/..%2fb", "/a/..\\b", "/a/%2e%2e;/b", "/a/b%2F.."] {
            assert_eq!(canonical_path(text), Err(PathError::HiddenParent), "{text}");
        }
    }

    /// Decodes a path as an object store decodes a key.
    fn decoded(path: &str) -> Vec<u8> {
        let mut pieces = path.split('%');
        let mut key = pieces.next().unwrap().as_bytes().to_vec();
        for piece in pieces {
            key.push(u8::from_str_radix(&piece[..2], 16).unwrap());
            key.extend(piece[2..].bytes());
        }
        key
    }

    #[test]
    fn a_canonical_path_is_stable_and_names_the_same_key_unless_it_had_a_dot_segment() {
        let pieces = ["/", "/", ".", "..", "%2e", "%2F", "%", "%25", "2", "e", ";", "\\", "é", "?"];
        let mut random = fastrand::Rng::with_seed(2);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let tail: String =
                (0..random.u8(0..9)).map(|_| random.choice(pieces).unwrap()).collect();
            if let Ok(path) = canonical_path(&format!("/{tail}")) {
                assert_eq!(canonical_path(&path).as_ref(), Ok(&path), "{tail}");
                assert!(path.split('/').all(|segment| segment != "." && segment != ".."), "{tail}");
                assert!(path.is_ascii() && !path.contains('?'), "{tail}");
                let is_same_key = decoded(&path) == decoded(&format!("/{tail}"));
                assert_eq!(is_same_key, !has_dot_segment(&tail), "{tail}");
                accepted += 1;
            }
        }
        assert!(accepted > 1000);
    }
}
