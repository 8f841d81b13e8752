//! The sandbox of each service: its own program, its end of the bus, and the one thing that it holds.

use std::path::PathBuf;

use bulkhead_sandbox::{Access, MEMBER, Network, Occupant, Sandbox, Service};
use bulkhead_wire::proto::Role;

use super::{Plan, System, overlap};
use crate::LOG_FOLDER;
use crate::brief::Brief;

/// In the stage. It holds a folder for each checkpoint.
pub(crate) const BUS: &str = "bus";
pub(crate) const HISTORY_FOLDER: &str = "private/history";

pub(crate) const SERVER_LOGS: &str = "private/mcp";

/// In the stage. A socket is seen only by the services that may connect to it.
pub(crate) const PYTHON_SOCKET: &str = "python.sock";
pub(crate) const MCP_STDIO_SOCKET: &str = "mcp-stdio.sock";
pub(crate) const MCP_HTTP_SOCKET: &str = "mcp-http.sock";
pub(crate) const NOTICE_SOCKET: &str = "notices.sock";
/// Under the portable engine: the interpreter's ways to the shell checkpoint and, for each caller, to the files.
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

/// Empty for a service that has no denial to print.
pub(crate) fn notices(brief: &Brief<'_>, service: Service) -> String {
    if matches!(service, Service::Egress | Service::Files) {
        brief.inside(NOTICE_SOCKET)
    } else {
        String::new()
    }
}

pub(crate) fn endpoint(brief: &Brief<'_>, checkpoint: Service) -> String {
    brief.inside(&bus_socket(checkpoint))
}

/// In the stage.
pub(super) fn bus_socket(checkpoint: Service) -> String {
    format!("{BUS}/{}/bus.sock", checkpoint.name())
}

pub(crate) fn decider(brief: &Brief<'_>) -> Sandbox {
    let mut sandbox = base(Service::Decider, Network::None, brief);
    for folder in [HISTORY_FOLDER, LOG_FOLDER] {
        sandbox.expose(&brief.config.box_dir.join(folder), Access::Write);
    }
    sandbox
}

pub(crate) fn egress(brief: &Brief<'_>, system: &System) -> Sandbox {
    let mut sandbox = base(Service::Egress, Network::Host, brief);
    system.show_names_and_roots_in(&mut sandbox);
    brief.show(&mut sandbox, MCP_HTTP_SOCKET, Access::Connect);
    sandbox
}

/// It is in the shell's network, where commands start their servers.
pub(crate) fn publish(brief: &Brief<'_>) -> Sandbox {
    base(Service::Publish, Network::Box(0), brief)
}

/// It needs the system's roots, and no network: it is handed its sockets.
pub(crate) fn score(brief: &Brief<'_>, system: &System) -> Sandbox {
    let mut sandbox = base(Service::Score, Network::None, brief);
    system.show_names_and_roots_in(&mut sandbox);
    sandbox
}

/// In the stage, where only the decider sees it.
pub(crate) fn score_socket() -> String {
    format!("{BUS}/{}", bulkhead_wire::SCORE_SOCKET)
}

pub(crate) fn shell(brief: &Brief<'_>) -> Sandbox {
    let mut sandbox = base(Service::Shell, Network::None, brief);
    for socket in [PYTHON_SOCKET, MCP_STDIO_SOCKET] {
        brief.show(&mut sandbox, socket, Access::Connect);
    }
    sandbox
}

pub(crate) fn python(brief: &Brief<'_>) -> Sandbox {
    let mut sandbox = base(Service::Python, Network::None, brief);
    brief.show(&mut sandbox, PRELUDE, Access::Write);
    sandbox
}

pub(crate) fn mcp(brief: &Brief<'_>) -> Sandbox {
    let mut sandbox = base(Service::Mcp, Network::None, brief);
    sandbox.expose(&brief.config.box_dir.join(SERVER_LOGS), Access::Write);
    sandbox
}

pub(crate) fn files(plan: &Plan<'_>) -> Sandbox {
    let config = plan.brief.config;
    let mut sandbox = base(Service::Files, Network::None, plan.brief);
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

pub(super) fn base(service: Service, network: Network, brief: &Brief<'_>) -> Sandbox {
    let mut sandbox = Sandbox::new(Occupant::Service(service), network);
    System::show_libraries_in(&mut sandbox, brief.host.walls);
    if brief.host.walls.are_in_place() {
        brief.show(&mut sandbox, MEMBER, Access::Read);
    }

    let bus = match service {
        Service::Decider => Some((BUS.into(), Access::Full)),
        Service::Publish | Service::Score => None,
        checkpoint => Some((format!("{BUS}/{}", checkpoint.name()), Access::Connect)),
    };
    if let Some((bus, access)) = bus {
        brief.show(&mut sandbox, &bus, access);
    }
    if !notices(brief, service).is_empty() {
        brief.show(&mut sandbox, NOTICE_SOCKET, Access::Connect);
    }
    // These may lie inside a system folder.
    let config = brief.config;
    sandbox.hidden.extend(config.roots.iter().chain([&config.workspace, &config.box_dir]).cloned());
    sandbox
}
