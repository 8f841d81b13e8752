//! Finds rules that are valid Dogwood but cannot do what their author meant.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bulkhead_proto::programs::UTILITIES;

use super::clause::Clause;
use super::diagnostic::Diagnostic;
use super::lint::never_matches;
use super::partial_eval::{Comparison, Text};
use super::rule::Rule;
use super::{annotations, signals};
use crate::action::Action;
use crate::home::Home;
use crate::vocabulary::Vocabulary;

struct Checker<'a> {
    /// For each action, a permit without history that reaches it: an unconditional one, if there is any.
    plain_permits: BTreeMap<Action, &'a Rule>,
    clauses: &'a [Clause],
    source: &'a str,
    home: &'a Home,
    warnings: Vec<Diagnostic>,
}

/// Returns the warnings, or the first diagnostic that refuses the policy.
pub fn check(
    rules: &[Arc<Rule>],
    clauses: &[Clause],
    source: &str,
    vocabulary: &Vocabulary,
) -> Result<Vec<Diagnostic>, Diagnostic> {
    let home = &vocabulary.home;
    unique_ids(rules)?;
    let mut checker = Checker {
        plain_permits: plain_permits(rules),
        clauses,
        source,
        home,
        warnings: Vec::new(),
    };
    for rule in rules {
        raised_action(rule)?;
        checker.warnings.extend(annotations::check(rule, clauses, source)?);
        checker.warnings.extend(signals::check(rule, clauses, source, vocabulary)?);
        checker.plain_comparisons(rule)?;
        checker.temporal_clauses(rule)?;
        checker.temporal_permit(rule)?;
        checker.tool_permit(rule);
        checker.spawn_of_a_utility(rule);
        checker.never_matches(rule);
        checker.unescaped_object_key(rule);
    }
    let mut seen = HashSet::new();
    checker.warnings.retain(|warning| seen.insert(warning.clone()));
    Ok(checker.warnings)
}

fn plain_permits(rules: &[Arc<Rule>]) -> BTreeMap<Action, &Rule> {
    let plain = || rules.iter().filter(|rule| rule.permits && !rule.is_temporal());
    let widest = |action| {
        let mut reaching = plain().filter(|rule| rule.reaches(action));
        let rule = reaching.clone().find(|rule| rule.unconditional).or_else(|| reaching.next())?;
        Some((action, &**rule))
    };
    if !rules.iter().any(|rule| rule.permits && rule.is_temporal()) {
        return BTreeMap::new();
    }
    Action::ALL.into_iter().filter_map(widest).collect()
}

fn unique_ids(rules: &[Arc<Rule>]) -> Result<(), Diagnostic> {
    let mut numbers = HashMap::new();
    for rule in rules.iter().filter(|rule| rule.has_id) {
        if let Some(first) = numbers.insert((rule.part_start, &rule.label.id), rule.number) {
            let text = format!(
                "policy gives one @id to more than one rule: @id({:?}) is on rule {first} and rule {}",
                rule.label.id, rule.number
            );
            return Err(Diagnostic::new(text, Some(rule.span.start), "give each rule its own @id"));
        }
    }
    Ok(())
}

fn raised_action(rule: &Rule) -> Result<(), Diagnostic> {
    if rule.actions != [Action::FsOther] {
        return Ok(());
    }
    let name = rule.name();
    Err(Diagnostic::new(
        format!(
            "policy names only a reserved action: {name} names fs:other, which is never raised"
        ),
        Some(rule.span.start),
        "name fs:read, fs:write, fs:delete or fs:move",
    ))
}

