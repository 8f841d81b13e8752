//! A decider on a simulated disk and clock, and the asks to put to it.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};

use bulkhead_audit_log::{Limits, Writer};
use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::*;
use bulkhead_policy::history::{Clock, History, Store};
use bulkhead_policy::journal::{self, Journal};
use bulkhead_policy::policy::Policy;
use bulkhead_policy::record::Record;
use bulkhead_policy::vocabulary::Vocabulary;
use serde_json::Value as Json;
use tempfile::TempDir;

use crate::audit::{Log, Part};
use crate::decider::Decider;
use crate::tools::Tools;

pub const HOME: &str = "/home/user";
pub const ALLOW_ALL: &str = r#"@id("all") permit (principal, action, resource);"#;
const SECOND: i64 = 1_000_000_000;

/// A disk that loses whatever was not synced when it crashes.
#[derive(Debug, Default)]
pub struct Disk {
    written: Mutex<Vec<u8>>,
    synced: Mutex<Vec<u8>>,
    pub syncs: AtomicUsize,
    pub full: AtomicBool,
    /// A sync waits while this is locked.
    pub stall: Mutex<()>,
}

#[derive(Debug)]
struct Backend(Arc<Disk>);

impl redb::StorageBackend for Backend {
    fn len(&self) -> io::Result<u64> {
        Ok(self.0.written.lock().unwrap().len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        out.copy_from_slice(&self.0.written.lock().unwrap()[offset as usize..][..out.len()]);
        Ok(())
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        let mut written = self.0.written.lock().unwrap();
        let more = vec![0; (length as usize).saturating_sub(written.len())];
        written.extend_from_slice(&more);
        written.truncate(length as usize);
        Ok(())
    }

    fn sync_data(&self) -> io::Result<()> {
        let _turn = self.0.stall.lock().unwrap();
        if self.0.full.load(SeqCst) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.0.syncs.fetch_add(1, SeqCst);
        self.0.synced.lock().unwrap().clone_from(&self.0.written.lock().unwrap());
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.0.written.lock().unwrap()[offset as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct TestClock {
    steady: Arc<AtomicI64>,
    date_offset: Arc<AtomicI64>,
    /// Empty at first, as on a host that does not tell its boots apart.
    pub boot_id: &'static str,
}

impl TestClock {
    pub fn pass(&self, seconds: i64) {
        self.steady.fetch_add(seconds * SECOND, SeqCst);
    }

    pub fn step_date(&self, seconds: i64) {
        self.date_offset.fetch_add(seconds * SECOND, SeqCst);
    }
}

impl Clock for TestClock {
    fn wall(&self) -> i64 {
        1_700_000_000 * SECOND + self.steady() + self.date_offset.load(SeqCst)
    }

    fn steady(&self) -> i64 {
        self.steady.load(SeqCst)
    }

    fn boot_id(&self) -> &str {
        self.boot_id
    }
}

pub struct Fixture {
    pub decider: Arc<Decider>,
    pub disk: Arc<Disk>,
    pub clock: TestClock,
    /// Holds the lists of tools.
    pub folder: Arc<TempDir>,
    pub log: Arc<Log>,
    pub log_full: Arc<AtomicBool>,
    /// The lines of the log, without their stamps.
    log_lines: Arc<Mutex<Vec<u8>>>,
    /// Holds the log and the journal.
    pub log_folder: TempDir,
    /// About events that were not kept, from its start.
    pub warnings: Vec<String>,
}

impl Fixture {
    pub fn new(policy: &str) -> Self {
        Self::with_limits(policy, Limits::default(), journal::Limits::default())
    }

    pub fn with_limits(policy: &str, log: Limits, journal: journal::Limits) -> Self {
        let folder = tempfile::tempdir().unwrap().into();
        Self::start(policy, Arc::default(), TestClock::default(), folder, (log, journal))
    }

    pub fn restart(self, policy: &str) -> Self {
        self.decider.stop().unwrap();
        Self::start(
            policy,
            Arc::clone(&self.disk),
            self.clock.clone(),
            Arc::clone(&self.folder),
            Default::default(),
        )
    }

    /// Starts again from what had been synced, as after a power cut.
    pub fn crash(self, policy: &str) -> Self {
        let image = self.disk.synced.lock().unwrap().clone();
        let disk = Disk { written: image.clone().into(), synced: image.into(), ..Disk::default() };
        Self::start(
            policy,
            Arc::new(disk),
            self.clock.clone(),
            Arc::clone(&self.folder),
            Default::default(),
        )
    }

    fn start(
        policy: &str,
        disk: Arc<Disk>,
        clock: TestClock,
        folder: Arc<TempDir>,
        (log_limits, journal_limits): (Limits, journal::Limits),
    ) -> Self {
        let vocabulary = vocabulary();
        let (policy, _) =
            Policy::load("p.dw", policy, &vocabulary).unwrap_or_else(|text| panic!("{text}"));
        let store = Store::on(Backend(Arc::clone(&disk)));
        let (history, gaps) = History::open(store, &policy, Box::new(clock.clone())).unwrap();
        let (log_full, log_lines) = <(Arc<AtomicBool>, Arc<Mutex<Vec<u8>>>)>::default();
        let full = Arc::clone(&log_full);
        let written = Arc::clone(&log_lines);
        let log_folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::open(log_folder.path(), log_limits).unwrap();
        let log = Log::start(
            "box-1",
            "run-1",
            Record::control("box_started", "box-1", None),
            Some(Journal::new(log_folder.path(), journal_limits)),
            None,
            None,
            move |part| match part {
                Part::Interruption => Ok(()),
                _ if full.load(SeqCst) => Err(io::ErrorKind::StorageFull.into()),
                Part::Reads(reads) => writer.append_reads(reads),
                Part::Lines(lines) => {
                    written.lock().unwrap().extend(lines);
                    writer.append(lines)
                }
            },
        );
        let log = Arc::new(log.unwrap());
        let roles = [Role::Shell, Role::Files, Role::Egress, Role::Python, Role::Mcp, Role::Git];
        let tools = Tools::new(folder.path().into());
        let warnings = policy.source().warnings(&policy.gap_warnings(&gaps));
        let decider = Decider::new(policy, vocabulary, history, tools, Arc::clone(&log), roles);
        decider.register(Role::Egress, "ask").unwrap();
        Self {
            decider: decider.into(),
            disk,
            clock,
            folder,
            log,
            log_full,
            log_lines,
            log_folder,
            warnings,
        }
    }

    /// Returns the warnings about tools.
    pub fn reload(&self, policy: &str) -> Vec<String> {
        self.decider
            .install(
                Policy::load("p.dw", policy, &vocabulary()).unwrap().0,
                Default::default(),
                true,
            )
            .unwrap()
    }

    /// Does not wait for the reply.
    pub fn send(&self, role: Role, body: request::Body) -> mpsc::Receiver<reply::Body> {
        let (sender, reply) = mpsc::channel();
        self.decider.serve(role, body, move |body| sender.send(body).unwrap());
        reply
    }

    pub fn decide(&self, role: Role, asks: Vec<Ask>) -> Vec<Verdict> {
        verdicts(&self.send(role, request::Body::Decide(Decide { asks })))
    }

    /// Asks through the role that may raise it.
    pub fn ask(&self, ask: Ask) -> Verdict {
        self.decide(role_for(&ask), vec![ask]).remove(0)
    }

    pub fn permits(&self, ask: Ask) -> bool {
        self.ask(ask).permits()
    }

    /// Returns whether it was acknowledged.
    pub fn report(&self, role: Role, outcome: Outcome) -> bool {
        let reply = self.send(role, request::Body::Report(Report { outcomes: vec![outcome] }));
        matches!(reply.recv().unwrap(), reply::Body::Recorded(_))
    }

    /// Asks and, like a checkpoint, reports the outcome only if it is awaited.
    pub fn perform(&self, ask: Ask, outcome: Outcome) -> Verdict {
        let role = role_for(&ask);
        let verdict = self.ask(ask);
        if verdict.awaits_outcome {
            assert!(self.report(role, Outcome { id: verdict.id.clone(), ..outcome }));
        }
        verdict
    }

    /// Closes the log and returns its lines.
    pub fn log_lines(&self) -> Vec<Json> {
        self.log.close().unwrap();
        let text = String::from_utf8(self.log_lines.lock().unwrap().clone()).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Closes the log and reads it as `bulkhead log` does.
    pub fn logged(&self) -> Vec<bulkhead_audit_log::Decision> {
        self.log.close().unwrap();
        bulkhead_log_reader::decisions(self.log_folder.path())
            .unwrap()
            .map(Result::unwrap)
            .collect()
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = self.log.close();
    }
}

/// `~/customers` is labelled `sensitive`.
pub fn vocabulary() -> Vocabulary {
    let label = decider_setup::Label {
        git_objects: Vec::new(),
        name: "sensitive".into(),
        patterns: vec![format!("{HOME}/customers/**")],
    };
    let servers = ["docs", "bank", "issue-tracker"].map(String::from);
    Vocabulary::new(HOME, &[label], &["amount".into()]).unwrap().with_servers(&servers).unwrap()
}

/// Loads a policy. Its warnings, or its refusal, are as the operator would see them.
pub fn load(text: &str) -> Result<(Policy, Vec<String>), String> {
    let loaded = Policy::load("p.dw", text, &vocabulary());
    let (policy, warnings) = loaded.map_err(|error| error.to_string())?;
    let warnings = policy.source().warnings(&warnings);
    Ok((policy, warnings))
}

pub fn verdicts(reply: &mpsc::Receiver<reply::Body>) -> Vec<Verdict> {
    match reply.recv().unwrap() {
        reply::Body::Verdicts(reply) => reply.verdicts,
        other => panic!("{other:?}"),
    }
}

/// A test of another plain action than `python:run` names its role itself.
fn role_for(ask: &Ask) -> Role {
    match ask.input.as_ref().unwrap() {
        Input::File(_) => Role::Files,
        Input::Connect(_) | Input::Http(_) => Role::Egress,
        Input::Command(_) => Role::Shell,
        Input::Mcp(_) => Role::Mcp,
        _ => Role::Python,
    }
}

pub fn ask(input: Input) -> Ask {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let id = format!("ask-{}", NEXT.fetch_add(1, SeqCst));
    Ask { id, caller: "shell".into(), input: Some(input), ..Ask::default() }
}

pub fn file_input(operation: FileOperation, path: &str) -> FileInput {
    let path = path.replace('~', HOME);
    FileInput { path, operation: operation.into(), ..FileInput::default() }
}

pub fn file(operation: FileOperation, path: &str) -> Ask {
    ask(Input::File(file_input(operation, path)))
}

pub fn read(path: &str) -> Ask {
    file(FileOperation::ReadContent, path)
}

pub fn write(path: &str) -> Ask {
    file(FileOperation::WriteContent, path)
}

pub fn command_input(words: &[&str]) -> CommandInput {
    CommandInput {
        program: words[0].into(),
        args: words[1..].iter().map(|word| word.to_string()).collect(),
        cwd: format!("{HOME}/app"),
        program_path: Some(format!("/usr/bin/{}", words[0])),
        ..CommandInput::default()
    }
}

pub fn spawn(words: &[&str]) -> Ask {
    ask(Input::Command(command_input(words)))
}

pub fn connect(host: &str, ip: Option<&str>) -> Ask {
    ask(Input::Connect(ConnectInput { host: host.into(), port: 443, ip: ip.map(Into::into) }))
}

pub fn post(host: &str, path: &str, body_bytes: u64) -> Ask {
    let host = host.into();
    let path = path.into();
    let method = "POST".into();
    ask(Input::Http(HttpInput {
        model: None,
        host,
        port: 443,
        method,
        path,
        body_bytes,
        intercepted: true,
        fields: Vec::new(),
    }))
}

pub fn ended(ending: Ending) -> Outcome {
    Outcome { ending: ending.into(), ..Outcome::default() }
}

pub fn status(status: i64) -> Outcome {
    Outcome { status: Some(status), ..ended(Ending::Completed) }
}

pub fn floor(before_policy: bool) -> Option<Floor> {
    Some(Floor { gate: "reach-floor".into(), reason: "is private".into(), before_policy })
}

pub fn permit_all_but(rules: &[String]) -> String {
    format!("{ALLOW_ALL}{}", rules.concat())
}

/// One rule, with `tail` after its scope.
pub fn rule(effect: &str, id: &str, action: &str, tail: &str) -> String {
    format!(
        "@id({id:?}) {effect} (principal, action == Box::Action::{action:?}, resource) {tail};\n"
    )
}
