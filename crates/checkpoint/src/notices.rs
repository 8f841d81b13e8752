//! Gets a denial printed on the standard error of the command that caused it.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_proto::v1::{Notice, Noticed, notice};
use bulkhead_proto::{Channel, ChannelError};

/// The refused call is held this long at most, so that the denial comes before the program's own
/// error message and before its exit.
const NOTICE_TIMEOUT: Duration = Duration::from_millis(250);

/// The socket of the shell checkpoint, which knows which command a process belongs to.
pub struct Notices {
    socket: String,
}

impl Notices {
    /// With an empty path, nothing is printed.
    pub fn new(socket: &str) -> Arc<Self> {
        Arc::new(Self { socket: socket.into() })
    }

    /// Blocks until the text is printed, or briefly if that cannot be done.
    pub fn tell(&self, subject: notice::Subject, text: &str) {
        let tell = || -> Result<Noticed, ChannelError> {
            // Each notice has its own connection, so a restart of the shell checkpoint needs no
            // handling here.
            let channel = Channel::from(UnixStream::connect(&self.socket)?);
            channel.set_send_timeout(Some(NOTICE_TIMEOUT))?;
            channel.set_receive_timeout(Some(NOTICE_TIMEOUT))?;
            channel.send(&Notice { id: 0, text: text.into(), subject: Some(subject) })?;
            channel.receive()
        };
        if !self.socket.is_empty()
            && let Err(error) = tell()
        {
            tracing::debug!(%error, "a denial may not have reached its command");
        }
    }
}
