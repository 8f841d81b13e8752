//! The box directory, as a service that runs alone enters it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::{Channel, text};
use bulkhead_config::{BoxDir, BoxDirError, Config, HostEnv};
use bulkhead_launcher::alone::{RUN, StandalonePlan};
use bulkhead_sandbox::Service;

use crate::{BoxOptions, Result};

/// In `RUN`. The socket has a folder to itself, so that the gateway's rule outlasts it.
pub(crate) const EXCHANGE_FOLDER: &str = "exchange";
pub(crate) const EXCHANGE_SOCKET: &str = "exchange/mcp-http.sock";

/// For another service to finish making a new box directory.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(10);

pub(crate) fn load(options: &BoxOptions) -> Result<(Config, HostEnv)> {
    let operator = HostEnv::from_environment()?;
    Ok((bulkhead_config::load_anywhere(&options.config, &operator)?, operator))
}

/// Makes the box directory if it is new, and moves into its `run`: a socket's path has room for only
/// 107 bytes. Gives the box's id.
pub(crate) fn enter(config: &Config, outfit: &StandalonePlan<'_>) -> Result<String> {
    let deadline = Instant::now() + PATIENCE;
    let id = loop {
        match BoxDir::id_in(&config.box_dir).ok_or(()).or_else(|()| create(config)) {
            Err(BoxDirError::Busy { .. }) if Instant::now() < deadline => std::thread::sleep(RETRY),
            other => break other?,
        }
    };
    let run = in_run(config, "");
    std::env::set_current_dir(&run)
        .and_then(|()| outfit.make_folders())
        .and_then(|()| fs::create_dir_all(EXCHANGE_FOLDER))
        .map_err(|error| format!("{} cannot be prepared: {error}", run.display()))?;
    Ok(id)
}

fn create(config: &Config) -> std::result::Result<String, BoxDirError> {
    Ok(BoxDir::open(config)?.id().into())
}

pub(crate) fn in_run(config: &Config, name: &str) -> PathBuf {
    config.box_dir.join(RUN).join(name).components().collect()
}

/// Replaces the socket that an earlier process has left, so the caller must hold a lock.
pub(crate) fn listen(config: &Config, socket: &str) -> Result<OwnedFd> {
    let listener = bulkhead_checkpoint::bind(Path::new(socket));
    let path = in_run(config, socket);
    Ok(listener.map_err(|error| format!("cannot listen on {}: {error}", path.display()))?.into())
}

/// A listener that has no name, with the one connection that it will ever get.
pub(crate) fn private_listener() -> Result<(OwnedFd, Channel)> {
    let open = || -> io::Result<_> {
        let name = format!("{}.sock", text::random_hex::<8>()?);
        let (listener, connection) = (UnixListener::bind(&name)?, UnixStream::connect(&name));
        std::fs::remove_file(&name)?;
        Ok((listener.into(), connection?.into()))
    };
    Ok(open().map_err(|error| format!("cannot make a socket in the box directory: {error}"))?)
}

/// Keeps a second process from the same job, for as long as the result is held.
pub(crate) fn lock(config: &Config, service: Service) -> Result<File> {
    let (name, place) = (service.name(), config.box_dir.display());
    let failed = |error| format!("box directory {place} cannot be locked: {error}");
    let file = File::create(format!("{name}.lock")).map_err(failed)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(failed(error).into()),
        Err(TryLockError::WouldBlock) => Err(format!(
            "another bulkhead-{name} is serving the box in {place}\n  \
             fix: use that one, stop it, or set another `box_dir`"
        )
        .into()),
    }
}
