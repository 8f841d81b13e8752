//! Escapes the targets in what an HTTP/2 client sends, as `http1` does, since h2 would reset such a request unexplained.
//!
//! A header block refers to earlier ones, so each is decoded and passed on in a form that refers to none. Nothing is
//! trusted to this: only what h2 then parses is decided and sent.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use loona_hpack::Decoder;
use loona_hpack::encoder::encode_integer;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::{Stream, limits, target};

// These numbers are from RFC 9113 and RFC 7541.
const PREFACE_BYTES: usize = 24;
const FRAME_HEAD_BYTES: usize = 9;
const MAX_FRAME_BYTES: usize = 16 << 10;
const TABLE_BYTES: usize = 4096;
const FIELD_OVERHEAD: usize = 32;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 0x01;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;
const LITERAL_FIELD: u8 = 0;

/// A head that is somewhat over its limit still reaches h2, which answers it.
const MAX_BLOCK_BYTES: usize = 2 * limits::HEAD_BYTES;
/// The decoder takes some microseconds for each text, however short, and cannot be stopped.
const MAX_FIELDS: usize = 2 * limits::HEADERS;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("an HTTP/2 header block is malformed or too large")]
pub struct BadBlock;

pub struct Escaping<S> {
    stream: S,
    frames: Frames,
    /// What h2 has not read yet.
    output: Bytes,
}

pub struct Frames {
    pub input: BytesMut,
    /// How many of the next bytes pass unchanged.
    passing: usize,
    block: Option<Block>,
    decoder: Decoder<'static>,
}

/// A header block whose last frame has not come yet.
struct Block {
    stream: [u8; 4],
    ends_stream: u8,
    bytes: Vec<u8>,
}

impl Default for Frames {
    fn default() -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(TABLE_BYTES);
        Self { input: BytesMut::new(), passing: PREFACE_BYTES, block: None, decoder }
    }
}

impl Frames {
    /// Returns the next bytes for h2, or `None` if that needs more input.
    pub fn advance(&mut self) -> Result<Option<Bytes>, BadBlock> {
        while self.passing == 0 {
            let Some(&[a, b, c, kind, flags, ref stream @ ..]) =
                self.input.first_chunk::<FRAME_HEAD_BYTES>()
            else {
                return Ok(None);
            };
            let stream = *stream;
            let length = u32::from_be_bytes([0, a, b, c]) as usize;
            if kind != HEADERS && self.block.is_none() {
                self.passing = FRAME_HEAD_BYTES + length;
            } else if length > MAX_FRAME_BYTES {
                return Err(BadBlock);
            } else if self.input.len() < FRAME_HEAD_BYTES + length {
                return Ok(None);
            } else {
                self.input.advance(FRAME_HEAD_BYTES);
                let payload = self.input.split_to(length);
                let block = self.extend_block(kind, flags, stream, &payload).ok_or(BadBlock)?;
                if flags & END_HEADERS != 0 {
                    return self.rewrite(&block).map(Some);
                }
                self.block = Some(block);
            }
        }
        let passed = self.input.split_to(self.passing.min(self.input.len()));
        self.passing -= passed.len();
        Ok((!passed.is_empty()).then(|| passed.freeze()))
    }

    fn extend_block(
        &mut self,
        kind: u8,
        flags: u8,
        stream: [u8; 4],
        mut payload: &[u8],
    ) -> Option<Block> {
        if let Some(mut block) = self.block.take() {
            block.bytes.extend(payload);
            let is_sound = kind == CONTINUATION && stream == block.stream;
            return (is_sound && block.bytes.len() <= MAX_BLOCK_BYTES).then_some(block);
        }
        if flags & PADDED != 0 {
            let (padding, rest) = payload.split_first()?;
            payload = rest.get(..rest.len().checked_sub(usize::from(*padding))?)?;
        }
        if flags & PRIORITY != 0 {
            payload = payload.get(PRIORITY_BYTES..)?;
        }
        Some(Block { stream, ends_stream: flags & END_STREAM, bytes: payload.into() })
    }

