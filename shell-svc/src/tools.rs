//! Which `[tool.*]` table a call belongs to, and what the tool starts with.

use bulkhead_checkpoint::proto::ShellSetup;
use bulkhead_checkpoint::proto::shell_setup::Tool;
use bulkhead_checkpoint::text;

use crate::naming::lies_in;

const MAX_TERM_BYTES: usize = 64;

#[derive(Debug, PartialEq)]
pub(crate) enum Match<'a> {
    NoTable,
    /// Tables name the program, but none has these leading arguments.
    OtherArguments,
    Table(&'a Tool),
}

/// The table whose fixed arguments are the longest prefix of the call's.
pub(crate) fn find<'a>(setup: &'a ShellSetup, program: &[u8], args: &[Vec<u8>]) -> Match<'a> {
    let mut tables = setup.tools.iter().filter(|tool| tool.program == program).peekable();
    if tables.peek().is_none() {
        return Match::NoTable;
    }
    let fitting = tables.filter(|tool| args.starts_with(&tool.fixed_args));
    fitting.max_by_key(|tool| tool.fixed_args.len()).map_or(Match::OtherArguments, Match::Table)
}

/// The tool's own `workspace`, else the caller's `cwd` if the tool can see that, else the agent's workspace.
pub(crate) fn working_folder(setup: &ShellSetup, tool: &Tool, cwd: &[u8]) -> Vec<u8> {
    let kept =
        text::path(cwd).starts_with(text::path(&setup.workspace)) || lies_in(cwd, &tool.folders);
    tool.workspace
        .clone()
        .unwrap_or_else(|| if kept { cwd.into() } else { setup.workspace.clone() })
}

/// The table's environment. Of the caller's, only the name of the terminal gets through.
pub(crate) fn environment(table: Option<&Tool>, inherited: &[Vec<u8>], cwd: &[u8]) -> Vec<Vec<u8>> {
    let table = table.into_iter().flat_map(|tool| tool.env.clone());
    // A name with a slash would let the caller choose a terminfo file.
    let plain = |term: &[u8]| {
        term.len() <= MAX_TERM_BYTES
            && term.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-+._".contains(byte))
    };
    let term =
        inherited.iter().filter(|entry| entry.strip_prefix(b"TERM=").is_some_and(plain)).cloned();
    with_defaults(vec![[b"PWD=", cwd].concat()], table.chain(term))
}

/// Adds each default whose name is not set yet.
pub(crate) fn with_defaults(
    mut env: Vec<Vec<u8>>,
    defaults: impl IntoIterator<Item = Vec<u8>>,
) -> Vec<Vec<u8>> {
    fn name(entry: &[u8]) -> Option<&[u8]> {
        entry.split(|byte| *byte == b'=').next()
    }
    for default in defaults {
        if !env.iter().any(|entry| name(entry) == name(&default)) {
            env.push(default);
        }
    }
    env
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<Vec<u8>> {
        text.split_whitespace().map(Into::into).collect()
    }

    fn setup() -> ShellSetup {
        let tool = |name: &str, fixed| Tool {
            name: name.into(),
            program: "/usr/bin/git".into(),
            fixed_args: words(fixed),
            env: words("PWD=/w A=table"),
            ..Tool::default()
        };
        let tools = vec![tool("add", "remote add"), tool("remote", "remote")];
        ShellSetup { tools, workspace: "/w".into(), ..ShellSetup::default() }
    }

    #[test]
    fn the_longest_fitting_table_wins() {
        let setup = setup();
        let found = |args| find(&setup, b"/usr/bin/git", &words(args));
        assert_eq!(found("remote add origin"), Match::Table(&setup.tools[0]));
        assert_eq!(found("remote -v"), Match::Table(&setup.tools[1]));
        assert_eq!(found("push"), Match::OtherArguments);
        assert_eq!(find(&setup, b"/usr/bin/make", &[]), Match::NoTable);
    }

    #[test]
    fn a_tool_takes_only_a_plain_terminal_name_from_its_caller() {
        let env = |inherited| environment(setup().tools.first(), &words(inherited), b"/w/sub");
        assert_eq!(
            env("A=caller B=caller TERM=xterm-256color"),
            words("PWD=/w/sub A=table TERM=xterm-256color")
        );
        assert_eq!(env("TERM=../../w/evil"), words("PWD=/w/sub A=table"));
    }
}
