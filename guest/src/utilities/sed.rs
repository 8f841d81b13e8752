//! Readies the arguments of bashkit's `sed`, which reads `\n` in the text of `a`, `i` or `c` as `n`.

use std::io;

use crate::escape;
use crate::job::Job;
use crate::options::Options;

const LONGS: &[&str] = &["--expression:e", "--file:f", "--line-length:l"];

/// Returns the same command line, with its whole script rewritten into one `-e`.
pub fn arguments(job: &Job, args: &[String]) -> io::Result<Vec<String>> {
    let mut options = Vec::new();
    let mut rest = Vec::new();
    let mut words = args.iter().peekable();
    while let Some(word) = words.next() {
        let letters =
            word.strip_prefix('-').map(|it| it.trim_start_matches(['n', 'r', 'E', 's', 'u', 'z']));
        if word == "--" {
            rest.push(word.clone());
            rest.extend(words.by_ref().cloned());
        } else if letters.is_some_and(|letters| letters.starts_with('i')) {
            options.push(word.clone());
            // BSD's takes the suffix of the backup as a word of its own.
            words.next_if(|suffix| letters == Some("i") && suffix.is_empty());
        } else {
            rest.push(word.clone());
            if matches!(letters, Some("e" | "f" | "l")) {
                rest.extend(words.next().cloned());
            }
        }
    }
    let parsed = Options::parse(&rest, "efl", LONGS)?;
    let mut scripts = Vec::new();
    let mut files = parsed.operands.into_iter();
    for (name, value) in parsed.options {
        match name.as_str() {
            "e" => scripts.push(value),
            "f" => scripts.push(script_file(job, &value)?),
            "l" => options.extend(["-l".into(), value]),
            long if long.starts_with("--") && value.is_empty() => options.push(name),
            long if long.starts_with("--") => options.push(format!("{long}={value}")),
            letter => options.push(format!("-{letter}")),
        }
    }
    if scripts.is_empty() {
        let Some(script) = files.next() else { return Ok(options) };
        scripts.push(script);
    }
    let script = Script { rest: &scripts.join("\n"), written: String::new() }.rewritten();
    options.extend(["-e".into(), script, "--".into()].into_iter().chain(files));
    Ok(options)
}

fn script_file(job: &Job, name: &str) -> io::Result<String> {
    let bytes = super::streams::source(job, name).and_then(crate::files::read_whole);
    let bytes = bytes.map_err(|error| {
        io::Error::other(format!("couldn't open file {name}: {}", crate::notice::reason(&error)))
    })?;
    Ok(escape::encode(bytes.strip_suffix(b"\n").unwrap_or(&bytes)))
}

/// Copies a sed script, and parses just enough of it to find the text of `a`, `i` and `c`.
struct Script<'a> {
    rest: &'a str,
    written: String,
}

impl Script<'_> {
    fn rewritten(mut self) -> String {
        while let Some(next) = self.copy() {
            match next {
                '/' => self.delimited('/', true),
                '\\' | 's' | 'y' => {
                    let Some(end) = self.copy() else { break };
                    self.delimited(end, next != 'y');
                    if next != '\\' {
                        self.delimited(end, false);
                        self.copy_until(|c| !c.is_ascii_alphanumeric() || c == 'w');
                    }
                }
                '#' | 'r' | 'R' | 'w' | 'W' | 'e' => self.copy_until(|c| c == '\n'),
                ':' | 'b' | 't' | 'T' => self.copy_until(|c| "\n;}".contains(c)),
                'a' | 'i' | 'c' => self.text(),
                _ => {}
            }
        }
        self.written
    }

    fn next(&mut self) -> Option<char> {
        let mut rest = self.rest.chars();
        let next = rest.next();
        self.rest = rest.as_str();
        next
    }

    fn copy(&mut self) -> Option<char> {
        self.next().inspect(|next| self.written.push(*next))
    }

    fn copy_until(&mut self, is_end: impl Fn(char) -> bool) {
        while !self.rest.starts_with(&is_end) && self.copy().is_some() {}
    }

    fn delimited(&mut self, end: char, has_classes: bool) {
        while let Some(next) = self.copy().filter(|next| *next != end) {
            match next {
                '\\' => drop(self.copy()),
                '[' if has_classes => self.class(),
                _ => {}
            }
        }
    }

    fn class(&mut self) {
        for literal in ['^', ']'] {
            if self.rest.starts_with(literal) {
                self.copy();
            }
        }
        while let Some(next) = self.copy().filter(|next| *next != ']') {
            if next == '[' && self.rest.starts_with([':', '.', '=']) {
                self.copy_until(|c| c == ']');
                self.copy();
            }
        }
    }

    /// Writes the text in POSIX's form, in which only a backslash and a line break are escaped.
    fn text(&mut self) {
        self.rest = self.rest.trim_start_matches([' ', '\t']);
        if matches!(self.rest, "" | "\\") {
            return self.copy_until(|_| false);
        }
        if let Some(rest) = self.rest.strip_prefix('\\') {
            self.rest = rest.strip_prefix('\n').unwrap_or(rest);
        }
        let mut bytes = Vec::new();
        while let Some(next) = self.next().filter(|next| *next != '\n') {
            match next {
                '\\' => bytes.extend(self.escaped()),
                plain => bytes.extend(escape::decode(plain.to_string())),
            }
        }
        let text = escape::encode(&bytes).replace('\\', "\\\\").replace('\n', "\\\n");
        self.written += &format!("\\\n{text}\n");
    }

    fn escaped(&mut self) -> Vec<u8> {
        let Some(letter) = self.next() else { return Vec::new() };
        let byte = match letter {
            'a' => Some(7),
            'f' => Some(12),
            'n' => Some(b'\n'),
            'r' => Some(b'\r'),
            't' => Some(b'\t'),
            'v' => Some(11),
            'c' => self.next().map(|control| control.to_ascii_uppercase() as u8 ^ 0x40),
            'd' => self.number(10, 3),
            'o' => self.number(8, 3),
            'x' => self.number(16, 2),
            _ => None,
        };
        byte.map_or_else(|| escape::decode(letter.to_string()), |byte| vec![byte])
    }

    fn number(&mut self, radix: u32, most: usize) -> Option<u8> {
        let length = self.rest.chars().take(most).take_while(|c| c.is_digit(radix)).count();
        let (digits, rest) = self.rest.split_at_checked(length)?;
        self.rest = rest;
        u32::from_str_radix(digits, radix).ok().map(|number| number as u8)
    }
}
