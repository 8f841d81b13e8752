//! The sandbox of each service: its own program, its end of the bus, and the one thing that it holds.

use std::path::PathBuf;

use bulkhead_proto::v1::Role;
use bulkhead_sandbox::{Access, MEMBER, Network, Sandbox, SandboxKind, Service};

use super::{Plan, System, overlap};
use crate::LOG_FOLDER;
use crate::context::LaunchContext;

/// Relative to the runtime directory. It holds a folder for each checkpoint.
pub(crate) const BUS: &str = "bus";
pub(crate) const HISTORY_FOLDER: &str = "private/history";

pub(crate) const SERVER_LOGS: &str = "private/mcp";

/// Relative to the runtime directory. A socket is seen only by the services that may connect to it.
pub(crate) const PYTHON_SOCKET: &str = "python.sock";
pub(crate) const MCP_STDIO_SOCKET: &str = "mcp-stdio.sock";
pub(crate) const MCP_HTTP_SOCKET: &str = "mcp-http.sock";
pub(crate) const NOTICE_SOCKET: &str = "notices.sock";
/// Under the portable engine, the interpreter's socket to the shell checkpoint, and each caller's to the files
/// checkpoint.
pub(crate) const CALLS_SOCKET: &str = "calls.sock";
pub(crate) const FILES_SOCKETS: [(&str, &str); 2] =
    [("shell", "files-shell.sock"), ("python", "files-python.sock")];
pub(crate) const PRELUDE: &str = "python";

pub(crate) const CHECKPOINTS: [(Service, Role); 5] = [
    (Service::Egress, Role::Egress),
    (Service::Files, Role::Files),
    (Service::Mcp, Role::Mcp),
    (Service::Python, Role::Python),
    (Service::Shell, Role::Shell),
];

/// The socket to which a service sends denials to be printed. It is empty for a service that has none.
pub(crate) fn notices(context: &LaunchContext<'_>, service: Service) -> String {
    if matches!(service, Service::Egress | Service::Files) {
        context.inside(NOTICE_SOCKET)
    } else {
        String::new()
    }
}

pub(crate) fn endpoint(context: &LaunchContext<'_>, checkpoint: Service) -> String {
    context.inside(&bus_socket(checkpoint))
}

/// Relative to the box's runtime directory.
pub(super) fn bus_socket(checkpoint: Service) -> String {
    format!("{BUS}/{}/bus.sock", checkpoint.name())
}

pub(crate) fn decider(context: &LaunchContext<'_>) -> Sandbox {
    let mut sandbox = base(Service::Decider, Network::None, context);
    for folder in [HISTORY_FOLDER, LOG_FOLDER] {
        sandbox.expose(&context.config.box_dir.join(folder), Access::Write);
    }
    sandbox
}

pub(crate) fn egress(context: &LaunchContext<'_>, system: &System) -> Sandbox {
    let mut sandbox = base(Service::Egress, Network::Host, context);
    system.show_names_and_roots_in(&mut sandbox);
    context.show(&mut sandbox, MCP_HTTP_SOCKET, Access::Connect);
    sandbox
}

/// The relay is in the shell's network, where commands start their servers.
pub(crate) fn publish(context: &LaunchContext<'_>) -> Sandbox {
    base(Service::Publish, Network::Box(0), context)
}

/// The score service needs the system's root certificates. It needs no network, since it is handed its sockets.
pub(crate) fn score(context: &LaunchContext<'_>, system: &System) -> Sandbox {
    let mut sandbox = base(Service::Score, Network::None, context);
    system.show_names_and_roots_in(&mut sandbox);
    sandbox
}

/// Relative to the runtime directory, in a folder that only the decider sees.
pub(crate) fn score_socket() -> String {
    format!("{BUS}/{}", bulkhead_proto::SCORE_SOCKET)
}

pub(crate) fn shell(context: &LaunchContext<'_>) -> Sandbox {
    let mut sandbox = base(Service::Shell, Network::None, context);
    for socket in [PYTHON_SOCKET, MCP_STDIO_SOCKET] {
        context.show(&mut sandbox, socket, Access::Connect);
    }
    sandbox
}

pub(crate) fn python(context: &LaunchContext<'_>) -> Sandbox {
    let mut sandbox = base(Service::Python, Network::None, context);
    context.show(&mut sandbox, PRELUDE, Access::Write);
    sandbox
}

pub(crate) fn mcp(context: &LaunchContext<'_>) -> Sandbox {
    let mut sandbox = base(Service::Mcp, Network::None, context);
    sandbox.expose(&context.config.box_dir.join(SERVER_LOGS), Access::Write);
    sandbox
}

pub(crate) fn files(plan: &Plan<'_>) -> Sandbox {
    let config = plan.context.config;
    let mut sandbox = base(Service::Files, Network::None, plan.context);
    sandbox.hidden.clear();
    for root in &plan.served {
        let is_written = plan.writable().any(|path| overlap(path, root));
        sandbox.expose(root, if is_written { Access::Write } else { Access::Read });
    }
    let unnamed =
        |store: &&PathBuf| store.exists() && !plan.granted().any(|path| path.starts_with(store));
    sandbox.hidden.extend(config.credential_stores.iter().filter(unnamed).cloned());
    sandbox.hidden.extend(config.secret_files().cloned());
    sandbox.hidden.extend(["private", "run"].map(|name| config.box_dir.join(name)));
    sandbox
}

pub(super) fn base(service: Service, network: Network, context: &LaunchContext<'_>) -> Sandbox {
    let mut sandbox = Sandbox::new(SandboxKind::Service(service), network);
    System::show_libraries_in(&mut sandbox, context.host.backend);
    if context.host.backend.is_in_place() {
        context.show(&mut sandbox, MEMBER, Access::Read);
    }

    let bus = match service {
        Service::Decider => Some((BUS.into(), Access::Full)),
        Service::Publish | Service::Score => None,
        checkpoint => Some((format!("{BUS}/{}", checkpoint.name()), Access::Connect)),
    };
    if let Some((bus, access)) = bus {
        context.show(&mut sandbox, &bus, access);
    }
    if !notices(context, service).is_empty() {
        context.show(&mut sandbox, NOTICE_SOCKET, Access::Connect);
    }
    // These may lie inside a system folder.
    let config = context.config;
    sandbox.hidden.extend(config.roots.iter().chain([&config.workspace, &config.box_dir]).cloned());
    sandbox
}
