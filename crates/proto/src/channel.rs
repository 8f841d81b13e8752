//! Length-prefixed messages with descriptors, over a Unix stream socket.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use prost::Message;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// Above the 6 MiB that Linux allows for the arguments and environment of one exec.
pub const MAX_FRAME_BYTES: usize = 8 << 20;
/// Linux passes at most 253 descriptors in one message.
pub const MAX_DESCRIPTORS: usize = 253;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

#[cfg(target_os = "linux")]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::NOSIGNAL, RecvFlags::CMSG_CLOEXEC);
/// Each of the box's programs ignores SIGPIPE, and closes what it holds before an exec.
#[cfg(not(target_os = "linux"))]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::empty(), RecvFlags::empty());
const SEND_FLAGS: SendFlags = FLAGS.0;
const RECEIVE_FLAGS: RecvFlags = FLAGS.1;

#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    #[error("the other side closed the connection")]
    Closed,
    #[error(transparent)]
    Io(io::Error),
    #[error("a message is malformed: {0}")]
    Malformed(#[from] prost::DecodeError),
    #[error("no answer came in time")]
    TimedOut,
    #[error("a message of {0} bytes is over the limit of {MAX_FRAME_BYTES}")]
    TooLarge(usize),
    #[error("a message carries more than {MAX_DESCRIPTORS} descriptors")]
    TooManyDescriptors,
}

impl From<io::Error> for ChannelError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Closed,
            TimedOut | WouldBlock => Self::TimedOut,
            _ => Self::Io(error),
        }
    }
}

impl From<Errno> for ChannelError {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// One end of a connection. Any thread may send; one at a time may receive.
///
/// Nothing is read ahead, so `poll` on the descriptor tells whether a message has begun. After an
/// error the framing is lost and the channel must be dropped.
#[derive(Debug)]
pub struct Channel {
    stream: UnixStream,
    sending: Mutex<()>,
}

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (near, far) = UnixStream::pair()?;
        Ok((near.into(), far.into()))
    }

    /// The channel that a parent left on standard input.
    pub fn from_stdin() -> io::Result<Self> {
        Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
    }

    pub fn send(&self, message: &impl Message) -> Result<(), ChannelError> {
        self.send_with(message, &[])
    }

    pub fn send_with(
        &self,
        message: &impl Message,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), ChannelError> {
        let length = message.encoded_len();
        if length > MAX_FRAME_BYTES {
            return Err(ChannelError::TooLarge(length));
        }
        let mut frame = Vec::with_capacity(4 + length);
        frame.extend((length as u32).to_le_bytes());
        message.encode_raw(&mut frame);

        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty()
            && (descriptors.len() > MAX_DESCRIPTORS
                || !control.push(SendAncillaryMessage::ScmRights(descriptors)))
        {
            return Err(ChannelError::TooManyDescriptors);
        }
        let _turn = self.sending.lock().unwrap_or_else(PoisonError::into_inner);
        let mut rest = frame.as_slice();
        let began = Instant::now();
        while !rest.is_empty() {
            if rest.len() < frame.len() && is_over(self.stream.write_timeout()?, began) {
                return Err(ChannelError::TimedOut);
            }
            let data = [IoSlice::new(rest)];
            let sent = retry_on_intr(|| sendmsg(&self.stream, &data, &mut control, SEND_FLAGS))?;
            control.clear();
            rest = rest.get(sent..).unwrap_or_default();
        }
        Ok(())
    }

    /// Receives a message and closes any descriptors that came with it.
    pub fn receive<M: Message + Default>(&self) -> Result<M, ChannelError> {
        Ok(self.receive_with()?.0)
    }

    pub fn receive_with<M: Message + Default>(&self) -> Result<(M, Vec<OwnedFd>), ChannelError> {
        let (body, descriptors) = self.receive_frame()?;
        Ok((M::decode(body.as_slice())?, descriptors))
    }

    pub fn receive_frame(&self) -> Result<(Vec<u8>, Vec<OwnedFd>), ChannelError> {
        let mut header = [0; 4];
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let first = retry_on_intr(|| {
            let data = &mut [IoSliceMut::new(&mut header)];
            recvmsg(&self.stream, data, &mut control, RECEIVE_FLAGS)
        })?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                descriptors.extend(received);
            }
        }
        if first.flags.contains(ReturnFlags::CTRUNC) {
            return Err(ChannelError::TooManyDescriptors);
        }
        let mut rest = RestOfFrame { stream: &self.stream, began: Instant::now(), reads: 0 };
        rest.read_exact(header.get_mut(first.bytes..).unwrap_or_default())?;

        let length = u32::from_le_bytes(header) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(ChannelError::TooLarge(length));
        }
        // Memory grows with what arrives, not with what the header announces.
        let mut body = Vec::with_capacity(length.min(64 << 10));
        if rest.take(length as u64).read_to_end(&mut body)? < length {
            return Err(ChannelError::Closed);
        }
        Ok((body, descriptors))
    }

    /// Bounds each later wait for a message, and then the time that the rest of it takes.
    pub fn set_receive_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        unless_ended(self.stream.set_read_timeout(timeout))
    }

    /// Bounds the time that the peer takes over each later message.
    pub fn set_send_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        unless_ended(self.stream.set_write_timeout(timeout))
    }

    /// Ends the connection, waking a thread that is blocked on it.
    pub fn close(&self) {
        // It fails only when the connection has already ended.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// A socket's timeout starts again with each byte, so a peer that trickles would never meet it.
struct RestOfFrame<'a> {
    stream: &'a UnixStream,
    began: Instant,
    reads: usize,
}

