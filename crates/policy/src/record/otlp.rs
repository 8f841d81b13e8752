//! Writes records as OTLP-JSON export requests: a line of log records, then a line of their spans.
//!
//! A busy box logs tens of thousands of records a second, so the fixed punctuation is written
//! directly and each record's attributes are encoded once. Every value goes through `serde_json`.

use std::io::{self, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_audit_log::names;

use super::Record;
use crate::decision::{Decision, Hold, Waiver};
use crate::subject::{ContentSignals, Details, Parent, Subject, clip};

/// A line ends with the record that takes it past this size.
const LINE_BYTES: usize = 256 << 10;
/// Buffers are trimmed to this after a burst.
const KEPT_BYTES: usize = 4 << 20;

pub struct Encoder {
    resource: Vec<u8>,
    random: fastrand::Rng,
    /// Control records share one trace for the run.
    control_trace: u128,
    attributes: Attributes,
    /// The items of the two lines in the making, each followed by a comma.
    logs: Vec<u8>,
    spans: Vec<u8>,
    lines: Vec<u8>,
}

/// The items of an `attributes` list, each followed by a comma.
#[derive(Default)]
struct Attributes(Vec<u8>);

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
            resource: resource.0,
            control_trace: random.u128(1..),
            random,
            attributes: Attributes::default(),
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

    fn add(&mut self, time: SystemTime, record: &Record) {
        self.attributes.0.clear();
        let mut parent = None;
        let (trace, span_name, failed) = match record {
            Record::Relayed(line) => return self.lines.extend(line),
            Record::Journal(_) => return,
            Record::Decision { subject, decision } => {
                let (number, text) = if decision.permits() { (9, "permit") } else { (13, "deny") };
                self.attributes.decision(subject, decision, text);
                put!(self.logs, r#"{{"severityNumber":{number},"severityText":"{text}","#);
                put!(self.logs, r#""eventName":"{}","#, names::DECISION_EVENT);
                parent = subject.parent;
                let trace = parent.map_or_else(|| self.random.u128(1..), |parent| parent.trace);
                (trace, ("policy", subject.names().0), record.is_fault())
            }
            Record::Control { operation, subject, refusal, detail } => {
                let outcome = if refusal.is_some() { "refused" } else { "ok" };
                self.attributes.text(names::CONTROL_OPERATION, operation);
                self.attributes.text(names::CONTROL_OUTCOME, outcome);
                self.attributes.text(names::CONTROL_SUBJECT, subject);
                self.attributes.optional(names::CONTROL_REASON, refusal.as_deref());
                self.attributes.optional(names::CONTROL_DETAIL, detail.as_deref());
                put!(self.logs, r#"{{"severityNumber":10,"severityText":"{outcome}","#);
                (self.control_trace, ("control", *operation), refusal.is_some())
            }
        };
        let time = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string();
        put!(self.logs, r#""timeUnixNano":"{time}","observedTimeUnixNano":"{time}","#);
        self.spans.extend(br#"{"name":"#);
        let _ = serde_json::to_writer(
            &mut self.spans,
            &format_args!("{} {}", span_name.0, span_name.1),
        );
        self.spans.extend(br#","kind":1,"#);
        put!(self.spans, r#""startTimeUnixNano":"{time}","endTimeUnixNano":"{time}","#);
        if failed {
            self.spans.extend(br#""status":{"code":2},"#);
        }
        let ids = format!(r#""traceId":"{trace:032x}","spanId":"{:016x}""#, self.random.u64(1..));
        let mut in_the_record = Attributes::default();
        if let Some(Parent { span, .. }) = parent {
            put!(self.spans, r#""parentSpanId":"{span:016x}","#);
            in_the_record.text(names::PARENT_SPAN, &format!("{span:016x}"));
        }
        for (items, first) in [(&mut self.logs, in_the_record.0.as_slice()), (&mut self.spans, &[])]
        {
            put!(items, r#"{ids},"attributes":["#);
            items.extend(first);
            items.extend(self.attributes.0.strip_suffix(b",").unwrap_or_default());
            items.extend(b"]},");
        }
    }

    fn end_lines(&mut self, scope: &str) {
        let signals = [("Logs", "logRecords", &mut self.logs), ("Spans", "spans", &mut self.spans)];
        for (signal, key, items) in signals {
            put!(self.lines, r#"{{"resource{signal}":[{{"resource":{{"attributes":"#);
            list(&mut self.lines, &self.resource);
            put!(self.lines, r#"}},"scope{signal}":[{{"scope":{{"name":"{scope}"}},"{key}":"#);
            list(&mut self.lines, items);
            self.lines.extend(b"}]}]}\n");
            items.clear();
        }
    }
}

impl Attributes {
    fn decision(&mut self, subject: &Subject, decision: &Decision, verdict: &str) {
        let cause = decision.cause();
        let rules = decision.rules();
        match &subject.details {
            Details::Network { id, .. } => self.text(names::REQUEST_ID, id),
            Details::Mcp { request_id, .. } => {
                self.optional(names::JSONRPC_ID, request_id.as_deref())
            }
            _ => {}
        }
        let (action, category) = subject.names();
        self.text(names::PRINCIPAL, "agent:self");
        self.text(names::ACTION, action);
        self.text(names::RESOURCE, &subject.resource);
        self.text(names::VERDICT, verdict);
        self.text(names::CAUSE, cause);
        match decision {
            Decision::Permitted(_) => {}
            Decision::Exempt => self.text(names::RULE, names::NO_PERMIT_NEEDED),
            Decision::Forbidden(_) => self.text(names::REASON, "a forbid rule matched"),
            Decision::Held { state: Hold::Unapproved, .. } => {
                self.text(names::REASON, "it was not approved")
            }
            Decision::Held { state: Hold::Waiting(id) | Hold::Retry(id), .. } => {
                self.text(names::REASON, &format!("it awaits the approval {id}"))
            }
            Decision::Waived { by: Waiver::Approval, .. } => {
                self.text(names::REASON, "the operator approved it")
            }
            Decision::Waived { by: Waiver::Shadow, .. } => {
                self.text(names::REASON, "it would have been refused");
                self.optional(names::RULE, rules.is_empty().then_some(names::DEFAULT_DENY));
            }
            Decision::NoMatch => {
                self.text(names::REASON, "no permit matched");
                self.text(names::RULE, names::DEFAULT_DENY);
            }
            Decision::Fault(cause) => {
                let reason = "the request could not be evaluated, so it was refused";
                self.text(names::ERROR_TYPE, "strands.box.policy.evaluation_error");
                self.text(names::REASON, &clip(&format!("{reason}: {cause}")));
                self.text(names::RULE, names::NOT_EVALUATED);
            }
            Decision::Enforced { gate, reason } => {
                self.text(names::REASON, reason);
                self.text(names::RULE, &format!("enforcement:{gate}"));
            }
        }
        self.optional(names::RULE, rules.first().map(|rule| rule.id.as_str()));
        self.text(names::CATEGORY, category);
        let description = rules.first().and_then(|rule| rule.description.as_deref());
        self.optional(names::DESCRIPTION, description.map(clip).as_deref());
        self.details(subject);
        if !rules.is_empty() {
            self.texts(names::DETERMINING_IDS, rules.iter().map(|rule| &rule.id));
        }
        self.text(names::CALLER, &subject.caller);
        match &subject.details {
            Details::File { operation } => self.text(names::FILE_OPERATION, operation),
            Details::Command { subcommand, .. } => {
                self.optional(names::SUBCOMMAND, subcommand.as_deref())
            }
            Details::Network { .. } | Details::Mcp { .. } | Details::None => {}
        }
        if let Some(signals) = &subject.signals {
            self.signals(signals);
        }
    }

    fn signals(&mut self, ContentSignals { findings, scores }: &ContentSignals) {
        if !findings.is_empty() {
            self.texts(names::FINDINGS, findings.iter());
        }
        for score in scores {
            match score.value {
                Some(value) => self.number(&format!("{}{}", names::SCORE, score.name), value),
                None => {
                    self.text(&format!("{}{}", names::SCORE_FAILURE, score.name), &score.failure)
                }
            }
        }
    }

    fn details(&mut self, Subject { resource, details, .. }: &Subject) {
        match details {
            Details::None | Details::Mcp { .. } => {}
            Details::File { .. } => self.text(names::FILE_PATH, resource),
            Details::Network { host, port, method, .. } => {
                self.text(names::SERVER_ADDRESS, host);
                self.number(names::SERVER_PORT, *port);
                self.optional(names::HTTP_METHOD, method.as_deref());
            }
            Details::Command { args, cwd, .. } => {
                self.text(names::COMMAND, resource);
                self.texts(names::COMMAND_ARGS, std::iter::once(resource).chain(args));
                self.text(names::WORKING_DIRECTORY, cwd);
            }
        }
    }

    fn optional(&mut self, key: &str, text: Option<&str>) {
        if let Some(text) = text {
            self.text(key, text);
        }
    }

    fn text(&mut self, key: &str, text: &str) {
        self.key(key);
        self.string_value(text);
        self.0.extend(b"},");
    }

    fn number(&mut self, key: &str, number: u32) {
        self.key(key);
        put!(self.0, r#"{{"intValue":"{number}"}}}},"#);
    }

    fn texts<'a>(&mut self, key: &str, texts: impl Iterator<Item = &'a String>) {
        self.key(key);
        self.0.extend(br#"{"arrayValue":{"values":["#);
        for (index, text) in texts.enumerate() {
            if index > 0 {
                self.0.push(b',');
            }
            self.string_value(text);
        }
        self.0.extend(b"]}}},");
    }

    /// A key is one of [`names`], perhaps with a score's name, and so needs no escaping.
    fn key(&mut self, key: &str) {
        for part in [r#"{"key":""#, key, r#"","value":"#] {
            self.0.extend(part.as_bytes());
        }
    }

    fn string_value(&mut self, text: &str) {
        self.0.extend(br#"{"stringValue":"#);
        let _ = serde_json::to_writer(&mut self.0, text);
        self.0.push(b'}');
    }
}

fn scope(record: &Record) -> Option<&'static str> {
    match record {
        Record::Decision { .. } => Some(names::POLICY_SCOPE),
        Record::Control { .. } => Some(names::CONTROL_SCOPE),
        Record::Relayed(_) | Record::Journal(_) => None,
    }
}

fn list(out: &mut Vec<u8>, items: &[u8]) {
    out.push(b'[');
    out.extend(items.strip_suffix(b",").unwrap_or(items));
    out.push(b']');
}
