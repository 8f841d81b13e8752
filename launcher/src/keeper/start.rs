//! Brings the services up. The decider goes first, since loading the policy takes longest, and the
//! rest is prepared meanwhile.

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};

use bulkhead_config::{BoxDir, BoxVariables};
use bulkhead_sandbox::Service;
use bulkhead_sandbox::linux::{Enclosure, View};
use bulkhead_wire::proto::setup;
use bulkhead_wire::{Link, text};

use super::children::Children;
use super::gateway::{self, Gateway};
use super::{ALIAS_SOCKET, Brief, OPERATOR_SOCKET, RELOAD_SOCKET, furnish};
use crate::authority::Authority;
use crate::plan::{self, Plan, System, services};
use crate::{Result, report};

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
    furnish::bus(&stage)?;
    // Sockets are bound relative to the stage, because a path has room for only 107 bytes.
    let (reloads, (decider, deciders)) = (UnixListener::bind(RELOAD_SOCKET)?, Link::pair()?);
    let [to_gateway, to_decider] = gateway::links()?;
    let setup = setup::Service::Decider(plan::decider_setup(brief, box_dir, &run_id));
    let descriptors =
        [reloads.as_fd(), deciders.as_fd(), to_gateway[0].as_fd(), to_gateway[1].as_fd()];
    children.spawn(enclosure, &services::decider(brief, &stage), setup, &descriptors)?;

    let view = enclosure.mount_view()?;
    let [proxy, receiver] = enclosure.open_network()?;
    let authority = Authority::generate(&run_id)?;
    furnish::box_dir(brief, &authority.certificate_pem)?;
    let system = System::inspect();
    let (notices, from_egress) = Link::pair()?;
    let files = brief.config.targets.iter().filter_map(|target| target.file());
    let gateway = Gateway {
        sandbox: services::egress(brief, &stage, &system),
        setup: plan::egress_setup(brief, authority, box_dir.id(), &run_id),
        files: files.map(|path| gateway::open_target(path)).collect::<Result<_>>()?,
        proxy,
        receiver,
        notices,
        decider,
    };
    gateway.spawn(enclosure, children, to_decider)?;

    let policy = children.started(Service::Decider, launcher)?;
    box_dir.mark_history()?;
    let names = brief.config.routes.iter().map(|route| route.variable.clone());
    let variables = BoxVariables {
        proxy_port: gateway.proxy.local_addr()?.port(),
        receiver_port: gateway.receiver.local_addr()?.port(),
        placeholders: names
            .zip(brief.credentials.iter().map(|given| given.placeholder.clone()))
            .collect(),
    };
    let plan = Plan::new(brief, system, variables, &policy.named_paths);
    brief.config.check_links_under(&plan.governed)?;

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
    let report = report::compose(brief, box_dir, &policy, &plan);
    Ok(Running { plan, report, checkpoint: UnixStream::connect(OPERATOR_SOCKET)?, view, gateway })
}
