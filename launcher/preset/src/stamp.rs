//! A stamp is the digest of a text that was copied into the box. Stamps are kept where the box cannot
//! reach them, so a later comparison shows which side has changed its file since.

use ring::digest::{SHA256, digest};

pub(crate) fn stamp_of(text: &str) -> String {
    bulkhead_proto::text::hex(digest(&SHA256, text.as_bytes()))
}
