//! The variables by which the tests imitate a poorer host or a later time.
//!
//! Each weakens a box, and a variable can be inherited unnoticed. So only a debug build reads them.

/// Use at most this Landlock ABI.
#[cfg(target_os = "linux")]
pub const LANDLOCK_ABI: &str = "BULKHEAD_LANDLOCK_ABI";
/// Confine a portable box as a Mac would, with Landlock in Seatbelt's place. It is passed on to the services.
pub const NO_NAMESPACES: &str = "BULKHEAD_NO_NAMESPACES";
/// Enforce limits as if no cgroup were delegated.
#[cfg(target_os = "linux")]
pub const NO_CGROUP: &str = "BULKHEAD_NO_CGROUP";
/// Catch only some ports, as on a kernel without nftables.
pub const NO_NFTABLES: &str = "BULKHEAD_NO_NFTABLES";
/// Let the kernel keep no lookup or listing for longer than the short time. It is passed on to the files service.
pub const SHORT_CACHES: &str = "BULKHEAD_SHORT_CACHES";
/// Run history's clock this far ahead.
pub const CLOCK_AHEAD: &str = "BULKHEAD_CLOCK_AHEAD";
/// Wait only this many milliseconds for a program that has the user's credentials.
pub const HELPER_TIMEOUT: &str = "BULKHEAD_HELPER_TIMEOUT";

pub fn read(name: &str) -> Option<String> {
    if cfg!(debug_assertions) { std::env::var(name).ok() } else { None }
}
