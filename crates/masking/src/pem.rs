//! Masks a key, or a file of no known format. It keeps only certificates and public keys in PEM.

use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::values::Pattern;
use crate::{MASK, Piece, lines};

static PUBLIC_BLOCK: Pattern = LazyLock::new(|| {
    let kind = "(?:(?:TRUSTED )?CERTIFICATE(?: REQUEST)?|(?:RSA )?PUBLIC KEY|(?:DH|EC) PARAMETERS|X509 CRL)";
    let body = r"(?:[A-Za-z0-9+/=]+\r?\n)+";
    Regex::new(&format!(r"(?m-u)^-----BEGIN {kind}-----\r?\n{body}-----END {kind}-----\r?$\n?"))
        .ok()
});

pub(crate) fn pieces(text: &[u8]) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    let mut done = 0;
    let blocks = PUBLIC_BLOCK.iter().flat_map(|pattern| pattern.find_iter(text));
    for block in blocks.map(|found| found.range()).chain(std::iter::once(text.len()..text.len())) {
        match text.get(done..block.start).unwrap_or_default() {
            blank if blank.trim_ascii().is_empty() => {
                pieces.extend(lines(blank).map(Piece::public))
            }
            other => pieces.push(Piece::hidden(other, format!("# {MASK}"))),
        }
        done = block.end;
        pieces.extend(lines(text.get(block).unwrap_or_default()).map(Piece::public));
    }
    pieces
}
