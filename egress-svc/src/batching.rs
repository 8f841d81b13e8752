//! Joins the frames of a large HTTP/2 body into larger writes.
//!
//! The library flushes after each frame of 16 KiB, which costs a system call, a wake-up of the peer and a TLS record
//! for the frame's head alone. It also flushes each time that it is polled, so a flush can be put off until then.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

use crate::{Stream, limits};

/// Anything smaller, such as an event, is flushed at once.
const BULK_BYTES: usize = 8 << 10;

pub struct Batching<S> {
    stream: BufWriter<S>,
    /// The bytes written since the last flush was asked for.
    written: usize,
}

impl<S: Stream> Batching<S> {
    pub fn new(stream: S) -> Self {
        Self { stream: BufWriter::with_capacity(limits::SOCKET_BYTES, stream), written: 0 }
    }
}

impl<S: Stream> AsyncRead for Batching<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: Stream> AsyncWrite for Batching<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let count = ready!(Pin::new(&mut self.stream).poll_write(context, bytes))?;
        self.written += count;
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.written) >= BULK_BYTES {
            context.waker().wake_by_ref();
            return Poll::Ready(Ok(()));
        }
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
