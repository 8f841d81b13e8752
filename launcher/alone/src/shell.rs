//! `bulkhead-shell`. It becomes three processes: this one stands in for the command as `bulkhead shell`
//! does, one child is the checkpoint, and the other traces the command as a sandbox's init would.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use bulkhead_checkpoint::proto::{InitSetup, ShellSetup, setup};
use bulkhead_checkpoint::{Channel, text};
use bulkhead_launcher::alone::{Part, StandalonePlan, await_helpers, run_shell};
use bulkhead_sandbox::Service;
use bulkhead_sandbox::linux::{JobRules, keep_children_traced, sys};
use clap::Parser;
use rustix::event::PollFlags;
use rustix::process::{self, WaitOptions};
use rustix::stdio::{dup2_stdin, dup2_stdout};

use crate::attendant::{Attendant, Signals, Start};
use crate::{BoxOptions, Result, Serve, helper, place, say};

/// Bulkhead's shell checkpoint: has each program that a command starts decided
///
/// Started by hand, it runs bash with your variables in the current folder, and exits as that does. It
/// needs `bulkhead-decider` with the same config, and refuses every program while that is absent. The
/// checkpoint confines itself. The command is NOT confined: its files and its network are not decided.
#[derive(Parser)]
#[command(name = "bulkhead-shell", version)]
struct Options {
    #[command(flatten)]
    of_box: BoxOptions,
    /// Run this command, and not an interactive shell
    #[arg(short = 'c', value_name = "CMD", allow_hyphen_values = true)]
    command: Option<OsString>,
}

pub fn main(serve: Serve) -> ExitCode {
    crate::main(Service::Shell, serve, |options: Options| run(&options, serve))
}

fn run(options: &Options, serve: Serve) -> Result<ExitCode> {
    let (config, operator) = place::load(&options.of_box)?;
    let (service, outfit) = (Service::Shell, StandalonePlan::new(&config, &operator)?);
    let folder = std::env::current_dir().map_err(|error| {
        format!("cannot use the current folder: {error}\n  fix: change to one that exists")
    })?;
    let env = std::env::vars_os().map(|(name, value)| [name, value].map(text::bytes).join(&b'='));
    let Part { setup, sandbox } = outfit.shell()?;
    let setup = ShellSetup { workspace: text::bytes(folder), env: env.collect(), ..setup };
    place::enter(&config, &outfit)?;

    let tracer = fork_tracer(&outfit)?;
    let (door, client) = place::private_listener()?;
    let mut client = Some(client);
    let checkpoint = helper::fork(|parent| {
        drop(client.take());
        let start = || -> Result<Attendant> {
            let null = File::options().read(true).write(true).open("/dev/null")?;
            step_aside(&null, &null)?;
            let unused = || -> Result<OwnedFd> { Ok(place::private_listener()?.0) };
            let descriptors = vec![unused()?, door, unused()?];
            let (name, setup) = (service.name().into(), setup::Service::Shell(setup));
            let start = Start { service, name, setup, descriptors, sandbox, serve };
            Attendant::start(&config, &outfit, Signals::hold()?, start)
        };
        let Some(mut attendant) = helper::report(&parent, start()) else { return };
        let until = [(parent.as_fd(), PollFlags::IN)];
        if let Err(error) = attendant.hand_over(tracer).and_then(|()| attendant.attend(&[], &until))
        {
            say(service, &format!("error: {error}"));
        }
    })?;
    helper::confirm(&checkpoint)?;
    say(service, "the command is NOT confined: only the programs that it starts are decided");
    let client = client.ok_or("the connection to the checkpoint was lost")?;
    Ok(run_shell(client, options.command.as_deref(), || {
        let leftovers = await_helpers();
        for warning in leftovers.warnings {
            say(service, &format!("warning: {warning}"));
        }
        // The checkpoint ends with this link, the tracer with the checkpoint, and all that is left
        // of the command with the tracer.
        drop(checkpoint);
        while rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty())).is_ok() {}
        leftovers.failure
    }))
}

/// Gives the checkpoint's link to it.
fn fork_tracer(outfit: &StandalonePlan<'_>) -> Result<Channel> {
    let (launcher, greeting) = Channel::pair()?;
    let rules = JobRules::that_allow_all(outfit.landlock());
    launcher.send(&InitSetup { trace_descendants: true, ..rules })?;
    helper::fork(|checkpoint| {
        let prepare = || -> Result<()> {
            step_aside(&checkpoint, &greeting)?;
            // A tracer that ignores SIGCHLD, as this program's caller may, is told of no stop.
            sys::reset_signals(1 << (libc::SIGPIPE - 1));
            process::set_child_subreaper(Some(process::getpid()))?;
            Ok(keep_children_traced()?)
        };
        match prepare() {
            Ok(()) => drop(bulkhead_alias::trace_jobs()),
            Err(error) => say(Service::Shell, &format!("error: cannot trace the command: {error}")),
        }
    })
}

/// Leaves the terminal's keys, and the ends of the caller's pipes, to the command.
fn step_aside(input: impl AsFd, output: impl AsFd) -> Result<()> {
    process::setsid()?;
    Ok(dup2_stdin(input).and_then(|()| dup2_stdout(output))?)
}
