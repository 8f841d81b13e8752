//! `bulkhead-mcp`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use bulkhead_checkpoint::proto::job_status::Status;
use bulkhead_checkpoint::proto::{JobStatus, McpConnection, Recorded, setup};
use bulkhead_config::{Config, HostEnv};
use bulkhead_launcher::alone::{Part, StandalonePlan};
use bulkhead_sandbox::Service;
use clap::Parser;
use rustix::event::PollFlags;

use crate::attendant::{Attendant, Signals, Start};
use crate::client::CALLER;
use crate::server::Server;
use crate::{BoxOptions, Result, Serve, guardian, place, say};

/// Bulkhead's MCP broker: has each call to an MCP server decided
///
/// With NAME, it is the command that a client runs in place of that stdio server. It starts the
/// server, confined to the lists of its table, and speaks MCP on standard input and output. Without
/// NAME, it rules on the requests that bulkhead-egress carries to the HTTP servers.
///
/// It needs `bulkhead-decider` with the same config, and denies every call while that is absent. It
/// confines itself. The client is NOT confined, and can go round it.
#[derive(Parser)]
#[command(name = "bulkhead-mcp", version)]
struct Options {
    #[command(flatten)]
    of_box: BoxOptions,
    /// The stdio server in the table [mcp.NAME]
    name: Option<String>,
}

pub fn main(serve: Serve) -> ExitCode {
    crate::main(Service::Mcp, serve, |options: Options| {
        let (config, operator) = place::load(&options.of_box)?;
        match &options.name {
            Some(name) => broker(&config, &operator, name, serve),
            None => serve_exchanges(&config, &operator, serve),
        }
    })
}

fn serve_exchanges(config: &Config, operator: &HostEnv, serve: Serve) -> Result<ExitCode> {
    if config.mcp.http.is_empty() {
        return Err(format!(
            "{} has no HTTP MCP server\n  fix: add one, or name a stdio server ({})",
            config.source.path.display(),
            stdio_names(config)
        )
        .into());
    }
    let outfit = StandalonePlan::new(config, operator)?;
    place::enter(config, &outfit)?;
    let (signals, _lock) = (Signals::hold()?, place::lock(config, Service::Mcp)?);
    let descriptors =
        vec![place::private_listener()?.0, place::listen(config, place::EXCHANGE_SOCKET)?];
    let start = start(&outfit, Service::Mcp.name().into(), descriptors, serve);
    let lines = [
        format!(
            "listening on {}, for bulkhead-egress",
            place::in_run(config, place::EXCHANGE_SOCKET).display()
        ),
        "the client is NOT confined: it can go round the gateway, and so round this broker".into(),
    ];
    Attendant::start(config, &outfit, signals, start)?.attend(&lines, &[])?;
    Ok(ExitCode::SUCCESS)
}

/// Plays the shell checkpoint's part, and offers the service one connection.
fn broker(config: &Config, operator: &HostEnv, name: &str, serve: Serve) -> Result<ExitCode> {
    let table = config.mcp.stdio.get(name).ok_or_else(|| {
        let path = config.source.path.display();
        format!(
            "{path} has no stdio server \"{name}\"\n  fix: name one that it has ({})",
            stdio_names(config)
        )
    })?;
    let outfit = StandalonePlan::new(config, operator)?;
    place::enter(config, &outfit)?;
    let server = Server::plan(config, operator, &outfit, name, &table.process)?;
    let signals = Signals::hold()?;
    let (guardian, [orders, to_server, from_server, errors]) = guardian::fork(&server)?;

    let (connections, offer) = place::private_listener()?;
    let start = start(
        &outfit,
        format!("mcp.{name}"),
        vec![connections, place::private_listener()?.0],
        serve,
    );
    let mut attendant = Attendant::start(config, &outfit, signals, start)?;
    let (input, output) = (io::stdin(), io::stdout());
    let (busy, marker) = io::pipe()?;
    let connection =
        McpConnection { server: name.into(), caller: CALLER.into(), ..McpConnection::default() };
    let wires = [
        orders.as_fd(),
        busy.as_fd(),
        marker.as_fd(),
        input.as_fd(),
        output.as_fd(),
        to_server.as_fd(),
        from_server.as_fd(),
        errors.as_fd(),
    ];
    offer.send_with(&connection, &wires)?;
    let Recorded {} = offer.receive()?;
    drop((orders, to_server, from_server, errors));

    let lines = [
        format!("brokering \"{name}\" on standard input and output"),
        format!("the server is confined to its lists, and {}", server.network),
        "the client is NOT confined: it can start the server itself and go round this broker"
            .into(),
    ];
    // A client that has closed its end of the output is gone, even if a call is open.
    let until = [(guardian.as_fd(), PollFlags::IN), (output.as_fd(), PollFlags::empty())];
    if attendant.attend(&lines, &until)? != Some(0) {
        guardian::dismiss(&guardian);
        return Ok(ExitCode::SUCCESS);
    }
    let status = match guardian.receive::<JobStatus>().map(|ended| ended.status) {
        Ok(Some(Status::Exited(status))) => status,
        Ok(Some(Status::Killed(signal))) => 128 + signal,
        _ => return Err(format!("the process that watched \"{name}\" has ended").into()),
    };
    if status != 0 {
        let log = config.box_dir.join(StandalonePlan::SERVER_LOGS).join(format!("{name}.log"));
        say(Service::Mcp, &format!("\"{name}\" ended with status {status}; see {}", log.display()));
    }
    Ok(u8::try_from(status).map_or(ExitCode::FAILURE, ExitCode::from))
}

fn start(
    outfit: &StandalonePlan<'_>,
    name: String,
    descriptors: Vec<OwnedFd>,
    serve: Serve,
) -> Start {
    let Part { setup, sandbox } = outfit.mcp();
    let setup = setup::Service::Mcp(setup);
    Start { service: Service::Mcp, name, setup, descriptors, sandbox, serve }
}

fn stdio_names(config: &Config) -> String {
    let names: Vec<_> = config.mcp.stdio.keys().map(String::as_str).collect();
    if names.is_empty() { "there is none".into() } else { names.join(", ") }
}
