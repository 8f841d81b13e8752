//! The Linux back end: namespaces, a root of bind mounts, Landlock and seccomp.
//!
//! A box is one user, pid and mount namespace, the [`Enclosure`]. Its first process builds every
//! sandbox as a child, so when that process ends the kernel ends them all.

mod capture;
mod confinement;
mod enclosure;
pub(crate) mod extension;
pub(crate) mod in_place;
mod landlock;
mod layout;
pub mod native_mounts;
mod netlink;
mod network;
mod pid_limit;
mod public_mount;
mod refused_calls;
mod resource_limits;
mod root;
pub mod scheduling;
mod seccomp;
mod spawn;
pub mod sys;
pub mod trial;

pub use self::landlock::JobRules;
pub use confinement::{Confinement, keep_children_traced};
pub use enclosure::{Enclosure, View};
pub use pid_limit::PidLimit;
pub use refused_calls::{Call, Displacement, Purpose, RefusedCalls};
pub use resource_limits::ResourceLimits;

pub use crate::LandlockAbi;
use crate::{Launch, Listeners, Ports, Side};
