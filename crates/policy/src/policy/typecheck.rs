//! Validates the rules that name tools: as far as possible at load, and fully once a tool is listed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bulkhead_policy_schema::{Definitions, Record, Shape, tool_actions};
use dogwood_language::ParsedPolicySet;

use super::Policy;
use super::diagnostic::Diagnostic;
use super::lower::{self, Mistake};
use super::presence::nearest;
use super::reads::Reads;
use super::rule::Rule;
use super::tools::read_present;
use crate::action::{Action, Tool};
use crate::policy::view::{self, CALLER, View};
use crate::subject::shown;
use crate::vocabulary::Vocabulary;

#[derive(Default)]
pub struct ToolTypecheck {
    /// For each listed tool that rules name: how they see it, or why they do not fit it.
    pub views: BTreeMap<Tool, Result<View, Diagnostic>>,
    /// The rules without an action that fit no tool, each with the reason.
    pub unscoped: Vec<(Arc<Rule>, Diagnostic)>,
    pub warnings: Vec<Diagnostic>,
}

impl ToolTypecheck {
    pub(super) fn warn_of_denial(&mut self, tool: &str, mismatch: &Diagnostic) {
        self.warnings.push(mismatch.led_by(&format!("every call of {tool} is denied")));
    }
}

type Inputs<'a> = BTreeMap<&'a Tool, &'a Record>;

/// The built-in actions, and those of these tools.
pub fn schema(vocabulary: &Vocabulary, inputs: &Inputs<'_>) -> String {
    let namespaces: BTreeSet<_> = inputs.keys().map(|tool| &tool.namespace).collect();
    let actions = |namespace: &String| {
        let own = inputs.iter().filter(|(tool, _)| tool.namespace == *namespace);
        tool_actions(namespace, own.map(|(tool, input)| (tool.name.as_str(), *input)))
    };
    std::iter::once(vocabulary.action_schema()).chain(namespaces.into_iter().map(actions)).collect()
}

impl Policy {
    /// The first mistake that no tool's definition could mend. It is one that is found both when
    /// tools have no arguments and when they have all that the rules read.
    pub(super) fn certain_mistake(
        &self,
        parsed: &ParsedPolicySet,
        vocabulary: &Vocabulary,
    ) -> Result<Option<Diagnostic>, Diagnostic> {
        let none = Record::default();
        let bare = self.named_tools().map(|tool| (tool, &none)).collect();
        let mut found = self.mistakes(parsed, &bare, vocabulary)?;
        if !found.is_empty() {
            let presumed = self.mistakes(parsed, &Inputs::new(), vocabulary)?;
            found.retain(|mistake| {
                presumed.iter().any(|other| other.diagnostic == mistake.diagnostic)
            });
        }
        Ok(found.into_iter().next().map(|mistake| mistake.diagnostic))
    }

