//! `bulkhead policy`.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use bulkhead_cli_args::Reset;
use bulkhead_config::HostEnv;
use bulkhead_preset::{Flags, Job};
use bulkhead_proto::v1::{ReloadPolicy, Started};
use bulkhead_proto::{Channel, VERSION};
use bulkhead_service_spec::decider::{HISTORY_FOLDER, RELOAD_SOCKET};

use crate::options::Which;
use crate::policy_input::{for_decider, search_git};
use crate::{Result, host, output, running};

/// Far longer than the largest policy takes to load.
const RELOAD_TIME: Duration = Duration::from_secs(120);

pub(crate) fn reload(config: &Path) -> Result<ExitCode> {
    let operator = HostEnv::from_environment()?;
    let box_dir = bulkhead_config::locate_box_dir(config, &operator)?;
    let decider = running::connect(&box_dir, RELOAD_SOCKET)?.ok_or(
        "this box is not running\n  fix: none is needed, as `bulkhead run` reads the policy at each start",
    )?;
    let kept = |refusal: String| format!("{refusal}\nThe box keeps its current policy.");
    let policy =
        bulkhead_config::read_policy(config, &operator).map_err(|error| kept(error.to_string()))?;
    let added = bulkhead_config::added_rules(&box_dir)?;
    // A config that no longer loads does not stop a reload. The running box looks for commits by itself too.
    let whole = bulkhead_preset::prepare(config, &operator, &Flags::default(), Job::Shell).ok();
    let labels =
        whole.filter(|_| policy.is_some()).map(|it| search_git(&it.config, &operator).labels());
    let request = ReloadPolicy {
        policy: policy.map(|policy| for_decider(&policy, &added)),
        labels: labels.unwrap_or_default(),
        ..ReloadPolicy::default()
    };
    let Started { refused, warnings, .. } = send(&decider, request)?;
    refused.map_or(Ok(()), |refusal| Err(kept(refusal)))?;
    let warnings = warnings.iter().map(|warning| format!("bulkhead: warning: {warning}"));
    output::print(&warnings.chain(["bulkhead: policy reloaded".into()]).collect::<Vec<_>>());
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn reset(Reset { config, rule }: Reset) -> Result<ExitCode> {
    let config = Which { config }.path()?;
    let box_dir = bulkhead_config::locate_box_dir(&config, &HostEnv::from_environment()?)?;
    let Some(decider) = running::connect(&box_dir, RELOAD_SOCKET)? else {
        return host::hand_over("policy");
    };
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

pub(crate) fn generate_schema(config: &Path, folder: &Path) -> Result<ExitCode> {
    let operator = HostEnv::from_environment()?;
    let [labels, fields, scores] = bulkhead_config::read_names(config, &operator)?;
    let history = bulkhead_config::locate_box_dir(config, &operator)?.join(HISTORY_FOLDER);
    let mut actions = bulkhead_policy_schema::actions(&labels, &fields, &scores);
    for server in bulkhead_config::read_server_names(config, &operator)? {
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
