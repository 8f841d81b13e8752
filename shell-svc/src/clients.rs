//! Serves the aliases and the operator: one connection for each job.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_checkpoint::proto::job_status::Status;
use bulkhead_checkpoint::proto::{
    Attach, Custody, Lineage, McpConnection, ShellSetup, StartJob, attach,
};
use bulkhead_checkpoint::{Channel, ChannelError, VERSION, service};

use crate::admission::Admission;
use crate::job::{self, COULD_NOT_START, Command, Job, Place};
use crate::mcp::Broker;
use crate::waiter::Waiter;
use crate::waiting::WaitCallback;
use crate::{Checkpoint, calls, python, tools};

/// Commands running at once, for each listener.
const MAX_CLIENTS: usize = 512;
/// How long a client has to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const SEND_TIMEOUT: Duration = Duration::from_millis(250);

/// The listener that a client came through says who it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ClientKind {
    Alias,
    /// Under the portable engine, the shell's own sandbox.
    Interpreter,
    Operator,
}

pub(crate) fn accept(
    checkpoint: &Arc<Checkpoint>,
    listener: &UnixListener,
    client_kind: ClientKind,
) {
    let refusal = format!("the box is already running {MAX_CLIENTS} commands");
    let turn_away = |client: &Channel| job::send(client, Status::Failed(refusal.clone()), &[]);
    let checkpoint = Arc::clone(checkpoint);
    service::accept(listener, MAX_CLIENTS, turn_away, move |client| {
        let client = Arc::new(client);
        let served = serve(&checkpoint, &client, client_kind);
        client.close();
        served
    });
}

/// Reads one client's request, starts its job, and passes its signals on until it disconnects.
fn serve(
    checkpoint: &Arc<Checkpoint>,
    client: &Arc<Channel>,
    client_kind: ClientKind,
) -> Result<(), ChannelError> {
    client.set_send_timeout(Some(SEND_TIMEOUT))?;
    client.set_receive_timeout(Some(REQUEST_TIMEOUT))?;
    let (request, mut descriptors) = client.receive_with::<Attach>()?;
    client.set_receive_timeout(None)?;
    let waiting = |notice: Option<&str>| checkpoint.still_wants(client, notice);
    let command = match admit(checkpoint, &request, &descriptors, client_kind, &waiting) {
        Admission::Start(command) => *command,
        Admission::RunIt(awaited) => {
            return calls::supervise_embedded(checkpoint, client, awaited, descriptors);
        }
        Admission::Closed(status) => {
            job::send(client, status, &[]);
            return Ok(());
        }
    };
    if client_kind == ClientKind::Interpreter {
        job::send(client, Status::Started(true), &[]);
    }

    let Command {
        place,
        program,
        argv,
        cwd,
        under_spawn,
        step,
        submitted,
        awaited,
        search_path,
        process_name,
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
    let waiter = Waiter { client: Arc::clone(client), broker };
    let mut env = environment(&checkpoint.setup, &place, client_kind, request.env, &cwd);
    let cwd = match &checkpoint.setup.portable {
        Some(portable) => {
            calls::prepare_environment(&checkpoint.setup, portable, &place, &mut env, cwd)
        }
        None => {
            if let Some(folder) = &search_path {
                python::search_first(&mut env, folder);
            }
            cwd
        }
    };
    let mcp = waiter.broker.as_ref().map(|broker| broker.connection.clone());
    let start = StartJob {
        job: 0,
        process_name,
        program,
        argv,
        env,
        cwd: vec![cwd],
        inheritance: Some(inheritance),
        lineage: Some(Lineage { under_spawn, step, starting: true, ..Lineage::default() }),
        custody: Some(Custody { traceparent, awaited: awaited.clone(), mcp }),
    };
    let job = Arc::new(Job::new(waiter.status_channel(), submitted, awaited));
    let passed: Vec<_> = descriptors.iter().map(AsFd::as_fd).chain(waiter.descriptors()).collect();
    let started = checkpoint.start_job(&place, Arc::clone(&job), start, &passed);
    drop(descriptors);
    // The status of a job that failed may still be on its way, so the client closes first.
    let running =
        started.map_err(|error| job.finish(checkpoint, Status::Failed(error.to_string()))).ok();
    waiter.wait_for_client(checkpoint, running.as_ref());
    Ok(())
}

/// Checks that this kind of client may make the request, and decides it if that has not been done.
fn admit(
    checkpoint: &Checkpoint,
    request: &Attach,
    descriptors: &[OwnedFd],
    client_kind: ClientKind,
    waiting: WaitCallback<'_>,
) -> Admission {
    let failed = |reason: &str| Admission::Closed(Status::Failed(reason.into()));
    if request.version != VERSION {
        return failed("the running box is of another release; stop it first");
    }
    let numbers = request.inheritance.as_ref().map(|inheritance| &inheritance.descriptors);
    if numbers.is_none_or(|numbers| {
        numbers.len() != descriptors.len() || numbers.iter().any(|number| *number < 0)
    }) {
        return failed("the request's descriptors do not match their numbers");
    }
    let setup = &checkpoint.setup;
    let (place, program, argv) = match (&request.command, client_kind) {
        (Some(attach::Command::Ticket(ticket)), ClientKind::Alias) => {
            return checkpoint.redeem(ticket);
        }
        (Some(attach::Command::Call(call)), ClientKind::Alias | ClientKind::Interpreter) => {
            let place = if client_kind == ClientKind::Alias { Place::Agent } else { Place::Shell };
            return checkpoint.rule_on_call(&place, call, &request.env, waiting);
        }
        (Some(attach::Command::Agent(args)), ClientKind::Operator) => {
            let Some(agent) = &setup.agent else {
                return failed("this box was started without its agent");
            };
            (Place::Agent, &agent.program, [agent.argv.as_slice(), &args.words].concat())
        }
        (Some(attach::Command::Shell(args)), ClientKind::Operator) => {
            (Place::Shell, &setup.bash, [&[b"bash".to_vec()], args.words.as_slice()].concat())
        }
        _ => return failed("this connection may not ask for that"),
    };
    let command = Command::new(place, program.clone(), argv, setup.workspace.clone());
    match (&setup.portable, &command.place) {
        (Some(_), Place::Agent) => checkpoint.rule_on_agent(command, waiting),
        _ => Admission::Start(command.into()),
    }
}

fn environment(
    setup: &ShellSetup,
    place: &Place,
    client_kind: ClientKind,
    sent: Vec<Vec<u8>>,
    cwd: &[u8],
) -> Vec<Vec<u8>> {
    match (place, client_kind) {
        (Place::Tool(name), _) => {
            tools::environment(setup.tools.iter().find(|tool| tool.name == *name), &sent, cwd)
        }
        (Place::Mcp(server), _) => {
            let mut tables = setup.mcp_servers.iter().filter_map(|server| server.process.as_ref());
            tools::environment(tables.find(|table| table.name == *server), &[], cwd)
        }
        (_, ClientKind::Alias | ClientKind::Interpreter) => with_granted(setup, sent),
        (_, ClientKind::Operator) => {
            with_granted(setup, tools::with_defaults(setup.env.clone(), sent))
        }
    }
}

/// Applies the operator's grants of variables. A value that the caller has set itself stays.
fn with_granted(setup: &ShellSetup, mut env: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let granted = bulkhead_checkpoint::read_granted(&setup.granted_file);
    env.retain(|entry| !granted.withdrawn.contains(entry));
    tools::with_defaults(env, granted.variables)
}
