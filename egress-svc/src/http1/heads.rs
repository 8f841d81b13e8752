//! Finds each request's head in what an HTTP/1 client sends, before hyper parses it.
//!
//! hyper refuses some targets that servers accept, and answers a malformed head without a reason. So such a target is
//! escaped here, as a browser would escape it, and a defect is named. Nothing is trusted to this: only what hyper then
//! parses is decided and sent.

use std::borrow::Cow;

use bytes::{Buf, Bytes, BytesMut};
use http::Uri;
use httparse::Status;

use crate::limits::{HEAD_BYTES, HEADERS};
use crate::target;

/// Why a head cannot be used.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum Defect {
    #[error("its head has more than {} KiB or {HEADERS} headers", HEAD_BYTES >> 10)]
    TooLarge,
    #[error(
        "its first line is not a method, a target and a version; write a space or a control character in the target as %XX"
    )]
    FirstLine,
    #[error("its target is neither a path nor a URL")]
    Target,
    #[error("a header is not one line of the form `Name: value`, or has a control character")]
    Header,
    #[error("its Content-Length is not one number")]
    Length,
    #[error("its transfer coding is not plain `chunked` over HTTP/1.1; use Content-Encoding")]
    Coding,
}

/// What comes next on the connection.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Part {
    #[default]
    Head,
    Body {
        left: u64,
        is_chunk: bool,
    },
    ChunkSize,
    Trailer,
    /// Another protocol may follow, or the framing is broken. The rest passes unchanged.
    Unknown,
    /// Nothing passes after a defect.
    Nothing,
}

#[derive(Default)]
pub struct Scanner {
    /// What has been read, and not passed on yet.
    pub input: BytesMut,
    /// How many sound heads have been passed on.
    pub heads: u64,
    part: Part,
}

impl Scanner {
    /// Returns the next bytes for hyper, or `None` if that needs more input.
    pub fn advance(&mut self) -> Result<Option<Bytes>, Defect> {
        let length = match self.part {
            Part::Head => return self.head().inspect_err(|_| self.part = Part::Nothing),
            Part::Body { .. } | Part::Unknown => self.pass(self.input.len()),
            Part::ChunkSize => self.chunk_size(),
            Part::Trailer => self.trailer(),
            Part::Nothing => {
                self.input.clear();
                0
            }
        };
        Ok((length > 0).then(|| self.input.split_to(length).freeze()))
    }

    /// Whether the next bytes pass unchanged, and so need not go through `input`.
    pub fn is_passing(&self) -> bool {
        self.input.is_empty() && matches!(self.part, Part::Body { .. } | Part::Unknown)
    }

    /// Whether the client has sent a whole request, and nothing after it.
    pub fn is_at_rest(&self) -> bool {
        self.input.is_empty() && matches!(self.part, Part::Head | Part::Unknown)
    }

    /// Counts the next `length` bytes, and returns how many of them pass unchanged.
    pub fn pass(&mut self, length: usize) -> usize {
        let Part::Body { left, is_chunk } = self.part else { return length };
        let passed = left.min(length as u64);
        self.part = match left - passed {
            0 if is_chunk => Part::ChunkSize,
            0 => Part::Head,
            left => Part::Body { left, is_chunk },
        };
        passed as usize
    }

