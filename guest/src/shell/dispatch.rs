//! Routes each command's name to [`crate::command`].
//!
//! bashkit has no one place where a name is looked up, so there are four ways here:
//!
//! - Each word of a script's text is registered as a name beforehand. bashkit then makes no search of its own.
//! - A computed name that bashkit finds no file for comes to the resolver.
//! - When bashkit reads a file in order to run it, it is given a `#!` line that names [`FOUND`].
//! - `bash` and `sh` are its own, so they are given a script that calls [`NAMED`].
//!
//! bashkit is left no utility, and cannot start a program. So a name that slipped by could at worst
//! be read as a script, as `source` would read it.

use std::borrow::Cow;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use bashkit::hooks::{HookAction, ToolEvent};
use bashkit::{Builtin, BuiltinRegistry, CommandResolver, DirEntry, Metadata};
use bulkhead_proto::lock;
use bulkhead_proto::v1::file_reply::Attributes;
use rustix::fs::FileType;

use super::bridge::{External, Naming};
use super::builtins::NAMED;
use super::rewrite::{self, ScriptFacts};
use super::steps::{PROCESS, STEP};
use super::{Shell, refusals, scan, traps};
use crate::escape;
use crate::files::kind;
use crate::job::Process;
use crate::view::{Overlay, Pending, descriptor};

pub const FOUND: &str = "bulkhead-found";
/// With a name after it, this path runs bashkit's own builtin, whatever has that name here.
pub const BUNDLED: &str = "/dev/bulkhead/";

#[rustfmt::skip]
const BUILTINS: &[&str] = &[
    ".", ":", "[", "alias", "bg", "bind", "break", "builtin", "caller", "cd", "command", "compgen",
    "complete", "compopt", "continue", "declare", "dirs", "disown", "echo", "enable", "eval", "exec",
    "exit", "export", "false", "fc", "fg", "getopts", "hash", "history", "jobs", "kill", "let",
    "local", "mapfile", "popd", "printf", "pushd", "pwd", "read", "readarray", "readonly", "return",
    "set", "shift", "shopt", "source", "test", "times", "trap", "true", "type", "typeset", "ulimit",
    "umask", "unalias", "unset", "wait",
];

pub fn is_builtin(name: &str) -> bool {
    BUILTINS.contains(&name)
}

/// Keeps bashkit's registry of command names up to date, and adjusts the arguments of builtins.
pub struct CommandNames {
    shell: Weak<Shell>,
    process: Arc<Process>,
    pub registry: BuiltinRegistry,
    /// What the scripts have defined. Their functions are never registered.
    known: Mutex<ScriptFacts>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Whether the last file examined is executable. bashkit reads one only to run or source it.
    is_executable: bool,
    /// A script is about to be read by `source`.
    is_sourcing: bool,
    /// The names that are out of the registry while `type` runs, which would call them builtins.
    hidden: Vec<String>,
}

impl CommandNames {
    pub fn new(shell: Weak<Shell>, process: Arc<Process>, registry: BuiltinRegistry) -> Self {
        let names =
            Self { shell, process, registry, known: Mutex::default(), state: Mutex::default() };
        for name in &names.process.embedded.names {
            names.register(name);
        }
        names
    }

    fn register(&self, name: &str) {
        let is_taken = is_builtin(name)
            || name.starts_with(BUNDLED)
            || matches!(name, "bash" | "sh")
            || lock(&self.known).functions.contains(name);
        if !is_taken && self.registry.lookup(name).is_none() {
            self.registry.insert(name, self.external(name));
        }
    }

    pub fn external(&self, name: &str) -> Arc<dyn Builtin> {
        Arc::new(External { shell: self.shell.clone(), naming: Naming::Own(name.to_owned()) })
    }

    /// Registers the names in a script that is about to run, and returns the script rewritten.
    pub fn prepare(&self, text: &str) -> String {
        scan::words(text).for_each(|word| self.register(word));
        let mut known = lock(&self.known);
        let rewritten = scan::rewrite_script(text, &mut known);
        for name in known.functions.iter().filter(|name| !is_builtin(name)) {
            self.registry.remove(name);
        }
        rewritten
    }

