//! Brings the services up. The decider goes first, since loading the policy takes longest, and the
//! rest is prepared meanwhile.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

use bulkhead_config::{BoxDir, BoxVariables};
use bulkhead_proto::Channel;
use bulkhead_proto::v1::{EgressSetup, EventsSetup, Started, egress_setup, setup};
use bulkhead_sandbox::{Access, Enclosure, Listeners, Ports, VIEW, VIEW_FOLDER};
use bulkhead_service_spec::{Listener, Service, egress, files, git, shell};

use super::children::{Children, NewService};
use super::granting::Granting;
use super::process::View;
use super::supervised::Cause;
use super::{prepare_dirs, publish};
use crate::authority::Authority;
use crate::context::LaunchContext;
use crate::paths::DECIDER_STATE;
use crate::plan::{self, Networks, Plan, System, services};
use crate::{Result, changes, report, scores, trust};

/// These checkpoints are planned from what the loaded policy names. Every other one starts before that.
const AFTER_THE_POLICY: [Service; 3] = [Service::EGRESS, Service::FILES, Service::SHELL];

pub(super) struct Running<'a> {
    pub plan: Plan<'a>,
    pub granting: Granting,
    pub report: Vec<String>,
    /// The operator's connection to the shell checkpoint.
    pub checkpoint: UnixStream,
    /// The launcher accepts on these.
    pub git_listeners: Vec<OwnedFd>,
}

pub(super) fn start<'a>(
    enclosure: &mut Enclosure,
    context: &'a LaunchContext<'a>,
    box_dir: &mut BoxDir,
    children: &mut Children<'_>,
    launcher: &Channel,
) -> Result<Running<'a>> {
    let run = context.run.as_ref().ok_or("a box needs a run")?;
    let run_id = run.id();
    prepare_dirs::runtime_dir(context)?;
    let git_listeners = listen([git::ACCESS_SOCKET, git::LOGINS_SOCKET])?;
    let mut system = System::inspect(context.host.backend);
    let setup = setup::Service::Decider(plan::decider_setup(context, box_dir, run_id));
    let mut decider = from_spec(context, &system, Service::DECIDER, Some(setup))?;
    decider.descriptors.push(File::create_new(DECIDER_STATE)?.into());
    children.spawn(enclosure, decider)?;
    for (service, _) in Service::checkpoints().filter(|(it, _)| !AFTER_THE_POLICY.contains(it)) {
        let setup = match service {
            Service::GIT => Some(setup::Service::Git(plan::git_setup(context))),
            Service::MCP => Some(setup::Service::Mcp(plan::mcp_setup(context.config))),
            Service::PYTHON => Some(setup::Service::Python(plan::python_setup(context))),
            _ => None,
        };
        children.spawn(enclosure, from_spec(context, &system, service, setup)?)?;
    }
    // Its listeners must exist before the sandboxes that mount one of them are built.
    let mut shell = from_spec(context, &system, Service::SHELL, None)?;
    if context.host.is_portable() {
        shell.descriptors.extend(listen([shell::CALLS_SOCKET])?);
    }
    let (view, mut files_descriptors) = files_access(enclosure, context)?;

    let usual = plan::usual_ports(context.config);
    let use_nftables = context.host.use_nftables;
    let mut ports = Ports { proxy: 0, receiver: 0, use_nftables, usual: &usual };
    let first = enclosure.open_network(&ports)?;
    // The ports are the same in every namespace, since a command inherits the variables that name them.
    ports.proxy = first.proxy.local_addr()?.port();
    ports.receiver = first.receiver.local_addr()?.port();
    let shortfall = first.shortfall.clone();
    let authority = Authority::generate(run_id)?;
    let roots = trust::roots(&context.config.network, &authority.certificate_pem);

    prepare_dirs::system_files(&context.runtime_dir, &roots)?;
    // The search is made before the clone, so that it is made once.
    system.secrets();
    let guess = Plan::guess(context, system.clone())?;
    system.take_snapshot(enclosure, &context.runtime_dir, guess.hides_public_files_in_etc())?;
    system.replace_ssh_includes(&context.runtime_dir)?;
    if let Some(preset) = context.preset.filter(|_| !context.host.backend.is_in_place()) {
        system.replace_account(&preset.account, &context.runtime_dir)?;
        #[cfg(target_os = "linux")]
        trust::browser::write(
            &context.runtime_dir.join(trust::BROWSER_STORE),
            &authority.certificate_pem,
        )?;
    }
    system.check_secret_files(context.config)?;
    if !context.config.scores.is_empty() {
        let setup = setup::Service::Score(scores::setup(context.config));
        children.spawn(enclosure, from_spec(context, &system, Service::SCORE, Some(setup))?)?;
    }
    let publishes = publish::needs_a_relay(context)?;
    if publishes {
        let (setup, descriptors) = publish::listen(context)?;
        let relay =
            from_spec(context, &system, Service::PUBLISH, Some(setup::Service::Publish(setup)))?;
        children.spawn(enclosure, NewService { descriptors, ..relay })?;
    }
    let egress_setup = plan::egress_setup(context, authority, box_dir.id(), run_id);
    let mut gateway = from_spec(context, &system, Service::EGRESS, None)?;
    changes::create_stores(context)?;
    children.start_early(enclosure, Service::FILES, services::files(&guess))?;
    children.start_early(enclosure, Service::SHELL, shell.sandbox.clone())?;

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
    gateway.setup = Some(setup::Service::Egress(EgressSetup {
        networks: networks
            .identities
            .iter()
            .zip(&listeners)
            .zip(&variables)
            .map(describe)
            .collect(),
        ..egress_setup
    }));
    for socket in listeners.iter().flat_map(Listeners::sockets) {
        gateway.descriptors.push(socket.try_clone_to_owned()?);
    }
    gateway.descriptors.extend(prepare_dirs::open_targets(context.config)?);
    if !context.config.checkpoints.contains_key(Service::EGRESS.name) {
        gateway.descriptors.extend(listen([egress::HOST_PORTS_SOCKET])?);
    }
    children.spawn(enclosure, gateway)?;

    let mut plan = Plan::new(context, system, variables, networks, &policy.named_paths);
    plan.rule_on_execs.clone_from(&policy.rule_on_execs);
    plan.check_secret_files_can_be_masked()?;
    plan.warnings.extend(shortfall.map(|cause| {
        format!("nftables is not available ({cause}), so a client that ignores the proxy variables reaches only the ports {usual:?}")
    }));
    context.config.check_links_under(&plan.governed)?;
    prepare_dirs::box_dir(context, &plan, &roots)?;
    report::check_binding_rules_hold(context.config, &policy.file_forbids, &plan.governed)?;
    changes::list_run(&plan)?;

    if view.is_some() && !context.config.checkpoints.contains_key(Service::FILES.name) {
        let (events, socket) = events_service(context, &plan.system)?;
        files_descriptors.insert(0, socket);
        children.spawn(enclosure, events)?;
    }
    let files = NewService {
        service: Service::FILES,
        sandbox: services::files(&plan),
        setup: Some(setup::Service::Files(plan.files_setup())),
        view,
        descriptors: files_descriptors,
    };
    children.spawn(enclosure, files)?;
    shell.setup = Some(setup::Service::Shell(plan.shell_setup()));
    children.spawn(enclosure, shell)?;

    for (checkpoint, _) in Service::checkpoints() {
        if !children.get(checkpoint)?.is_deferred() {
            children.started(checkpoint, Some(launcher))?;
        }
    }
    if publishes {
        children.started(Service::PUBLISH, Some(launcher))?;
    }
    let (granting, warnings) = Granting::start(enclosure, &plan)?;
    plan.warnings.extend(warnings);
    let report = report::compose(context, box_dir, &policy, &plan);
    let checkpoint = UnixStream::connect(shell::OPERATOR_SOCKET)?;
    Ok(Running { plan, granting, report, checkpoint, git_listeners })
}

