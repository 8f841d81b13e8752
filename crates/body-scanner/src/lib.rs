//! Scans a request's body, and what is packed in it. Only the gateway needs this, so the decider unpacks nothing.
//!
//! Trusts nothing that it reads.

mod packing;
#[cfg(test)]
mod tests;

use bulkhead_scanner::Scan;

/// A larger body is not read.
pub const MAX_BODY_BYTES: usize = 16 << 20;

/// `codings` are the values of its `Content-Encoding`, joined by commas.
pub fn scan_body(scan: &mut Scan<'_>, body: &[u8], codings: &str) {
    if body.len() > MAX_BODY_BYTES || !packing::unpack(body, codings, &mut |part| scan.text(part)) {
        scan.skip();
    }
}