    pub fn prepare_handler(&self, text: &str, is_for_errors: bool) -> String {
        let rewritten = self.prepare(text);
        let rewritten = if is_for_errors { rewrite::once(&rewritten) } else { rewritten };
        lock(&self.known).originals.handler(text, &rewritten)
    }

    /// Shows the functions and traps in a builtin's output as they were typed.
    pub fn as_typed<'a>(&self, listed: &'a str) -> Cow<'a, str> {
        lock(&self.known).originals.restore(listed)
    }

    /// Runs before each builtin, and may change its arguments.
    pub fn before_builtin(&self, mut event: ToolEvent) -> HookAction<ToolEvent> {
        let Some(shell) = self.shell.upgrade() else { return HookAction::Continue(event) };
        if let Some((what, instead)) = refusals::of_builtin(&shell, &event.name, &event.args) {
            shell.refuse(what, instead);
            return HookAction::Cancel(String::new());
        }
        let process = lock(&shell.processes).latest;
        let is_sourcing = matches!(event.name.as_str(), "source" | ".");
        let fresh = State { is_sourcing, ..State::default() };
        let hidden = std::mem::replace(&mut *lock(&self.state), fresh).hidden;
        hidden.iter().for_each(|name| self.register(name));

        let mut operands = event.args.iter().filter(|word| !word.starts_with('-'));
        let mut options = event.args.iter().take_while(|word| word.starts_with('-'));
        match event.name.as_str() {
            "eval" => {
                let words = event.args.strip_prefix(&["--".to_owned()]).unwrap_or(&event.args);
                let text = words.join(" ");
                let stored = lock(&self.known).originals.stored(&text);
                event.args = vec![stored.unwrap_or_else(|| self.prepare(&text))];
            }
            "bash" | "sh" => {
                let script =
                    format!("{PROCESS}={process} SHLVL=$((SHLVL-1)) {NAMED} \"$0\" \"$@\"");
                let call = ["-c", &script, &event.name];
                event.args.splice(..0, call.map(str::to_owned));
            }
            "source" | "." => {
                if let Some(file) = event.args.iter_mut().find(|word| *word != "--")
                    && let Some(number) = descriptor(file)
                    && shell.stream(process, number).is_ok()
                {
                    *file = format!("{STEP}/source/{process}/{number}");
                }
            }
            // To bashkit, the shell is process 1.
            "kill" => {
                let own = shell.pid.to_string();
                event.args.iter_mut().filter(|word| **word == own).for_each(|it| *it = "1".into());
            }
            "printf" => {
                let format = if event.args.first().is_some_and(|it| it == "-v") { 2 } else { 0 };
                let format = event.args.iter_mut().skip(format).find(|word| *word != "--");
                if let Some(word) = format {
                    *word = scan::escape_high_bytes(word, "");
                }
            }
            "echo" if options.any(|word| word.contains('e')) => {
                event.args.iter_mut().for_each(|word| *word = scan::escape_high_bytes(word, "0"));
            }
            "exit" => traps::exiting(&shell, &event.args),
            "type" | "hash" => self.hide(operands),
            "command" if options.any(|word| word.contains(['v', 'V'])) => self.hide(operands),
            "command" => {
                let at = event.args.iter().position(|word| !word.starts_with('-'));
                if let Some(at) = at
                    && operands.next().is_some_and(|name| !is_builtin(name))
                {
                    event.args.insert(at, NAMED.into());
                }
            }
            "builtin" => self.hide(operands.take(1)),
            "exec" => {
                event.args = [vec![NAMED.into()], exec_arguments(&shell, &event.args)].concat()
            }
            _ => {}
        }
        HookAction::Continue(event)
    }

    fn hide<'a>(&self, names: impl Iterator<Item = &'a String>) {
        for name in names {
            let is_external = !is_builtin(name) && !self.process.embedded.contains(name);
            if is_external && self.registry.remove(name).is_some() {
                lock(&self.state).hidden.push(name.clone());
            }
        }
    }
}

