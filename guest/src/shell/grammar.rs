//! Finds where each command begins and ends. Text that is no valid script is kept as it is, for
//! bashkit to complain of.

use super::refusals;
use super::scan::{MAX_NESTING, Scanner, ends_word, is_arithmetic};
use super::syntax::{Command, Kind, Part, Redirect};
use super::test::{BINARY, UNARY, letter};

/// The redirection operators, longest first so that no prefix matches early.
const OPERATORS: &[&str] =
    &["<<<", "<<-", "&>>", "<<", "<&", "<>", ">>", ">&", ">|", "&>", "<", ">"];
/// The keywords that end a compound command.
const CLOSERS: &[&str] = &["}", "done", "esac", "fi"];
/// The keywords that a command follows.
const LEADERS: &[&str] = &["!", "do", "elif", "else", "then", "time"];

impl Scanner<'_> {
    /// Parses up to the end of the text, or to an unmatched `)` if it `is_bracketed`.
    pub fn script(&mut self, is_bracketed: bool) -> Vec<Part> {
        let mut parts = self.list();
        while !(self.rest.is_empty() || is_bracketed && self.rest.starts_with(')')) {
            let stray = self.token().len().max(1);
            parts.push(self.text(|it| it.copy(stray)));
            parts.extend(self.list());
        }
        parts
    }

    fn text(&mut self, scan: impl FnOnce(&mut Self)) -> Part {
        Part::Text(self.captured(scan))
    }

    /// Parses commands up to whatever could close a compound command.
    fn list(&mut self) -> Vec<Part> {
        let mut parts = Vec::new();
        // Where the and-or list begins, whether it goes on, and the next stage of its pipeline.
        let (mut start, mut goes_on, mut stage) = (0, false, 0);
        loop {
            parts.push(self.text(Self::lines));
            let token = self.token();
            let is_next = |operator: &&str| self.rest.starts_with(operator);
            if self.rest.is_empty()
                || CLOSERS.contains(&token)
                || [")", ";;", ";&"].iter().any(is_next)
            {
                return parts;
            }
            let separator = ["||", "&&", "|&", "|", ";", "&"].into_iter().find(is_next);
            if let Some(separator) = separator
                && !self.rest.starts_with("&>")
            {
                self.skip(separator);
                goes_on = !matches!(separator, ";" | "&");
                let last = parts.iter_mut().rfind(|part| matches!(part, Part::Command(_)));
                let written = match (separator, last) {
                    ("|" | "|&", Some(Part::Command(last))) => {
                        (last.feeds, stage) = (true, last.stage + 1);
                        if separator == "|&" {
                            let (number, target) = ("2".into(), "1".into());
                            let both = Redirect { number, operator: ">&", target, assigns: false };
                            last.parts.push(Part::Redirect(both));
                        }
                        "|"
                    }
                    ("&", Some(_)) => {
                        let job = parts.split_off(start.min(parts.len()));
                        let job = Command { kind: Kind::Job, parts: job, ..Command::default() };
                        parts.push(Part::Command(job));
                        ";"
                    }
                    _ => separator,
                };
                parts.push(Part::Text(written.into()));
                continue;
            }
            if !goes_on {
                start = parts.len();
            }
            goes_on = matches!(token, "!" | "time");
            if LEADERS.contains(&token) {
                parts.push(self.text(Self::leader));
            } else {
                let stage = std::mem::take(&mut stage);
                parts.push(Part::Command(Command { stage, ..self.command() }));
            }
        }
    }

    fn leader(&mut self) {
        let leader = self.token();
        self.copy(leader.len());
        self.blanks();
        if (leader, self.token()) == ("time", "-p") {
            self.copy(2);
        }
    }

    fn command(&mut self) -> Command {
        let mut parts = Vec::new();
        if self.nesting >= MAX_NESTING {
            parts.push(self.text(|it| it.copy(it.rest.len())));
            return Command { parts, ..Command::default() };
        }
        self.nesting += 1;
        let start = self.rest;
        let outer = self.refusal.take();
        let outer_replacements = std::mem::take(&mut self.replacements);
        if self.token() == "coproc" {
            // It is refused, but must first be parsed.
            self.skip("coproc");
            self.blanks();
            let name = self.token();
            if self.rest.get(name.len()..).is_some_and(|it| it.trim_start().starts_with(['{', '(']))
            {
                self.skip(name);
                self.blanks();
            }
        }
        let kind = match self.compound(&mut parts) {
            Some(kind) => {
                while self.redirect(&mut parts) {}
                kind
            }
            None => self.simple(&mut parts),
        };
        self.nesting -= 1;
        let typed = start.get(..start.len() - self.rest.len()).unwrap_or_default();
        let refusal = std::mem::replace(&mut self.refusal, outer);
        let refusal = refusal.or(refusals::of_command(&kind, typed));
        let replacements = std::mem::replace(&mut self.replacements, outer_replacements);
        Command { refusal, replacements, kind, parts, ..Command::default() }
    }

    /// Parses a compound command or a function's definition, if one is next.
    fn compound(&mut self, parts: &mut Vec<Part>) -> Option<Kind> {
        let opener = if self.rest.starts_with('(') { "(" } else { self.token() };
        let (kind, closer) = match opener {
            "(" if self.rest.strip_prefix("((").is_some_and(is_arithmetic) => {
                parts.push(self.text(Self::brackets));
                return Some(Kind::Compound);
            }
            "[[" => {
                parts.push(self.text(Self::test));
                return Some(Kind::Compound);
            }
            "(" => (Kind::Subshell, ")"),
            "{" => (Kind::Compound, "}"),
            "if" => (Kind::Compound, "fi"),
            "case" => (Kind::Compound, "esac"),
            "for" | "select" | "until" | "while" => (Kind::Compound, "done"),
            _ => return self.definition(parts),
        };
        parts.push(self.text(|it| it.copy(opener.len())));
        match opener {
            "case" => self.branches(parts),
            "for" | "select" => {
                parts.push(self.text(Self::loop_head));
                parts.extend(self.list());
            }
            _ => parts.extend(self.list()),
        }
        if self.token() != closer && !(closer == ")" && self.rest.starts_with(')')) {
            return Some(Kind::Unfinished);
        }
        parts.push(self.text(|it| it.copy(closer.len())));
        Some(kind)
    }

    fn definition(&mut self, parts: &mut Vec<Part>) -> Option<Kind> {
        let start = self.rest;
        let has_keyword = self.token() == "function";
        if has_keyword {
            parts.push(self.text(|it| {
                it.take("function");
                it.blanks();
            }));
        }
        let name = self.token();
        let after = self.rest.get(name.len()..)?.trim_start_matches([' ', '\t']);
        let after =
            after.strip_prefix('(').and_then(|it| it.trim_start_matches(' ').strip_prefix(')'));
        if !has_keyword && (after.is_none() || name.contains(['=', '$', '"', '\'', '`', '\\'])) {
            return None;
        }
        self.known.functions.insert(name.to_owned());
        parts.push(self.text(|it| {
            it.copy(after.map_or(name.len(), |after| it.rest.len() - after.len()));
            it.lines();
        }));
        parts.push(Part::Command(self.command()));
        // A here-document of its last line lies beyond its end.
        let beyond = if self.awaits_document() { 0 } else { self.rest.len() };
        let typed = start.get(..start.len() - beyond).unwrap_or_default();
        Some(Kind::Definition(self.known.originals.add(typed)))
    }

    /// Copies a `[[ … ]]`. Its tests of files and options are handed to [our `test`](super::test).
    fn test(&mut self) {
        let mut begins_a_test = true;
        while !self.rest.is_empty() && self.token() != "]]" {
            if self.take("\\\n") {
            } else if self.rest.starts_with(ends_word) {
                begins_a_test |= self.rest.starts_with("&&") || self.rest.starts_with("||");
                self.next();
            } else if begins_a_test && !matches!(self.token(), "[[" | "!") {
                begins_a_test = false;
                self.single_test();
            } else if self.take("=~") {
                self.blanks();
                let start = self.rest;
                self.word();
                let typed = start.get(..start.len() - self.rest.len()).unwrap_or_default();
                self.refusal = self.refusal.or(refusals::of_regex(typed, self.known.reads_matches));
            } else {
                self.word();
            }
        }
        self.take("]]");
    }

    fn single_test(&mut self) {
        let first = self.captured(Self::word);
        let gap = self.captured(Self::blanks);
        let next = self.token();
        let is_operand = self.begins_word() && !matches!(next, "]]" | "=" | "==" | "!=" | "=~");
        // An assignment expands its word as `[[` does.
        let (assigned, test) = if BINARY.contains(&next) {
            self.skip(next);
            self.blanks();
            let second = self.captured(Self::word);
            (format!("_0={first} _1={second}"), format!("\"$_0\" {next} \"$_1\""))
        } else if matches!(first.as_str(), "-n" | "-z") && is_operand {
            // bashkit would take a value such as `&&` for an operator, unless it is compared.
            let (word, operator) =
                (self.captured(Self::word), if first == "-n" { "!=" } else { "==" });
            return self.put(&format!("{word} {operator} ''"));
        } else if let ("-o", Some(letter)) = (first.as_str(), letter(next)) {
            // A substitution would not see `errexit`.
            self.skip(next);
            return self.put(&format!("$- == *{letter}*"));
        } else if UNARY.contains(&first.as_str()) && is_operand {
            (format!("_0={}", self.captured(Self::word)), format!("{first} \"$_0\""))
        } else {
            return self.put(&(first + &gap));
        };
        self.put(&super::rewrite::condition(&assigned, &test));
    }

    fn loop_head(&mut self) {
        self.blanks();
        if self.rest.starts_with('(') {
            return self.brackets();
        }
        self.word();
        self.lines();
        if self.token() == "in" {
            while self.begins_word() {
                self.word();
                self.blanks();
            }
        }
    }

    /// Parses a `case`, from its word to just before `esac`.
    fn branches(&mut self, parts: &mut Vec<Part>) {
        parts.push(self.text(|it| {
            it.blanks();
            it.word();
            it.lines();
            it.take("in");
            it.lines();
        }));
        while !self.rest.is_empty() && self.token() != "esac" {
            parts.push(self.text(|it| {
                it.take("(");
                it.blanks();
                while it.begins_word() || it.take("|") {
                    it.word();
                    it.blanks();
                }
                it.take(")");
            }));
            parts.extend(self.list());
            let Some(end) = [";;&", ";;", ";&"].into_iter().find(|it| self.rest.starts_with(it))
            else {
                return;
            };
            parts.push(self.text(|it| {
                it.take(end);
                it.lines();
            }));
        }
    }

    /// Parses a simple command.
    fn simple(&mut self, parts: &mut Vec<Part>) -> Kind {
        let mut words = Vec::<String>::new();
        loop {
            if self.redirect(parts) {
                continue;
            }
            let before = self.rest;
            let gap = self.text(Self::blanks);
            if !self.begins_word() {
                self.rest = before;
                break;
            }
            let word = self.captured(|it| it.word());
            if !words.is_empty() || !is_assignment(&word) {
                words.push(word.clone());
            }
            parts.extend([gap, Part::Text(word)]);
        }
        self.known.sets_traps |= self.nesting > 1 && words.first().is_some_and(|it| it == "trap");
        Kind::Simple(words)
    }

    /// Takes a redirection, with the blanks before it, if one is next.
    fn redirect(&mut self, parts: &mut Vec<Part>) -> bool {
        let before = self.rest;
        let lead = self.text(Self::blanks);
        let token = self.token();
        let is_number = token.bytes().all(|byte| byte.is_ascii_digit())
            || token.strip_prefix('{').and_then(|it| it.strip_suffix('}')).is_some_and(is_name);
        let after = self.rest.get(token.len()..).unwrap_or_default();
        let operator = OPERATORS.iter().find(|operator| after.starts_with(**operator));
        let is_word = after.starts_with("<(") || after.starts_with(">(");
        let is_apart = !token.is_empty() && after.starts_with('&');
        let operator = if is_number && !is_word && !is_apart { operator } else { None };
        let Some(operator) = operator else {
            self.rest = before;
            return false;
        };
        self.rest = after.get(operator.len()..).unwrap_or_default();
        let gap = self.captured(Self::blanks);
        if !self.begins_word() {
            parts.extend([lead, Part::Text(format!("{token}{operator}{gap};"))]);
            return true;
        }
        let (start, assignments) = (self.rest, self.assignments);
        let mut target = self.captured(Self::word);
        if matches!(*operator, "<<" | "<<-") {
            let typed = start.get(..start.len() - self.rest.len()).unwrap_or_default();
            target = self.expect_document(typed, *operator == "<<-");
        }
        let assigns = self.assignments > assignments;
        let redirect = Redirect { number: token.to_owned(), operator, target, assigns };
        parts.extend([lead, Part::Text(gap), Part::Redirect(redirect)]);
        true
    }
}

fn is_name(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte == b'_' || byte.is_ascii_alphanumeric())
}

fn is_assignment(word: &str) -> bool {
    let target = word.split_once('=').map_or("", |(target, _)| target.trim_end_matches('+'));
    is_name(target.split('[').next().unwrap_or_default())
}
