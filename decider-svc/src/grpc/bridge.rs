//! Wraps a gRPC stream as a channel, so that the code which serves a channel serves the stream too.

use std::io;

use bulkhead_bus::{Channel, ChannelError, ProtocolViolation};
use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::oneshot;
use tonic::{Code, Response, Status, Streaming};

use super::replies::{self, Outbox, Replies};

/// Runs `serve` on a thread of its own. Its channel closes when the requests end, and the replies
/// end after it has returned.
pub fn open(
    requests: Streaming<Bytes>,
    serve: impl FnOnce(Channel) -> Result<(), ChannelError> + Send + 'static,
) -> io::Result<Response<Replies<Bytes>>> {
    let (near, far) = std::os::unix::net::UnixStream::pair()?;
    near.set_nonblocking(true)?;
    let (reading, writing) = UnixStream::from_std(near)?.into_split();
    let (finish, finished) = oneshot::channel();
    std::thread::Builder::new()
        .name("connection".into())
        .spawn(move || drop(finish.send(serve(far.into()))))?;
    Ok(replies::spawn(|outbox| async move {
        let inward = async {
            drop(forward_requests(requests, writing).await);
            std::future::pending().await
        };
        tokio::select! {
            () = inward => {}
            _ = forward_replies(reading, &outbox) => {}
        }
        let error = finished.await.ok()?.err()?;
        let violation = ProtocolViolation::from_channel_error(&error)?;
        outbox.send(Err(Status::invalid_argument(violation.to_string()))).await.ok()
    }))
}

/// Writes each request as a channel's frame: its length, then its bytes.
async fn forward_requests(
    mut requests: Streaming<Bytes>,
    mut channel: OwnedWriteHalf,
) -> io::Result<()> {
    loop {
        match requests.message().await {
            Ok(Some(message)) => {
                channel.write_u32_le(message.len() as u32).await?;
                channel.write_all(&message).await?;
            }
            // The channel refuses the message from its length, as it would any frame that is too
            // large.
            Err(status) if status.code() == Code::OutOfRange => {
                return channel.write_u32_le(u32::MAX).await;
            }
            Ok(None) | Err(_) => return Ok(()),
        }
    }
}

async fn forward_replies(mut channel: OwnedReadHalf, outbox: &Outbox<Bytes>) -> Option<()> {
    loop {
        // The decider wrote this length itself, so it needs no bound.
        let mut message = vec![0; channel.read_u32_le().await.ok()? as usize];
        channel.read_exact(&mut message).await.ok()?;
        outbox.send(Ok(message.into())).await.ok()?;
    }
}
