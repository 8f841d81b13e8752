//! The shell checkpoint: runs commands in real bash or in the portable engine's interpreter, and asks the decider before each program.
//!
//! Trusts the launcher, and what a sandbox's init reports. Does not trust a client: an alias gets
//! only the job that its ticket was issued for. Runs no agent code itself, and sees no project file.

mod admission;
mod calls;
mod clients;
mod error;
mod exec_policy;
mod inits;
mod job;
mod kernel_refusals;
mod mcp;
mod naming;
mod notices;
mod out_of_reach;
mod python;
mod sandboxes;
mod steps;
mod tickets;
mod tools;
mod waiter;
mod waiting;
mod workers;

use std::os::unix::net::UnixListener;
use std::sync::Arc;

use bulkhead_checkpoint::Client;
use bulkhead_checkpoint::lock;
use bulkhead_checkpoint::proto::{ShellSetup, Started, setup};
use bulkhead_checkpoint::service::{self, Launch, ServiceError};

use clients::ClientKind;

struct Checkpoint {
    setup: ShellSetup,
    bus: Client,
    sandboxes: sandboxes::Sandboxes,
    step_notes: steps::StepNotes,
    tickets: tickets::Tickets,
    workers: workers::Workers,
}

pub fn serve(launch: Launch) -> Result<(), ServiceError> {
    let Some(setup::Service::Shell(setup)) = launch.setup.service else {
        return Err("the set-up is for another service".into());
    };
    let mut listeners = launch.descriptors.into_iter().map(UnixListener::from);
    let [Some(aliases), Some(operator), Some(notices), interpreters] =
        std::array::from_fn(|_| listeners.next())
    else {
        return Err("the set-up needs three descriptors".into());
    };
    let checkpoint = Arc::new(Checkpoint {
        step_notes: steps::StepNotes::open(&setup.steps_file)?,
        setup,
        bus: Client::new(&launch.setup.endpoint)?,
        sandboxes: sandboxes::Sandboxes::new(Arc::clone(&launch.control), launch.setup.restarts),
        tickets: tickets::Tickets::default(),
        workers: workers::Workers::default(),
    });
    launch.control.send(&Started::default())?;
    if launch.setup.restarts > 0 {
        checkpoint.adopt_sandboxes()?;
    }
    // The first sandbox is being built meanwhile.
    let connecting = Arc::clone(&checkpoint);
    spawn("connect", move || connecting.bus.connect_ahead())?;
    let probed = Arc::clone(&checkpoint);
    let for_notices = Arc::clone(&checkpoint);
    service::set_probe(move || drop(probed.sandboxes.all()));
    spawn("notices", move || notices::accept(for_notices, &notices))?;
    for (listener, client_kind) in interpreters
        .map(|it| (it, ClientKind::Interpreter))
        .into_iter()
        .chain([(aliases, ClientKind::Alias)])
    {
        let checkpoint = Arc::clone(&checkpoint);
        spawn("accept", move || clients::accept(&checkpoint, &listener, client_kind))?;
    }
    clients::accept(&checkpoint, &operator, ClientKind::Operator);
    Ok(())
}

impl Checkpoint {
    /// Returns once history has the exit status as the outcome of each of these asks.
    fn record(&self, awaited: Vec<String>, status: i32) {
        let (of_python, own) = python::split_asks(awaited);
        self.bus.report_status(own, status);
        self.record_python(of_python, status);
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}
