//! A job: one command that a client asked for, and everything that it starts.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use bulkhead_checkpoint::proto::{JobStatus, job_status::Status};
use bulkhead_checkpoint::{Channel, text};

use crate::{Checkpoint, lock};

/// The status recorded for a permitted program that never started.
pub(crate) const COULD_NOT_START: i32 = 126;

/// A command that may be started.
pub(crate) struct Command {
    pub place: Place,
    pub program: Vec<u8>,
    pub argv: Vec<Vec<u8>>,
    pub cwd: Vec<u8>,
    /// Whether it descends from a permitted `shell:spawn`. What it starts then needs no permit.
    pub under_spawn: bool,
    /// The step that it is part of, or 0 if it begins one.
    pub step: u64,
    pub submitted: Submitted,
    /// Asks whose outcome is the job's status.
    pub awaited: Vec<String>,
    /// For Python: what goes first in `PYTHONPATH`.
    pub search_path: Option<String>,
    /// For Python: the path that was typed, after which its process is named.
    pub process_name: Vec<u8>,
    /// For an MCP server: the caller that it serves.
    pub client: Option<String>,
}

impl Command {
    /// Makes a command whose submitted text is its own arguments, and whose status no ask awaits.
    pub fn new(place: Place, program: Vec<u8>, argv: Vec<Vec<u8>>, cwd: Vec<u8>) -> Self {
        let submitted = Submitted::new(&argv);
        Self {
            place,
            program,
            argv,
            cwd,
            under_spawn: false,
            step: 0,
            submitted,
            awaited: Vec::new(),
            search_path: None,
            process_name: Vec::new(),
            client: None,
        }
    }
}

/// The sandbox in which a job runs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Place {
    Agent,
    Shell,
    Python,
    /// Under the portable engine: the agent's `exec` entries, with the agent's grants.
    Programs,
    Tool(String),
    Mcp(String),
}

impl Place {
    pub fn caller(&self) -> String {
        match self {
            Self::Agent => "agent".into(),
            Self::Shell => "shell".into(),
            Self::Python => "python".into(),
            Self::Programs => "programs".into(),
            Self::Tool(name) => format!("tool.{name}"),
            Self::Mcp(name) => format!("mcp.{name}"),
        }
    }

    pub fn of(caller: &str) -> Option<Self> {
        match caller.split_once('.') {
            Some(("tool", name)) => Some(Self::Tool(name.into())),
            Some(("mcp", name)) => Some(Self::Mcp(name.into())),
            _ => [Self::Agent, Self::Shell, Self::Python, Self::Programs]
                .into_iter()
                .find(|place| place.caller() == caller),
        }
    }

    /// Whether all of its jobs run in one sandbox.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Shell | Self::Python | Self::Programs)
    }

    /// Whether the programs that a job starts there are never handed to another sandbox.
    pub fn keeps_its_children(&self) -> bool {
        matches!(self, Self::Tool(_) | Self::Mcp(_))
    }
}

pub(crate) struct Job {
    pub submitted: Submitted,
    /// Present until the job's first process ends.
    pending: Mutex<Option<PendingStatus>>,
}

struct PendingStatus {
    client: Arc<Channel>,
    awaited: Vec<String>,
}

impl Job {
    pub fn new(client: Arc<Channel>, submitted: Submitted, awaited: Vec<String>) -> Self {
        Self { submitted, pending: Mutex::new(Some(PendingStatus { client, awaited })) }
    }

    /// Sends the client a status that does not end the job, such as a stop.
    pub fn inform(&self, status: Status, terminal: &[OwnedFd]) {
        let client = lock(&self.pending).as_ref().map(|pending| Arc::clone(&pending.client));
        if let Some(client) = client {
            send(&client, status, terminal);
        }
    }

    /// Records the status, and only then lets the client see it. Later calls do nothing.
    pub fn finish(&self, checkpoint: &Arc<Checkpoint>, status: Status) {
        let Some(PendingStatus { client, awaited }) = lock(&self.pending).take() else { return };
        if awaited.is_empty() {
            return send(&client, status, &[]);
        }
        let recorded = match status {
            Status::Exited(status) => status,
            Status::Killed(signal) => signal.saturating_add(128),
            _ => COULD_NOT_START,
        };
        let recorder = Arc::clone(checkpoint);
        checkpoint.workers.run(move || {
            recorder.record(awaited, recorded);
            send(&client, status, &[]);
        });
    }
}

pub(crate) fn send(client: &Channel, status: Status, terminal: &[OwnedFd]) {
    if client
        .send_with(
            &JobStatus { status: Some(status) },
            &terminal.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        )
        .is_err()
    {
        // The client's own thread then sees the channel close, and kills the job.
        client.close();
    }
}

/// What the log needs to know of how a command was asked for.
#[derive(Clone, Default)]
pub(crate) struct Submitted {
    /// The command as it was typed. The log holds only those arguments that occur in this text, since any
    /// other came from an expansion and may be a secret.
    pub text: Arc<str>,
    pub traceparent: String,
}

impl Submitted {
    pub fn new(argv: &[Vec<u8>]) -> Self {
        Self {
            text: text::as_text(text::path(&argv.join(&b' '))).into(),
            traceparent: String::new(),
        }
    }

    /// Joins the trace that a client's environment names, if it names one.
    pub fn in_trace_of(mut self, env: &[Vec<u8>]) -> Self {
        const MAX_BYTES: usize = 256;
        let named = env.iter().find_map(|entry| entry.strip_prefix(b"TRACEPARENT="));
        if let Some(value) = named.filter(|value| value.len() <= MAX_BYTES) {
            self.traceparent = String::from_utf8_lossy(value).into();
        }
        self
    }
}
