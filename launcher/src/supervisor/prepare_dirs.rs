//! The files and folders that must exist before a sandbox is built.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use bulkhead_config::Config;
use bulkhead_proto::text;
use bulkhead_service_spec::{Mount, Service};
use rustix::fs::{Mode, OFlags};

use crate::context::LaunchContext;
use crate::paths::{
    RESOLVER_SETTINGS, SIBLINGS, SIBLINGS_FOLDER, bus_folder, granted_folder, scratch_folder,
};
use crate::plan::{ALIAS, BIN, CERTIFICATE, Plan};
use crate::{Result, trust};

pub(super) fn runtime_dir(context: &LaunchContext<'_>) -> io::Result<()> {
    if context.host.backend.is_in_place() {
        // The alias finds its socket beside its own binary, whatever becomes of the agent's variables.
        fs::copy(context.host.alias(), context.inside(ALIAS))?;
        symlink(context.config.shared_dir.join(SIBLINGS_FOLDER), context.inside(SIBLINGS))?;
        for role in context.config.checkpoints.keys() {
            fs::create_dir_all(context.inside(&scratch_folder(role)))?;
        }
    }
    service_folders(context)
}

/// Makes the folders of the bus, and those that the services' specs name.
pub(crate) fn service_folders(context: &LaunchContext<'_>) -> io::Result<()> {
    for (checkpoint, _) in Service::checkpoints() {
        fs::create_dir_all(context.runtime_dir.join(bus_folder(checkpoint)))?;
    }
    let mounts =
        Service::ALL.iter().flat_map(|service| service.mounts.iter().map(move |it| (*service, it)));
    for (service, mount) in mounts {
        match mount {
            Mount::Granted => {
                fs::create_dir_all(context.runtime_dir.join(granted_folder(service)))?
            }
            Mount::Siblings if context.has_siblings() => {
                fs::create_dir_all(context.config.shared_dir.join(SIBLINGS_FOLDER))?
            }
            Mount::BoxFolder(name) => fs::create_dir_all(context.config.box_dir.join(name))?,
            Mount::RuntimeFolder(name) => fs::create_dir_all(context.runtime_dir.join(name))?,
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn box_dir(context: &LaunchContext<'_>, plan: &Plan<'_>, roots_pem: &str) -> Result<()> {
    let box_dir = &context.config.box_dir;
    let write = || -> io::Result<()> {
        let mut wanted = plan.aliases();
        for link in fs::read_dir(box_dir.join(BIN))? {
            let link = link?;
            let name = text::as_text(link.file_name());
            match wanted.get(&name) {
                Some(target) if link.path().read_link().is_ok_and(|old| old == *target) => {
                    drop(wanted.remove(&name))
                }
                _ => remove(&link.path())?,
            }
        }
        wanted
            .iter()
            .try_for_each(|(name, target)| symlink(target, box_dir.join(BIN).join(name)))?;
        plan.callers
            .values()
            .filter_map(|caller| plan.cache_of(caller))
            .try_for_each(fs::create_dir_all)?;
        // Truncating a file makes some filesystems flush it, which a start cannot afford.
        remove(&box_dir.join(CERTIFICATE))?;
        fs::write(box_dir.join(CERTIFICATE), roots_pem)
    };
    Ok(write().map_err(|error| {
        format!("box directory {} cannot be prepared: {error}", box_dir.display())
    })?)
}

/// Writes the files that replace the host's resolver settings and trust stores for a workload.
pub(super) fn system_files(runtime_dir: &Path, roots_pem: &str) -> io::Result<()> {
    fs::write(runtime_dir.join(RESOLVER_SETTINGS), "nameserver 127.0.0.1\n")?;
    trust::write_stores(runtime_dir, roots_pem)
}

/// Fills a `/tmp` of the box before any workload can: mount points, and folders that a table names.
pub(super) fn tmp(tmp: &Path, plan: &Plan<'_>, reserved: &BTreeSet<PathBuf>) -> io::Result<()> {
    let inside = |path: &Path| Some(tmp.join(path.strip_prefix("/tmp").ok()?));
    for (path, point) in reserved.iter().filter_map(|path| Some((path, inside(path)?))) {
        match path.read_link() {
            Ok(target) => symlink(target, point)?,
            Err(_) if path.is_file() => fs::write(point, "")?,
            Err(_) => fs::create_dir(point)?,
        }
    }
    let expected = plan.callers.values().flat_map(|caller| plan.expected_folders(caller));
    let free = expected.filter(|path| !reserved.iter().any(|taken| path.starts_with(taken)));
    free.filter_map(|path| inside(&path)).try_for_each(fs::create_dir_all)
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// Opens the file of each telemetry target that has one, which the gateway could not do from its sandbox.
pub(crate) fn open_targets(config: &Config) -> Result<Vec<OwnedFd>> {
    config.targets.iter().filter_map(|target| target.file()).map(|path| open_target(path)).collect()
}

fn open_target(path: &Path) -> Result<OwnedFd> {
    let open = || -> std::io::Result<OwnedFd> {
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        let flags =
            OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(bulkhead_proto::open_exact(path, flags, Mode::RUSR | Mode::WUSR)?);
        if file.metadata()?.is_file() {
            Ok(file.into())
        } else {
            Err(std::io::Error::other("it is not a regular file"))
        }
    };
    Ok(open()
        .map_err(|error| format!("cannot write the telemetry file {}: {error}", path.display()))?)
}
