//! `bulkhead-shell`.

use std::process::ExitCode;

use bulkhead_sandbox::Service;
use clap::Parser;

use crate::{BoxOptions, Serve};

const NEEDS_A_BOX: &str = "this checkpoint cannot run alone: it learns of each exec from the process that \
    traces a sandbox, and only the launcher can build one\n  \
    fix: `bulkhead shell --config FILE -c CMD` runs a command with each exec decided, and needs no `[agent]`";

/// Bulkhead's shell checkpoint: has each program that a command starts decided
#[derive(Parser)]
#[command(name = "bulkhead-shell", version, after_help = NEEDS_A_BOX)]
struct Options {
    #[command(flatten)]
    _of_box: BoxOptions,
}

pub fn main(serve: Serve) -> ExitCode {
    crate::main(Service::Shell, serve, |_: Options| Err(NEEDS_A_BOX.into()))
}
