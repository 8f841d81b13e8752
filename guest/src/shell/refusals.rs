//! What bashkit would get wrong without a word, and cannot be repaired from outside.

use bashkit::{DirEntry, FsLimits};
use bulkhead_proto::lock;

use super::Shell;
use super::syntax::{Kind, Refusal};
use crate::escape;

/// How many alternatives of a regular expression are compared with each other.
const MAX_CHOICES: usize = 256;

pub const COMPUTED_PATTERN: Refusal = (
    "an unquoted ${…} that is more than a name in the pattern of ${name/pattern/…}",
    "Quote it, or assign it to a variable first.",
);
pub const NESTED_REPLACEMENT: Refusal =
    ("a ${name/…/…} with quotes or braces inside another ${…}", "Assign it to a variable first.");
pub const QUOTED_BACKSLASH: Refusal =
    (r#""\\" in a pattern or replacement of ${…}"#, r"Write \\ without the inner quotes.");
pub const SPECIAL_REPLACEMENT: Refusal = (
    r"& or \\ from a variable in ${name/pattern/$variable}",
    r#"Quote the variable: ${name/pattern/"$variable"}."#,
);

/// Judges a command by its text, which is `typed`.
pub fn of_command(kind: &Kind, typed: &str) -> Option<Refusal> {
    let is_simple = matches!(kind, Kind::Simple(_));
    let first = typed.split([' ', '\t', '\n']).next().unwrap_or_default();
    let runs = |text: &str| text.contains("$(") || text.contains('`');
    Some(match first {
        "coproc" => ("coproc", "Use a pipeline, or a background job and files."),
        "select" if !is_simple => ("select", "Print the menu, and use read."),
        _ if is_simple
            && typed.trim_start_matches("export ").starts_with("PS4='")
            && runs(typed) =>
        {
            ("a command substitution in PS4", "Use only variables there.")
        }
        _ => return None,
    })
}

/// Judges a `${…}` by its text. For any other expansion, that is `$` and the name is in `rest`.
pub fn of_expansion(text: &str, rest: &str) -> Option<Refusal> {
    let name = text.strip_prefix("${").unwrap_or(if text == "$" { rest } else { "" });
    let operation =
        name.trim_start_matches(|it: char| it.is_alphanumeric() || "_[@*]".contains(it));
    let replaces = text != "$" && operation.starts_with('/');
    // This reads the replacement backwards, up to its slash or to a quote that may cover the `&`.
    let replacement = operation.rsplit(['/', '\'', '"']).next().unwrap_or_default();
    Some(if name.starts_with("BASH_COMMAND") {
        ("$BASH_COMMAND", "Use $LINENO.")
    } else if replaces
        && operation.trim_start_matches('/').contains('/')
        && replacement.replace(r"\\", "").replace(r"\&", "").contains('&')
    {
        ("& for the match in ${name/pattern/&}", "Use sed, or write \\& for an ampersand.")
    } else if text != "$" && has_substitution(name) && !gives_a_default(name) {
        (
            "a command substitution in a pattern, offset or subscript of ${…}",
            "Assign it to a variable first.",
        )
    } else if name.ends_with("@P}") && text != "$" {
        ("${name@P}", "Use printf.")
    } else {
        return None;
    })
}

fn has_substitution(text: &str) -> bool {
    text.replace("$((", "").replace("\\`", "").replace("\\$", "").contains("$(")
        || text.replace("\\`", "").contains('`')
}

/// Whether the inside of a `${…}` has one of the operators whose word bashkit expands in full.
fn gives_a_default(inside: &str) -> bool {
    let name = inside.strip_prefix(['!', '@', '*']).unwrap_or(inside);
    let rest = name.trim_start_matches(|it: char| it.is_alphanumeric() || it == '_');
    let (subscript, rest) =
        rest.split_once(']').filter(|_| rest.starts_with('[')).unwrap_or(("", rest));
    !has_substitution(subscript)
        && rest.strip_prefix(':').unwrap_or(rest).starts_with(['-', '=', '+', '?'])
}

/// Judges the regular expression of a `[[`, as it was typed.
pub fn of_regex(typed: &str, reads_matches: bool) -> Option<Refusal> {
    Some(if has_substitution(typed) {
        ("a command substitution in the expression of =~", "Assign it to a variable first.")
    } else if reads_matches && ends_in_a_shorter_choice(typed) {
        ("an alternative of =~ that begins a later one", "Put the longer one first.")
    } else {
        return None;
    })
}

/// bashkit takes the first alternative that matches, and bash the longest. What follows a group,
/// such as `$`, mostly leaves them no choice.
fn ends_in_a_shorter_choice(regex: &str) -> bool {
    let last = regex.trim_end_matches(['?', '*', '+']).trim_end_matches(')');
    let group = last.rsplit('(').next().filter(|it| !it.contains(')')).unwrap_or_default();
    let mut choices = group.split('|').take(MAX_CHOICES);
    while let Some(first) = choices.next() {
        if !first.ends_with(['$', '\\'])
            && choices.clone().any(|later| later != first && later.starts_with(first))
        {
            return true;
        }
    }
    false
}

/// Judges a folder that a pattern has listed. bashkit would take some of its folders for empty.
pub fn of_listing(entries: &[DirEntry]) -> Option<Refusal> {
    let is_closed = |entry: &DirEntry| {
        let kind = entry.metadata.file_type;
        (kind.is_dir() || kind.is_symlink())
            && FsLimits::unlimited().validate_path(entry.name.as_ref()).is_err()
    };
    let what = "a pattern that meets a folder with a control or invisible character in its name";
    entries.iter().any(is_closed).then_some((what, "Rename the folder, or use ls -R."))
}

/// Judges a builtin by its expanded arguments.
pub fn of_builtin(shell: &Shell, name: &str, args: &[String]) -> Option<Refusal> {
    let has = |word: &str| args.iter().any(|it| it == word);
    Some(match name {
        "alias" if args.iter().any(|it| it.contains(['|', '&', ';', '<', '>', '(', '`'])) => {
            ("an alias that is more than words", "Write a function.")
        }
        "exec" if args.is_empty() => {
            ("a computed or wrapped exec without a command", "Write exec itself.")
        }
        "exit" if args.first().is_some_and(|status| changes_a_subshells_end(shell, status)) => {
            ("a new status from the EXIT trap of a subshell", "Exit from the subshell itself.")
        }
        "kill" if !has("-0") && !has("-l") && lock(&shell.processes).has_job_with_trap() => {
            ("kill while a background job has a trap", "Clean up in the script that kills the job.")
        }
        "local" if has("-") => ("local -", "Put the function's body in ( )."),
        "trap" if has("DEBUG") && !has("-") && !has("-p") => ("a DEBUG trap", "Use set -x."),
        "mapfile" | "readarray" if has("-C") => ("mapfile -C", "Loop over the array afterwards."),
        "printf" if quotes_a_stray_byte(args) => {
            ("printf %q of a byte that is not UTF-8", "Use %s, or od to show the bytes.")
        }
        "shopt" if has("-s") && has("lastpipe") => ("lastpipe", "Write `command < <(producer)`."),
        "wait"
            if args.is_empty()
                && lock(&shell.processes).feeds.iter().any(|it| it.strong_count() > 0) =>
        {
            ("a bare wait while a >(…) is open", "Name the jobs: wait $pid.")
        }
        _ => return None,
    })
}

fn quotes_a_stray_byte(args: &[String]) -> bool {
    let start = if args.first().is_some_and(|it| it == "-v") { 2 } else { 0 };
    let mut words = args.iter().skip(start).skip_while(|word| *word == "--");
    words.next().is_some_and(|format| format.replace("%%", "").contains("%q"))
        && words.any(|word| String::from_utf8(escape::decode(word)).is_err())
}

fn changes_a_subshells_end(shell: &Shell, status: &str) -> bool {
    let latest = lock(&shell.processes).latest;
    let ending = shell.with(latest, |process| process.state.ending).unwrap_or(None);
    ending.is_some_and(|ending| ending.to_string() != status)
}
