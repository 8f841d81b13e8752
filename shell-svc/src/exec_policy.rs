//! Decides an exec: run it where it is, run it in another sandbox, or refuse it.

use bulkhead_checkpoint::proto::exec_ruling::Ruling;
use bulkhead_checkpoint::proto::shell_setup::{Agent, McpServer, Tool};
use bulkhead_checkpoint::proto::to_python::Run;
use bulkhead_checkpoint::proto::{Ask, Cause, CommandInput, Exec, ExecRuling, Floor, Lineage, ask};
use bulkhead_checkpoint::{Permit, read_granted, subcommand, text};

use crate::error::{HandOverError, Refusal};
use crate::job::{COULD_NOT_START, Command, Place, Submitted};
use crate::naming::{self, Program, lies_in};
use crate::tickets::DelegatedCommand;
use crate::tools::{self, Match};
use crate::waiting::WaitCallback;
use crate::{Checkpoint, mcp};

/// The log holds no argument after this many.
const LOGGED_ARGS: usize = 64;
const NO_TOOL: &str =
    "runs in no tool: no `[tool.<name>] command` matches this program and its leading arguments";

/// One exec, with all that a ruling depends on.
pub(crate) struct ExecRequest<'a> {
    pub checkpoint: &'a Checkpoint,
    pub place: &'a Place,
    pub submitted: &'a Submitted,
    pub exec: &'a Exec,
    pub lineage: Lineage,
    pub program: Program<'a>,
    pub interpreter: Option<Program<'a>>,
    pub waiting: WaitCallback<'a>,
}

/// What becomes of an exec that is not refused.
pub(crate) enum Placement {
    /// The program runs in the process that made the exec.
    Here {
        lineage: Lineage,
        /// The asks whose outcome is the process's exit status.
        awaited: Vec<String>,
    },
    /// The process becomes an alias, which presents this ticket to start the command in another sandbox.
    HandOver {
        ticket: String,
        /// The command will be in the alias's own process list.
        is_beside: bool,
    },
}

impl Checkpoint {
    pub(crate) fn rule(
        &self,
        (sandbox, place): (u64, &Place),
        submitted: &Submitted,
        exec: &Exec,
        waiting: WaitCallback<'_>,
    ) -> ExecRuling {
        let (program, interpreter) = naming::programs(&self.setup, exec);
        tracing::debug!(caller = place.caller(), program = ?program.name, "ruling on an exec");
        let step = self.note_step(sandbox, place, exec, &program);
        let lineage = Lineage { step, ..exec.lineage.unwrap_or_default() };
        let request = ExecRequest {
            checkpoint: self,
            place,
            submitted,
            exec,
            lineage,
            program,
            interpreter,
            waiting,
        };
        let placement = request.rule();
        let hides_arguments = matches!(placement, Ok(Placement::HandOver { is_beside: true, .. }));
        let is_a_debugger =
            matches!(placement, Ok(Placement::Here { .. })) && request.is_a_debugger();
        let (ruling, awaited) = match placement {
            Ok(Placement::Here { lineage, awaited }) => (Ruling::Run(lineage), awaited),
            Ok(Placement::HandOver { ticket, .. }) => (Ruling::HandOver(ticket), Vec::new()),
            Err(refusal) => (Ruling::Refuse(refusal.to_string()), Vec::new()),
        };
        ExecRuling {
            pid: exec.pid,
            serial: exec.serial,
            awaited,
            ruling: Some(ruling),
            is_a_debugger,
            hides_arguments,
        }
    }
}

