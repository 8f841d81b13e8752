//! Finds rules that work, but seldom as their author meant. Each can be right, so only `policy
//! check` reports them.

use std::path::Path;

use bulkhead_policy::action::Action;
use bulkhead_policy::home::Home;
use bulkhead_policy::policy::partial_eval::{Comparison, Facts, Input, Text};
use bulkhead_policy::policy::{Diagnostic, Filter, Policy, Rule};
use bulkhead_proto::programs::{SHELLS, UTILITIES};
use cedar_policy_core::ast::{ExprKind, UnaryOp};
use dogwood_language::Value;

struct Adviser<'a> {
    policy: &'a Policy,
    home: &'a Home,
    rule: &'a Rule,
    found: &'a mut Vec<Diagnostic>,
}

pub fn on(policy: &Policy, home: &Home) -> Vec<Diagnostic> {
    let mut found = Vec::new();
    for rule in policy.rules() {
        let mut adviser = Adviser { policy, home, rule, found: &mut found };
        adviser.history();
        adviser.commands();
        adviser.files();
        adviser.network();
        adviser.patterns();
    }
    found
}

impl Adviser<'_> {
    fn history(&mut self) {
        let Self { policy, rule, .. } = *self;
        for conjunct in &rule.conjuncts {
            let is_unless = matches!(
                conjunct.expression.expr_kind(),
                ExprKind::UnaryApp { op: UnaryOp::Not, .. }
            );
            let clauses =
                conjunct.clauses.iter().filter_map(|(_, index)| policy.clauses().get(*index));
            for predicate in clauses.flat_map(|clause| clause.predicates()) {
                self.predicate(predicate, rule.permits ^ is_unless ^ predicate.is_negated);
            }
        }
    }

    /// With `unlocks`, such an event lets the request through.
    fn predicate(&mut self, predicate: &Filter, unlocks: bool) {
        let Filter { action, kind, literals, is_totalled, reads_output, .. } = predicate;
        let event = format!("::{kind}");
        let literal = |name: &str| {
            literals.iter().find(|(path, _)| path.last().is_some_and(|last| last == name)).and_then(
                |(_, value)| match value {
                    Value::String(text) | Value::Entity { id: text, .. } => Some(text.as_str()),
                    _ => None,
                },
            )
        };
        match (kind.as_str(), is_totalled) {
            ("request", true) if *action == Some(Action::NetConnect) => self.warn(
                &event,
                "counts each connection at least twice, by its name and by its address",
                "count `::allowed`, which is recorded once for each socket",
            ),
            ("request", true) => self.warn(
                &event,
                "counts `::request`, so refused attempts spend the budget too",
                "count `::allowed`",
            ),
            ("response", true) if !reads_output => self.warn(
                &event,
                "counts `::response`, so parallel requests can overspend the budget",
                "count `::allowed`",
            ),
            ("request", false) if unlocks => self.warn(
                &event,
                "is satisfied by an attempt that was refused or has failed",
                "match `::response`, with `output.status: 0` for a command",
            ),
            _ => {}
        }
        let may_be_open = literal("operation").is_none_or(|it| it == "read_content");
        let is_any_response = kind == "response" && !reads_output && !is_totalled;
        match action {
            Some(Action::FsRead) if literal("result") == Some("completed") && may_be_open => self.warn(
                "\"completed\"",
                "misses each file that is opened for reading, whose result is `descriptor_issued`",
                "match `::allowed`, with no result",
            ),
            Some(action) if action.is_process() && unlocks && is_any_response => self.warn(
                &event,
                "is satisfied by a command that has failed",
                "add `output.status: 0`",
            ),
            _ => {}
        }
        if let Some(program) = literal("program")
            .filter(|name| *action == Some(Action::ShellExec) && !is_utility(name))
        {
            self.wrong_action(program);
        }
        let is_folder =
            |path: &&str| self.home.expand(path).is_some_and(|path| Path::new(&path).is_dir());
        let is_about_files = action.is_some_and(Action::is_file)
            && literal("operation").is_none_or(|it| it.ends_with("_content"));
        if is_about_files && let Some(folder) = literal("path").filter(is_folder).map(Text::literal)
        {
            let fix = "give the folder a label in box.toml, and match `input.labels.<name>: true`";
            self.warn(
                &folder.to_string(),
                &format!("matches the folder {folder} in history, and none of the files in it"),
                fix,
            );
        }
    }

    fn commands(&mut self) {
        let rule = self.rule;
        for Comparison { field, text, .. } in Action::COMMANDS
            .into_iter()
            .flat_map(|action| rule.comparisons(action))
            .filter(|it| it.favours)
        {
            if !rule.permits && ["arg1", "arg2"].contains(&field.as_str()) {
                let cause = format!(
                    "compares {field}, which misses a command that has an option first, as in `git -C . push`"
                );
                self.warn(&field, &cause, "compare `subcommand`, or use `args.contains(…)`");
            }
            let name = text.beginning();
            let is_a_name = field == "program" && !text.is_pattern() && !name.contains('/');
            if is_a_name && !rule.reaches(Action::ShellSpawn) && !is_utility(name) {
                self.wrong_action(name);
            }
        }
    }

    fn wrong_action(&mut self, program: &str) {
        let cause =
            format!("names {program} under shell:exec, which only the standard utilities raise");
        self.warn(&Text::literal(program).to_string(), &cause, "name shell:spawn");
    }

    fn files(&mut self) {
        let Self { policy, rule, home, .. } = *self;
        let paths = |action| {
            rule.comparisons(action)
                .into_iter()
                .filter(|it| it.field == "path" && it.favours)
                .map(|it| it.text)
        };
        let could_match = |other: &Rule, action: Action, path: &str| {
            let input = Input::Partly { fields: &[("path", path)], absent: &[] };
            let facts = Facts { input, ..Facts::of(action) };
            other.actions.contains(&action) && facts.decide(&other.condition) != Some(false)
        };
        let any = |permits: bool, action, path: &str| {
            policy
                .rules()
                .iter()
                .any(|other| other.permits == permits && could_match(other, action, path))
        };
        for text in paths(Action::FsRead).filter(|_| rule.permits) {
            match text.pieces.as_slice() {
                [inside, last] if last.is_empty() => {
                    let folder = inside
                        .strip_suffix('/')
                        .filter(|it| !it.is_empty() && !any(true, Action::FsRead, it));
                    if let Some(folder) = folder.map(Text::literal) {
                        let cause = format!(
                            "covers what is in {folder} and not the folder itself, which cannot be listed"
                        );
                        self.warn(
                            &text.to_string(),
                            &cause,
                            &format!("add `|| context.input.path == {folder}`"),
                        );
                    }
                }
                [path]
                    if home.expand(path).is_some_and(|path| Path::new(&path).is_dir())
                        && !policy.permits_below(path, home) =>
                {
                    let inside = Text { pieces: vec![format!("{path}/"), String::new()] };
                    self.warn(
                        &text.to_string(),
                        &format!("covers the folder {text} and nothing in it"),
                        &format!("add `|| context.input.path like {inside}`"),
                    );
                }
                _ => {}
            }
        }
        for text in paths(Action::FsWrite)
            .filter(|text| !rule.permits && !rule.is_temporal() && !text.beginning().is_empty())
        {
            let sample = text.pieces.join("x");
            if any(true, Action::FsDelete, &sample) && !any(false, Action::FsDelete, &sample) {
                self.warn(
                    &text.to_string(),
                    &format!("keeps {text} from being written, but not from being deleted"),
                    "name fs:delete too",
                );
            }
        }
        let on_urls = rule.comparisons(Action::HttpRequest);
        let is_ambiguous = |it: &&Comparison| {
            it.field == "path" && it.favours && !it.text.beginning().starts_with('~')
        };
        if let Some(found) = on_urls
            .iter()
            .find(is_ambiguous)
            .filter(|found| rule.comparisons(Action::FsRead).contains(found))
        {
            let cause =
                format!("compares {} with the path of a URL as well as that of a file", found.text);
            self.warn(
                &found.text.to_string(),
                &cause,
                "name the actions, or add `context.input has operation`",
            );
        }
    }

    fn network(&mut self) {
        let Self { policy, rule, .. } = *self;
        if !rule.permits {
            return;
        }
        // A connection is first decided by its name, when it has no address yet.
        let could_connect = |host: Option<&str>| {
            let host = host.map(|host| ("host", host));
            let input = Input::Partly { fields: host.as_slice(), absent: &["ip", "ip4", "ip6"] };
            let facts = Facts { input, ..Facts::of(Action::NetConnect) };
            policy.rules().iter().any(|other| {
                other.permits
                    && other.actions.contains(&Action::NetConnect)
                    && facts.decide(&other.condition) != Some(false)
            })
        };
        if rule.reaches(Action::NetConnect) && !could_connect(None) {
            let cause = "needs an address, which a connection lacks when its name is decided, so none gets as far";
            return self.warn(
                "has ip",
                cause,
                "permit the host, and put the condition on the address in a forbid",
            );
        }
        let hosts = rule
            .comparisons(Action::HttpRequest)
            .into_iter()
            .filter(|it| it.field == "host" && it.favours);
        let mut hosts: Vec<_> = hosts.map(|it| Some(it.text.pieces.join("x"))).collect();
        hosts.extend((hosts.is_empty() && rule.reaches(Action::HttpRequest)).then_some(None));
        if hosts.iter().any(|host| !could_connect(host.as_deref())) {
            self.warn(
                "\"http:request\"",
                "permits requests whose connection no rule permits",
                "name net:connect too, or permit it in a rule of its own",
            );
        }
    }

    fn patterns(&mut self) {
        let rule = self.rule;
        for Comparison { field, text, favours, .. } in
            rule.actions.iter().flat_map(|action| rule.comparisons(*action))
        {
            let first = text.beginning();
            let last = text.pieces.last().map_or("", String::as_str);
            if !text.is_pattern() {
                continue;
            }
            let opens = favours == rule.permits;
            if field == "host"
                && opens
                && first.is_empty()
                && last.contains('.')
                && !last.starts_with('.')
            {
                let fix = format!("write `== {}` or `like \"*.{last}\"`", Text::literal(last));
                self.warn(
                    &text.to_string(),
                    &format!("also matches a host such as not{last}"),
                    &fix,
                );
            } else if field == "host"
                && opens
                && last.is_empty()
                && text.pieces.iter().any(|piece| piece.contains(char::is_alphabetic))
            {
                self.warn(
                    &text.to_string(),
                    &format!("ends {text} with `*`, so anyone can register a host that matches"),
                    "end it with the domain",
                );
            } else if field == "path"
                && text
                    .pieces
                    .iter()
                    .any(|piece| piece.contains('?') || piece.contains('{') && piece.contains(','))
            {
                self.warn(
                    &text.to_string(),
                    &format!("has {text}, in which only `*` is a wildcard"),
                    "join several patterns with `||`, or use a label",
                );
            }
        }
    }

    /// `sign` is the text to point at.
    fn warn(&mut self, sign: &str, cause: &str, fix: &str) {
        let diagnostic = Diagnostic::new(
            format!("{} {cause}", self.rule.name()),
            self.rule.find(self.policy.source().text, sign),
            fix,
        );
        if !self.found.contains(&diagnostic) {
            self.found.push(diagnostic);
        }
    }
}

fn is_utility(program: &str) -> bool {
    UTILITIES.contains(&program) || SHELLS.contains(&program)
}
