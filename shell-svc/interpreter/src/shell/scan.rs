//! Marks who owns each pipe in a script's text.
//!
//! bashkit gives a stage's pipe to the first command that could stream from it, and never takes it
//! back, so `ls | while read f; do date; done` would stop after one line. A compound stage is
//! therefore made to begin by turning its pipe into a real one, which its commands then share. And
//! a substitution in a simple stage's words begins by having the pipe buffered for the stage.
//!
//! Smaller repairs ride along: bashkit's `exec` would only return from a function, its `export -f`
//! would reach no nested shell, its `bash` would not stream, and its `$'\xe9'` would be a character.
//! No line break is added or removed.

use std::collections::BTreeSet;

use super::builtins::{DRAIN, EXEC, EXPORT, NAMED, OWN};
use crate::escape;

/// Deeper than bashkit parses.
const MAX_NESTING: usize = 200;

/// Adds the names of the functions that `text` defines to `functions`.
pub fn mark(text: &str, functions: &mut BTreeSet<String>) -> String {
    let mut scanner =
        Scanner { rest: text, marked: String::new(), here: Vec::new(), nesting: 0, functions };
    scanner.code(None);
    scanner.marked + scanner.rest
}

/// Puts escaped text in the place of each `\xHH` or `\NNN` above ASCII. `zero` precedes octal digits.
pub fn spell_bytes(text: &str, zero: &str) -> String {
    let byte = |digits: Option<&str>, radix| {
        let digits =
            digits.filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))?;
        u8::from_str_radix(digits, radix).ok().filter(|byte| !byte.is_ascii())
    };
    let (mut bytes, mut rest) = (Vec::new(), text);
    while let Some((before, after)) = rest.split_once('\\') {
        bytes.extend(escape::decode(before));
        let hex = byte(after.strip_prefix('x').and_then(|digits| digits.get(..2)), 16);
        let octal = byte(after.strip_prefix(zero).and_then(|digits| digits.get(..3)), 8);
        let (spelled, length) = match (hex, octal) {
            (Some(byte), _) => (vec![byte], 3),
            (_, Some(byte)) => (vec![byte], 3 + zero.len()),
            _ if after.starts_with('\\') => (b"\\\\".to_vec(), 1),
            _ => (b"\\".to_vec(), 0),
        };
        bytes.extend(spelled);
        rest = after.get(length..).unwrap_or_default();
    }
    bytes.extend(escape::decode(rest));
    escape::encode(&bytes)
}

/// Every word that could name a command, and many that do not.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| c.is_whitespace() || ";|&()<>`'\"\\".contains(c));
    let quoted_paths =
        text.split(['\'', '"']).filter(|part| part.contains('/') && !part.contains('\n'));
    words
        .chain(quoted_paths)
        .filter(|word| !word.is_empty() && word.len() < 256 && !word.contains(['$', '=']))
}

struct Here {
    end: String,
    /// Tabs may precede the end.
    strips: bool,
    expands: bool,
}

struct Scanner<'a> {
    rest: &'a str,
    marked: String,
    /// The here-documents that begin on the next line.
    here: Vec<Here>,
    nesting: usize,
    functions: &'a mut BTreeSet<String>,
}

impl<'a> Scanner<'a> {
    fn copy(&mut self, bytes: usize) {
        let (taken, rest) = self.rest.split_at_checked(bytes).unwrap_or((self.rest, ""));
        self.marked.push_str(taken);
        self.rest = rest;
    }

    fn take(&mut self, prefix: &str) -> bool {
        let is_next = self.rest.starts_with(prefix);
        if is_next {
            self.copy(prefix.len());
        }
        is_next
    }

    fn next(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.copy(next.len_utf8());
        Some(next)
    }

    fn until(&mut self, is_end: impl Fn(char) -> bool) {
        self.copy(self.rest.find(is_end).unwrap_or(self.rest.len()));
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        let after = self.rest.strip_prefix(keyword);
        after.is_some_and(|after| after.starts_with(char::is_whitespace)) && self.take(keyword)
    }

