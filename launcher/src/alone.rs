//! What the launcher shares with a service that is started by hand, and how the operator finds one.
//!
//! Such services meet in `<box_dir>/run`, which in a box is covered by its stage. Each answers
//! `bulkhead status` on a socket of its own, which also tells that it is alive.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use bulkhead_proto::{Channel, text};
use bulkhead_sandbox::Service;

use crate::Result;
pub use crate::authority::Authority;
#[cfg(target_os = "linux")]
pub use crate::plan::standalone::{Part, Server, StandalonePlan};
pub use crate::report::{SHADOW_RUN, print};
pub use crate::run::{open_box_dir, run_shell};
pub use crate::scores::Dialer;
use crate::supervisor::OPERATOR_SOCKET;
pub use crate::supervisor::await_helpers;

/// In the box directory.
pub const RUN: &str = "run";
/// In `RUN`. It holds `<service>-<anything>` for each process.
pub const ROLL: &str = "status";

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
    let roll = box_dir.join(RUN).join(ROLL);
    let entries = fs::read_dir(&roll).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| text::as_text(entry.file_name())).collect();
    names.retain(|name| name.starts_with(prefix));
    names.sort();
    names.iter().filter_map(|name| connect_in(&roll, name).ok()).collect()
}

/// A socket's path has room for only 107 bytes.
fn connect_in(folder: &Path, socket: &str) -> io::Result<Channel> {
    let folder = File::open(folder)?;
    Ok(UnixStream::connect(format!("/proc/self/fd/{}/{socket}", folder.as_raw_fd()))?.into())
}
