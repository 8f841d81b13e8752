//! Runs a standalone `bulkhead-files`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_config::Config;
use bulkhead_proto::text;
use bulkhead_proto::v1::{FilesSetup, setup};
use bulkhead_service_spec::Service;
use clap::Parser;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use super::mount::Mount;
use super::run_dir::{self, ConfigOption};
use super::supervise::{Standalone, StopSignals};
use crate::Result;
use crate::plan::standalone::{ServicePlan, StandalonePlan};
use crate::supervisor::single::SingleService;

/// Bulkhead's files checkpoint: serves the governed view, and has each use of a file decided
///
/// Started by hand, it shows one governed folder at another place, through fusermount3, until it is
/// stopped. It needs `bulkhead-decider` with the same config, and denies everything while that is
/// absent. It confines itself. The client is NOT confined, and can go round it to the real folder.
#[derive(Parser)]
#[command(name = "bulkhead-files", version)]
pub(super) struct Options {
    #[command(flatten)]
    config: ConfigOption,
    /// Where the view appears. It must lie apart from the governed folders
    #[arg(long, value_name = "DIR")]
    mount: PathBuf,
    /// What is shown: a folder in the workspace or in `[files] roots` [default: the only one of those]
    folder: Option<PathBuf>,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let (config, host_env) = run_dir::load(&options.config)?;
    let plan = StandalonePlan::new(&config, &host_env)?;
    let top = choose_top(&config, options.folder.as_deref())?;
    let point = real_folder(&options.mount)?;
    let ServicePlan { setup, sandbox } = plan.files()?;
    check_apart(&point, &config, &setup)?;
    run_dir::enter(&config, &plan)?;

    let signals = StopSignals::block()?;
    let (_mount, device) = Mount::at(&point)?;
    let (store_input, store_output) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let descriptors =
        vec![device, memfd_create("bulkhead", MemfdFlags::CLOEXEC)?, store_input, store_output];
    let setup = setup::Service::Files(FilesSetup {
        top: Some(text::bytes(&top)),
        ahead_names: Vec::new(),
        ..setup
    });
    let single = SingleService { service: Service::FILES, sandbox, setup, descriptors };
    let standalone = Standalone::start(&plan, single, signals)?;
    let lines = [
        format!("showing {} at {}", top.display(), point.display()),
        "the client is NOT confined: it can use the real folder, and so go round this checkpoint"
            .into(),
    ];
    standalone.announce("", &lines)?;
    standalone.serve(&[])?;
    Ok(ExitCode::SUCCESS)
}

fn choose_top(config: &Config, named: Option<&Path>) -> Result<PathBuf> {
    let roots: Vec<_> =
        config.roots.iter().chain([&config.workspace]).filter(|root| root.is_dir()).collect();
    let path = config.source.path.display();
    let fix = "add the folder to `[files] roots`";
    match (named.map(real_folder).transpose()?, roots.as_slice()) {
        (Some(top), _) if roots.iter().any(|root| top.starts_with(root)) => Ok(top),
        (Some(top), _) => {
            Err(format!("{} lies in no root of {path}\n  fix: {fix}", top.display()).into())
        }
        (None, [only]) => Ok(only.into()),
        (None, []) => Err(format!("{path} governs no folder\n  fix: {fix}").into()),
        (None, _) => {
            Err(format!("{path} governs several folders\n  fix: name the one to show").into())
        }
    }
}

fn real_folder(path: &Path) -> Result<PathBuf> {
    let real = path.join(".").canonicalize();
    Ok(real.map_err(|error| {
        format!("cannot use {}: {error}\n  fix: name a folder that exists", path.display())
    })?)
}

/// Refuses a mount point that overlaps a folder which the service uses, since it would wait for itself.
fn check_apart(point: &Path, config: &Config, setup: &FilesSetup) -> Result<()> {
    let mut used = setup.roots.iter().map(|root| text::path(&root.path)).chain([&*config.box_dir]);
    match used.find(|path| path.starts_with(point) || point.starts_with(path)) {
        Some(path) => Err(format!(
            "the mount point {} overlaps {}\n  fix: name an empty folder elsewhere",
            point.display(),
            path.display()
        )
        .into()),
        None => Ok(()),
    }
}
