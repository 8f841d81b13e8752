//! The builtins with which [`super::rewrite`] opens a compound command's files before its body.
//!
//! Each such command is a site, whose state is in variables that begin with the site's name. They
//! are local to a function, so that it may recurse.

use std::io::{self, Seek, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{SystemTime, UNIX_EPOCH};

use bashkit::BuiltinContext;
use bulkhead_proto::lock;

use super::Shell;
use super::bridge::PIPE_VARIABLE;
use super::builtins::SimpleBuiltin;
use crate::escape;
use crate::view::OPENED;

/// Each of these names the builtin that the function of the same name implements.
pub const ENTER: &str = "bulkhead-enter";
pub const HOLD: &str = "bulkhead-hold";
pub const LEAVE: &str = "bulkhead-leave";
pub const PIN: &str = "bulkhead-pin";
pub const STATUS: &str = "bulkhead-status";
/// With a key after it, this path reads as the input that is held under the key.
pub const HELD_INPUT: &str = "/dev/bulkhead/input/";
/// To bashkit, a redirection from here changes nothing.
const UNCHANGED: &str = "/dev/stdin";

/// Makes a new site name. Starting from the time keeps it apart from the sites in a function that another shell has
/// printed.
pub fn fresh_site() -> String {
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        AtomicU64::new(u64::from(now.subsec_nanos()) << 8)
    });
    format!("__bulkhead_{:x}", NEXT.fetch_add(1, Ordering::Relaxed))
}

pub fn register(shell: &Arc<Shell>) {
    let add = |name, run| {
        shell.names.registry.insert(name, Arc::new(SimpleBuiltin(Arc::downgrade(shell), run)));
    };
    add(ENTER, enter);
    add(HOLD, hold);
    add(LEAVE, leave);
    add(PIN, pin);
    add(STATUS, |_, context| status(context.args.first()));
}

fn status(word: Option<&String>) -> i32 {
    word.and_then(|status| status.parse().ok()).unwrap_or(0)
}

/// Saves the input that is in force before the site, for `leave`.
fn enter(_: &Shell, context: BuiltinContext<'_>) -> i32 {
    let site = context.args.concat();
    let was = context.variables.get(PIPE_VARIABLE).cloned().unwrap_or_default();
    context.variables.insert(format!("{site}_was"), was);
    // An input that bashkit is replaying can be hidden only by another of its own.
    let input = if context.stdin.is_some() { HELD_INPUT } else { UNCHANGED };
    context.variables.insert(format!("{site}_in"), input.into());
    0
}

/// Makes its input the one that commands inherit. The copy is a file, so that `head` can seek back
/// over what it has not used.
fn hold(shell: &Shell, context: BuiltinContext<'_>) -> i32 {
    // The target has turned out to be standard input itself.
    let Some(data) = context.stdin else { return 0 };
    let bytes = escape::decode(data.as_bytes());
    let copy = || -> io::Result<_> {
        let mut file = tempfile::tempfile()?;
        file.write_all(&bytes)?;
        file.rewind().map(|()| Arc::new(file))
    };
    let key = lock(&shell.pipes).fresh_key();
    if !bytes.is_empty() {
        match copy() {
            Ok(file) => lock(&shell.pipes).insert(&key, file, None),
            Err(error) => return shell.job.failure("bash", &error),
        }
    }
    let input = context.variables.get_mut(&format!("{}_in", context.args.concat()));
    if let Some(path) = input
        && *path == HELD_INPUT
    {
        path.push_str(&key);
    }
    context.variables.insert(PIPE_VARIABLE.into(), key);
    0
}

/// Restores the input that `enter` saved, and returns the status in its second argument.
fn leave(shell: &Shell, context: BuiltinContext<'_>) -> i32 {
    let site = context.args.first().map_or("", String::as_str);
    let was = context.variables.get(&format!("{site}_was")).filter(|key| !key.is_empty()).cloned();
    let held = match was.clone() {
        Some(key) => context.variables.insert(PIPE_VARIABLE.into(), key),
        None => context.variables.remove(PIPE_VARIABLE),
    };
    if let Some(key) = held.filter(|key| Some(key) != was.as_ref()) {
        lock(&shell.pipes).retire(&key);
    }
    status(context.args.get(1))
}

/// Stores a redirection's target as an absolute path, so that `cd` does not move it. One variable
/// has the path to open, and another the path to write to afterwards.
fn pin(shell: &Shell, context: BuiltinContext<'_>) -> i32 {
    let [variable, target] = context.args else {
        shell.job.print_error("bash: ambiguous redirect");
        return 1;
    };
    shell.umask(&context);
    let file = context.cwd.join(target).to_string_lossy().into_owned();
    let is_device =
        ["/dev/null", "/dev/std", "/dev/fd/", OPENED].iter().any(|it| file.starts_with(it));
    let opened = bashkit::normalize_path(file.as_ref());
    let opened = if is_device { file.clone() } else { format!("{OPENED}{}", opened.display()) };
    context.variables.insert(variable.clone(), opened);
    context.variables.insert(format!("{variable}_file"), file);
    0
}
