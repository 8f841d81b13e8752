//! Builds sandboxes from one OS-neutral description.
//!
//! Trusts the description, which the launcher derives from the operator's config. Does not trust the
//! filesystem that it names: an agent may be changing that while a sandbox is built.

mod description;
mod error;
pub mod linux;

pub use description::{Access, Exposure, Network, Occupant, Sandbox, Service, links_along};
pub use error::SandboxError;
