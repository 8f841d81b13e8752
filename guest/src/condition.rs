//! The expressions of `test`, `[` and `[[`. bashkit's take any file for readable, writable and the user's own.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_proto::v1::file_reply::Attributes;
use rustix::fs::{Access, FileType};
use rustix::process::{getegid, geteuid};

use crate::escape;
use crate::files::kind;
use crate::job::Job;
use crate::notice::unsupported;
use crate::view;

/// The status of an expression that cannot be evaluated.
pub const INVALID: i32 = 2;
const MAX_NESTING: usize = 256;
const BINARY: &[&str] =
    &["=", "==", "!=", "<", ">", "-ef", "-eq", "-ge", "-gt", "-le", "-lt", "-ne", "-nt", "-ot"];

/// One test, which is an operator with its one or two operands.
#[derive(Clone, Copy)]
pub enum Primary<'a> {
    Unary(&'a str, &'a str),
    Binary(&'a str, &'a str, &'a str),
}

/// Returns the expression in the arguments of `test`, or of `[`, which end with a bracket.
pub fn expression<'a>(name: &str, args: &'a [String]) -> io::Result<&'a [String]> {
    match args.split_last() {
        _ if name != "[" => Ok(args),
        Some((last, words)) if last == "]" => Ok(words),
        _ => Err(io::Error::other("missing `]'")),
    }
}

/// Evaluates an expression. `answer` is given each primary, and the index of its first word.
pub fn evaluate<'a>(
    words: &'a [String],
    answer: impl FnMut(usize, Primary<'a>) -> io::Result<bool>,
) -> io::Result<bool> {
    let mut parser =
        Parser { words: words.iter().map(String::as_str).collect(), at: 0, depth: 0, answer };
    let is_true = parser.counted(words.len())?;
    if parser.at < words.len() {
        return Err(io::Error::other("too many arguments"));
    }
    Ok(is_true)
}

struct Parser<'a, F> {
    words: Vec<&'a str>,
    at: usize,
    depth: usize,
    answer: F,
}

impl<'a, F: FnMut(usize, Primary<'a>) -> io::Result<bool>> Parser<'a, F> {
    fn rest(&self) -> &[&'a str] {
        self.words.get(self.at..).unwrap_or_default()
    }

    fn skip(&mut self, word: &str) -> bool {
        let is_next = self.rest().first() == Some(&word);
        self.at += usize::from(is_next);
        is_next
    }

    /// POSIX decides by their number what up to four words mean, so that an operand may look like an operator.
    fn counted(&mut self, count: usize) -> io::Result<bool> {
        let (skipped, is_true) = match *self.rest().get(..count).unwrap_or_default() {
            [] => (0, false),
            [word] => (1, !word.is_empty()),
            [left, operator, right] if BINARY.contains(&operator) => {
                return self.primary(Primary::Binary(left, operator, right));
            }
            [left, "-a", right] => (3, !left.is_empty() && !right.is_empty()),
            [left, "-o", right] => (3, !left.is_empty() || !right.is_empty()),
            ["!", ..] if count <= 4 => {
                self.at += 1;
                (0, !self.counted(count - 1)?)
            }
            [operator, operand] if is_unary(operator) => {
                return self.primary(Primary::Unary(operator, operand));
            }
            [word, _] => return Err(io::Error::other(format!("{word}: unary operator expected"))),
            ["(", .., ")"] if count <= 4 => {
                self.at += 1;
                (1, self.counted(count - 2)?)
            }
            [_, word, _] => {
                return Err(io::Error::other(format!("{word}: binary operator expected")));
            }
            _ => return self.any(),
        };
        self.at += skipped;
        Ok(is_true)
    }

    /// As in bash, both sides of `-o` and `-a` are evaluated.
    fn any(&mut self) -> io::Result<bool> {
        let mut any = false;
        loop {
            let mut all = self.term()?;
            while self.skip("-a") {
                all &= self.term()?;
            }
            any |= all;
            if !self.skip("-o") {
                return Ok(any);
            }
        }
    }

    fn term(&mut self) -> io::Result<bool> {
        let mut is_negated = false;
        while self.skip("!") {
            is_negated = !is_negated;
        }
        let is_true = match *self.rest() {
            [] => return Err(io::Error::other("argument expected")),
            ["(", ..] if self.depth >= MAX_NESTING => {
                return Err(unsupported("nesting over 256 deep"));
            }
            ["(", ..] => {
                self.at += 1;
                self.depth += 1;
                let is_true = self.any()?;
                self.depth -= 1;
                if !self.skip(")") {
                    return Err(io::Error::other("`)' expected"));
                }
                is_true
            }
            [left, operator, right, ..] if BINARY.contains(&operator) => {
                self.primary(Primary::Binary(left, operator, right))?
            }
            [operator, operand, ..] if is_unary(operator) => {
                self.primary(Primary::Unary(operator, operand))?
            }
            [word, ..] => {
                self.at += 1;
                !word.is_empty()
            }
        };
        Ok(is_true != is_negated)
    }

    fn primary(&mut self, primary: Primary<'a>) -> io::Result<bool> {
        let start = self.at;
        self.at += if matches!(primary, Primary::Unary(..)) { 2 } else { 3 };
        (self.answer)(start, primary)
    }
}

fn is_unary(word: &str) -> bool {
    matches!(word.as_bytes(), [b'-', letter] if b"GLNORSabcdefghknoprstuvwxz".contains(letter))
}

pub struct Descriptor {
    pub attributes: Attributes,
    pub is_terminal: bool,
}

