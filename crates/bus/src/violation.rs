//! The ways in which a checkpoint can break the contract before any of its asks is read.

use bulkhead_proto::ChannelError;
use bulkhead_proto::v1::{Request, request};
use prost::Message;
use prost::encoding::{self, DecodeContext, WireType};

use crate::{MAX_MESSAGE_BYTES, MAX_STEPS, VERSION};

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum ProtocolViolation {
    #[error("a message is malformed")]
    Malformed,
    #[error("a message is over the limit of {MAX_MESSAGE_BYTES} bytes")]
    TooLarge,
    #[error("a role may have {0} {1} at once")]
    TooMany(usize, &'static str),
    #[error("a message may hold {MAX_STEPS} asks or outcomes")]
    TooManySteps,
    #[error("it speaks contract version {VERSION}, not {0}")]
    Version(u32),
}

impl ProtocolViolation {
    /// The violation behind a channel's error. `None` if the channel has merely ended or failed.
    pub fn from_channel_error(error: &ChannelError) -> Option<Self> {
        match error {
            ChannelError::Malformed(_) | ChannelError::TooManyDescriptors => Some(Self::Malformed),
            ChannelError::TooLarge(_) => Some(Self::TooLarge),
            ChannelError::Closed | ChannelError::Io(_) | ChannelError::TimedOut => None,
        }
    }
}

/// Parses a `Request`, whichever transport brought it.
pub fn read_request(bytes: &[u8]) -> Result<request::Body, ProtocolViolation> {
    // An empty ask is two bytes on the wire and hundreds in memory, so they are counted first.
    if count_steps(bytes).ok_or(ProtocolViolation::Malformed)? > MAX_STEPS {
        return Err(ProtocolViolation::TooManySteps);
    }
    match Request::decode(bytes) {
        Ok(Request { version: VERSION, body: Some(body) }) => Ok(body),
        Ok(Request { version, .. }) if version != VERSION && version != 0 => {
            Err(ProtocolViolation::Version(version))
        }
        _ => Err(ProtocolViolation::Malformed),
    }
}

/// Counts the asks or outcomes in an encoded `Request`. `None` if it is malformed.
fn count_steps(request: &[u8]) -> Option<usize> {
    // The numbers of the fields of `Request` that hold a list of them.
    const DECIDE: u32 = 2;
    const REPORT: u32 = 3;
    const FORESEE: u32 = 5;
    let mut steps = 0;
    visit_nested(request, |field, body| match field {
        DECIDE | REPORT | FORESEE => visit_nested(body, |_, _| {
            steps += 1;
            Some(())
        }),
        _ => Some(()),
    })?;
    Some(steps)
}

/// Visits each length-delimited field, with its number.
fn visit_nested(mut rest: &[u8], mut visit: impl FnMut(u32, &[u8]) -> Option<()>) -> Option<()> {
    while !rest.is_empty() {
        let (field, kind) = encoding::decode_key(&mut rest).ok()?;
        if kind == WireType::LengthDelimited {
            let length = prost::decode_length_delimiter(&mut rest).ok()?;
            visit(field, rest.split_off(..length)?)?;
        } else {
            encoding::skip_field(kind, field, &mut rest, DecodeContext::default()).ok()?;
        }
    }
    Some(())
}
