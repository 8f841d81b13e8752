//! Finds where each command begins and ends. Text that is no valid script is kept as it is, for
//! bashkit to complain of.

use super::scan::{MAX_NESTING, Scanner, ends_word};
use super::syntax::{Command, Kind, Part, Redirect};

/// bashkit's `[[` finds these operators true of any word or file. So they are handed to its `test`,
/// which implements them or reports an error.
const LEFT_TO_TEST: &[&str] = &[
    "-G", "-L", "-N", "-O", "-R", "-S", "-b", "-c", "-g", "-h", "-k", "-o", "-p", "-r", "-u", "-w",
    "-x",
];

/// The redirection operators, longest first so that no prefix matches early.
const OPERATORS: &[&str] =
    &["<<<", "<<-", "&>>", "<<", "<&", "<>", ">>", ">&", ">|", "&>", "<", ">"];
/// The keywords that end a compound command.
const CLOSERS: &[&str] = &["}", "done", "esac", "fi"];
/// The keywords that a command follows.
const LEADERS: &[&str] = &["!", "coproc", "do", "elif", "else", "then", "time"];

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
        let mut is_piped = false;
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
                is_piped = matches!(separator, "|" | "|&");
                let last = parts.iter_mut().rfind(|part| matches!(part, Part::Command(_)));
                if is_piped && let Some(Part::Command(last)) = last {
                    last.feeds = separator;
                }
                parts.push(self.text(|it| it.copy(separator.len())));
            } else if LEADERS.contains(&token) {
                parts.push(self.text(Self::leader));
            } else {
                parts.push(Part::Command(self.command(std::mem::take(&mut is_piped))));
            }
        }
    }

    fn leader(&mut self) {
        let leader = self.token();
        self.copy(leader.len());
        self.blanks();
        let next = self.token();
        let after = self.rest.get(next.len()..).unwrap_or_default().trim_start_matches(' ');
        if (leader, next) == ("time", "-p") || (leader == "coproc" && after.starts_with(['{', '(']))
        {
            self.copy(next.len());
        }
    }

    fn command(&mut self, is_piped: bool) -> Command {
        let mut parts = Vec::new();
        if self.nesting >= MAX_NESTING {
            parts.push(self.text(|it| it.copy(it.rest.len())));
            return Command { parts, ..Command::default() };
        }
        self.nesting += 1;
        let kind = match self.compound(&mut parts) {
            Some(kind) => {
                while self.redirect(&mut parts, false) {}
                kind
            }
            None => self.simple(&mut parts, is_piped),
        };
        self.nesting -= 1;
        Command { kind, parts, is_piped, feeds: "" }
    }

    /// Parses a compound command or a function's definition, if one is next.
    fn compound(&mut self, parts: &mut Vec<Part>) -> Option<Kind> {
        let opener = if self.rest.starts_with('(') { "(" } else { self.token() };
        let (kind, closer) = match opener {
            "(" if self.rest.starts_with("((") => {
                parts.push(self.text(Self::brackets));
                return Some(Kind::Other);
            }
            "[[" => {
                parts.push(self.text(Self::test));
                return Some(Kind::Other);
            }
            "(" => (Kind::Subshell, ")"),
            "{" => (Kind::Group, "}"),
            "if" => (Kind::Group, "fi"),
            "case" => (Kind::Group, "esac"),
            "for" | "select" | "until" | "while" => (Kind::Loop, "done"),
            _ => return self.definition(parts),
        };
        self.known.needs_replay |= opener == "select";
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
            return Some(Kind::Other);
        }
        parts.push(self.text(|it| it.copy(closer.len())));
        Some(kind)
    }

    fn definition(&mut self, parts: &mut Vec<Part>) -> Option<Kind> {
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
        let start = self.rest;
        parts.push(Part::Command(self.command(false)));
        let body = start.get(..start.len() - self.rest.len()).map(str::to_owned);
        // If a function has two different definitions, the text does not tell which is in force.
        let known = self.known.bodies.entry(name.to_owned()).or_insert(body.clone());
        known.take_if(|known| Some(&*known) != body.as_ref());
        Some(Kind::Definition)
    }

    /// Copies a `[[ … ]]`, and rewrites the operators in `LEFT_TO_TEST`.
    fn test(&mut self) {
        let mut begins_a_test = true;
        while !self.rest.is_empty() && self.token() != "]]" {
            if self.take("\\\n") {
            } else if self.rest.starts_with(ends_word) {
                begins_a_test |= self.rest.starts_with("&&") || self.rest.starts_with("||");
                self.next();
            } else if begins_a_test && LEFT_TO_TEST.contains(&self.token()) {
                begins_a_test = false;
                self.unary_test();
            } else {
                begins_a_test &= matches!(self.token(), "[[" | "!");
                self.word(false);
            }
        }
        self.take("]]");
    }

    fn unary_test(&mut self) {
        let operator = self.captured(|it| it.copy(2));
        let gap = self.captured(Self::blanks);
        let is_unary = !matches!(self.token(), "" | "]]" | "=" | "==" | "!=" | "=~");
        let operand = self.captured(|it| {
            if is_unary {
                it.word(false)
            }
        });
        self.put(&if is_unary {
            // An assignment expands its word as `[[` does.
            format!(r#"-n{gap}"$(__bulkhead={operand}; builtin test {operator} "$__bulkhead" && builtin echo y)""#)
        } else {
            operator + gap.as_str()
        });
    }

    fn loop_head(&mut self) {
        self.blanks();
        if self.rest.starts_with('(') {
            return self.brackets();
        }
        self.word(false);
        self.lines();
        if self.token() == "in" {
            while self.begins_word() {
                self.word(false);
                self.blanks();
            }
        }
    }

    /// Parses a `case`, from its word to just before `esac`.
    fn branches(&mut self, parts: &mut Vec<Part>) {
        parts.push(self.text(|it| {
            it.blanks();
            it.word(false);
            it.lines();
            it.take("in");
            it.lines();
        }));
        while !self.rest.is_empty() && self.token() != "esac" {
            parts.push(self.text(|it| {
                it.take("(");
                it.blanks();
                while it.begins_word() || it.take("|") {
                    it.word(false);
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

    /// Parses a simple command, and records what it shows about the script.
    fn simple(&mut self, parts: &mut Vec<Part>, is_piped: bool) -> Kind {
        let mut words = Vec::<String>::new();
        loop {
            if self.redirect(parts, is_piped) {
                continue;
            }
            let before = self.rest;
            let gap = self.text(Self::blanks);
            if !self.begins_word() {
                self.rest = before;
                break;
            }
            let word = self.captured(|it| it.word(is_piped));
            if !words.is_empty() || !is_assignment(&word) {
                words.push(word.clone());
            }
            parts.extend([gap, Part::Text(word)]);
        }
        let is_input = |word: &str| matches!(word, "/dev/stdin" | "/dev/fd/0");
        let copies_input = parts.iter().any(|part| {
            matches!(part, Part::Redirect(it) if it.reads() && (it.target == "0" || is_input(&it.target)))
        });
        self.known.needs_replay |= match &words[..] {
            [name, file, ..] if name == "." || name == "source" => is_input(file),
            [name] => name == "exec" && copies_input,
            words => words.is_empty() && copies_input,
        };
        let moves_output = |part: &Part| matches!(part, Part::Redirect(it) if !it.reads() && matches!(it.number.as_str(), "" | "1"));
        self.known.moves_output |= words == ["exec"] && parts.iter().any(moves_output);
        Kind::Simple(words)
    }

    /// Takes a redirection, with the blanks before it, if one is next.
    fn redirect(&mut self, parts: &mut Vec<Part>, is_piped: bool) -> bool {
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
        let target = self.captured(|it| it.word(is_piped));
        let redirect = Redirect { number: token.to_owned(), operator, gap, target };
        if redirect.is_here_document() {
            self.expect_document(&redirect.target, redirect.operator == "<<-");
        }
        parts.extend([lead, Part::Redirect(redirect)]);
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
