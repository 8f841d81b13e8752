//! Reads a script's words. [`super::grammar`] finds its commands, and [`super::rewrite`] rewrites them.
//!
//! Within words it rewrites the substitutions and `$$`. It also repairs `$'\xe9'`, which to bashkit
//! would be a character.

use super::listing::STORED;
use super::refusals;
use super::rewrite::{self, ScriptFacts};
use super::steps::{PID, PROCESS};
use super::syntax::Refusal;
use crate::escape::{self, inert};

/// Stands on each side of a here-document's number, until its text has been read.
const DOCUMENT: &str = "\u{10FF00}document\u{10FF00}";
/// Text that is nested deeper is copied unchanged. bashkit's own limit is lower.
pub const MAX_NESTING: usize = 200;
/// bashkit leaves out elements of these arrays that bash has.
const CALL_STACK: &[&str] = &["BASH_LINENO[", "BASH_SOURCE[", "FUNCNAME["];

/// Returns the script with all repairs made, and adds what it shows to `known`.
pub fn rewrite_script(text: &str, known: &mut ScriptFacts) -> String {
    known.traces |= may_set(text, "xtrace", 'x');
    known.forbids_unset |= may_set(text, "nounset", 'u');
    known.reads_matches |= text.contains("BASH_REMATCH");
    known.draws |= text.contains("RANDOM");
    let pass = |known: &mut ScriptFacts| {
        let mut scanner = Scanner::new(text, 0, known);
        let parts = scanner.script(false);
        scanner.output = rewrite::write(&parts, scanner.known);
        scanner.finish()
    };
    let facts = |known: &ScriptFacts| (known.functions.len(), known.sets_traps);
    let before = facts(known);
    let output = pass(known);
    // A substitution may call a function that is defined further on.
    if before == facts(known) { output } else { pass(known) }
}

/// Whether a script may turn on the option with this name and letter.
fn may_set(text: &str, option: &str, letter: char) -> bool {
    let mut lines = text.split("set ").skip(1).filter_map(|it| it.lines().next());
    lines.any(|line| {
        let mut words = line.split([' ', ';']).take(8);
        words.any(|word| word == option || (word.starts_with('-') && word.contains(letter)))
    })
}

/// Splits a variable's name from the start of `text`, with its subscript if that has no effect.
fn split_variable(text: &str) -> (&str, &str) {
    let is_in_name = |it: char| it == '_' || it.is_ascii_alphanumeric();
    let rest = text.trim_start_matches(is_in_name);
    let is_plain = |subscript: &str| {
        subscript.chars().all(|it| is_in_name(it) || "$\"+-. ".contains(it))
            && !["++", "--", "RANDOM"].iter().any(|it| subscript.contains(it))
    };
    let element = rest.strip_prefix('[').and_then(|it| it.split_once(']'));
    let rest = element.filter(|(subscript, _)| is_plain(subscript)).map_or(rest, |(_, it)| it);
    text.split_at(text.len() - rest.len())
}

/// Whether the text after a `((` is arithmetic, and not a subshell inside another.
pub fn is_arithmetic(text: &str) -> bool {
    let mut open = 0usize;
    for (at, next) in text.char_indices() {
        match next {
            '(' => open += 1,
            ')' if open == 0 => return text.get(at..).is_some_and(|it| it.starts_with("))")),
            ')' => open -= 1,
            _ => {}
        }
    }
    true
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
    /// Its place among the scanner's `documents`.
    number: usize,
}

/// Where an expansion stands. Outside a plain word, bashkit reads it from raw text.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Word,
    Braces,
    Arithmetic,
}

/// Moves through a script, copying it from `rest` to `output`.
pub struct Scanner<'a> {
    pub rest: &'a str,
    output: String,
    /// The here-documents that begin on the next line.
    pending_documents: Vec<HereDocument>,
    /// Each here-document's text, as the inside of a word in double quotes.
    documents: Vec<String>,
    /// How many expansions so far assign to a variable.
    pub assignments: usize,
    /// Why the command that is being read cannot run, as far as its words tell.
    pub refusal: Option<Refusal>,
    /// Its [`replacements`](super::syntax::Command::replacements) so far.
    pub replacements: Vec<String>,
    place: Place,
    pub nesting: usize,
    pub known: &'a mut ScriptFacts,
}

