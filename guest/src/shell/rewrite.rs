//! Rewrites a script, adding the steps that make bashkit's descriptors behave as bash's do.
//!
//! - bashkit gives a stage's pipe to the first command that could stream from it, and replays a
//!   redirected input to every command. So a compound command or a function begins by turning its
//!   input into a real stream, which its commands then share.
//! - It opens a compound command's files after the body has run, and holds the output till then. So
//!   they are opened first, and each command in the body is redirected to them.
//! - It keeps a command's two outputs apart, so a command is told when they lead to one place.
//!
//! It also makes smaller repairs: bashkit's `exec` would only return from a function, its `export -f` would reach no
//! nested shell, and its `bash` would not stream. No line break is added or removed.

use std::collections::BTreeSet;

use super::builtins::{EXEC, EXPORT, NAMED, OWN, REFUSE};
use super::dispatch::is_builtin;
use super::listing::{Bodies, TYPED, is_listing};
use super::redirect::{ENTER, HOLD, LEAVE, PIN, STATUS, fresh_site};
use super::syntax::{Command, Kind, Part, Redirect};
use crate::view::JOINED;

/// Builtins that print only errors, or whose redirections would outlast them.
#[rustfmt::skip]
const SILENT: &[&str] = &[
    "", ":", "[", "break", "continue", "exec", "exit", "false", "local", "read", "return", "shift",
    "test", "true",
];

/// What a shell's scripts have shown so far.
#[derive(Default)]
pub struct ScriptFacts {
    pub functions: BTreeSet<String>,
    /// Something reads standard input in a way that only bashkit's own copy can serve.
    pub needs_replay: bool,
    /// An `exec` redirects standard output.
    pub moves_output: bool,
    pub bodies: Bodies,
}

/// Where an output leads.
#[derive(Clone, PartialEq)]
enum Sink {
    Unknown,
    /// Wherever this descriptor of the command that is being written leads.
    Given(u8),
    /// The file that this variable names.
    Pinned(String),
}

/// What the enclosing commands have arranged.
#[derive(Clone)]
struct Enclosing {
    out: Sink,
    err: Sink,
    /// The sites that hold an input, each with the number of loops that began inside it.
    inputs: Vec<(String, usize)>,
}

impl Default for Enclosing {
    fn default() -> Self {
        Self { out: Sink::Given(1), err: Sink::Given(2), inputs: Vec::new() }
    }
}

impl Enclosing {
    /// Applies a redirection. `file` is where it leads, unless it copies another descriptor.
    fn follow(&mut self, redirect: &Redirect, file: Sink) {
        let sink = match (redirect.operator, redirect.target.as_str()) {
            (">&", "1") | (">" | ">>", "/dev/stdout") => self.out.clone(),
            (">&", "2") | (">" | ">>", "/dev/stderr") => self.err.clone(),
            _ => file,
        };
        match redirect.number.as_str() {
            _ if redirect.takes_both() => {
                self.out = sink.clone();
                self.err = sink;
            }
            "" if redirect.reads() => {}
            "" | "1" => self.out = sink,
            "2" => self.err = sink,
            _ => {}
        }
    }

    fn is_joined(&self) -> bool {
        self.out == self.err && self.out != Sink::Unknown
    }

    /// Returns the redirections that send a command's outputs straight to the enclosing targets.
    /// bashkit would obey the first of two for one output, so there is none for an output that the
    /// command redirects itself.
    fn direct_redirects(&self, command: &Command) -> String {
        let mut own = Self::default();
        command.redirects().for_each(|redirect| own.follow(redirect, Sink::Unknown));
        let used = |sink: &Sink, number| {
            if [&own.out, &own.err].contains(&&Sink::Given(number)) {
                sink.clone()
            } else {
                Sink::Unknown
            }
        };
        let out = used(&self.out, 1);
        let err = used(&self.err, 2);
        let to = |sink: &Sink, number| match sink {
            Sink::Pinned(variable) => format!(" {number}>>\"${variable}\""),
            _ => String::new(),
        };
        match (out == err && out != Sink::Unknown, &out) {
            (true, Sink::Given(2)) => " >&2".into(),
            (true, out) => to(out, "") + " 2>&1",
            (false, out) => to(out, "") + &to(&err, "2"),
        }
    }
}

/// Returns the rewritten text of these parts.
pub fn write(parts: &[Part], known: &ScriptFacts) -> String {
    Writer(known).parts(parts, &Enclosing::default(), |redirect| redirect.text())
}

/// Wraps a command in a redirection that keeps it out of `set -x`.
pub fn untraced(command: &str) -> String {
    format!("{{ {command}; }} 2>/dev/null")
}

/// After `exec >file`, bashkit would send a program's output there even from a substitution or a
/// stage. So the first output is kept as descriptor 254, for [`regain_output`].
pub fn keep_output(known: &ScriptFacts) -> String {
    let step = format!("__bulkhead=$?; : >&254 || exec 254>&1; {STATUS} $__bulkhead && :");
    if known.moves_output { untraced(&step) + "; " } else { String::new() }
}

