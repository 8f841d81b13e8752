//! Builds sandboxes from one OS-neutral description.
//!
//! It trusts the description, which the launcher derives from the operator's config. It does not trust the filesystem
//! that the description names, since an agent may be changing that while a sandbox is built.

mod backend;
mod description;
mod enclosure;
mod error;
mod in_place;
mod launch;
#[cfg(target_os = "linux")]
pub mod linux;
#[cfg(target_os = "macos")]
mod macos;
pub mod seatbelt;
mod signals;
pub mod sys;

pub use backend::{
    Backend, LandlockAbi, Listeners, Ports, Side, VIEW, VIEW_FOLDER, WORKLOADS_VIEW, tmp_in,
};
pub use description::{Access, Mount, Network, Processes, Sandbox, SandboxKind, links_along};
pub use enclosure::Enclosure;
pub use error::SandboxError;
pub use in_place::{MEMBER, RuntimeDir};
pub use launch::Launch;
#[cfg(target_os = "linux")]
use linux::in_place as os;
#[cfg(target_os = "macos")]
use macos as os;
pub use os::{JobRules, path_of};
pub use signals::Signals;
