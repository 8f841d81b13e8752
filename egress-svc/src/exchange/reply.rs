//! Turns the server's reply into the client's, and records the outcome before the client can act on it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bulkhead_checkpoint::proto::Ending;
use bytes::Bytes;
use http::header::{
    CONTENT_ENCODING, CONTENT_LENGTH, SEC_WEBSOCKET_EXTENSIONS, TRANSFER_ENCODING, UPGRADE,
};
use http::response::Parts;
use http::{HeaderMap, Response, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::upgrade::OnUpgrade;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Exchange, counting, websocket};
use crate::decider::Permitted;
use crate::framing::Framing;
use crate::http1::Replies;
use crate::refusal::{HardDeny, MARKER, Refusal};
use crate::scrub::Scrubber;
use crate::{BoxError, ReplyBody, headers, limits, usage};

type Piece = Result<Frame<Bytes>, BoxError>;

/// A body that another task reads from the server.
pub(super) struct ChannelBody(pub mpsc::Receiver<Piece>);

impl Exchange<'_> {
    pub(super) async fn reply(
        &mut self,
        mut permitted: Permitted,
        response: Response<Incoming>,
    ) -> Result<Response<ReplyBody>, Refusal> {
        let (mut head, body) = response.into_parts();
        permitted.status = Some(head.status.as_u16());
        if permitted.call.is_some() {
            permitted.reply = usage::Reply::new(head.status, &head.headers);
        }
        let reads_usage = permitted.reads_usage();
        let sockets = self.upgrade.take().zip(head.extensions.remove::<OnUpgrade>());
        let is_websocket = headers::lists(&head.headers, &UPGRADE, "websocket");
        let sockets = if is_websocket { sockets } else { None };
        if let Err(refusal) = self.check(&head, &body, sockets.is_some(), reads_usage).await {
            if reads_usage {
                permitted.reply = usage::Reply::Unseen;
            }
            permitted.finish(Ending::Completed).await.map_err(Refusal::unrecorded)?;
            return Err(refusal);
        }
        let unreported = self.record(permitted, sockets.is_some(), reads_usage).await?;

        head.version = Version::HTTP_11;
        headers::strip_hop_by_hop(&mut head.headers);
        head.headers.remove(MARKER);
        for scrubber in &self.scrubbers {
            head.extensions.remove::<ReasonPhrase>();
            head.headers = scrubber.headers(&head.headers);
        }
        if let Some((client, server)) = sockets {
            websocket::add_upgrade_headers(&mut head.headers);
            let relay = websocket::relay(
                client,
                server,
                self.meter.clone(),
                self.scrubbers.pop(),
                self.token_log.take(),
            );
            let decider = self.decider.clone();
            self.peer.spawn(async move {
                if let Err(error) = relay.await {
                    tracing::debug!(%error, "a WebSocket ended");
                }
                // A failure is logged where it happens.
                drop(finish(unreported).await);
                drop(decider);
            });
            return Ok(Response::from_parts(head, ReplyBody::default()));
        }

        let is_empty = body.is_end_stream();
        let mut body = match unreported {
            Some(permitted) if !is_empty => ChannelBody::start(body, permitted).boxed_unsync(),
            unreported => {
                finish(unreported).await.map_err(Refusal::unrecorded)?;
                body.map_err(Into::into).boxed_unsync()
            }
        };
        if let Some(log) = self.token_log.take()
            && head.status.is_success()
            && headers::is_absent_or_only(&head.headers, &CONTENT_ENCODING, "identity")
            && !is_empty
        {
            body = counting::count_tokens(body, usage::Reader::new(&head.headers), log);
        }
        if !is_empty {
            for scrubber in &self.scrubbers {
                let framing = Framing::of(&head.headers);
                if framing.is_none() && !scrubber.keeps_length() {
                    head.headers.remove(CONTENT_LENGTH);
                }
                body = scrubber.body(body, framing).boxed_unsync();
            }
        }
        if let Some(mcp_stream) = self.mcp_stream.take()
            && !is_empty
        {
            head.headers.remove(CONTENT_LENGTH);
            body = mcp_stream.relay_reply(body, headers::media_type(&head.headers)).boxed_unsync();
        }
        let guard = Arc::clone(&self.decider.guard);
        // The closure owns the guard, so the request stays open to revocation until the body is dropped.
        let guarded_body = body.map_err(move |error| (error, &guard).0);
        Ok(Response::from_parts(head, guarded_body.boxed_unsync()))
    }

    /// Refuses a reply that the gateway must read and cannot, or whose protocol was not asked for.
    async fn check(
        &self,
        head: &Parts,
        body: &Incoming,
        upgrades: bool,
        reads_usage: bool,
    ) -> Result<(), Refusal> {
        let only = |name, token| headers::is_absent_or_only(&head.headers, &name, token);
        let transfer_coded = !only(TRANSFER_ENCODING, "chunked");
        let is_compressed = if upgrades {
            head.headers.contains_key(SEC_WEBSOCKET_EXTENSIONS)
        } else {
            (transfer_coded || !only(CONTENT_ENCODING, "identity")) && !body.is_end_stream()
        };
        // An object store returns objects unchanged, and repeats a signature only in an error.
        let could_echo =
            |scrubber: &Scrubber| !scrubber.keeps_length() || !head.status.is_success();
        if is_compressed
            && (reads_usage || self.mcp_stream.is_some() || self.scrubbers.iter().any(could_echo))
        {
            return Err(self.enforce(HardDeny::Compressed).await);
        }
        let switches = head.status == StatusCode::SWITCHING_PROTOCOLS;
        if transfer_coded || switches != upgrades || head.status.is_informational() && !switches {
            let error = BoxError::from("it used a protocol or coding that was not asked for");
            return Err(Refusal::unreachable(&self.origin.server, &*error));
        }
        Ok(())
    }

    /// Records the outcome now, unless a rule reads a size or a token count that is known only at
    /// the end. The permit is then returned, for the caller to finish.
    async fn record(
        &self,
        mut permitted: Permitted,
        upgrades: bool,
        reads_usage: bool,
    ) -> Result<Option<Permitted>, Refusal> {
        if !permitted.is_awaited() {
            return Ok(None);
        }
        // A server may answer while the body is still going out, and an outcome that counts it ends it.
        let is_unfinished = upgrades || !self.meter.has_ended();
        let is_refused = permitted.status.is_some_and(|status| status >= 300);
        let is_stream = self.input.body_bytes == limits::UNMEASURED_BYTES;
        if is_unfinished {
            let reads_body_bytes = self.decider.reads_body_bytes();
            if reads_body_bytes && is_stream {
                return Ok(Some(permitted));
            }
            if reads_body_bytes && is_refused {
                self.meter.wait_for_end(self.gateway.limits.body_pause).await;
            } else {
                permitted.begin(None);
            }
        }
        if reads_usage {
            return Ok(Some(permitted));
        }
        finish(Some(permitted)).await.map(|()| None).map_err(Refusal::unrecorded)
    }
}

