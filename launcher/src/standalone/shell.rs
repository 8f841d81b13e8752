//! Runs a standalone `bulkhead-shell`. This process stands in for the command, as `bulkhead shell` does. One
//! child supervises the checkpoint, and the other traces the command as a sandbox's init would.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use bulkhead_proto::v1::{InitSetup, ShellSetup, setup};
use bulkhead_proto::{Channel, text};
use bulkhead_sandbox::linux::{JobRules, keep_children_traced, sys};
use bulkhead_service_spec::Service;
use clap::Parser;
use rustix::process::{self, Pid, WaitOptions};
use rustix::stdio::{dup2_stdin, dup2_stdout};

use super::helper;
use super::run_dir::{self, ConfigOption};
use super::supervise::{Standalone, StopSignals, say};
use crate::Result;
use crate::job::run_shell;
use crate::plan::standalone::{ServicePlan, StandalonePlan};
use crate::supervisor::await_helpers;
use crate::supervisor::single::SingleService;

/// Bulkhead's shell checkpoint: has each program that a command starts decided
///
/// Started by hand, it runs bash with your variables in the current folder, and exits as that does. It
/// needs `bulkhead-decider` with the same config, and refuses every program while that is absent. The
/// checkpoint confines itself. The command is NOT confined: its files and its network are not decided.
#[derive(Parser)]
#[command(name = "bulkhead-shell", version)]
pub(super) struct Options {
    #[command(flatten)]
    config: ConfigOption,
    /// Run this command, and not an interactive shell
    #[arg(short = 'c', value_name = "CMD", allow_hyphen_values = true)]
    command: Option<OsString>,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let (config, host_env) = run_dir::load(&options.config)?;
    let service = Service::SHELL;
    let plan = StandalonePlan::new(&config, &host_env)?;
    let folder = std::env::current_dir().map_err(|error| {
        format!("cannot use the current folder: {error}\n  fix: change to one that exists")
    })?;
    let env = std::env::vars_os().map(|(name, value)| [name, value].map(text::bytes).join(&b'='));
    let ServicePlan { setup, sandbox } = plan.shell()?;
    let setup = ShellSetup { workspace: text::bytes(folder), env: env.collect(), ..setup };
    run_dir::enter(&config, &plan)?;

    let (tracer_pid, tracer) = fork_tracer(&plan)?;
    let (listener, client) = run_dir::private_listener()?;
    let mut client = Some(client);
    // The tracer ends when its channel closes, so only the child keeps that.
    let checkpoint = helper::fork(|parent| {
        drop(client.take());
        let start = || -> Result<Standalone<'_>> {
            let null = File::options().read(true).write(true).open("/dev/null")?;
            detach(&null, &null)?;
            let unused = || -> Result<OwnedFd> { Ok(run_dir::private_listener()?.0) };
            let descriptors = vec![unused()?, listener, unused()?];
            let setup = setup::Service::Shell(setup);
            let single = SingleService { service, sandbox, setup, descriptors };
            let mut standalone = Standalone::start(&plan, single, StopSignals::block()?)?;
            standalone.supervisor.tracer = Some(tracer);
            standalone.announce("", &[])?;
            Ok(standalone)
        };
        if let Some(standalone) = helper::report(&parent, start())
            && let Err(error) = standalone.serve(&[parent.as_fd()])
        {
            say(service, &format!("error: {error}"));
        }
    })?;
    helper::confirm(&checkpoint)?;
    say(service, "the command is NOT confined: only the programs that it starts are decided");
    let client = client.ok_or("the connection to the checkpoint was lost")?;
    Ok(run_shell(client, options.command.as_deref(), None, || {
        let leftovers = await_helpers(tracer_pid);
        for warning in leftovers.warnings {
            say(service, &format!("warning: {warning}"));
        }
        // The checkpoint ends with this channel, the tracer with the checkpoint, and all that is left
        // of the command with the tracer.
        drop(checkpoint);
        while rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty())).is_ok() {}
        leftovers.failure
    }))
}

/// Returns the tracer's pid, and the checkpoint's channel to it.
fn fork_tracer(plan: &StandalonePlan<'_>) -> Result<(Pid, Channel)> {
    let (launcher, greeting) = Channel::pair()?;
    let rules = JobRules::that_allow_all(plan.landlock);
    launcher.send(&InitSetup { trace_descendants: true, ..rules })?;
    helper::fork_with_pid(|checkpoint| {
        let prepare = || -> Result<()> {
            detach(&checkpoint, &greeting)?;
            // A tracer that ignores SIGCHLD, as this program's caller may, is told of no stop.
            sys::reset_signals(1 << (libc::SIGPIPE - 1));
            process::set_child_subreaper(Some(process::getpid()))?;
            Ok(keep_children_traced()?)
        };
        match prepare() {
            Ok(()) => drop(bulkhead_alias::trace_jobs()),
            Err(error) => say(Service::SHELL, &format!("error: cannot trace the command: {error}")),
        }
    })
}

/// Starts a new session with other standard streams, so that only the command gets the terminal's
/// signals and holds the caller's pipes.
fn detach(input: impl AsFd, output: impl AsFd) -> Result<()> {
    process::setsid()?;
    Ok(dup2_stdin(input).and_then(|()| dup2_stdout(output))?)
}
