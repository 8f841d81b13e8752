//! `bulkhead policy check`.

use bulkhead_checkpoint::text::printable_json;
use bulkhead_cli_args::{Check, Describe, Subject};
use serde_json::json;

use super::{Draft, Outcome, counted, say};
use crate::policy::{Finding, Policy, Review, Source, review};
use crate::tools::stored_fit;
use crate::vocabulary::Vocabulary;

const GRANT_FIX: &str = "narrow the grant in box.toml, and let the policy permit those files";

pub fn run(Check { subject, file, json, strict }: Check, describe: Describe) -> Outcome {
    let draft =
        Draft::open(&Subject { policy: file.or(subject.policy), ..subject }, describe, false)?;
    let (vocabulary, source) =
        (draft.vocabulary()?, Source { path: &draft.path, text: &draft.text });
    let Review { policy, errors, mut warnings } = review(&source, &vocabulary);
    let policy = policy.map(|policy| draft.with_git_objects(policy, &vocabulary));
    warnings.extend(policy.iter().flat_map(|policy| beside_the_box(policy, &draft, &vocabulary)));

    let notes: Vec<_> = policy.iter().flat_map(Policy::all_git_notices).collect();
    let findings = [("error", &errors), ("warning", &warnings), ("note", &notes)]
        .into_iter()
        .flat_map(|(severity, findings)| findings.iter().map(move |finding| (severity, finding)));
    if json {
        let object = |(severity, finding): (&str, &Finding)| {
            let (line, column) = source.line_and_column(finding.at).unzip();
            json!({ "severity": severity, "line": line, "column": column, "message": finding.text, "fix": finding.fix })
        };
        let findings: Vec<_> = findings.map(object).collect();
        say(printable_json(
            &json!({ "file": draft.path, "loads": errors.is_empty(), "findings": findings })
                .to_string(),
        ));
    } else {
        for (severity, finding) in findings {
            source.report(severity, finding).lines().chain([""]).for_each(say);
        }
        let state = match &policy {
            Some(policy) => counted(policy.rules().len(), "rule"),
            None => counted(errors.len(), "error"),
        };
        say(format!("{}: {state}, {}", draft.path, counted(warnings.len(), "warning")));
    }
    Ok(errors.is_empty() && (warnings.is_empty() || !strict))
}

/// What only the config, or the tools that its servers last listed, can show.
fn beside_the_box(policy: &Policy, draft: &Draft, vocabulary: &Vocabulary) -> Vec<Finding> {
    let mut found = stored_fit(&draft.described.history_folder, policy, vocabulary).findings;
    let grants = draft
        .described
        .bypasses
        .iter()
        .flat_map(|bypasses| bypasses(&policy.file_forbids(&vocabulary.home)));
    found.extend(grants.map(|warning| Finding::new(warning, None, GRANT_FIX)));
    found
}