/// Answers tests of words and files, for a builtin or a utility.
pub struct Tester<'a> {
    pub job: &'a Job,
    pub cwd: &'a Path,
    /// Describes the descriptor with this number, if it is open.
    pub descriptor: &'a dyn Fn(i32) -> Option<Descriptor>,
}

impl Tester<'_> {
    pub fn answer(&self, primary: Primary<'_>) -> io::Result<bool> {
        let number = |word: &str| {
            let number = word.trim_ascii().parse::<i64>();
            number.map_err(|_| io::Error::other(format!("{word}: integer expression expected")))
        };
        match primary {
            Primary::Unary("-n", word) => Ok(!word.is_empty()),
            Primary::Unary("-z", word) => Ok(word.is_empty()),
            Primary::Unary("-t", word) => {
                let found = word.trim_ascii().parse().ok().and_then(self.descriptor);
                Ok(found.is_some_and(|it| it.is_terminal))
            }
            Primary::Unary(operator, word) => self.test_file(operator, word),
            Primary::Binary(left, operator, right) => Ok(match operator {
                "=" | "==" => left == right,
                "!=" => left != right,
                "<" => escape::decode(left) < escape::decode(right),
                ">" => escape::decode(left) > escape::decode(right),
                "-eq" => number(left)? == number(right)?,
                "-ne" => number(left)? != number(right)?,
                "-lt" => number(left)? < number(right)?,
                "-le" => number(left)? <= number(right)?,
                "-gt" => number(left)? > number(right)?,
                "-ge" => number(left)? >= number(right)?,
                _ => self.compare_files(left, operator, right)?,
            }),
        }
    }

    fn find(&self, word: &str, follow: bool) -> Option<Found> {
        if word.is_empty() {
            return None;
        } else if let Some(number) = view::descriptor(word) {
            let pipe =
                Attributes { mode: FileType::Fifo.as_raw_mode() as _, ..Attributes::default() };
            let inherited = self.job.substitutions.contains_key(&number).then_some(pipe);
            let attributes = (self.descriptor)(number).map(|it| it.attributes).or(inherited)?;
            return Some(Found { path: None, attributes });
        }
        let path = self.cwd.join(escape::path(word));
        let (path, attributes) = self.job.files().find(&path, follow).ok()?;
        Some(Found { path: Some(path), attributes })
    }

    fn test_file(&self, operator: &str, word: &str) -> io::Result<bool> {
        let refusal = || unsupported(&format!("`{operator} {word}`"));
        if matches!(operator, "-N" | "-R" | "-o" | "-v") {
            return Err(refusal());
        }
        let Some(found) = self.find(word, !matches!(operator, "-L" | "-h")) else {
            return Ok(false);
        };
        let Attributes { mode, size, .. } = found.attributes;
        let is = |wanted| kind(&found.attributes) == wanted;
        let allows = |access| match &found.path {
            Some(path) => self.job.files().allows(path, &found.attributes, access),
            None => access != Access::EXEC_OK,
        };
        Ok(match operator {
            "-L" | "-h" => is(FileType::Symlink),
            "-S" => is(FileType::Socket),
            "-b" => is(FileType::BlockDevice),
            "-c" => is(FileType::CharacterDevice),
            "-d" => is(FileType::Directory),
            "-f" => is(FileType::RegularFile),
            "-p" => is(FileType::Fifo),
            "-s" => size > 0,
            "-u" => mode & 0o4000 != 0,
            "-g" => mode & 0o2000 != 0,
            "-k" => mode & 0o1000 != 0,
            "-r" => allows(Access::READ_OK),
            "-w" => allows(Access::WRITE_OK),
            "-x" => allows(Access::EXEC_OK),
            "-O" => found.metadata().ok_or_else(refusal)?.uid() == geteuid().as_raw(),
            "-G" => found.metadata().ok_or_else(refusal)?.gid() == getegid().as_raw(),
            _ => true,
        })
    }

    fn compare_files(&self, left: &str, operator: &str, right: &str) -> io::Result<bool> {
        let [one, other] = [left, right].map(|word| self.find(word, true));
        let [one_time, other_time] = [&one, &other].map(|found| found.as_ref().map(Found::time));
        Ok(match (operator, one, other) {
            ("-nt", ..) => one_time > other_time,
            ("-ot", ..) => one_time < other_time,
            (_, Some(one), Some(other)) if one.path.is_none() || other.path.is_none() => {
                return Err(unsupported("`-ef` on a descriptor"));
            }
            (_, Some(one), Some(other)) if one.path == other.path => true,
            (_, Some(one), Some(other))
                if one.attributes == other.attributes
                    && kind(&one.attributes) != FileType::Directory =>
            {
                let both = one.metadata().zip(other.metadata());
                let (one, other) =
                    both.ok_or_else(|| unsupported("telling a hard link from an exact copy"))?;
                (one.dev(), one.ino()) == (other.dev(), other.ino())
            }
            _ => false,
        })
    }
}

struct Found {
    /// A descriptor has none.
    path: Option<PathBuf>,
    attributes: Attributes,
}

impl Found {
    fn time(&self) -> (i64, u32) {
        (self.attributes.modified_seconds, self.attributes.modified_nanoseconds)
    }

    /// Asks the kernel, if this sandbox shows the file. The files checkpoint tells no owner or inode.
    fn metadata(&self) -> Option<fs::Metadata> {
        let is_same = |it: &fs::Metadata| {
            it.mode() == self.attributes.mode && (it.mtime(), it.mtime_nsec() as u32) == self.time()
        };
        fs::metadata(self.path.as_ref()?).ok().filter(is_same)
    }
}
