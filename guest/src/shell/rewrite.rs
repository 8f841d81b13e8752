//! Rewrites a script so that its descriptors are [ours](super::descriptors), and not bashkit's.
//!
//! bashkit applies a redirection after its command, by name, and replays an input to every reader.
//! So no redirection, pipe or substitution is left to it. Each becomes [steps](super::steps) around
//! its command, and what a builtin prints is passed to a step too. The lines keep their numbers.

use std::sync::atomic::{AtomicU64, Ordering};

use super::builtins::{EXEC, EXPORT, NAMED, REFUSE};
use super::dispatch::is_builtin;
use super::listing::Originals;
use super::redirect::{COPY, EMIT, NAMED_DESCRIPTOR, OPEN, PATH, PROBE, SAY, VERDICT};
use super::steps::{JOB, PID, PROCESS, STEP};
use super::syntax::{Command, Kind, Part, Redirect, Refusal};
use super::test::TEST;
use super::wrapped::STATUS;
use crate::escape::inert;

/// Builtins that print nothing but a rare error, which the enclosing step passes on.
const SILENT: &[&str] =
    &["", ":", "[", "break", "continue", "false", "local", "return", "shift", "test", "true"];

const DECLARING: &[&str] = &["declare", "export", "local", "readonly", "typeset"];
/// Builtins that always apply their redirections.
const PLAIN: &[&str] = &[":", "echo", "exec", "printf", "read", "true"];

/// What a shell's scripts have shown so far.
#[derive(Default)]
pub struct ScriptFacts {
    pub functions: std::collections::BTreeSet<String>,
    /// `set -x` may be in force, so each command's trace is passed on as soon as it ends.
    pub traces: bool,
    /// `$RANDOM` is used. bashkit would give each subshell the same numbers.
    pub draws: bool,
    /// A function or a compound command may set a trap.
    pub sets_traps: bool,
    /// `set -u` may be in force.
    pub forbids_unset: bool,
    /// `BASH_REMATCH` is used.
    pub reads_matches: bool,
    /// A pattern may look inside a folder that another has matched.
    pub descends: bool,
    pub originals: Originals,
}

fn fresh_site() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A step to take before a command. `rest` follows the process in its path.
fn before(name: &str, rest: &str) -> String {
    format!(" 99<\"{STEP}/{name}/${{{PROCESS}}}{rest}\"")
}

/// The steps that take a command's errors and then its output.
fn after(name: &str, rest: &str) -> String {
    format!("{} >>\"{STEP}/{name}/${{{PROCESS}}}{rest}\"", errors())
}

fn errors() -> String {
    format!(" 2>>\"{STEP}/error/${{{PROCESS}}}\"")
}

/// Substitutes the output of a builtin of ours, which `set -x` and `set -e` do not see.
fn helper(name: &str, args: &str) -> String {
    format!("$({})", quietly(name, args))
}

fn quietly(name: &str, args: &str) -> String {
    format!("{{ {name} $? {args} && :; }} 2>/dev/null")
}

/// Keeps an `ERR` trap's handler from running a second time for a [wrapped](super::wrapped) builtin.
pub fn once(handler: &str) -> String {
    format!("{{ {handler}\n}}{}", before("trap", ""))
}

/// Returns a test for `[[` that holds if `test` does after these assignments.
pub fn condition(assigned: &str, test: &str) -> String {
    let (test, verdict) = (format!("{TEST} {test} && :; {STATUS} $_2 && :"), helper(VERDICT, ""));
    format!("\"$({{ _2=$? {assigned}; {test}; }} 2>>{STEP}/quiet/${PROCESS}){verdict}\" == 1")
}

/// A command that ends the shell, as it cannot do `what`.
fn refusal(what: &str, instead: &str) -> String {
    format!("{REFUSE} '{}' '{}'", inert(what), inert(instead))
}

/// Returns the steps that refuse a value of these variables which is special in a replacement. Other
/// characters become `x`, so that the path stays valid. The range holds the backslash.
fn check_replacements(variables: &[String]) -> String {
    let step = |name| before("replacement", &format!("/x${{{name}+${{{name}//[!&Z-^]/x}}}}"));
    variables.iter().map(step).collect()
}

/// Returns substitutions that print nothing, and make a command's checks for a here-document.
pub fn document_checks(refused: Option<Refusal>, replacements: &[String]) -> String {
    match refused {
        Some((what, instead)) => format!("$({})", refusal(what, instead)),
        None if replacements.is_empty() => String::new(),
        None => format!("$({{ {}; }}{})", quietly(SAY, ""), check_replacements(replacements)),
    }
}

/// Returns the rewritten text of these parts.
pub fn write(parts: &[Part], known: &ScriptFacts) -> String {
    Writer(known).parts(parts)
}

