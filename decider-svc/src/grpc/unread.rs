//! Bounds the memory of the calls that are arriving on one socket, or waiting to be served.

use std::sync::Arc;

use bulkhead_bus::ProtocolViolation;
use bytes::Bytes;
use http_body_util::{BodyStream, StreamBody};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_stream::StreamExt;
use tonic::Status;
use tonic::body::Body;

pub const MAX_UNREAD_BYTES: usize = 64 << 20;
pub const TOO_MUCH_UNREAD: ProtocolViolation =
    ProtocolViolation::TooMany(MAX_UNREAD_BYTES, "bytes of gRPC calls");

/// Takes a permit from `budget` for each byte that arrives, and keeps them until the body is
/// dropped. The body fails with `RESOURCE_EXHAUSTED` when the budget runs out.
pub fn meter(body: Body, budget: Arc<Semaphore>) -> Body {
    let mut taken: Option<OwnedSemaphorePermit> = None;
    let frames = BodyStream::new(body).map(move |frame| {
        // tonic would report `CANCELLED` as a call without a message, which is a protocol violation.
        let frame = frame.map_err(|error| Status::aborted(error.to_string()))?;
        // HTTP/2 keeps a frame under 16 MiB.
        let bytes = frame.data_ref().map_or(0, Bytes::len) as u32;
        let more = Arc::clone(&budget).try_acquire_many_owned(bytes);
        let more = more.map_err(|_| Status::resource_exhausted(TOO_MUCH_UNREAD.to_string()))?;
        match &mut taken {
            Some(taken) => taken.merge(more),
            None => taken = Some(more),
        }
        Ok::<_, Status>(frame)
    });
    Body::new(StreamBody::new(frames))
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, Full};

    use super::*;

    #[tokio::test]
    async fn a_body_keeps_its_share_until_it_is_dropped() {
        let budget = Arc::new(Semaphore::new(10));
        let body = || meter(Body::new(Full::new(Bytes::from("123456"))), Arc::clone(&budget));
        let mut first = body();
        assert!(first.frame().await.unwrap().is_ok() && first.frame().await.is_none());
        let refusal = body().frame().await.unwrap().unwrap_err();
        assert_eq!(refusal.code(), tonic::Code::ResourceExhausted);
        drop(first);
        assert_eq!(budget.available_permits(), 10);
    }
}
