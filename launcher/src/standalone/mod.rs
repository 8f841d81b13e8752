//! Starts one service without a box, and finds the services that run that way.
//!
//! A service's binary that a person starts hands its command line over to the launcher. The launcher
//! trusts the operator's config, and has the operator's rights only while it reads that and opens the
//! sockets. It then confines the process and execs the service's binary. It cannot confine the
//! client, and says so.
//!
//! Standalone services meet in `<box_dir>/run`, which a box covers with its own runtime directory. Each
//! answers `bulkhead status` on a socket of its own, which also shows that it is alive.

#[cfg(target_os = "linux")]
mod client;
#[cfg(target_os = "linux")]
mod decider;
#[cfg(target_os = "linux")]
mod egress;
#[cfg(target_os = "linux")]
mod entry;
#[cfg(target_os = "linux")]
mod files;
#[cfg(target_os = "linux")]
mod guardian;
#[cfg(target_os = "linux")]
mod handover;
#[cfg(target_os = "linux")]
mod helper;
#[cfg(target_os = "linux")]
mod mcp;
#[cfg(target_os = "linux")]
mod mount;
#[cfg(target_os = "linux")]
mod persisted_state;
#[cfg(target_os = "linux")]
mod python;
#[cfg(target_os = "linux")]
mod run_dir;
#[cfg(target_os = "linux")]
mod score;
#[cfg(target_os = "linux")]
mod server;
#[cfg(target_os = "linux")]
mod shell;
#[cfg(target_os = "linux")]
mod status_socket;

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use bulkhead_proto::{Channel, text};
use bulkhead_sandbox::Service;

#[cfg(target_os = "linux")]
pub(crate) use self::entry::run_if_handed_over;
use crate::Result;
pub use crate::authority::Authority;
#[cfg(target_os = "linux")]
pub use crate::plan::standalone::{Part, Server, StandalonePlan};
pub use crate::report::SHADOW_RUN;
pub use crate::run::{open_box_dir, run_shell};
pub use crate::scores::Dialer;
use crate::supervisor::OPERATOR_SOCKET;
pub use crate::supervisor::await_helpers;

/// Relative to the box directory.
pub const RUN: &str = "run";
/// Relative to `RUN`. It holds a socket named `<service>-<anything>` for each process.
const STATUS_FOLDER: &str = "status";

pub fn is_running(box_dir: &Path, service: Service) -> bool {
    !connect_to_each(box_dir, service.name()).is_empty()
}

pub(crate) fn connect_to_all(box_dir: &Path) -> Vec<Channel> {
    connect_to_each(box_dir, "")
}

pub(crate) fn connect_to_decider(box_dir: &Path, socket: &str) -> Result<Channel> {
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
