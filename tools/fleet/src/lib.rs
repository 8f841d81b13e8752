//! `bulkhead fleet`: one fresh box for each task, from a local pool or from a NATS JetStream work queue.
//!
//! Has the operator's rights, and trusts the template. Trusts neither a task, which may come from anyone who can reach
//! the queue, nor anything that a box prints or leaves behind. Each box is an ordinary `bulkhead` process.

mod child;
mod job;
mod outcome;
mod queue;
mod run;
mod runner;
mod scratch;
mod status;
mod task;
mod template;
mod worker;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use bulkhead_cli_args::Fleet;
use bulkhead_proto::text::printable;
use clap::Parser;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub use child::launcher;
pub use queue::Queue;
pub use runner::Runner;
pub use status::gather as status;
pub use task::{MAX_LINE_BYTES, Task};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The format version of results, job records and the queue's messages.
const VERSION: u32 = 1;

pub fn main() -> ExitCode {
    let verb = Fleet::parse_from(command_line("fleet"));
    block_on(async {
        match verb {
            Fleet::Run(options) => run::run(&options).await,
            Fleet::Worker(options) => worker::work(&options).await,
            Fleet::Status(options) => status::show(&options).await,
            Fleet::CheckCopy { config } => {
                template::Template::check_copy(&config).map(|()| ExitCode::SUCCESS)
            }
            Fleet::Leash { parent, args } => child::exec_with_parent_death_signal(parent, &args),
        }
    })
}

/// Returns this program's arguments without `verb`. `bulkhead` passes on its whole command
/// line, which includes the verb that selected this program.
pub fn command_line(verb: &str) -> impl Iterator<Item = OsString> {
    std::env::args_os()
        .enumerate()
        .filter(move |(index, word)| *index != 1 || word != verb)
        .map(|(_, word)| word)
}

/// Runs `work` to its end on a single-threaded runtime. An error is printed, and gives a
/// failing exit code.
pub fn block_on(work: impl Future<Output = Result<ExitCode>>) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(work)).unwrap_or_else(|error| {
        bulkhead_launcher::print_error(&error.to_string());
        ExitCode::FAILURE
    })
}

/// Receives SIGINT and SIGTERM. Once this has been created, they no longer end the process.
pub struct Interrupts([Signal; 2]);

impl Interrupts {
    pub fn catch() -> Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    /// Waits for a signal, and returns the exit status that a shell would show for it.
    pub async fn next(&mut self) -> u8 {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! { _ = interrupt.recv() => 130, _ = terminate.recv() => 143 }
    }
}

fn print_notice(text: &str) {
    let _ = writeln!(std::io::stderr(), "bulkhead: {}", printable(text));
}

/// 128 bits of a SHA-256, in hexadecimal.
fn digest(bytes: &[u8]) -> String {
    let mut digits = bulkhead_proto::text::hex(ring::digest::digest(&ring::digest::SHA256, bytes));
    digits.truncate(32);
    digits
}
