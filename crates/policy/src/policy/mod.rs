//! A loaded policy: Dogwood rules lowered to Cedar, checked, and sliced by action.

mod ahead;
mod amounts;
mod annotations;
mod checks;
mod clause;
mod diagnostic;
mod diversions;
mod error;
mod evaluator;
mod fast_path;
mod git_objects;
mod limits;
mod lint;
mod lower;
pub mod partial_eval;
mod past;
mod polarity;
mod presence;
mod reads;
mod rule;
mod selector;
mod signals;
mod tools;
mod typecheck;
pub mod view;

use std::collections::BTreeSet;
use std::sync::Arc;

use bulkhead_policy_schema::Record;
pub use bulkhead_policy_schema::{Origin, parts, statements};
use bulkhead_proto::text::printable;
use bulkhead_proto::v1::{FileForbid, NamedPath};
use dogwood_language::Event;
use dogwood_language::cedar::Schema;

use crate::action::Action;
use crate::decision::{Decision, Label, Mode};
use crate::event;
use crate::home::Home;
use crate::request::{Exemption, Request};
use crate::vocabulary::Vocabulary;
pub use ahead::NotUniform;
pub use clause::{Clause, Filter, STICKY_WINDOW};
pub use diagnostic::{Diagnostic, LoadError, Source};
pub use error::{ClauseError, EvalError};
use evaluator::Evaluator;
pub use evaluator::Unmet;
pub use limits::{STACK_BYTES, large_stack_thread};
use lint::syntax_hints;
pub use partial_eval::Text;
use partial_eval::{Comparison, Facts, Input};
pub use past::{Gap, NotSticky};
pub use reads::{Kind, Reads};
pub use rule::Rule;
pub use selector::{Selector, stream_of};
use tools::ToolRules;
pub use typecheck::ToolTypecheck;

pub struct Policy {
    rules: Vec<Arc<Rule>>,
    /// Each distinct temporal clause, once.
    clauses: Arc<[Clause]>,
    schema: Schema,
    evaluator: Evaluator,
    /// Evaluates only the `@mask` rules, if there are any.
    masks: Option<Evaluator>,
    tools: ToolRules,
    caps: Vec<amounts::Cap>,
    path: String,
    text: String,
    reads_body_bytes: bool,
    reads_model: bool,
    reads_findings: bool,
    /// The actions for which a verdict may need more than the ask has.
    inspected: BTreeSet<Action>,
    is_shadow_run: bool,
    asks_about_new_hosts: bool,
    extensions: Vec<git_objects::Extension>,
}