/// Returns the step that begins a subshell whose output is captured or piped.
pub fn regain_output(known: &ScriptFacts) -> String {
    let step = format!("__bulkhead=$?; exec >&254; {STATUS} $__bulkhead && :");
    if known.moves_output { format!(" {}; ", untraced(&step)) } else { String::new() }
}

/// Returns the step that ends a site. It keeps `$?` as it was, without triggering `set -e`.
fn leave(site: &str) -> String {
    untraced(&format!("{LEAVE} {site} $? && :"))
}

struct Writer<'a>(&'a ScriptFacts);

impl Writer<'_> {
    fn parts(
        &self,
        parts: &[Part],
        around: &Enclosing,
        mut redirect: impl FnMut(&Redirect) -> String,
    ) -> String {
        let written = parts.iter().map(|part| match part {
            Part::Text(text) => text.clone(),
            Part::Redirect(it) => redirect(it),
            Part::Command(command) if self.0.moves_output && !command.feeds.is_empty() => {
                let own =
                    if command.is_piped { format!(" {};", untraced(OWN)) } else { String::new() };
                let text = self.command(command, around.clone(), false);
                format!("{{{own}{}{text}; }}", regain_output(self.0))
            }
            Part::Command(command) => self.command(command, around.clone(), command.is_piped),
        });
        written.collect()
    }

    fn command(&self, command: &Command, mut around: Enclosing, has_pipe: bool) -> String {
        if !command.feeds.is_empty() {
            around.out = Sink::Given(1);
            if !matches!(around.err, Sink::Pinned(_)) || command.feeds == "|&" {
                around.err = Sink::Given(2);
            }
        }
        if command.is_piped || !command.feeds.is_empty() || command.kind == Kind::Subshell {
            around.inputs.clear();
        }
        let is_call =
            command.name().is_some_and(|it| self.0.functions.contains(it) || it == "eval");
        let text = match &command.kind {
            Kind::Definition | Kind::Other => {
                return self.parts(&command.parts, &Enclosing::default(), Redirect::text);
            }
            Kind::Simple(words) if !is_call => return self.simple(command, words, &around),
            _ => self.enclosing(command, around),
        };
        if has_pipe && !(is_call && self.0.needs_replay) {
            format!("{{ {}; {text}; }}", untraced(OWN))
        } else {
            text
        }
    }

    fn simple(&self, command: &Command, words: &[String], around: &Enclosing) -> String {
        let name = command.name().unwrap_or_default();
        let operand = words.get(1).map_or("", String::as_str);
        let is_persistent = name == "exec" && words.len() == 1;
        if is_persistent && command.redirects().any(Redirect::is_process) {
            let refusal = format!("{REFUSE} 'a process substitution as the target of exec'");
            return format!(
                "{{ {refusal}; {}; }}",
                self.parts(&command.parts, around, Redirect::text)
            );
        }
        if is_listing(words) && !command.has_text(|text| text.contains(['=', '\n'])) {
            let redirects: Vec<_> = command.redirects().map(expand_both).collect();
            let listing = words.join(" ");
            let added = around.direct_redirects(command);
            return format!("{{ {TYPED} \"$({listing})\" $?; }}{added} {}", redirects.join(" "));
        }
        let renamed = match name {
            "exec" if operand.starts_with(|c: char| c.is_alphabetic() || "\"$'./~".contains(c)) => {
                EXEC.to_owned()
            }
            "export" if operand == "-f" => EXPORT.to_owned(),
            "bash" | "sh" => format!("{NAMED} {name}"),
            _ => name.to_owned(),
        };
        let mut added =
            if SILENT.contains(&name) { String::new() } else { around.direct_redirects(command) };
        let mut own = around.clone();
        for (index, redirect) in (3..=u8::MAX).zip(command.redirects()) {
            own.follow(redirect, Sink::Given(index));
        }
        let is_program = !name.is_empty() && !is_builtin(name);
        if is_program && (own.is_joined() || command.feeds == "|&") {
            added.insert_str(0, &format!(" 2>>{JOINED}"));
        }
        let mut text = String::new();
        let mut renamed = Some(renamed);
        for part in &command.parts {
            match part {
                Part::Text(word) if word == name => text += &renamed.take().unwrap_or(word.clone()),
                Part::Text(other) => text += other,
                Part::Redirect(redirect) => {
                    if !added.is_empty() {
                        text += &(std::mem::take(&mut added) + " ");
                    }
                    text += &expand_both(redirect);
                }
                Part::Command(_) => {}
            }
        }
        text += &added;
        if is_program && command.feeds == "|&" {
            text += " 2>&1";
        }
        let levels = match name {
            "return" => usize::MAX,
            "break" | "continue" => operand.parse().unwrap_or(1),
            _ => 0,
        };
        let left = around.inputs.iter().rev().filter(|(_, loops)| *loops < levels);
        match left.map(|(site, _)| leave(site) + "; ").collect::<String>() {
            leaving if leaving.is_empty() => text,
            leaving => format!("{{ {leaving}{text}; }}"),
        }
    }

    /// Rewrites a compound command, or a call of a function. Its redirections become steps that run
    /// before the body.
    fn enclosing(&self, command: &Command, mut around: Enclosing) -> String {
        if command.name().is_none() && command.redirects().any(Redirect::is_process) {
            let text = self.parts(&command.parts, &around, Redirect::text);
            let what = "a process substitution as the target of a compound command";
            return format!("{{ {REFUSE} '{what}'; {text}; }}");
        }
        let site = fresh_site();
        let shares_input = self.shares_input(command);
        let mut steps = Vec::new();
        let mut variables = format!("{site}=$? {site}_in= {site}_was=");
        let mut rewritten = Vec::new();
        // bashkit routes a call's output only when it returns.
        let mut added =
            if command.name().is_some() { around.direct_redirects(command) } else { String::new() };
        for (index, redirect) in command.redirects().enumerate() {
            let variable = format!("{site}_{index}");
            let target = &redirect.target;
            let mut sink = Sink::Unknown;
            let text = if redirect.reads() && shares_input {
                steps.push(format!(
                    "{{ {}; }} {}",
                    untraced(&format!("{HOLD} {site}")),
                    redirect.text()
                ));
                format!("<\"${site}_in\"")
            } else if names_a_file(redirect) {
                let operator = redirect.operator.trim_matches('&');
                variables += &format!(" {variable}= {variable}_file=");
                steps.push(untraced(&format!("{PIN} {variable} {}{target}", redirect.gap)));
                steps.push(format!("{{ {}; }} {operator}\"${variable}_file\"", untraced(":")));
                sink = Sink::Pinned(variable.clone());
                let both = if redirect.takes_both() { " 2>&1" } else { "" };
                format!("{}>>\"${variable}\"{both}", redirect.number)
            } else {
                expand_both(redirect)
            };
            around.follow(redirect, sink);
            rewritten.push(format!("{} {text}", std::mem::take(&mut added)));
        }
        // After an `exec`, the text no longer tells where an output leads.
        if command.any(&|it| matches!(&it.kind, Kind::Simple(words) if words == &["exec"])) {
            around.out = Sink::Unknown;
            around.err = Sink::Unknown;
        }
        if shares_input && command.kind != Kind::Subshell {
            around.inputs.push((site.clone(), 0));
        }
        for (_, loops) in &mut around.inputs {
            *loops += usize::from(command.kind == Kind::Loop);
        }
        let mut rewritten = rewritten.into_iter();
        let mut text =
            self.parts(&command.parts, &around, |_| rewritten.next().unwrap_or_default()) + &added;
        if steps.is_empty() {
            return text;
        }
        let enter = untraced(&format!("declare {variables}; {ENTER} {site}"));
        let restore = untraced(&format!("{STATUS} ${site} && :"));
        let mut failure = untraced(&format!("{STATUS} 1"));
        if shares_input {
            text = format!("{text}; {}", leave(&site));
            failure = format!("{}; {failure}", leave(&site));
        }
        format!(
            "{{ {enter}; if {}; then {restore}; {text}; else {failure}; fi; }}",
            steps.join(" && ")
        )
    }

    /// Whether the command's redirected input must become a real stream. `read` alone does not need
    /// one.
    fn shares_input(&self, command: &Command) -> bool {
        let mut inputs = command.redirects().filter(|redirect| redirect.reads());
        let (Some(input), None) = (inputs.next(), inputs.next()) else { return false };
        let may_read = |it: &Command| {
            let runs_others = |name| matches!(name, "." | "command" | "eval" | "exec" | "source");
            it.name()
                .is_some_and(|name| runs_others(name) || !(name.is_empty() || is_builtin(name)))
                || it.has_text(|text| text.contains("$(") || text.contains('`'))
        };
        let has_lines = |it: &Command| it.has_text(|text| text.contains('\n'));
        // The redirection moves to the front, and a here-document must stay on its line.
        let can_move = match input.operator {
            "<" | "<<<" => !(input.target.contains('\n') && input.target.contains("<<")),
            "<<" | "<<-" => !command.any(&has_lines),
            _ => false,
        };
        let is_standard = matches!(input.number.as_str(), "" | "0") && input.target != "/dev/stdin";
        let has_document = |it: &Command| {
            it.redirects().any(|it| it.is_here_document() && !std::ptr::eq(it, input))
        };
        is_standard
            && can_move
            && !(input.is_here_document() && command.any(&has_document))
            && !self.0.needs_replay
            && command.any(&may_read)
    }
}

fn names_a_file(redirect: &Redirect) -> bool {
    (matches!(redirect.operator, ">" | ">>" | ">|") || redirect.takes_both())
        && !redirect.number.starts_with('{')
        && !redirect.is_process()
        && !redirect.target.is_empty()
        && !["/dev/null", "/dev/std", "/dev/fd/"].iter().any(|it| redirect.target.starts_with(it))
}

/// Writes `&>` as two redirections, since bashkit's `exec` ignores it.
fn expand_both(redirect: &Redirect) -> String {
    if redirect.takes_both() {
        format!("{} {}{} 2>&1", redirect.operator.trim_matches('&'), redirect.gap, redirect.target)
    } else {
        redirect.text()
    }
}
