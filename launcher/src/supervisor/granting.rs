//! Puts the operator's grants in force: at the start, when they change, and when one expires.
//!
//! The decider gets the rules and the labels first. Only then does the box get the mounts and the ports, so nothing is
//! ever within its reach under older rules.

use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, SystemTime};

use bulkhead_config::Config;
use bulkhead_preset::{label_for_decider, shown};
use bulkhead_proto::v1::{ApplyGrants, Granted, HostPortConnection, ReloadPolicy, Started, setup};
use bulkhead_proto::{Channel, MASK, VERSION};
use bulkhead_sandbox::Enclosure;
use bulkhead_service_spec::Service;
use bulkhead_service_spec::decider::RELOAD_SOCKET;
use bulkhead_service_spec::egress::HOST_PORTS_SOCKET;
use prost::Message;

use super::children::Children;
use crate::grants::{Grant, Grants, InForce};
use crate::paths::{GRANTS_SOCKET, granted_file};
use crate::plan::{Plan, gpu, services};
use crate::{Result, changes};

const GH_VARIABLE: &str = "GH_TOKEN";
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(1);
/// How soon an expiry is tried again, if the decider could not be told.
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Granting {
    listener: UnixListener,
    grants: Grants,
    /// The box's config, with every folder that has been granted during this run.
    config: Config,
    next_expiry: Option<SystemTime>,
    /// The values that `bulkhead allow` has brought. Any other is the launcher's own.
    values: BTreeMap<String, String>,
    /// Each `NAME=value` that has ever been passed in.
    passed: BTreeSet<Vec<u8>>,
    ports: Vec<HostPort>,
    pending: Option<Pending>,
}

struct HostPort {
    port: u16,
    network: usize,
    listener: TcpListener,
}

/// A change that the decider has been sent. The supervisor must not wait for its answer, since the decider may first
/// need the gateway replaced.
struct Pending {
    decider: Channel,
    operator: Option<Channel>,
    wanted: InForce,
    /// Why the remembered grants have been left out.
    failure: Option<String>,
}

impl Granting {
    /// The decider and the plan have the first grants already. Also returns warnings.
    pub fn start(enclosure: &Enclosure, plan: &Plan<'_>) -> Result<(Self, Vec<String>)> {
        let context = plan.context;
        let listener = UnixListener::bind(GRANTS_SOCKET)?;
        listener.set_nonblocking(true)?;
        let mut granting = Self {
            listener,
            grants: context.grants.clone(),
            config: context.config.clone(),
            next_expiry: None,
            values: BTreeMap::new(),
            passed: BTreeSet::new(),
            ports: Vec::new(),
            pending: None,
        };
        let warnings = granting.provide(&context.first_grants, enclosure, plan)?;
        Ok((granting, warnings))
    }

