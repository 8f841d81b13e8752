//! Counts the tokens of a model call: estimated from its request, and read from its reply while that streams.

mod call;
mod codings;
mod estimate;
mod overruns;
mod prices;
mod tally;

use aws_smithy_eventstream::frame::read_message_from;
use bulkhead_canonical::sse::{self, LineKind};
pub use call::{Call, Reply};
pub use estimate::Estimate;
use http::HeaderMap;
pub use overruns::Overruns;
pub use prices::Prices;
use serde_json::value::RawValue;
use tally::Tally;

use crate::framing::{Framing, Kind};
use crate::limits;

/// The ends of the paths at which Anthropic, OpenAI, Gemini, Vertex and Ollama run a model.
#[rustfmt::skip]
const MODEL_PATHS: [&str; 12] = [
    "/v1/messages", "/completions", "/responses", "/responses/compact", "/embeddings",
    ":generateContent", ":streamGenerateContent", ":rawPredict", ":streamRawPredict",
    "/api/chat", "/api/generate", "/api/embed",
];
/// The same for Bedrock, after `/model/` and the model's name.
const BEDROCK_PATHS: [&str; 4] =
    ["/converse", "/converse-stream", "/invoke", "/invoke-with-response-stream"];

/// What is recorded for a call.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Usage {
    /// Includes the tokens read from a cache or written to one.
    pub input_tokens: u64,
    /// Includes the model's reasoning tokens.
    pub output_tokens: u64,
    pub cache: Cache,
}

/// Those of a call's input tokens that were read from a cache, or written to one.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Cache {
    pub read: u64,
    pub written: u64,
    /// These are among `written`.
    pub written_for_an_hour: u64,
}

/// What a reply has said so far.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Counts {
    pub input: Option<u64>,
    /// Only the final count.
    pub output: Option<u64>,
    /// A running count, or an estimate from what has arrived.
    pub output_so_far: u64,
    pub cache: Cache,
}

/// Reads the token counts in a reply while it streams.
pub struct Reader {
    /// Servers leave `Content-Type` out or get it wrong, so the reply's first byte decides.
    format: Option<Format>,
    /// The JSON or the message in progress.
    held: BoundedBuffer,
    tally: Tally,
    bytes: u64,
}

enum Format {
    Json,
    ServerSentEvents { parser: sse::Parser, line_bytes: usize },
    AwsEvents(Framing),
}

/// Holds up to `HELD_BYTES`. Once that is exceeded, it stays empty.
#[derive(Default)]
struct BoundedBuffer {
    bytes: Vec<u8>,
    overflowed: bool,
}

/// Whether a POST to this path calls a model, in one of the APIs whose counts can be read.
pub fn is_model_call(path: &str) -> bool {
    let ends_with_any = |ends: &[&str]| ends.iter().any(|end| path.ends_with(end));
    ends_with_any(&MODEL_PATHS) || path.contains("/model/") && ends_with_any(&BEDROCK_PATHS)
}

/// Whether the path is one of the APIs of OpenAI and Gemini that make many calls over one
/// WebSocket.
pub fn is_model_websocket(path: &str) -> bool {
    let mut segments = path.split(['/', ';']);
    path.contains("BidiGenerate")
        || segments.any(|segment| {
            ["responses", "realtime"].iter().any(|api| segment.eq_ignore_ascii_case(api))
        })
}

/// English text has about four bytes to a token.
fn tokens_in(bytes: u64) -> u64 {
    bytes.div_ceil(4)
}

impl Format {
    fn starting_with(byte: u8) -> Self {
        match byte {
            b'{' | b'[' => Self::Json,
            // A message starts with its length, in four bytes.
            0 => Self::AwsEvents(Framing::new(Kind::AwsEvents)),
            _ => Self::ServerSentEvents { parser: sse::Parser::default(), line_bytes: 0 },
        }
    }
}

impl Reader {
    pub fn new(headers: &HeaderMap) -> Self {
        let mut tally = Tally::default();
        tally.read_headers(headers);
        Self { format: None, held: BoundedBuffer::default(), tally, bytes: 0 }
    }

    /// Whether this chunk holds the event that tells a client that the reply is complete.
    pub fn read(&mut self, mut chunk: &[u8]) -> bool {
        let Self { format, held, tally, bytes } = self;
        *bytes += chunk.len() as u64;
        if format.is_none() {
            // Clients skip a byte order mark, so it must not hide the counts.
            let is_padding =
                |byte: &u8| byte.is_ascii_whitespace() || "\u{feff}".as_bytes().contains(byte);
            chunk = without_leading(chunk, is_padding);
            *format = chunk.first().copied().map(Format::starting_with);
        }
        let Some(format) = format else { return false };
        match format {
            Format::Json => held.add(chunk),
            Format::ServerSentEvents { parser, line_bytes } => {
                while let Some(piece) = parser.next_piece(&mut chunk) {
                    // An event is skipped if its data, or any one of its lines, is over the limit.
                    *line_bytes += piece.raw.len();
                    held.overflowed |= *line_bytes > limits::HELD_BYTES;
                    held.add(piece.data);
                    match piece.ends {
                        None => continue,
                        Some(LineKind::Data) => held.add(b"\n"),
                        Some(LineKind::Blank) => {
                            tally.read(std::mem::take(held).bytes.trim_ascii())
                        }
                        Some(LineKind::Other) => {}
                    }
                    *line_bytes = 0;
                }
            }
            Format::AwsEvents(framing) => {
                while !chunk.is_empty()
                    && let Ok((part, ends)) = framing.take(&mut chunk)
                {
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

    pub fn counts(&self) -> Counts {
        let mut tally = self.tally.clone();
        if let Some(Format::Json) = self.format {
            read_documents(&self.held.bytes, &mut tally);
        }
        tally.counts(self.bytes)
    }
}

/// Reads one document, one on each line, or an array of them as Gemini streams it. Any of these may be cut.
fn read_documents(mut json: &[u8], tally: &mut Tally) {
    loop {
        json = without_leading(json, |byte| byte.is_ascii_whitespace() || b"[,".contains(byte));
        let mut documents = serde_json::Deserializer::from_slice(json).into_iter::<&RawValue>();
        let Some(Ok(document)) = documents.next() else { return };
        tally.read(document.get().as_bytes());
        json = json.get(documents.byte_offset()..).unwrap_or_default();
    }
}

fn without_leading(bytes: &[u8], is_skipped: impl Fn(&u8) -> bool) -> &[u8] {
    let skipped = bytes.iter().take_while(|byte| is_skipped(byte)).count();
    bytes.get(skipped..).unwrap_or_default()
}

impl BoundedBuffer {
    fn add(&mut self, bytes: &[u8]) {
        self.overflowed |= self.bytes.len() + bytes.len() > limits::HELD_BYTES;
        if self.overflowed { self.bytes = Vec::new() } else { self.bytes.extend(bytes) }
    }
}
