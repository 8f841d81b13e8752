//! `test` and `[`, and the tests of files and options in `[[`. bashkit's take any file that exists
//! to be readable and writable, and miss one with an invisible character in its path.

use std::path::PathBuf;
use std::sync::{Arc, Weak};

use bashkit::{Builtin, BuiltinContext, Error, ExecResult, ExecutionPlan, Result, async_trait};
use bulkhead_proto::v1::file_reply::Attributes;
use rustix::fs::{Access, FileType};

use super::dispatch::BUNDLED;
use super::redirect::descriptor;
use super::steps::process_of;
use super::stream::Stream;
use super::{Shell, wrapped};
use crate::escape;
use crate::files::kind;

/// `test`, under a name that no function of the script has.
pub const TEST: &str = "bulkhead-test";
/// The operators that `[[` hands over.
#[rustfmt::skip]
pub const UNARY: &[&str] = &[
    "-G", "-L", "-N", "-O", "-R", "-S", "-a", "-b", "-c", "-d", "-e", "-f", "-g", "-h", "-k", "-o",
    "-p", "-r", "-s", "-t", "-u", "-w", "-x",
];
pub const BINARY: &[&str] = &["-ef", "-nt", "-ot"];
const COMPARISONS: &[&str] = &["=", "==", "!=", "<", ">", "-eq", "-ne", "-lt", "-le", "-gt", "-ge"];
/// The options of `set -o` that bashkit keeps under a letter.
#[rustfmt::skip]
const LETTERS: &[(&str, &str)] = &[
    ("allexport", "a"), ("braceexpand", "B"), ("errexit", "e"), ("errtrace", "E"), ("functrace", "T"),
    ("hashall", "h"), ("histexpand", "H"), ("keyword", "k"), ("monitor", "m"), ("noclobber", "C"),
    ("noexec", "n"), ("noglob", "f"), ("notify", "b"), ("nounset", "u"), ("physical", "P"),
    ("verbose", "v"), ("xtrace", "x"),
];
const MAX_NESTING: usize = 100;

pub fn register(shell: &Arc<Shell>) {
    for name in ["test", "[", TEST] {
        shell.names.registry.insert(name, Arc::new(Test(Arc::downgrade(shell), name)));
    }
}

/// Returns the letter that `$-` shows for this option.
pub fn letter(option: &str) -> Option<&'static str> {
    LETTERS.iter().find(|(name, _)| *name == option).map(|(_, letter)| *letter)
}

struct Test(Weak<Shell>, &'static str);

#[async_trait]
impl Builtin for Test {
    /// Only bashkit knows whether an array or an element is set.
    async fn execution_plan(&self, context: &BuiltinContext<'_>) -> Result<Option<ExecutionPlan>> {
        let asks = |pair: &[String]| match pair {
            [operator, name] if matches!(&**operator, "-v" | "-R") => {
                name.starts_with(|it: char| it == '_' || it.is_alphanumeric())
            }
            _ => false,
        };
        let shell = self.0.upgrade().ok_or(Error::Cancelled)?;
        let name = format!("{BUNDLED}{}", if self.1 == "[" { "[" } else { "test" });
        Ok(context
            .args
            .windows(2)
            .any(asks)
            .then(|| wrapped::run(&shell, context, name, context.args.into(), None)))
    }

    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.0.upgrade().ok_or(Error::Cancelled)?;
        let words: Vec<&str> = context.args.iter().map(String::as_str).collect();
        let words = if self.1 == "[" { words.strip_suffix(&["]"]) } else { Some(&words[..]) };
        let tester = Tester { shell: &shell, context: &context };
        let status = match words.ok_or("missing `]'".into()).and_then(|it| tester.all(it)) {
            Ok(holds) => i32::from(!holds),
            Err(message) => {
                shell
                    .complain(process_of(&context), &format!("bash: {}: {message}\n", self.1))
                    .await;
                2
            }
        };
        if self.1 == TEST {
            shell.with(process_of(&context), |process| process.verdict = Some(status == 0))?;
        }
        Ok(ExecResult::with_code(String::new(), status))
    }
}

type Verdict = std::result::Result<bool, String>;

struct Tester<'a> {
    shell: &'a Shell,
    context: &'a BuiltinContext<'a>,
}

fn is_unary(word: &str) -> bool {
    UNARY.contains(&word) || matches!(word, "-n" | "-z" | "-v")
}

fn is_binary(word: &str) -> bool {
    BINARY.contains(&word) || COMPARISONS.contains(&word)
}

