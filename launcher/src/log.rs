//! `bulkhead log`.

use std::process::ExitCode;
use std::time::SystemTime;

use bulkhead_audit_log::FILE_NAME;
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
    let known = options.which.find(&HostEnv::from_environment()?)?;
    // An earlier release kept a log for each box directory. Those come first, since nothing is added to them.
    let earlier = known.box_dirs.iter().filter(|it| **it != known.shared_dir);
    let mut folders: Vec<_> =
        earlier.chain([&known.shared_dir]).map(|it| it.join(LOG_FOLDER)).collect();
    folders.retain(|folder| folder.join(FILE_NAME).exists());
    let current = known.shared_dir.join(LOG_FOLDER);
    if folders.is_empty() {
        folders.push(current.clone());
    }
    if options.verify {
        for folder in &folders {
            output::write_stdout(verify(folder)?.to_string().as_bytes())?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let since = options.since.as_deref().map(|text| parse_time(text, SystemTime::now()));
    let find = |name| {
        folders
            .iter()
            .rev()
            .map(|folder| find_run(folder, name))
            .reduce(|one, other| one.or_else(|error| other.map_err(|_| error)))
    };
    let filter = Filter {
        denied: options.denied,
        changes: options.changes,
        since: since.transpose()?,
        run_id: options.run.as_deref().and_then(find).transpose()?,
    };
    for folder in &folders {
        let follow = options.follow && *folder == current;
        let options = ShowOptions { filter: filter.clone(), json: options.json, follow };
        show(folder, &options, &mut std::io::stdout().lock())?;
    }
    Ok(ExitCode::SUCCESS)
}
