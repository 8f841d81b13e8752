//! Splits a utility's command line into options and operands, much as `getopt_long` does.
//!
//! A long name is not abbreviated. An unknown option is kept, until the utility calls `allow_only`.

use std::io;

use globset::{Glob, GlobSet};

use crate::notice::unsupported;

#[derive(Default)]
pub struct Options {
    /// Each option's letter, or long name with its dashes, and its value.
    pub options: Vec<(String, String)>,
    pub operands: Vec<String>,
}

impl Options {
    /// `valued` has the letters that take a value. Each of `longs` is `--name`, then `=` if it takes
    /// a value, or `:` and the letter that it stands for, as in `["--suffix=", "--recursive:R"]`.
    pub fn parse(args: &[String], valued: &str, longs: &[&str]) -> io::Result<Self> {
        Self::read(args, valued, longs, false)
    }

    /// Parses the command line of a utility that runs a command, whose options end at its first
    /// operand.
    pub fn leading(args: &[String], valued: &str, longs: &[&str]) -> io::Result<Self> {
        Self::read(args, valued, longs, true)
    }

    fn read(
        args: &[String],
        valued: &str,
        longs: &[&str],
        stops_at_operand: bool,
    ) -> io::Result<Self> {
        let mut parsed = Self::default();
        let mut words = args.iter().cloned();
        let missing =
            |name: &str| io::Error::other(format!("option '{name}' requires an argument"));
        while let Some(word) = words.next() {
            if word == "--" {
                break;
            } else if word.starts_with("--") {
                let (name, given) = word.split_once('=').unzip();
                let name = name.unwrap_or(&word);
                let mut tails = longs.iter().filter_map(|long| long.strip_prefix(name));
                let tail = tails.find(|tail| tail.starts_with(['=', ':'])).unwrap_or_default();
                let letter = tail.strip_prefix(':');
                let value = match given {
                    None if tail == "=" || letter.is_some_and(|it| valued.contains(it)) => {
                        words.next().ok_or_else(|| missing(name))?
                    }
                    given => given.unwrap_or_default().to_owned(),
                };
                parsed.options.push((letter.unwrap_or(name).to_owned(), value));
            } else if let Some(letters) = word.strip_prefix('-').filter(|rest| !rest.is_empty()) {
                let mut letters = letters.chars();
                while let Some(letter) = letters.next() {
                    let value = match (valued.contains(letter), letters.as_str()) {
                        (false, _) => String::new(),
                        (true, "") => words.next().ok_or_else(|| missing(&word))?,
                        (true, _) => letters.by_ref().collect(),
                    };
                    parsed.options.push((letter.into(), value));
                }
            } else {
                parsed.operands.push(word);
                if stops_at_operand {
                    break;
                }
            }
        }
        parsed.operands.extend(words);
        Ok(parsed)
    }

    /// Refuses any option except the letters and long names in `known`, which are separated by spaces.
    pub fn allow_only(self, known: &str) -> io::Result<Self> {
        match self.options.iter().find(|(name, _)| !is_among(name, known)) {
            Some((name, _)) => Err(refusal(name)),
            None => Ok(self),
        }
    }

    /// Refuses the options in `refused`, and allows all others.
    pub fn refuse_any(self, refused: &str) -> io::Result<Self> {
        match self.options.iter().find(|(name, _)| is_among(name, refused)) {
            Some((name, _)) => Err(refusal(name)),
            None => Ok(self),
        }
    }

    /// Collects the patterns from every use of `option`.
    pub fn globs(&self, option: &str) -> io::Result<GlobSet> {
        let mut set = GlobSet::builder();
        for (_, pattern) in self.options.iter().filter(|(name, _)| name == option) {
            set.add(Glob::new(pattern).map_err(io::Error::other)?);
        }
        set.build().map_err(io::Error::other)
    }

    /// Whether any of these options was given. `"ab --all"` means `-a`, `-b` or `--all`.
    pub fn has(&self, any: &str) -> bool {
        self.last(any).is_some()
    }

    /// Returns the name and value of whichever of these options came last.
    pub fn last(&self, any: &str) -> Option<(&str, &str)> {
        let found = self.options.iter().rfind(|(name, _)| is_among(name, any));
        found.map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn value(&self, any: &str) -> Option<&str> {
        self.last(any).map(|(_, value)| value)
    }
}

fn is_among(name: &str, list: &str) -> bool {
    list.split(' ').any(|item| item == name || (!item.starts_with("--") && item.contains(name)))
}

fn refusal(name: &str) -> io::Error {
    unsupported(&format!("the option {}{name}", if name.starts_with("--") { "" } else { "-" }))
}