    /// What to wait on. [`Self::serve`] takes an index into this.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let first = self.pending.as_ref().map_or(self.listener.as_fd(), |it| it.decider.as_fd());
        [first].into_iter().chain(self.ports.iter().map(|port| port.listener.as_fd()))
    }

    pub fn serve(
        &mut self,
        source: usize,
        enclosure: &Enclosure,
        plan: &mut Plan<'_>,
        children: &mut Children<'_>,
    ) {
        if let Some(port) = source.checked_sub(1) {
            // The client sees its connection end.
            return drop(self.ports.get(port).map(HostPort::hand_over));
        }
        match self.pending.take() {
            Some(pending) => self.finish(pending, enclosure, plan, children),
            None => drop(self.accept(plan)),
        }
    }

    /// It is called at least once a second.
    pub fn expire(&mut self, plan: &Plan<'_>) {
        if self.pending.is_none() && self.next_expiry.is_some_and(|it| it <= SystemTime::now()) {
            self.begin(None, None, plan);
        }
    }

    fn accept(&mut self, plan: &Plan<'_>) -> Result<()> {
        let (operator, _) = self.listener.accept()?;
        operator.set_nonblocking(false)?;
        let operator = with_timeouts(operator)?;
        let ApplyGrants { version, variables, for_this_run } = operator.receive()?;
        if version != VERSION {
            return Ok(operator.send(&refusal("the running box is of another release".into()))?);
        }
        self.values.extend(variables);
        if !for_this_run.is_empty() {
            let host_env = plan.context.operator;
            let words: Vec<_> = for_this_run.iter().map(String::as_str).collect();
            self.grants
                .add_for_this_run(Grant::parse(&words, host_env)?.checked(host_env)?, host_env);
        }
        self.begin(Some(operator), None, plan);
        Ok(())
    }

    /// After a `failure` the remembered grants are left out, so that none outlasts its time or its revocation.
    fn begin(&mut self, operator: Option<Channel>, failure: Option<String>, plan: &Plan<'_>) {
        let grants =
            if failure.is_some() { self.grants.of_this_run() } else { self.grants.clone() };
        let wanted = match grants.read(plan.context.operator) {
            Ok(wanted) => wanted,
            Err(error) => return self.begin(operator, Some(error.to_string()), plan),
        };
        wanted.paths().filter(|path| path.exists()).for_each(|path| self.config.add_root(path));
        let request = ReloadPolicy {
            version: VERSION,
            grants: Some(wanted.rules.clone()),
            labels: self.config.labels.iter().map(label_for_decider).collect(),
            ..ReloadPolicy::default()
        };
        let send = || -> Result<Channel> {
            let decider = with_timeouts(UnixStream::connect(RELOAD_SOCKET)?)?;
            decider.send(&request)?;
            Ok(decider)
        };
        match send() {
            Ok(decider) => self.pending = Some(Pending { decider, operator, wanted, failure }),
            Err(error) => self.retry_later(operator, error.to_string()),
        }
    }

    fn finish(
        &mut self,
        pending: Pending,
        enclosure: &Enclosure,
        plan: &mut Plan<'_>,
        children: &mut Children<'_>,
    ) {
        let Pending { decider, operator, wanted, failure } = pending;
        match decider.receive::<Started>().map(|answer| (answer.refused, answer.rule_on_execs)) {
            Ok((None, rule)) => plan.rule_on_execs = rule,
            Ok((Some(cause), _)) if failure.is_none() => {
                return self.begin(operator, Some(cause), plan);
            }
            Ok((Some(cause), _)) => return self.retry_later(operator, cause),
            Err(error) => return self.retry_later(operator, error.to_string()),
        }
        let mut warnings = Vec::new();
        for path in wanted.paths() {
            if let Err(error) = self.show(path, enclosure, plan, children, &mut warnings) {
                let path = shown(path, plan.context.operator);
                warnings.push(format!("a running box gets {path} only at its next start: {error}"));
            }
        }
        let answer = match self.provide(&wanted, enclosure, plan) {
            Ok(more) => Started {
                warnings: [warnings, more].concat(),
                refused: failure,
                ..Started::default()
            },
            Err(error) => refusal(error.to_string()),
        };
        // The operator may have left.
        drop(operator.map(|operator| operator.send(&answer)));
    }

    fn retry_later(&mut self, operator: Option<Channel>, cause: String) {
        self.next_expiry = Some(SystemTime::now() + RETRY);
        drop(operator.map(|operator| operator.send(&refusal(cause))));
    }

    /// Brings a path into the view, and into each sandbox that is running. It stays there after a revocation, when no
    /// rule permits it any more.
    fn show(
        &self,
        path: &Path,
        enclosure: &Enclosure,
        plan: &mut Plan<'_>,
        children: &mut Children<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let context = plan.context;
        if plan.governs(path) {
            return Ok(());
        }
        if !path.exists() {
            return Err("it is not there yet".into());
        }
        if !context.can_extend_the_view() {
            return Err(
                "only a project's box under the native engine takes a new folder while it runs"
                    .into(),
            );
        }
        let (mounts, is_whole) = plan.govern(path, &self.config)?;
        if !is_whole {
            let path = shown(path, context.operator);
            warnings.push(format!(
                "until its next start, a running box has only the entries that {path} has now"
            ));
        }
        changes::list_run(plan)?;
        children.renew(
            enclosure,
            Service::FILES,
            services::files(plan),
            setup::Service::Files(plan.files_setup()),
        )?;
        let Children { inits, services, .. } = children;
        for (pid, init) in inits.iter() {
            for mount in mounts.get(init.caller()).into_iter().flatten() {
                // As in `Workloads::build`, the child must not keep the view alive.
                enclosure.mount_later(*pid, &mount.source, &mount.path, || services.clear())?;
            }
        }
        Ok(())
    }

    /// Provides all that the grants need besides their rules and their mounts. Returns warnings.
    fn provide(
        &mut self,
        wanted: &InForce,
        enclosure: &Enclosure,
        plan: &Plan<'_>,
    ) -> Result<Vec<String>> {
        let context = plan.context;
        self.next_expiry = wanted.next_expiry;
        self.ports.retain(|it| wanted.grants.contains(&Grant::HostPort(it.port)));
        let mut warnings = wanted.warnings.clone();
        let mut for_shell = Granted::default();
        let mut for_gateway =
            Granted { git_remotes: context.git_remotes.clone(), ..Granted::default() };
        for grant in &wanted.grants {
            let provided = match grant {
                Grant::HostPort(port) => self.listen(*port, enclosure, plan),
                Grant::Variable(name) => self.variable(name).map(|it| for_shell.variables.push(it)),
                Grant::Tunnel(host) => {
                    self.tunnel(host.to_string()).map(|it| for_gateway.tunnels.push(it))
                }
                Grant::Remote(_) => self.check_is_own(Service::EGRESS).map(|()| {
                    for_gateway.git_remotes.extend(grant.remote().map(|url| url.https_key()));
                }),
                Grant::Gh => self.gh_variable().map(|variable| {
                    for_shell.variables.push(variable);
                    for_gateway.gh = true;
                }),
                Grant::Debugger(_) if let Some(rule) = &plan.rule_on_execs => Err(format!(
                    "what a debugger starts would escape the rule {rule}; declare it as a tool with `trace = false` instead"
                )
                .into()),
                Grant::Debugger(name) => self.check_is_own(Service::SHELL).map(|()| {
                    for_shell.debuggers.push(name.clone());
                }),
                Grant::Gpu if gpu::devices().is_empty() => {
                    Err("this machine has no GPU device".into())
                }
                Grant::Gpu
                | Grant::Requests { .. }
                | Grant::Read(_)
                | Grant::Write(_)
                | Grant::Push(_) => Ok(()),
            };
            if let Err(error) = provided {
                let grant = grant.typed(context.operator);
                let error = error.to_string();
                warnings.push(format!(
                    "`{grant}` has no effect: {}",
                    error.lines().next().unwrap_or_default()
                ));
            }
        }
        if let Some(rule) = &plan.rule_on_execs
            && wanted.grants.contains(&Grant::Gpu)
            && gpu::needs_a_writable_proc()
        {
            warnings.push(format!("CUDA may not start: it writes to /proc, through which a program could escape the rule {rule}"));
        }
        match [&context.first_grants, wanted].map(|it| it.grants.contains(&Grant::Gpu)) {
            [false, true] => {
                warnings.push("a running box gets the GPU only at its next start".into())
            }
            [true, false] => warnings.push("a running box keeps the GPU until it ends".into()),
            _ => {}
        }
        let workspace =
            [&*self.config.workspace].into_iter().chain(plan.linked_names.workspace.as_deref());
        for path in workspace.chain(wanted.paths().filter(|it| it.exists())) {
            context.preset.inspect(|preset| preset.link_into_home(path, context.operator));
        }
        for_shell
            .withdrawn
            .extend(self.passed.iter().filter(|it| !for_shell.variables.contains(it)).cloned());
        self.passed.extend(for_shell.variables.iter().cloned());
        for (service, granted) in [(Service::SHELL, for_shell), (Service::EGRESS, for_gateway)] {
            let file = granted_file(service);
            std::fs::write(format!("{file}.new"), granted.encode_to_vec())?;
            std::fs::rename(format!("{file}.new"), file)?;
        }
        Ok(warnings)
    }

    fn listen(&mut self, port: u16, enclosure: &Enclosure, plan: &Plan<'_>) -> Result<()> {
        if self.ports.iter().any(|known| known.port == port) {
            return Ok(());
        }
        self.check_is_own(Service::EGRESS)?;
        if self.config.network.published.iter().any(|it| it.host == port) {
            return Err("that port of the host is published, and so leads back into the box".into());
        }
        let mut opened = Vec::new();
        for network in 0..plan.networks.identities.len() {
            let listeners = enclosure.listen_later(network, port);
            for listener in listeners.map_err(|error| format!("in the box, {error}"))? {
                listener.set_nonblocking(true)?;
                opened.push(HostPort { port, network, listener });
            }
        }
        self.ports.extend(opened);
        Ok(())
    }

    /// Returns `NAME=value`.
    fn variable(&self, name: &str) -> Result<Vec<u8>> {
        self.check_is_own(Service::SHELL)?;
        if self.config.routes.iter().any(|route| route.variable == name) {
            return Err(
                "the gateway holds that secret, and the box has a placeholder for it".into()
            );
        }
        let value = self.values.get(name).cloned().or_else(|| std::env::var(name).ok());
        Ok(format!("{name}={}", value.ok_or("that variable is not set")?).into())
    }

    fn gh_variable(&self) -> Result<Vec<u8>> {
        self.check_is_own(Service::SHELL)?;
        self.check_is_own(Service::EGRESS)?;
        if self.config.routes.iter().any(|route| route.variable == GH_VARIABLE) {
            return Err(format!("the config has a credential of its own in {GH_VARIABLE}").into());
        }
        Ok(format!("{GH_VARIABLE}={MASK}").into())
    }

    fn tunnel(&self, server: String) -> Result<String> {
        self.check_is_own(Service::EGRESS)?;
        self.config.check_tunnel(&server)?;
        Ok(server)
    }

    fn check_is_own(&self, checkpoint: Service) -> Result<()> {
        if self.config.checkpoints.contains_key(checkpoint.name) {
            return Err(format!("the {} checkpoint is replaced", checkpoint.name).into());
        }
        Ok(())
    }
}

impl HostPort {
    /// Gives the next connection to the gateway, unread. It never waits, so a flood only loses connections.
    fn hand_over(&self) -> Result<()> {
        use rustix::net::{AddressFamily, SocketAddrUnix, SocketType, connect, socket};
        let (client, _) = self.listener.accept()?;
        let gateway = UnixStream::from(socket(AddressFamily::UNIX, SocketType::STREAM, None)?);
        gateway.set_nonblocking(true)?;
        connect(&gateway, &SocketAddrUnix::new(HOST_PORTS_SOCKET)?)?;
        let message =
            HostPortConnection { network: self.network.try_into()?, port: self.port.into() };
        Ok(Channel::from(gateway).send_with(&message, &[client.as_fd()])?)
    }
}

fn with_timeouts(stream: UnixStream) -> std::io::Result<Channel> {
    let channel = Channel::from(stream);
    channel.set_receive_timeout(Some(MESSAGE_TIMEOUT))?;
    channel.set_send_timeout(Some(MESSAGE_TIMEOUT))?;
    Ok(channel)
}

fn refusal(cause: String) -> Started {
    Started { refused: Some(cause), ..Started::default() }
}
