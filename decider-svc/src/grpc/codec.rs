//! One gRPC call, as a stream of encoded messages each way. On the wire, a unary call is no different.
//!
//! The messages stay encoded, so that one parser reads both these and the bus's messages.

use bulkhead_checkpoint::MAX_MESSAGE_BYTES;
use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::{Grpc, StreamingService};
use tonic::{Request, Response, Status, Streaming};

pub type Requests = Streaming<Bytes>;
pub type Replies = ReceiverStream<Result<Bytes, Status>>;
pub type Outbox = mpsc::Sender<Result<Bytes, Status>>;

pub async fn serve<F>(
    request: http::Request<Body>,
    method: impl FnOnce(Requests) -> F + Send,
) -> http::Response<Body>
where
    F: Future<Output = Result<Replies, Status>> + Send,
{
    let method = |requests| async move { method(requests).await.map(Response::new) };
    let mut grpc = Grpc::new(Encoded).max_decoding_message_size(MAX_MESSAGE_BYTES);
    grpc.streaming(Once(Some(method)), request).await
}

/// Reads the only request message of a call.
pub async fn read<M: Message + Default>(mut requests: Requests) -> Result<M, Status> {
    let message = requests.message().await?.and_then(|bytes| M::decode(bytes).ok());
    message.ok_or_else(|| Status::invalid_argument("the request is malformed"))
}

pub fn reply(message: &impl Message) -> Replies {
    let (outbox, replies) = mpsc::channel(1);
    // The queue is new, so it has room.
    let _ = outbox.try_send(Ok(message.encode_to_vec().into()));
    replies.into()
}

/// Runs `write` until it ends or the client has gone.
pub fn stream<F>(write: impl FnOnce(Outbox) -> F) -> Replies
where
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
    replies.into()
}

/// `None` if the client has gone.
pub async fn send(outbox: &Outbox, message: &impl Message) -> Option<()> {
    outbox.send(Ok(message.encode_to_vec().into())).await.ok()
}

struct Once<M>(Option<M>);

impl<M, F> StreamingService<Bytes> for Once<M>
where
    M: FnOnce(Requests) -> F,
    F: Future<Output = Result<Response<Replies>, Status>>,
{
    type Response = Bytes;
    type ResponseStream = Replies;
    type Future = F;

    #[expect(clippy::expect_used, reason = "tonic takes it by value, and calls it once")]
    fn call(&mut self, request: Request<Requests>) -> F {
        self.0.take().expect("a method is called once")(request.into_inner())
    }
}

struct Encoded;

impl Codec for Encoded {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
