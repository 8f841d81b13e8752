//! `bulkhead-credential` gets one credential that may need the network: an agent's log-in, or AWS keys.
//!
//! The launcher runs it outside the box, with the operator's rights, and is trusted. Nothing that a box has said reaches
//! it. It is a program of its own so that a renewal is finished and stored even if the run is killed meanwhile.
//! Since the launcher has no HTTP client, it also takes the user's ssh through a proxy, and relays those bytes unread.

mod aws;
mod client;
mod locks;
mod login;
mod store;
mod tunnel;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use bulkhead_config::fetch::{Answer, Request, Wanted};

use client::Client;

pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).map(bulkhead_proto::text::as_text).collect();
    if let [verb, host, port] = words.as_slice()
        && verb == "tunnel"
    {
        let ended = tunnel::run(host, port)
            .inspect_err(|error| eprintln!("bulkhead: the upstream proxy: {error}"));
        return ended.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let request = (words.is_empty() && !io::stdin().is_terminal())
        .then(|| serde_json::from_reader(io::stdin().lock()));
    let Some(Ok(Request { wanted, network })) = request else {
        eprintln!("bulkhead-credential is a part of `bulkhead run`, which starts it");
        return ExitCode::from(2);
    };
    let client = Client::new(network);
    let answer: Answer = match wanted {
        Wanted::Login { login, rejected } => login::current(&login, rejected.as_deref(), &client).map_err(|error| {
            let program = &login.program;
            format!("the user's log-in to {program} {error}. Running `{program}` outside the box renews it, or logs in again")
        }),
        Wanted::Aws { profile, config, credentials } => aws::keys(profile.as_deref(), &config, &credentials, client),
    };
    if serde_json::to_writer(io::stdout(), &answer).is_ok() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
