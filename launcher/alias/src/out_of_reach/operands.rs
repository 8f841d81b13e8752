//! Guesses which words of a failed command are paths, and what it wanted of each. No verdict rests on this.

use std::collections::HashSet;
use std::path::PathBuf;

use bulkhead_proto::programs::SHELLS;
use bulkhead_proto::text::as_text;

/// Their failure is an answer or a child's, or their paths are another machine's.
#[rustfmt::skip]
const QUIET: &[&str] = &[
    "[", "docker", "echo", "env", "false", "kubectl", "mountpoint", "nice", "nohup", "pgrep", "pkill",
    "printf", "readlink", "ssh", "test", "time", "timeout", "which", "xargs",
];
/// For these, the status 1 is an answer too.
const COMPARING: &[&str] = &["cmp", "diff", "egrep", "fgrep", "grep", "rg", "ugrep"];
/// These do not make the files that they name, apart from the last operand of a copy.
const READING: &[&str] = &["cat", "cp", "file", "head", "less", "ls", "stat", "tail", "wc"];
const COPYING: &[&str] = &["cp", "install", "ln", "mv", "rsync"];
const CREATING: &[&str] = &["mkdir", "mkfifo", "tee", "touch", "truncate"];
const CHANGING: &[&str] = &["chgrp", "chmod", "chown", "mv", "rm", "rmdir", "shred", "unlink"];
const OUTPUT_OPTIONS: &[&str] = &["-o", "--out", "--output", "--prefix", "--target", "of"];
const TEXT_OPTIONS: &[&str] = &["-am", "-e", "-m", "--message"];
/// The words that may come before a command's name in a script.
const KEYWORDS: &[&str] = &["!", "do", "elif", "else", "exec", "if", "then", "while", "{"];
/// Agents wrap their commands in `eval`.
const MAX_EVALS: usize = 2;
const MAX_FOLDER_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Use {
    /// The program may as well have meant to make the file.
    Unknown,
    Read,
    Create,
    Change,
}

#[derive(Debug, PartialEq)]
pub(super) struct Operand {
    pub path: String,
    pub used: Use,
}

impl Use {
    pub fn writes(self) -> bool {
        matches!(self, Self::Create | Self::Change)
    }
}

/// `home` is what `~` means in a script.
pub(super) fn of(program: &str, args: &[String], status: u8, home: &str) -> Vec<Operand> {
    let compares =
        COMPARING.contains(&program) || program == "git" && args.iter().any(|it| it == "grep");
    if QUIET.contains(&program) || compares && status == 1 {
        return Vec::new();
    }
    let mut from_option = args.iter().skip_while(|word| {
        !word.starts_with('-') || word.starts_with("--") || !word.ends_with('c')
    });
    match from_option.find(|word| !word.starts_with('-')) {
        Some(script) if SHELLS.contains(&program) => of_script(script, home, MAX_EVALS),
        _ => of_program(program, args),
    }
}

fn of_program(program: &str, args: &[String]) -> Vec<Operand> {
    let edits_in_place = program == "sed" && args.iter().any(|word| word.starts_with("-i"));
    let mut operands = Vec::new();
    let mut previous = "";
    let mut folder = PathBuf::new();
    for (index, word) in args.iter().enumerate() {
        let (option, path) = match word.split_once('=') {
            Some((option, value)) if !option.contains('/') => (option, value),
            _ => (previous, word.as_str()),
        };
        let is_destination = COPYING.contains(&program) && index + 1 == args.len();
        let used = if is_destination || CREATING.contains(&program) {
            Use::Create
        } else if CHANGING.contains(&program) || edits_in_place {
            Use::Change
        } else if READING.contains(&program) || COMPARING.contains(&program) {
            Use::Read
        } else if OUTPUT_OPTIONS.contains(&option) {
            Use::Create
        } else {
            Use::Unknown
        };
        // The target of a link need not exist.
        let is_a_path = path.contains(['/', '.']) && (program != "ln" || is_destination);
        let is_text = TEXT_OPTIONS.contains(&option) || program == "sed" && index + 1 < args.len();
        if is_a_path && !is_text && !path.starts_with('-') && !path.contains("://") {
            operands.push(Operand { path: as_text(folder.join(path)), used });
        }
        if option == "-C" {
            folder.push(path);
        }
        previous = word;
    }
    operands
}

