//! Reads a socket in large pieces. The bytes of a large body gather in the kernel before the gateway is woken for them.
//!
//! The gateway is faster than most senders, so it would sleep and be woken for each TLS record. The sender pays for
//! every wake-up, and both pay for the acknowledgement that each small read causes.

mod low_water;

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

use crate::limits;

/// Gathering begins after this many bytes, so a connection is delayed at most once for each such amount.
const BULK_BYTES: usize = 1 << 20;
/// It is well below what HTTP/2 lets a peer send ahead.
const GATHERED_BYTES: libc::c_int = 256 << 10;
/// After this long without a read, whatever has gathered is taken, and gathering ends.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

pub struct Gathering {
    stream: TcpStream,
    /// By itself, TLS would read one record at a time.
    buffer: Vec<u8>,
    /// How much of `buffer` has been passed on.
    taken: usize,
    /// The bytes read since gathering last ended.
    read_bytes: usize,
    /// It is set while bytes gather.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Gathering {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, buffer: Vec::new(), taken: 0, read_bytes: 0, timer: None }
    }

    pub fn has_nothing_to_read(&self) -> bool {
        let would_block = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        self.taken == self.buffer.len() && self.stream.try_read(&mut [0]).is_err_and(would_block)
    }

    /// Reads into `direct` if that is large, and otherwise refills the buffer, which must have been passed on.
    fn poll_socket(
        &mut self,
        context: &mut Context<'_>,
        direct: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<usize>> {
        let room = direct.remaining();
        if room >= limits::SOCKET_BYTES {
            ready!(Pin::new(&mut self.stream).poll_read(context, direct))?;
            return Poll::Ready(Ok(room - direct.remaining()));
        }
        let size =
            if self.timer.is_some() { limits::BULK_BUFFER_BYTES } else { limits::SOCKET_BYTES };
        if self.buffer.capacity() != size {
            self.buffer = Vec::with_capacity(size);
        }
        self.buffer.clear();
        self.taken = 0;
        pin!(self.stream.read_buf(&mut self.buffer)).poll(context)
    }

    fn note_read(&mut self, bytes: usize) {
        // Only Linux is known to report the bytes that are waiting when the mark is lowered again.
        if !cfg!(target_os = "linux") {
            return;
        }
        self.read_bytes = self.read_bytes.saturating_add(bytes);
        if let Some(timer) = &mut self.timer {
            timer.as_mut().reset(Instant::now() + LONGEST_WAIT);
        } else if self.read_bytes > BULK_BYTES
            && low_water::set(&self.stream, GATHERED_BYTES).is_ok()
        {
            self.timer = Some(Box::pin(sleep(LONGEST_WAIT)));
        }
    }

    fn end_if_due(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        if self.timer.as_mut().is_some_and(|timer| timer.as_mut().poll(context).is_ready()) {
            // The kernel then wakes this task if any byte is waiting.
            low_water::set(&self.stream, 1)?;
            self.timer = None;
            self.read_bytes = 0;
            self.buffer = Vec::new();
            self.taken = 0;
        }
        Ok(())
    }
}

impl AsyncRead for Gathering {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        output: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.taken == this.buffer.len() {
            let Poll::Ready(bytes) = this.poll_socket(context, output)? else {
                this.end_if_due(context)?;
                return Poll::Pending;
            };
            this.note_read(bytes);
        }
        let waiting = this.buffer.get(this.taken..).unwrap_or_default();
        let passed = waiting.get(..output.remaining()).unwrap_or(waiting);
        output.put_slice(passed);
        this.taken += passed.len();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Gathering {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;
    use tokio::net::TcpListener;

    use super::*;

    /// The sender waits for an answer to each message, so one whose end was left to gather would never be followed.
    #[tokio::test]
    async fn each_message_arrives_whole_though_its_sender_then_falls_silent() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        sender.set_nodelay(true).unwrap();
        let mut receiver = Gathering::new(listener.accept().await.unwrap().0);
        let mut random = fastrand::Rng::with_seed(4);
        for length in [1, BULK_BYTES + 1, 1, 3 * BULK_BYTES, 100, 2 * BULK_BYTES + 7, 1] {
            let mut message = vec![0; length];
            random.fill(&mut message);
            let mut received = vec![0; length];
            let receive = async {
                let mut rest = received.as_mut_slice();
                while !rest.is_empty() {
                    let wanted = [5, 4096, 2 * limits::SOCKET_BYTES][random.usize(..3)];
                    let wanted = wanted.min(rest.len());
                    let read = receiver.read(&mut rest[..wanted]).await.unwrap();
                    assert_ne!(read, 0);
                    rest = &mut rest[read..];
                }
            };
            let exchange = async { tokio::join!(sender.write_all(&message), receive).0 };
            tokio::time::timeout(Duration::from_secs(60), exchange).await.unwrap().unwrap();
            assert!(received == message, "a message of {length} bytes was changed");
            assert!(receiver.has_nothing_to_read());
        }
        drop(sender);
        assert_eq!(receiver.read(&mut [0]).await.unwrap(), 0);
    }
}
