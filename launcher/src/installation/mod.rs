//! The verbs that are about Bulkhead on this machine, and not about a box.

use std::io::Write;
use std::process::ExitCode;

use clap::{Command, Subcommand};
use clap_complete::Shell;

use crate::Result;

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Print a script that completes this command line in your shell
    Completions { shell: Shell },
}

impl Verb {
    pub fn run(self, mut command_line: Command) -> Result<ExitCode> {
        match self {
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command_line, "bulkhead", &mut script);
                std::io::stdout().write_all(&script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
