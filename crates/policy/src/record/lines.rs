//! Gathers records into OTLP-JSON export requests: a line of log records, then a line of their spans.

use bulkhead_audit_log::reads::Position;

use super::otlp::Serialised;

/// A line ends with the record that takes it past this size.
const LINE_BYTES: usize = 256 << 10;

pub struct LineBuilder<'a> {
    /// The resource's attributes, as JSON.
    resource: &'a str,
    lines: Vec<u8>,
    line_count: u64,
    /// The scope of the records that wait for their two lines.
    scope: &'static str,
    record_count: usize,
    /// Their JSON, with a comma after each.
    logs: Vec<u8>,
    spans: Vec<u8>,
}

impl<'a> LineBuilder<'a> {
    pub fn new(resource: &'a str) -> Self {
        Self {
            resource,
            lines: Vec::new(),
            line_count: 0,
            scope: "",
            record_count: 0,
            logs: Vec::new(),
            spans: Vec::new(),
        }
    }

    pub fn add(&mut self, record: &Serialised<'_>) {
        if record.scope != self.scope || self.logs.len() > LINE_BYTES {
            self.end_lines();
        }
        self.scope = record.scope;
        self.record_count += 1;
        for (items, item) in [(&mut self.logs, record.log), (&mut self.spans, record.span)] {
            items.extend(item);
            items.push(b',');
        }
    }

    pub fn add_whole_line(&mut self, line: &[u8]) {
        self.end_lines();
        self.lines.extend(line);
        self.line_count += 1;
    }

    /// A place after every record so far, and before any later one. The first line has the number 1.
    pub fn position(&self) -> Position {
        Position(self.line_count + 1, self.record_count)
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.end_lines();
        self.lines
    }

    fn end_lines(&mut self) {
        if self.record_count == 0 {
            return;
        }
        let Self { resource, scope, .. } = *self;
        let signals = [("Logs", "logRecords", &mut self.logs), ("Spans", "spans", &mut self.spans)];
        for (signal, key, items) in signals {
            let start = format!(r#"{{"resource{signal}":[{{"resource":{{"attributes":{resource}"#);
            let scope = format!(r#"}},"scope{signal}":[{{"scope":{{"name":"{scope}"}},"{key}":["#);
            self.lines.extend(start.as_bytes());
            self.lines.extend(scope.as_bytes());
            self.lines.extend(items.strip_suffix(b",").unwrap_or_default());
            self.lines.extend(b"]}]}]}\n");
            self.line_count += 1;
            items.clear();
        }
        self.record_count = 0;
    }
}
