//! Decides the portable engine's commands. Nothing traces execs there, so an alias or the interpreter asks for each by
//! name.
//!
//! The path that the interpreter gives for a program is not checked. But the file that is decided is the one that is
//! started, and only ever in the sandbox that the config gives that file.

use std::os::fd::OwnedFd;

use bulkhead_checkpoint::programs::{SHELLS, UTILITIES};
use bulkhead_checkpoint::proto::job_status::Status;
use bulkhead_checkpoint::proto::{
    Call, Exec, Lineage, Portable, ProcessEnded, Recorded, ShellSetup,
};
use bulkhead_checkpoint::{Channel, ChannelError, text};

use crate::admission::Admission;
use crate::error::Refusal;
use crate::exec_policy::{ExecRequest, Placement, awaited};
use crate::job::{self, Command, Place, Submitted};
use crate::naming::{self, Program, base_name, lies_in};
use crate::waiting::WaitCallback;
use crate::{Checkpoint, tools};

const PYTHON: &str = "python3";
const NO_SANDBOX: &str = "has no sandbox to run in: under the portable engine, a program of the host needs a \
                          `[tool.<name>]` table or an entry in `agent.filesystem.exec`";

impl Checkpoint {
    pub(crate) fn rule_on_call(
        &self,
        place: &Place,
        call: &Call,
        env: &[Vec<u8>],
        waiting: WaitCallback<'_>,
    ) -> Admission {
        let Some(portable) = &self.setup.portable else {
            return Admission::Closed(Status::NotFound(true));
        };
        let submitted = match place {
            Place::Shell => {
                Submitted { text: call.submitted.as_str().into(), ..Submitted::default() }
            }
            _ => Submitted::new(&call.args),
        };
        let submitted = submitted.in_trace_of(env);
        let exec = as_exec(&self.setup, place, call);
        let program = naming::programs(&self.setup, &exec).0;
        let lineage = Lineage::default();
        let request = ExecRequest {
            checkpoint: self,
            place,
            submitted: &submitted,
            exec: &exec,
            lineage,
            program,
            interpreter: None,
            waiting,
        };
        tracing::debug!(caller = place.caller(), program = ?request.program.name, "ruling on an exec");
        let name = base_name(&call.typed);
        let admission = match (request.rule_by_table(), place) {
            (Some(placement), _) => placement.and_then(|placement| self.admit(placement)),
            (None, Place::Shell) => request.rule_for_interpreter(portable, call, name),
            (None, _) if SHELLS.contains(&name.as_str()) => {
                let command = Command::new(
                    Place::Shell,
                    self.setup.bash.clone(),
                    exec.argv.clone(),
                    exec.cwd.clone(),
                );
                Ok(Admission::Start(command.into()))
            }
            // Like the agent's shell, its Python is the entry to a checkpoint, and needs no permit.
            (None, _) if naming::is_python(&call.typed) => request.embedded(name, true),
            (None, _) => Ok(Admission::Closed(Status::NotFound(true))),
        };
        admission.unwrap_or_else(|refusal| Admission::Closed(Status::Refused(refusal.to_string())))
    }

    /// The agent's own command needs no permit, but a forbid stops it.
    pub(crate) fn rule_on_agent(&self, command: Command, waiting: WaitCallback<'_>) -> Admission {
        let Command { place, program: file, argv, cwd, submitted, .. } = &command;
        let found = argv.first().cloned().unwrap_or_default();
        let exec = Exec {
            typed: found.clone(),
            located: found,
            executable: file.clone(),
            argv: argv.clone(),
            cwd: cwd.clone(),
            ..Exec::default()
        };
        let program = naming::programs(&self.setup, &exec).0;
        let lineage = Lineage::default();
        let request = ExecRequest {
            checkpoint: self,
            place,
            submitted,
            exec: &exec,
            lineage,
            program,
            interpreter: None,
            waiting,
        };
        match request.decide(request.ask(&request.program, None, true)) {
            Ok(permit) => Admission::Start(Command { awaited: awaited(&permit), ..command }.into()),
            Err(refusal) => Admission::Closed(Status::Refused(refusal.to_string())),
        }
    }

