//! Brings the services up. The decider goes first, since loading the policy takes longest, and the
//! rest is prepared meanwhile.

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};

use bulkhead_config::{BoxDir, BoxVariables};
use bulkhead_sandbox::Service;
use bulkhead_sandbox::linux::{Enclosure, Listeners, Ports, View};
use bulkhead_wire::proto::{EgressSetup, egress_setup, setup};
use bulkhead_wire::{Link, text};

use super::children::Children;
use super::gateway::{self, Gateway};
use super::{ALIAS_SOCKET, Brief, OPERATOR_SOCKET, RELOAD_SOCKET, furnish, publish};
use crate::authority::Authority;
use crate::plan::{self, Networks, Plan, System, services};
use crate::{Result, report, trust};

pub(super) struct Running<'a> {
    pub plan: Plan<'a>,
    pub report: Vec<String>,
    /// The operator's connection to the shell checkpoint.
    pub checkpoint: UnixStream,
    pub view: View,
    pub gateway: Gateway,
}

pub(super) fn start<'a>(
    enclosure: &mut Enclosure,
    brief: &'a Brief<'a>,
    box_dir: &mut BoxDir,
    children: &mut Children<'_>,
    launcher: &Link,
) -> Result<Running<'a>> {
    let stage = enclosure.stage().to_path_buf();
    let run_id = text::random_hex::<16>()?;
    furnish::stage(&stage)?;
    // Sockets are bound relative to the stage, because a path has room for only 107 bytes.
    let (reloads, (decider, deciders)) = (UnixListener::bind(RELOAD_SOCKET)?, Link::pair()?);
    let [to_gateway, to_decider] = gateway::links()?;
    let setup = setup::Service::Decider(plan::decider_setup(brief, box_dir, &run_id));
    let descriptors =
        [reloads.as_fd(), deciders.as_fd(), to_gateway[0].as_fd(), to_gateway[1].as_fd()];
    children.spawn(enclosure, &services::decider(brief, &stage), setup, &descriptors)?;

    let scripts = UnixListener::bind(services::PYTHON_SOCKET)?;
    let setup = setup::Service::Python(plan::python_setup());
    children.spawn(enclosure, &services::python(brief, &stage), setup, &[scripts.as_fd()])?;
    let (stdio, http) = (
        UnixListener::bind(services::MCP_STDIO_SOCKET)?,
        UnixListener::bind(services::MCP_HTTP_SOCKET)?,
    );
    let setup = setup::Service::Mcp(plan::mcp_setup(brief.config));
    children.spawn(
        enclosure,
        &services::mcp(brief, &stage),
        setup,
        &[stdio.as_fd(), http.as_fd()],
    )?;

    let view = enclosure.mount_view()?;
    let usual = plan::usual_ports(brief.config);
    let use_nftables = brief.host.use_nftables;
    let mut ports = Ports { proxy: 0, receiver: 0, use_nftables, usual: &usual };
    let first = enclosure.open_network(&ports)?;
    // The same in every network, since a command inherits the variables that name them.
    (ports.proxy, ports.receiver) =
        (first.proxy.local_addr()?.port(), first.receiver.local_addr()?.port());
    let shortfall = first.shortfall.clone();
    let authority = Authority::generate(&run_id)?;
    let roots = trust::roots(&brief.config.network, &authority.certificate_pem);

    furnish::system_files(&stage, &roots)?;
    let system = System::inspect();
    system.check_secret_files(brief.config)?;
    let publishes = !brief.config.network.published.is_empty();
    if publishes {
        publish::spawn(enclosure, brief, children)?;
    }

    let policy = children.started(Service::Decider, launcher)?;
    box_dir.mark_history()?;
    let networks = Networks::new(&brief.config.contained_callers(), &policy.separate_callers)?;
    let mut listeners = vec![first];
    while listeners.len() < networks.identities.len() {
        listeners.push(enclosure.open_network(&ports)?);
    }
    let describe = |(caller, listeners): (&String, &Listeners)| egress_setup::Network {
        caller: caller.clone(),
        capture_listeners: listeners.capture.len() as u32,
    };
    let ((notices, from_egress), (secrets, asks_for_secrets)) =
        (Link::pair()?, gateway::secrets_link()?);
    let files = brief.config.targets.iter().filter_map(|target| target.file());
    let gateway = Gateway {
        sandbox: services::egress(brief, &stage, &system),
        setup: EgressSetup {
            networks: networks.identities.iter().zip(&listeners).map(describe).collect(),
            ..plan::egress_setup(brief, authority, box_dir.id(), &run_id)
        },
        files: files.map(|path| gateway::open_target(path)).collect::<Result<_>>()?,
        networks: listeners,
        notices,
        decider,
        secrets,
    };
    gateway.spawn(enclosure, children, to_decider, asks_for_secrets)?;

    let variables = BoxVariables {
        proxy_port: ports.proxy,
        receiver_port: ports.receiver,
        placeholders: brief.config.placeholders(&brief.credentials),
    };
    let mut plan = Plan::new(brief, system, variables, networks, &policy.named_paths);
    plan.warnings.extend(shortfall.map(|cause| {
        format!("nftables is not available ({cause}), so a client that ignores the proxy variables reaches only the ports {usual:?}")
    }));
    brief.config.check_links_under(&plan.governed)?;
    furnish::box_dir(brief, &plan, &roots)?;

    let (files_notices, from_files) = Link::pair()?;
    let (setup, device) = (setup::Service::Files(plan.files_setup()), view.serving_copy()?);
    let descriptors = [device.as_fd(), files_notices.as_fd()];
    children.spawn(enclosure, &services::files(&plan, &stage), setup, &descriptors)?;

    let (aliases, operator) =
        (UnixListener::bind(ALIAS_SOCKET)?, UnixListener::bind(OPERATOR_SOCKET)?);
    let descriptors = [aliases.as_fd(), operator.as_fd(), from_files.as_fd(), from_egress.as_fd()];
    let setup = setup::Service::Shell(plan.shell_setup());
    children.spawn(enclosure, &services::shell(brief, &stage), setup, &descriptors)?;

    for (checkpoint, _) in services::CHECKPOINTS {
        children.started(checkpoint, launcher)?;
    }
    if publishes {
        children.started(Service::Publish, launcher)?;
    }
    let report = report::compose(brief, box_dir, &policy, &plan);
    Ok(Running { plan, report, checkpoint: UnixStream::connect(OPERATOR_SOCKET)?, view, gateway })
}
