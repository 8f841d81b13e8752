//! The framing of a `Channel`, for a socket that must not block the gateway.

use std::io;

use bulkhead_checkpoint::MAX_MESSAGE_BYTES;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;

pub async fn receive<M: Message + Default>(stream: &mut UnixStream) -> io::Result<M> {
    let length = stream.read_u32_le().await? as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    Ok(M::decode(message.as_slice())?)
}

pub async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Message,
) -> io::Result<()> {
    let length = (message.encoded_len() as u32).to_le_bytes();
    stream.write_all(&[&length[..], &message.encode_to_vec()].concat()).await
}
