//! Finds every mistake in a policy, whereas a load stops at the first.

use bulkhead_policy::policy::{Diagnostic, Policy, Source, statements};
use bulkhead_policy::vocabulary::Vocabulary;

use super::advice;

const MAX_ERRORS: usize = 20;
/// Takes the place of a rule that has a mistake, so that the later rules keep their numbers.
const STAND_IN: &str = "forbid(principal,action,resource);";

pub struct Review {
    /// `None` if there are errors.
    pub policy: Option<Policy>,
    /// Each in the order of the file.
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
}

/// Loads the policy again and again, each time without the rule that had the last mistake.
pub fn review(source: &Source<'_>, vocabulary: &Vocabulary) -> Review {
    let mut text = source.text.to_owned();
    let mut errors = Vec::<Diagnostic>::new();
    let (policy, mut warnings) = loop {
        let error = match Policy::build(&Source { path: source.path, text: &text }, vocabulary) {
            Ok((policy, mut warnings)) if errors.is_empty() => {
                warnings.extend(advice::on(&policy, &vocabulary.home));
                break (Some(policy), warnings);
            }
            Ok((_, warnings)) => break (None, warnings),
            Err(error) => error,
        };
        let span = error.at.and_then(|at| {
            statements(&text)
                .into_iter()
                .find(|span| at <= span.end && (at < span.end || span.end == text.trim_end().len()))
        });
        // Without its macro, each rule that calls it would be blamed.
        let span =
            span.filter(|span| text.get(span.clone()).is_some_and(|it| !it.starts_with("def")));
        let is_new = !errors.contains(&error);
        errors.extend(is_new.then_some(error));
        if !is_new || errors.len() >= MAX_ERRORS {
            break (None, Vec::new());
        }
        let Some(span) = span else {
            break (None, Vec::new());
        };
        let stand_in = if span.len() >= STAND_IN.len() { STAND_IN } else { "" };
        text.replace_range(
            span.clone(),
            &format!("{stand_in}{}", " ".repeat(span.len() - stand_in.len())),
        );
    };
    errors.sort_by_key(|error| error.at);
    warnings.sort_by_key(|warning| warning.at);
    Review { policy, errors, warnings }
}
