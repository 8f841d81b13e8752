//! Builtins that the interpreter puts into scripts. A script gains nothing by calling one.

use std::sync::{Arc, Weak};

use bashkit::{
    Builtin, BuiltinContext, Command, CommandContext, CommandStatus, Error, ExecResult,
    ExecutionPlan, Result, SubCommand, async_trait,
};

use super::bridge::{External, Naming, exit};
use super::descriptors::ROOT;
use super::steps::{PID, PROCESS};
use super::{Shell, lines};
use crate::escape::{self, CharacterSplitter};
use crate::job::CHUNK;
use crate::notice::unsupported;

/// Starts every script, and sets its variables.
pub const BEGIN: &str = "bulkhead-begin";
/// Replaces `exec COMMAND`.
pub const EXEC: &str = "bulkhead-exec";
/// Ends the shell, as it cannot do what the first argument says. The second says what to write.
pub const REFUSE: &str = "bulkhead-refuse";
/// Replaces `export -f`.
pub const EXPORT: &str = "bulkhead-export";
/// With a function's name in hexadecimal after it, this variable carries it to a nested shell.
pub const FUNCTION_VARIABLE: &str = "BASH_FUNC_";
/// Copies the job's standard input into a pipeline.
pub const FEED: &str = "bulkhead-feed";
/// Runs the command that its first argument names.
pub const NAMED: &str = "bulkhead-named";

pub fn register(shell: &Arc<Shell>) {
    let registry = &shell.names.registry;
    let weak = || Arc::downgrade(shell);
    registry.insert(BEGIN, Arc::new(SimpleBuiltin(weak(), begin)));
    registry.insert(REFUSE, Arc::new(Refuse(weak())));
    registry.insert(NAMED, Arc::new(External { shell: weak(), naming: Naming::Given }));
    registry.insert(EXEC, Arc::new(External { shell: weak(), naming: Naming::Last }));
    registry.insert(EXPORT, Arc::new(Export));
    registry.insert("caller", Arc::new(SimpleBuiltin(weak(), |shell, _| refuse(shell, "caller"))));
    registry.insert("times", Arc::new(SimpleBuiltin(weak(), |shell, _| refuse(shell, "times"))));
    registry.insert("ulimit", Arc::new(SimpleBuiltin(weak(), |shell, _| refuse(shell, "ulimit"))));
    registry.insert_command(FEED, FeedInput(weak()));
    lines::register(shell);
}

/// Returns the builtin that runs a file which bashkit has found by itself.
pub fn found(shell: &Weak<Shell>) -> Box<dyn Builtin> {
    Box::new(External { shell: shell.clone(), naming: Naming::Found })
}

/// A builtin that prints nothing and never waits.
pub struct SimpleBuiltin(pub Weak<Shell>, pub fn(&Shell, BuiltinContext<'_>) -> i32);

#[async_trait]
impl Builtin for SimpleBuiltin {
    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.0.upgrade().ok_or(Error::Cancelled)?;
        Ok(ExecResult::with_code(String::new(), self.1(&shell, context)))
    }
}

/// Refuses a builtin that bashkit only simulates.
fn refuse(shell: &Shell, name: &str) -> i32 {
    shell.job.failure(name, &unsupported("this builtin"))
}

/// Replaces the variables that bashkit invents with their real values.
fn begin(shell: &Shell, context: BuiltinContext<'_>) -> i32 {
    use rustix::process::{geteuid, getppid, getuid};
    let system = rustix::system::uname();
    let processor = std::env::consts::ARCH;
    let kind = match std::env::consts::OS {
        "macos" => format!("darwin{}", system.release().to_string_lossy()),
        other => format!("{other}-gnu"),
    };
    for (name, value) in [
        ("UID", getuid().as_raw().to_string()),
        ("EUID", geteuid().as_raw().to_string()),
        ("PPID", getppid().map_or(0, |parent| parent.as_raw_pid()).to_string()),
        ("HOSTNAME", escape::encode(system.nodename().to_bytes())),
        ("HOSTTYPE", processor.to_owned()),
        ("MACHTYPE", format!("{processor}-unknown-{kind}")),
        ("OSTYPE", kind),
        ("_UMASK", format!("{:04o}", shell.job.umask)),
    ] {
        if name == "_UMASK" || !context.env.contains_key(name) {
            context.variables.insert(name.into(), value);
        }
    }
    context.variables.insert(PID.into(), shell.pid.to_string());
    context.variables.insert(PROCESS.into(), ROOT.to_string());
    for name in ["HOME", "USER"].into_iter().filter(|name| !context.env.contains_key(*name)) {
        context.variables.remove(name);
    }
    0
}

struct Refuse(Weak<Shell>);

#[async_trait]
impl Builtin for Refuse {
    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.0.upgrade().ok_or(Error::Cancelled)?;
        if let [what, instead] = context.args {
            shell.refuse(what, instead);
        }
        Ok(exit(2))
    }
}

/// Implements `export -f`, since bashkit's own reaches only its own nested shells.
struct Export;

#[async_trait]
impl Builtin for Export {
    async fn execution_plan(&self, context: &BuiltinContext<'_>) -> Result<Option<ExecutionPlan>> {
        let export = |name: &String| {
            let hex = bulkhead_proto::text::hex(name);
            let variable = FUNCTION_VARIABLE.to_owned() + &hex;
            let name = name.replace('\'', "");
            let text = format!("{variable}=$(declare -f '{name}') && export {variable}");
            SubCommand {
                name: "eval".into(),
                args: vec![text],
                stdin: None,
                assignments: Vec::new(),
            }
        };
        Ok(Some(ExecutionPlan::Batch {
            commands: context.args.iter().skip(1).map(export).collect(),
        }))
    }

    async fn execute(&self, _: BuiltinContext<'_>) -> Result<ExecResult> {
        Ok(ExecResult::default())
    }
}

/// Gives the job's standard input to a utility that can stream it.
struct FeedInput(Weak<Shell>);

#[async_trait]
impl Command for FeedInput {
    async fn execute(&self, context: CommandContext<'_>) -> Result<CommandStatus> {
        let shell = self.0.upgrade().ok_or(Error::Cancelled)?;
        let mut splitter = CharacterSplitter::default();
        loop {
            let job = shell.job.clone();
            let read = tokio::task::spawn_blocking(move || {
                let mut chunk = vec![0; CHUNK];
                let length = job.read(&mut chunk)?;
                chunk.truncate(length);
                std::io::Result::Ok(chunk)
            });
            let chunk = read.await.map_err(|_| Error::Cancelled)??;
            context.stdout.write_all(&shell.contents.encode(splitter.next(&chunk))).await?;
            if chunk.is_empty() {
                return Ok(CommandStatus::success());
            }
        }
    }
}
