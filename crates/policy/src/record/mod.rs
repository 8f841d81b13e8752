//! The records of the audit log, and their encoding.

mod attributes;
mod encoder;
mod lines;
mod otlp;

use std::io;
use std::path::Path;
use std::time::SystemTime;

use bulkhead_audit_log::{FILE_NAME, Limits, Writer};
use bulkhead_proto::v1::Outcome;

use crate::decision::Decision;
use crate::journal::{Entry, Series};
use crate::subject::{Details, Subject, clip};
pub use encoder::{Encoded, Encoder};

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
    /// What one model call has spent.
    Tokens {
        request_id: String,
        input: u64,
        output: u64,
    },
    /// A whole line of the agent's own telemetry.
    Relayed(Vec<u8>),
    /// A journal entry shares the log's queue, and goes to a file of its own.
    Journal(Series, Entry),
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

    /// `None` unless the outcome has spent any.
    pub fn tokens(outcome: &Outcome) -> Option<Self> {
        let input = outcome.input_tokens.unwrap_or_default();
        let output = outcome.output_tokens.unwrap_or_default();
        (input > 0 || output > 0).then(|| Self::Tokens {
            request_id: clip(&outcome.id),
            input,
            output,
        })
    }

    pub fn is_fault(&self) -> bool {
        matches!(self, Self::Decision { decision: Decision::Fault(_), .. })
    }

    /// Roughly its size as a log record or a journal entry, uncompressed.
    pub fn bytes(&self) -> usize {
        let subject = match self {
            Self::Decision { subject, .. } => subject,
            Self::Control { .. } | Self::Tokens { .. } => return 1024,
            Self::Relayed(line) => return line.len(),
            Self::Journal(_, entry) => return entry.bytes(),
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
    let mut writer = Writer::open(folder, Limits::default())?;
    let mut encoder = Encoder::new(box_id, run_id)?;
    writer.append(&encoder.encode(&[(SystemTime::now(), record)], false).lines)
}

/// The message for a log in `folder` that cannot be opened or written.
pub fn cannot_write(folder: &Path, error: &io::Error) -> String {
    format!("cannot write the decision log {}: {error}", folder.join(FILE_NAME).display())
}
