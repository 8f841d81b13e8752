//! Undoes the `Content-Encoding` of a request's body.

use std::borrow::Cow;
use std::io::{self, Read};

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use ruzstd::decoding::StreamingDecoder;

use crate::limits::UNCOMPRESSED_BYTES;

/// No client applies more, and each layer costs as much work as the first.
const MAX_LAYERS: usize = 3;

/// The codings that a `Content-Encoding` lists, in the order in which they are undone.
pub fn layers(codings: &str) -> impl Iterator<Item = String> {
    let names = codings.rsplit(',').map(|name| name.trim().to_ascii_lowercase());
    names.filter(|name| !matches!(name.as_str(), "" | "identity"))
}

/// `None` if a coding is unknown, the data is damaged or the result is too large.
pub fn uncompressed<'a>(body: &'a [u8], codings: &str) -> Option<Cow<'a, [u8]>> {
    if layers(codings).count() > MAX_LAYERS {
        return None;
    }
    let mut body = Cow::Borrowed(body);
    for layer in layers(codings) {
        let mut opened = Vec::new();
        let result = match layer.as_str() {
            "gzip" | "x-gzip" => append(MultiGzDecoder::new(&*body), &mut opened),
            "deflate" => append(ZlibDecoder::new(&*body), &mut opened),
            "zstd" => append_zstd(&body, &mut opened),
            _ => return None,
        };
        result.ok()?;
        body = Cow::Owned(opened);
    }
    Some(body)
}

/// The data may be several frames, end to end, and the decoder reads only one.
fn append_zstd(mut frames: &[u8], opened: &mut Vec<u8>) -> io::Result<()> {
    while !frames.is_empty() {
        let frame = StreamingDecoder::new_with_max_window_size(&mut frames, UNCOMPRESSED_BYTES);
        append(frame.map_err(io::Error::other)?, opened)?;
    }
    Ok(())
}

fn append(decoder: impl Read, opened: &mut Vec<u8>) -> io::Result<()> {
    let room = UNCOMPRESSED_BYTES.saturating_sub(opened.len() as u64);
    decoder.take(room + 1).read_to_end(opened)?;
    if opened.len() as u64 > UNCOMPRESSED_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(())
}