/// Returns the command that `exec` runs with these arguments.
pub fn exec_arguments(shell: &Shell, args: &[String]) -> Vec<String> {
    let words: Vec<&str> = args.iter().map(String::as_str).collect();
    let words = match &words[..] {
        // Claude Code runs its own binary under these names, to search. The embedded utilities take
        // its place.
        ["-a", "rg", _, rest @ ..] => [&["rg"], rest].concat(),
        ["-a", "ugrep", _, rest @ ..] => {
            let is_shared = |word: &&str| {
                !matches!(
                    *word,
                    "-G" | "-J1"
                        | "-Y"
                        | "--directories=read"
                        | "--encoding=UTF-8"
                        | "--hidden"
                        | "--ignore-files"
                )
            };
            ["grep"].into_iter().chain(rest.iter().copied().filter(is_shared)).collect()
        }
        ["-a", "bfs", _, rest @ ..] => {
            let rest = rest.strip_prefix(&["-S", "dfs"]).unwrap_or(rest);
            [&["find"], rest.strip_prefix(&["-regextype", "findutils-default"]).unwrap_or(rest)]
                .concat()
        }
        ["-c", rest @ ..] => [&["env", "-i"], rest].concat(),
        ["--", rest @ ..] => rest.to_vec(),
        [option, ..] if option.starts_with('-') => {
            shell.refuse(&format!("the option {option} of exec"), "Leave it out.");
            return Vec::new();
        }
        rest => rest.to_vec(),
    };
    words.into_iter().map(str::to_owned).collect()
}

impl CommandResolver for CommandNames {
    fn resolve(&self, name: &str) -> Option<Arc<dyn Builtin>> {
        Some(self.external(name))
    }
}

/// Intercepts bashkit's reads of a file that it is about to run or source.
pub struct Dispatch(pub Arc<CommandNames>);

impl Overlay for Dispatch {
    fn stat(&self, path: &Path) -> Option<Metadata> {
        lock(&self.0.state).is_executable = false;
        path.starts_with(BUNDLED).then(|| Metadata { mode: 0o555, ..Metadata::default() })
    }

    fn observed(&self, found: &Attributes) {
        lock(&self.0.state).is_executable =
            found.mode & 0o111 != 0 && kind(found) == FileType::RegularFile;
    }

    fn listed(&self, entries: &[DirEntry]) -> io::Result<()> {
        if lock(&self.0.known).descends
            && let Some((what, instead)) = refusals::of_listing(entries)
            && let Some(shell) = self.0.shell.upgrade().filter(|shell| !shell.is_utility)
        {
            shell.refuse(what, instead);
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(())
    }

    fn step<'a>(&self, path: &'a Path, content: &'a [u8]) -> Option<Pending<'a>> {
        let path = path.strip_prefix(STEP).ok()?.to_str()?;
        Some(Box::pin(self.0.shell.upgrade()?.step(path, content)))
    }

    fn read(&self, path: &Path) -> Option<io::Result<Vec<u8>>> {
        if !self.0.shell.upgrade()?.runs_files && !path.starts_with(BUNDLED) {
            return None;
        }
        if let Ok(name) = path.strip_prefix(BUNDLED) {
            return Some(Ok(format!("#!/bin/sh\n# bashkit builtin: {}\n", name.display()).into()));
        }
        let mut state = lock(&self.0.state);
        if std::mem::take(&mut state.is_executable) && !state.is_sourcing {
            return Some(Ok(format!("#!/{FOUND}\n").into()));
        }
        if !state.is_sourcing {
            return None;
        }
        let read = self.0.shell.upgrade()?.job.files().read(&escape::path(path));
        // `source` tries each folder of `PATH`.
        state.is_sourcing = read.is_err();
        Some(read.map(|bytes| self.0.prepare(&escape::encode(&bytes)).into()))
    }
}
