//! `bulkhead-files`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_checkpoint::proto::{FilesSetup, setup};
use bulkhead_checkpoint::text;
use bulkhead_config::Config;
use bulkhead_launcher::alone::{Part, StandalonePlan};
use bulkhead_sandbox::Service;
use clap::Parser;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::attendant::{Attendant, Signals, Start};
use crate::mount::Mount;
use crate::{BoxOptions, Result, Serve, place};

/// Bulkhead's files checkpoint: serves the governed view, and has each use of a file decided
///
/// Started by hand, it shows one governed folder at another place, through fusermount3, until it is
/// stopped. It needs `bulkhead-decider` with the same config, and denies everything while that is
/// absent. It confines itself. The client is NOT confined, and can go round it to the real folder.
#[derive(Parser)]
#[command(name = "bulkhead-files", version)]
struct Options {
    #[command(flatten)]
    of_box: BoxOptions,
    /// Where the view appears. It must lie apart from the governed folders
    #[arg(long, value_name = "DIR")]
    mount: PathBuf,
    /// What is shown: a folder in the workspace or in `[files] roots` [default: the only one of those]
    folder: Option<PathBuf>,
}

pub fn main(serve: Serve) -> ExitCode {
    crate::main(Service::Files, serve, |options: Options| run(&options, serve))
}

fn run(options: &Options, serve: Serve) -> Result<ExitCode> {
    let (config, operator) = place::load(&options.of_box)?;
    let (service, outfit) = (Service::Files, StandalonePlan::new(&config, &operator)?);
    let (top, point) =
        (choose_top(&config, options.folder.as_deref())?, real_folder(&options.mount)?);
    let Part { setup, sandbox } = outfit.files()?;
    check_apart(&point, &config, &setup)?;
    place::enter(&config, &outfit)?;

    let signals = Signals::hold()?;
    let (_mount, device) = Mount::at(&point)?;
    let (entrance, exit) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let descriptors = vec![device, memfd_create("bulkhead", MemfdFlags::CLOEXEC)?, entrance, exit];
    let setup = setup::Service::Files(FilesSetup { top: Some(text::bytes(&top)), ..setup });
    let start = Start { service, name: service.name().into(), setup, descriptors, sandbox, serve };
    let lines = [
        format!("showing {} at {}", top.display(), point.display()),
        "the client is NOT confined: it can use the real folder, and so go round this checkpoint"
            .into(),
    ];
    Attendant::start(&config, &outfit, signals, start)?.attend(&lines, &[])?;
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

/// The service would wait for itself.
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
