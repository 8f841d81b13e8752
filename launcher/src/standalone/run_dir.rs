//! Loads the config, and prepares `<box_dir>/run`, where standalone services keep their sockets and locks.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bulkhead_config::{BoxDir, BoxDirError, Config, HostEnv};
use bulkhead_proto::{Channel, text};
use bulkhead_service_spec::Service;
use clap::Args;

use crate::Result;
use crate::paths::RUN;
use crate::plan::standalone::StandalonePlan;
use crate::supervisor::prepare_dirs;

/// Relative to `RUN`. The socket has a folder to itself, so that the gateway's rule outlasts it.
pub(super) const EXCHANGE_FOLDER: &str = "exchange";
pub(super) const EXCHANGE_SOCKET: &str = "exchange/mcp-http.sock";

/// How long to wait for another service to finish making a new box directory.
const CREATION_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(10);

#[derive(Args)]
pub(super) struct ConfigOption {
    /// The box's box.toml
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

pub(super) fn load(options: &ConfigOption) -> Result<(Config, HostEnv)> {
    let host_env = HostEnv::from_environment()?;
    Ok((bulkhead_config::load_anywhere(&options.config, &host_env)?, host_env))
}

/// Makes the box directory if it is new, and moves into its `run`: a socket's path has room for only
/// 107 bytes. Gives the box's id.
pub(super) fn enter(config: &Config, plan: &StandalonePlan<'_>) -> Result<String> {
    let deadline = Instant::now() + CREATION_TIMEOUT;
    let id = loop {
        match BoxDir::id_in(&config.box_dir).ok_or(()).or_else(|()| create(config)) {
            Err(BoxDirError::Busy { .. }) if Instant::now() < deadline => std::thread::sleep(RETRY),
            other => break other?,
        }
    };
    let run = in_run(config, "");
    std::env::set_current_dir(&run)
        // A Landlock rule holds on to a folder, so these are never removed.
        .and_then(|()| prepare_dirs::service_folders(&plan.context))
        .and_then(|()| fs::create_dir_all(EXCHANGE_FOLDER))
        .map_err(|error| format!("{} cannot be prepared: {error}", run.display()))?;
    Ok(id)
}

fn create(config: &Config) -> std::result::Result<String, BoxDirError> {
    Ok(BoxDir::open(config)?.id().into())
}

pub(super) fn in_run(config: &Config, name: &str) -> PathBuf {
    config.box_dir.join(RUN).join(name).components().collect()
}

/// Replaces the socket that an earlier process has left, so the caller must hold a lock.
pub(super) fn listen(config: &Config, socket: &str) -> Result<OwnedFd> {
    // Whatever keeps it from being removed also fails the next step.
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket);
    let path = in_run(config, socket);
    Ok(listener.map_err(|error| format!("cannot listen on {}: {error}", path.display()))?.into())
}

/// A listener that has no name, with the one connection that it will ever get.
pub(super) fn private_listener() -> Result<(OwnedFd, Channel)> {
    let open = || -> io::Result<_> {
        let name = format!("{}.sock", text::random_hex::<8>()?);
        let listener = UnixListener::bind(&name)?;
        let connection = UnixStream::connect(&name);
        std::fs::remove_file(&name)?;
        Ok((listener.into(), connection?.into()))
    };
    Ok(open().map_err(|error| format!("cannot make a socket in the box directory: {error}"))?)
}

/// Keeps a second process from running this service, for as long as the result is held.
pub(super) fn lock(config: &Config, service: Service) -> Result<File> {
    let name = service.name;
    let folder = config.box_dir.display();
    let failed = |error| format!("box directory {folder} cannot be locked: {error}");
    let file = File::create(format!("{name}.lock")).map_err(failed)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(failed(error).into()),
        Err(TryLockError::WouldBlock) => Err(format!(
            "another bulkhead-{name} is serving the box in {folder}\n  \
             fix: use that one, stop it, or set another `box_dir`"
        )
        .into()),
    }
}
