//! Reads a script's words. [`super::grammar`] finds its commands, and [`super::rewrite`] rewrites them.
//!
//! Two repairs are made within words. A substitution in a simple stage's words begins by having the
//! pipe buffered for the stage, or it would take the pipe. And bashkit's `$'\xe9'` would be a
//! character.

use super::builtins::DRAIN;
use super::rewrite::{self, ScriptFacts};
use crate::escape;

/// Text that is nested deeper is copied unchanged. bashkit's own limit is lower.
pub const MAX_NESTING: usize = 200;

/// Returns the script with all repairs made, and adds what it shows to `known`.
pub fn rewrite_script(text: &str, known: &mut ScriptFacts) -> String {
    let pass = |known: &mut ScriptFacts| {
        let output = String::new();
        let pending_documents = Vec::new();
        let mut scanner = Scanner { rest: text, output, pending_documents, nesting: 0, known };
        scanner.code(false);
        scanner.output
    };
    let facts =
        |known: &ScriptFacts| (known.functions.len(), known.needs_replay, known.moves_output);
    let before = facts(known);
    let output = pass(known);
    // A substitution may call a function that is defined further on.
    let output = if before == facts(known) { output } else { pass(known) };
    rewrite::keep_output(known) + &output
}

pub fn ends_word(next: char) -> bool {
    " \t\n;|&()<>".contains(next)
}

/// Puts escaped text in the place of each `\xHH` or `\NNN` above ASCII. `zero` precedes octal digits.
pub fn escape_high_bytes(text: &str, zero: &str) -> String {
    let byte = |digits: Option<&str>, radix| {
        let digits =
            digits.filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))?;
        u8::from_str_radix(digits, radix).ok().filter(|byte| !byte.is_ascii())
    };
    let mut bytes = Vec::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('\\') {
        bytes.extend(escape::decode(before));
        let hex = byte(after.strip_prefix('x').and_then(|digits| digits.get(..2)), 16);
        let octal = byte(after.strip_prefix(zero).and_then(|digits| digits.get(..3)), 8);
        let (replacement, length) = match (hex, octal) {
            (Some(byte), _) => (vec![byte], 3),
            (_, Some(byte)) => (vec![byte], 3 + zero.len()),
            _ if after.starts_with('\\') => (b"\\\\".to_vec(), 1),
            _ => (b"\\".to_vec(), 0),
        };
        bytes.extend(replacement);
        rest = after.get(length..).unwrap_or_default();
    }
    bytes.extend(escape::decode(rest));
    escape::encode(&bytes)
}

/// Yields every word that could name a command, and many that do not.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| c.is_whitespace() || ";|&()<>`'\"\\".contains(c));
    let quoted_paths =
        text.split(['\'', '"']).filter(|part| part.contains('/') && !part.contains('\n'));
    words
        .chain(quoted_paths)
        .filter(|word| !word.is_empty() && word.len() < 256 && !word.contains(['$', '=']))
}

struct HereDocument {
    end: String,
    /// Tabs may precede the end.
    strips_tabs: bool,
    expands: bool,
}

/// Moves through a script, copying it from `rest` to `output`.
pub struct Scanner<'a> {
    pub rest: &'a str,
    output: String,
    /// The here-documents that begin on the next line.
    pending_documents: Vec<HereDocument>,
    pub nesting: usize,
    pub known: &'a mut ScriptFacts,
}

impl<'a> Scanner<'a> {
    pub fn copy(&mut self, bytes: usize) {
        let (taken, rest) = self.rest.split_at_checked(bytes).unwrap_or((self.rest, ""));
        self.output.push_str(taken);
        self.rest = rest;
    }

    pub fn put(&mut self, text: &str) {
        self.output.push_str(text);
    }

    /// Copies `prefix` if it is next, and returns whether it was.
    pub fn take(&mut self, prefix: &str) -> bool {
        let is_next = self.rest.starts_with(prefix);
        if is_next {
            self.copy(prefix.len());
        }
        is_next
    }

    pub fn next(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.copy(next.len_utf8());
        Some(next)
    }

    fn until(&mut self, is_end: impl Fn(char) -> bool) {
        self.copy(self.rest.find(is_end).unwrap_or(self.rest.len()));
    }

