//! Notes which of the agent's commands each process belongs to, so that a changed file can be put down to its command.
//!
//! A session, such as the agent or an interactive shell, belongs to no step. Each program that it starts begins one,
//! which that program's descendants inherit, in other sandboxes too. No verdict rests on any of this.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};

use bulkhead_checkpoint::proto::shell_setup::CommandWrapper;
use bulkhead_checkpoint::proto::{Exec, StepNote};
use bulkhead_checkpoint::text;
use prost::Message;

use crate::Checkpoint;
use crate::job::Place;
use crate::naming::Program;

/// The file is kept in memory. This is enough for about a million execs, and later ones go unnoted.
const MAX_FILE_BYTES: u64 = 32 << 20;
const MAX_COMMAND_BYTES: usize = 2000;

pub(crate) struct StepNotes {
    /// Absent if no changes are saved.
    file: Option<File>,
    length: AtomicU64,
}

impl StepNotes {
    pub fn open(path: &str) -> io::Result<Self> {
        if path.is_empty() {
            return Ok(Self { file: None, length: AtomicU64::default() });
        }
        let file = File::options().append(true).create(true).open(path)?;
        Ok(Self { length: file.metadata()?.len().into(), file: Some(file) })
    }

    fn add(&self, note: &StepNote) {
        let bytes = note.encode_length_delimited_to_vec();
        let has_room =
            self.length.fetch_add(bytes.len() as u64, Ordering::Relaxed) < MAX_FILE_BYTES;
        if let Some(mut file) = self.file.as_ref().filter(|_| has_room)
            && let Err(error) = file.write_all(&bytes)
        {
            tracing::warn!(%error, "a command's changes may be put down to another");
        }
    }
}

impl Checkpoint {
    /// Returns the step that the process belongs to from this exec on, or 0 if it is a session.
    pub(crate) fn note_step(
        &self,
        sandbox: u64,
        place: &Place,
        exec: &Exec,
        program: &Program<'_>,
    ) -> u64 {
        let lineage = exec.lineage.unwrap_or_default();
        // The interpreter of a script is the same command as the script.
        if self.step_notes.file.is_none() || lineage.in_shebang {
            return lineage.step;
        }
        // An agent may itself be the child of a starter, and so in a step. Each shell that it starts is still a command.
        let is_the_agents_shell = *place == Place::Agent && program.is_shell();
        let mut note =
            StepNote { sandbox, pid: exec.pid, step: lineage.step, ..StepNote::default() };
        if lineage.step == 0 || is_the_agents_shell {
            // A script's first argument is its interpreter.
            let called = exec.argv.first().filter(|_| exec.script.is_none()).unwrap_or(&exec.typed);
            let name = text::path(called).file_name().unwrap_or_default();
            let args = program.args.iter().map(|word| text::as_text(text::path(word)));
            let words: Vec<_> = [text::as_text(name)].into_iter().chain(args).collect();
            let shell_input = program.is_shell().then(|| ShellInput::of(&words));
            let is_a_server = lineage.starting && matches!(place, Place::Agent | Place::Mcp(_));
            note.is_session = is_a_server || shell_input == Some(ShellInput::Interactive);
            note.step = self.sandboxes.next_number();
            let wrappers = self.setup.agent_utilities.iter().flat_map(|it| &it.command_wrappers);
            let mut command = match shell_input {
                _ if note.is_session => text::as_text(name),
                Some(ShellInput::Script(script)) => unwrapped(script, wrappers),
                _ => shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default(),
            };
            command.truncate(command.floor_char_boundary(MAX_COMMAND_BYTES));
            note.command = Some(command);
        }
        self.step_notes.add(&note);
        if note.is_session { 0 } else { note.step }
    }
}

/// Where a shell gets its commands.
#[derive(Debug, PartialEq)]
enum ShellInput<'a> {
    Interactive,
    /// The argument of `-c`.
    Script(&'a str),
    File,
}

impl<'a> ShellInput<'a> {
    fn of(argv: &'a [String]) -> Self {
        let args = argv.get(1..).unwrap_or_default();
        let (options, operands) =
            args.split_at(args.iter().take_while(|word| word.starts_with('-')).count());
        let has_c = options.iter().any(|option| !option.starts_with("--") && option.contains('c'));
        match operands.first() {
            None => Self::Interactive,
            Some(script) if has_c => Self::Script(script),
            Some(_) => Self::File,
        }
    }
}

fn unwrapped<'a>(script: &str, mut wrappers: impl Iterator<Item = &'a CommandWrapper>) -> String {
    let inner = wrappers.find_map(|CommandWrapper { before, after }| {
        let (_, rest) = script.split_once(before.as_str())?;
        let (wrapped, _) = rest.rsplit_once(after.as_str())?;
        let words: Vec<_> = shlex::Shlex::new(wrapped).collect();
        match ShellInput::of(&words) {
            ShellInput::Script(script) => Some(script.into()),
            // Without a closing text, the opening one alone is too likely in an ordinary script.
            _ => words.into_iter().next().filter(|_| !after.is_empty()),
        }
    });
    inner.unwrap_or_else(|| script.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shells_script_is_found_behind_any_options() {
        let input = |line: &str, expected: ShellInput<'_>| {
            let argv: Vec<_> = line.split(' ').map(String::from).collect();
            assert_eq!(ShellInput::of(&argv), expected, "{line}");
        };
        input("bash -c -l ls", ShellInput::Script("ls"));
        input("bash -lc ls x", ShellInput::Script("ls"));
        input("bash --norc build.sh -c", ShellInput::File);
        input("bash --norc -i", ShellInput::Interactive);
    }

    #[test]
    fn a_wrapper_is_taken_off_even_if_the_command_has_its_text() {
        let wrappers = [CommandWrapper { before: "&& eval ".into(), after: " && pwd".into() }];
        let script = "source s && eval 'a && eval b && pwd' </dev/null && pwd >f";
        assert_eq!(unwrapped(script, wrappers.iter()), "a && eval b && pwd");
        let wrappers = [CommandWrapper { before: "\nexec ".into(), after: String::new() }];
        assert_eq!(unwrapped("A=1\nexec '/bin/sh' -c 'a\nexec b'", wrappers.iter()), "a\nexec b");
        assert_eq!(unwrapped("a && eval b", wrappers.iter()), "a && eval b");
    }
}
