//! Decompresses a body, and the compressed files in a multipart form or a tar archive.

use std::io::Read;

use flate2::bufread::{GzDecoder, ZlibDecoder};
use memchr::memmem;
use ruzstd::decoding::StreamingDecoder;

/// The budget for one body, which counts both compressed and decompressed bytes.
const MAX_UNPACKED_BYTES: u64 = 64 << 20;
const MAX_DEPTH: usize = 3;
/// What each archive is charged besides its contents, so that a million empty ones are refused too.
const ARCHIVE_BYTES: u64 = 32 << 10;
const TAR_BLOCK: usize = 512;
const GZIP: &[u8] = b"\x1f\x8b\x08";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
/// The largest window that RFC 9659 allows for the content coding.
const ZSTD_WINDOW_BYTES: u64 = 8 << 20;
/// The magic numbers of the formats that the scanner cannot open: zip, xz, 7z and git's packs.
const UNSUPPORTED_MAGIC: [&[u8]; 4] =
    [b"PK\x03\x04", b"\xfd7zXZ\0", b"7z\xbc\xaf\x27\x1c", b"PACK\0\0\0"];
/// The bytes before a part of a multipart form, and those that start the pack of a git push.
const PART_STARTS: [&[u8]; 2] = [b"\r\n\r\n", b"0000PACK\0"];

struct Unpacking<'a> {
    read: &'a mut dyn FnMut(&[u8]),
    budget: u64,
}

/// Gives `read` the body and all that is packed in it. Returns whether all of it could be opened.
pub fn unpack(body: &[u8], codings: &str, read: &mut dyn FnMut(&[u8])) -> bool {
    let mut unpacking = Unpacking { read, budget: MAX_UNPACKED_BYTES };
    let codings = codings.to_ascii_lowercase();
    let codings: Vec<_> =
        codings.split(',').map(str::trim).filter(|it| !matches!(*it, "" | "identity")).collect();
    match codings.as_slice() {
        _ if body.is_empty() => true,
        ["deflate"] => unpacking.inflate(ZlibDecoder::new(body), 0),
        ["zstd"] => unpacking.open_zstd(&mut { body }, 0) == Some(0),
        known => {
            unpacking.open(body, 0)
                & known.iter().all(|it| matches!(*it, "gzip" | "x-gzip") && body.starts_with(GZIP))
        }
    }
}

impl Unpacking<'_> {
    /// Scans the bytes, and opens what is compressed at their start, in a form's part or in a tar's
    /// member. Returns whether all of it could be opened.
    fn open(&mut self, bytes: &[u8], depth: usize) -> bool {
        (self.read)(bytes);
        let [part, pack] = PART_STARTS;
        let parts = memmem::find_iter(bytes, part).map(|at| at + part.len());
        let members = if bytes.get(257..262) == Some(b"ustar") { bytes.len() } else { 0 };
        let starts = [0].into_iter().chain(parts).chain((TAR_BLOCK..members).step_by(TAR_BLOCK));
        let mut is_whole = memmem::find(bytes, pack).is_none();
        let mut has_utf16 = false;
        for mut rest in starts.filter_map(|at| bytes.get(at..)) {
            let is_bzip2 = matches!(rest, [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..]);
            is_whole &= !is_bzip2 && !UNSUPPORTED_MAGIC.iter().any(|magic| rest.starts_with(magic));
            // The first UTF-16 part is read to the end of the body, which covers all later ones.
            if matches!(rest, [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
                && !std::mem::replace(&mut has_utf16, true)
            {
                (self.read)(rest);
            }
            if rest.starts_with(ZSTD) {
                // A frame that a decoder skips, and that may hide further ones, starts with such a number.
                let is_opened = self.open_zstd(&mut rest, depth).is_some();
                if !is_opened || matches!(rest, [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]) {
                    return false;
                }
            }
            // A gzip file may hold several streams, end to end.
            while rest.starts_with(GZIP) {
                let before = rest.len();
                if !self.inflate(GzDecoder::new(&mut rest), depth) {
                    return false;
                }
                // Many headers can lead into one long stream that unpacks to nothing.
                self.budget = self.budget.saturating_sub((before - rest.len()) as u64);
            }
        }
        is_whole
    }

    /// Opens the frames that lie end to end at the start of `rest`. Returns how many bytes follow them.
    fn open_zstd(&mut self, rest: &mut &[u8], depth: usize) -> Option<usize> {
        while rest.starts_with(ZSTD) {
            let before = rest.len();
            let frame =
                StreamingDecoder::new_with_max_window_size(&mut *rest, ZSTD_WINDOW_BYTES).ok()?;
            if !self.inflate(frame, depth) {
                return None;
            }
            self.budget = self.budget.saturating_sub((before - rest.len()) as u64);
        }
        Some(rest.len())
    }

    /// Returns whether the whole stream was read. What came before a failure is still scanned.
    fn inflate(&mut self, decoder: impl Read, depth: usize) -> bool {
        self.budget = self.budget.saturating_sub(ARCHIVE_BYTES);
        if depth >= MAX_DEPTH || self.budget == 0 {
            return false;
        }
        let mut contents = Vec::new();
        let has_ended = decoder.take(self.budget).read_to_end(&mut contents).is_ok();
        self.budget -= contents.len() as u64;
        let fits = self.budget > 0;
        self.open(&contents, depth + 1) && has_ended && fits
    }
}
