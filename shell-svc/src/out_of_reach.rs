//! Logs the paths that a failed command could not reach. The kernel has refused them, so no checkpoint has seen them.

use bulkhead_audit_log::names::{OUTSIDE_BOX, READ_ONLY};
use bulkhead_checkpoint::proto::{Ask, FileInput, FileOperation, Floor, OutOfReach, ask};
use bulkhead_checkpoint::text;

use crate::Checkpoint;
use crate::job::Place;

/// For one process. Init reports no more than this.
const MAX_PATHS: usize = 3;

impl Checkpoint {
    pub(crate) fn log_out_of_reach(&self, place: &Place, paths: &[OutOfReach]) {
        for OutOfReach { path, writes, is_read_only } in paths.iter().take(MAX_PATHS) {
            let (gate, reason) = if *is_read_only {
                (READ_ONLY, "is read-only in the box")
            } else {
                (OUTSIDE_BOX, "is outside the box, if it exists")
            };
            let operation =
                if *writes { FileOperation::WriteContent } else { FileOperation::ReadMetadata };
            let file = FileInput {
                path: text::as_text(text::path(path)),
                operation: operation.into(),
                ..FileInput::default()
            };
            let ask = Ask {
                caller: place.caller(),
                floor: Some(Floor {
                    gate: gate.into(),
                    reason: reason.into(),
                    before_policy: true,
                }),
                input: Some(ask::Input::File(file)),
                ..Ask::default()
            };
            // The answer is always a denial, and init has told the agent already.
            drop(self.bus.decide(vec![ask]));
        }
    }
}
