//! Says where `@mask` and `@review` rules apply.
//!
//! A `@mask` rule is written for reads. It also holds each change of a file that it masks, since the box would
//! otherwise destroy what it cannot see.

use std::sync::Arc;

use bulkhead_proto::v1::FileOperation as Operation;

use super::evaluator::Evaluator;
use super::{ClauseError, Diagnostic, Policy, Rule};
use crate::action::Action;
use crate::decision::{Diversion, Label, Matches, Mode};
use crate::request::Request;

pub(super) fn masks(rules: &[Arc<Rule>]) -> Result<Option<Evaluator>, Diagnostic> {
    let is_of_masks = |rule: &&Arc<Rule>| rule.label.mode == Mode::Mask || rule.label.unmasks;
    let masks: Vec<_> = rules.iter().filter(is_of_masks).cloned().collect();
    if masks.is_empty() { Ok(None) } else { Evaluator::new(&masks).map(Some) }
}

impl Policy {
    /// For a lookup or a change, whether the checkpoint must serve the file from a substitute.
    pub fn is_under_mask(&self, request: &Request) -> bool {
        let holds = |rule: &Arc<Label>| rule.is_binding || !self.is_shadow_run;
        request.file.diverts && self.masking_rules(request).iter().any(holds)
    }

    /// Drops the matches that do not apply to this request, and adds the `@mask` rules that hold it.
    pub(super) fn apply_diversions(&self, request: &Request, matches: &mut Matches) {
        let file = request.file;
        let reads = file.operation == Operation::ReadContent;
        let is_unmasked = matches.permits.iter().any(|rule| rule.unmasks);
        matches.forbids.retain(|rule| match rule.mode {
            Mode::Mask => reads && !file.is_known && (rule.is_binding || !is_unmasked),
            Mode::Review => !file.is_reviewed,
            Mode::Enforce | Mode::Shadow | Mode::Ask(_) => true,
        });
        if request.action != Action::FsRead && !file.is_known {
            matches.forbids.extend(self.masking_rules(request));
        }
        if file.diverts {
            matches.diversion =
                Some(if reads { Diversion::Masked } else { Diversion::HeldForReview });
        }
    }

    /// The `@mask` rules on a file that is looked up or changed.
    fn masking_rules(&self, request: &Request) -> Vec<Arc<Label>> {
        use Operation::{ReadMetadata, RemoveFile, Rename, SetPermissions, WriteContent};
        let is_of_a_file = !request.file.is_folder
            && matches!(
                request.file.operation,
                ReadMetadata | RemoveFile | Rename | SetPermissions | WriteContent
            );
        let mut found = Vec::new();
        if let Some(masks) = &self.masks
            && is_of_a_file
            && let Some(read) = request.as_a_read()
        {
            // No such rule looks at history. One that cannot be evaluated counts as matched.
            let _ = masks.examine(
                &read,
                &self.tools,
                |_| Err(ClauseError::NoHistory),
                |rule, unmet| {
                    if !matches!(unmet, Ok(Some(_))) {
                        found.push(Arc::clone(&rule.label));
                    }
                    Ok(())
                },
            );
        }
        if found.iter().any(|rule| rule.unmasks) {
            found.retain(|rule| rule.is_binding);
        }
        found
    }
}
