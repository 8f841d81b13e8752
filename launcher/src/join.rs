//! Whether `bulkhead shell` may join a running box. A box keeps what it started with, so a shell that
//! asks for something else must not quietly get that.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use bulkhead_config::HostEnv;
use bulkhead_preset::shown;
use bulkhead_proto::text::as_text;
use serde::{Deserialize, Serialize};

use crate::context::LaunchContext;
use crate::options::BoxOptions;
use crate::{Result, host, output, report};

/// In the box directory.
const RUN_RECORD: &str = "private/run.json";

/// What the box's latest run started with.
#[derive(Serialize, Deserialize)]
struct RunRecord {
    config: String,
    workspace: String,
    engine: String,
    shadow: bool,
    clock_ahead: Duration,
}

#[derive(Debug, thiserror::Error)]
enum JoinError {
    #[error(
        "this box is running, and keeps the hosts, ports and preset that it started with; join it without those flags"
    )]
    Flags,
    #[error(
        "this box is running, and --shadow is for a whole run; stop the box, or join it without the flag"
    )]
    Shadow,
    #[error(
        "this box is running, and keeps its clock\n  fix: unset BULKHEAD_CLOCK_AHEAD, or stop the box"
    )]
    Clock,
    #[error(
        "the box in {box_dir} is running with the config {running}, and not {wanted}\n  \
         fix: stop that box, or join it with `--config {running}`"
    )]
    Config { box_dir: String, running: String, wanted: String },
    #[error(
        "this box is running in {running}, and not in {wanted}\n  \
         fix: join it from there, stop it, or give each folder a config of its own"
    )]
    Workspace { running: String, wanted: String },
    #[error(
        "this box is running with the {running} engine, and not the {wanted} one\n  \
         fix: stop the box, or choose its engine, as with BULKHEAD_ENGINE={running}"
    )]
    Engine { running: String, wanted: &'static str },
    #[error("this box is running, and another release has started it\n  fix: stop the box")]
    Unrecorded,
}

/// The caller holds the box's lock, and has not yet published its pid. So nobody reads half of this.
pub(crate) fn record_run(context: &LaunchContext<'_>) -> io::Result<()> {
    let config = context.config;
    let record = RunRecord {
        config: as_text(&config.source.path),
        workspace: as_text(&config.workspace),
        engine: config.engine.name().into(),
        shadow: context.shadow,
        clock_ahead: context.host.clock_ahead,
    };
    let path = config.box_dir.join(RUN_RECORD);
    let text = serde_json::to_vec(&record)?;
    // Rewriting a file makes some filesystems flush, which most starts can do without.
    if fs::read(&path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    fs::write(path, text)
}

/// Refuses a shell that would not get what it asks for, and tells it what else it could not know.
pub(crate) fn check(options: &BoxOptions, operator: &HostEnv) -> Result<()> {
    if options.flags().are_given() {
        return Err(JoinError::Flags.into());
    }
    if options.shadow {
        return Err(JoinError::Shadow.into());
    }
    let path = options.which.path()?;
    let box_dir = bulkhead_config::locate_box_dir(&path, operator)?;
    let wanted = bulkhead_config::read_placement(&path, operator)?;
    let running = read_record(&box_dir).ok_or(JoinError::Unrecorded)?;
    let show = |path: &dyn AsRef<Path>| shown(path.as_ref(), operator);
    if running.config != as_text(&wanted.config.path) {
        return Err(JoinError::Config {
            box_dir: show(&box_dir),
            running: show(&running.config),
            wanted: show(&wanted.config.path),
        }
        .into());
    }
    if running.workspace != as_text(&wanted.workspace) {
        return Err(JoinError::Workspace {
            running: show(&running.workspace),
            wanted: show(&wanted.workspace),
        }
        .into());
    }
    if running.engine != wanted.engine.name() {
        return Err(
            JoinError::Engine { running: running.engine, wanted: wanted.engine.name() }.into()
        );
    }
    if ![Duration::ZERO, running.clock_ahead].contains(&host::clock_ahead()?) {
        return Err(JoinError::Clock.into());
    }

    let mut lines = Vec::new();
    // A policy that cannot be read does not keep a shell from the one in force.
    let policy = bulkhead_config::read_policy(&path, operator).ok().flatten();
    for edited in bulkhead_config::edited_since_start(&box_dir, &wanted.config, policy.as_ref()) {
        let step = if edited.path == wanted.config.path {
            "the box starts again"
        } else {
            "`bulkhead policy reload`"
        };
        lines.push(format!(
            "bulkhead: warning: {} has changed, and that is not in force until {step}",
            show(&edited.path)
        ));
    }
    if running.shadow {
        lines.push(format!("bulkhead: {}", report::SHADOW_RUN));
    }
    if options.verbose {
        lines.push(format!(
            "bulkhead: joining the box that is running in {} · {} engine",
            show(&running.workspace),
            running.engine
        ));
    }
    output::print(&lines);
    Ok(())
}

/// Keeps a later shell from being told that the reloaded policy is not in force.
pub(crate) fn record_reload(config: &Path) -> Result<()> {
    let operator = HostEnv::from_environment()?;
    let Some(policy) = bulkhead_config::read_policy(config, &operator)? else { return Ok(()) };
    Ok(bulkhead_config::note_reload(&bulkhead_config::locate_box_dir(config, &operator)?, &policy)?)
}

/// The workspace of the box's latest run.
pub fn last_workspace(box_dir: &Path) -> Option<PathBuf> {
    Some(read_record(box_dir)?.workspace.into())
}

fn read_record(box_dir: &Path) -> Option<RunRecord> {
    serde_json::from_slice(&fs::read(box_dir.join(RUN_RECORD)).ok()?).ok()
}
