//! The replies of a streaming method, which a task of their own writes.

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status};

pub type Replies<M> = ReceiverStream<Result<M, Status>>;
pub type Outbox<M> = mpsc::Sender<Result<M, Status>>;

/// Runs `write` until it ends or the client has gone.
pub fn spawn<M, F>(write: impl FnOnce(Outbox<M>) -> F) -> Response<Replies<M>>
where
    M: Send + 'static,
    F: Future<Output: Send> + Send + 'static,
{
    let (outbox, replies) = mpsc::channel(16);
    let writing = write(outbox.clone());
    tokio::spawn(async move {
        tokio::select! {
            _ = writing => {}
            () = outbox.closed() => {}
        }
    });
    Response::new(replies.into())
}
