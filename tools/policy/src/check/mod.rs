//! `bulkhead policy check` reports every mistake and warning in a policy.

mod advice;
mod review;
#[cfg(test)]
mod tests;

use bulkhead_cli_args::{Check, Describe, Subject};
use bulkhead_policy::policy::{Diagnostic, Policy, Source, parts};
use bulkhead_policy::vocabulary::Vocabulary;
use bulkhead_proto::text::printable_json;
use serde_json::json;

use super::simulator::stored_catalogs;
use super::{Draft, Outcome, counted, say};
use review::{Review, review};

const GRANT_FIX: &str = "narrow the grant in box.toml, and let the policy permit those files";

pub fn run(Check { subject, file, json, strict }: Check, describe: Describe) -> Outcome {
    let draft =
        Draft::open(&Subject { policy: file.or(subject.policy), ..subject }, describe, false)?;
    let vocabulary = draft.vocabulary()?;
    let source = Source { path: &draft.path, text: &draft.with_shared_rules() };
    let Review { policy, errors, mut warnings } = review(&source, &vocabulary);
    let policy = policy.map(|policy| draft.with_git_objects(policy, &vocabulary));
    warnings
        .extend(policy.iter().flat_map(|policy| warnings_from_config(policy, &draft, &vocabulary)));

    let notes: Vec<_> = policy.iter().flat_map(Policy::all_git_notices).collect();
    let diagnostics = [("error", &errors), ("warning", &warnings), ("note", &notes)]
        .into_iter()
        .flat_map(|(severity, diagnostics)| {
            diagnostics.iter().map(move |diagnostic| (severity, diagnostic))
        });
    if json {
        let object = |(severity, diagnostic): (&str, &Diagnostic)| {
            let (file, position) = source.place(diagnostic.at).unzip();
            let (line, column) = position.map(|it| (it.line, it.column)).unzip();
            json!({ "severity": severity, "file": file.unwrap_or(source.path), "line": line, "column": column, "message": diagnostic.text, "fix": diagnostic.fix })
        };
        let diagnostics: Vec<_> = diagnostics.map(object).collect();
        say(printable_json(
            &json!({ "file": draft.path, "loads": errors.is_empty(), "findings": diagnostics })
                .to_string(),
        ));
    } else {
        for (severity, diagnostic) in diagnostics {
            source.report(severity, diagnostic).lines().chain([""]).for_each(say);
        }
        for part in parts(source.path, source.text).iter().skip(1) {
            say(format!("with {}", part.name));
        }
        let state = match &policy {
            Some(policy) => counted(policy.rules().len(), "rule"),
            None => counted(errors.len(), "error"),
        };
        say(format!("{}: {state}, {}", draft.path, counted(warnings.len(), "warning")));
    }
    Ok(errors.is_empty() && (warnings.is_empty() || !strict))
}

/// The problems that only the config, or the tools that its servers last listed, can show.
fn warnings_from_config(
    policy: &Policy,
    draft: &Draft,
    vocabulary: &Vocabulary,
) -> Vec<Diagnostic> {
    let catalogs = stored_catalogs(&draft.described.history_folder, vocabulary);
    let mut found = policy.typecheck(|namespace| catalogs.get(namespace), vocabulary).warnings;
    let grants = draft
        .described
        .bypasses
        .iter()
        .flat_map(|bypasses| bypasses(&policy.file_forbids(&vocabulary.home)));
    found.extend(grants.map(|warning| Diagnostic::new(warning, None, GRANT_FIX)));
    found
}
