//! Prepares a standalone `bulkhead-mcp`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use bulkhead_checkpoint::standalone::Purpose;
use bulkhead_config::{Config, HostEnv};
use bulkhead_proto::v1::{McpConnection, setup};
use bulkhead_sandbox::Service;
use clap::Parser;

use super::client::CALLER;
use super::entry::BoxOptions;
use super::handover::{ServiceStart, StopSignals};
use super::server::Server;
use super::{Part, StandalonePlan};
use super::{guardian, run_dir};
use crate::Result;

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
    box_options: BoxOptions,
    /// The stdio server in the table [mcp.NAME]
    name: Option<String>,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let (config, host_env) = run_dir::load(&options.box_options)?;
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
    let lock = run_dir::lock(config, Service::Mcp)?;
    let descriptors =
        [run_dir::private_listener()?.0, run_dir::listen(config, run_dir::EXCHANGE_SOCKET)?];
    let mut start = service_start(&plan, &descriptors);
    start.pass(Purpose::KeepOpen, lock.as_fd());
    start.handover.ready_lines = vec![
        format!(
            "listening on {}, for bulkhead-egress",
            run_dir::in_run(config, run_dir::EXCHANGE_SOCKET).display()
        ),
        "the client is NOT confined: it can go round the gateway, and so round this broker".into(),
    ];
    match start.exec(config, &plan, &signals)? {}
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
    let (guardian, [orders, to_server, from_server, errors]) = guardian::fork(&server)?;

    let (connections, offer) = run_dir::private_listener()?;
    let descriptors = [connections, run_dir::private_listener()?.0];
    let input = io::stdin();
    let output = io::stdout();
    let (busy, marker) = io::pipe()?;
    let connection =
        McpConnection { server: name.into(), caller: CALLER.into(), ..McpConnection::default() };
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

    let mut start = service_start(&plan, &descriptors);
    start.pass(Purpose::Guardian, guardian.as_fd());
    for descriptor in [offer.as_fd(), busy.as_fd(), marker.as_fd()] {
        start.pass(Purpose::KeepOpen, descriptor);
    }
    let log = config.box_dir.join(StandalonePlan::SERVER_LOGS).join(format!("{name}.log"));
    start.handover.status_name = format!("mcp.{name}");
    start.handover.server_name = name.into();
    start.handover.server_log = log.display().to_string();
    start.handover.ready_lines = vec![
        format!("brokering \"{name}\" on standard input and output"),
        format!("the server is confined to its lists, and {}", server.network),
        "the client is NOT confined: it can start the server itself and go round this broker"
            .into(),
    ];
    match start.exec(config, &plan, &signals)? {}
}

fn service_start<'a>(plan: &StandalonePlan<'_>, descriptors: &'a [OwnedFd]) -> ServiceStart<'a> {
    let Part { setup, sandbox } = plan.mcp();
    ServiceStart::new(Service::Mcp, setup::Service::Mcp(setup), sandbox, descriptors)
}

fn stdio_names(config: &Config) -> String {
    let names: Vec<_> = config.mcp.stdio.keys().map(String::as_str).collect();
    if names.is_empty() { "there is none".into() } else { names.join(", ") }
}
