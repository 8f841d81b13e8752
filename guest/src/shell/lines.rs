//! Runs a script from standard input, or a prompt, one command at a time.
//!
//! bashkit forgets options and traps between scripts, so the loop is itself a script.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bashkit::parser::Parser;
use bashkit::{Builtin, BuiltinContext, Error, ExecResult, Result, async_trait};
use rustix::event::PollFlags;

use super::Shell;
use super::builtins::SimpleBuiltin;
use super::wrapped::ReadExtent;
use crate::escape;
use crate::job::Job;
use crate::poll::{is_ready, write_all};

const NEXT: &str = "bulkhead-next";
const SAVE: &str = "bulkhead-save";
const RESTORE: &str = "bulkhead-restore";
const TEXT: &str = "__bulkhead_text";
const STATUS: &str = "__bulkhead_status";
/// A longer command is parsed again only when the input pauses.
const SHORT_BYTES: usize = 16 << 10;

pub fn script(prompts: bool) -> String {
    let prompt = if prompts { "prompt" } else { "" };
    format!(
        "while {{ {NEXT} {prompt}; }} 2>/dev/null; do eval \"${TEXT}\"; done; exit ${{{STATUS}-0}}"
    )
}

pub fn register(shell: &Arc<Shell>) {
    let registry = &shell.names.registry;
    let weak = || Arc::downgrade(shell);
    registry.insert(NEXT, Arc::new(Next(weak())));
    let save = |_: &Shell, context: BuiltinContext<'_>| {
        context.variables.insert(STATUS.into(), context.args.concat());
        0
    };
    registry.insert(SAVE, Arc::new(SimpleBuiltin(weak(), save)));
    let restore = |_: &Shell, context: BuiltinContext<'_>| {
        context.variables.get(STATUS).and_then(|status| status.parse().ok()).unwrap_or(0)
    };
    registry.insert(RESTORE, Arc::new(SimpleBuiltin(weak(), restore)));
}

/// The loop's condition. It reads a command into the variable `TEXT`, and fails at the end of the
/// input.
struct Next(Weak<Shell>);

#[async_trait]
impl Builtin for Next {
    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let job = self.0.upgrade().ok_or(Error::Cancelled)?.job.clone();
        let prompts = !context.args.is_empty();
        // The last command's output comes before the prompt.
        tokio::task::yield_now().await;
        let read = tokio::task::spawn_blocking(move || read_command(&job, prompts));
        let (text, is_valid) = read.await.map_err(|_| Error::Cancelled)??;
        let status = i32::from(text.is_empty());
        // `eval` itself must succeed, or `set -e` would end a script at `false && true`.
        let restore = format!("{{ {RESTORE} && :; }} 2>/dev/null");
        let save = format!("{{ {SAVE} $?; }} 2>/dev/null");
        let quoted = text.replace('\'', "'\\''");
        let text = if is_valid {
            format!("{restore}; {text}\n{save}")
        } else if prompts {
            format!("{restore}; eval '{quoted}'; {save}")
        } else {
            format!("{restore}; eval '{quoted}'; exit")
        };
        context.variables.insert(TEXT.into(), text);
        Ok(ExecResult::with_code(String::new(), status))
    }
}

/// Returns the next command, and whether it is complete and well formed. The text is empty at the
/// end of the input.
fn read_command(job: &Job, prompts: bool) -> io::Result<(String, bool)> {
    let mut text = String::new();
    loop {
        if prompts {
            write_all(&job.stderr, if text.is_empty() { b"$ " } else { b"> " })?;
        }
        let line = ReadExtent { is_raw: true, ..ReadExtent::default() }.take(job.input())?;
        text.push_str(&escape::encode(&line));
        if line.is_empty() {
            return Ok((text, false));
        }
        let is_continued =
            line.iter().rev().skip(1).take_while(|it| **it == b'\\').count() % 2 == 1;
        let has_more = || is_ready(&*job.stdin, PollFlags::IN, Duration::ZERO);
        if is_continued || (text.len() > SHORT_BYTES && has_more()) {
            continue;
        }
        let parses = |text: &str| Parser::new(text).parse().is_ok();
        if parses(&text) {
            // Only a here-document that is still open can take a stray bracket.
            if !parses(&format!("{text}\n)")) {
                return Ok((text, true));
            }
        } else if prompts && line == b"\n" {
            // At a prompt, a blank line gives up on a command.
            return Ok((text, false));
        }
    }
}
