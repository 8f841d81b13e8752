//! What each service may do: its system calls, its mounts, its sockets and its actions.
//!
//! A service declares that as data, in `<name>-svc/spec.rs`. Those files are compiled here, as the
//! modules `<name>`, and not into the services. So the launcher and the decider read every spec and
//! depend on no service's code. `Service::<NAME>` names each one, and `Service::ALL` lists them.

use std::ops::Deref;

pub use bulkhead_proto::v1::Role;

include!(concat!(env!("OUT_DIR"), "/services.rs"));

/// One of Bulkhead's services.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Service(&'static ServiceSpec);

/// A service can reach nothing that is not listed here, but for what every service has: its own
/// program, the system's libraries and, for a checkpoint, its own folder of the bus.
#[derive(Debug, PartialEq, Eq)]
pub struct ServiceSpec {
    /// Names it in `bulkhead status`, in `[checkpoint.<name>]` and in its log file.
    pub name: &'static str,
    /// The program that runs it, which lies beside `bulkhead`.
    pub program: &'static str,
    /// What it may ask the decider. A service that has this is a checkpoint.
    pub checkpoint: Option<Checkpoint>,
    pub privileges: Privileges,
    pub mounts: &'static [Mount],
    /// The supervisor listens on these, and passes them to the service in this order.
    pub listeners: &'static [Listener],
    /// Its first descriptor is a channel for requests to the supervisor.
    pub makes_requests: bool,
    /// It can refuse nothing in its set-up, so its start may wait for its first client.
    pub starts_on_demand: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub role: Role,
    /// The actions that it may raise, by their names in a policy.
    pub actions: &'static [&'static str],
    pub claims: &'static [Claim],
}

/// A statement in an `Ask` that changes how the decider treats it. Most are named after their field.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    NeedsNoPermit,
    Folder,
    Fresh,
    Connection,
    /// A file is out of the box's reach. That is a hard deny which is only logged, so the role needs no `fs:*` action.
    OutOfReach,
}

/// What the kernel lets a service do, besides using its mounts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Privileges {
    /// Every service can also manage its memory and threads, and use its descriptors and Unix sockets.
    pub syscalls: &'static [Syscalls],
    pub network: NetworkAccess,
    /// It shares the box's pid namespace and has a `/proc`. Any other service sees only itself.
    pub sees_processes: bool,
}

/// A group of system calls. `crates/sandbox/src/linux/seccomp.rs` lists the members of each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syscalls {
    /// Accept connections on a listener that it was given.
    Accept,
    /// Make listeners of its own.
    Listen,
    ListFolders,
    /// Look up host names with the C library.
    ResolveNames,
    /// Do to a file whatever a caller can, and watch folders for changes.
    ServeFiles,
    /// Create, write, rename and delete files.
    StoreFiles,
    /// Flush and truncate a file that it was given.
    SyncOpenFiles,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NetworkAccess {
    None,
    /// It uses the connected sockets that it is handed, and cannot point one elsewhere.
    HandedSockets,
    /// It connects to ports of the box's loopback.
    BoxLoopback,
    /// It connects to any host.
    Host,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mount {
    /// A writable folder of the box directory. It outlasts the run.
    BoxFolder(&'static str),
    /// The same, in the one box directory that all of a project's runs share.
    SharedFolder(&'static str),
    /// A writable folder of the runtime directory. It is empty at each start of the box.
    RuntimeFolder(&'static str),
    /// A folder of its own, in which the supervisor keeps what the operator has granted. It is read-only.
    Granted,
    /// For a project's box, the folder in which this service meets those of the other runs.
    Siblings,
    /// A listener of another service or of the launcher, to connect to.
    Socket(&'static str),
    /// The resolver's settings and the system's root certificates.
    NamesAndRoots,
    /// Every checkpoint's folder of the bus, to listen in.
    WholeBus,
}

/// A Unix socket, named from the runtime directory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Listener {
    /// Only the launcher, and the services that mount it, can connect.
    Private(&'static str),
    /// The agent can connect too, and under the native engine so can its commands. In their sandboxes
    /// it is `/.bulkhead/<name>`. A tool and an MCP server cannot connect.
    Public(&'static str),
}

impl ServiceSpec {
    /// The least that a service can have. A spec names what it adds to this.
    pub const MINIMAL: Self = Self {
        name: "",
        program: "",
        checkpoint: None,
        privileges: Privileges::with(&[]),
        mounts: &[],
        listeners: &[],
        makes_requests: false,
        starts_on_demand: false,
    };
}

impl Privileges {
    /// These system calls, with no network and no sight of another process.
    pub const fn with(syscalls: &'static [Syscalls]) -> Self {
        Self { syscalls, network: NetworkAccess::None, sees_processes: false }
    }
}

impl Listener {
    pub fn name(&self) -> &'static str {
        let (Self::Private(name) | Self::Public(name)) = self;
        name
    }
}

impl Service {
    /// Not among `ALL`, since it has no program of its own.
    pub const PUBLISH: Self = Self(&egress::PUBLISH);
    /// Not among `ALL`, for the same reason.
    pub const EVENTS: Self = Self(&files::EVENTS);

    /// Each checkpoint, with what it may ask.
    pub fn checkpoints() -> impl Iterator<Item = (Self, &'static Checkpoint)> {
        Self::ALL.iter().filter_map(|service| Some((*service, service.0.checkpoint.as_ref()?)))
    }

    /// The names of the sockets that are [`Listener::Public`].
    pub fn public_sockets() -> impl Iterator<Item = &'static str> {
        let listeners = Self::ALL.iter().flat_map(|service| service.listeners);
        listeners.filter(|listener| matches!(listener, Listener::Public(_))).map(Listener::name)
    }

    pub fn checkpoint_names() -> Vec<&'static str> {
        Self::checkpoints().map(|(service, _)| service.name).collect()
    }
}

impl Deref for Service {
    type Target = ServiceSpec;

    fn deref(&self) -> &ServiceSpec {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn assert_distinct<T: Ord + std::fmt::Debug>(items: impl Iterator<Item = T>) {
        let items: Vec<_> = items.collect();
        assert_eq!(items.iter().collect::<BTreeSet<_>>().len(), items.len(), "{items:?}");
    }

    #[test]
    fn no_name_role_action_or_socket_belongs_to_two_services() {
        assert_distinct(Service::ALL.iter().map(|service| service.name));
        assert_distinct(Service::checkpoints().map(|(_, checkpoint)| checkpoint.role));
        let actions = Service::checkpoints().flat_map(|(_, checkpoint)| checkpoint.actions);
        // The gateway and the git checkpoint each open connections.
        assert_distinct(actions.filter(|action| **action != "net:connect"));
        assert_distinct(Service::ALL.iter().flat_map(|it| it.listeners).map(Listener::name));
    }

    #[test]
    fn each_mounted_socket_has_a_listener() {
        let listeners = Service::ALL.iter().flat_map(|it| it.listeners).map(Listener::name);
        let listeners: Vec<_> = listeners.chain([git::ACCESS_SOCKET, git::LOGINS_SOCKET]).collect();
        for mount in Service::ALL.iter().flat_map(|service| service.mounts) {
            if let Mount::Socket(name) = mount {
                assert!(listeners.contains(name), "nobody listens on {name}");
            }
        }
    }
}
