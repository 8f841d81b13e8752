//! Writes records as OTLP-JSON export requests: a line of log records, then a line of their spans.
//!
//! A busy box logs tens of thousands of records a second. Each record's attributes are therefore
//! serialised once and copied into both lines, inside fixed text that is written directly.
//! Serialising whole lines with serde takes about twice as long.

use std::io::{self, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_audit_log::names;
use bulkhead_audit_log::otlp::Attributes;
use serde::Serialize;

use super::{Record, attributes};

/// A line ends with the record that takes it past this size.
const LINE_BYTES: usize = 256 << 10;
/// The buffer of lines is trimmed to this after a burst.
const KEPT_BYTES: usize = 4 << 20;

pub struct Encoder {
    /// The resource's attributes, as JSON.
    resource: Vec<u8>,
    random: fastrand::Rng,
    /// Control records share one trace for the run.
    control_trace: u128,
    /// The items of the next two lines, each followed by a comma.
    logs: Vec<u8>,
    spans: Vec<u8>,
    lines: Vec<u8>,
}

/// Appends formatted text to a `Vec<u8>`, which cannot fail.
macro_rules! put {
    ($buffer:expr, $($format:tt)*) => { let _ = write!($buffer, $($format)*); };
}

impl Encoder {
    pub fn new(box_id: &str, run_id: &str) -> io::Result<Self> {
        let mut resource = Attributes::default();
        resource.text(names::SERVICE_NAME, "strands-box");
        resource.text(names::BOX_NAME, box_id);
        resource.text(names::SOURCE, "box");
        resource.text(names::RUN_ID, run_id);
        resource.text(names::FORMAT, names::FORMAT_VERSION);
        let seed = u64::from_str_radix(&bulkhead_proto::text::random_hex::<8>()?, 16);
        let mut random = fastrand::Rng::with_seed(seed.map_err(io::Error::other)?);
        Ok(Self {
            resource: serde_json::to_vec(&resource)?,
            control_trace: random.u128(1..),
            random,
            logs: Vec::new(),
            spans: Vec::new(),
            lines: Vec::new(),
        })
    }

    pub fn encode(&mut self, records: &[(SystemTime, Record)]) -> &[u8] {
        self.lines.clear();
        self.lines.shrink_to(KEPT_BYTES);
        for run in records.chunk_by(|(_, first), (_, second)| scope(first) == scope(second)) {
            for (index, (time, record)) in run.iter().enumerate() {
                self.add(*time, record);
                let is_full = self.logs.len() > LINE_BYTES || index + 1 == run.len();
                if is_full && let Some(scope) = scope(record) {
                    self.end_lines(scope);
                }
            }
        }
        &self.lines
    }

    /// In OTLP, severity 9 and 10 are `INFO` and 13 is `WARN`. Span kind 1 is `INTERNAL`, and status
    /// code 2 is `ERROR`.
    fn add(&mut self, time: SystemTime, record: &Record) {
        let mut attributes = Attributes::default();
        let mut parent = None;
        let (trace, span_name, failed) = match record {
            Record::Relayed(line) => return self.lines.extend(line),
            Record::Journal(_) => return,
            Record::Decision { subject, decision } => {
                let (number, text) = if decision.permits() { (9, "permit") } else { (13, "deny") };
                attributes = attributes::of_decision(subject, decision, text);
                put!(self.logs, r#"{{"severityNumber":{number},"severityText":"{text}","#);
                put!(self.logs, r#""eventName":"{}","#, names::DECISION_EVENT);
                parent = subject.parent;
                let trace = parent.map_or_else(|| self.random.u128(1..), |parent| parent.trace);
                (trace, ["policy ", subject.names().0].concat(), record.is_fault())
            }
            Record::Control { operation, subject, refusal, detail } => {
                let outcome = if refusal.is_some() { "refused" } else { "ok" };
                attributes.text(names::CONTROL_OPERATION, *operation);
                attributes.text(names::CONTROL_OUTCOME, outcome);
                attributes.text(names::CONTROL_SUBJECT, subject);
                attributes.optional(names::CONTROL_REASON, refusal.as_ref());
                attributes.optional(names::CONTROL_DETAIL, detail.as_ref());
                put!(self.logs, r#"{{"severityNumber":10,"severityText":"{outcome}","#);
                (self.control_trace, ["control ", operation].concat(), refusal.is_some())
            }
        };
        let time = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string();
        put!(self.logs, r#""timeUnixNano":"{time}","observedTimeUnixNano":"{time}","#);
        self.spans.extend(br#"{"name":"#);
        put_json(&mut self.spans, &span_name);
        put!(self.spans, r#","kind":1,"startTimeUnixNano":"{time}","endTimeUnixNano":"{time}","#);
        if failed {
            self.spans.extend(br#""status":{"code":2},"#);
        }
        let parent = parent.map(|parent| format!("{:016x}", parent.span));
        if let Some(parent) = &parent {
            put!(self.spans, r#""parentSpanId":"{parent}","#);
        }
        let span = self.random.u64(1..);
        let ids = format!(r#""traceId":"{trace:032x}","spanId":"{span:016x}","attributes":"#);
        self.logs.extend(ids.as_bytes());
        self.spans.extend(ids.as_bytes());
        let start = self.spans.len();
        put_json(&mut self.spans, &attributes);
        if let Some(parent) = parent {
            // A log record has no field for the parent, so its first attribute names it.
            attributes.text(names::PARENT_SPAN, parent);
            attributes.0.rotate_right(1);
            put_json(&mut self.logs, &attributes);
        } else {
            self.logs.extend(self.spans.split_at(start).1);
        }
        self.logs.extend(b"},");
        self.spans.extend(b"},");
    }

    fn end_lines(&mut self, scope: &str) {
        let signals = [("Logs", "logRecords", &mut self.logs), ("Spans", "spans", &mut self.spans)];
        for (signal, key, items) in signals {
            put!(self.lines, r#"{{"resource{signal}":[{{"resource":{{"attributes":"#);
            self.lines.extend(&self.resource);
            put!(self.lines, r#"}},"scope{signal}":[{{"scope":{{"name":"{scope}"}},"{key}":["#);
            self.lines.extend(items.strip_suffix(b",").unwrap_or_default());
            self.lines.extend(b"]}]}]}\n");
            items.clear();
        }
    }
}

fn scope(record: &Record) -> Option<&'static str> {
    match record {
        Record::Decision { .. } => Some(names::POLICY_SCOPE),
        Record::Control { .. } => Some(names::CONTROL_SCOPE),
        Record::Relayed(_) | Record::Journal(_) => None,
    }
}

/// Appends strings or attributes as JSON, which cannot fail.
fn put_json(buffer: &mut Vec<u8>, value: &impl Serialize) {
    let _ = serde_json::to_writer(buffer, value);
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::action::Action;
    use crate::decision::Decision;
    use crate::subject::{Details, Parent, Subject};

    /// Readers of the log find some things by their place in a line, so the order is pinned too.
    #[test]
    fn a_decision_is_stored_as_exactly_these_bytes() {
        let subject = Subject {
            action: Action::PythonRun,
            resource: "\"é\n".into(),
            caller: "agent".into(),
            details: Details::None,
            parent: Some(Parent { trace: 1, span: 2 }),
            signals: None,
        };
        let record = Record::Decision { subject, decision: Decision::Exempt };
        let mut encoder = Encoder::new("b", "r").unwrap();
        let span_id = format!("{:016x}", encoder.random.clone().u64(1..));
        let lines = encoder.encode(&[(UNIX_EPOCH + Duration::from_nanos(7), record)]);

        let text = |key, text| format!(r#"{{"key":"{key}","value":{{"stringValue":"{text}"}}}}"#);
        let resource = [
            text("service.name", "strands-box"),
            text("strands.box.name", "b"),
            text("strands.box.source", "box"),
            text("strands.box.run.id", "r"),
            text("bulkhead.log.version", "1"),
        ];
        let attributes = [
            text("strands.box.policy.principal", "agent:self"),
            text("strands.box.policy.action", "python:run"),
            text("strands.box.policy.resource", r#"\"é\n"#),
            text("strands.box.policy.verdict", "permit"),
            text("strands.box.policy.cause", Decision::Exempt.cause()),
            text("strands.box.policy.rule", "<no-permit-needed>"),
            text("strands.box.policy.category", "python"),
            text("bulkhead.caller", "agent"),
        ];
        let expected = concat!(
            r#"{"resourceLogs":[{"resource":{"attributes":[RESOURCE]},"scopeLogs":[{"scope":"#,
            r#"{"name":"strands-box.policy"},"logRecords":[{"severityNumber":9,"#,
            r#""severityText":"permit","eventName":"strands.box.policy.decision","#,
            r#""timeUnixNano":"7","observedTimeUnixNano":"7",IDS,"#,
            r#""attributes":[PARENT,ATTRIBUTES]}]}]}]}"#,
            "\n",
            r#"{"resourceSpans":[{"resource":{"attributes":[RESOURCE]},"scopeSpans":[{"scope":"#,
            r#"{"name":"strands-box.policy"},"spans":[{"name":"policy python:run","kind":1,"#,
            r#""startTimeUnixNano":"7","endTimeUnixNano":"7","parentSpanId":"0000000000000002","#,
            r#"IDS,"attributes":[ATTRIBUTES]}]}]}]}"#,
            "\n",
        )
        .replace("RESOURCE", &resource.join(","))
        .replace("IDS", &format!(r#""traceId":"{:032}","spanId":"{span_id}""#, 1))
        .replace("PARENT", &text("strands.box.trace.parent_span_id", "0000000000000002"))
        .replace("ATTRIBUTES", &attributes.join(","));
        assert_eq!(str::from_utf8(lines).unwrap(), expected);
    }
}
