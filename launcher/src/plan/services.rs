//! The sandbox of each service: its own program, its end of the bus, and the one thing that it holds.

use std::path::{Path, PathBuf};

use bulkhead_sandbox::{Access, Network, Occupant, Sandbox, Service};
use bulkhead_wire::proto::Role;

use super::{Plan, System, overlap};
use crate::LOG_FOLDER;
use crate::keeper::Brief;

/// Where a service finds its program and the bus.
const OWN: &str = "/.bulkhead";
/// In the stage and in `OWN`. It holds a folder for each checkpoint.
pub(crate) const BUS: &str = "bus";
pub(crate) const HISTORY_FOLDER: &str = "private/history";

pub(crate) const SERVER_LOGS: &str = "private/mcp";

/// In the stage and in `OWN`. A socket is seen only by the services that may connect to it.
pub(crate) const PYTHON_SOCKET: &str = "python.sock";
pub(crate) const MCP_STDIO_SOCKET: &str = "mcp-stdio.sock";
pub(crate) const MCP_HTTP_SOCKET: &str = "mcp-http.sock";
pub(crate) const NOTICE_SOCKET: &str = "notices.sock";
pub(crate) const PRELUDE: &str = "python";

pub(crate) const CHECKPOINTS: [(Service, Role); 5] = [
    (Service::Egress, Role::Egress),
    (Service::Files, Role::Files),
    (Service::Mcp, Role::Mcp),
    (Service::Python, Role::Python),
    (Service::Shell, Role::Shell),
];

const LIBRARIES: &[&str] =
    &["/etc/ld.so.cache", "/lib", "/lib64", "/nix/store", "/usr/lib", "/usr/lib64"];

/// The resolver's settings, and the places that the system's roots are linked from.
#[rustfmt::skip]
const NAMES_AND_ROOTS: &[&str] = &[
    "/etc", "/etc/hosts", "/etc/resolv.conf", "/usr/local/share/ca-certificates",
    "/usr/share/ca-certificates", "/usr/share/pki", "/var/lib/ca-certificates",
];

/// Where a sandbox finds something of the stage.
pub(crate) fn inside(name: &str) -> String {
    format!("{OWN}/{name}")
}

pub(super) fn show(sandbox: &mut Sandbox, stage: &Path, name: &str, access: Access) {
    sandbox.expose_as(&stage.join(name), inside(name).as_ref(), access);
}

/// Empty for a service that has no denial to print.
pub(crate) fn notices(service: Service) -> String {
    if matches!(service, Service::Egress | Service::Files) {
        inside(NOTICE_SOCKET)
    } else {
        String::new()
    }
}

pub(crate) fn endpoint(checkpoint: Service) -> String {
    format!("{OWN}/{BUS}/{}/bus.sock", checkpoint.name())
}

pub(crate) fn decider(brief: &Brief<'_>, stage: &Path) -> Sandbox {
    let mut sandbox = base(Service::Decider, Network::None, brief, stage);
    for folder in [HISTORY_FOLDER, LOG_FOLDER] {
        sandbox.expose(&brief.config.box_dir.join(folder), Access::Write);
    }
    sandbox
}

pub(crate) fn egress(brief: &Brief<'_>, stage: &Path, system: &System) -> Sandbox {
    let mut sandbox = base(Service::Egress, Network::Host, brief, stage);
    NAMES_AND_ROOTS.iter().for_each(|path| sandbox.expose_resolved(Path::new(path)));
    sandbox.hidden.extend(system.secrets.iter().cloned());
    show(&mut sandbox, stage, MCP_HTTP_SOCKET, Access::Connect);
    sandbox
}

/// It is in the shell's network, where commands start their servers.
pub(crate) fn publish(brief: &Brief<'_>, stage: &Path) -> Sandbox {
    base(Service::Publish, Network::Box(0), brief, stage)
}

pub(crate) fn shell(brief: &Brief<'_>, stage: &Path) -> Sandbox {
    let mut sandbox = base(Service::Shell, Network::None, brief, stage);
    for socket in [PYTHON_SOCKET, MCP_STDIO_SOCKET] {
        show(&mut sandbox, stage, socket, Access::Connect);
    }
    sandbox
}

pub(crate) fn python(brief: &Brief<'_>, stage: &Path) -> Sandbox {
    let mut sandbox = base(Service::Python, Network::None, brief, stage);
    show(&mut sandbox, stage, PRELUDE, Access::Write);
    sandbox
}

pub(crate) fn mcp(brief: &Brief<'_>, stage: &Path) -> Sandbox {
    let mut sandbox = base(Service::Mcp, Network::None, brief, stage);
    sandbox.expose(&brief.config.box_dir.join(SERVER_LOGS), Access::Write);
    sandbox
}

pub(crate) fn files(plan: &Plan<'_>, stage: &Path) -> Sandbox {
    let config = plan.brief.config;
    let mut sandbox = base(Service::Files, Network::None, plan.brief, stage);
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

pub(super) fn base(service: Service, network: Network, brief: &Brief<'_>, stage: &Path) -> Sandbox {
    let mut sandbox = Sandbox::new(Occupant::Service(service), network);
    LIBRARIES.iter().for_each(|path| sandbox.expose_resolved(Path::new(path)));

    let bus = match service {
        Service::Decider => Some((PathBuf::from(BUS), Access::Full)),
        Service::Publish => None,
        checkpoint => Some((Path::new(BUS).join(checkpoint.name()), Access::Connect)),
    };
    if let Some((bus, access)) = bus {
        sandbox.expose_as(&stage.join(&bus), &Path::new(OWN).join(&bus), access);
    }
    if !notices(service).is_empty() {
        show(&mut sandbox, stage, NOTICE_SOCKET, Access::Connect);
    }
    // These may lie inside a system folder.
    let config = brief.config;
    sandbox.hidden.extend(config.roots.iter().chain([&config.workspace, &config.box_dir]).cloned());
    sandbox
}
