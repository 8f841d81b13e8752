//! The MCP checkpoint: stands between each client and server, and asks the decider before each call.
//!
//! Trusts the launcher, and the shell checkpoint and the gateway to say who is calling whom. Trusts
//! neither a client's frames nor a server's. Holds no secret and sees no project file.
//!
//! The code calls this process the broker, and a client's JSON-RPC message a frame. `frame` parses
//! one, and `session` decides what passes. `stdio` and `http` only relay messages to it.

mod busy;
mod catalog;
mod events;
mod frame;
mod headers;
mod http;
mod inputs;
mod limits;
mod log;
mod pipes;
mod rpc;
mod session;
mod stdio;

use std::collections::HashMap;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_checkpoint::lock;
use bulkhead_checkpoint::proto::{Started, Warning, setup};
use bulkhead_checkpoint::service::{self, Launch, ServiceError};
use bulkhead_checkpoint::{Channel, Client, DEADLINE};

use crate::log::Log;

/// An `[mcp.<name>]` table.
struct Server {
    name: String,
    timeout: Duration,
    log: Log,
    inputs: inputs::InputRequests,
    parameter_headers: headers::ParameterHeaders,
    bus: Arc<Client>,
    launcher: Arc<Channel>,
}

type Servers = HashMap<String, Arc<Server>>;

pub fn serve(launch: Launch) -> Result<(), ServiceError> {
    let Some(setup::Service::Mcp(setup)) = launch.setup.service else {
        return Err("the set-up is for another service".into());
    };
    let listeners: [_; 2] =
        launch.descriptors.try_into().map_err(|_| "the set-up needs two descriptors")?;
    let [connections, exchanges] = listeners.map(UnixListener::from);
    let bus = Arc::new(Client::new(&launch.setup.endpoint)?);
    let mut servers = Servers::new();
    for server in setup.servers {
        let server = Server {
            log: Log::new(Path::new(&setup.log_folder).join(format!("{}.log", server.name))),
            name: server.name,
            inputs: inputs::InputRequests::default(),
            parameter_headers: headers::ParameterHeaders::default(),
            timeout: Duration::from_millis(server.timeout_ms),
            bus: Arc::clone(&bus),
            launcher: Arc::clone(&launch.control),
        };
        servers.insert(server.name.clone(), Arc::new(server));
    }
    launch.control.set_send_timeout(Some(DEADLINE))?;
    launch.control.send(&Started::default())?;

    let over_http = http::Sessions::new(servers.clone());
    std::thread::Builder::new().name("http".into()).spawn(move || {
        service::accept(
            &exchanges,
            limits::EXCHANGES,
            |_| (),
            move |gateway| over_http.serve(gateway),
        );
    })?;
    let over_stdio = stdio::Connections::new(servers);
    service::accept(
        &connections,
        limits::CONNECTIONS,
        |_| (),
        move |shell| over_stdio.serve(shell),
    );
    Ok(())
}

impl Server {
    /// Tells the operator.
    fn warn(&self, text: String) {
        self.log.note(&text);
        if let Err(error) = self.launcher.send(&Warning { text }) {
            tracing::warn!(%error, "a warning did not reach the launcher");
        }
    }
}