impl Read for RestOfFrame<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reads += 1;
        if self.reads > 1 && is_over(self.stream.read_timeout()?, self.began) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.stream.read(buffer)
    }
}

/// Ignores the error that macOS gives for setting an option on a socket whose peer has gone. What
/// the peer sent can still be read, and nothing waits.
fn unless_ended(set: io::Result<()>) -> io::Result<()> {
    set.or_else(|error| {
        if Errno::from_io_error(&error) == Some(Errno::INVAL) { Ok(()) } else { Err(error) }
    })
}

fn is_over(timeout: Option<Duration>, began: Instant) -> bool {
    timeout.is_some_and(|timeout| began.elapsed() > timeout)
}

impl From<UnixStream> for Channel {
    fn from(stream: UnixStream) -> Self {
        Self { stream, sending: Mutex::new(()) }
    }
}

impl From<Channel> for UnixStream {
    fn from(channel: Channel) -> Self {
        channel.stream
    }
}

impl From<OwnedFd> for Channel {
    fn from(descriptor: OwnedFd) -> Self {
        UnixStream::from(descriptor).into()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::v1::{Attach, Notice};

    fn fed(bytes: &[u8]) -> Channel {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(bytes).unwrap();
        far.into()
    }

    #[test]
    fn a_large_message_arrives_with_its_descriptor() {
        let (near, far) = Channel::pair().unwrap();
        let (mut reader, writer) = io::pipe().unwrap();
        let sent = Notice { text: "x".repeat(3 << 20), ..Notice::default() };
        let expected = sent.clone();
        let sender = std::thread::spawn(move || near.send_with(&sent, &[writer.as_fd()]).unwrap());
        let (received, mut descriptors) = far.receive_with::<Notice>().unwrap();
        sender.join().unwrap();
        assert!(received == expected);
        assert_eq!(descriptors.len(), 1);
        std::fs::File::from(descriptors.remove(0)).write_all(b"hi").unwrap();
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        assert_eq!(text, "hi");
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        let result = fed(&u32::MAX.to_le_bytes()).receive::<Notice>();
        assert!(matches!(result, Err(ChannelError::TooLarge(_))));
    }

    #[test]
    fn a_frame_that_trickles_meets_the_timeout() {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&(MAX_FRAME_BYTES as u32).to_le_bytes()).unwrap();
        std::thread::spawn(move || {
            while near.write_all(&[0]).is_ok() {
                std::thread::sleep(Duration::from_millis(1))
            }
        });
        let far = Channel::from(far);
        far.set_receive_timeout(Some(Duration::from_millis(200))).unwrap();
        assert!(matches!(far.receive::<Notice>(), Err(ChannelError::TimedOut)));
    }

    #[test]
    fn a_frame_cut_anywhere_is_a_closed_link() {
        let body = Notice { text: "denied".into(), ..Notice::default() }.encode_to_vec();
        let frame = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
        for cut in 0..frame.len() {
            assert!(matches!(fed(&frame[..cut]).receive::<Notice>(), Err(ChannelError::Closed)));
        }
        assert_eq!(fed(&frame).receive::<Notice>().unwrap().text, "denied");
    }

    #[test]
    fn a_random_body_decodes_or_is_malformed() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let length = random.u32(0..40);
            let mut frame = length.to_le_bytes().to_vec();
            frame.extend((0..length).map(|_| random.u8(..)));
            let result = fed(&frame).receive::<Attach>();
            assert!(matches!(result, Ok(_) | Err(ChannelError::Malformed(_))), "{frame:?}");
        }
    }
}