/// Finds only the paths that the shell itself opens, since each program that it starts is explained on its own.
fn of_script(script: &str, home: &str, evals_left: usize) -> Vec<Operand> {
    let expand = |folder: &str, word: &str| {
        let rest = ["~", "$HOME", "${HOME}"].iter().find_map(|start| word.strip_prefix(start));
        match rest {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => format!("{home}{rest}"),
            _ => as_text(PathBuf::from(folder).join(word)),
        }
    };
    let mut operands = Vec::new();
    let mut tested = HashSet::new();
    let mut folder = String::new();
    for words in simple_commands(script) {
        let words: Vec<_> =
            words.iter().map(String::as_str).skip_while(|word| KEYWORDS.contains(word)).collect();
        let mut found = Vec::new();
        match words.as_slice() {
            ["[" | "[[" | "test", rest @ ..] => {
                tested.extend(rest.iter().map(|word| expand(&folder, word)))
            }
            ["eval", inner, ..] if evals_left > 0 => {
                operands.extend(of_script(inner, home, evals_left - 1));
            }
            ["cd" | "pushd" | "source" | ".", path, ..] => found.push((*path, Use::Read)),
            [program, ..] if program.contains('/') && !program.contains('=') => {
                found.push((*program, Use::Read))
            }
            _ => {}
        }
        let mut is_silenced = false;
        for (index, word) in words.iter().enumerate() {
            let operator = word.trim_start_matches(|it: char| it.is_ascii_digit() || it == '&');
            let used = match operator.as_bytes() {
                [b'>', ..] => Use::Create,
                [b'<', rest @ ..] if !rest.starts_with(b"<") => Use::Read,
                _ => continue,
            };
            let attached = operator.trim_start_matches(['<', '>', '|']);
            let path = if attached.is_empty() { words.get(index + 1) } else { Some(&attached) };
            is_silenced |= path == Some(&"/dev/null") && word.starts_with(['2', '&']);
            found.extend(path.map(|path| (*path, used)));
        }
        if !is_silenced {
            operands.extend(
                found.iter().map(|&(path, used)| Operand { path: expand(&folder, path), used }),
            );
        }
        if let ["cd" | "pushd", path, ..] = words.as_slice() {
            folder = expand(&folder, path);
        }
        if folder.len() > MAX_FOLDER_BYTES {
            break;
        }
    }
    operands.retain(|operand| {
        !operand.path.contains(['$', '`', '*']) && !tested.contains(&operand.path)
    });
    operands
}

/// Splits a script into the words of each command, up to its first here-document, whose text is not shell.
fn simple_commands(script: &str) -> Vec<Vec<String>> {
    let mut commands = Vec::new();
    let mut words = Vec::new();
    let mut has_a_document = false;
    // The lexer takes a line's end for a space, so a word is put in its place.
    for word in shlex::Shlex::new(&script.replace('\n', "\n \0 ")) {
        let word = word.replace("\n \0 ", "\n");
        let is_a_line_end = word == "\0";
        if is_a_line_end && has_a_document {
            break;
        }
        has_a_document |= word.starts_with("<<") && !word.starts_with("<<<");
        let is_a_separator = is_a_line_end || ["&", "&&", "|", "||"].contains(&word.as_str());
        let bare = word.trim_start_matches('(').trim_end_matches([';', ')']);
        if !is_a_separator && !bare.is_empty() {
            words.push(bare.into());
        }
        if is_a_separator || word.ends_with(';') {
            commands.push(std::mem::take(&mut words));
        }
    }
    commands.push(words);
    commands
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_script(script: &str) -> Vec<String> {
        let operands = of("bash", &["-lc".into(), script.into()], 1, "/h");
        operands.iter().map(|it| format!("{:?} {}", it.used, it.path)).collect()
    }

    #[test]
    fn a_script_gives_the_paths_that_the_shell_itself_opens() {
        assert_eq!(in_script("cd ~/a; grep /b c >>'/d e'"), ["Read /h/a", "Create /d e"]);
        assert_eq!(in_script("true\n/a/run < /b"), ["Read /a/run", "Read /b"]);
        assert_eq!(in_script("eval 'true\ncd /a' && pwd >| /b"), ["Read /a", "Create /b"]);
        assert_eq!(in_script("cat > /a <<END\n/b > /c\nEND"), ["Create /a"]);
        assert_eq!(in_script("cd a && ../b"), ["Read a", "Read a/../b"]);
        for probe in ["[ -f /a ] && . /a", "cd /a 2>/dev/null", "cd /a/$name; ../b", "A=/a make"] {
            assert_eq!(in_script(probe), [""; 0], "{probe}");
        }
    }

    #[test]
    fn no_text_causes_a_panic() {
        let pieces =
            ["eval ", "'", "\"", "\\", "\n", ">", "<", "2", "&", ";", "(", " ", "é", "~/", "="];
        let mut random = fastrand::Rng::with_seed(22);
        for _ in 0..5000 {
            let text: String =
                (0..random.usize(..12)).flat_map(|_| random.choice(pieces)).collect();
            for program in ["bash", "cp"] {
                let operands = of(program, &["-c".into(), text.clone()], 1, "/h");
                assert!(operands.len() <= 2 * text.len() + 1, "{text:?}");
            }
        }
    }
}
