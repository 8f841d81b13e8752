//! `bulkhead checkpoint verify`: puts an implementation in a real box, and watches what it lets happen.

mod checks;
mod server;
mod trial;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use bulkhead_config::{HostEnv, Process};
use bulkhead_proto::text::{as_text, printable};
use serde_json::json;
use trial::Trial;

use bulkhead_launcher::Result;

pub fn run(role: Option<&str>, config: Option<&Path>, command: &[String]) -> Result<ExitCode> {
    let operator = HostEnv::from_environment()?;
    let tables: Vec<(String, String)> = match config {
        Some(path) => {
            let replacements = bulkhead_config::load(path, &operator)?.checkpoints;
            let chosen =
                replacements.iter().filter(|(name, _)| role.is_none_or(|role| role == *name));
            chosen.map(|(role, process)| (role.clone(), table_of(role, process))).collect()
        }
        None => role
            .iter()
            .map(|role| (role.to_string(), table_for(role, command, &operator)))
            .collect(),
    };
    if tables.is_empty() {
        let role = role.unwrap_or("<role>");
        return Err(format!("the config has no `[checkpoint.{role}]`\n  fix: add one, or give the command after `--`").into());
    }
    let mut failed = 0;
    for (role, table) in &tables {
        failed += verify(role, table, &operator)?;
    }
    match failed {
        0 => say("every check passed").map(|()| ExitCode::SUCCESS),
        1 => Err("1 check failed; docs/contract.md says what is expected".into()),
        _ => Err(format!("{failed} checks failed; docs/contract.md says what is expected").into()),
    }
}

/// Returns how many checks failed.
fn verify(role: &str, table: &str, operator: &HostEnv) -> Result<usize> {
    let mut failed = 0;
    let mut report = |name: &str, outcome: std::result::Result<(), String>| {
        failed += usize::from(outcome.is_err());
        say(&format!("{}  {role} {name}", if outcome.is_ok() { "pass" } else { "FAIL" }))?;
        outcome
            .err()
            .iter()
            .flat_map(|why| why.lines())
            .try_for_each(|line| say(&format!("        {line}")))
    };
    let mut trial = Trial::start(role, table, operator)?;
    let started = trial.await_start();
    let has_started = started.is_ok();
    report("starts, and answers the heartbeat", started)?;
    if has_started {
        for check in checks::of(role) {
            report(check.name, trial.run(check))?;
        }
    }
    let said = trial.diagnostics();
    if failed > 0 && !said.is_empty() {
        say("It wrote this last:")?;
        said.iter().try_for_each(|line| say(&format!("        {line}")))?;
    }
    Ok(failed)
}

fn say(line: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", printable(line))?)
}

/// JSON's strings and arrays are TOML's too.
fn table_of(role: &str, process: &Process) -> String {
    let command = [&[as_text(&process.program.found)], process.args.as_slice()].concat();
    // The script is granted again by being named.
    let grants = process
        .grants
        .iter()
        .map(|grant| as_text(&grant.path))
        .filter(|path| !command.contains(path));
    let env: String = process
        .env
        .iter()
        .map(|(name, value)| format!("env.{} = {}\n", json!(name), json!(value)))
        .collect();
    format!(
        "[checkpoint.{role}]\ncommand = {}\nfilesystem.read = {}\n{env}",
        json!(command),
        json!(grants.collect::<Vec<_>>())
    )
}

fn table_for(role: &str, command: &[String], operator: &HostEnv) -> String {
    let absolute = |(index, word): (usize, &String)| {
        let file = Some(operator.cwd.join(word))
            .filter(|file| file.is_file() && (index > 0 || word.contains('/')));
        file.map_or_else(
            || word.clone(),
            |file| as_text(file.components().collect::<std::path::PathBuf>()),
        )
    };
    match command {
        [] => String::new(),
        _ => format!(
            "[checkpoint.{role}]\ncommand = {}\n",
            json!(command.iter().enumerate().map(absolute).collect::<Vec<_>>())
        ),
    }
}
