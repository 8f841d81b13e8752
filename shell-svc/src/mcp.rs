//! Which stdio MCP server an exec asks for, and how the MCP checkpoint comes to stand between the two.

use std::io::pipe;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use bulkhead_bus::proto::from_broker::Body;
use bulkhead_bus::proto::job_status::Status;
use bulkhead_bus::proto::shell_setup::{McpServer, Tool};
use bulkhead_bus::proto::{Exec, FromBroker, Inheritance, McpConnection, Relay, ShellSetup};
use bulkhead_bus::{DEADLINE, Link, LinkError, text};

use crate::job::{self, Place};
use crate::naming::Program;
use crate::sandboxes::Running;

/// By its alias, by its declared command, or, for the agent itself, by a program that is its alone.
pub(crate) fn find<'a>(
    setup: &'a ShellSetup,
    place: &Place,
    exec: &Exec,
    program: &Program<'_>,
) -> Option<(&'a McpServer, &'a Tool)> {
    let mut servers =
        setup.mcp_servers.iter().filter_map(|server| Some((server, server.process.as_ref()?)));
    let alias = exec.located.strip_prefix(setup.alias_folder.as_slice());
    if let Some(name) = alias.and_then(|alias| alias.strip_prefix(b"/mcp-"))
        && let Some(found) = servers.clone().find(|(_, process)| process.name.as_bytes() == name)
    {
        return Some(found);
    }
    servers.find(|(server, process)| {
        process.program == program.file
            && (process.fixed_args == program.args
                || server.owns_its_program && *place == Place::Agent)
    })
}

/// Gives the checkpoint the client's input and output, and leaves in their place the pipes that the
/// server is started with. Nothing else of the client's reaches the server.
pub(crate) fn interpose(
    setup: &ShellSetup,
    connection: &McpConnection,
    inheritance: &mut Inheritance,
    descriptors: &mut Vec<OwnedFd>,
) -> Result<Link, LinkError> {
    let clients = |number| {
        let found =
            inheritance.descriptors.iter().zip(&*descriptors).find(|(own, _)| **own == number);
        found.map(|(_, descriptor)| descriptor.as_fd()).ok_or(LinkError::Closed)
    };
    let ((input, to_server), (from_server, output), (errors, error)) = (pipe()?, pipe()?, pipe()?);
    let broker = Link::from(UnixStream::connect(&setup.mcp_socket)?);
    broker.set_send_timeout(Some(DEADLINE))?;
    broker.send_with(
        connection,
        &[clients(0)?, clients(1)?, to_server.as_fd(), from_server.as_fd(), errors.as_fd()],
    )?;
    *descriptors = vec![input.into(), output.into(), error.into()];
    inheritance.descriptors = vec![0, 1, 2];
    inheritance.set_relay(Relay::None);
    Ok(broker)
}

/// Does what the checkpoint says, until it lets the client see how the server ended.
pub(crate) fn follow(broker: &Link, client: &Link, server: Option<&Running>) {
    let signal = |number| server.iter().for_each(|server| server.signal(number));
    let status = loop {
        match broker.receive::<FromBroker>().map(|message| message.body) {
            Ok(Some(Body::Signal(number))) => signal(number),
            Ok(Some(Body::Done(done))) => break done.status,
            Ok(None) => {}
            Err(_) => break None,
        }
    };
    signal(libc::SIGKILL);
    let lost = || Status::Failed("the MCP checkpoint ended the connection".into());
    job::send(client, status.unwrap_or_else(lost), &[]);
}

pub(crate) fn program_name(server: &McpServer) -> String {
    text::lossy(text::path(&server.found).file_name().unwrap_or_default())
}