/// Makes the function that passes a server's informational replies on. If history awaits the outcome, they are held
/// until that is recorded, like the rest of the reply.
pub(super) fn informer(
    replies: Option<Replies>,
    scrubbers: Vec<Scrubber>,
    is_awaited: bool,
) -> impl Fn(StatusCode, &HeaderMap) + Send + Sync + 'static {
    move |status, headers| {
        let Some(replies) = &replies else { return };
        let mut headers = headers.clone();
        for scrubber in &scrubbers {
            headers = scrubber.headers(&headers);
        }
        replies.inform(status, &headers, is_awaited);
    }
}

async fn finish(permitted: Option<Permitted>) -> std::io::Result<()> {
    let Some(permitted) = permitted else { return Ok(()) };
    permitted.finish(Ending::Completed).await
}

impl ChannelBody {
    /// Reads the reply's usage while it streams. The piece that ends it is held back until the outcome is durable.
    fn start(mut body: Incoming, permitted: Permitted) -> Self {
        let (client, pieces) = mpsc::channel(1);
        tokio::spawn(async move {
            let mut unreported = Some(permitted);
            loop {
                let piece = tokio::select! {
                    piece = body.frame() => piece.map(|piece| piece.map_err(BoxError::from)),
                    () = client.closed() => break,
                };
                let chunk = piece.as_ref().and_then(|piece| piece.as_ref().ok()?.data_ref());
                let is_last_event = |chunk: &Bytes| {
                    unreported.as_mut().is_some_and(|unreported| unreported.reply.read(chunk))
                };
                if (chunk.is_none_or(is_last_event) || body.is_end_stream())
                    && let Err(error) = finish(unreported.take()).await
                {
                    return drop(client.send(Err(error.into())).await);
                }
                let Some(piece) = piece else { return };
                let is_failure = piece.is_err();
                if client.send(piece).await.is_err() || is_failure {
                    break;
                }
            }
            // Hanging up just before the counts must not make a reply free.
            if let Some(unreported) =
                unreported.as_mut().filter(|unreported| unreported.reads_usage())
            {
                let rest = async {
                    while let Some(Ok(frame)) = body.frame().await
                        && !frame.data_ref().is_some_and(|chunk| unreported.reply.read(chunk))
                    {
                    }
                };
                let _ = timeout(limits::USAGE_GRACE, rest).await;
            }
            // A failure is logged where it happens.
            drop(finish(unreported).await);
        });
        Self(pieces)
    }
}

impl Body for ChannelBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Piece>> {
        self.0.poll_recv(context)
    }
}
