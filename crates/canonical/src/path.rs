//! The canonical form of a URL path (RFC 3986, section 6.2.2).

use crate::percent;

/// What a path may hold unescaped, besides the unreserved characters.
const PATH_CHARACTERS: &str = "%/:@!$&'()*+,;=[]";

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
    if !text.starts_with('/') {
        return Err(PathError::Relative);
    }
    let escaped = canonical_escapes(text)?;
    if escaped.split('/').any(|segment| segment != ".." && hides_parent(segment)) {
        return Err(PathError::HiddenParent);
    }
    Ok(remove_dot_segments(&escaped, EmptySegments::Keep))
}

/// Whether [`canonical_path`] removes a `.` or a `..`, however it is escaped.
///
/// That is the one step that can change what a path names. A web server resolves these segments, but to
/// an object store they are part of the key.
pub fn has_dot_segment(text: &str) -> bool {
    canonical_escapes(text).is_ok_and(|path| path.split('/').any(is_dot_segment))
}

/// What becomes of the empty segment between two slashes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EmptySegments {
    Keep,
    /// A filesystem reads `a//b` as `a/b`.
    Remove,
}

/// Resolves `.` and `..` in an absolute path (RFC 3986, section 5.2.4). Any other path is returned
/// unchanged.
pub(crate) fn remove_dot_segments(path: &str, empty: EmptySegments) -> String {
    let Some(path) = path.strip_prefix('/') else { return path.into() };
    let mut kept = Vec::new();
    let mut segments = path.split('/').peekable();
    while let Some(segment) = segments.next() {
        let is_removed =
            is_dot_segment(segment) || segment.is_empty() && empty == EmptySegments::Remove;
        if segment == ".." {
            kept.pop();
        }
        if !is_removed {
            kept.push(segment);
        } else if segments.peek().is_none() {
            // The path still ends in a slash.
            kept.push("");
        }
    }
    format!("/{}", kept.join("/"))
}

pub(crate) fn is_dot_segment(segment: &str) -> bool {
    matches!(segment, "." | "..")
}

fn canonical_escapes(text: &str) -> Result<String, PathError> {
    if percent::has_broken_escape(text) {
        return Err(PathError::Escape);
    }
    Ok(percent::encode(&percent::normalise(text), PATH_CHARACTERS))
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
    fn a_path_has_one_canonical_form() {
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
