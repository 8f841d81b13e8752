//! `bulkhead-files`.

use std::process::ExitCode;

use bulkhead_sandbox::Service;
use clap::Parser;

use crate::{BoxOptions, Serve};

const NEEDS_A_BOX: &str = "this checkpoint cannot run alone: it knows a caller by the sandbox that it is \
    in, and needs the view mounted over the real files. Only the launcher can make either\n  \
    fix: `bulkhead shell --config FILE -c CMD` runs a command on the governed view, and needs no `[agent]`";

/// Bulkhead's files checkpoint: serves the governed view, and has each use of a file decided
#[derive(Parser)]
#[command(name = "bulkhead-files", version, after_help = NEEDS_A_BOX)]
struct Options {
    #[command(flatten)]
    _of_box: BoxOptions,
}

pub fn main(serve: Serve) -> ExitCode {
    crate::main(Service::Files, serve, |_: Options| Err(NEEDS_A_BOX.into()))
}
