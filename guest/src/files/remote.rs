//! The connection to the files checkpoint.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_proto::lock;
use bulkhead_proto::v1::file_call::{Call, Write};
use bulkhead_proto::v1::file_reply::{Entry, Reply};
use bulkhead_proto::v1::{FileCall, FileReply, FilesGreeting};
use bulkhead_proto::{Channel, ChannelError, text};
use rustix::event::PollFlags;

use crate::notice;
use crate::poll::is_ready;

/// The most data that one message carries.
const WRITE_BYTES: usize = 1 << 20;

pub struct Connection {
    channel: Mutex<Channel>,
    /// The folders that the checkpoint governs.
    pub roots: Vec<PathBuf>,
}

impl Connection {
    pub fn open(socket: Option<&Path>) -> io::Result<Self> {
        let socket = socket.ok_or_else(|| connection_lost("BULKHEAD_FILES_SOCKET is not set"))?;
        let channel = Channel::from(UnixStream::connect(socket).map_err(connection_lost)?);
        let greeting: FilesGreeting = channel.receive().map_err(connection_lost)?;
        let roots = greeting.roots.iter().map(|root| text::path(root).to_owned()).collect();
        Ok(Self { channel: Mutex::new(channel), roots })
    }

    /// The checkpoint only sends replies, so a channel that is readable between calls has been closed.
    pub fn is_broken(&self) -> bool {
        is_ready(&*lock(&self.channel), PollFlags::IN, Duration::ZERO)
    }

    /// Makes a call that neither creates a file nor depends on which command did.
    pub fn call(&self, call: Call) -> io::Result<Option<Reply>> {
        self.call_for(0, call)
    }

    /// Makes a call on behalf of the job with this number. A denial becomes an error that holds
    /// [`Denied`].
    pub fn call_for(&self, command: u64, call: Call) -> io::Result<Option<Reply>> {
        let channel = lock(&self.channel);
        let sent = channel.send(&FileCall { call: Some(call), command });
        let answer: FileReply =
            sent.and_then(|()| channel.receive()).map_err(|error: ChannelError| {
                channel.close();
                connection_lost(error)
            })?;
        match answer.reply {
            Some(Reply::Errno(errno)) => Err(io::Error::from_raw_os_error(errno)),
            Some(Reply::Denied(message)) => {
                Err(io::Error::new(io::ErrorKind::PermissionDenied, Denied(message)))
            }
            reply => Ok(reply),
        }
    }
}

/// The text of a denial, inside an error that is displayed as the kernel's would be.
#[derive(Debug)]
pub struct Denied(pub String);

impl std::fmt::Display for Denied {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Permission denied")
    }
}

impl std::error::Error for Denied {}

/// Tells the agent that the checkpoint is unreachable, and returns the error for the call.
fn connection_lost(error: impl std::fmt::Display) -> io::Error {
    notice::say(&format!("the files checkpoint cannot be reached: {error}"));
    rustix::io::Errno::IO.into()
}

pub fn unexpected() -> io::Error {
    connection_lost("its answer does not fit the call")
}

/// A file or a listing that the checkpoint holds open for this process.
pub struct Handle {
    pub connection: Arc<Connection>,
    number: u64,
    unread: io::Cursor<Vec<u8>>,
}

impl Handle {
    pub fn new(connection: Arc<Connection>, reply: Option<Reply>) -> io::Result<Self> {
        let Some(Reply::Handle(number)) = reply else { return Err(unexpected()) };
        Ok(Self { connection, number, unread: io::Cursor::default() })
    }

    pub fn lock(&self) -> io::Result<()> {
        self.connection.call(Call::Lock(self.number)).map(drop)
    }

    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        let mut all = Vec::new();
        loop {
            match self.connection.call(Call::Read(self.number))? {
                Some(Reply::Entries(some)) if !some.entries.is_empty() => all.extend(some.entries),
                Some(Reply::Entries(_)) | None => return Ok(all),
                Some(_) => return Err(unexpected()),
            }
        }
    }
}

impl io::Read for Handle {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.position() >= self.unread.get_ref().len() as u64 {
            match self.connection.call(Call::Read(self.number))? {
                Some(Reply::Data(data)) => self.unread = io::Cursor::new(data),
                None => {}
                Some(_) => return Err(unexpected()),
            }
        }
        self.unread.read(buffer)
    }
}

impl io::Write for Handle {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let data = bytes.get(..WRITE_BYTES).unwrap_or(bytes);
        self.connection.call(Call::Write(Write { handle: self.number, data: data.to_vec() }))?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.connection.is_broken() {
            let _ = self.connection.call(Call::Close(self.number));
        }
    }
}
