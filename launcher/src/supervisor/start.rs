//! Brings the services up. The decider goes first, since loading the policy takes longest, and the
//! rest is prepared meanwhile.

use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};

use bulkhead_config::{BoxDir, BoxVariables};
use bulkhead_proto::v1::{EgressSetup, Started, egress_setup, setup};
use bulkhead_proto::{Channel, text};
use bulkhead_sandbox::{Enclosure, Listeners, Ports, Service};

use super::children::Children;
use super::process::View;
use super::supervised::Cause;
use super::{ALIAS_SOCKET, LaunchContext, OPERATOR_SOCKET, RELOAD_SOCKET, prepare_dirs, publish};
use crate::authority::Authority;
use crate::plan::{self, Networks, Plan, System, services};
use crate::{Result, report, scores, trust};

pub(super) struct Running<'a> {
    pub plan: Plan<'a>,
    pub report: Vec<String>,
    /// The operator's connection to the shell checkpoint.
    pub checkpoint: UnixStream,
}

pub(super) fn start<'a>(
    enclosure: &mut Enclosure,
    context: &'a LaunchContext<'a>,
    box_dir: &mut BoxDir,
    children: &mut Children<'_>,
    launcher: &Channel,
) -> Result<Running<'a>> {
    let run_id = text::random_hex::<16>()?;
    prepare_dirs::runtime_dir(context)?;
    let setup = setup::Service::Decider(plan::decider_setup(context, box_dir, &run_id));
    let kept = listen(&[RELOAD_SOCKET])?.into_iter().chain([restart_state_file()?]).collect();
    children.spawn(enclosure, services::decider(context), setup, None, kept)?;
    let setup = setup::Service::Python(plan::python_setup(context));
    let sockets = listen(&[services::PYTHON_SOCKET])?;
    children.spawn(enclosure, services::python(context), setup, None, sockets)?;
    let setup = setup::Service::Mcp(plan::mcp_setup(context.config));
    let sockets = listen(&[services::MCP_STDIO_SOCKET, services::MCP_HTTP_SOCKET])?;
    children.spawn(enclosure, services::mcp(context), setup, None, sockets)?;
    let mut shells_sockets = listen(&[ALIAS_SOCKET, OPERATOR_SOCKET, services::NOTICE_SOCKET])?;
    if context.host.is_portable() {
        shells_sockets.extend(listen(&[services::CALLS_SOCKET])?);
    }
    let (view, files_descriptors) = files_access(enclosure, context)?;

    let usual = plan::usual_ports(context.config);
    let use_nftables = context.host.use_nftables;
    let mut ports = Ports { proxy: 0, receiver: 0, use_nftables, usual: &usual };
    let first = enclosure.open_network(&ports)?;
    // The ports are the same in every namespace, since a command inherits the variables that name them.
    ports.proxy = first.proxy.local_addr()?.port();
    ports.receiver = first.receiver.local_addr()?.port();
    let shortfall = first.shortfall.clone();
    let authority = Authority::generate(&run_id)?;
    let roots = trust::roots(&context.config.network, &authority.certificate_pem);

    prepare_dirs::system_files(&context.runtime_dir, &roots)?;
    let mut system = System::inspect(context.host.backend);
    system.take_snapshot(&context.runtime_dir)?;
    system.check_secret_files(context.config)?;
    if !context.config.scores.is_empty() {
        let setup = setup::Service::Score(scores::setup(context.config));
        let socket = listen(&[&services::score_socket()])?;
        children.spawn(enclosure, services::score(context, &system), setup, None, socket)?;
    }
    let publishes = publish::needs_a_relay(context)?;
    if publishes {
        publish::spawn(enclosure, context, children)?;
    }

    let policy = wait_for_policy(children, launcher)?;
    box_dir.mark_history()?;
    let networks = Networks::new(&context.config.contained_callers(), &policy.separate_callers)?;
    let mut listeners = vec![first];
    while listeners.len() < networks.identities.len() {
        listeners.push(enclosure.open_network(&ports)?);
    }
    let mut variables = Vec::new();
    for Listeners { proxy, receiver, .. } in &listeners {
        let ports = [proxy.local_addr()?.port(), receiver.local_addr()?.port()];
        variables.push(plan::variables(context, variables.len(), ports)?);
    }
    let describe = |((caller, listeners), variables): ((&String, &Listeners), &BoxVariables)| {
        egress_setup::Network {
            caller: caller.clone(),
            capture_listeners: listeners.capture.len() as u32,
            password: variables.password.clone(),
        }
    };
    let setup = setup::Service::Egress(EgressSetup {
        networks: networks
            .identities
            .iter()
            .zip(&listeners)
            .zip(&variables)
            .map(describe)
            .collect(),
        ..plan::egress_setup(context, authority, box_dir.id(), &run_id)
    });
    let sockets = listeners
        .iter()
        .flat_map(Listeners::sockets)
        .map(|socket| Ok(socket.try_clone_to_owned()?));
    let files = context.config.targets.iter().filter_map(|target| target.file());
    let descriptors =
        sockets.chain(files.map(|path| prepare_dirs::open_target(path))).collect::<Result<_>>()?;
    children.spawn(enclosure, services::egress(context, &system), setup, None, descriptors)?;

    let mut plan = Plan::new(context, system, variables, networks, &policy.named_paths);
    plan.check_secret_files_can_be_masked()?;
    plan.warnings.extend(shortfall.map(|cause| {
        format!("nftables is not available ({cause}), so a client that ignores the proxy variables reaches only the ports {usual:?}")
    }));
    context.config.check_links_under(&plan.governed)?;
    prepare_dirs::box_dir(context, &plan, &roots)?;

    let setup = setup::Service::Files(plan.files_setup());
    children.spawn(enclosure, services::files(&plan), setup, view, files_descriptors)?;
    let setup = setup::Service::Shell(plan.shell_setup());
    children.spawn(enclosure, services::shell(context), setup, None, shells_sockets)?;

    for (checkpoint, _) in services::CHECKPOINTS {
        if !children.get(checkpoint)?.is_deferred() {
            children.started(checkpoint, launcher)?;
        }
    }
    if publishes {
        children.started(Service::Publish, launcher)?;
    }
    let report = report::compose(context, box_dir, &policy, &plan);
    Ok(Running { plan, report, checkpoint: UnixStream::connect(OPERATOR_SOCKET)? })
}

