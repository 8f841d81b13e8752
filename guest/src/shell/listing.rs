//! Keeps what [`super::rewrite`] has added out of listings and error messages.

use std::borrow::Cow;

use bashkit::parser::{Command, Parser, function_string};

use super::steps::STEP;
use super::traps;

/// These go around a trap's rewritten handler. The number of its original follows.
const HANDLER: (&str, &str) = (" \t \t", "\n#bulkhead-handler ");

/// With a number after it, this argument of `eval` stands for a script that is rewritten already.
pub const STORED: &str = "bulkhead_stored_";

/// The functions and the traps' handlers as they were typed, and the [`STORED`] scripts.
#[derive(Default)]
pub struct Originals(Vec<String>);

impl Originals {
    /// Returns the number of this text.
    pub fn add(&mut self, text: &str) -> usize {
        self.0.iter().position(|known| known == text).unwrap_or_else(|| {
            self.0.push(text.to_owned());
            self.0.len() - 1
        })
    }

    pub fn stored(&self, word: &str) -> Option<String> {
        self.0.get(word.strip_prefix(STORED)?.parse::<usize>().ok()?).cloned()
    }

    /// Marks a rewritten handler, so that `restore` finds its original.
    pub fn handler(&mut self, original: &str, rewritten: &str) -> String {
        format!("{}{rewritten}{}{}", HANDLER.0, HANDLER.1, self.add(original))
    }

    /// Puts the originals in the place of the functions and handlers in a builtin's output.
    pub fn restore<'a>(&self, listed: &'a str) -> Cow<'a, str> {
        if !listed.contains("bulkhead") {
            return listed.into();
        }
        let listed = traps::without_own(listed);
        let listed = self.replace(&listed, HANDLER.1, |before, original| {
            Some((before.find(HANDLER.0)?, original.replace('\'', "'\\''")))
        });
        let end = format!("\n}} 99< {STEP}/none/");
        let restored = self.replace(&listed, &end, |before, original| {
            let script = Parser::new(original).parse().ok()?;
            let function = match script.commands.first()? {
                Command::List(list) => &*list.first,
                command => command,
            };
            let Command::Function(function) = function else { return None };
            let start = before.find(&format!("{} () \n", function.name))?;
            Some((start, function_string(&function.name, &function.body).trim_end().to_owned()))
        });
        restored.into()
    }

    /// For each `mark` and number, `typed` gets the text before it and the original. It gives where
    /// the replacement starts, and its text.
    fn replace(
        &self,
        mut listed: &str,
        mark: &str,
        typed: impl Fn(&str, &str) -> Option<(usize, String)>,
    ) -> String {
        let mut restored = String::new();
        while let Some((before, after)) = listed.split_once(mark) {
            let rest = after.trim_start_matches(|c: char| c.is_ascii_digit());
            let number = after.strip_suffix(rest).and_then(|it| it.parse::<usize>().ok());
            let Some((start, text)) = number.and_then(|it| typed(before, self.0.get(it)?)) else {
                break;
            };
            restored += before.get(..start).unwrap_or_default();
            restored += &text;
            listed = rest;
        }
        restored + listed
    }
}

/// Whether a line of error output is only about a step or a builtin of ours.
fn is_own(line: &str) -> bool {
    let marks =
        ["/dev/bulkhead/", "_TTY_bulkhead", "+ bulkhead-", "+ _0=", "+ _1=", "+ _2=", STORED];
    let is_the_scripts = ["syntax error", "bad substitution"].iter().any(|it| line.contains(it));
    !is_the_scripts && marks.iter().any(|it| line.contains(it))
}

pub fn without_own_lines(text: &str) -> String {
    let text = text.replace("+ bulkhead-named ", "+ ").replace("+ bulkhead-exec ", "+ exec ");
    text.split_inclusive('\n').filter(|line| !is_own(line)).collect()
}

/// Cuts error output where the trace of a builtin of ours begins, since that may span lines.
pub fn before_own_trace(text: &[u8]) -> &[u8] {
    let is_other = |line: &&[u8]| !String::from_utf8_lossy(line).contains("+ bulkhead-");
    let lines = text.split_inclusive(|byte| *byte == b'\n').take_while(is_other);
    text.get(..lines.map(<[u8]>::len).sum()).unwrap_or_default()
}
