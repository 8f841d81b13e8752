//! `bulkhead log`.

use std::process::ExitCode;
use std::time::SystemTime;

use bulkhead_config::HostEnv;
use bulkhead_log_reader::{Filter, ShowOptions, find_run, parse_time, show, verify};
use bulkhead_service_spec::decider::LOG_FOLDER;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use crate::options::Which;
use crate::{Result, output};

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    which: Which,
    /// Print only denials
    #[arg(long)]
    denied: bool,
    /// Print only writes, moves and deletions
    #[arg(long)]
    changes: bool,
    /// Print only one run's decisions: `last`, or the start of its id
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    run: Option<String>,
    /// Print only the decisions since then: an age such as 15m, a date, or a time in UTC
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Print one JSON object for each decision
    #[arg(long)]
    json: bool,
    /// Keep printing new decisions
    #[arg(long)]
    follow: bool,
    /// Print no decisions, and check that none was changed or removed
    #[arg(long, conflicts_with_all = ["denied", "changes", "run", "since", "json", "follow"])]
    verify: bool,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let config = options.which.path()?;
    let box_dir = bulkhead_config::locate_box_dir(&config, &HostEnv::from_environment()?)?;
    let folder = box_dir.join(LOG_FOLDER);
    if options.verify {
        output::write_stdout(verify(&folder)?.to_string().as_bytes())?;
        return Ok(ExitCode::SUCCESS);
    }
    let since = options.since.as_deref().map(|text| parse_time(text, SystemTime::now()));
    let filter = Filter {
        denied: options.denied,
        changes: options.changes,
        since: since.transpose()?,
        run_id: options.run.as_deref().map(|name| find_run(&folder, name)).transpose()?,
    };
    let options = ShowOptions { filter, json: options.json, follow: options.follow };
    show(&folder, &options, &mut std::io::stdout().lock())?;
    Ok(ExitCode::SUCCESS)
}