    /// The client is waiting for its command, so a ticket is redeemed at once.
    fn admit(&self, placement: Placement) -> Result<Admission, Refusal> {
        match placement {
            Placement::HandOver { ticket, .. } => Ok(self.redeem(&ticket)),
            Placement::Here { .. } => Err(Refusal::NoSandbox),
        }
    }
}

impl ExecRequest<'_> {
    /// Decides a command that the interpreter asks for: one that is built into it, a script that it will
    /// interpret, or a program of the host.
    fn rule_for_interpreter(
        &self,
        portable: &Portable,
        call: &Call,
        name: String,
    ) -> Result<Admission, Refusal> {
        let file = self.program.file;
        let is_plain = text::path(file).is_absolute()
            && !file.split(|byte| *byte == b'/').any(|name| name == b"..");
        let may_run = is_plain && lies_in(file, &portable.exec) && !lies_in(file, &portable.deny);
        if call.embedded && !(may_run && portable.from_host.contains(&name)) {
            return self.embedded(name, false);
        }
        if file.is_empty() {
            return Ok(Admission::Closed(Status::NotFound(true)));
        }
        // A script that has no sandbox of its own is interpreted, as `bash FILE` would be.
        let is_python_script = naming::is_python(call.script_for.as_bytes());
        let is_script = is_python_script || SHELLS.contains(&call.script_for.as_str());
        if !is_script && !may_run {
            return Err(self.refuse(NO_SANDBOX));
        }
        // A virtual environment's Python, for one, goes by the path that it was called by.
        let argv = [std::slice::from_ref(&self.exec.located), &call.args].concat();
        let runner =
            Program { name: call.script_for.clone(), file: &[], args: &argv, standard: true };
        let request = ExecRequest {
            program: self.program.clone(),
            interpreter: is_script.then_some(runner),
            ..*self
        };
        // A wrapper needs no permit only if it is interpreted, since only then is each of its commands decided.
        let needs_no_permit = !may_run && request.is_a_wrapper();
        let mut awaited =
            awaited(&request.decide(request.ask(&request.program, None, needs_no_permit))?);
        if is_python_script || naming::is_python(file) {
            self.ask_python(if is_python_script { &argv } else { &call.args }, &mut awaited)?;
        }
        Ok(match (may_run, is_python_script) {
            (true, _) => self.start(Place::Programs, file, argv, awaited),
            (_, true) => self.start_python(&argv, awaited),
            _ => Admission::RunIt(awaited),
        })
    }

    /// Decides a command that is built into the interpreter. It raises the same action as the host's program of that
    /// name would under the native engine.
    fn embedded(&self, name: String, needs_no_permit: bool) -> Result<Admission, Refusal> {
        let is_python = naming::is_python(name.as_bytes());
        let args = self.program.args;
        let standard = [UTILITIES, SHELLS].iter().any(|names| names.contains(&name.as_str()));
        let usual = format!("/usr/bin/{name}");
        let program = Program { name, file: usual.as_bytes(), args, standard };
        let mut awaited = awaited(&self.decide(self.ask(&program, None, needs_no_permit))?);
        if !is_python {
            return Ok(Admission::RunIt(awaited));
        }
        self.ask_python(args, &mut awaited)?;
        Ok(self.start_python(args, awaited))
    }

    fn start_python(&self, args: &[Vec<u8>], awaited: Vec<String>) -> Admission {
        self.start(
            Place::Python,
            &self.checkpoint.setup.bash,
            [&[PYTHON.into()], args].concat(),
            awaited,
        )
    }

    fn start(
        &self,
        place: Place,
        program: &[u8],
        argv: Vec<Vec<u8>>,
        awaited: Vec<String>,
    ) -> Admission {
        let command = Command::new(place, program.into(), argv, self.exec.cwd.clone());
        Admission::Start(Command { submitted: self.submitted.clone(), awaited, ..command }.into())
    }
}

