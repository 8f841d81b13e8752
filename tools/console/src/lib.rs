//! `bulkhead console`: one web page, on loopback, for a box's decisions, the fleet and a playground.
//!
//! Has the operator's rights, and can approve a request. So it trusts no connection until that has shown the token, and
//! gives the page an agent's text only as JSON.

mod api;
mod decisions;
mod router;
mod watched_box;

use std::convert::Infallible;
use std::io::Write;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_cli_args::Console;
use bulkhead_fleet::{Interrupts, Queue, Result};
use clap::Parser;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::api::Api;
use crate::router::Router;

/// This is far more than the six connections that a browser opens.
const MAX_CONNECTIONS: usize = 128;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

pub fn main() -> ExitCode {
    bulkhead_fleet::block_on(serve(Console::parse_from(bulkhead_fleet::command_line("console"))))
}

async fn serve(options: Console) -> Result<ExitCode> {
    let port = options.port.unwrap_or_default();
    let mut interrupts = Interrupts::catch()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = listener.map_err(|error| {
        format!("cannot listen on 127.0.0.1:{port}: {error}\n  fix: choose another --port, or none")
    })?;
    let queue =
        if options.nats.url.is_empty() { None } else { Some(Queue::connect(&options.nats).await?) };
    let api = Arc::new(Api::new(&options, queue)?);
    let token = bulkhead_proto::text::random_hex::<24>()?;
    writeln!(std::io::stdout(), "http://{}/?token={token}", listener.local_addr()?)?;
    writeln!(
        std::io::stderr(),
        "bulkhead: open that address. Whoever has it can approve requests. Ctrl-C stops the console."
    )?;
    let router = Arc::new(Router { token, api: Arc::clone(&api) });
    let connection_slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let accepted = tokio::select! { accepted = listener.accept() => accepted, _ = interrupts.next() => break };
        let (Ok((stream, _)), Ok(slot)) =
            (accepted, Arc::clone(&connection_slots).try_acquire_owned())
        else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let router = Arc::clone(&router);
        tokio::spawn(async move {
            let service =
                service_fn(|request| async { Ok::<_, Infallible>(router.answer(request).await) });
            let mut builder = http1::Builder::new();
            let _ = builder
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_TIMEOUT)
                .serve_connection(TokioIo::new(stream), service)
                .await;
            drop(slot);
        });
    }
    api.stop();
    Ok(ExitCode::SUCCESS)
}
