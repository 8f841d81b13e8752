//! Finds where the messages of a gRPC or AWS event stream end.

use http::HeaderMap;

use crate::headers;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A message starts with a flag for compression, then the length of the rest.
    Grpc,
    /// A message starts with its whole length.
    AwsEvents,
}

pub struct Framing {
    kind: Kind,
    prefix: Vec<u8>,
    /// The bytes still to come of the current message, once its prefix is whole.
    left: usize,
}

/// A compressed gRPC message could hide a secret from the scrubber.
#[derive(Debug, thiserror::Error)]
#[error("a message is compressed")]
pub struct CompressedMessage;

impl Framing {
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        match headers::media_type(headers).as_str() {
            "application/vnd.amazon.eventstream" => Some(Self::new(Kind::AwsEvents)),
            _ => headers::is_grpc(headers).then(|| Self::new(Kind::Grpc)),
        }
    }

    pub fn new(kind: Kind) -> Self {
        Self { kind, prefix: Vec::new(), left: 0 }
    }

    /// Takes the bytes of one message off the front of `input`, and says whether they end it.
    pub fn take<'a>(
        &mut self,
        input: &mut &'a [u8],
    ) -> Result<(&'a [u8], bool), CompressedMessage> {
        let prefix_bytes = if self.kind == Kind::Grpc { 5 } else { 4 };
        let in_prefix = (prefix_bytes - self.prefix.len()).min(input.len());
        self.prefix.extend(input.iter().take(in_prefix));
        if in_prefix > 0 {
            self.left = match (self.kind, self.prefix.as_slice()) {
                (Kind::Grpc, [flags, ..]) if flags & 1 == 1 => {
                    return Err(CompressedMessage);
                }
                (Kind::Grpc, &[_, a, b, c, d]) => u32::from_be_bytes([a, b, c, d]) as usize,
                (Kind::AwsEvents, &[a, b, c, d]) => {
                    u32::from_be_bytes([a, b, c, d]).saturating_sub(4) as usize
                }
                _ => 0,
            };
        }
        let in_rest = self.left.min(input.len() - in_prefix);
        self.left -= in_rest;
        let ends = self.prefix.len() == prefix_bytes && self.left == 0;
        if ends {
            self.prefix.clear();
        }
        Ok((input.split_off(..in_prefix + in_rest).unwrap_or_default(), ends))
    }
}