/// Builds the `Exec` that a tracer would have reported. The program of a `[tool.*]` or MCP table is also matched by
/// name, since its caller may be unable to see the file.
fn as_exec(setup: &ShellSetup, place: &Place, call: &Call) -> Exec {
    let name = base_name(&call.typed);
    let is_bare = !call.typed.contains(&b'/');
    let servers =
        setup.mcp_servers.iter().filter(|server| *place == Place::Shell || server.owns_its_program);
    let servers = servers.filter_map(|server| server.process.as_ref());
    let tools = if *place == Place::Shell { setup.tools.as_slice() } else { &[] };
    let mut tables = tools.iter().chain(servers);
    let is_unseen = call.file.is_empty()
        || text::path(&call.located).starts_with(text::path(&setup.alias_folder));
    let table = tables.find(|table| {
        if is_bare || *place == Place::Agent {
            is_unseen && base_name(&table.found) == name
        } else {
            is_unseen && [&table.found, &table.program].contains(&&call.typed)
        }
    });
    let (located, executable) = match table {
        _ if name.starts_with("mcp-") && is_unseen => {
            (text::bytes(text::path(&setup.alias_folder).join(&name)), Vec::new())
        }
        Some(table) => (table.found.clone(), table.program.clone()),
        None if is_unseen || *place == Place::Agent => Default::default(),
        None => (call.located.clone(), call.file.clone()),
    };
    let argv = [std::slice::from_ref(&call.typed), &call.args].concat();
    Exec {
        typed: call.typed.clone(),
        located,
        executable,
        argv,
        cwd: call.cwd.clone(),
        ..Exec::default()
    }
}

/// Lets the interpreter run a command, and records how that ended.
pub(crate) fn supervise_embedded(
    checkpoint: &Checkpoint,
    interpreter: &Channel,
    awaited: Vec<String>,
    unused: Vec<OwnedFd>,
) -> Result<(), ChannelError> {
    drop(unused);
    job::send(interpreter, Status::RunIt(!awaited.is_empty()), &[]);
    if awaited.is_empty() {
        return Ok(());
    }
    let ended = interpreter.receive::<ProcessEnded>();
    checkpoint.record(awaited, ended.map_or(128 + libc::SIGKILL, |ended| ended.status));
    interpreter.send(&Recorded {})
}

/// Gives a job the variables of its sandbox. Returns the folder that its process starts in.
pub(crate) fn prepare_environment(
    setup: &ShellSetup,
    portable: &Portable,
    place: &Place,
    env: &mut Vec<Vec<u8>>,
    cwd: Vec<u8>,
) -> Vec<u8> {
    let fixed = portable.fixed.iter().filter(|fixed| fixed.caller == place.caller());
    let mut first: Vec<_> = fixed.flat_map(|fixed| fixed.env.clone()).collect();
    let is_interpreter = matches!(place, Place::Shell | Place::Python);
    if is_interpreter {
        first.push([b"BULKHEAD_CWD=", cwd.as_slice()].concat());
    } else if *place == Place::Programs {
        // Its children are the host's programs, and it cannot reach an alias.
        let path = env.iter().find_map(|entry| entry.strip_prefix(b"PATH=")).unwrap_or_default();
        let folders: Vec<_> = path
            .split(|byte| *byte == b':')
            .filter(|folder| *folder != setup.alias_folder)
            .collect();
        first.push([b"PATH=", folders.join(&b':').as_slice()].concat());
    }
    *env = tools::with_defaults(first, std::mem::take(env));
    // The interpreter cannot enter a governed folder.
    if is_interpreter { b"/".into() } else { cwd }
}
