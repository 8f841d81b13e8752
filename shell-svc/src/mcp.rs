//! Finds the stdio MCP server that an exec asks for, and puts the MCP checkpoint between it and its client.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bulkhead_checkpoint::proto::from_broker::Body;
use bulkhead_checkpoint::proto::job_status::Status;
use bulkhead_checkpoint::proto::shell_setup::{McpServer, Tool};
use bulkhead_checkpoint::proto::{
    Exec, FromBroker, Inheritance, JobStatus, McpConnection, Recorded, Relay, ShellSetup,
};
use bulkhead_checkpoint::{Channel, ChannelError, DEADLINE, text};
use rustix::event::{PollFd, PollFlags, poll};

use crate::job::Place;
use crate::naming::Program;

/// Matches a server by its alias, by its declared command or, for the agent itself, by a program that only this server
/// uses. Several servers may have the same command.
pub(crate) fn find<'a>(
    setup: &'a ShellSetup,
    place: &Place,
    exec: &Exec,
    program: &Program<'_>,
) -> Vec<(&'a McpServer, &'a Tool)> {
    let alias = exec
        .located
        .strip_prefix(setup.alias_folder.as_slice())
        .and_then(|alias| alias.strip_prefix(b"/mcp-"));
    let servers =
        setup.mcp_servers.iter().filter_map(|server| Some((server, server.process.as_ref()?)));
    if let Some(found) = servers.clone().find(|(_, process)| Some(process.name.as_bytes()) == alias)
    {
        return vec![found];
    }
    let is_meant = |(server, process): &(&McpServer, &Tool)| {
        process.program == program.file
            && (process.fixed_args == program.args
                || server.owns_its_program && *place == Place::Agent)
    };
    servers.filter(is_meant).collect()
}

/// One connection through the MCP checkpoint. This side holds its descriptors, and reads none.
pub(crate) struct Broker {
    pub connection: McpConnection,
    /// Sends the server's status to the MCP checkpoint, and receives `FromBroker`.
    pub channel: Arc<Channel>,
    /// The descriptors that are sent to the MCP checkpoint with `connection`.
    connection_fds: Vec<OwnedFd>,
}

impl Broker {
    /// Takes the client's input and output, and leaves in their place what the server is started with.
    /// Nothing else of the client's reaches the server.
    pub fn interpose(
        mut connection: McpConnection,
        inheritance: &mut Inheritance,
        descriptors: &mut Vec<OwnedFd>,
    ) -> io::Result<Self> {
        let client_fd = |number| {
            let found =
                inheritance.descriptors.iter().zip(&*descriptors).find(|(own, _)| **own == number);
            found.ok_or(io::ErrorKind::InvalidInput)?.1.try_clone()
        };
        let (channel, far) = Channel::pair()?;
        // The server's input is a socket, which can be ended while others still hold it.
        let (input, to_server) = UnixStream::pair()?;
        let (from_server, output) = io::pipe()?;
        let (errors, error) = io::pipe()?;
        let (busy, marker) = io::pipe()?;
        let connection_fds = vec![
            UnixStream::from(far).into(),
            busy.into(),
            marker.into(),
            client_fd(0)?,
            client_fd(1)?,
            to_server.into(),
            from_server.into(),
            errors.into(),
        ];
        *descriptors = vec![input.into(), output.into(), error.into()];
        inheritance.descriptors = vec![0, 1, 2];
        inheritance.set_relay(Relay::None);
        connection.id = text::random_hex::<8>()?;
        Ok(Self { connection, channel: channel.into(), connection_fds })
    }

    /// Rebuilds a broker from the [`Self::descriptors`] that were stored before a restart.
    pub fn recover(
        connection: McpConnection,
        mut kept: impl Iterator<Item = OwnedFd>,
    ) -> Option<Self> {
        Some(Self {
            connection,
            channel: Arc::new(kept.next()?.into()),
            connection_fds: kept.collect(),
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.channel.as_fd()].into_iter().chain(self.connection_fds.iter().map(AsFd::as_fd))
    }

    /// Obeys the MCP checkpoint's requests for signals, until it sends the status that the client is to see.
    pub fn follow(&self, socket: &str, signal: impl Fn(i32)) -> Status {
        const ATTEMPTS: usize = 8;
        let mut checkpoint = None;
        loop {
            checkpoint = checkpoint.or_else(|| (0..ATTEMPTS).find_map(|_| self.offer(socket).ok()));
            let Some(serving) = &checkpoint else {
                return Status::Failed("the MCP checkpoint does not take the connection".into());
            };
            let mut sources =
                [&*self.channel, serving].map(|channel| PollFd::new(channel, PollFlags::IN));
            let _ = rustix::io::retry_on_intr(|| poll(&mut sources, None));
            if sources[0].revents().is_empty() {
                checkpoint = None;
                continue;
            }
            match self.channel.receive::<FromBroker>().map(|message| message.body) {
                Ok(Some(Body::Signal(number))) => signal(number),
                Ok(Some(Body::Done(JobStatus { status: Some(status) }))) => return status,
                _ => return Status::Failed("the MCP checkpoint ended the connection".into()),
            }
        }
    }

    /// Hands the connection to the MCP checkpoint. The returned channel closes when that stops serving it.
    fn offer(&self, socket: &str) -> Result<Channel, ChannelError> {
        let checkpoint = Channel::from(UnixStream::connect(socket)?);
        checkpoint.set_send_timeout(Some(DEADLINE))?;
        checkpoint.set_receive_timeout(Some(DEADLINE))?;
        checkpoint.send_with(
            &self.connection,
            &self.connection_fds.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        )?;
        checkpoint.receive::<Recorded>().map(|_| checkpoint)
    }
}

pub(crate) fn program_name(server: &McpServer) -> String {
    text::as_text(text::path(&server.found).file_name().unwrap_or_default())
}
