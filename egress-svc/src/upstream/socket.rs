//! A TCP connection to a server or a proxy.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use crate::connections::SocketHandle;
use crate::gathering::Gathering;
use crate::limits;

/// A socket can be shut down by a revocation, and counts against the limit, for exactly as long as
/// it is open.
pub struct Socket {
    stream: Gathering,
    handle: Arc<OwnedFd>,
    _slot: OwnedSemaphorePermit,
}

impl Socket {
    pub async fn connect(addresses: &[SocketAddr], slot: OwnedSemaphorePermit) -> io::Result<Self> {
        let stream = TcpStream::connect(addresses).await?;
        stream.set_nodelay(true)?;
        // A reply has no deadline, so this is what ends the wait for a server that has vanished.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, limits::PROBE_AFTER)?;
        let handle = stream.as_fd().try_clone_to_owned()?.into();
        Ok(Self { handle, stream: Gathering::new(stream), _slot: slot })
    }

    pub fn socket_handle(&self) -> SocketHandle {
        Arc::downgrade(&self.handle)
    }

    pub fn has_nothing_to_read(&self) -> bool {
        self.stream.has_nothing_to_read()
    }

    fn stream(self: Pin<&mut Self>) -> Pin<&mut Gathering> {
        Pin::new(&mut self.get_mut().stream)
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream().poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream().poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(context)
    }
}
