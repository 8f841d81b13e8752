//! Serves the aliases and the operator: one connection for each job.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_bus::proto::job_status::Status;
use bulkhead_bus::proto::{Attach, Custody, Lineage, McpConnection, ShellSetup, StartJob, attach};
use bulkhead_bus::{Link, LinkError, VERSION, service};

use crate::job::{self, COULD_NOT_START, Command, Job, Place};
use crate::mcp::Broker;
use crate::party::Party;
use crate::tickets::Errand;
use crate::{Checkpoint, python, tools};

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
    let refusal = format!("the box is already running {MAX_CLIENTS} commands");
    let turn_away = |client: &Link| job::send(client, Status::Failed(refusal.clone()), &[]);
    let checkpoint = Arc::clone(checkpoint);
    service::accept(listener, MAX_CLIENTS, turn_away, move |client| {
        let client = Arc::new(client);
        let served = serve(&checkpoint, &client, door);
        client.close();
        served
    });
}

fn serve(checkpoint: &Arc<Checkpoint>, client: &Arc<Link>, door: Door) -> Result<(), LinkError> {
    client.set_send_timeout(Some(SEND_PATIENCE))?;
    client.set_receive_timeout(Some(PATIENCE))?;
    let (request, mut descriptors) = client.receive_with::<Attach>()?;
    client.set_receive_timeout(None)?;
    let command = match admit(checkpoint, &request, &descriptors, door) {
        Ok(command) => command,
        Err(reason) => {
            job::send(client, Status::Failed(reason), &[]);
            return Ok(());
        }
    };

    let Command {
        place,
        program,
        argv,
        cwd,
        under_spawn,
        submitted,
        awaited,
        search_path,
        client: caller,
    } = command;
    let submitted = submitted.in_trace_of(&request.env);
    let traceparent = submitted.traceparent.clone();
    let mut inheritance = request.inheritance.unwrap_or_default();
    let mut broker = None;
    if let (Place::Mcp(server), Some(caller)) = (place.clone(), caller) {
        let connection =
            McpConnection { server, caller, traceparent: traceparent.clone(), id: String::new() };
        let interposed = Broker::interpose(connection, &mut inheritance, &mut descriptors);
        broker =
            Some(interposed.inspect_err(|_| checkpoint.record(awaited.clone(), COULD_NOT_START))?);
    }
    let party = Party { client: Arc::clone(client), broker };
    let mut env = environment(&checkpoint.setup, &place, door, request.env, &cwd);
    search_path.iter().for_each(|folder| python::search_first(&mut env, folder));
    let mcp = party.broker.as_ref().map(|broker| broker.connection.clone());
    let start = StartJob {
        job: 0,
        program,
        argv,
        env,
        // Not the workspace: a command meant for a deleted folder must not act on other files.
        cwd: if cwd.ends_with(b" (deleted)") { vec![cwd, b"/".into()] } else { vec![cwd] },
        inheritance: Some(inheritance),
        lineage: Some(Lineage { under_spawn, starting: true, ..Lineage::default() }),
        custody: Some(Custody { traceparent, awaited: awaited.clone(), mcp }),
    };
    let job = Arc::new(Job::new(party.audience(), submitted, awaited));
    let passed: Vec<_> = descriptors.iter().map(AsFd::as_fd).chain(party.descriptors()).collect();
    let started = checkpoint.start_job(&place, Arc::clone(&job), start, &passed);
    drop(descriptors);
    // The status of a job that failed may still be on its way, so the client closes first.
    let running = started.map_err(|reason| job.finish(checkpoint, Status::Failed(reason))).ok();
    party.attend(checkpoint, running.as_ref());
    Ok(())
}

fn admit(checkpoint: &Checkpoint, request: &Attach, descriptors: &[OwnedFd], door: Door) -> Errand {
    if request.version != VERSION {
        return Err("the running box is of another release; stop it first".into());
    }
    let numbers = request.inheritance.as_ref().map(|inheritance| &inheritance.descriptors);
    if numbers.is_none_or(|numbers| {
        numbers.len() != descriptors.len() || numbers.iter().any(|number| *number < 0)
    }) {
        return Err("the request's descriptors do not match their numbers".into());
    }
    let setup = &checkpoint.setup;
    let (place, program, argv) = match (&request.command, door) {
        (Some(attach::Command::Ticket(ticket)), Door::Alias) => {
            return checkpoint
                .tickets
                .redeem(ticket)
                .ok_or("the command's ticket is unknown or has expired")?;
        }
        (Some(attach::Command::Agent(args)), Door::Operator) => {
            let agent = setup.agent.as_ref().ok_or("this box was started without its agent")?;
            (Place::Agent, &agent.program, [agent.argv.as_slice(), &args.words].concat())
        }
        (Some(attach::Command::Shell(args)), Door::Operator) => {
            (Place::Shell, &setup.bash, [&[b"bash".to_vec()], args.words.as_slice()].concat())
        }
        _ => return Err("this connection may not ask for that".into()),
    };
    Ok(Command {
        place,
        program: program.clone(),
        submitted: job::Submitted::new(&argv),
        argv,
        cwd: setup.workspace.clone(),
        under_spawn: false,
        awaited: Vec::new(),
        search_path: None,
        client: None,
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
        (Place::Tool(name), _) => {
            tools::environment(setup.tools.iter().find(|tool| tool.name == *name), &sent, cwd)
        }
        (Place::Mcp(server), _) => {
            let mut tables = setup.mcp_servers.iter().filter_map(|server| server.process.as_ref());
            tools::environment(tables.find(|table| table.name == *server), &[], cwd)
        }
        (_, Door::Alias) => sent,
        (_, Door::Operator) => tools::with_defaults(setup.env.clone(), sent),
    }
}
