//! A decider with a folder of its own, and the asks to put to it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::{
    Ask, Cause, Decide, DeciderSetup, FileInput, FileOperation, HttpInput, Role, decider_setup,
    reply, request,
};
use tempfile::TempDir;

use crate::Result;
use crate::embedded::Embedded;

const HOME: &str = "/home/user";
/// The asks in one request, while history is filled.
const BATCH: usize = 500;

pub struct TestBox {
    pub decider: Embedded,
    setup: DeciderSetup,
    pub folder: TempDir,
}

impl TestBox {
    pub fn new(policy: &str) -> Result<Self> {
        // Beside the program, because /tmp may be in memory, where a sync costs nothing.
        let program = std::env::current_exe()?;
        let folder = tempfile::tempdir_in(program.parent().ok_or("the program has no folder")?)?;
        let path = folder.path().to_string_lossy();
        let endpoint = |role: Role| decider_setup::Endpoint { role: role.into(), path: "".into() };
        let label = |name: &str, pattern: &str| decider_setup::Label {
            git_objects: Vec::new(),
            name: name.into(),
            patterns: vec![format!("{HOME}/project/{pattern}")],
        };
        let setup = DeciderSetup {
            endpoints: [Role::Files, Role::Egress].map(endpoint).into(),
            policy: Some(decider_setup::Policy { text: policy.into(), ..Default::default() }),
            home: HOME.into(),
            box_id: "bench".into(),
            run_id: "bench".into(),
            history_folder: path.to_string(),
            log_folder: path.to_string(),
            labels: vec![label("git", ".git/**"), label("sensitive", "customers/**")],
            fields: vec!["amount".into()],
            ..DeciderSetup::default()
        };
        Ok(Self { decider: Embedded::open(&setup)?, setup, folder })
    }

    /// Also gives the time that the start took.
    pub fn restart(self) -> Result<(Self, Duration)> {
        let Self { decider, setup, folder } = self;
        decider.close()?;
        let setup = DeciderSetup { has_history: true, ..setup };
        let start = Instant::now();
        let decider = Embedded::open(&setup)?;
        Ok((Self { decider, setup, folder }, start.elapsed()))
    }

    /// Gives the time until the reply. Each ask must be permitted, or each forbidden by a rule.
    pub fn decide(&self, asks: Vec<Ask>, permits: bool) -> Result<Duration> {
        let is_http = matches!(asks.first(), Some(Ask { input: Some(Input::Http(_)), .. }));
        let role = if is_http { Role::Egress } else { Role::Files };
        let count = asks.len();
        let body = request::Body::Decide(Decide { asks });
        let (sender, replies) = mpsc::sync_channel(1);
        let start = Instant::now();
        self.decider.serve(role, body, move |reply| drop(sender.send(reply)));
        let reply = replies.recv()?;
        let time = start.elapsed();
        let cause = if permits { Cause::Permitted } else { Cause::Forbidden };
        match reply {
            reply::Body::Verdicts(reply)
                if reply.verdicts.len() == count
                    && reply.verdicts.iter().all(|verdict| verdict.cause() == cause) =>
            {
                Ok(time)
            }
            other => Err(format!("expected {cause:?}, and got {other:?}").into()),
        }
    }

    /// Has `count` asks permitted.
    pub fn fill(&self, count: usize, ask: impl Fn(usize) -> Ask) -> Result<()> {
        (0..count).step_by(BATCH).try_for_each(|first| {
            self.decide((first..count.min(first + BATCH)).map(&ask).collect(), true).map(drop)
        })
    }

    pub fn close(self) -> Result<()> {
        self.decider.close()
    }
}

pub fn read(number: usize) -> Ask {
    file(FileOperation::ReadContent, &source(number))
}

pub fn write(number: usize) -> Ask {
    file(FileOperation::WriteContent, &source(number))
}

pub fn delete(number: usize) -> Ask {
    file(FileOperation::RemoveFile, &source(number))
}

pub fn file(operation: FileOperation, name: &str) -> Ask {
    let path = format!("{HOME}/project/{name}");
    let operation = operation.into();
    ask(Input::File(FileInput { path, operation, ..FileInput::default() }))
}

pub fn upload(body_bytes: u64) -> Ask {
    ask(Input::Http(HttpInput {
        model: None,
        host: "api.example.com".into(),
        port: 443,
        method: "POST".into(),
        path: "/v1/files".into(),
        body_bytes,
        intercepted: true,
        ..HttpInput::default()
    }))
}

fn source(number: usize) -> String {
    format!("src/module{}/file{number}.rs", number % 50)
}

fn ask(input: Input) -> Ask {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let id = format!("bench-{}", NEXT.fetch_add(1, Relaxed));
    Ask { id, caller: "shell".into(), input: Some(input), ..Ask::default() }
}