impl ExecRequest<'_> {
    fn rule(&self) -> Result<Placement, Refusal> {
        // The first process of a job needs no decision: it is the shell checkpoint's own bash, or a tool that was
        // decided in its caller's sandbox. Only the agent's own command has not been decided yet.
        if self.lineage.starting && *self.place != Place::Agent {
            return Ok(self.run_here(self.lineage.under_spawn, Vec::new()));
        }
        // A tool's children stay with it, and so does the interpreter of a script.
        if !self.lineage.starting && !self.lineage.in_shebang && !self.place.keeps_its_children() {
            if let Some(placement) = self.rule_by_table() {
                return placement;
            }
            if *self.place == Place::Agent && self.program.is_shell() {
                return self.hand_to_shell();
            }
        }
        let is_python = self.goes_to_python();
        // Like the agent's shell, its Python is the entry to a checkpoint, and needs no permit.
        let is_checkpoint = is_python && *self.place == Place::Agent && self.program.standard;
        let permit =
            self.decide(self.ask(&self.program, None, is_checkpoint || self.needs_no_permit()))?;
        // A permit to start the agent must not extend to everything that the agent runs.
        let is_agent = self.lineage.starting || self.lineage.in_shebang;
        let spawned = !self.program.standard
            && permit.verdicts().first().is_some_and(|verdict| verdict.cause() == Cause::Permitted);
        let under_spawn = self.lineage.under_spawn || spawned && !is_agent;
        if is_python {
            self.hand_to_python(under_spawn, awaited(&permit))
        } else {
            Ok(self.run_here(under_spawn, awaited(&permit)))
        }
    }

    /// Hands the exec to its MCP server or tool. Returns `None` if it is neither.
    pub fn rule_by_table(&self) -> Option<Result<Placement, Refusal>> {
        let setup = &self.checkpoint.setup;
        Some(match mcp::find(setup, self.place, self.exec, &self.program).as_slice() {
            [(server, process)] => self.hand_to_server(server, process),
            [] => match tools::find(setup, self.program.file, self.program.args) {
                Match::Table(tool) => self.hand_to_tool(tool),
                Match::OtherArguments => Err(self.refuse(NO_TOOL)),
                Match::NoTable => return None,
            },
            several => {
                let aliases = several.iter().map(|(_, process)| format!("mcp-{}", process.name));
                self.hand_over(Err(HandOverError::AmbiguousServer { aliases: aliases.collect() }))
            }
        })
    }

    /// Whether the operator lets this program trace its children, which init then cannot.
    fn is_a_debugger(&self) -> bool {
        let granted = read_granted(&self.checkpoint.setup.granted_file).debuggers;
        [self.program.name.as_bytes(), &self.exec.executable]
            .iter()
            .any(|name| granted.contains(&naming::base_name(name)))
    }

    fn is_the_agent_starting(&self) -> bool {
        *self.place == Place::Agent && self.lineage.starting || self.lineage.in_agents_shebang
    }

    /// An agent that is written in Python keeps its own sandbox, and so do its worker processes.
    fn goes_to_python(&self) -> bool {
        let is_worker = || {
            let starts_one = |word: &Vec<u8>| word.starts_with(b"from multiprocessing.");
            self.is_the_agents_own(&self.exec.executable) && self.exec.argv.iter().any(starts_one)
        };
        naming::is_python(&self.exec.executable)
            && !self.checkpoint.setup.alone
            && !self.place.keeps_its_children()
            && !self.is_the_agent_starting()
            && !is_worker()
    }

    fn run_here(&self, under_spawn: bool, awaited: Vec<String>) -> Placement {
        let in_shebang = self
            .interpreter
            .as_ref()
            .is_some_and(|interpreter| interpreter.standard && interpreter.name == "env");
        let in_agents_shebang = in_shebang && self.is_the_agent_starting();
        let step = self.lineage.step;
        let lineage = Lineage { under_spawn, starting: false, in_shebang, in_agents_shebang, step };
        Placement::Here { lineage, awaited }
    }

    fn agent(&self) -> Option<&Agent> {
        if *self.place == Place::Agent { self.checkpoint.setup.agent.as_ref() } else { None }
    }

    fn is_the_agents_own(&self, file: &[u8]) -> bool {
        self.agent().is_some_and(|agent| {
            agent.program == file || agent.interpreters.iter().any(|own| own == file)
        })
    }

    fn needs_no_permit(&self) -> bool {
        let file = self.program.file;
        self.lineage.under_spawn
            || self.is_the_agents_own(file)
            || self.agent().is_some_and(|agent| lies_in(file, &agent.exec))
            || self.is_a_wrapper()
    }

    /// Whether the program is a shell script that wraps a standard utility. It needs no permit, which gives nothing
    /// away: a shell could read the same file with `source`, and what the script starts still needs its permits.
    pub fn is_a_wrapper(&self) -> bool {
        self.interpreter.as_ref().is_some_and(Program::is_shell)
            && naming::wraps_a_utility(&self.checkpoint.setup, self.program.file)
    }

    /// Has the Python checkpoint decide the script, and adds its asks to `awaited`. Returns the folder that
    /// goes first in `PYTHONPATH`.
    pub fn ask_python(
        &self,
        args: &[Vec<u8>],
        awaited: &mut Vec<String>,
    ) -> Result<String, Refusal> {
        let run = Run {
            caller: self.place.caller(),
            args: args.into(),
            cwd: self.exec.cwd.clone(),
            traceparent: self.submitted.traceparent.clone(),
        };
        let permitted = self.checkpoint.rule_on_python(run, self.waiting).inspect_err(|_| {
            self.checkpoint.record(std::mem::take(awaited), COULD_NOT_START);
        })?;
        awaited.extend(permitted.awaited);
        Ok(permitted.search_path)
    }

    fn hand_to_python(
        &self,
        under_spawn: bool,
        mut awaited: Vec<String>,
    ) -> Result<Placement, Refusal> {
        let search_path =
            self.ask_python(self.exec.argv.get(1..).unwrap_or_default(), &mut awaited)?;
        let submitted = match self.place {
            Place::Python => return Ok(self.run_here(under_spawn, awaited)),
            Place::Agent => Submitted::new(&self.exec.argv),
            _ => self.submitted.clone(),
        };
        self.hand_over(Ok(Command {
            place: Place::Python,
            // `argv[0]` stays as it is, since Python finds its virtual environment by it.
            program: self.exec.executable.clone(),
            argv: self.exec.argv.clone(),
            cwd: self.exec.cwd.clone(),
            under_spawn,
            step: self.lineage.step,
            submitted,
            awaited,
            search_path: Some(search_path).filter(|folder| !folder.is_empty()),
            process_name: self.exec.typed.clone(),
            client: None,
        }))
    }

    /// What is decided and started is the declared command, whatever the caller typed.
    fn hand_to_server(&self, server: &McpServer, process: &Tool) -> Result<Placement, Refusal> {
        let program = Program {
            name: mcp::program_name(server),
            file: &process.program,
            args: &process.fixed_args,
            standard: false,
        };
        let argv = [std::slice::from_ref(&server.found), &process.fixed_args].concat();
        let submitted = Submitted { text: Submitted::new(&argv).text, ..self.submitted.clone() };
        let ask = ExecRequest {
            submitted: &submitted,
            program: program.clone(),
            interpreter: None,
            ..*self
        }
        .ask(&program, Some(process), self.lineage.under_spawn);
        let command = self.decide_all(vec![ask]).map(|permit| Command {
            place: Place::Mcp(process.name.clone()),
            program: process.program.clone(),
            argv,
            cwd: process.workspace.as_ref().unwrap_or(&self.checkpoint.setup.workspace).clone(),
            under_spawn: true,
            step: 0,
            submitted,
            awaited: awaited(&permit),
            search_path: None,
            process_name: Vec::new(),
            client: Some(self.place.caller()),
        });
        let server = process.name.clone();
        self.hand_over(command.map_err(|refusal| HandOverError::ServerRefused { server, refusal }))
    }

    fn hand_to_shell(&self) -> Result<Placement, Refusal> {
        // Agents write bash, whatever `sh` is on this host.
        let is_sh = self.program.name == "sh";
        let program = if is_sh { &self.checkpoint.setup.bash } else { self.program.file };
        let command = Command::new(
            Place::Shell,
            program.into(),
            self.exec.argv.clone(),
            self.exec.cwd.clone(),
        );
        let Lineage { under_spawn, step, .. } = self.lineage;
        self.hand_over(Ok(Command { under_spawn, step, ..command }))
    }

    fn hand_to_tool(&self, tool: &Tool) -> Result<Placement, Refusal> {
        let permit = self.decide(self.ask(&self.program, Some(tool), self.lineage.under_spawn))?;
        // A program that serves under several names picks by `argv[0]`, so it gets the name that was
        // decided, and not the one that its caller chose.
        let argv0 = std::iter::once(self.program.name.clone().into_bytes());
        self.hand_over(Ok(Command {
            place: Place::Tool(tool.name.clone()),
            program: tool.program.clone(),
            argv: argv0.chain(self.program.args.iter().cloned()).collect(),
            cwd: tools::working_folder(&self.checkpoint.setup, tool, &self.exec.cwd),
            under_spawn: true,
            step: self.lineage.step,
            submitted: self.submitted.clone(),
            // The tool's own status is recorded. Its alias could be made to claim any other.
            awaited: awaited(&permit),
            search_path: None,
            process_name: Vec::new(),
            client: None,
        }))
    }

    /// Issues a ticket, and first records the commands of expired tickets as never started.
    fn hand_over(&self, delegated: DelegatedCommand) -> Result<Placement, Refusal> {
        self.checkpoint.record(self.checkpoint.tickets.expire(), COULD_NOT_START);
        let is_beside = self.checkpoint.setup.python_joins_shell
            && *self.place == Place::Shell
            && delegated.as_ref().is_ok_and(|command| command.place == Place::Python);
        let ticket = self.checkpoint.tickets.issue(delegated).map_err(Refusal::Ticket)?;
        Ok(Placement::HandOver { ticket, is_beside })
    }

    /// Refuses a spawn that has no sandbox to run in.
    pub fn refuse(&self, reason: &str) -> Refusal {
        let mut ask = self.ask(&self.program, Some(&Tool::default()), self.lineage.under_spawn);
        ask.floor = Some(Floor {
            gate: "shell-policy".into(),
            reason: reason.into(),
            before_policy: false,
        });
        // The decider is asked so that the refusal is logged.
        let denial = self.checkpoint.bus.decide(vec![ask]).err();
        Refusal::Denied(denial.map_or_else(|| reason.into(), |denial| denial.text))
    }

    /// Decides the ask. A script's interpreter needs no permit of its own, but a forbid stops it.
    pub fn decide(&self, ask: Ask) -> Result<Permit, Refusal> {
        let interpreter =
            self.interpreter.as_ref().map(|interpreter| self.ask(interpreter, None, true));
        self.decide_all(std::iter::once(ask).chain(interpreter).collect())
    }

    fn decide_all(&self, asks: Vec<Ask>) -> Result<Permit, Refusal> {
        let bus = &self.checkpoint.bus;
        bus.wait(bus.decide_or_hold(asks), self.waiting)
            .map_err(|denial| Refusal::Denied(denial.text))
    }

    /// Builds the ask for a program. A tool's table gives it more authority, so it is a spawn even if it is a standard
    /// utility.
    pub fn ask(&self, program: &Program<'_>, tool: Option<&Tool>, needs_no_permit: bool) -> Ask {
        let args: Vec<String> =
            program.args.iter().map(|word| text::as_text(text::path(word))).collect();
        let expanded = |(index, word): &(usize, &String)| {
            *index < LOGGED_ARGS && !self.submitted.text.contains(word.as_str())
        };
        // A tool is called by the name that was decided, and so is a script.
        let argv0 = if tool.is_none() && self.interpreter.is_none() {
            self.exec.argv.first()
        } else {
            None
        };
        let argv0 =
            argv0.map_or_else(|| program.name.clone(), |word| text::as_text(text::path(word)));
        let input = CommandInput {
            subcommand: subcommand::find(&program.name, &argv0, &args).map(String::from),
            program: program.name.clone(),
            cwd: text::as_text(text::path(&self.exec.cwd)),
            program_path: (!program.standard || tool.is_some())
                .then(|| text::as_text(text::path(program.file))),
            credential_reads: tool.map(|tool| tool.credential_reads.clone()).unwrap_or_default(),
            expanded_args: args
                .iter()
                .enumerate()
                .filter(expanded)
                .map(|(index, _)| index as u32)
                .collect(),
            args,
        };
        Ask {
            caller: self.place.caller(),
            needs_no_permit,
            traceparent: self.submitted.traceparent.clone(),
            input: Some(ask::Input::Command(input)),
            ..Ask::default()
        }
    }
}

/// The ids of the permit's asks whose outcome history wants. That outcome is the exit status.
pub(crate) fn awaited(permit: &Permit) -> Vec<String> {
    permit.awaited().map(String::from).collect()
}
