//! `bulkhead init`.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use bulkhead_config::{ConfigFile, HostEnv};
use bulkhead_preset::{Flags, Job, Project, shown};
use bulkhead_proto::text::{as_text, printable};

use crate::Result;

/// Without `config`, the files go where later runs in this folder look for them.
pub(crate) fn run(config: Option<&Path>, upgrade: bool, command: &[String]) -> Result<ExitCode> {
    let operator = HostEnv::from_environment()?;
    let project = Project::current(&operator)?;
    let mut command = command.to_vec();
    if let Some(program) = command.first_mut() {
        let found = bulkhead_preset::find(program.as_ref(), &operator)?;
        // In the config, a relative path would start at the config.
        if program.contains('/') {
            *program = as_text(found);
        }
    }
    let path = config.map_or_else(|| project.own_config(), |path| operator.cwd.join(path));
    let set_aside = if upgrade { Project::set_aside(&path)? } else { Vec::new() };
    let put_back = || set_aside.iter().for_each(|(file, old)| _ = std::fs::rename(old, file));
    let policy = project.initialise(&path, &command).inspect_err(|_| put_back())?;
    let job = if command.is_empty() { Job::Shell } else { Job::Command(&[]) };
    let checkout = config.is_none().then(|| project.checkout().clone());
    let file = ConfigFile { checkout, ..ConfigFile::named(&path) };
    let prepared = bulkhead_preset::prepare(&file, &operator, &Flags::default(), job);
    let prepared = prepared.inspect_err(|_| _ = [&path, &policy].map(std::fs::remove_file));
    let preset = prepared.inspect_err(|_| put_back())?.preset;
    if let Some(preset) = preset {
        preset.describe_in(&path, &policy)?;
    }

    project.remember()?;

    let usage = match config {
        Some(_) => "Pass the config with --config.",
        None => "`bulkhead run` and `bulkhead shell` in this project now use them.",
    };
    let [path, policy] = [path, policy].map(|file| printable(&shown(&file, &operator)));
    writeln!(
        std::io::stdout(),
        "Wrote the config and the policy of this folder's box:\n  {path}\n  {policy}\n{usage}"
    )?;
    if !set_aside.is_empty() {
        writeln!(
            std::io::stdout(),
            "Your own rules and settings are not in force. Copy them from the *.old files beside these."
        )?;
    }
    Ok(ExitCode::SUCCESS)
}