impl Checker<'_> {
    fn plain_comparisons(&mut self, rule: &Rule) -> Result<(), Diagnostic> {
        let on_urls: HashSet<_> = rule.comparisons(Action::HttpRequest).into_iter().collect();
        let plain = Action::ALL.into_iter().filter(|action| action.plain().is_some());
        for action in Action::FILES.into_iter().chain(Action::COMMANDS).chain(plain) {
            for comparison in rule.comparisons(action) {
                self.comparison(rule, action, &comparison, on_urls.contains(&comparison))?;
            }
        }
        Ok(())
    }

    fn temporal_clauses(&mut self, rule: &Rule) -> Result<(), Diagnostic> {
        for clause in rule.clauses().filter_map(|index| self.clauses.get(index)) {
            for (field, text, past_action) in clause.texts() {
                let text = Text::literal(text);
                let at = rule.find(self.source, &text.to_string());
                let comparison = Comparison { field: field.into(), text, favours: true, at };
                let actions =
                    past_action.map_or_else(|| rule.actions.clone(), |action| vec![action]);
                for &action in &actions {
                    let on_urls = actions.contains(&Action::HttpRequest);
                    self.comparison(rule, action, &comparison, on_urls)?;
                }
            }
            if clause.needs_every_event() {
                let text = format!(
                    "{} depends on every event in the box, so each decision waits for the disk",
                    rule.name()
                );
                let fix =
                    "`formerly` of a predicate and `!A since B` need only the events they name";
                self.warn(Diagnostic::new(text, Some(rule.span.start), fix));
            }
        }
        Ok(())
    }

    /// With `on_urls`, the same comparison also meets URL paths, which may end in a slash.
    fn comparison(
        &mut self,
        rule: &Rule,
        action: Action,
        comparison: &Comparison,
        on_urls: bool,
    ) -> Result<(), Diagnostic> {
        let Comparison { field, text, at, .. } = comparison;
        let compares = || format!("{} compares {field} with {text}", rule.name());
        match field.as_str() {
            // A tool's argument has no canonical form: it is as the client sent it.
            _ if action == Action::Tool => return Ok(()),
            "program" if text.pieces.iter().any(|piece| piece.contains('/')) => {
                let text = format!("{}, but an installed program has its bare name", compares());
                self.warn(Diagnostic::new(text, *at, "compare program_path to name a file"));
                return Ok(());
            }
            "path" if action.is_file() => {}
            _ if action.has_path_in(field) => {}
            "program_path" | "credential_reads" => {}
            _ => return Ok(()),
        }
        if let Some((why, fixed)) = self.canonical_form(text, on_urls) {
            let fix = format!("write {fixed}");
            let text =
                format!("policy compares an inert literal: {}, but {why}; {fix}", compares());
            return Err(Diagnostic::new(text, *at, fix));
        }
        let home = self.home.path();
        let after_wildcard = text.pieces.iter().skip(1).any(|piece| piece.contains(home));
        let above_home = text.beginning().starts_with('/') && home.starts_with(text.beginning());
        if home != "/" && (after_wildcard || (text.is_pattern() && above_home && !on_urls)) {
            let text = format!("{}, but a path under {home} is spelled with ~", compares());
            self.warn(Diagnostic::new(text, *at, r#"match those with a pattern that begins "~/""#));
        }
        Ok(())
    }

    /// If the text is not a path in canonical form: why not, and the form that was meant.
    fn canonical_form(&self, text: &Text, on_urls: bool) -> Option<(&'static str, Text)> {
        let mut fixed = text.clone();
        let mut why = None;
        let last = fixed.pieces.last_mut()?;
        if last.ends_with('/') && *text != Text::literal("/") && !on_urls {
            why = Some("no path ends in a slash");
            if text.is_pattern() {
                fixed.pieces.push(String::new());
            } else {
                last.truncate(last.trim_end_matches('/').len().max(1));
            }
        }
        let first = fixed.pieces.first_mut()?;
        let canonical = self.home.canonical(first);
        if canonical != *first {
            why = Some("a path under the home folder is spelled with ~");
            *first = canonical;
        }
        Some((why?, fixed))
    }

    /// The gateway escapes the key of a request that it signs for S3 as the SDKs do, whichever
    /// client sent it.
    fn unescaped_object_key(&mut self, rule: &Rule) {
        let comparisons = rule.comparisons(Action::HttpRequest);
        let hosts: Vec<_> = comparisons.iter().filter(|it| it.field == "host").collect();
        let names_s3 = |text: &str| text.contains("s3.") || text.contains(".s3-");
        let is_escaped_there = |character| "!$&'()+,:;=@".contains(character);
        let key = comparisons.iter().find(|it| {
            it.field == "path"
                && it.text.pieces.iter().any(|piece| piece.contains(is_escaped_there))
        });
        let Some(Comparison { text, at, .. }) = key else { return };
        if hosts.iter().any(|host| host.text.pieces.iter().any(|piece| names_s3(piece)))
            || hosts.is_empty() && names_s3(self.source)
        {
            let text = format!(
                "{} compares path with {text}, which no request that is signed for S3 has",
                rule.name()
            );
            let fix = "escape all but letters, digits and `-_.~/`, as in `year%3D2026`";
            self.warn(Diagnostic::new(text, *at, fix));
        }
    }

    /// Permits add up, so a temporal permit cannot limit what another permit lets through.
    fn temporal_permit(&mut self, rule: &Rule) -> Result<(), Diagnostic> {
        if !rule.permits || !rule.is_temporal() {
            return Ok(());
        }
        let at = Some(rule.span.start);
        let fix = "write the limit as a forbid";
        let mut named = HashSet::new();
        for &action in rule.actions.iter().filter(|&&action| rule.reaches(action)) {
            let Some(&other) = self.plain_permits.get(&action) else { continue };
            if !named.insert(other.number) {
                continue;
            }
            let name = rule.name();
            let other_name = other.name();
            let action = action.name();
            if other.unconditional {
                let text = format!(
                    "policy writes a cap as a permit: {name} limits nothing, because {other_name} \
                     permits every {action}"
                );
                return Err(Diagnostic::new(text, at, fix));
            }
            let text = format!("{name} does not limit the {action} that {other_name} permits");
            self.warn(Diagnostic::new(text, at, format!("if it should, {fix}")));
        }
        Ok(())
    }

    fn tool_permit(&mut self, rule: &Rule) {
        if rule.permits && rule.actions == [Action::Tool] && !rule.unconditional {
            let text =
                format!("{} limits nothing, because a tool's action needs no permit", rule.name());
            self.warn(Diagnostic::new(text, Some(rule.span.start), "write the limit as a forbid"));
        }
    }

    /// Strands Box has fewer standard utilities, so a forbid that stopped `tar` there would pass it here.
    fn spawn_of_a_utility(&mut self, rule: &Rule) {
        if rule.permits || rule.actions.contains(&Action::ShellExec) {
            return;
        }
        for Comparison { field, text, favours, at } in rule.comparisons(Action::ShellSpawn) {
            let written = text.pieces.last().map_or("", String::as_str);
            let name = match field.as_str() {
                "program" if !text.is_pattern() => Some(written),
                "program_path" => ["/usr/bin/", "/bin/", "/"]
                    .iter()
                    .find_map(|folder| written.strip_prefix(folder)),
                _ => None,
            };
            if let Some(name) = name.filter(|name| favours && UTILITIES.contains(name)) {
                let text = format!(
                    "{} does not stop the system's {name}, which raises shell:exec unless it is a tool",
                    rule.name()
                );
                self.warn(Diagnostic::new(text, at, "name both actions, and compare program"));
            }
        }
    }

    fn never_matches(&mut self, rule: &Rule) {
        let clauses = || rule.clauses().filter_map(|index| self.clauses.get(index));
        let comparisons = rule.actions.iter().flat_map(|&action| rule.comparisons(action));
        let now = comparisons
            .filter_map(|found| never_matches::of_text(&found.field, &found.text, &rule.actions));
        let past = clauses().flat_map(Clause::texts).filter_map(|(field, text, action)| {
            let actions = action.map_or_else(|| rule.actions.clone(), |action| vec![action]);
            never_matches::of_text(field, &Text::literal(text), &actions)
        });
        let parts = now.chain(past).chain(clauses().filter_map(never_matches::of_clause));
        let found: Vec<_> = match never_matches::of_rule(rule) {
            Some(whole) => vec![("", whole)],
            None => parts.map(|part| ("a condition of ", part)).collect(),
        };
        for (extent, (why, fix)) in found {
            let text = format!("{extent}{} can never match: {why}", rule.name());
            self.warn(Diagnostic::new(text, Some(rule.span.start), fix));
        }
    }

    fn warn(&mut self, warning: Diagnostic) {
        self.warnings.push(warning);
    }
}
