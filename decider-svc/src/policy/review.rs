//! All that is wrong with a policy, where a load stops at the first mistake.

use std::ops::Range;

use super::finding::{Finding, Source};
use super::{Policy, advice, slips};
use crate::vocabulary::Vocabulary;

const MAX_ERRORS: usize = 20;
/// Takes the place of a rule that has a mistake, so that the later rules keep their numbers.
const STAND_IN: &str = "forbid(principal,action,resource);";

pub struct Review {
    /// `None` if there are errors.
    pub policy: Option<Policy>,
    /// Each in the order of the file.
    pub errors: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

pub fn review(source: &Source<'_>, vocabulary: &Vocabulary) -> Review {
    let (mut text, mut errors) = (source.text.to_owned(), Vec::<Finding>::new());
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
        let Some(span) = span.filter(|_| is_new && errors.len() < MAX_ERRORS) else {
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

/// Each rule and macro, from its first word to its `;`. The text need not parse.
pub fn statements(source: &str) -> Vec<Range<usize>> {
    let (masked, mut start, mut spans) = (slips::mask(source), 0, Vec::new());
    for piece in masked.split_inclusive(';') {
        let first = start + piece.len() - piece.trim_start().len();
        spans.extend(
            Some(first..start + piece.trim_end().len()).filter(|span| span.start < span.end),
        );
        start += piece.len();
    }
    spans
}
