//! Writes one record as an OTLP-JSON log record and its span.
//!
//! A busy box logs tens of thousands of records a second. Each record's attributes are therefore
//! serialised once and copied into both, inside fixed text that is written directly. Serialising
//! all of it with serde takes about twice as long.

use std::io::{self, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_audit_log::names;
use bulkhead_audit_log::otlp::Attributes;
use serde::Serialize;

use super::{Record, attributes};

pub struct Serialiser {
    random: fastrand::Rng,
    /// Control records share one trace for the run.
    control_trace: u128,
    log: Vec<u8>,
    span: Vec<u8>,
}

/// One record, as JSON.
pub struct Serialised<'a> {
    pub scope: &'static str,
    pub log: &'a [u8],
    pub span: &'a [u8],
}

/// Appends formatted text to a `Vec<u8>`, which cannot fail.
macro_rules! put {
    ($buffer:expr, $($format:tt)*) => { let _ = write!($buffer, $($format)*); };
}

impl Serialiser {
    pub fn new() -> io::Result<Self> {
        let seed = u64::from_str_radix(&bulkhead_proto::text::random_hex::<8>()?, 16);
        let mut random = fastrand::Rng::with_seed(seed.map_err(io::Error::other)?);
        Ok(Self { control_trace: random.u128(1..), random, log: Vec::new(), span: Vec::new() })
    }

    /// Returns `None` for a relayed line and for a journal entry.
    ///
    /// In OTLP, severity 9 and 10 are `INFO` and 13 is `WARN`. Span kind 1 is `INTERNAL`, and status
    /// code 2 is `ERROR`.
    pub fn serialise(&mut self, time: SystemTime, record: &Record) -> Option<Serialised<'_>> {
        self.log.clear();
        self.span.clear();
        let mut scope = names::CONTROL_SCOPE;
        let mut attributes = Attributes::default();
        let mut parent = None;
        let (trace, span_name, failed) = match record {
            Record::Relayed(_) | Record::Journal(..) => return None,
            Record::Decision { subject, decision } => {
                scope = names::POLICY_SCOPE;
                let (number, text) = if decision.permits() { (9, "permit") } else { (13, "deny") };
                attributes = attributes::of_decision(subject, decision, text);
                put!(self.log, r#"{{"severityNumber":{number},"severityText":"{text}","#);
                put!(self.log, r#""eventName":"{}","#, names::DECISION_EVENT);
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
                put!(self.log, r#"{{"severityNumber":10,"severityText":"{outcome}","#);
                (self.control_trace, ["control ", operation].concat(), refusal.is_some())
            }
            Record::Tokens { request_id, input, output } => {
                attributes.text(names::CONTROL_OPERATION, names::TOKENS_USED);
                attributes.text(names::CONTROL_OUTCOME, "ok");
                attributes.text(names::CONTROL_SUBJECT, request_id);
                attributes.number(names::INPUT_TOKENS, *input);
                attributes.number(names::OUTPUT_TOKENS, *output);
                self.log.extend(br#"{"severityNumber":10,"severityText":"ok","#);
                (self.control_trace, ["control ", names::TOKENS_USED].concat(), false)
            }
        };
        let time = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string();
        put!(self.log, r#""timeUnixNano":"{time}","observedTimeUnixNano":"{time}","#);
        self.span.extend(br#"{"name":"#);
        put_json(&mut self.span, &span_name);
        put!(self.span, r#","kind":1,"startTimeUnixNano":"{time}","endTimeUnixNano":"{time}","#);
        if failed {
            self.span.extend(br#""status":{"code":2},"#);
        }
        let parent = parent.map(|parent| format!("{:016x}", parent.span));
        if let Some(parent) = &parent {
            put!(self.span, r#""parentSpanId":"{parent}","#);
        }
        let span = self.random.u64(1..);
        let ids = format!(r#""traceId":"{trace:032x}","spanId":"{span:016x}","attributes":"#);
        self.log.extend(ids.as_bytes());
        self.span.extend(ids.as_bytes());
        let start = self.span.len();
        put_json(&mut self.span, &attributes);
        if let Some(parent) = parent {
            // A log record has no field for the parent, so its first attribute names it.
            attributes.text(names::PARENT_SPAN, parent);
            attributes.0.rotate_right(1);
            put_json(&mut self.log, &attributes);
        } else {
            self.log.extend(self.span.split_at(start).1);
        }
        self.log.push(b'}');
        self.span.push(b'}');
        Some(Serialised { scope, log: &self.log, span: &self.span })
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
    use crate::record::Encoder;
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
        let lines = encoder.encode(&[(UNIX_EPOCH + Duration::from_nanos(7), record)], false).lines;
        let lines = String::from_utf8(lines).unwrap();
        let span_id = &lines.split_once(r#""spanId":""#).unwrap().1[..16];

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
        assert_eq!(lines, expected);
    }
}
