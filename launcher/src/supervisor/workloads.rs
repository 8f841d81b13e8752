//! Builds the sandboxes that the shell checkpoint asks for, by their configured names.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::path::{Component, Path, PathBuf};

use bulkhead_proto::v1::{BuildSandbox, FromInit, InitSetup, SandboxBuilt, from_init};
use bulkhead_proto::{Channel, ChannelError, INIT_NAME, PYTHONS_INIT, text};
use bulkhead_sandbox::{Enclosure, Launch, Processes, tmp_in};
use bulkhead_service_spec::Service;
use rustix::process::Pid;

use super::children::Children;
use super::prepare_dirs;
use crate::Result;
use crate::limits::LimitEnforcer;
use crate::plan::{AGENT, ALIAS, Kind, PYTHON, Plan, SHELL};

const MAX_SANDBOXES: usize = 256;
/// The id of the spare sandbox. The shell checkpoint never counts this far.
const SPARE_ID: u64 = u64::MAX;

pub(super) struct Workloads<'a> {
    enclosure: &'a Enclosure,
    enforcer: &'a LimitEnforcer,
    reserved: BTreeSet<PathBuf>,
    agent_may_start: bool,
    /// The init of a sandbox that the shell checkpoint has yet to ask for.
    spare: Option<Pid>,
}

/// What the supervisor holds of a sandbox, so that it can outlive the shell checkpoint.
pub(super) struct Init {
    caller: String,
    id: u64,
    /// The supervisor's own channel to it.
    setup: Channel,
    /// A copy of the checkpoint's end, which keeps init from seeing that checkpoint die.
    checkpoint: Channel,
    /// How often the shell checkpoint had been restarted when it got that channel.
    restarts: u32,
}

impl Init {
    pub fn caller(&self) -> &str {
        &self.caller
    }

    pub fn holds_a_server(&self) -> bool {
        self.caller.starts_with("mcp.")
    }

    fn replace_channel(&mut self, restarts: u32) -> std::result::Result<(), ChannelError> {
        self.restarts = restarts;
        let (checkpoint, channel) = Channel::pair()?;
        let sent = self.setup.send_with(&InitSetup::default(), &[channel.as_fd()]);
        // An init that got no new channel then exits.
        std::mem::replace(&mut self.checkpoint, checkpoint).close();
        sent
    }
}

impl<'a> Workloads<'a> {
    pub fn new(
        enclosure: &'a Enclosure,
        plan: &Plan<'_>,
        enforcer: &'a LimitEnforcer,
        with_agent: bool,
    ) -> Result<Self> {
        let mut reserved = plan.reserved();
        if !plan.context.host.backend.is_in_place() {
            for network in 0..plan.networks.identities.len() {
                prepare_dirs::tmp(&tmp_in(&plan.context.runtime_dir, network), plan, &reserved)?;
            }
        }
        // Nothing is mounted through a symbolic link, so one needs no guard.
        reserved.retain(|path| !path.is_symlink());
        Ok(Self { enclosure, enforcer, reserved, agent_may_start: with_agent, spare: None })
    }

    /// Builds the sandbox of the box's first job, while the request for that job is on its way. If it cannot be built,
    /// the request meets the same failure and reports it.
    pub fn build_spare(&mut self, plan: &Plan<'_>, children: &mut Children<'_>) {
        // A replacement for the checkpoint expects the id that it has asked for.
        if plan.has_own_tracing() {
            let with_agent = self.agent_may_start;
            let caller = if with_agent { AGENT } else { SHELL }.into();
            let request = BuildSandbox { caller, id: SPARE_ID, ..BuildSandbox::default() };
            self.spare = self.build(&request, plan, children).ok();
            self.agent_may_start = with_agent;
        }
    }

    fn take_spare(
        &mut self,
        caller: &str,
        restarts: u32,
        children: &mut Children<'_>,
    ) -> Option<Pid> {
        let init = children.inits.get_mut(&self.spare?).filter(|init| init.caller == caller)?;
        init.restarts = restarts;
        self.agent_may_start &= caller != AGENT;
        self.spare.take()
    }

    pub fn serve_request(&mut self, plan: &Plan<'_>, children: &mut Children<'_>) -> Result<()> {
        let shell = children.get(Service::SHELL)?;
        let Some(Ok(request)) =
            shell.live().map(|process| process.control.receive::<BuildSandbox>())
        else {
            shell.await_exit();
            return Ok(());
        };
        let restarts = shell.restarts();
        let pid = if request.adopt {
            let inits = children.inits.iter_mut().filter(|(pid, _)| Some(**pid) != self.spare);
            let mut orphans = inits.filter(|(_, init)| init.restarts != restarts);
            orphans
                .find_map(|(pid, init)| init.replace_channel(restarts).ok().map(|()| *pid))
                .ok_or("none is left".into())
        } else if let Some(spare) = self.take_spare(&request.caller, restarts, children) {
            Ok(spare)
        } else {
            self.build(&request, plan, children)
        };
        let Children { services, inits, .. } = children;
        let (built, channel) = match pid
            .and_then(|pid| Ok(inits.get(&pid).ok_or("it has ended")?))
        {
            Ok(init) => (
                SandboxBuilt { refused: None, caller: init.caller.clone(), id: init.id },
                Some(init.checkpoint.as_fd()),
            ),
            Err(error) => {
                (SandboxBuilt { refused: Some(error.to_string()), ..SandboxBuilt::default() }, None)
            }
        };
        for shell in services.iter_mut().filter(|it| it.service() == Service::SHELL) {
            if shell.live().is_some_and(|process| {
                process.control.send_with(&built, channel.as_slice()).is_err()
            }) {
                shell.await_exit();
            }
        }
        Ok(())
    }