impl Tester<'_> {
    /// POSIX decides up to four words by their number.
    fn all(&self, words: &[&str]) -> Verdict {
        match *words {
            [] => Ok(false),
            [word] => Ok(!word.is_empty()),
            [left, operator, right] if is_binary(operator) => self.binary(left, operator, right),
            [left, "-a", right] => Ok(!left.is_empty() && !right.is_empty()),
            [left, "-o", right] => Ok(!left.is_empty() || !right.is_empty()),
            ["!", ref rest @ ..] if rest.len() < 4 => self.all(rest).map(|holds| !holds),
            [operator, word] if is_unary(operator) => Ok(self.unary(operator, word)),
            [word, _] => Err(format!("{word}: unary operator expected")),
            ["(", ref inside @ .., ")"] if inside.len() < 3 => self.all(inside),
            [_, word, _] => Err(format!("{word}: binary operator expected")),
            _ => {
                let mut rest = words;
                let holds = self.either(&mut rest, 0)?;
                if rest.is_empty() { Ok(holds) } else { Err("too many arguments".into()) }
            }
        }
    }

    fn either(&self, words: &mut &[&str], depth: usize) -> Verdict {
        let (mut any, mut every) = (false, true);
        loop {
            every &= self.term(words, depth)?;
            match words.split_first() {
                Some((&"-a", rest)) => *words = rest,
                Some((&"-o", rest)) => (*words, any, every) = (rest, any || every, true),
                _ => return Ok(any || every),
            }
        }
    }

    fn term(&self, words: &mut &[&str], depth: usize) -> Verdict {
        let (holds, rest) = match **words {
            _ if depth > MAX_NESTING => return Err("too many arguments".into()),
            [] => return Err("argument expected".into()),
            ["!", ref rest @ ..] => {
                let mut rest = rest;
                (!self.term(&mut rest, depth + 1)?, rest)
            }
            ["(", ref rest @ ..] => {
                let mut rest = rest;
                let holds = self.either(&mut rest, depth + 1)?;
                (holds, rest.strip_prefix(&[")"]).ok_or("`)' expected")?)
            }
            [left, operator, right, ref rest @ ..] if is_binary(operator) => {
                (self.binary(left, operator, right)?, rest)
            }
            [operator, word, ref rest @ ..] if is_unary(operator) => {
                (self.unary(operator, word), rest)
            }
            [word, ref rest @ ..] => (!word.is_empty(), rest),
        };
        *words = rest;
        Ok(holds)
    }

    fn find(&self, word: &str, follow: bool) -> Option<(PathBuf, Attributes)> {
        let path = escape::path(self.context.cwd.join(word));
        (!word.is_empty()).then(|| self.shell.job.files().find(&path, follow).ok())?
    }

    fn unary(&self, operator: &str, word: &str) -> bool {
        let stream = |number| self.shell.stream(process_of(self.context), number).ok();
        match operator {
            "-n" => return !word.is_empty(),
            "-z" => return word.is_empty(),
            "-v" | "-R" => return false,
            "-o" => {
                let name = format!("SHOPT_{}", letter(word).unwrap_or(word));
                let is_default = matches!(word, "braceexpand" | "hashall" | "interactive-comments");
                return self.context.variables.get(&name).map_or(is_default, |it| it == "1");
            }
            "-t" => {
                let stream = word.trim().parse().ok().and_then(stream);
                return matches!(stream.as_deref(), Some(Stream::Local(it)) if rustix::termios::isatty(it));
            }
            "-G" | "-N" | "-O" => {
                self.shell.refuse(&format!("the test {operator}"), "Use -r, -w or -nt.");
                return false;
            }
            _ => {}
        }
        let found = match descriptor(word) {
            Some(number) => stream(number).map(|it| (None, it.attributes())),
            None => {
                self.find(word, !matches!(operator, "-L" | "-h")).map(|(path, it)| (Some(path), it))
            }
        };
        let Some((path, found)) = found else { return false };
        let allows = |access| match &path {
            Some(path) => self.shell.job.files().allows(path, &found, access),
            None => access != Access::EXEC_OK,
        };
        match operator {
            "-L" | "-h" => kind(&found) == FileType::Symlink,
            "-S" => kind(&found) == FileType::Socket,
            "-b" => kind(&found) == FileType::BlockDevice,
            "-c" => kind(&found) == FileType::CharacterDevice,
            "-d" => kind(&found) == FileType::Directory,
            "-f" => kind(&found) == FileType::RegularFile,
            "-p" => kind(&found) == FileType::Fifo,
            "-u" => found.mode & 0o4000 != 0,
            "-g" => found.mode & 0o2000 != 0,
            "-k" => found.mode & 0o1000 != 0,
            "-s" => found.size > 0,
            "-r" => allows(Access::READ_OK),
            "-w" => allows(Access::WRITE_OK),
            "-x" => allows(Access::EXEC_OK),
            _ => true,
        }
    }

    fn binary(&self, left: &str, operator: &str, right: &str) -> Verdict {
        let number = |word: &str| {
            word.trim().parse::<i64>().map_err(|_| format!("{word}: integer expression expected"))
        };
        let time = |word| {
            self.find(word, true).map(|(_, it)| (it.modified_seconds, it.modified_nanoseconds))
        };
        Ok(match operator {
            "=" | "==" => left == right,
            "!=" => left != right,
            "<" => escape::decode(left) < escape::decode(right),
            ">" => escape::decode(left) > escape::decode(right),
            "-nt" => time(left) > time(right),
            "-ot" => time(left) < time(right),
            "-ef" => match self.find(left, true).zip(self.find(right, true)) {
                // The checkpoint tells no inode, and these may be two names of one file.
                Some((one, other))
                    if one.0 != other.0
                        && one.1 == other.1
                        && kind(&one.1) != FileType::Directory =>
                {
                    self.shell.refuse("-ef on two files that look alike", "Compare them with cmp.");
                    false
                }
                pair => pair.is_some_and(|(one, other)| one.0 == other.0),
            },
            "-eq" => number(left)? == number(right)?,
            "-ne" => number(left)? != number(right)?,
            "-lt" => number(left)? < number(right)?,
            "-le" => number(left)? <= number(right)?,
            "-gt" => number(left)? > number(right)?,
            _ => number(left)? >= number(right)?,
        })
    }
}
