//! Which preset a command gets.

use std::path::{Path, PathBuf};

use crate::catalog::{Agent, Library};
use crate::host_files::read_text;

const PYTHON_RUNNERS: [&str; 4] = ["pdm", "poetry", "python", "uv"];
const MANIFESTS: [&str; 2] = ["pyproject.toml", "requirements.txt"];

pub(crate) struct Choice<'a> {
    pub agent: &'a Agent,
    /// Whether only the project's manifest suggests this agent. The command may then be something
    /// else, so it may run without a key.
    pub is_guess: bool,
    /// Whether the operator asked for this preset by name. Otherwise a file that a box can write
    /// may have chosen it.
    pub is_named: bool,
    /// The agent's own source, which may lie outside the project.
    pub script: Option<PathBuf>,
}

pub(crate) fn by_program<'a>(agents: &'a [Agent], program: &Path) -> Option<&'a Agent> {
    agents.iter().find(|agent| agent.programs.iter().any(|name| program.ends_with(name)))
}

/// `named` is what the operator asked for. A name that no preset has, such as `auto`, leaves the choice open.
pub(crate) fn choose<'a>(
    agents: &'a [Agent],
    named: &str,
    command: &[PathBuf],
    workspace: &Path,
) -> Option<Choice<'a>> {
    let program = command.first()?;
    let certain = |agent| Choice { agent, is_guess: false, is_named: false, script: None };
    let of_library = |agent: &'a Agent| {
        let library = agent.python.as_ref()?;
        let name = program
            .file_name()?
            .to_str()?
            .trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let is_python = PYTHON_RUNNERS.contains(&name);
        let mut scripts = command
            .iter()
            .take(if is_python { usize::MAX } else { 1 })
            .filter(|word| word.extension().is_some_and(|end| end == "py"));
        if let Some(script) = scripts
            .next()
            .map(|script| workspace.join(script))
            .filter(|script| imports(script, library))
        {
            return Some(Choice { script: Some(script), ..certain(agent) });
        }
        let declares = |name: &&str| {
            read_text(&workspace.join(name)).is_some_and(|text| text.contains(&library.package))
        };
        (is_python && MANIFESTS.iter().any(declares))
            .then(|| Choice { is_guess: true, ..certain(agent) })
    };
    match agents.iter().find(|agent| agent.name == named) {
        Some(agent) => Some(Choice {
            is_guess: false,
            is_named: true,
            ..of_library(agent).unwrap_or(certain(agent))
        }),
        None => (by_program(agents, program).map(certain))
            .or_else(|| agents.iter().find_map(of_library))
            .or_else(|| agents.last().map(certain)),
    }
}

fn imports(script: &Path, library: &Library) -> bool {
    let is_import = |line: &str| {
        let mut words = line.split([' ', '\t', '.', ',']).filter(|word| !word.is_empty());
        matches!(words.next(), Some("from" | "import")) && words.next() == Some(&library.module)
    };
    read_text(script).is_some_and(|text| text.lines().any(is_import))
}
