//! The records of the audit log, and their encoding.

mod attributes;
mod otlp;

use std::io;
use std::path::Path;
use std::time::SystemTime;

use bulkhead_audit_log::{FILE_NAME, Rotation, Writer};

use crate::decision::Decision;
use crate::journal::Entry;
use crate::subject::{Details, Subject, clip};
pub use otlp::Encoder;

pub enum Record {
    Decision {
        subject: Subject,
        decision: Decision,
    },
    Control {
        operation: &'static str,
        subject: String,
        refusal: Option<String>,
        detail: Option<String>,
    },
    /// A whole line of the agent's own telemetry.
    Relayed(Vec<u8>),
    /// A journal entry shares the log's queue, and goes to a file of its own.
    Journal(Entry),
}

impl Record {
    pub fn control(operation: &'static str, subject: &str, refusal: Option<&str>) -> Self {
        Self::Control {
            operation,
            subject: clip(subject),
            refusal: refusal.map(clip),
            detail: None,
        }
    }

    pub fn detailed(operation: &'static str, subject: &str, detail: &str) -> Self {
        Self::Control {
            operation,
            subject: clip(subject),
            refusal: None,
            detail: Some(clip(detail)),
        }
    }

    pub fn is_fault(&self) -> bool {
        matches!(self, Self::Decision { decision: Decision::Fault(_), .. })
    }

    /// Roughly its size in the file.
    pub fn bytes(&self) -> usize {
        let subject = match self {
            Self::Decision { subject, .. } => subject,
            Self::Control { .. } => return 1024,
            Self::Relayed(line) => return line.len(),
            Self::Journal(entry) => return entry.bytes(),
        };
        let args = match &subject.details {
            Details::Command { args, .. } => args.iter().map(String::len).sum(),
            _ => 0,
        };
        1024 + 2 * subject.resource.len() + args
    }
}

/// Appends one record to the log in `folder`, which no decider may have open.
pub fn append(folder: &Path, box_id: &str, run_id: &str, record: Record) -> io::Result<()> {
    let mut writer = Writer::open(folder, Rotation::default())?;
    let mut encoder = Encoder::new(box_id, run_id)?;
    writer.append(encoder.encode(&[(SystemTime::now(), record)]))
}

/// The message for a log in `folder` that cannot be opened or written.
pub fn cannot_write(folder: &Path, error: &io::Error) -> String {
    format!("cannot write the decision log {}: {error}", folder.join(FILE_NAME).display())
}
