//! Finds what runs on a box directory, be it a box or standalone services, and connects to it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_config::{BoxDir, BoxDirError, Config};
use bulkhead_proto::{Channel, text};
use bulkhead_service_spec::Service;
use bulkhead_service_spec::shell::OPERATOR_SOCKET;

use crate::Result;
use crate::paths::{RUN, RUNTIME_DIR_LINK, STATUS_FOLDER};

/// A box whose launcher was killed takes a moment to stop.
const BUSY_WAIT: Duration = Duration::from_millis(300);
const BUSY_RETRY: Duration = Duration::from_millis(10);

/// Locks the box directory, which fails while a box or a standalone decider runs on it.
pub(crate) fn open_box_dir(config: &Config) -> std::result::Result<BoxDir, BoxDirError> {
    let deadline = Instant::now() + BUSY_WAIT;
    loop {
        match BoxDir::open(config) {
            Err(BoxDirError::Busy { .. }) if Instant::now() < deadline => {
                std::thread::sleep(BUSY_RETRY)
            }
            other => return other,
        }
    }
}

/// Connects to a socket of the box that is running in this folder, if one is.
pub(crate) fn connect(box_dir: &Path, socket: &str) -> Result<Option<Channel>> {
    let Some(supervisor) = bulkhead_config::running_pid(box_dir)? else { return Ok(None) };
    if is_standalone(box_dir, Service::DECIDER) {
        return connect_to_decider(box_dir, socket).map(Some);
    }
    let stream = UnixStream::connect(runtime_dir_of(box_dir, supervisor).join(socket));
    Ok(Some(
        stream
            .map_err(|error| {
                format!("cannot reach the box running in {}: {error}", box_dir.display())
            })?
            .into(),
    ))
}

/// Where the operator finds the sockets of a running box.
pub(crate) fn runtime_dir_of(box_dir: &Path, supervisor: u32) -> PathBuf {
    // Without that link it is a tmpfs of the box's own, which is the supervisor's working directory.
    box_dir
        .join(RUNTIME_DIR_LINK)
        .read_link()
        .unwrap_or_else(|_| format!("/proc/{supervisor}/cwd").into())
}

/// Whether this service runs without a box.
pub(crate) fn is_standalone(box_dir: &Path, service: Service) -> bool {
    !connect_to_each(box_dir, service.name).is_empty()
}

/// Connects to the status socket of each standalone service.
pub(crate) fn connect_to_standalone(box_dir: &Path) -> Vec<Channel> {
    connect_to_each(box_dir, "")
}

fn connect_to_decider(box_dir: &Path, socket: &str) -> Result<Channel> {
    let place = box_dir.display();
    if socket == OPERATOR_SOCKET {
        return Err(format!(
            "the box in {place} is held by a bulkhead-decider that runs alone, so it has no shell to join\n  \
             fix: stop that decider, or set another `box_dir`"
        )
        .into());
    }
    Ok(connect_in(&box_dir.join(RUN), socket)
        .map_err(|error| format!("cannot reach the decider running in {place}: {error}"))?)
}

fn connect_to_each(box_dir: &Path, prefix: &str) -> Vec<Channel> {
    let folder = box_dir.join(RUN).join(STATUS_FOLDER);
    let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| text::as_text(entry.file_name())).collect();
    names.retain(|name| name.starts_with(prefix));
    names.sort();
    names.iter().filter_map(|name| connect_in(&folder, name).ok()).collect()
}

/// Connects through the folder's descriptor, since a socket's path has room for only 107 bytes.
fn connect_in(folder: &Path, socket: &str) -> io::Result<Channel> {
    let folder = File::open(folder)?;
    Ok(UnixStream::connect(format!("/proc/self/fd/{}/{socket}", folder.as_raw_fd()))?.into())
}
