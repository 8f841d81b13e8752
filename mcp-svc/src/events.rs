//! Finds the messages in a stream of server-sent events, and passes on all else as it came.

use std::io;

use crate::limits;
use crate::session::Delivery;

#[derive(Default)]
pub struct SseReader {
    /// The event in progress, from its first `data` line on.
    held: Vec<u8>,
    /// Where the line in progress starts in `held`.
    line_start: usize,
    /// A line feed now would only complete the last line's ending.
    after_return: bool,
    is_past_the_start: bool,
}

impl SseReader {
    /// Passes each finished event's data to `deliver`, and returns what can go to the client now.
    pub fn read(
        &mut self,
        mut chunk: &[u8],
        mut deliver: impl FnMut(&[u8]) -> Delivery,
    ) -> io::Result<Vec<u8>> {
        let mut out = Vec::new();
        while !chunk.is_empty() {
            let end = memchr::memchr2(b'\n', b'\r', chunk);
            let piece;
            (piece, chunk) = chunk.split_at(end.map_or(chunk.len(), |end| end + 1));
            let completes_an_ending =
                std::mem::replace(&mut self.after_return, piece.ends_with(b"\r")) && piece == b"\n";
            self.held.extend(piece);
            if self.held.len() > limits::MESSAGE_BYTES {
                return Err(io::Error::other("an event is too large"));
            }
            if end.is_none() {
                break;
            }
            if !std::mem::replace(&mut self.is_past_the_start, true)
                && self.held.starts_with("\u{feff}".as_bytes())
            {
                out.extend(self.held.drain(..3));
            }
            let is_blank = self.held.len() == self.line_start + 1 && !completes_an_ending;
            if !self.held.starts_with(b"data") {
                out.append(&mut self.held);
            } else if is_blank {
                pass_on(std::mem::take(&mut self.held), &mut deliver, &mut out);
            }
            self.line_start = self.held.len();
        }
        Ok(out)
    }

    /// An event that was never finished, which a client discards.
    pub fn rest(self) -> Vec<u8> {
        self.held
    }
}

fn pass_on(mut event: Vec<u8>, deliver: impl FnOnce(&[u8]) -> Delivery, out: &mut Vec<u8>) {
    let lines = event.split(|byte| matches!(byte, b'\n' | b'\r')).filter(|line| !line.is_empty());
    let data: Vec<_> = lines.clone().filter_map(|line| line.strip_prefix(b"data:")).collect();
    let message = match deliver(&data.join(&b'\n')) {
        Delivery::Unchanged => return out.append(&mut event),
        Delivery::Rewritten(message) => message,
        Delivery::Nothing => String::new(),
    };
    for line in lines.filter(|line| !line.starts_with(b"data:")) {
        out.extend([line, b"\n"].concat());
    }
    for line in message.trim_start().lines() {
        out.extend(["data: ", line, "\n"].concat().bytes());
    }
    out.push(b'\n');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_is_found_however_the_stream_is_cut_and_its_lines_end() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..2000 {
            let ending = ["\n", "\r", "\r\n"][random.usize(..3)];
            let start = ["", "\u{feff}", ": hello\n\n", "id: 0\n"][random.usize(..4)];
            let stream = format!(
                "{start}data: [1,\nid: 1\ndata:2]\n\n\nevent: message\ndata: 3\n\ndata: cut"
            )
            .replace('\n', ending);
            let mut events = SseReader::default();
            let mut found = Vec::new();
            let mut out = Vec::new();
            for chunk in stream.as_bytes().chunks(random.usize(1..30)) {
                let note = |message: &[u8]| {
                    found.push(String::from_utf8(message.into()).unwrap());
                    Delivery::Unchanged
                };
                out.extend(events.read(chunk, note).unwrap());
            }
            assert_eq!(found, [" [1,\n2]", " 3"]);
            assert_eq!([out, events.rest()].concat(), stream.as_bytes());
        }
    }

    #[test]
    fn a_rewritten_event_keeps_its_other_fields_and_a_comment_does_not_wait() {
        let mut events = SseReader::default();
        let mut read = |text: &str| {
            events.read(text.as_bytes(), |_| Delivery::Rewritten("[1,\n2]".into())).unwrap()
        };
        assert_eq!(read(": ping\n"), b": ping\n");
        assert_eq!(
            read("event: message\ndata: 0\nid: 4\n\n"),
            b"event: message\nid: 4\ndata: [1,\ndata: 2]\n\n"
        );
    }
}
