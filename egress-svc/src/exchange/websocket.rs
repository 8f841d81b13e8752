//! Relays a WebSocket. Its frames are read only if the handshake carried a secret, or it leads to a model.

use std::io::Cursor;

use http::header::{CONNECTION, HeaderMap, HeaderValue, UPGRADE};
use http::request::Parts;
use http::{Method, Version};
use hyper::body::Body;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::time::timeout;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use crate::decider::TokenLog;
use crate::meter::Meter;
use crate::scrub::{ScrubStream, Scrubber};
use crate::upload::Upload;
use crate::usage::Reader;
use crate::{BoxError, headers, limits};

const CONTROL_BYTES: u64 = 125;

/// Takes a secret out of what a server sends, wherever its frames and reads divide a message.
pub struct FrameScrubber {
    scrubber: Scrubber,
    message: ScrubStream,
    /// What has arrived and has not been passed on.
    input: Vec<u8>,
    /// The frame in progress, and how much of it is still to come.
    frame: Option<(FrameHeader, u64)>,
}

/// Reports the token counts in each message that a model sends.
struct MessageCounter {
    log: TokenLog,
    message: Reader,
    /// The start of a frame's header.
    input: Vec<u8>,
    /// The frame in progress, and how much of it is still to come.
    frame: Option<(FrameHeader, u64)>,
}

pub fn is_requested(head: &Parts, upload: &Upload) -> bool {
    (head.version, &head.method) == (Version::HTTP_11, &Method::GET)
        && headers::lists(&head.headers, &UPGRADE, "websocket")
        && upload.is_end_stream()
}

/// Puts back the two headers that do not cross the gateway by themselves.
pub fn add_upgrade_headers(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

pub async fn relay(
    client: OnUpgrade,
    server: OnUpgrade,
    meter: Meter,
    scrubber: Option<Scrubber>,
    token_log: Option<TokenLog>,
) -> Result<(), BoxError> {
    let (from_client, to_client) = split(TokioIo::new(client.await?));
    let (from_server, to_server) = split(TokioIo::new(server.await?));
    let to_server_ends = copy(from_client, to_server, None, |bytes| {
        if meter.count(bytes.len() as u64) {
            Ok(None)
        } else {
            Err("the client has sent more than was decided".into())
        }
    });
    let mut frames = scrubber.map(FrameScrubber::new);
    let to_client_ends =
        copy(from_server, to_client, token_log.map(MessageCounter::new), |bytes| {
            frames.as_mut().map(|it| it.advance(bytes)).transpose()
        });
    let mut to_client_ends = std::pin::pin!(to_client_ends);
    tokio::select! {
        ended = &mut to_client_ends => ended,
        ended = to_server_ends => {
            ended?;
            timeout(limits::DRAIN_TIMEOUT, to_client_ends).await?
        }
    }
}

/// Copies one direction. `inspect` may return other bytes to send in place of those that were read.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut counter: Option<MessageCounter>,
    mut inspect: impl FnMut(&[u8]) -> Result<Option<Vec<u8>>, BoxError>,
) -> Result<(), BoxError> {
    let mut bytes = Vec::with_capacity(limits::RELAY_BYTES);
    while from.read_buf(&mut bytes).await? > 0 {
        // A stream that cannot be read is still relayed, and is counted no further.
        if let Some(reading) = &mut counter
            && reading.advance(&bytes).await.is_err()
        {
            counter = None;
        }
        let changed = inspect(&bytes)?;
        to.write_all(changed.as_ref().unwrap_or(&bytes)).await?;
        to.flush().await?;
        bytes.clear();
    }
    Ok(to.shutdown().await?)
}

impl FrameScrubber {
    pub fn new(scrubber: Scrubber) -> Self {
        Self { message: scrubber.start(), scrubber, input: Vec::new(), frame: None }
    }

    /// Returns whole frames. One over `FRAME_BYTES` is passed on as several fragments.
    pub fn advance(&mut self, bytes: &[u8]) -> Result<Vec<u8>, BoxError> {
        self.input.extend(bytes);
        let mut output = Vec::new();
        let mut rest = self.input.as_slice();
        while let Some((mut header, left)) =
            self.frame.take().map_or_else(|| next_header(&mut rest), |it| Ok(Some(it)))?
        {
            let wanted = left.min(limits::FRAME_BYTES as u64);
            let Some(payload) = rest.split_off(..wanted as usize) else {
                self.frame = Some((header, left));
                break;
            };
            if wanted < left {
                let opcode = OpCode::Data(Data::Continue);
                self.frame = Some((FrameHeader { opcode, ..header.clone() }, left - wanted));
                header.is_final = false;
            }
            let clean = match header.opcode {
                OpCode::Control(_) => self.scrubber.clone().keeping_length().whole(payload),
                OpCode::Data(_) => self.message.advance(payload, header.is_final),
            };
            header.format(clean.len() as u64, &mut output)?;
            output.extend(clean);
        }
        self.input.drain(..self.input.len() - rest.len());
        Ok(output)
    }
}

impl MessageCounter {
    fn new(log: TokenLog) -> Self {
        Self { log, message: Reader::new(&HeaderMap::new()), input: Vec::new(), frame: None }
    }

    async fn advance(&mut self, bytes: &[u8]) -> Result<(), BoxError> {
        self.input.extend(bytes);
        let mut rest = self.input.as_slice();
        loop {
            if self.frame.is_none() {
                self.frame = next_header(&mut rest)?;
            }
            let Some((header, left)) = &mut self.frame else { break };
            let (payload, after) = rest.split_at((*left).min(rest.len() as u64) as usize);
            rest = after;
            *left -= payload.len() as u64;
            let is_data = matches!(header.opcode, OpCode::Data(_));
            if is_data {
                self.message.read(payload);
            }
            if *left > 0 {
                break;
            }
            if is_data && header.is_final {
                let message = std::mem::replace(&mut self.message, Reader::new(&HeaderMap::new()));
                self.log.add(message.counts()).await;
            }
            self.frame = None;
        }
        self.input.drain(..self.input.len() - rest.len());
        Ok(())
    }
}

fn next_header(input: &mut &[u8]) -> Result<Option<(FrameHeader, u64)>, BoxError> {
    let mut cursor = Cursor::new(*input);
    let Some((header, length)) = FrameHeader::parse(&mut cursor)? else { return Ok(None) };
    let is_hidden = header.mask.is_some() || header.rsv1 || header.rsv2 || header.rsv3;
    if is_hidden
        || matches!(header.opcode, OpCode::Control(_))
            && (length > CONTROL_BYTES || !header.is_final)
    {
        return Err("the server sent a frame that cannot be checked for the credential".into());
    }
    *input = input.get(cursor.position() as usize..).unwrap_or_default();
    Ok(Some((header, length)))
}
