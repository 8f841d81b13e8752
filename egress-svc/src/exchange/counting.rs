//! Counts the tokens of model calls that no rule counts, for the log.
//!
//! No verdict rests on these counts. So nothing is estimated from a request, and a reply that cannot
//! be read, or whose counts cannot be reported, reaches the client all the same.

use http::Method;
use http::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderValue, SEC_WEBSOCKET_EXTENSIONS};
use http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::sync::mpsc;

use super::Exchange;
use super::reply::ChannelBody;
use crate::ReplyBody;
use crate::decider::{Permitted, TokenLog};
use crate::usage::{self, Reader};

impl Exchange<'_> {
    /// If this is such a call, asks for a reply that is not compressed, and notes where its counts go.
    pub(super) fn prepare_counting(&mut self, head: &mut Parts, permitted: &Permitted) {
        let path = head.uri.path();
        if self.upgrade.is_some() && usage::is_model_websocket(path) {
            head.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        } else if head.method == Method::POST
            && usage::is_model_call(path)
            && permitted.call.is_none()
        {
            if !signs_accept_encoding(head) {
                head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            }
        } else {
            return;
        }
        self.token_log = Some(permitted.token_log());
    }
}

/// A client that signs for AWS itself lists the headers that must not change.
fn signs_accept_encoding(head: &Parts) -> bool {
    let authorization = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    authorization.is_some_and(|text| text.contains(ACCEPT_ENCODING.as_str()))
}

/// Reads the counts while the reply streams. They are reported before its last piece is passed on,
/// since the client's exit may stop the box.
pub(super) fn count_tokens(mut body: ReplyBody, reader: Reader, log: TokenLog) -> ReplyBody {
    let (client, pieces) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut unreported = Some(reader);
        loop {
            let piece = tokio::select! {
                piece = body.frame() => piece,
                () = client.closed() => None,
            };
            let chunk = piece.as_ref().and_then(|piece| piece.as_ref().ok()?.data_ref());
            let has_ended = body.is_end_stream();
            let is_last =
                |reader: &mut Reader| chunk.is_none_or(|chunk| reader.read(chunk)) || has_ended;
            if let Some(reader) = unreported.take_if(is_last) {
                log.add(reader.counts()).await;
            }
            let Some(piece) = piece else { return };
            let is_failure = piece.is_err();
            // If the client has gone, the next turn reports what is known by then.
            let _ = client.send(piece).await;
            if is_failure || client.is_closed() && unreported.is_none() {
                return;
            }
        }
    });
    ChannelBody(pieces).boxed_unsync()
}
