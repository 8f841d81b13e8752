//! What a process last began to run, and whether anyone would read of its failure.

use std::path::PathBuf;

use bulkhead_proto::programs::SHELLS;
use bulkhead_proto::text::{self, as_text};
use bulkhead_proto::v1::Exec;

use crate::stderr;

/// Of a longer command line, only the words that fit are kept.
const MAX_COMMAND_BYTES: usize = 64 << 10;

pub(super) struct Command {
    pub program: String,
    pub args: Vec<String>,
    pub cwd: PathBuf,
}

/// One for each thread.
#[derive(Default)]
pub(crate) struct Watched {
    /// It is `None` until the first exec, and for a probe.
    pub(super) command: Option<Command>,
    errors: Errors,
}

/// Where a process's errors go.
#[derive(Clone, Default)]
enum Errors {
    /// Wherever they go next, they are read: the process is a job's first, or a shell, which pipes them on for a reader.
    #[default]
    Read,
    /// They are read as long as they go to this file. A program that takes its child's errors is only probing.
    ReadAt(PathBuf),
    Lost,
}

impl Watched {
    pub fn for_a_child(&self) -> Self {
        Self { command: None, errors: self.errors.clone() }
    }

    /// A process that has ended has no descriptors, so this cannot wait until it has failed.
    pub fn note(&mut self, exec: &Exec) {
        self.command = None;
        let stderr = stderr::of(exec.pid).filter(|stderr| match &self.errors {
            Errors::Read => !stderr::is_null(stderr),
            Errors::ReadAt(file) => stderr == file,
            Errors::Lost => false,
        });
        let (Some(stderr), Some((program, args))) = (stderr, exec.argv.split_first()) else {
            self.errors = Errors::Lost;
            return;
        };
        let program = as_text(text::path(program).file_name().unwrap_or_default());
        self.errors =
            if SHELLS.contains(&&*program) { Errors::Read } else { Errors::ReadAt(stderr) };
        let mut bytes = 0;
        let fitting = args.iter().take_while(|word| {
            bytes += size_of::<String>() + word.len();
            bytes <= MAX_COMMAND_BYTES
        });
        let args = fitting.map(|word| as_text(text::path(word))).collect();
        self.command = Some(Command { program, args, cwd: text::path(&exec.cwd).into() });
    }
}
