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

use crate::in_flight::{Copies, InFlight};

/// Above the 6 MiB that Linux allows for the arguments and environment of one exec.
pub const MAX_FRAME_BYTES: usize = 8 << 20;
/// Linux passes at most 253 descriptors in one message.
pub const MAX_DESCRIPTORS: usize = 253;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));
const ROOM_RETRY: Duration = Duration::from_millis(1);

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
    in_flight: Option<InFlight>,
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

    /// The caller may close the descriptors as soon as this returns.
    pub fn send_with(
        &self,
        message: &impl Message,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), ChannelError> {
        let length = message.encoded_len();
        if length > MAX_FRAME_BYTES {
            return Err(ChannelError::TooLarge(length));
        }
        if descriptors.len() > MAX_DESCRIPTORS {
            return Err(ChannelError::TooManyDescriptors);
        }
        let mut frame = Vec::with_capacity(4 + length);
        frame.extend((length as u32).to_le_bytes());
        message.encode_raw(&mut frame);

        if let Some(in_flight) = &self.in_flight {
            in_flight.release();
            if let Some((copies, receipt)) = Copies::of(descriptors)? {
                // The receipt does not come with the first byte, so no receiver takes it for one of the descriptors.
                let (first, rest) = frame.split_at(1);
                self.send_frame(&[(first, descriptors), (rest, &[receipt.as_fd()])])?;
                drop(receipt);
                in_flight.keep(copies);
                return Ok(());
            }
        }
        self.send_frame(&[(&frame, descriptors)])
    }

    fn send_frame(&self, parts: &[(&[u8], &[BorrowedFd<'_>])]) -> Result<(), ChannelError> {
        let _turn = self.sending.lock().unwrap_or_else(PoisonError::into_inner);
        let began = Instant::now();
        parts.iter().try_for_each(|(bytes, descriptors)| self.send_part(bytes, descriptors, began))
    }

    fn send_part(
        &self,
        bytes: &[u8],
        descriptors: &[BorrowedFd<'_>],
        began: Instant,
    ) -> Result<(), ChannelError> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(ChannelError::TooManyDescriptors);
        }
        let mut rest = bytes;
        while !rest.is_empty() {
            if rest.len() < bytes.len() && is_over(self.stream.write_timeout()?, began) {
                return Err(ChannelError::TimedOut);
            }
            let data = [IoSlice::new(rest)];
            let sent = self.when_there_is_room(began, || {
                sendmsg(&self.stream, &data, &mut control, SEND_FLAGS)
            })?;
            control.clear();
            rest = rest.get(sent..).unwrap_or_default();
        }
        Ok(())
    }

    /// Where Linux waits for room in the peer's buffer, macOS refuses descriptors with `EMSGSIZE`.
    fn when_there_is_room(
        &self,
        began: Instant,
        mut send: impl FnMut() -> Result<usize, Errno>,
    ) -> Result<usize, ChannelError> {
        loop {
            match retry_on_intr(&mut send) {
                Err(Errno::MSGSIZE) if is_over(self.stream.write_timeout()?, began) => {
                    return Err(ChannelError::TimedOut);
                }
                Err(Errno::MSGSIZE) => std::thread::sleep(ROOM_RETRY),
                sent => return Ok(sent?),
            }
        }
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
        if let Some(in_flight) = &self.in_flight {
            in_flight.release();
        }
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
        // Dropping this closes a receipt, or any other descriptor. After a plain read, macOS would leave it open.
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        Ok(recvmsg(self.stream, &mut [IoSliceMut::new(buffer)], &mut control, RECEIVE_FLAGS)?.bytes)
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
        Self { stream, sending: Mutex::new(()), in_flight: InFlight::if_needed() }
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

    /// The first keeps its sockets as on a Mac.
    fn keeping_pair() -> (Channel, Channel) {
        let (near, far) = Channel::pair().unwrap();
        (Channel { in_flight: Some(InFlight::default()), ..near }, far)
    }

    /// Sends a socket and closes it. Returns its other end.
    fn send_a_socket(channel: &Channel) -> UnixStream {
        let (kept, sent) = UnixStream::pair().unwrap();
        channel.send_with(&Notice::default(), &[sent.as_fd()]).unwrap();
        kept.set_nonblocking(true).unwrap();
        kept
    }

    /// Another test's child holds every descriptor until its exec.
    fn soon(holds: impl Fn() -> bool) -> bool {
        (0..100).any(|attempt| {
            std::thread::sleep(Duration::from_millis(attempt * 2));
            holds()
        })
    }

    fn has_ended(mut stream: &UnixStream) -> bool {
        matches!(stream.read(&mut [0]), Ok(0))
    }

    #[test]
    fn a_sent_socket_is_held_until_the_peer_has_it() {
        let (near, far) = keeping_pair();
        let [first, second] = [(); 2].map(|()| send_a_socket(&near));
        assert_eq!(far.receive_with::<Notice>().unwrap().1.len(), 1);
        assert!(!has_ended(&first), "only the sender's copy is left");
        assert!(soon(|| {
            far.send(&Notice::default()).unwrap();
            near.receive::<Notice>().unwrap();
            has_ended(&first)
        }));

        // The answer came before the second had arrived, so that copy has stayed.
        far.receive::<Notice>().unwrap();
        assert!(!has_ended(&second));
        assert!(soon(|| near.send(&Notice::default()).is_ok() && has_ended(&second)));
    }

    #[test]
    fn a_socket_that_a_dead_peer_never_read_is_let_go() {
        let (near, far) = keeping_pair();
        let other_end = send_a_socket(&near);
        drop(far);
        assert!(soon(|| near.send(&Notice::default()).is_err() && has_ended(&other_end)));
    }

    #[test]
    fn a_send_that_finds_no_room_is_repeated_until_its_timeout() {
        let (near, _far) = Channel::pair().unwrap();
        let mut answers = [Err(Errno::MSGSIZE), Err(Errno::MSGSIZE), Ok(7)].into_iter();
        assert_eq!(near.when_there_is_room(Instant::now(), || answers.next().unwrap()).unwrap(), 7);
        near.set_send_timeout(Some(Duration::from_millis(20))).unwrap();
        let never = near.when_there_is_room(Instant::now(), || Err(Errno::MSGSIZE));
        assert!(matches!(never, Err(ChannelError::TimedOut)));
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