/// A decider that is still loading hears no request to stop, and has decided nothing. So it is killed
/// if the launcher goes meanwhile.
fn wait_for_policy(children: &mut Children<'_>, launcher: &Channel) -> Result<Started> {
    let started = children.started(Service::Decider, launcher);
    if started.is_err() {
        children.get(Service::Decider)?.kill(Cause::Hung("was interrupted in its start"));
    }
    started
}

/// Sockets are bound relative to the runtime directory, because a path has room for only 107 bytes.
fn listen(names: &[&str]) -> std::io::Result<Vec<OwnedFd>> {
    names.iter().map(|name| Ok(UnixListener::bind(name)?.into())).collect()
}

/// The view, if the engine has one, and the descriptors of the files checkpoint.
fn files_access(
    enclosure: &Enclosure,
    context: &LaunchContext<'_>,
) -> Result<(Option<View>, Vec<OwnedFd>)> {
    match (enclosure, context.host.is_portable()) {
        #[cfg(target_os = "linux")]
        (Enclosure::Namespaces(enclosure), false) => {
            use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
            // The service leaves descriptors in this pair of sockets for its successor.
            let (store_sender, store_receiver) =
                socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
            Ok((
                Some(enclosure.mount_view()?),
                vec![restart_state_file()?, store_sender, store_receiver],
            ))
        }
        _ => Ok((None, listen(&services::FILES_SOCKETS.map(|(_, socket)| socket))?)),
    }
}

/// A file with no name in the runtime directory, for what a service must leave to its successor.
fn restart_state_file() -> std::io::Result<OwnedFd> {
    Ok(tempfile::tempfile_in(".")?.into())
}
