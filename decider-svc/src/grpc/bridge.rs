//! Wraps a gRPC stream as a channel, so that the code which serves a channel serves the stream too.

use std::io;

use bulkhead_checkpoint::{Channel, ChannelError, ProtocolViolation};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::oneshot;
use tonic::{Code, Status};

use super::method::{self, Outbox, Replies, Requests};

/// Runs `serve` on a thread of its own. Its channel closes when the requests end, and the replies
/// end after it has returned.
pub fn open(
    requests: Requests,
    serve: impl FnOnce(Channel) -> Result<(), ChannelError> + Send + 'static,
) -> io::Result<Replies> {
    let (near, far) = std::os::unix::net::UnixStream::pair()?;
    near.set_nonblocking(true)?;
    let (reading, writing) = UnixStream::from_std(near)?.into_split();
    let (finish, finished) = oneshot::channel();
    std::thread::Builder::new()
        .name("connection".into())
        .spawn(move || drop(finish.send(serve(far.into()))))?;
    Ok(method::stream(|outbox| async move {
        let inward = async {
            drop(pass_in(requests, writing).await);
            std::future::pending().await
        };
        tokio::select! {
            () = inward => {}
            _ = pass_out(reading, &outbox) => {}
        }
        let error = finished.await.ok()?.err()?;
        let status = Status::invalid_argument(ProtocolViolation::on_link(&error)?.to_string());
        outbox.send(Err(status)).await.ok()
    }))
}

async fn pass_in(mut requests: Requests, mut channel: OwnedWriteHalf) -> io::Result<()> {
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

async fn pass_out(mut channel: OwnedReadHalf, outbox: &Outbox) -> Option<()> {
    loop {
        // The decider wrote this length itself, so it needs no bound.
        let mut message = vec![0; channel.read_u32_le().await.ok()? as usize];
        channel.read_exact(&mut message).await.ok()?;
        outbox.send(Ok(message.into())).await.ok()?;
    }
}