impl<'a> Scanner<'a> {
    fn new(rest: &'a str, nesting: usize, known: &'a mut ScriptFacts) -> Self {
        let (output, pending_documents, documents) = Default::default();
        Self {
            rest,
            output,
            pending_documents,
            documents,
            assignments: 0,
            refusal: None,
            replacements: Vec::new(),
            place: Place::Word,
            nesting,
            known,
        }
    }

    fn finish(self) -> String {
        self.with_documents(&self.output)
    }

    /// Puts each here-document in its place in `text`.
    fn with_documents(&self, text: &str) -> String {
        let document = |number: &str| self.documents.get(number.parse::<usize>().ok()?);
        let pieces = text.split(DOCUMENT).enumerate();
        let placed = |(at, piece)| match at % 2 {
            0 => piece,
            _ => document(piece).map_or("", String::as_str),
        };
        pieces.map(placed).collect()
    }

    pub fn awaits_document(&self) -> bool {
        !self.pending_documents.is_empty()
    }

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

    pub fn word(&mut self) {
        let (start, length) = (self.rest, self.rest.len());
        let mut is_pattern = false;
        loop {
            if let Some(opening) = ["<(", ">("].into_iter().find(|it| self.rest.starts_with(it)) {
                self.substitution(opening);
            } else if self.rest.len() < length && self.take("(") {
                // An array or an extended glob.
                self.balanced();
            } else if self.rest.is_empty() || self.rest.starts_with(ends_word) {
                let typed = start.get(..length - self.rest.len()).unwrap_or_default();
                self.known.descends |= is_pattern && (typed.contains('/') || typed.contains("**"));
                return;
            } else {
                is_pattern |= self.rest.starts_with(['*', '?', '[']);
                self.part(false);
            }
        }
    }

    pub fn brackets(&mut self) {
        self.take("(");
        self.arithmetic();
    }

