//! Rewrites a request's head into the form that is both decided and sent.

use bulkhead_canonical::{canonical_path, percent};
use http::Method;
use http::header::{CONTENT_LENGTH, EXPECT, HOST, TRANSFER_ENCODING};
use http::request::Parts;

use crate::target::Origin;
use crate::{BoxError, headers};

/// Whether [`request`] will remove a `.` or `..` segment.
pub fn has_dot_segment(head: &Parts) -> bool {
    bulkhead_canonical::has_dot_segment(&percent::escape_strays(head.uri.path()))
}

/// `length` is the body's, if the client gave it.
pub fn request(head: &mut Parts, origin: &Origin, length: Option<u64>) -> Result<(), BoxError> {
    // Some servers take `post` for POST, which a rule on the method would miss.
    head.method = head.method.as_str().to_ascii_uppercase().parse()?;
    if head.method == Method::CONNECT {
        return Err("CONNECT is only for the proxy itself".into());
    }
    if !headers::is_absent_or_only(&head.headers, &TRANSFER_ENCODING, "chunked") {
        return Err("its transfer coding is not plain `chunked`; use Content-Encoding".into());
    }
    let path = canonical_path(&percent::escape_strays(head.uri.path()))?;
    head.uri = match head.uri.query() {
        Some(query) => format!("{path}?{query}").try_into()?,
        None => path.try_into()?,
    };

    let states_length = head.headers.contains_key(CONTENT_LENGTH);
    headers::strip_hop_by_hop(&mut head.headers);
    // hyper sends the client `100 Continue` when the body is first read.
    head.headers.remove(EXPECT);
    // These come last, so that nothing the client names in `Connection` can remove them.
    head.headers.insert(HOST, origin.authority().try_into()?);
    if states_length && let Some(length) = length {
        head.headers.insert(CONTENT_LENGTH, length.into());
    } else {
        head.headers.remove(CONTENT_LENGTH);
    }
    Ok(())
}
