//! `bulkhead policy`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use bulkhead_cli_args::Reset;
use bulkhead_config::{ConfigFile, HostEnv, Source};
use bulkhead_preset::{Flags, Job, KnownBox, Project};
use bulkhead_proto::v1::{ApplyGrants, ReloadPolicy, Started};
use bulkhead_proto::{Channel, VERSION};
use bulkhead_service_spec::decider::{HISTORY_FOLDER, RELOAD_SOCKET};

use crate::grants::command::apply_in;
use crate::options::Which;
use crate::policy_input::{for_decider, search_git};
use crate::run_record::last_workspace;
use crate::{Result, host, output, running};

/// Far longer than the largest policy takes to load.
const RELOAD_TIME: Duration = Duration::from_secs(120);

pub(crate) fn reload(which: &Which) -> Result<ExitCode> {
    let operator = HostEnv::from_environment()?;
    let known = which.find(&operator)?;
    let running = known.running();
    if running.is_empty() {
        return Err("this box is not running\n  fix: none is needed, as `bulkhead run` reads the policy at each start".into());
    }
    let mut warnings = BTreeSet::new();
    for box_dir in running {
        let (file, there) = match known.file.checkout {
            Some(_) => config_of_run(&box_dir, &operator)?,
            None => (known.file.clone(), operator.clone()),
        };
        let reloaded = reload_in(&box_dir, &file, &there);
        warnings.extend(
            reloaded.map_err(|refusal| format!("{refusal}\nThe box keeps its current policy."))?,
        );
    }
    let warnings = warnings.iter().map(|warning| format!("bulkhead: warning: {warning}"));
    output::print(&warnings.chain(["bulkhead: policy reloaded".into()]).collect::<Vec<_>>());
    Ok(ExitCode::SUCCESS)
}

/// Reloads a project's run if its rules or its config have changed, and returns whether they had.
pub(crate) fn reload_if_edited(box_dir: &Path, operator: &HostEnv) -> Result<bool> {
    let (file, there) = config_of_run(box_dir, operator)?;
    let (own, shared) = read_rules(&file, &there)?;
    let is_edited = bulkhead_config::rules_in_force(box_dir) != own.map(|own| own.text + &shared);
    let config = bulkhead_config::read_placement(&file, &there)?.config;
    // A label may have got a further pattern.
    if is_edited || bulkhead_config::config_in_force(box_dir) != Some(config.text) {
        reload_in(box_dir, &file, &there)?;
    }
    Ok(is_edited)
}

/// The box's own policy, and the shared rules.
pub(crate) fn read_rules(
    file: &ConfigFile,
    operator: &HostEnv,
) -> Result<(Option<Source>, String)> {
    Ok((
        bulkhead_config::read_policy(file, operator)?,
        bulkhead_config::read_shared_rules(file, operator)?,
    ))
}

/// A project's config as one of its runs has it, which may be in another work tree.
fn config_of_run(box_dir: &Path, operator: &HostEnv) -> Result<(ConfigFile, HostEnv)> {
    let cwd = last_workspace(box_dir).filter(|it| it.is_dir()).unwrap_or(operator.cwd.clone());
    let there = HostEnv { cwd, ..operator.clone() };
    Ok((Project::current(&there)?.prepare()?.file, there))
}

/// Returns the warnings.
fn reload_in(box_dir: &Path, file: &ConfigFile, operator: &HostEnv) -> Result<Vec<String>> {
    let Some(decider) = running::connect(box_dir, RELOAD_SOCKET)? else { return Ok(Vec::new()) };
    let (own, shared) = read_rules(file, operator)?;
    let added = bulkhead_config::added_rules(box_dir)?;
    // A config that no longer loads does not stop a reload. The running box looks for commits by itself too.
    let whole = bulkhead_preset::prepare(file, operator, &Flags::default(), Job::Shell).ok();
    let labels =
        whole.filter(|_| own.is_some()).map(|it| search_git(&it.config, operator).labels());
    let request = ReloadPolicy {
        policy: own.as_ref().map(|own| for_decider(Some(own), &shared, &added)),
        labels: labels.unwrap_or_default(),
        ..ReloadPolicy::default()
    };
    let Started { refused, warnings, .. } = send(&decider, request)?;
    refused.map_or(Ok(()), Err)?;
    bulkhead_config::note_reload(
        box_dir,
        &(own.map(|own| own.text).unwrap_or_default() + &shared),
    )?;
    // The new rules may leave no room for a grant.
    let regranted = apply_in(box_dir, &ApplyGrants::default()).unwrap_or_default();
    Ok([warnings, regranted.warnings].concat())
}

/// A project's other runs learn of the reset from the history that they share.
pub(crate) fn reset(Reset { config, rule }: Reset) -> Result<ExitCode> {
    let running = Which { config }.find(&HostEnv::from_environment()?)?.running();
    let decider = running.first().map(|box_dir| running::connect(box_dir, RELOAD_SOCKET));
    let Some(decider) = decider.transpose()?.flatten() else { return host::hand_over("policy") };
    let request = ReloadPolicy { reset_rule: Some(rule.clone()), ..ReloadPolicy::default() };
    send(&decider, request)?.refused.map_or(Ok(()), Err)?;
    output::print(&[format!("bulkhead: rule {rule} was reset")]);
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn send(decider: &Channel, request: ReloadPolicy) -> Result<Started> {
    decider.set_receive_timeout(Some(RELOAD_TIME))?;
    let sent = decider.send(&ReloadPolicy { version: VERSION, ..request });
    let answer = sent.and_then(|()| decider.receive());
    Ok(answer
        .map_err(|error| format!("the box did not say whether it took the change: {error}"))?)
}

pub(crate) fn generate_schema(which: &Which, folder: &Path) -> Result<ExitCode> {
    let operator = HostEnv::from_environment()?;
    let KnownBox { file, shared_dir, .. } = which.find(&operator)?;
    let [labels, fields, scores] = bulkhead_config::read_names(&file, &operator)?;
    let history = shared_dir.join(HISTORY_FOLDER);
    let mut actions = bulkhead_policy_schema::actions(&labels, &fields, &scores);
    for server in bulkhead_config::read_server_names(&file, &operator)? {
        match bulkhead_policy_schema::stored_tools(&history, &server)? {
            Some(tools) => actions += &tools,
            None => output::print(&[format!(
                "bulkhead: warning: MCP server \"{server}\" has never listed its tools; run the box once with a client that asks"
            )]),
        }
    }
    for (name, schema) in [
        ("actions.cedarschema", actions.as_str()),
        ("events.dwschema", bulkhead_policy_schema::EVENTS),
    ] {
        let path = folder.join(name);
        let written = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&path, schema));
        written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        output::print(&[format!("bulkhead: wrote {}", path.display())]);
    }
    Ok(ExitCode::SUCCESS)
}