    /// Checks the rules against the tools that servers have listed. `listed` gives the definitions
    /// in one namespace.
    pub fn typecheck<'a>(
        &self,
        listed: impl Fn(&str) -> Option<&'a Definitions>,
        vocabulary: &Vocabulary,
    ) -> ToolTypecheck {
        let declared = |tool: &Tool| {
            Some((tool.clone(), Record::of_tool(listed(&tool.namespace)?.get(&tool.name)?)))
        };
        let declared = self.named_tools().filter_map(declared).collect();
        let mut typecheck = self.typecheck_named(&declared, vocabulary);
        self.typecheck_unscoped(&mut typecheck, listed, vocabulary);
        typecheck
    }

    /// `declared` has the arguments of the named tools that have been listed.
    fn typecheck_named(
        &self,
        declared: &BTreeMap<Tool, Record>,
        vocabulary: &Vocabulary,
    ) -> ToolTypecheck {
        if declared.is_empty() {
            return ToolTypecheck::default();
        }
        let view = |(tool, own)| (tool, View::strict(own, &self.tools.of(tool).reads));
        let views: BTreeMap<_, _> = declared.iter().map(view).collect();
        let seen = views.iter().map(|(&tool, view)| (tool, &view.seen)).collect();
        let invalid = self.invalid(&seen, vocabulary).unwrap_or_else(|failure| {
            declared.keys().map(|tool| (tool.clone(), failure.clone())).collect()
        });
        // An unknown argument explains the errors that follow from it, and so takes their place.
        let mut mismatches: BTreeMap<_, _> = invalid.into_iter().rev().collect();
        mismatches.extend(self.unknown_arguments(declared).into_iter().rev());

        let mut typecheck = ToolTypecheck::default();
        for (tool, view) in views {
            let Some(mismatch) = mismatches.get(tool) else {
                typecheck.views.insert(tool.clone(), Ok(view));
                continue;
            };
            typecheck.warn_of_denial(&tool.to_string(), mismatch);
            typecheck.views.insert(tool.clone(), Err(mismatch.clone()));
        }
        typecheck
    }

    /// What the validator finds, each with a tool that it is due to.
    fn invalid(
        &self,
        seen: &Inputs<'_>,
        vocabulary: &Vocabulary,
    ) -> Result<Vec<(Tool, Diagnostic)>, Diagnostic> {
        let parsed = lower::parse(&self.text, vocabulary)?;
        let mut blamed = Vec::new();
        let mut examined = BTreeSet::new();
        for Mistake { rule: number, diagnostic } in self.mistakes(&parsed, seen, vocabulary)? {
            if !examined.insert(number) {
                continue;
            }
            // A rule that names no tool cannot be blamed on one. If it fails on a call, that call
            // is denied.
            let rule = self.rules.iter().find(|rule| Some(rule.number) == number);
            let is_suspect = |tool: &Tool| rule.is_none_or(|rule| rule.named_tools.contains(tool));
            let suspects: Inputs<'_> =
                seen.iter().filter(|(tool, _)| is_suspect(tool)).map(|(a, b)| (*a, *b)).collect();
            let before = blamed.len();
            if rule.is_none_or(|rule| rule.named_tools.len() > 1) {
                for group in self.alike(&suspects, rule) {
                    let alone = self.mistakes(&parsed, &group, vocabulary)?;
                    if let Some(own) = alone.into_iter().find(|own| own.rule == number) {
                        blamed.extend(
                            group.keys().map(|&tool| (tool.clone(), own.diagnostic.clone())),
                        );
                    }
                }
            }
            if blamed.len() == before {
                blamed.extend(suspects.keys().map(|&tool| (tool.clone(), diagnostic.clone())));
            }
        }
        Ok(blamed)
    }

    /// Groups the tools that the rule treats alike, so that a long scope needs few validations.
    fn alike<'a>(&self, tools: &Inputs<'a>, rule: Option<&Arc<Rule>>) -> Vec<Inputs<'a>> {
        let mut groups: Vec<(Option<&Record>, Inputs<'a>)> = Vec::new();
        for (&tool, &input) in tools {
            let is_only_in_scope = rule.is_some_and(|rule| !rule.singled_out.contains(tool));
            let key = is_only_in_scope.then_some(input);
            match groups.iter_mut().find(|(other, _)| key.is_some() && *other == key) {
                Some((_, group)) => _ = group.insert(tool, input),
                None => groups.push((key, [(tool, input)].into())),
            }
        }
        groups.into_iter().map(|(_, group)| group).collect()
    }

    /// A named tool that is not among `inputs` is presumed to have what the rules read.
    fn mistakes(
        &self,
        parsed: &ParsedPolicySet,
        inputs: &Inputs<'_>,
        vocabulary: &Vocabulary,
    ) -> Result<Vec<Mistake>, Diagnostic> {
        let named = self.tools.named.iter();
        let presumed: Vec<_> =
            named.map(|(tool, own)| (tool, view::presumed(&own.reads))).collect();
        let all = presumed.iter().map(|(tool, input)| (*tool, *inputs.get(tool).unwrap_or(&input)));
        let actions = schema(vocabulary, &all.collect());
        let lowered = lower::lower(parsed, &actions)?;
        lower::validate((parsed, &actions), &lowered, &self.rules, &self.text, vocabulary)
    }

    /// The validator accepts `context.input has amout && ...`, which would never match.
    fn unknown_arguments(&self, declared: &BTreeMap<Tool, Record>) -> Vec<(Tool, Diagnostic)> {
        let mut found = Vec::new();
        for rule in &self.rules {
            let is_for_tools = !Action::ALL.into_iter().any(|action| rule.reaches(action));
            let judged = |tool: &&Tool| is_for_tools && self.judges(rule, tool);
            let judged: Vec<_> = rule.named_tools.iter().filter(judged).collect();
            // In a rule on several tools, it is enough that one of them has the argument.
            let has_none = |path: &Vec<&str>| {
                judged.iter().all(|tool| declared.get(tool).is_some_and(|own| lacks(own, path)))
            };
            for (tool, own) in rule.named_tools.iter().filter_map(|t| declared.get_key_value(t)) {
                let mut present = Reads::default();
                let mut past = Reads::default();
                if judged.contains(&tool) {
                    read_present(&mut present, rule, &self.clauses, tool);
                }
                for clause in rule.clauses().filter_map(|index| self.clauses.get(index)) {
                    past.clause(clause.formula(), Some(tool));
                }
                let unknown = paths(&present).into_iter().find(has_none);
                let unknown = unknown.or(paths(&past).into_iter().find(|path| lacks(own, path)));
                found.extend(unknown.map(|path| (tool.clone(), self.unknown(rule, own, &path))));
            }
        }
        found
    }

    fn unknown(&self, rule: &Rule, declared: &Record, path: &[&str]) -> Diagnostic {
        let (name, parents) = path.split_last().unwrap_or((&"", &[]));
        let parent =
            parents.iter().try_fold(declared, |own, name| own.fields.get(*name)?.shape.record());
        let known = parent.into_iter().flat_map(|parent| parent.fields.keys());
        let fix = match nearest(name, &known.map(String::as_str).collect(), 3) {
            Some(meant) => format!("did you mean `{}`?", shown(meant)),
            None => "`bulkhead policy generate-schema` shows its arguments".into(),
        };
        let written = self.text.get(rule.span.clone()).unwrap_or_default();
        let offset = [" has ", "."]
            .iter()
            .filter_map(|lead| Some(written.find(&format!("{lead}{name}"))? + lead.len()));
        let text = format!(
            "{} reads the argument `{}`, which the tool does not have",
            rule.name(),
            path.join(".")
        );
        Diagnostic::new(text, Some(rule.span.start + offset.min().unwrap_or(0)), fix)
    }
}

/// Every path that is read, each before those below it.
fn paths(reads: &Reads) -> Vec<Vec<&str>> {
    let mut all = Vec::new();
    for (name, inner) in &reads.fields {
        all.push(vec![name.as_str()]);
        all.extend(paths(inner).into_iter().map(|below| [vec![name.as_str()], below].concat()));
    }
    all
}

pub fn lacks(declared: &Record, path: &[&str]) -> bool {
    fn is_missing(record: &Record, path: &[&str]) -> bool {
        let Some((name, below)) = path.split_first() else { return false };
        match record.fields.get(*name).map(|field| &field.shape) {
            Some(shape) => Shape::record(shape).is_some_and(|inner| is_missing(inner, below)),
            None => !record.is_open,
        }
    }
    path != [CALLER] && is_missing(declared, path)
}
