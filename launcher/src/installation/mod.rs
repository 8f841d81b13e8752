//! The verbs that are about Bulkhead on this host, and not about a box.

mod doctor;
mod manual;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{Command, Subcommand};
use clap_complete::Shell;

use crate::Result;

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Check that this host can run a box, and print the fix for whatever it lacks
    Doctor {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print a script that completes this command line in your shell
    Completions {
        /// The shell that will read it
        shell: Shell,
    },
    /// Print the manual page, for `man -l -`
    Man,
}

impl Verb {
    pub fn run(self, mut command_line: Command) -> Result<ExitCode> {
        match self {
            Self::Doctor { json } => return doctor::run(json),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command_line, "bulkhead", &mut script);
                print(&script)?;
            }
            Self::Man => print(manual::page(command_line)?.as_bytes())?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A reader that has seen enough, as `head` has, is no error.
pub(crate) fn print(bytes: &[u8]) -> io::Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}
