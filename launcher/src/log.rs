//! `bulkhead log`.

use std::io::Write;
use std::process::ExitCode;

use bulkhead_audit_log::{ShowOptions, Verified};
use bulkhead_config::HostEnv;
use bulkhead_service_spec::decider::LOG_FOLDER;
use clap::Args;

use crate::Result;
use crate::options::Which;

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    which: Which,
    /// Print one JSON object for each decision
    #[arg(long)]
    json: bool,
    /// Keep printing new decisions
    #[arg(long)]
    follow: bool,
    /// Print no decisions, and check that no line was changed or removed
    #[arg(long, conflicts_with_all = ["json", "follow"])]
    verify: bool,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let config = options.which.path()?;
    let box_dir = bulkhead_config::locate_box_dir(&config, &HostEnv::from_environment()?)?;
    let folder = box_dir.join(LOG_FOLDER);
    let mut out = std::io::stdout().lock();
    if options.verify {
        let Verified { first, last } = bulkhead_audit_log::verify(&folder)?;
        let number = last.number;
        let hash = last.hash;
        writeln!(out, "lines {first} to {number} are as written; the last has the hash {hash}")?;
    } else {
        let show = ShowOptions { json: options.json, follow: options.follow };
        bulkhead_audit_log::show(&folder, &show, &mut out)?;
    }
    Ok(ExitCode::SUCCESS)
}
