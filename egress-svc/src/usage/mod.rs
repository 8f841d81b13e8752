//! Reads the token counts out of a model's reply while it streams.

mod tally;

use aws_smithy_eventstream::frame::read_message_from;
use http::HeaderMap;
use tally::Tally;

use crate::framing::{Framing, Kind};
use crate::{headers, limits};

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Usage {
    /// With those read from a cache or written to one.
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
}

pub struct Reader {
    format: Format,
    /// The JSON document or the message in progress.
    held: Held,
    tally: Tally,
}

enum Format {
    Json,
    ServerSentEvents { line: Held, after_return: bool },
    AwsEvents(Framing),
}

#[derive(Default)]
struct Held {
    bytes: Vec<u8>,
    overflowed: bool,
}

/// OpenAI's two APIs that make many calls over one WebSocket.
pub fn is_a_models_socket(path: &str) -> bool {
    let mut segments = path.split(['/', ';']);
    segments.any(|segment| {
        ["responses", "realtime"].iter().any(|api| segment.eq_ignore_ascii_case(api))
    })
}

impl Reader {
    /// `None` for a reply that cannot hold any counts.
    pub fn new(headers: &HeaderMap, request_bytes: u64) -> Option<Self> {
        let mut tally = Tally::new(request_bytes);
        let in_headers = tally.read_headers(headers);
        let format = match headers::media_type(headers).as_str() {
            "text/event-stream" => {
                Format::ServerSentEvents { line: Held::default(), after_return: false }
            }
            "application/vnd.amazon.eventstream" => {
                Format::AwsEvents(Framing::new(Kind::AwsEvents))
            }
            media if media.ends_with("json") || in_headers => Format::Json,
            _ => return None,
        };
        Some(Self { format, held: Held::default(), tally })
    }

    /// Whether this chunk holds the event that tells a client that the reply is complete.
    pub fn read(&mut self, mut chunk: &[u8]) -> bool {
        let Self { format, held, tally } = self;
        match format {
            Format::Json => held.add(chunk),
            Format::ServerSentEvents { line, after_return } => {
                for piece in chunk.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
                    if std::mem::replace(after_return, piece.ends_with(b"\r")) && piece == b"\n" {
                        continue;
                    }
                    line.add(piece);
                    if matches!(piece.last(), Some(b'\n' | b'\r')) {
                        read_line(std::mem::take(line), held, tally);
                    }
                }
            }
            Format::AwsEvents(framing) => {
                while let (false, Ok((part, ends))) = (chunk.is_empty(), framing.take(&mut chunk)) {
                    held.add(part);
                    let whole = ends.then(|| std::mem::take(held).bytes);
                    if let Some(Ok(message)) = whole.as_deref().map(read_message_from) {
                        tally.read_aws_event(message.payload());
                    }
                }
            }
        }
        tally.is_complete()
    }

    pub fn usage(&self) -> Usage {
        let mut tally = self.tally.clone();
        if let Format::Json = self.format {
            tally.read(&self.held.bytes);
        }
        if self.held.overflowed {
            tally.missed_something();
        }
        tally.usage()
    }
}

fn read_line(line: Held, event: &mut Held, tally: &mut Tally) {
    event.overflowed |= line.overflowed;
    match line.bytes.as_slice() {
        [b'\n' | b'\r'] => match std::mem::take(event) {
            Held { overflowed: true, .. } => tally.missed_something(),
            Held { bytes, .. } => tally.read(bytes.trim_ascii()),
        },
        text => event.add(text.strip_prefix(b"data:").unwrap_or_default()),
    }
}

impl Held {
    fn add(&mut self, bytes: &[u8]) {
        self.overflowed |= self.bytes.len() + bytes.len() > limits::HELD_BYTES;
        if self.overflowed { self.bytes = Vec::new() } else { self.bytes.extend(bytes) }
    }
}