    fn rewrite(&mut self, block: &Block) -> Result<Bytes, BadBlock> {
        count_fields(&block.bytes).filter(|count| *count <= MAX_FIELDS).ok_or(BadBlock)?;
        let mut fields = Vec::new();
        let mut size = 0;
        let decoded = self.decoder.decode_with_cb(&block.bytes, |name, value| {
            // One field past the limit is enough for h2 to refuse the head.
            if size > limits::HEAD_BYTES {
                return;
            }
            let value = if *name == *b":path" { target::escape(&value) } else { (*value).into() };
            size += name.len() + value.len() + FIELD_OVERHEAD;
            fields.push(LITERAL_FIELD);
            for text in [&*name, &*value] {
                fields.extend(encode_integer(text.len(), 7));
                fields.extend(text);
            }
        });
        decoded.map_err(|_| BadBlock)?;

        let mut frames = Vec::new();
        let mut rest = fields.as_slice();
        loop {
            let (payload, after) = rest.split_at(rest.len().min(MAX_FRAME_BYTES));
            let (kind, flags) =
                if frames.is_empty() { (HEADERS, block.ends_stream) } else { (CONTINUATION, 0) };
            let flags = if after.is_empty() { flags | END_HEADERS } else { flags };
            let [_, a, b, c] = (payload.len() as u32).to_be_bytes();
            frames.extend([&[a, b, c, kind, flags], &block.stream[..], payload].concat());
            if after.is_empty() {
                return Ok(frames.into());
            }
            rest = after;
        }
    }
}

/// Returns `None` if the block is cut short.
fn count_fields(mut block: &[u8]) -> Option<usize> {
    let mut count = 0;
    while let Some(first) = block.first() {
        // The leading bits give the kind of field, and the rest of the byte starts an index (RFC 7541, section 6).
        let (bits, has_a_value) = match first.leading_zeros() {
            0 => (7, false),
            1 => (6, true),
            2 => (5, false),
            _ => (4, true),
        };
        let has_a_name = take_integer(&mut block, bits)? == 0 && has_a_value;
        for _ in 0..usize::from(has_a_name) + usize::from(has_a_value) {
            let length = take_integer(&mut block, 7)?;
            block = block.get(length..)?;
        }
        count += 1;
    }
    Some(count)
}

fn take_integer(block: &mut &[u8], bits: u32) -> Option<usize> {
    let full = (1 << bits) - 1;
    let mut value = usize::from(*block.split_off_first()?) & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = usize::from(*block.split_off_first()?);
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

impl<S: Stream> Escaping<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, frames: Frames::default(), output: Bytes::new() }
    }
}

impl<S: Stream> AsyncRead for Escaping<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, frames, output } = self.get_mut();
        while output.is_empty() {
            if let Some(bytes) = frames.advance().map_err(io::Error::other)? {
                *output = bytes;
                continue;
            }
            frames.input.reserve(MAX_FRAME_BYTES);
            if ready!(pin!(stream.read_buf(&mut frames.input)).poll(context))? == 0 {
                break;
            }
        }
        buffer.put_slice(&output.split_to(output.len().min(buffer.remaining())));
        Poll::Ready(Ok(()))
    }
}

impl<S: Stream> AsyncWrite for Escaping<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_decoded_only_if_it_has_few_enough_fields() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut encoder = loona_hpack::Encoder::new();
        let mut frames = Frames::default();
        for count in (0..50).chain([MAX_FIELDS, MAX_FIELDS + 1]) {
            let mut text = || b"a".repeat([1, 2, 126, 127, 300][random.usize(..5)]);
            let fields: Vec<_> = (0..count).map(|_| (text(), text())).collect();
            let bytes = encoder.encode(fields.iter().map(|(name, value)| (&name[..], &value[..])));
            assert_eq!(count_fields(&bytes), Some(count));
            let rewritten = frames.rewrite(&Block { stream: [0, 0, 0, 1], ends_stream: 0, bytes });
            assert_eq!(rewritten.is_ok(), count <= MAX_FIELDS);
        }
    }
}