    fn insert(&mut self, builtin: &str) {
        // The redirection keeps it out of `set -x`.
        self.marked.push_str(&format!(" {{ {builtin}; }} 2>/dev/null;"));
    }

    fn execs_a_program(&self) -> bool {
        let operand = self.rest.strip_prefix("exec ").unwrap_or_default().trim_start_matches(' ');
        operand.starts_with(|c: char| c.is_alphabetic() || "\"$'./~".contains(c))
    }

    fn word(&self) -> &'a str {
        self.rest
            .split(|c: char| c.is_whitespace() || ";()&|".contains(c))
            .next()
            .unwrap_or_default()
    }

    fn code(&mut self, end: Option<char>) {
        let (mut open, mut cases) = (0usize, 0usize);
        // Whether the stage reads a pipe, and whether its first word is still to come.
        let (mut is_piped, mut is_first) = (false, false);
        let (mut begins_word, mut in_test, mut awaits_do) = (true, false, false);
        while let Some(next) = self.rest.chars().next() {
            if Some(next) == end && (next == '`' || open + cases == 0) {
                return self.copy(1);
            }
            if is_first && !next.is_whitespace() && next != '#' && !self.rest.starts_with("\\\n") {
                is_first = false;
                let is_subshell = !self.rest.starts_with("((") && self.take("(");
                if is_subshell || ["while", "until", "if", "{"].iter().any(|it| self.keyword(it)) {
                    self.insert(&format!("{OWN} $BASH_SUBSHELL"));
                    open += usize::from(is_subshell);
                    (is_piped, begins_word) = (false, true);
                } else if self.keyword("for") || self.keyword("select") {
                    awaits_do = true;
                } else if self.keyword("case") {
                    self.until(|c| !c.is_whitespace());
                    self.marked.push_str(&format!("$({DRAIN})"));
                    cases += 1;
                } else if matches!(self.word(), name @ ("cat" | "grep" | "tr") if self.functions.contains(name))
                {
                    // bashkit would keep the pipe for its own utility of this name.
                    self.marked.push_str(&format!("$({DRAIN})"));
                }
                continue;
            }
            if begins_word {
                if next == '#' {
                    self.until(|c| c == '\n');
                    continue;
                } else if awaits_do && self.keyword("do") {
                    self.insert(DRAIN);
                    awaits_do = false;
                    continue;
                }
                let word = self.word();
                let after = self.rest.get(word.len()..).unwrap_or_default().trim_start_matches(' ');
                let is_defined = after.starts_with("()") || self.marked.ends_with("function ");
                self.functions.extend(is_defined.then(|| word.to_owned()));
                let before = self.marked.trim_end_matches([' ', '\t']);
                let begins_command = before.is_empty()
                    || before.ends_with([';', '\n', '(', '{', '&', '|'])
                    || (before.ends_with(')') && cases > 0)
                    || matches!(
                        before.rsplit([' ', '\t', '\n', ';']).next(),
                        Some("do" | "then" | "else")
                    );
                match word {
                    "exec" if begins_command && !in_test && self.execs_a_program() => {
                        self.marked.push_str(EXEC.trim_end_matches("exec"));
                    }
                    "export"
                        if begins_command && !in_test && self.rest.starts_with("export -f ") =>
                    {
                        self.marked.push_str(EXPORT.trim_end_matches("export"));
                    }
                    "bash" | "sh" if begins_command && !in_test && cases == 0 && !is_defined => {
                        self.marked.push_str(&format!("{NAMED} "));
                    }
                    "[[" => in_test = true,
                    "]]" => in_test = false,
                    "case" if begins_command => cases += 1,
                    "esac" if begins_command => cases = cases.saturating_sub(1),
                    _ => {}
                }
            }
            let began_word = std::mem::replace(&mut begins_word, true);
            if ["<<<", ">|", ">&", "<&", "&>"].iter().any(|operator| self.take(operator)) {
                continue;
            } else if self.take("<<") {
                self.here_end();
            } else if self.take("<(") || self.take(">(") {
                self.substitution(')', is_piped);
            } else if self.rest.starts_with("((") || (next == '(' && !began_word && !in_test) {
                // Arithmetic, an array, an extended glob, or the `()` of a function.
                self.copy(1);
                self.balanced('(', ')', is_piped);
            } else if self.take("||") || self.take(";") || self.take("&") {
                is_piped = false;
            } else if self.take("|&") || self.take("|") {
                (is_piped, is_first) = (!in_test, !in_test);
            } else if self.take("\n") {
                is_piped &= is_first;
                self.here_documents();
            } else if self.take("(") {
                open += 1;
            } else if self.take(")") {
                open = open.saturating_sub(1);
            } else {
                begins_word = next.is_whitespace() || self.rest.starts_with("\\\n");
                self.part(false, is_piped);
            }
        }
    }

    /// One character of a word, or one quotation or expansion.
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
            let start = self.marked.len();
            while let Some(next) = self.next().filter(|next| *next != '\'') {
                if next == '\\' {
                    self.next();
                }
            }
            let quoted = self.marked.split_off(start);
            self.marked.push_str(&spell_bytes(&quoted, ""));
        } else if !is_quoted && self.take("'") {
            self.until(|c| c == '\'');
            self.next();
        } else {
            self.next();
        }
        self.nesting -= 1;
    }

    fn substitution(&mut self, end: char, is_piped: bool) {
        if self.nesting >= MAX_NESTING {
            return self.copy(self.rest.len());
        }
        // `$(<file)` runs no command, and is special only as it stands.
        if is_piped && !self.rest.trim_start().starts_with('<') {
            self.insert(DRAIN);
        }
        self.nesting += 1;
        self.code(Some(end));
        self.nesting -= 1;
    }

    fn balanced(&mut self, opening: char, closing: char, is_piped: bool) {
        let mut open = 1usize;
        while let Some(next) = self.rest.chars().next().filter(|_| open > 0) {
            if next == '#' && self.marked.ends_with(char::is_whitespace) {
                self.until(|c| c == '\n');
            }
            open = open + usize::from(next == opening) - usize::from(next == closing);
            self.part(false, is_piped);
        }
    }

    fn here_end(&mut self) {
        let strips = self.take("-");
        self.until(|c| c != ' ' && c != '\t');
        let start = self.marked.len();
        while self.rest.starts_with(|c: char| !c.is_whitespace() && !";|&()<>".contains(c)) {
            self.part(false, false);
        }
        let typed = self.marked.get(start..).unwrap_or_default();
        let end = typed.replace(['\'', '"', '\\'], "");
        self.here.push(Here { expands: end == typed, end, strips });
    }

    fn here_documents(&mut self) {
        for Here { end, strips, expands } in std::mem::take(&mut self.here) {
            let is_end = |line: &&str| {
                end == if strips { line.trim_start_matches('\t') } else { line }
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

    fn mark(text: &str) -> String {
        super::mark(text, &mut BTreeSet::new())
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
            assert_eq!(mark(text), text);
        }
    }

    #[test]
    fn any_text_is_kept_whole() {
        let mut random = fastrand::Rng::with_seed(5);
        let pieces = "| ( ) $( ${ } ` ' \" \\ << \n é while for do case { # [[ $(( <(".split(' ');
        let pieces: Vec<&str> = pieces.chain([" "; 6]).collect();
        for _ in 0..20_000 {
            let text: String = (0..16).map(|_| *random.choice(&pieces).unwrap()).collect();
            let mut marked = mark(&text).replace(&format!("$({DRAIN})"), "");
            for builtin in [&format!("{OWN} $BASH_SUBSHELL"), DRAIN] {
                marked = marked.replace(&format!(" {{ {builtin}; }} 2>/dev/null;"), "");
            }
            assert_eq!(marked, text);
        }
        assert_eq!(mark(&"|\"$(<(".repeat(100_000)).lines().count(), 1);
    }
}