/// A service with the sandbox and the listeners of its spec.
fn from_spec(
    context: &LaunchContext<'_>,
    system: &System,
    service: Service,
    setup: Option<setup::Service>,
) -> std::io::Result<NewService> {
    let sandbox = services::sandbox(context, system, service);
    let descriptors = listen(service.listeners.iter().map(Listener::name))?;
    Ok(NewService { service, sandbox, setup, view: None, descriptors })
}

/// A decider that is still loading hears no request to stop, and has decided nothing. So it is killed
/// if the launcher goes meanwhile.
fn wait_for_policy(children: &mut Children<'_>, launcher: &Channel) -> Result<Started> {
    let started = children.started(Service::DECIDER, Some(launcher));
    if started.is_err() {
        children.get(Service::DECIDER)?.kill(Cause::Hung("was interrupted in its start"));
    }
    started
}

/// Sockets are bound relative to the runtime directory, because a path has room for only 107 bytes.
fn listen(names: impl IntoIterator<Item = &'static str>) -> std::io::Result<Vec<OwnedFd>> {
    names.into_iter().map(|name| Ok(UnixListener::bind(name)?.into())).collect()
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
            let reviewer = context
                .reviewer
                .as_ref()
                .map(|it| std::os::fd::AsFd::as_fd(it).try_clone_to_owned());
            let mut descriptors = Vec::from_iter(reviewer.transpose()?);
            // The file is for what it must leave to its successor.
            descriptors.extend([tempfile::tempfile_in(".")?.into(), store_sender, store_receiver]);
            Ok((Some(enclosure.mount_view()?), descriptors))
        }
        _ => Ok((None, listen(files::INTERPRETER_SOCKETS.map(|(_, socket)| socket))?)),
    }
}

/// The events service, and the files checkpoint's socket to it.
fn events_service(context: &LaunchContext<'_>, system: &System) -> Result<(NewService, OwnedFd)> {
    let setup = setup::Service::Events(EventsSetup { view: context.inside(VIEW) });
    let mut events = from_spec(context, system, Service::EVENTS, Some(setup))?;
    context.show(&mut events.sandbox, VIEW_FOLDER, Access::Write);
    let (own, socket) = UnixDatagram::pair()?;
    events.descriptors.push(own.into());
    Ok((events, socket.into()))
}
