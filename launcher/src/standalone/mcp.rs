//! Runs a standalone `bulkhead-mcp`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use bulkhead_config::{Config, HostEnv};
use bulkhead_proto::Channel;
use bulkhead_proto::v1::job_status::Status;
use bulkhead_proto::v1::{JobStatus, McpConnection, Stop, setup};
use bulkhead_service_spec::Service;
use bulkhead_service_spec::mcp::SERVER_LOGS;
use clap::Parser;
use rustix::event::epoll;

use super::client::CALLER;
use super::guardian;
use super::run_dir::{self, ConfigOption};
use super::server::Server;
use super::supervise::{Standalone, StopSignals, say};
use crate::Result;
use crate::plan::mcp_setup;
use crate::plan::standalone::StandalonePlan;
use crate::supervisor::single::SingleService;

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
pub(super) struct Options {
    #[command(flatten)]
    config: ConfigOption,
    /// The stdio server in the table [mcp.NAME]
    name: Option<String>,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let (config, host_env) = run_dir::load(&options.config)?;
    match &options.name {
        Some(name) => broker(&config, &host_env, name),
        None => serve_http(&config, &host_env),
    }
}

fn serve_http(config: &Config, host_env: &HostEnv) -> Result<ExitCode> {
    if config.mcp.http.is_empty() {
        return Err(format!(
            "{} has no HTTP MCP server\n  fix: add one, or name a stdio server ({})",
            config.source.path.display(),
            stdio_names(config)
        )
        .into());
    }
    let plan = StandalonePlan::new(config, host_env)?;
    run_dir::enter(config, &plan)?;
    let signals = StopSignals::block()?;
    let _lock = run_dir::lock(config, Service::MCP)?;
    let descriptors =
        vec![run_dir::private_listener()?.0, run_dir::listen(config, run_dir::EXCHANGE_SOCKET)?];
    let standalone = Standalone::start(&plan, single(&plan, descriptors), signals)?;
    let lines = [
        format!(
            "listening on {}, for bulkhead-egress",
            run_dir::in_run(config, run_dir::EXCHANGE_SOCKET).display()
        ),
        "the client is NOT confined: it can go round the gateway, and so round this broker".into(),
    ];
    standalone.announce("", &lines)?;
    standalone.serve(&[])?;
    Ok(ExitCode::SUCCESS)
}

/// Starts a stdio server, and queues one connection to it for the service, as the shell checkpoint does in a box.
fn broker(config: &Config, host_env: &HostEnv, name: &str) -> Result<ExitCode> {
    let table = config.mcp.stdio.get(name).ok_or_else(|| {
        let path = config.source.path.display();
        format!(
            "{path} has no stdio server \"{name}\"\n  fix: name one that it has ({})",
            stdio_names(config)
        )
    })?;
    let plan = StandalonePlan::new(config, host_env)?;
    run_dir::enter(config, &plan)?;
    let server = Server::plan(config, host_env, &plan, name, &table.process)?;
    let signals = StopSignals::block()?;
    let (guardian, server_ends) = guardian::fork(&server)?;
    let guardian = Guardian(guardian);

    let (connections, offer) = run_dir::private_listener()?;
    let descriptors = vec![connections, run_dir::private_listener()?.0];
    let input = io::stdin();
    let output = io::stdout();
    let (busy, marker) = io::pipe()?;
    let connection =
        McpConnection { server: name.into(), caller: CALLER.into(), ..McpConnection::default() };
    let [orders, to_server, from_server, errors] = &server_ends;
    let streams = [
        orders.as_fd(),
        busy.as_fd(),
        marker.as_fd(),
        input.as_fd(),
        output.as_fd(),
        to_server.as_fd(),
        from_server.as_fd(),
        errors.as_fd(),
    ];
    offer.send_with(&connection, &streams)?;
    // The server must see its input end when the service closes it.
    drop(server_ends);

    let mut standalone = Standalone::start(&plan, single(&plan, descriptors), signals)?;
    standalone.status.name = format!("mcp.{name}");
    let client_gone = hang_up_of(&output)?;
    let lines = [
        format!("brokering \"{name}\" on standard input and output"),
        format!("the server is confined to its lists, and {}", server.network),
        "the client is NOT confined: it can start the server itself and go round this broker"
            .into(),
    ];
    standalone.announce("", &lines)?;
    if standalone.serve(&[guardian.0.as_fd(), client_gone.as_fd()])? != Some(0) {
        return Ok(ExitCode::SUCCESS);
    }
    let status = match guardian.0.receive::<JobStatus>().map(|ended| ended.status) {
        Ok(Some(Status::Exited(status))) => status,
        Ok(Some(Status::Killed(signal))) => 128 + signal,
        _ => return Err(format!("the process that watched \"{name}\" has ended").into()),
    };
    if status != 0 {
        let log = config.box_dir.join(SERVER_LOGS).join(format!("{name}.log"));
        say(Service::MCP, &format!("\"{name}\" ended with status {status}; see {}", log.display()));
    }
    Ok(u8::try_from(status).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// The channel to the server's parent. Dropping it waits until the server is gone.
struct Guardian(Channel);

impl Drop for Guardian {
    fn drop(&mut self) {
        // Either call fails only if the guardian has finished, or its time for that has passed.
        let _ = self.0.send(&Stop::default());
        let _ = self.0.receive_frame();
    }
}

/// A descriptor that can be read once nobody reads `output`. A client that has closed its end is gone, even if
/// a call is open.
fn hang_up_of(output: impl AsFd) -> io::Result<OwnedFd> {
    let watcher = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    // With no flag, only a hang-up or an error is reported. A regular file has neither, and cannot be added.
    let _ = epoll::add(&watcher, output, epoll::EventData::new_u64(0), epoll::EventFlags::empty());
    Ok(watcher)
}

fn single(plan: &StandalonePlan<'_>, descriptors: Vec<OwnedFd>) -> SingleService {
    SingleService {
        service: Service::MCP,
        sandbox: plan.sandbox(Service::MCP),
        setup: setup::Service::Mcp(mcp_setup(plan.context.config)),
        descriptors,
    }
}

fn stdio_names(config: &Config) -> String {
    let names: Vec<_> = config.mcp.stdio.keys().map(String::as_str).collect();
    if names.is_empty() { "there is none".into() } else { names.join(", ") }
}
