//! The programs, hosts and MCP tools that a run has used.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_policy::action::Action;
use bulkhead_policy::request::Request;
use bulkhead_policy::subject::REDACTED;
use bulkhead_proto::subcommand;

use super::{Permit, one_of, text_of};

/// With more groups of programs, or of hosts, they share a rule.
const MAX_RULES: usize = 4;
/// So that no rule is too long to load.
const MAX_ALTERNATIVES: usize = 100;

#[derive(Default)]
pub struct Needs {
    utilities: BTreeSet<String>,
    /// Each program with its subcommands, of which `None` is for a call that has none.
    programs: BTreeMap<String, BTreeSet<Option<String>>>,
    /// The paths of the programs that are not installed.
    program_paths: BTreeSet<String>,
    /// By host and port, the methods.
    servers: BTreeMap<(String, i64), BTreeSet<String>>,
    /// By server, the methods and the tools.
    mcp: BTreeMap<String, (BTreeSet<String>, BTreeSet<String>)>,
}

impl Needs {
    pub fn add(&mut self, request: &Request) {
        let text = |field| text_of(request, field).cloned();
        match (request.action, text("program"), text("host"), text("server")) {
            (Action::ShellExec, Some(program), ..) => _ = self.utilities.insert(program),
            (_, Some(program), ..) if program.contains('/') => {
                self.program_paths.extend(text("program_path"))
            }
            // Which of its commands it was is not known, and the last check reports it.
            (_, Some(program), ..)
                if subcommand::is_known_for(&program)
                    && text("subcommand").is_some_and(|it| it == REDACTED) => {}
            (_, Some(program), ..) => {
                _ = self.programs.entry(program).or_default().insert(text("subcommand"))
            }
            (_, _, Some(host), _) => {
                let port = request.field("port").and_then(|port| port.as_int()).unwrap_or_default();
                self.servers.entry((host, port)).or_default().extend(text("method"));
            }
            (.., Some(server)) => {
                let (methods, tools) = self.mcp.entry(server).or_default();
                methods.extend(text("method"));
                tools.extend(text("tool"));
            }
            _ => {}
        }
    }

    pub fn permits(&self) -> Vec<Permit> {
        let mut permits = Vec::new();
        if !self.utilities.is_empty() {
            let condition = vec![one_of("program", &self.utilities)];
            permits.push(Permit::new(
                "utilities",
                "These standard utilities can run.",
                &[Action::ShellExec],
                condition,
            ));
        }
        permits.extend(self.commands());
        permits.extend(self.network());
        let call =
            |(server, (methods, tools)): (&String, &(BTreeSet<String>, BTreeSet<String>))| {
                let tools = (!tools.is_empty())
                    .then(|| format!(" &&\n    {}", absent_or_one_of("tool", tools)));
                format!(
                    "{} && {}{}",
                    one_of("server", [server]),
                    one_of("method", methods),
                    tools.unwrap_or_default()
                )
            };
        let calls: Vec<_> = self.mcp.iter().map(call).collect();
        permits.extend(together(
            "mcp",
            "These MCP servers and tools can be called.",
            &[Action::McpCall],
            &calls,
        ));
        permits
    }

    fn commands(&self) -> Vec<Permit> {
        // Of any other program, the first word is as likely a file's name.
        let has_verbs = |(program, _): &(&String, _)| subcommand::is_known_for(program);
        let (with_verbs, plain): (Vec<_>, Vec<_>) = self.programs.iter().partition(has_verbs);
        let condition = |(program, words): &(&String, &BTreeSet<Option<String>>)| {
            let verbs: Vec<_> = words.iter().flatten().collect();
            let verbs = match (words.contains(&None), verbs.is_empty()) {
                (_, true) => "!(context.input has subcommand)".into(),
                (true, _) => absent_or_one_of("subcommand", verbs),
                (false, _) => {
                    format!("context.input has subcommand &&\n    {}", one_of("subcommand", verbs))
                }
            };
            format!("{} && {verbs}", one_of("program", [*program]))
        };
        let mut permits = Vec::new();
        let mut rest = Vec::new();
        rest.extend(
            (!plain.is_empty())
                .then(|| one_of("program", plain.iter().map(|(program, _)| *program))),
        );
        rest.extend(
            (!self.program_paths.is_empty()).then(|| one_of("program_path", &self.program_paths)),
        );
        for entry @ (program, _) in &with_verbs {
            if with_verbs.len() <= MAX_RULES {
                let description =
                    format!("These commands of {program} can run, with whatever they start.");
                permits.push(Permit::new(
                    program,
                    &description,
                    &[Action::ShellSpawn],
                    vec![condition(entry)],
                ));
            } else {
                rest.push(condition(entry));
            }
        }
        permits.extend(together(
            "programs",
            "These programs can run, with whatever they start.",
            &[Action::ShellSpawn],
            &rest,
        ));
        permits
    }

    fn network(&self) -> Vec<Permit> {
        let mut groups = BTreeMap::<_, Vec<&String>>::new();
        for ((host, port), methods) in &self.servers {
            groups.entry((port, methods)).or_default().push(host);
        }
        let condition = |((port, methods), hosts): (&(&i64, &BTreeSet<String>), &Vec<&String>)| {
            let methods = if methods.is_empty() {
                String::new()
            } else {
                format!(" || {}", one_of("method", *methods))
            };
            format!(
                "{} && context.input.port == {port} &&\n    (!(context.input has method){methods})",
                one_of("host", hosts.iter().copied())
            )
        };
        let conditions: Vec<_> = groups.iter().map(condition).collect();
        if groups.len() > MAX_RULES {
            return together(
                "hosts",
                "These hosts can be reached, with these methods.",
                &Action::NETWORK,
                &conditions,
            );
        }
        let mut permits = Vec::new();
        for (((_, methods), hosts), condition) in groups.into_iter().zip(conditions) {
            let hosts = match hosts.as_slice() {
                [one] => one.to_string(),
                _ => "These hosts".into(),
            };
            let methods = methods.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
            let description = if methods.is_empty() {
                format!("{hosts} can be connected to.")
            } else {
                format!("{hosts} can be sent {methods}.")
            };
            let name = format!("hosts_{}", permits.len() + 1);
            permits.push(Permit::new(&name, &description, &Action::NETWORK, vec![condition]));
        }
        permits
    }
}

fn absent_or_one_of<'a>(field: &str, values: impl IntoIterator<Item = &'a String>) -> String {
    format!("(if context.input has {field} then {} else true)", one_of(field, values))
}

/// Puts the alternatives in as few rules as can hold them.
pub fn together(
    name: &str,
    description: &str,
    actions: &[Action],
    alternatives: &[String],
) -> Vec<Permit> {
    let permit = |(index, some): (usize, &[String])| {
        let name = if index == 0 { name.into() } else { format!("{name}_part{}", index + 1) };
        Permit::new(&name, description, actions, some.into())
    };
    alternatives.chunks(MAX_ALTERNATIVES).enumerate().map(permit).collect()
}
