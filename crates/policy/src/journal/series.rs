//! Sorts the journal's entries into series of files. Each series has its own room on disk, so a
//! flood of entries pushes out only older ones of its own kind.

use bulkhead_audit_log::NumberedFiles;
use bulkhead_proto::v1::ask::Input;

use super::JournaledAsk;
use crate::action::Action;
use crate::evaluation::Disposition;
use crate::request::file_operation;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Series {
    /// Everything that is in neither of the others.
    Main,
    /// Permitted reads and lookups that history does not keep.
    Reads,
    /// Those that history keeps, and their outcomes. They are apart from the other reads, since a
    /// later denial may rest on one.
    WatchedReads,
}

impl Series {
    pub const OF_READS: [Self; 2] = [Self::Reads, Self::WatchedReads];

    /// The rename of a large folder is many operations with only intermediate steps, and then one
    /// that stands for it. All but that last one count as reads.
    pub fn of(steps: &[JournaledAsk], has_events: bool) -> Self {
        let is_routine = |step: &JournaledAsk| {
            let Some(Input::File(file)) = &step.ask.input else { return false };
            let is_read = matches!(file_operation(file.operation()), Some((Action::FsRead, _)));
            (is_read || step.ask.intermediate)
                && step.disposition == Disposition::Allowed
                && step.cause != "shadowed"
        };
        if !steps.iter().all(is_routine) {
            Self::Main
        } else if has_events || steps.iter().any(|step| step.awaited) {
            Self::WatchedReads
        } else {
            Self::Reads
        }
    }

    pub fn files(self) -> NumberedFiles {
        let (prefix, suffix) = match self {
            Self::Main => ("journal.", ".jsonl"),
            Self::Reads => ("journal.reads.", ".gz"),
            Self::WatchedReads => ("journal.watched.", ".gz"),
        };
        NumberedFiles { prefix, digits: 6, suffix }
    }
}
