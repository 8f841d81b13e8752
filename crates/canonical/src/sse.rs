//! Parses a stream of server-sent events, in chunks that may be cut anywhere.
//!
//! The parser remembers only the first few bytes of a line. So each caller decides how much of an
//! event it holds, and what to do about a larger one.

/// A client skips this at the start of a stream. Without doing the same, the parser would miss a
/// first event that the client reads.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const DATA_FIELD: &[u8] = b"data:";

#[derive(Default)]
pub struct Parser {
    /// The start of the line in progress. It is never longer than `DATA_FIELD`.
    line_start: Vec<u8>,
    /// The last byte was a carriage return, so a line feed now ends no further line.
    after_return: bool,
    is_past_first_line: bool,
}

/// The part of one line that lies in one chunk.
pub struct Piece<'a> {
    /// The bytes as they came. All pieces together make up the stream.
    pub raw: &'a [u8],
    /// The part of `raw` that is the value of a `data:` line, without the line's ending. The space
    /// that usually follows the colon is kept.
    pub data: &'a [u8],
    /// The kind of the line, if this piece ends it.
    pub ends: Option<LineKind>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LineKind {
    /// An empty line, which ends an event.
    Blank,
    /// A `data:` line. An event's data is the values of these, joined by line feeds.
    Data,
    /// A comment or another field. The byte order mark, and the line feed that follows a carriage
    /// return, also count as lines of this kind.
    Other,
}

impl Parser {
    /// Takes the next piece off the front of `chunk`. Returns `None` once that is empty.
    pub fn next_piece<'a>(&mut self, chunk: &mut &'a [u8]) -> Option<Piece<'a>> {
        let first = *chunk.first()?;
        if std::mem::take(&mut self.after_return) && first == b'\n' {
            return Self::take_other(chunk, 1);
        }
        let ending = memchr::memchr2(b'\n', b'\r', chunk);
        let text_bytes = ending.unwrap_or(chunk.len());
        let mut value_start = 0;
        while value_start < text_bytes && self.line_start.len() < DATA_FIELD.len() {
            self.line_start.push(*chunk.get(value_start)?);
            value_start += 1;
            if !self.is_past_first_line && self.line_start == BYTE_ORDER_MARK {
                self.end_line();
                return Self::take_other(chunk, value_start);
            }
        }
        let raw = chunk.split_off(..ending.map_or(text_bytes, |at| at + 1))?;
        let is_data = self.line_start == DATA_FIELD;
        let data = if is_data { raw.get(value_start..text_bytes)? } else { &[] };
        self.after_return = raw.ends_with(b"\r");
        Some(Piece { raw, data, ends: ending.map(|_| self.end_line()) })
    }

    fn take_other<'a>(chunk: &mut &'a [u8], length: usize) -> Option<Piece<'a>> {
        Some(Piece { raw: chunk.split_off(..length)?, data: &[], ends: Some(LineKind::Other) })
    }

    fn end_line(&mut self) -> LineKind {
        let kind = match self.line_start.as_slice() {
            [] => LineKind::Blank,
            DATA_FIELD => LineKind::Data,
            _ => LineKind::Other,
        };
        self.line_start.clear();
        self.is_past_first_line = true;
        kind
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The data of each finished event, read from the whole stream as the HTML standard describes.
    fn expected_events(stream: &str) -> Vec<String> {
        let stream = stream.strip_prefix('\u{feff}').unwrap_or(stream);
        let stream = stream.replace("\r\n", "\n").replace('\r', "\n");
        let mut events = Vec::new();
        let mut data = String::new();
        for line in stream.split_inclusive('\n') {
            if line == "\n" {
                events.push(std::mem::take(&mut data));
            }
            data.extend(line.strip_prefix("data:"));
        }
        events
    }

    #[test]
    fn any_stream_gives_the_same_events_however_it_is_cut_and_loses_no_byte() {
        let parts = ["data:", "data:", "data", ":", " ", "é", "\n", "\n", "\r", "\r\n", "\u{feff}"];
        let mut random = fastrand::Rng::with_seed(7);
        let mut with_data = 0;
        for _ in 0..20_000 {
            let stream: String =
                (0..random.usize(..16)).map(|_| random.choice(parts).unwrap()).collect();
            let mut parser = Parser::default();
            let mut raw = Vec::new();
            let mut data = Vec::new();
            let mut events = Vec::new();
            for mut chunk in stream.as_bytes().chunks(random.usize(1..12)) {
                while let Some(piece) = parser.next_piece(&mut chunk) {
                    raw.extend_from_slice(piece.raw);
                    data.extend_from_slice(piece.data);
                    match piece.ends {
                        Some(LineKind::Data) => data.push(b'\n'),
                        Some(LineKind::Blank) => {
                            events.push(String::from_utf8(std::mem::take(&mut data)).unwrap());
                        }
                        Some(LineKind::Other) | None => {}
                    }
                }
            }
            assert_eq!(raw, stream.as_bytes());
            assert_eq!(events, expected_events(&stream), "{stream:?}");
            with_data += events.iter().filter(|data| !data.is_empty()).count();
        }
        assert!(with_data > 1000, "{with_data}");
    }
}
