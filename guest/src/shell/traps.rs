//! The shell learns from its `EXIT` trap that only background jobs are left, so a script's own
//! handler is put inside the shell's.

use std::sync::{Arc, Weak};

use bashkit::{
    Builtin, BuiltinContext, Error, ExecResult, ExecutionPlan, Result, SubCommand, async_trait,
};
use bulkhead_proto::lock;

use super::Shell;
use super::builtins::SimpleBuiltin;
use super::dispatch::BUNDLED;
use super::steps::process_of;

/// The text that goes before and after the script's own `EXIT` handler.
const OPENING: &str = "{ bulkhead-ending $? $BASH_SUBSHELL && :; } 2>/dev/null; ";
const CLOSING: &str = "\n{ bulkhead-end $BASH_SUBSHELL && :; } 2>/dev/null";

/// The command that a script begins with.
pub const INSTALL: &str = "trap - EXIT";

pub fn register(shell: &Arc<Shell>) {
    let registry = &shell.names.registry;
    let weak = || Arc::downgrade(shell);
    registry.insert("bulkhead-ending", Arc::new(SimpleBuiltin(weak(), ending)));
    registry.insert("bulkhead-end", Arc::new(SimpleBuiltin(weak(), end)));
    registry.insert("trap", Arc::new(Trap(weak())));
}

/// Records the script's status when its `EXIT` trap begins.
fn ending(shell: &Shell, context: BuiltinContext<'_>) -> i32 {
    let doom =
        shell.with(process_of(&context), |process| process.state.doom.take()).unwrap_or(None);
    let status = doom.or(context.args.first().and_then(|status| status.parse().ok()));
    // A subshell may have copied the trap.
    if context.args.get(1).is_some_and(|level| level == "0") {
        *lock(&shell.ending) = status;
        *lock(&shell.forced) = doom;
    } else {
        let _ = shell.with(process_of(&context), |process| process.state.ending = status);
    }
    status.unwrap_or(0)
}

/// Reports that the trap has finished, so that only background jobs are left.
fn end(shell: &Shell, context: BuiltinContext<'_>) -> i32 {
    if context.args == ["0"] {
        lock(&shell.processes).close_feeds();
        shell.ended.send_replace(*lock(&shell.ending));
    }
    // bashkit takes this for the status of a substitution.
    shell.with(process_of(&context), |process| process.state.ending).unwrap_or(None).unwrap_or(0)
}

/// Reports the same for an `exit` in the handler, which skips `CLOSING`.
pub fn exiting(shell: &Shell, args: &[String]) {
    if let Some(status) = *lock(&shell.ending) {
        lock(&shell.processes).close_feeds();
        shell.ended.send_replace(args.first().and_then(|it| it.parse().ok()).or(Some(status)));
    }
}

/// Removes this module's additions from the output of `trap -p`.
pub fn without_own(listed: &str) -> String {
    let bare = format!("trap -- '{OPENING}{CLOSING}' EXIT\n");
    listed.replace(&bare, "").replace(OPENING, "").replace(CLOSING, "")
}

/// Runs bashkit's `trap` with a rewritten handler, and then wraps any new `EXIT` handler.
struct Trap(Weak<Shell>);

#[async_trait]
impl Builtin for Trap {
    async fn execution_plan(&self, context: &BuiltinContext<'_>) -> Result<Option<ExecutionPlan>> {
        let trap = |args: Vec<String>| SubCommand {
            name: format!("{BUNDLED}trap"),
            args,
            stdin: None,
            assignments: Vec::new(),
        };
        let is_exit = |word: &String| word == "0" || word.eq_ignore_ascii_case("exit");
        let shell = self.0.upgrade().ok_or(Error::Cancelled)?;
        let mut args = context.args.to_vec();
        let start = usize::from(args.first().is_some_and(|it| it == "--"));
        if let Some([handler, signals @ ..]) = args.get_mut(start..)
            && !signals.is_empty()
            && !handler.starts_with('-')
            && !handler.bytes().all(|byte| byte.is_ascii_digit())
        {
            let is_for_errors = signals.iter().any(|it| it == "ERR") && !handler.trim().is_empty();
            *handler = shell.names.prepare_handler(handler, is_for_errors);
            shell.with(process_of(context), |process| process.has_trap |= !is_for_errors)?;
        }
        let handler = match args.get(start..).unwrap_or_default() {
            [only] if is_exit(only) => Some(String::new()),
            [handler, signals @ ..] if signals.iter().any(is_exit) => match handler.as_str() {
                "-" => Some(String::new()),
                option if option.starts_with('-') => None,
                text => Some(text.to_owned()),
            },
            _ => None,
        };
        let own = handler.map(|it| trap(vec![format!("{OPENING}{it}{CLOSING}"), "EXIT".into()]));
        let mut commands = vec![trap(args)];
        commands.extend(own);
        Ok(Some(ExecutionPlan::Batch { commands }))
    }

    async fn execute(&self, _: BuiltinContext<'_>) -> Result<ExecResult> {
        Ok(ExecResult::default())
    }
}