impl Policy {
    /// Returns the policy with its warnings.
    pub fn load(
        path: &str,
        text: &str,
        vocabulary: &Vocabulary,
    ) -> Result<(Self, Vec<Diagnostic>), LoadError> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        Self::build(&Source { path, text }, vocabulary).map_err(|diagnostic| LoadError {
            path: path.into(),
            text: text.into(),
            diagnostic,
        })
    }

    /// Like [`Self::load`], for a text that has no byte order mark. It stops at the first mistake.
    pub fn build(
        source: &Source<'_>,
        vocabulary: &Vocabulary,
    ) -> Result<(Self, Vec<Diagnostic>), Diagnostic> {
        let text = source.text;
        limits::check(text)?;
        source.check_parts_are_whole()?;
        let parsed = lower::parse(text, vocabulary)?;
        let scoped = lower::scoped_tools(&parsed);
        let no_arguments = Record::default();
        let inputs = scoped.iter().map(|tool| (tool, &no_arguments)).collect();
        let actions = typecheck::schema(vocabulary, &inputs);
        let lowered = lower::lower(&parsed, &actions)
            .map_err(|found| syntax_hints::explain(found, source.text))?;
        let (rules, clauses) = rule::collect(&lowered, source)?;
        let tools = ToolRules::new(&rules, &clauses);
        if let Some(tool) =
            tools.named.keys().find(|tool| !vocabulary.has_namespace(&tool.namespace))
        {
            return Err(lower::unknown_action(&tool.to_string(), &tool.name, text, vocabulary));
        }
        let evaluator = Evaluator::new(&rules)?;
        let masks = diversions::masks(&rules)?;
        let caps = amounts::caps(&rules, &clauses);
        let schema = lowered.cedar_schema().clone();
        // This only tells the gateway whether to wait for a size. A body that is not measured
        // counts as huge, so a wrong guess lets nothing pass.
        let reads_body_bytes = text.contains("body_bytes");
        let reads_model = names_a_field(text, "model");
        let inspects = |rule: &Rule, action: Action| {
            let is_shown = action == Action::HttpRequest && rule.label.wait().is_some();
            rule.actions.contains(&action)
                && (rule.reads_findings() || rule.reads_scores() || is_shown)
        };
        let inspected = Action::SCORED
            .into_iter()
            .filter(|action| rules.iter().any(|rule| inspects(rule, *action)))
            .collect();
        let reads_findings =
            rules.iter().any(|rule| rule.reads_findings() && rule.actions != [Action::Tool]);
        let clauses = clauses.into();
        let text = text.into();
        let path = source.path.into();
        let policy = Self {
            rules,
            clauses,
            schema,
            evaluator,
            masks,
            tools,
            caps,
            path,
            text,
            reads_body_bytes,
            reads_model,
            reads_findings,
            inspected,
            is_shadow_run: false,
            asks_about_new_hosts: false,
            extensions: Vec::new(),
        };
        let Self { rules, clauses, text, tools, .. } = &policy;
        let mistake = if tools.named.is_empty() {
            let mistakes = lower::validate((&parsed, &actions), &lowered, rules, text, vocabulary)?;
            mistakes.into_iter().next().map(|mistake| mistake.diagnostic)
        } else {
            policy.certain_mistake(&parsed, vocabulary)?
        };
        mistake.map_or(Ok(()), Err)?;
        let mut warnings = checks::check(rules, clauses, text, vocabulary)?;
        warnings.extend(policy.check_presence(vocabulary)?);
        Ok((policy, warnings))
    }

    /// In a shadow run, what the rules would refuse passes.
    pub fn for_run(self, is_shadow_run: bool) -> Self {
        Self { is_shadow_run, ..self }
    }

    /// If it `asks`, traffic or a push that no rule permits is treated as if the rule [`Label::no_permit`] asked
    /// about it.
    pub fn asking_about_new_hosts(self, asks: bool) -> Self {
        Self { asks_about_new_hosts: asks && !self.is_shadow_run, ..self }
    }

    pub fn is_shadow_run(&self) -> bool {
        self.is_shadow_run
    }

    /// A notice about shadow mode for the operator, who might otherwise think that the rules are
    /// enforced.
    pub fn shadow_notice(&self) -> Option<String> {
        let shadowed = self.rules.iter().filter(|rule| rule.label.mode == Mode::Shadow);
        let ids: Vec<_> = shadowed.map(|rule| printable(&rule.label.id)).collect();
        (!ids.is_empty() && !self.is_shadow_run)
            .then(|| format!("SHADOW: these rules are logged and stop nothing: {}", ids.join(", ")))
    }

    pub fn rules(&self) -> &[Arc<Rule>] {
        &self.rules
    }

    /// The SHA-256 of its text, in hexadecimal.
    pub fn digest(&self) -> String {
        bulkhead_proto::text::hex(ring::digest::digest(&ring::digest::SHA256, self.text.as_bytes()))
    }

    pub fn source(&self) -> Source<'_> {
        Source { path: &self.path, text: &self.text }
    }

    /// `holds` tells whether one of [`Self::clauses`] holds. It is asked only when a rule's earlier
    /// conditions are met.
    pub fn decide(
        &self,
        request: &Request,
        holds: impl FnMut(usize) -> Result<bool, ClauseError>,
    ) -> Decision {
        self.evaluate(request, holds, || false)
    }

    /// Like [`Self::decide`], but a request that needs no permit passes when no rule matches.
    pub fn decide_with_exemptions(
        &self,
        request: &Request,
        home: &Home,
        holds: impl FnMut(usize) -> Result<bool, ClauseError>,
    ) -> Decision {
        self.evaluate(request, holds, || self.exempts(request, home))
    }

    /// Like [`Self::decide_with_exemptions`], for a request that is on no file.
    pub fn decide_traffic(
        &self,
        request: &Request,
        holds: impl FnMut(usize) -> Result<bool, ClauseError>,
    ) -> Decision {
        self.evaluate(request, holds, || request.exemption == Exemption::Always)
    }

    /// Whether the request needs no permit.
    pub fn exempts(&self, request: &Request, home: &Home) -> bool {
        match &request.exemption {
            Exemption::None => false,
            Exemption::Always | Exemption::FreshDelete => true,
            Exemption::OnTheWay(folder) => self.permits_below(folder, home),
        }
    }

    fn evaluate(
        &self,
        request: &Request,
        holds: impl FnMut(usize) -> Result<bool, ClauseError>,
        needs_no_permit: impl Fn() -> bool,
    ) -> Decision {
        let (mut matches, undecided) = match self.evaluator.matches(request, &self.tools, holds) {
            Ok(found) => found,
            Err(error) => return Decision::fault(error),
        };
        self.apply_diversions(request, &mut matches);
        let needs_permit = request.exemption == Exemption::None;
        if self.asks_about_new_hosts
            && needs_permit
            && matches.permits.is_empty()
            && let Some(label) = Label::no_permit(request.action)
        {
            matches.permits.push(Arc::clone(&label));
            matches.forbids.insert(0, label);
        }
        // A push with the user's credentials cannot be taken back, so a shadow run does not try one out.
        let is_shadow_run =
            self.is_shadow_run && !(request.action == Action::GitPush && needs_permit);
        // A forbid that lacks its score counts as matched. It is not cited if the request is
        // refused anyway.
        if !undecided.is_empty()
            && matches.clone().decision(is_shadow_run, &needs_no_permit).may_pass()
        {
            let assumed = undecided
                .into_iter()
                .map(|(rule, scores)| rule.with_caveat(&EvalError::Unscored(scores).to_string()));
            matches.forbids.extend(assumed.map(Arc::new));
        }
        matches.decision(is_shadow_run, needs_no_permit)
    }

    /// The scores that have not been asked for and could change the decision.
    pub fn wanted_scores(
        &self,
        request: &Request,
        home: &Home,
        holds: impl FnMut(usize) -> Result<bool, ClauseError>,
    ) -> BTreeSet<String> {
        let Some(Ok((matches, undecided))) = (!request.unscored.is_empty())
            .then(|| self.evaluator.matches(request, &self.tools, holds))
        else {
            return BTreeSet::new();
        };
        let may_pass =
            matches.decision(self.is_shadow_run, || self.exempts(request, home)).may_pass();
        let scores = undecided.into_iter().flat_map(|(_, scores)| scores);
        scores
            .filter(|score| may_pass && score.failure.is_empty())
            .map(|score| score.name)
            .collect()
    }

    /// Whether one of the rules that `is_wanted` picks could match, with some history, findings and scores.
    pub fn could_match(&self, request: &Request, is_wanted: impl Fn(&Rule) -> bool) -> bool {
        self.evaluator.could_match(request, &self.tools, is_wanted)
    }

    /// Whether the request must be scanned. History is ignored here, since an open request is
    /// evaluated again when history changes.
    pub fn needs_findings(&self, request: &Request) -> bool {
        Action::SCANNED.contains(&request.action) && self.could_match(request, Rule::reads_findings)
    }

    pub fn reads_findings(&self) -> bool {
        self.reads_findings
    }

    /// Whether a verdict on this action may need more than its ask has.
    pub fn inspects(&self, action: Action) -> bool {
        self.inspected.contains(&action)
    }

    /// Each rule of the request's action, with where it stops applying.
    pub fn examine(
        &self,
        request: &Request,
        holds: impl FnMut(usize) -> Result<bool, ClauseError>,
    ) -> Vec<(Arc<Rule>, Unmet)> {
        let mut found = Vec::new();
        // Only a request that no action declares fails, and that has no rules.
        let _ = self.evaluator.examine(request, &self.tools, holds, |rule, unmet| {
            found.push((Arc::clone(rule), unmet));
            Ok(())
        });
        found
    }

    /// Whether history would keep some event of this request, if it were permitted.
    pub fn remembers(&self, request: &Request) -> bool {
        let mut watchers = self.clauses.iter().filter(|clause| clause.watches(request)).peekable();
        watchers.peek().is_some() && {
            let asked = event::request(request);
            let allowed = event::allowed(request);
            watchers.any(|clause| {
                clause.needs(&asked) || clause.needs(&allowed) || clause.needs_outcome(&asked)
            })
        }
    }

    /// The indexes of the clauses that can matter for an action.
    pub fn clauses_for(&self, action: Action) -> impl Iterator<Item = usize> {
        self.rules
            .iter()
            .filter(move |rule| rule.actions.contains(&action))
            .flat_map(|rule| rule.clauses())
    }

    pub fn has_literal(&self, word: &str) -> bool {
        self.text.contains(&format!("\"{word}\""))
    }

    pub fn reads_body_bytes(&self) -> bool {
        self.reads_body_bytes
    }

    pub fn reads_model(&self) -> bool {
        self.reads_model
    }

    /// Whether a rule that can refuse would miss this request if it had no cost.
    pub fn needs_cost(&self, request: &Event) -> bool {
        let enforced = self.rules.iter().filter(|rule| rule.label.mode != Mode::Shadow);
        let mut clauses =
            enforced.flat_map(|rule| rule.clauses()).filter_map(|index| self.clauses.get(index));
        clauses.any(|clause| clause.needs_cost(request))
    }

    /// Whether a rule on the network, or on its history, tells this caller from others.
    pub fn names_on_the_network(&self, caller: &str) -> bool {
        let in_rule = |rule: &Arc<Rule>, action: Action| {
            let clauses = rule.clauses().filter_map(|index| self.clauses.get(index));
            let in_clause = |(field, text, past): (&str, &str, Option<Action>)| {
                let applies = past.map_or_else(|| rule.reaches(action), |past| past == action);
                field == "caller" && text == caller && applies
            };
            let names = |found: &Comparison| found.field == "caller" && found.text.matches(caller);
            rule.comparisons(action).iter().any(names)
                || clauses.flat_map(Clause::texts).any(in_clause)
        };
        self.rules.iter().any(|rule| Action::NETWORK.iter().any(|&action| in_rule(rule, action)))
    }

    /// The id of a rule that an undecided exec would escape. It forbids commands, depends on earlier ones, or tells Python
    /// from the shell, in whose sandbox such a script would stay.
    pub fn rule_on_execs(&self) -> Option<String> {
        let is_an_exec = |action: Action| ["python", "shell"].contains(&action.category());
        let would_be_escaped = |rule: &&Arc<Rule>| {
            let clauses = || rule.clauses().filter_map(|index| self.clauses.get(index));
            let forbids =
                rule.actions.iter().any(|&action| is_an_exec(action) && rule.reaches(action))
                    || clauses()
                        .flat_map(Clause::predicates)
                        .any(|it| it.action.is_some_and(is_an_exec));
            let tells_apart = |found: Comparison| {
                found.field == "caller"
                    && found.text.matches("python") != found.text.matches("shell")
            };
            forbids && !rule.permits
                || rule.actions.iter().flat_map(|&action| rule.comparisons(action)).any(tells_apart)
                || clauses().flat_map(Clause::texts).any(|(field, text, _)| {
                    field == "caller" && ["python", "shell"].contains(&text)
                })
        };
        let mut enforced = self.rules.iter().filter(|rule| rule.label.mode != Mode::Shadow);
        enforced.find(would_be_escaped).map(|rule| rule.label.id.clone())
    }

    pub fn clauses(&self) -> &Arc<[Clause]> {
        &self.clauses
    }

    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Whether a file permit could match some path below this folder, which is in canonical form.
    pub fn permits_below(&self, folder: &str, home: &Home) -> bool {
        home.beginnings_below(folder).iter().any(|beginning| {
            self.file_permits().any(|(rule, action)| {
                Facts { input: Input::PathBegins(beginning), ..Facts::of(action) }
                    .decide(&rule.condition)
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

    /// The forbids on files, so that the launcher can warn of a direct grant that bypasses them.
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
                is_binding: rule.label.is_binding,
                reads: actions.contains(&Action::FsRead),
                writes: actions.iter().any(|&action| action != Action::FsRead),
                beginnings: absolute.into_iter().collect(),
            })
        };
        let refuses = |rule: &&Arc<Rule>| !rule.permits && rule.label.mode != Mode::Shadow;
        self.rules.iter().filter(refuses).filter_map(describe).collect()
    }

    fn file_permits(&self) -> impl Iterator<Item = (&Rule, Action)> {
        self.rules.iter().filter(|rule| rule.permits).flat_map(|rule| {
            let actions = rule.actions.iter().filter(|action| Action::FILES.contains(action));
            actions.map(|&action| (&**rule, action))
        })
    }
}

/// Whether the text has `.name`, `has name` or `"name"`, which are the ways in which a rule or a macro reads a field.
fn names_a_field(text: &str, name: &str) -> bool {
    let code: Vec<_> = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let code = code.join("\n");
    code.match_indices(name).any(|(at, _)| {
        let (before, rest) = code.split_at(at);
        let after = rest.get(name.len()..).unwrap_or_default();
        let is_whole = !after.starts_with(|c: char| c.is_alphanumeric() || c == '_');
        let before = before.trim_end();
        is_whole
            && (before.ends_with('.')
                || before.ends_with("has")
                || before.ends_with('"') && after.starts_with('"'))
    })
}