/// Returns two scripts for a substitution that begins with `opening`. The first runs its parts, and
/// the second prints the result.
pub fn substitution(opening: &str, parts: &[Part], known: &ScriptFacts) -> [String; 2] {
    let writer = Writer(known);
    let site = fresh_site();
    let mut commands = parts.iter().filter_map(Part::command);
    let body = match (commands.next(), commands.next()) {
        (Some(only), None) if opening == "$(" && only.only_reads() => {
            format!("{{ {COPY} 0{}; }}", writer.site(only, false))
        }
        _ => writer.group(parts),
    };
    if opening == ">(" {
        return [writer.job(&body, "feed"), quietly(PATH, "")];
    }
    let probe = helper(PROBE, "");
    let capture = before("capture", &format!("/{site}/{probe}{}", writer.seed()));
    let end = quietly(if opening == "<(" { PATH } else { EMIT }, &site.to_string());
    [body + &capture + &after("out", ""), end]
}

/// Joins the scripts of a substitution into one.
pub fn joined([run, print]: [String; 2]) -> String {
    format!(
        "{{ _0=$({run})$({print}) && :; }} 2>>{STEP}/error/${PROCESS}; {}",
        quietly(SAY, "\"$_0\"")
    )
}

struct Writer<'a>(&'a ScriptFacts);

