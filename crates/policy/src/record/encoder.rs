//! Divides a batch of records between the two parts of the log: its lines and its permitted reads.

use std::io;
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_audit_log::names;
use bulkhead_audit_log::otlp::Attributes;
use bulkhead_audit_log::reads::{Position, Read};

use super::Record;
use super::attributes::APPROVED;
use super::lines::LineBuilder;
use super::otlp::Serialiser;
use crate::action::Action;
use crate::decision::{Decision, Waiver};
use crate::subject::{Details, clip};

/// So many of a run's first reads of a file or a folder are stored as lines, where tools that were
/// written for Strands Box look for them. Lookups never are.
const READS_IN_FULL: usize = 16;
const OPERATIONS_IN_FULL: [&str; 2] = ["read_content", "enumerate"];

pub struct Encoder {
    run_id: String,
    /// The resource's attributes, as JSON.
    resource: String,
    serialiser: Serialiser,
    reads_in_full: usize,
}

pub struct Encoded<'a> {
    /// OTLP-JSON for every record that is not in `reads`.
    pub lines: Vec<u8>,
    pub reads: Vec<Read<'a>>,
    /// OTLP-JSON for every record, if it was asked for.
    pub copy: Option<Vec<u8>>,
}

impl Encoder {
    pub fn new(box_id: &str, run_id: &str) -> io::Result<Self> {
        let mut resource = Attributes::default();
        resource.text(names::SERVICE_NAME, "strands-box");
        resource.text(names::BOX_NAME, box_id);
        resource.text(names::SOURCE, "box");
        resource.text(names::RUN_ID, run_id);
        resource.text(names::FORMAT, names::FORMAT_VERSION);
        Ok(Self {
            run_id: run_id.into(),
            resource: serde_json::to_string(&resource)?,
            serialiser: Serialiser::new()?,
            reads_in_full: 0,
        })
    }

    pub fn encode<'a>(
        &'a mut self,
        records: &'a [(SystemTime, Record)],
        wants_copy: bool,
    ) -> Encoded<'a> {
        let mut lines = LineBuilder::new(&self.resource);
        let mut copy = wants_copy.then(|| LineBuilder::new(&self.resource));
        let mut reads = Vec::new();
        for (time, record) in records {
            let mut own_lines = None;
            match permitted_read(*time, record, &self.run_id, lines.position()) {
                Some(read)
                    if self.reads_in_full < READS_IN_FULL
                        && OPERATIONS_IN_FULL.contains(&&*read.operation) =>
                {
                    self.reads_in_full += 1;
                    own_lines = Some(&mut lines);
                }
                Some(read) => reads.push(read),
                None => own_lines = Some(&mut lines),
            }
            if own_lines.is_none() && copy.is_none() {
                continue;
            }
            let builders = own_lines.into_iter().chain(&mut copy);
            if let Record::Relayed(line) = record {
                builders.for_each(|builder| builder.add_whole_line(line));
            } else if let Some(serialised) = self.serialiser.serialise(*time, record) {
                builders.for_each(|builder| builder.add(&serialised));
            }
        }
        Encoded { lines: lines.finish(), reads, copy: copy.map(LineBuilder::finish) }
    }
}

/// A read that only shadow mode lets pass does not count: it is kept as its denial would have been.
fn permitted_read<'a>(
    time: SystemTime,
    record: &'a Record,
    run_id: &'a str,
    before: Position,
) -> Option<Read<'a>> {
    let Record::Decision { subject, decision } = record else { return None };
    let (Action::FsRead, Details::File { operation, .. }) = (subject.action, &subject.details)
    else {
        return None;
    };
    let reason = match decision {
        Decision::Permitted(_) | Decision::Exempt => None,
        Decision::Waived { by: Waiver::Approval, .. } => Some(APPROVED.into()),
        _ => return None,
    };
    let rule = decision.rules().first();
    let description = rule.and_then(|rule| rule.description.as_deref());
    Some(Read {
        time: time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64,
        resource: subject.resource.as_str().into(),
        operation: (*operation).into(),
        caller: subject.caller.as_str().into(),
        rule: rule.map_or(names::NO_PERMIT_NEEDED, |rule| &rule.id).into(),
        cause: decision.cause().into(),
        description: description.map(|description| clip(description).into()),
        reason,
        run_id: run_id.into(),
        before,
    })
}