    fn build(
        &mut self,
        request: &BuildSandbox,
        plan: &Plan<'_>,
        children: &mut Children<'_>,
    ) -> Result<Pid> {
        let caller = plan.callers.get(&request.caller).ok_or("the config names no such caller")?;
        if children.inits.len() >= MAX_SANDBOXES {
            return Err(format!("the box is already running {MAX_SANDBOXES} sandboxes").into());
        }
        if caller.kind == Kind::Agent && !std::mem::take(&mut self.agent_may_start) {
            return Err("the agent is started only once, by `bulkhead run`".into());
        }
        let table = if caller.kind.is_shared() { None } else { caller.table };
        if let Some(table) = table {
            table.recheck()?;
        }
        let mut sandbox = plan.sandbox(caller, &self.reserved);
        if plan.python_joins_shell() {
            let shell = children.inits.iter().find(|(_, init)| init.caller == SHELL);
            sandbox.processes = match (caller.name.as_str(), shell) {
                (SHELL, _) => Processes::Shared,
                (PYTHON, Some((shell, _))) => Processes::Joins(*shell),
                _ => Processes::Own,
            };
        }
        let shares_processes = sandbox.processes != Processes::Own;
        // A tool can enter its caller's folder, even if it can see nothing there.
        let cwd = text::path(&request.cwd);
        if caller.kind == Kind::Tool
            && cwd.is_absolute()
            && !cwd.components().any(|part| part == Component::ParentDir)
        {
            sandbox.folders.insert(cwd.into());
        }

        let (checkpoint, channel) = Channel::pair()?;
        let (setup_out, setup_in) = Channel::pair()?;
        let diagnostics = children.get(Service::SHELL)?.diagnostics.try_clone()?;
        let alias = plan.context.inside(ALIAS);
        let launch = Launch {
            program: Path::new(&alias),
            argv: vec![
                INIT_NAME.into(),
                if caller.name == PYTHON { PYTHONS_INIT } else { &request.caller }.into(),
                request.id.to_string().into(),
            ],
            env: &[],
            stdio: [channel.as_fd(), setup_in.as_fd(), diagnostics.as_fd()],
            ignored_signals: 0,
        };
        let trace_descendants = table.is_none_or(|table| caller.kind != Kind::Tool || table.trace);
        let single_job = !caller.kind.is_shared();
        let leaves_denials = caller.name == PYTHON;
        // Nobody reads this channel before the exec, so a set-up too large for it must fail and not wait.
        setup_out.set_send_timeout(Some(std::time::Duration::from_millis(1)))?;
        let fail = |reason: String| {
            let reason = format!("the sandbox of {} cannot be built: {reason}", request.caller);
            // The checkpoint reports a closed channel too.
            let _ = channel.send(&FromInit { body: Some(from_init::Body::Failed(reason)) });
        };
        let events = self.enforcer.memory_events();
        let surroundings = plan.surroundings(caller, &sandbox);
        let ahead_names =
            if sandbox.reports_displacements { plan.ahead_names() } else { Vec::new() };
        let confined = |setup: InitSetup| {
            let setup = InitSetup {
                ahead_names,
                trace_descendants,
                single_job,
                shares_processes,
                leaves_denials,
                surroundings: surroundings.clone(),
                untraced: plan.context.host.is_portable(),
                ..self.enforcer.add_limits_to(setup)
            };
            if setup_out.send_with(&setup, events.as_ref().map(AsFd::as_fd).as_slice()).is_err() {
                fail("it has too many grants".into());
            }
        };
        let forked = || {
            // The child is about to wait on the view, and only the loss of these could free it if the
            // supervisor were killed meanwhile.
            children.services.clear();
            if caller.name == PYTHON && !shares_processes && !plan.context.host.is_portable() {
                number_pids_apart();
            }
        };
        let init = self
            .enclosure
            .spawn(&sandbox, &launch, forked, confined, |error| fail(error.to_string()));
        let init = self.enforcer.watch(init)?;
        if sandbox.reports_displacements {
            children.ahead.add_sandbox(init);
        }
        let caller = request.caller.clone();
        let restarts = children.get(Service::SHELL)?.restarts();
        children
            .inits
            .insert(init, Init { caller, id: request.id, setup: setup_out, checkpoint, restarts });
        Ok(init)
    }
}

/// Makes a Python sandbox that has pids of its own number them from a different range. A command line mixes the shell's processes with
/// Python's, and a pid that one wrote down must not be taken for one of the other's. This is best effort, since a
/// kernel may lack the setting.
fn number_pids_apart() {
    let most = std::fs::read_to_string("/proc/sys/kernel/pid_max").ok();
    if let Some(most) = most.and_then(|most| most.trim().parse::<u32>().ok()) {
        let _ = std::fs::write("/proc/sys/kernel/ns_last_pid", (most / 2).to_string());
    }
}