impl Writer<'_> {
    fn parts(&self, parts: &[Part]) -> String {
        let written = parts.iter().map(|part| match part {
            Part::Text(text) => text.clone(),
            Part::Redirect(_) => String::new(),
            Part::Command(command) => self.stage(command),
        });
        written.collect()
    }

    /// Puts a list in braces.
    fn group(&self, parts: &[Part]) -> String {
        let texts = parts.iter().rev().map_while(Part::text).collect::<Vec<_>>();
        let tail = texts.iter().rev().copied().collect::<String>().replace("\\\n", "");
        let end = match tail.rsplit('\n').next().unwrap_or_default() {
            last if last.contains('#') => "\n",
            _ if tail.contains([';', '\n']) || texts.len() == parts.len() => "",
            _ => ";",
        };
        let start = if texts.len() == parts.len() { ":;" } else { "" };
        format!("{{ {start}{}{end} }}", self.parts(parts))
    }

    /// The end of a step's path that gives a subshell random numbers of its own.
    fn seed(&self) -> String {
        let seed = format!(
            "/$((RANDOM=(${{RANDOM}}+${{BASHPID}}+${{{PID}}}+${{{PROCESS}}}*4099)*2654435761%2147483647))"
        );
        if self.0.draws { seed } else { String::new() }
    }

    /// Starts `body` in the background, by the step `name`.
    fn job(&self, body: &str, name: &str) -> String {
        let next = format!("/$(({JOB}={}))", helper(PROBE, ""));
        let begin = before("none", &format!("/$(({PROCESS}=${{{JOB}}})){}", self.seed()));
        format!("{{ {body}{begin}{} & }}{}", after("end", ""), before(name, &next))
    }

    fn stage(&self, command: &Command) -> String {
        let text = self.command(command);
        if command.stage == 0 && !command.feeds {
            return text;
        }
        // A simple stage has no `ERR` trap of its own.
        let is_plain = command.name().is_some_and(|name| !self.may_be_call(name));
        let probe = helper(PROBE, "");
        let (index, is_last) = (command.stage, u8::from(!command.feeds));
        let rest = format!("/{index}/{is_last}/$(({PROCESS}={probe})){}", self.seed());
        let is_quiet = |it: &Redirect| it.number == "2" && it.target == "/dev/null";
        // bashkit shows its jobs only to a first stage that is a simple command.
        if command.name() == Some("jobs") && index == 0 && command.redirects().all(is_quiet) {
            return self.parts(&command.parts) + &before("stage", &rest) + &after("end", "");
        }
        let body = if is_plain { format!("{{ {text} && :; }}") } else { self.forked(&text) };
        format!("{body}{}{}", before("stage", &rest), after("end", ""))
    }

    /// Encloses the body of a stage or a job. bashkit runs its `EXIT` trap only in `( )`.
    fn forked(&self, text: &str) -> String {
        if self.0.sets_traps { format!("( {text} )") } else { format!("{{ {text}; }}") }
    }

    fn may_be_call(&self, name: &str) -> bool {
        self.0.functions.contains(name) || name == "eval" || needs_its_process(name)
    }

    fn command(&self, command: &Command) -> String {
        let text = match &command.kind {
            Kind::Simple(words) => self.simple(command, words),
            Kind::Job => return self.job(&self.forked(&self.group(&command.parts)), "fork"),
            Kind::Unfinished => return self.parts(&command.parts),
            Kind::Definition(original) => {
                let Some((body, head)) = command.parts.split_last() else { return String::new() };
                let body = self.parts(std::slice::from_ref(body));
                let mark = format!(" 99<{STEP}/none/{original}");
                return format!("{}{{ {body}; }}{mark}", self.parts(head));
            }
            Kind::Subshell if command.redirects().next().is_none() => self.subshell(command),
            Kind::Subshell => self.redirected(command, self.subshell(command)),
            Kind::Compound => self.redirected(command, self.parts(&command.parts)),
        };
        let text = match &command.replacements[..] {
            [] => text,
            variables => format!("{{ {text}; }}{}", check_replacements(variables)),
        };
        match command.refusal.or_else(|| command.redirects().find_map(Redirect::refusal)) {
            Some((what, instead)) => format!("{{ {}; {text}; }}", refusal(what, instead)),
            None if self.0.traces => format!("{{ {text}; }}{}", errors()),
            None => text,
        }
    }

    fn subshell(&self, command: &Command) -> String {
        let site = format!("/{}", fresh_site());
        let end = command.parts.iter().rposition(|part| part.text() == Some(")"));
        let text = match end.and_then(|end| command.parts.get(1..end)) {
            Some(inside) if self.0.draws => {
                format!("( {}{} )", self.group(inside), before("none", &self.seed()))
            }
            _ => self.parts(&command.parts),
        };
        text + &before("subshell", &site) + &after("leave", &site)
    }

    fn redirected(&self, command: &Command, text: String) -> String {
        if command.redirects().next().is_none() {
            return text;
        }
        // Only a group is sure to reach its last step, whatever error ends it.
        format!("{{ {text}; }}{}", self.site(command, false))
    }

    fn simple(&self, command: &Command, words: &[String]) -> String {
        let name = command.name().unwrap_or_default();
        let operand = words.get(1).map(String::as_str);
        let mut renamed = match (name, operand) {
            ("exec", None) => Some(":".to_owned()),
            ("exec", _) => Some(EXEC.to_owned()),
            ("export", Some("-f")) => Some(EXPORT.to_owned()),
            ("bash" | "sh", _) => Some(format!("{NAMED} {name}")),
            _ => None,
        };
        let texts = command.parts.iter().filter_map(Part::text);
        let text: String = texts
            .map(|word| renamed.take_if(|_| word == name).unwrap_or_else(|| word.to_owned()))
            .collect();
        // A substitution in the steps would make bashkit forget the arrays among the arguments.
        if DECLARING.contains(&name) && text.contains("=(") && command.redirects().next().is_some()
        {
            return self.redirected(command, text);
        }
        let is_site =
            command.redirects().next().is_some() || text.contains(PATH) || needs_its_process(name);
        if is_site {
            let is_lasting = name == "exec" && operand.is_none();
            let text = text + &self.site(command, is_lasting);
            if !needs_its_process(name) && (!is_builtin(name) || PLAIN.contains(&name)) {
                return text;
            }
            // On some paths a builtin skips its last steps, so a group leaves the frame for it.
            let site = format!("/{}", fresh_site());
            format!(
                "{{ {text}; }}{} >>\"{STEP}/leave/${{{PROCESS}}}{site}\"",
                before("enter", &site)
            )
        } else if name == "exit" {
            text + &before("exit", "")
        } else if SILENT.contains(&name) && !words.iter().any(|word| word == "-v") {
            text
        } else {
            text + &after("out", "")
        }
    }

    /// Returns the steps that put a command's redirections in force around it. bashkit takes them
    /// after it has expanded the command's words, as bash does.
    fn site(&self, command: &Command, is_lasting: bool) -> String {
        let site = fresh_site();
        let open = |index, rest: &str| {
            format!("{OPEN} $? {site} {index} {} {rest} && :; ", u8::from(is_lasting))
        };
        let quiet = format!("2>>\"{STEP}/quiet/${{{PROCESS}}}{}\"", self.seed());
        let run = |opens: &str| format!("$({{ {opens}}} {quiet})");
        let (mut steps, mut opens, mut count) = (String::new(), String::new(), 0);
        for redirect in command.redirects() {
            opens += &open(count, &redirect.arguments());
            count += 1;
            if let Some(variable) = redirect.variable().filter(|_| redirect.target != "-") {
                let number = helper(NAMED_DESCRIPTOR, "");
                let made = run(&std::mem::take(&mut opens));
                steps += &before("none", &format!("/{made}$(({variable}={number}))"));
            }
        }
        // An error in a here-document's expansion shows only in that the next command does not run.
        if count == 0 || command.redirects().any(|it| it.operator.starts_with("<<")) {
            opens += &open(count, "");
            count += 1;
        }
        let made = if opens.is_empty() { opens } else { run(&opens) };
        steps
            + &before("gate", &format!("/{site}/{count}{made}"))
            + &after("leave", &format!("/{site}"))
    }
}

/// Whether the command may be one that bashkit runs itself, and that must then be told its process.
fn needs_its_process(name: &str) -> bool {
    matches!(name, "." | "source" | "builtin") || name.contains(['$', '"', '\'', '\\'])
}