    /// Runs `scan`, and returns its text instead of leaving that in the output.
    pub fn captured(&mut self, scan: impl FnOnce(&mut Self)) -> String {
        let start = self.output.len();
        scan(self);
        self.output.split_off(start)
    }

    /// Peeks at the next word. It knows no quoting, so it suits only keywords and names.
    pub fn token(&self) -> &'a str {
        let token = self.rest.split(ends_word).next().unwrap_or_default();
        let is_continued = self.rest.get(token.len()..).is_some_and(|it| it.starts_with('\n'));
        if is_continued { token.strip_suffix('\\').unwrap_or(token) } else { token }
    }

    pub fn blanks(&mut self) {
        while self.take(" ") || self.take("\t") || self.take("\\\n") {}
    }

    /// Copies blanks, comments, line breaks and the here-documents after them.
    pub fn lines(&mut self) {
        loop {
            self.blanks();
            if self.rest.starts_with('#') {
                self.until(|c| c == '\n');
            }
            if !self.take("\n") {
                return;
            }
            self.here_documents();
        }
    }

    pub fn begins_word(&self) -> bool {
        self.rest.starts_with(|next| !ends_word(next) && next != '#')
            || ["<(", ">("].iter().any(|opening| self.rest.starts_with(opening))
    }

    pub fn word(&mut self, is_piped: bool) {
        let length = self.rest.len();
        loop {
            if self.take("<(") || self.take(">(") {
                self.substitution(')', is_piped);
            } else if self.rest.len() < length && self.take("(") {
                // An array or an extended glob.
                self.balanced('(', ')', is_piped);
            } else if self.rest.is_empty() || self.rest.starts_with(ends_word) {
                return;
            } else {
                self.part(false, is_piped);
            }
        }
    }

    pub fn brackets(&mut self) {
        self.take("(");
        self.balanced('(', ')', false);
    }

    fn code(&mut self, is_bracketed: bool) {
        let parts = self.script(is_bracketed);
        self.output += &rewrite::write(&parts, self.known);
    }

    /// Copies one character of a word, or one quotation or expansion.
    fn part(&mut self, is_quoted: bool, is_piped: bool) {
        if self.nesting >= MAX_NESTING {
            return self.copy(self.rest.len());
        }
        self.nesting += 1;
        if self.take("\\") {
            self.next();
        } else if self.rest.starts_with("$((") {
            self.copy(2);
            self.balanced('(', ')', is_piped);
        } else if self.take("$(") {
            self.substitution(')', is_piped);
        } else if self.take("`") {
            self.substitution('`', is_piped);
        } else if self.take("${") {
            while !self.rest.is_empty() && !self.take("}") {
                self.part(is_quoted, is_piped);
            }
        } else if self.take("\"") {
            while !self.rest.is_empty() && !self.take("\"") {
                self.part(true, is_piped);
            }
        } else if !is_quoted && self.take("$'") {
            let start = self.output.len();
            while let Some(next) = self.next().filter(|next| *next != '\'') {
                if next == '\\' {
                    self.next();
                }
            }
            let quoted = self.output.split_off(start);
            self.output.push_str(&escape_high_bytes(&quoted, ""));
        } else if !is_quoted && self.take("'") {
            self.until(|c| c == '\'');
            self.next();
        } else {
            self.next();
        }
        self.nesting -= 1;
    }

    /// Rewrites the script in a command or process substitution, up to `end`.
    fn substitution(&mut self, end: char, is_piped: bool) {
        if self.nesting >= MAX_NESTING {
            return self.copy(self.rest.len());
        }
        // `$(<file)` runs no command, and is special only as it stands.
        let runs = !self.rest.trim_start().starts_with('<');
        if runs && !self.output.ends_with(">(") {
            self.output += &rewrite::regain_output(self.known);
        }
        if is_piped && runs {
            self.output += &format!(" {};", rewrite::untraced(DRAIN));
        }
        self.nesting += 1;
        if end == ')' {
            self.code(true);
        } else {
            let mut is_escaped = false;
            let length = self.rest.find(|next| {
                let is_end = next == end && !is_escaped;
                is_escaped = next == '\\' && !is_escaped;
                is_end
            });
            let (inside, rest) = self.rest.split_at(length.unwrap_or(self.rest.len()));
            self.rest = inside;
            self.code(false);
            self.rest = rest;
        }
        self.next();
        self.nesting -= 1;
    }

    fn balanced(&mut self, opening: char, closing: char, is_piped: bool) {
        let mut open = 1usize;
        while open > 0
            && let Some(next) = self.rest.chars().next()
        {
            if next == '#' && self.output.ends_with(char::is_whitespace) {
                self.until(|c| c == '\n');
            }
            open = open + usize::from(next == opening) - usize::from(next == closing);
            self.part(false, is_piped);
        }
    }

    pub fn expect_document(&mut self, typed: &str, strips_tabs: bool) {
        let end = typed.replace(['\'', '"', '\\'], "");
        self.pending_documents.push(HereDocument { expands: end == typed, end, strips_tabs });
    }

    fn here_documents(&mut self) {
        for HereDocument { end, strips_tabs, expands } in
            std::mem::take(&mut self.pending_documents)
        {
            let is_end = |line: &&str| {
                end == if strips_tabs { line.trim_start_matches('\t') } else { line }
                    .trim_end_matches('\n')
            };
            let lines = self.rest.split_inclusive('\n').take_while(|line| !is_end(line));
            let (body, rest) = self.rest.split_at(lines.map(str::len).sum());
            self.rest = body;
            while expands && !self.rest.is_empty() {
                self.part(true, false);
            }
            self.copy(self.rest.len());
            self.rest = rest;
            self.until(|c| c == '\n');
            self.take("\n");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewrite_script(text: &str) -> String {
        super::rewrite_script(text, &mut ScriptFacts::default())
    }

    #[test]
    fn data_and_patterns_are_left_alone() {
        for text in [
            "echo 'a | while b' \"c | { d\" $'e\\' | if f' # g | (h)",
            "cat <<'E' <<-F\n\tE\na | while b\nE\n\tc | (d)\n\tF\n",
            "[[ a =~ ^(b|(c))$ ]]; ((d|(e))); echo $((f|(g))) @(h|(i)) ${j//|(/k}",
            "case $a in b|if) c || (d) ;; esac; e >| f",
            "a=(b # it's\n c); echo 'd | (e)'",
        ] {
            assert_eq!(rewrite_script(text), text);
        }
    }

    #[test]
    fn an_argument_is_never_taken_for_a_command() {
        let mut random = fastrand::Rng::with_seed(7);
        let words =
            "do then else sh bash exec export -f case in esac if fi done { } ! time [[ ]] x";
        let words: Vec<&str> = words.split(' ').collect();
        let frames = [
            "echo@",
            "a=b c@ > o",
            "for s in@; do :; done",
            "if ! case sh in a|sh) b@;; (bash) ;; esac; then c@; fi",
            "a=(@ ) b \"$(c@)\" `d@` | e@",
        ];
        for _ in 0..5_000 {
            let mut word = |_| {
                let gap = random.choice([" ", "\t", " \\\n", " \\\n  "]).unwrap();
                format!("{gap}{}", random.choice(&words).unwrap())
            };
            let arguments: String = (0..6).map(&mut word).collect();
            let text = random.choice(frames).unwrap().replace('@', &arguments);
            assert_eq!(rewrite_script(&text), text);
        }
    }

    #[test]
    fn any_text_keeps_its_lines_and_its_words() {
        let mut random = fastrand::Rng::with_seed(5);
        let pieces = "| ( ) $( ${ } ` ' \" \\ << \n é while for do done case in esac { # [[ $(( <( \
            ; ;; & < > &> function coproc";
        let pieces: Vec<&str> = pieces.split(' ').chain([" "; 12]).collect();
        for _ in 0..20_000 {
            let text: String = (0..16).map(|_| *random.choice(&pieces).unwrap()).collect();
            let output = rewrite_script(&text);
            for kept in ['é', '\n', '`', '#'] {
                assert_eq!(output.matches(kept).count(), text.matches(kept).count(), "{text:?}");
            }
        }
        assert_eq!(rewrite_script(&"|\"$(<(".repeat(100_000)).lines().count(), 1);
    }
}
