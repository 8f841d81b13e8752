//! Names in the box directory and in a box's runtime directory, besides those in the services' specs.

use bulkhead_service_spec::Service;

/// Relative to the box directory. A box covers it with its runtime directory, and standalone services use
/// it as theirs.
pub(crate) const RUN: &str = "run";
/// Relative to the box directory. It is a symbolic link to the runtime directory of a box that has no namespaces.
pub(crate) const RUNTIME_DIR_LINK: &str = "private/stage";

/// Relative to the box directory that a project's runs share. Their deciders meet there.
pub(crate) const SIBLINGS_FOLDER: &str = "private/siblings";

// The rest are relative to the runtime directory.

/// Holds a folder for each checkpoint.
pub(crate) const BUS: &str = "bus";
/// A box's supervisor answers `bulkhead status` here.
pub(crate) const STATUS_SOCKET: &str = "status.sock";
/// Holds such a socket for each standalone service, named `<service>-<anything>`.
pub(crate) const STATUS_FOLDER: &str = "status";
/// A box's supervisor answers `bulkhead allow` and `revoke` here.
pub(crate) const GRANTS_SOCKET: &str = "grants.sock";
/// Leads to [`SIBLINGS_FOLDER`], whose own path may be too long for a socket's.
pub(crate) const SIBLINGS: &str = "siblings";
pub(crate) const RESOLVER_SETTINGS: &str = "resolv.conf";
/// What the decider leaves to its successor. It has a name in a folder that only the decider sees, since Seatbelt
/// checks `fstat` and `ftruncate` by a file's path.
pub(crate) const DECIDER_STATE: &str = "bus/restart-state";

/// The temporary folder of a checkpoint's replacement, in a box that has no namespaces and so no `/dev/shm`.
pub(crate) fn scratch_folder(role: &str) -> String {
    format!("scratch/{role}")
}

pub(crate) fn bus_folder(checkpoint: Service) -> String {
    format!("{BUS}/{}", checkpoint.name)
}

pub(crate) fn bus_socket(checkpoint: Service) -> String {
    format!("{}/bus.sock", bus_folder(checkpoint))
}

pub(crate) fn granted_folder(checkpoint: Service) -> String {
    format!("granted/{}", checkpoint.name)
}

pub(crate) fn granted_file(checkpoint: Service) -> String {
    format!("{}/granted", granted_folder(checkpoint))
}