    /// Drops `prefix` if it is next, and returns whether it was.
    pub fn skip(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    /// Copies one character of a word, or one quotation or expansion.
    fn part(&mut self, is_quoted: bool) {
        if self.nesting >= MAX_NESTING {
            return self.copy(self.rest.len());
        }
        self.nesting += 1;
        let start = self.rest;
        if self.take("\\") {
            self.next();
        } else if self.rest.strip_prefix("$((").is_some_and(is_arithmetic) {
            self.copy(2);
            self.arithmetic();
            let text = start.get(..start.len() - self.rest.len()).unwrap_or_default();
            let text =
                ["==", "!=", "<=", ">="].iter().fold(text.to_owned(), |it, op| it.replace(op, ""));
            self.assignments += usize::from(["=", "++", "--"].iter().any(|it| text.contains(it)));
        } else if self.rest.starts_with("$(") {
            self.substitution("$(");
        } else if self.skip("`") {
            self.backquotes(is_quoted);
        } else if self.skip("$$") || self.skip("${$}") {
            self.put(&format!("${{{PID}}}"));
        } else if self.skip("$BASHPID") || self.skip("${BASHPID}") {
            self.put(&format!("$((${{BASHPID}}+${{{PID}}}-1+${{{PROCESS}}}*4099))"));
        } else if self.take("${") {
            self.braces(is_quoted);
        } else if self.take("\"") {
            while !self.rest.is_empty() && !self.take("\"") {
                self.part(true);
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
        if start.starts_with('$') {
            let expansion = start.get(..start.len() - self.rest.len()).unwrap_or_default();
            self.refusal = self.refusal.or(refusals::of_expansion(expansion, self.rest));
        }
    }

    /// Copies the rest of a `${…}`.
    fn braces(&mut self, is_quoted: bool) {
        let (variable, operator) = split_variable(self.rest);
        self.assignments += usize::from(operator.starts_with(":=") || operator.starts_with('='));
        let outer = self.place;
        // Unless an operator follows, bashkit does not check that an element is set, and may not find
        // it inside other braces. This one removes nothing.
        let needs_operator = match outer {
            Place::Word => {
                self.known.forbids_unset && !CALL_STACK.iter().any(|it| variable.starts_with(it))
            }
            Place::Braces => true,
            Place::Arithmetic => false,
        };
        if needs_operator && variable.ends_with(']') && operator.starts_with('}') {
            self.copy(variable.len());
            self.put("%");
        }
        let operator = operator.trim_start_matches(['[', '@', '*', ']']);
        let has_pattern = operator.starts_with(['/', '#', '%']);
        // How many slashes come before the replacement.
        let mut slashes =
            ["//", "/"].iter().find(|it| operator.starts_with(**it)).map(|it| it.len() + 1);
        if outer == Place::Word {
            self.place = Place::Braces;
        }
        let (start, mut is_literal) = (self.output.len(), false);
        while !self.rest.is_empty() && !self.take("}") {
            if self.rest.starts_with('/') {
                slashes = slashes.map(|left| left.saturating_sub(1));
            }
            is_literal ^= is_quoted && self.rest.starts_with('\'');
            let part = self.rest;
            match slashes {
                Some(left) if self.rest.starts_with('$') => self.in_replacing(left == 0, is_quoted),
                // In double quotes bashkit removes the backslash twice.
                _ if is_quoted && has_pattern && !is_literal && self.take(r"\\") => self.put(r"\\"),
                _ => self.part(is_quoted),
            }
            let part = part.get(..part.len() - self.rest.len()).unwrap_or_default();
            if has_pattern && part.starts_with('"') && part.contains(r"\\") {
                self.refusal = self.refusal.or(Some(refusals::QUOTED_BACKSLASH));
            }
        }
        let has_quotes = || self.output.get(start..).is_some_and(|it| it.contains('"'));
        if slashes.is_some() && outer == Place::Braces && has_quotes() {
            self.refusal = self.refusal.or(Some(refusals::NESTED_REPLACEMENT));
        }
        self.place = outer;
    }

    /// Copies an unquoted expansion in the pattern or the replacement of a `${name/…/…}`, which
    /// bashkit would end at the first unquoted brace.
    fn in_replacing(&mut self, is_replacement: bool, is_quoted: bool) {
        let braced = self.rest.strip_prefix("${");
        let (name, rest) = split_variable(braced.or(self.rest.get(1..)).unwrap_or_default());
        let is_name = !name.is_empty() && !name.starts_with('[');
        if is_replacement && is_name {
            self.replacements.push(name.to_owned());
        }
        let is_short = name.len() == 1 || !name.starts_with(|it: char| it.is_ascii_digit());
        let is_bare = is_name && is_short && !name.ends_with(']');
        if braced.is_none() {
            self.part(is_quoted);
        } else if let Some(rest) = rest.strip_prefix('}').filter(|_| is_bare) {
            let goes_on = rest.starts_with(|it: char| "_[".contains(it) || it.is_alphanumeric());
            self.put(&format!("${name}{}", if goes_on { "\"\"" } else { "" }));
            self.rest = rest;
        } else {
            if !is_replacement {
                self.refusal = self.refusal.or(Some(refusals::COMPUTED_PATTERN));
            }
            self.put("\"");
            self.part(is_quoted);
            self.put("\"");
        }
    }

    /// Rewrites the command or process substitution that is next, and begins with `opening`.
    fn substitution(&mut self, opening: &str) {
        if self.nesting >= MAX_NESTING {
            return self.copy(self.rest.len());
        }
        self.skip(opening);
        self.nesting += 1;
        let (assignments, place) =
            (self.assignments, std::mem::replace(&mut self.place, Place::Word));
        let parts = self.script(true);
        self.assignments = assignments;
        self.place = place;
        if self.skip(")") {
            let scripts = rewrite::substitution(opening, &parts, self.known);
            self.substitute(scripts);
        } else {
            self.output += &(opening.to_owned() + &rewrite::write(&parts, self.known));
        }
        self.nesting -= 1;
    }

    /// Rewrites the substitution after an opening backquote.
    fn backquotes(&mut self, is_quoted: bool) {
        let (mut script, mut rest) = (String::new(), self.rest.chars());
        loop {
            match rest.next() {
                None => return self.put("`"),
                Some('`') => break,
                Some('\\') => match rest.next() {
                    Some(next @ ('$' | '`' | '\\')) => script.push(next),
                    Some('"') if is_quoted => script.push('"'),
                    next => script.extend(['\\'].into_iter().chain(next)),
                },
                Some(next) => script.push(next),
            }
        }
        self.rest = rest.as_str();
        let mut inner = Scanner::new(&script, self.nesting, self.known);
        let parts = inner.script(false);
        let scripts = rewrite::substitution("$(", &parts, inner.known);
        let scripts = scripts.map(|script| inner.with_documents(&script));
        self.substitute(scripts);
    }

    fn substitute(&mut self, scripts: [String; 2]) {
        // Where bashkit reads a substitution from raw text, it may end at a brace or a bracket, and an
        // empty one counts as 0. So it gets nothing to misread, and in arithmetic only one.
        let word = self
            .output
            .get(self.output.floor_char_boundary(self.output.len().saturating_sub(256))..);
        let is_subscript = word.is_some_and(|word| word.rfind('[') > word.rfind(']'));
        let text = match self.place {
            _ if is_subscript => self.stored(&rewrite::joined(scripts)),
            Place::Arithmetic => self.stored(&rewrite::joined(scripts)),
            // Only the second script can tell that an earlier error has kept the first from running.
            Place::Braces => scripts.map(|script| self.stored(&script)).concat(),
            Place::Word => scripts.map(|script| format!("$({script})")).concat(),
        };
        self.output += &text;
    }

    /// Returns a substitution that names this script instead of holding it.
    fn stored(&mut self, script: &str) -> String {
        let script = self.with_documents(script);
        let lines: String = script.matches('\n').collect();
        format!("$(eval {STORED}{}{lines})", self.known.originals.add(&script))
    }

    fn arithmetic(&mut self) {
        let outer = std::mem::replace(&mut self.place, Place::Arithmetic);
        self.balanced();
        self.place = outer;
    }

    fn balanced(&mut self) {
        let mut open = 1usize;
        while open > 0
            && let Some(next) = self.rest.chars().next()
        {
            if next == '#' && self.output.ends_with(char::is_whitespace) {
                self.until(|c| c == '\n');
                continue;
            }
            open = open + usize::from(next == '(') - usize::from(next == ')');
            self.part(false);
        }
    }

    /// Returns the word that will hold the text of the here-document with this end.
    pub fn expect_document(&mut self, typed: &str, strips_tabs: bool) -> String {
        let end = typed.replace(['\'', '"', '\\'], "");
        let (expands, number) = (end == typed, self.documents.len());
        self.documents.push(String::new());
        self.pending_documents.push(HereDocument { end, strips_tabs, expands, number });
        format!("\"{DOCUMENT}{number}{DOCUMENT}\"")
    }

    /// Reads the here-documents that are due. Empty lines take their place.
    fn here_documents(&mut self) {
        for HereDocument { end, strips_tabs, expands, number } in
            std::mem::take(&mut self.pending_documents)
        {
            let mut body = String::new();
            let mut is_continued = false;
            for line in self.rest.split_inclusive('\n') {
                self.skip(line);
                self.output.extend(line.matches('\n'));
                let line =
                    if strips_tabs && !is_continued { line.trim_start_matches('\t') } else { line };
                let line = line.strip_suffix('\n').unwrap_or(line);
                if line == end && !is_continued {
                    break;
                }
                is_continued =
                    expands && line.bytes().rev().take_while(|it| *it == b'\\').count() % 2 == 1;
                body.extend([line, "\n"]);
            }
            let mut inner = Scanner::new(&body, self.nesting + 1, self.known);
            inner.document(expands);
            let checks = rewrite::document_checks(inner.refusal, &inner.replacements);
            let word = inner.finish() + &checks;
            if let Some(document) = self.documents.get_mut(number) {
                *document = word;
            }
        }
    }

    /// Turns a here-document's text into the inside of a word.
    fn document(&mut self, expands: bool) {
        while !self.rest.is_empty() {
            let special = self.rest.find(['$', '`', '\\']).filter(|_| expands);
            let (plain, rest) = self.rest.split_at(special.unwrap_or(self.rest.len()));
            self.put(&inert(plain));
            self.rest = rest;
            let name = rest.get(1..).unwrap_or_default();
            let length = match name.find(|it: char| it != '_' && !it.is_ascii_alphanumeric()) {
                _ if name.starts_with(|it: char| it.is_ascii_digit() || "@*#?-!".contains(it)) => 1,
                length => length.unwrap_or(name.len()),
            };
            if rest.is_empty() || self.skip("\\\n") {
            } else if let Some(escaped) = ["\\$", "\\`", "\\\\"].iter().find(|it| self.skip(it)) {
                self.put(&inert(escaped.get(1..).unwrap_or_default()));
            } else if ["`", "$(", "${", "$$", "$BASHPID"].iter().any(|it| rest.starts_with(it)) {
                self.part(true);
            } else if rest.starts_with('$') && length > 0 {
                let (name, rest) = name.split_at(length);
                self.put(&format!("${{{name}}}"));
                self.rest = rest;
            } else {
                self.put(&inert(rest.get(..1).unwrap_or_default()));
                self.rest = name;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shell::steps::STEP;

    fn rewrite_script(text: &str) -> String {
        super::rewrite_script(text, &mut ScriptFacts::default())
    }

    /// Returns the rewritten text without the steps that only take a command's output.
    fn without_output_steps(text: &str) -> String {
        let step = |name| format!("\"{STEP}/{name}/${{{PROCESS}}}\"");
        rewrite_script(text).replace(&format!(" 2>>{} >>{}", step("error"), step("out")), "")
    }

    #[test]
    fn data_and_patterns_are_left_alone() {
        for text in [
            "echo 'a | while b' \"c | { d\" $'e\\' | if f' # g | (h)",
            "[[ a =~ ^(b|(c))$ ]]; ((d|(e))); echo $((f|(g))) @(h|(i)) ${j//|(/k}",
            "case $a in b|if) c || d ;; esac",
            "a=(b # it's\n c); echo 'd | (e)'",
        ] {
            assert_eq!(without_output_steps(text), text);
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
            "a=b c@",
            "for s in@; do :; done",
            "if ! case sh in a|sh) b@;; (bash) ;; esac; then c@; fi",
            "a=(@ ) b && e@",
        ];
        for _ in 0..5_000 {
            let mut word = |_| {
                let gap = random.choice([" ", "\t", " \\\n", " \\\n  "]).unwrap();
                format!("{gap}{}", random.choice(&words).unwrap())
            };
            let arguments: String = (0..6).map(&mut word).collect();
            let text = random.choice(frames).unwrap().replace('@', &arguments);
            assert_eq!(without_output_steps(&text), text);
        }
    }

    #[test]
    fn any_text_is_rewritten_and_keeps_its_lines() {
        let mut random = fastrand::Rng::with_seed(5);
        let pieces = "| ( ) $( ${ } ` ' \" \\ << \n é while for do done case in esac { # [[ $(( <( \
            ; ;; & < > &> function coproc";
        let pieces: Vec<&str> = pieces.split(' ').chain([" "; 12]).collect();
        for _ in 0..20_000 {
            let text: String = (0..16).map(|_| *random.choice(&pieces).unwrap()).collect();
            let output = rewrite_script(&text);
            // A last comment gains a line break, and a here-document's expansions move.
            if !text.contains('#') && !text.contains("<<") {
                assert_eq!(output.matches('\n').count(), text.matches('\n').count(), "{text:?}");
            }
        }
        assert_eq!(rewrite_script(&"|\"$(<(".repeat(100_000)).lines().count(), 1);
    }
}
