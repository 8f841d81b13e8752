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
use super::{ALIAS_SOCKET, Brief, OPERATOR_SOCKET, furnish};
use crate::authority::Authority;
use crate::plan::{self, Plan, System, services};
use crate::{Result, report};

pub(super) struct Running<'a> {
    pub plan: Plan<'a>,
    pub report: Vec<String>,
    /// The operator's connection to the shell checkpoint.
    pub checkpoint: UnixStream,
    pub view: View,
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
    let setup = setup::Service::Decider(plan::decider_setup(brief, box_dir, &run_id));
    children.spawn(enclosure, &services::decider(brief, &stage), setup, &[])?;

    let view = enclosure.mount_view()?;
    let proxy = enclosure.open_network()?;
    let authority = Authority::generate(&run_id)?;
    furnish::box_dir(brief, &authority.certificate_pem)?;
    let system = System::inspect();
    let (egress_notices, from_egress) = Link::pair()?;
    let setup = setup::Service::Egress(plan::egress_setup(brief, authority));
    let descriptors = [proxy.as_fd(), egress_notices.as_fd()];
    children.spawn(enclosure, &services::egress(brief, &stage, &system), setup, &descriptors)?;

    let policy = children.started(Service::Decider, launcher)?;
    box_dir.mark_history()?;
    let names = brief.config.routes.iter().map(|route| route.variable.clone());
    let variables = BoxVariables {
        proxy_port: proxy.local_addr()?.port(),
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

    // Relative to the stage, because a socket's path has room for only 107 bytes.
    let (aliases, operator) =
        (UnixListener::bind(ALIAS_SOCKET)?, UnixListener::bind(OPERATOR_SOCKET)?);
    let descriptors = [aliases.as_fd(), operator.as_fd(), from_files.as_fd(), from_egress.as_fd()];
    let setup = setup::Service::Shell(plan.shell_setup());
    children.spawn(enclosure, &services::shell(brief, &stage), setup, &descriptors)?;

    for (checkpoint, _) in services::CHECKPOINTS {
        children.started(checkpoint, launcher)?;
    }
    let report = report::compose(brief, box_dir, &policy, &plan);
    Ok(Running { plan, report, checkpoint: UnixStream::connect(OPERATOR_SOCKET)?, view })
}
