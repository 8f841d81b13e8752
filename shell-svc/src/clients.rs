//! Serves the aliases and the operator: one connection for each job.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_bus::proto::job_status::Status;
use bulkhead_bus::proto::{Attach, Lineage, ShellSetup, Signal, StartJob, attach};
use bulkhead_bus::{Link, LinkError, VERSION};

use crate::job::{self, Command, Job, Place};
use crate::{Checkpoint, tools};

/// Commands running at once, for each door.
const MAX_CLIENTS: usize = 512;
/// How long a client has to say what it wants, and to take an answer.
const PATIENCE: Duration = Duration::from_secs(10);
const SEND_PATIENCE: Duration = Duration::from_millis(250);

/// The listener that a client came through says who it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Door {
    Alias,
    Operator,
}

pub(crate) fn accept(checkpoint: &Arc<Checkpoint>, listener: &UnixListener, door: Door) {
    // Each client's thread holds a reference, so the count is the number of clients and one.
    let seats = Arc::new(());
    for stream in listener.incoming() {
        let Ok(client) = stream.map(Link::from).map(Arc::new) else {
            // Out of descriptors: let some clients finish.
            std::thread::sleep(SEND_PATIENCE);
            continue;
        };
        if Arc::strong_count(&seats) > MAX_CLIENTS {
            job::send(
                &client,
                Status::Failed(format!("the box is already running {MAX_CLIENTS} commands")),
                &[],
            );
            continue;
        }
        let (checkpoint, seat) = (Arc::clone(checkpoint), Arc::clone(&seats));
        let served = crate::spawn("client", move || {
            if let Err(error) = serve(&checkpoint, &client, door) {
                tracing::debug!(%error, "closing a client's connection");
            }
            client.close();
            drop(seat);
        });
        if let Err(error) = served {
            tracing::error!(%error, "a client was turned away");
        }
    }
}

fn serve(checkpoint: &Arc<Checkpoint>, client: &Arc<Link>, door: Door) -> Result<(), LinkError> {
    client.set_send_timeout(Some(SEND_PATIENCE))?;
    client.set_receive_timeout(Some(PATIENCE))?;
    let (request, descriptors) = client.receive_with::<Attach>()?;
    client.set_receive_timeout(None)?;
    let command = match admit(checkpoint, &request, &descriptors, door) {
        Ok(command) => command,
        Err(reason) => {
            job::send(client, Status::Failed(reason.into()), &[]);
            return Ok(());
        }
    };

    let Command { place, program, argv, cwd, under_spawn, submitted, awaited } = command;
    let job = Arc::new(Job::new(Arc::clone(client), submitted.in_trace_of(&request.env), awaited));
    let start = StartJob {
        job: 0,
        program,
        argv,
        env: environment(&checkpoint.setup, &place, door, request.env, &cwd),
        // Not the workspace: a command meant for a deleted folder must not act on other files.
        cwd: if cwd.ends_with(b" (deleted)") { vec![cwd, b"/".into()] } else { vec![cwd] },
        inheritance: request.inheritance,
        lineage: Some(Lineage { under_spawn, starting: true, in_shebang: false }),
    };
    let running = match checkpoint.start_job(&place, Arc::clone(&job), start, descriptors) {
        Ok(running) => running,
        Err(reason) => {
            job.finish(checkpoint, Status::Failed(reason));
            // The status may still be on its way, so the client closes first.
            return client.receive::<Signal>().map(drop);
        }
    };
    loop {
        match client.receive::<Signal>() {
            Ok(signal) => running.signal(signal.number),
            Err(error) => {
                // The client was killed in the job's place. This does nothing once the job has ended.
                running.signal(libc::SIGKILL);
                return Err(error);
            }
        }
    }
}

fn admit(
    checkpoint: &Checkpoint,
    request: &Attach,
    descriptors: &[OwnedFd],
    door: Door,
) -> Result<Command, &'static str> {
    if request.version != VERSION {
        return Err("the running box is of another release; stop it first");
    }
    let numbers = request.inheritance.as_ref().map(|inheritance| &inheritance.descriptors);
    if numbers.is_none_or(|numbers| {
        numbers.len() != descriptors.len() || numbers.iter().any(|number| *number < 0)
    }) {
        return Err("the request's descriptors do not match their numbers");
    }
    let setup = &checkpoint.setup;
    let (place, program, argv) = match (&request.command, door) {
        (Some(attach::Command::Ticket(ticket)), Door::Alias) => {
            return checkpoint
                .tickets
                .redeem(ticket)
                .ok_or("the command's ticket is unknown or has expired");
        }
        (Some(attach::Command::Agent(args)), Door::Operator) => {
            let agent = setup.agent.as_ref().ok_or("this box was started without its agent")?;
            (Place::Agent, &agent.program, [agent.argv.as_slice(), &args.words].concat())
        }
        (Some(attach::Command::Shell(args)), Door::Operator) => {
            (Place::Shell, &setup.bash, [&[b"bash".to_vec()], args.words.as_slice()].concat())
        }
        _ => return Err("this connection may not ask for that"),
    };
    Ok(Command {
        place,
        program: program.clone(),
        submitted: job::Submitted::new(&argv),
        argv,
        cwd: setup.workspace.clone(),
        under_spawn: false,
        awaited: Vec::new(),
    })
}

fn environment(
    setup: &ShellSetup,
    place: &Place,
    door: Door,
    sent: Vec<Vec<u8>>,
    cwd: &[u8],
) -> Vec<Vec<u8>> {
    match (place, door) {
        (Place::Tool(name), _) => tools::environment(setup, name, &sent, cwd),
        (_, Door::Alias) => sent,
        (_, Door::Operator) => tools::with_defaults(setup.env.clone(), sent),
    }
}
