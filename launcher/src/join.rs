//! Whether `bulkhead shell` may join a running box. A box keeps what it started with, so a shell that
//! asks for something else must not quietly get that.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_config::{ConfigFile, HostEnv};
use bulkhead_policy_schema::parts;
use bulkhead_preset::{KnownBox, shown};
use bulkhead_proto::text::as_text;

use crate::options::BoxOptions;
use crate::run_record::{last_workspace, read_record};
use crate::{Result, host, output, policy, report};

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

/// The running box that a shell is to join. In a project, a shell that asks for anything else gets a run of its own.
pub(crate) fn choose(
    options: &BoxOptions,
    known: &KnownBox,
    operator: &HostEnv,
) -> Result<Option<PathBuf>> {
    let mut running = known.running().into_iter();
    if known.file.checkout.is_none() || running.len() == 0 {
        return Ok(running.next());
    }
    if has_flags(options, operator)? || options.shadow {
        return Ok(None);
    }
    let workspace = bulkhead_config::read_placement(&known.file, operator)?.workspace;
    Ok(running.find(|box_dir| last_workspace(box_dir).as_ref() == Some(&workspace)))
}

fn has_flags(options: &BoxOptions, operator: &HostEnv) -> Result<bool> {
    Ok(options.flags().are_given() || !options.grants.grants(operator)?.is_empty())
}

/// Refuses a shell that would not get what it asks for, and tells it what else it could not know.
pub(crate) fn check(
    options: &BoxOptions,
    file: &ConfigFile,
    box_dir: &Path,
    operator: &HostEnv,
) -> Result<()> {
    if has_flags(options, operator)? {
        return Err(JoinError::Flags.into());
    }
    if options.shadow {
        return Err(JoinError::Shadow.into());
    }
    let wanted = bulkhead_config::read_placement(file, operator)?;
    let running = read_record(box_dir).ok_or(JoinError::Unrecorded)?;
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
    let mut edited = |what: String, step: &str| {
        lines.push(format!(
            "bulkhead: warning: {what} has changed, and that is not in force until {step}"
        ))
    };
    if bulkhead_config::config_in_force(box_dir).is_some_and(|text| text != wanted.config.text) {
        edited(show(&wanted.config.path), "the box starts again");
    }
    // A policy that cannot be read does not keep a shell from the one in force.
    if let Ok((Some(own), shared)) = policy::read_rules(file, operator)
        && let Some(in_force) = bulkhead_config::rules_in_force(box_dir)
        && in_force != own.text.clone() + &shared
    {
        let is_own = parts("", &in_force).first().is_some_and(|part| part.text != own.text);
        edited(
            if is_own { show(&own.path) } else { "a shared policy".into() },
            "`bulkhead policy reload`",
        );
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