    fn head(&mut self) -> Result<Option<Bytes>, Defect> {
        let blank = self.input.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        self.input.advance(blank);
        if self.input.is_empty() {
            return Ok(None);
        }
        let escaped = escape_target(&self.input);
        let mut headers = [httparse::EMPTY_HEADER; HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let length = match request.parse(escaped.get(..HEAD_BYTES).unwrap_or(&escaped)) {
            Ok(Status::Complete(length)) => length,
            Ok(Status::Partial) if escaped.len() < HEAD_BYTES => return Ok(None),
            Ok(Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
                return Err(Defect::TooLarge);
            }
            Err(httparse::Error::Token | httparse::Error::Version) => {
                return Err(Defect::FirstLine);
            }
            Err(_) => return Err(Defect::Header),
        };
        Uri::try_from(request.path.unwrap_or_default()).map_err(|_| Defect::Target)?;
        self.part = after(&request)?;
        self.heads += 1;
        let head = Bytes::copy_from_slice(escaped.get(..length).unwrap_or_default());
        let added = escaped.len() - self.input.len();
        self.input.advance(length.saturating_sub(added));
        Ok(Some(head))
    }

    fn chunk_size(&mut self) -> usize {
        match httparse::parse_chunk_size(&self.input) {
            Ok(Status::Complete((length, size))) => {
                // A line break follows a chunk's data.
                let data = Part::Body { left: size.saturating_add(2), is_chunk: true };
                self.part = if size == 0 { Part::Trailer } else { data };
                length
            }
            Ok(Status::Partial) if self.input.len() < HEAD_BYTES => 0,
            _ => self.give_up(),
        }
    }

    fn trailer(&mut self) -> usize {
        if self.input.starts_with(b"\r\n") {
            self.part = Part::Head;
        }
        match memchr::memchr(b'\n', &self.input) {
            Some(end) => end + 1,
            None if self.input.len() < HEAD_BYTES => 0,
            None => self.give_up(),
        }
    }

    /// Leaves a broken body to hyper, whose error the exchange reports.
    fn give_up(&mut self) -> usize {
        self.part = Part::Unknown;
        self.input.len()
    }
}

fn escape_target(input: &[u8]) -> Cow<'_, [u8]> {
    let line = input.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let mut words = line.split(|byte| *byte == b' ');
    let (Some(method), Some(target)) = (words.next(), words.next()) else { return input.into() };
    let Cow::Owned(escaped) = target::escape(target) else { return input.into() };
    let rest = input.get(method.len() + 1 + target.len()..).unwrap_or_default();
    [method, b" ", &escaped, rest].concat().into()
}

/// What follows a head (RFC 9112, section 6.3).
fn after(request: &httparse::Request<'_, '_>) -> Result<Part, Defect> {
    let values = |name: &'static str| {
        let named = request.headers.iter().filter(move |it| it.name.eq_ignore_ascii_case(name));
        named.map(|header| header.value)
    };
    let mut length = None;
    for value in values("content-length") {
        let digits = std::str::from_utf8(value).ok().filter(|text| !text.starts_with(['+', '-']));
        let number: i64 = digits.and_then(|text| text.parse().ok()).ok_or(Defect::Length)?;
        if length.replace(number).is_some_and(|earlier| earlier != number) {
            return Err(Defect::Length);
        }
    }
    if let Some(coding) = values("transfer-encoding").next_back() {
        let is_sound = coding.eq_ignore_ascii_case(b"chunked") && request.version == Some(1);
        return if is_sound { Ok(Part::ChunkSize) } else { Err(Defect::Coding) };
    }
    // Some clients offer h2c with each request, and the gateway never takes it.
    let switches = request.method == Some("CONNECT") || values("upgrade").any(|it| it != b"h2c");
    Ok(match length {
        _ if switches => Part::Unknown,
        None | Some(0) => Part::Head,
        Some(length) => Part::Body { left: length.unsigned_abs(), is_chunk: false },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_targets_change_however_the_input_is_split() {
        let sent = "PUT /<é>?\"` HTTP/1.1\r\nA: \"\r\nContent-Length: 9\r\n\r\nGET /\" \r\n\
            POST /` HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n3;a\r\na \"\r\n0\r\nB: \"\r\n\r\n\
            CONNECT a:1 HTTP/1.1\r\n\r\nGET /\" HTTP/1.1\r\n\r\n";
        let expected = sent.replace("/<é>?\"`", "/%3Cé%3E?%22`").replace("POST /`", "POST /%60");
        for size in 1..=sent.len() {
            let mut scanner = Scanner::default();
            let mut passed = Vec::new();
            for piece in sent.as_bytes().chunks(size) {
                scanner.input.extend(piece);
                while let Some(bytes) = scanner.advance().unwrap() {
                    passed.extend(bytes);
                }
            }
            assert_eq!(String::from_utf8(passed).unwrap(), expected, "{size}");
            assert_eq!(scanner.heads, 3);
        }
    }
}
