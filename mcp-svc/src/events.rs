//! Filters a stream of server-sent events. Each event's message is shown to the session, which may
//! rewrite or drop it. All else is passed on as it came.

use std::io;

use bulkhead_canonical::sse::{LineKind, Parser};

use crate::limits;
use crate::session::Delivery;

#[derive(Default)]
pub struct EventFilter {
    parser: Parser,
    event: HeldEvent,
}

/// The event in progress, from its first `data` line on. Between events, it is the line in progress.
#[derive(Default)]
struct HeldEvent {
    /// The bytes as they came.
    raw: Vec<u8>,
    /// Where the line in progress starts in `raw`.
    line_start: usize,
    /// The values of the `data:` lines, each followed by a line feed.
    data: Vec<u8>,
    /// The other lines, likewise.
    other_lines: Vec<u8>,
}

impl EventFilter {
    /// Passes each finished event's data to `deliver`, and returns what can go to the client now.
    pub fn read(
        &mut self,
        mut chunk: &[u8],
        mut deliver: impl FnMut(&[u8]) -> Delivery,
    ) -> io::Result<Vec<u8>> {
        let mut out = Vec::new();
        while let Some(piece) = self.parser.next_piece(&mut chunk) {
            let event = &mut self.event;
            event.raw.extend(piece.raw);
            if event.raw.len() > limits::MESSAGE_BYTES {
                return Err(io::Error::other("an event is too large"));
            }
            event.data.extend(piece.data);
            match piece.ends {
                None => continue,
                // A comment, or a field before the data, does not wait for its event.
                Some(_) if !event.raw.starts_with(b"data") => out.append(&mut event.raw),
                Some(LineKind::Data) => event.data.push(b'\n'),
                Some(LineKind::Other) => event.end_other_line(),
                Some(LineKind::Blank) => std::mem::take(event).pass_on(&mut deliver, &mut out),
            }
            event.line_start = event.raw.len();
        }
        Ok(out)
    }

    /// Returns the bytes of an event that was never finished, which a client discards.
    pub fn rest(self) -> Vec<u8> {
        self.event.raw
    }
}

impl HeldEvent {
    fn end_other_line(&mut self) {
        let line = self.raw.get(self.line_start..).unwrap_or_default();
        // The line feed after a carriage return has no text, and must not become a blank line.
        if let Some((_ending, text @ [_, ..])) = line.split_last() {
            self.other_lines.extend(text);
            self.other_lines.push(b'\n');
        }
    }

    fn pass_on(mut self, deliver: impl FnOnce(&[u8]) -> Delivery, out: &mut Vec<u8>) {
        let message = match deliver(self.data.strip_suffix(b"\n").unwrap_or_default()) {
            Delivery::Unchanged => return out.append(&mut self.raw),
            Delivery::Rewritten(message) => message,
            Delivery::Nothing => String::new(),
        };
        out.append(&mut self.other_lines);
        for line in message.trim_start().lines() {
            out.extend(["data: ", line, "\n"].concat().bytes());
        }
        out.push(b'\n');
    }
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
            let mut events = EventFilter::default();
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
        let mut events = EventFilter::default();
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
