//! A loaded policy: Dogwood rules lowered to Cedar, checked, and sliced by action.

mod checks;
mod clause;
mod finding;
mod foresight;
mod futility;
mod judge;
mod limits;
mod lower;
mod rule;

use std::collections::BTreeSet;
use std::sync::Arc;

use bulkhead_bus::proto::{FileForbid, NamedPath};
use dogwood_language::cedar::Schema;

use crate::action::Action;
use crate::home::Home;
use crate::request::Request;
use crate::ruling::Ruling;
use crate::vocabulary::Vocabulary;
pub use clause::Clause;
use finding::{Finding, Source};
use foresight::Facts;
use judge::Judge;
pub use limits::STACK_BYTES;
use rule::Rule;

pub struct Policy {
    rules: Vec<Arc<Rule>>,
    /// Each distinct temporal clause, once.
    clauses: Arc<[Clause]>,
    schema: Schema,
    judge: Judge,
    text: String,
}

impl Policy {
    /// Returns the policy with its warnings, or the whole text of its refusal.
    pub fn load(
        path: &str,
        text: &str,
        vocabulary: &Vocabulary,
    ) -> Result<(Self, Vec<String>), String> {
        let source = Source { path, text: text.strip_prefix('\u{feff}').unwrap_or(text) };
        match Self::build(source.text, vocabulary) {
            Ok((policy, warnings)) => {
                Ok((policy, warnings.iter().map(|warning| source.warning(warning)).collect()))
            }
            Err(finding) => Err(source.refusal(&finding)),
        }
    }

    fn build(text: &str, vocabulary: &Vocabulary) -> Result<(Self, Vec<Finding>), Finding> {
        limits::check(text)?;
        let lowered = lower::lower(text, &vocabulary.action_schema())?;
        let (rules, clauses) = rule::collect(&lowered)?;
        lower::validate(&lowered, &rules, text)?;
        let warnings = checks::check(&rules, &clauses, text, &vocabulary.home)?;
        let judge = Judge::new(&rules)?;
        let schema = lowered.cedar_schema().clone();
        Ok((Self { rules, clauses: clauses.into(), schema, judge, text: text.into() }, warnings))
    }

    /// `holds` tells whether one of [`Self::clauses`] holds. It is asked only when a rule's earlier
    /// conditions are met.
    pub fn judge(
        &self,
        request: &Request,
        holds: impl FnMut(usize) -> Result<bool, String>,
    ) -> Ruling {
        self.judge.judge(request, |_| false, holds).unwrap_or_else(Ruling::Fault)
    }

    /// Judges a network request that is already under way, after a change to some clauses or, with
    /// `None`, to the policy. Gives a denial or nothing.
    ///
    /// A condition on the host's own traffic, such as a budget, stays as it was when the request was
    /// admitted. Otherwise the request that uses a budget up would end all those within it.
    pub fn objection(
        &self,
        request: &Request,
        changed: Option<&[usize]>,
        holds: impl FnMut(usize) -> Result<bool, String>,
    ) -> Option<Ruling> {
        let host = request.field("host")?;
        let is_settled = |index: usize| {
            self.clauses.get(index).is_some_and(|clause| clause.sees_traffic_to(host))
        };
        let rules = self.rules.iter().filter(|rule| rule.actions.contains(&request.action));
        let mut live = rules.flat_map(|rule| rule.clauses()).filter(|index| !is_settled(*index));
        if changed.is_some_and(|changed| !live.any(|index| changed.contains(&index))) {
            return None;
        }
        let ruling = self.judge.judge(request, is_settled, holds).unwrap_or_else(Ruling::Fault);
        (!ruling.permits()).then_some(ruling)
    }

    pub fn spells_out(&self, word: &str) -> bool {
        self.text.contains(&format!("\"{word}\""))
    }

    pub fn clauses(&self) -> &Arc<[Clause]> {
        &self.clauses
    }

    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Whether a file permit could match some path below this spelled folder.
    pub fn permits_below(&self, folder: &str, home: &Home) -> bool {
        home.beginnings_below(folder).iter().any(|beginning| {
            self.file_permits().any(|(rule, action)| {
                Facts { action, path_begins: Some(beginning) }.decide(&rule.condition)
                    != Some(false)
            })
        })
    }

    /// The paths that file permits name, and the beginnings of their patterns.
    pub fn named_paths(&self, home: &Home) -> Vec<NamedPath> {
        let comparisons = self.file_permits().flat_map(|(rule, action)| rule.comparisons(action));
        let named: BTreeSet<_> = comparisons
            .filter(|comparison| comparison.field == "path" && comparison.favours)
            .filter_map(|comparison| {
                Some((home.expand(comparison.text.beginning())?, comparison.text.is_pattern()))
            })
            .collect();
        named.into_iter().map(|(text, pattern)| NamedPath { text, pattern }).collect()
    }

    /// The forbids on files, so that the launcher can warn of a direct grant that passes them by.
    pub fn file_forbids(&self, home: &Home) -> Vec<FileForbid> {
        let describe = |rule: &Arc<Rule>| {
            let actions: Vec<_> =
                Action::FILES.into_iter().filter(|&action| rule.reaches(action)).collect();
            let bounds = actions.iter().map(|&action| Facts::of(action).bounds(&rule.condition));
            let spelled = bounds.collect::<Option<Vec<_>>>().unwrap_or_default().concat();
            let absolute: BTreeSet<_> =
                spelled.iter().filter_map(|text| home.expand(text)).collect();
            (!actions.is_empty()).then(|| FileForbid {
                rule: rule.label.id.clone(),
                reads: actions.contains(&Action::FsRead),
                writes: actions.iter().any(|&action| action != Action::FsRead),
                beginnings: absolute.into_iter().collect(),
            })
        };
        self.rules.iter().filter(|rule| !rule.permits).filter_map(describe).collect()
    }

    fn file_permits(&self) -> impl Iterator<Item = (&Rule, Action)> {
        self.rules.iter().filter(|rule| rule.permits).flat_map(|rule| {
            let actions = rule.actions.iter().filter(|action| Action::FILES.contains(action));
            actions.map(|&action| (&**rule, action))
        })
    }
}
