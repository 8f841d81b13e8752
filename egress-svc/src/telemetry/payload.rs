//! One OTLP export request, held as JSON.

use bulkhead_audit_log::names;
use bulkhead_checkpoint::proto::egress_setup::Target;
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest as Logs;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest as Metrics;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest as Spans;
use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const MAX_JSON_BYTES: usize = 4 << 20;
const MAX_RESOURCES: usize = 64;
/// Attributes that only the box may set.
const OWN_ATTRIBUTES: [&str; 2] = ["strands.box.", "bulkhead."];
const OWN_SCOPES: &str = "strands-box.";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Logs,
    Metrics,
    Spans,
}

#[derive(Clone)]
pub struct Payload {
    pub signal: Signal,
    pub from_agent: bool,
    json: Value,
}

impl Signal {
    pub const ALL: [Self; 3] = [Self::Logs, Self::Metrics, Self::Spans];

    pub fn path(self) -> &'static str {
        match self {
            Self::Logs => "/v1/logs",
            Self::Metrics => "/v1/metrics",
            Self::Spans => "/v1/traces",
        }
    }

    /// The keys of its resources, their scopes and their items.
    fn keys(self) -> [&'static str; 3] {
        match self {
            Self::Logs => ["resourceLogs", "scopeLogs", "logRecords"],
            Self::Metrics => ["resourceMetrics", "scopeMetrics", "metrics"],
            Self::Spans => ["resourceSpans", "scopeSpans", "spans"],
        }
    }
}

impl Payload {
    pub fn from_box(line: &[u8]) -> Option<Self> {
        let json: Value = serde_json::from_slice(line).ok()?;
        let signal = Signal::ALL.into_iter().find(|signal| json.get(signal.keys()[0]).is_some())?;
        Some(Self { signal, from_agent: false, json })
    }

    /// Keeps only what OTLP defines, and nothing that could pass for the box's own records.
    pub fn from_agent(
        signal: Signal,
        body: &[u8],
        is_json: bool,
        box_id: &str,
        run_id: &str,
    ) -> Option<Self> {
        fn normalise<T: Message + Default + Serialize + DeserializeOwned>(
            body: &[u8],
            is_json: bool,
        ) -> Option<Value> {
            let request: T = if is_json {
                let mut json = serde_json::from_slice(body).ok()?;
                tidy(&mut json);
                serde_json::from_value(json).ok()?
            } else {
                T::decode(body).ok()?
            };
            // Two bytes of protobuf can stand for hundreds of JSON.
            let mut text = std::io::Cursor::new(vec![0; MAX_JSON_BYTES].into_boxed_slice());
            serde_json::to_writer(&mut text, &request).ok()?;
            serde_json::from_slice(text.get_ref().get(..text.position() as usize)?).ok()
        }
        let mut json = match signal {
            Signal::Logs => normalise::<Logs>(body, is_json),
            Signal::Metrics => normalise::<Metrics>(body, is_json),
            Signal::Spans => normalise::<Spans>(body, is_json),
        }?;
        tidy(&mut json);
        let [resources, scopes, _] = signal.keys();
        let resources = json
            .get_mut(resources)?
            .as_array_mut()
            .filter(|resources| (1..=MAX_RESOURCES).contains(&resources.len()))?;
        for entry in resources {
            for name in items(entry, scopes).filter_map(|scope| scope.pointer_mut("/scope/name")) {
                if let Some(own) = name.as_str().filter(|name| name.starts_with(OWN_SCOPES)) {
                    *name = format!("agent.{own}").into();
                }
            }
            // The log's reader looks for the source at the very start of a line.
            let stamps =
                [(names::SOURCE, "agent"), (names::BOX_NAME, box_id), (names::RUN_ID, run_id)];
            let mut attributes: Vec<_> = stamps
                .map(|(key, text)| json!({ "key": key, "value": { "stringValue": text } }))
                .into();
            attributes.extend(
                entry
                    .get_mut("resource")
                    .into_iter()
                    .flat_map(|own| items(own, "attributes"))
                    .map(Value::take),
            );
            let mut stamped = json!({ "resource": { "attributes": attributes } });
            let rest = std::mem::take(entry.as_object_mut()?)
                .into_iter()
                .filter(|(key, _)| key != "resource");
            stamped.as_object_mut()?.extend(rest);
            *entry = stamped;
        }
        Some(Self { signal, from_agent: true, json })
    }

    /// The part that a target includes, unless that is nothing.
    pub fn select(&self, target: &Target) -> Option<Self> {
        if self.from_agent {
            return (self.signal != Signal::Spans || target.traces).then(|| self.clone());
        }
        let is_included = |item: &Value| {
            let mut attributes =
                item.get("attributes").and_then(Value::as_array).into_iter().flatten();
            let verdict = attributes
                .find(|attribute| attribute.get("key").is_some_and(|key| key == names::VERDICT));
            match verdict.and_then(|verdict| verdict.pointer("/value/stringValue")?.as_str()) {
                Some("permit") => target.permits,
                Some(_) => target.denials,
                None => target.traces,
            }
        };
        let mut selected = self.clone();
        let mut is_empty = true;
        let [resources, scopes, records] = self.signal.keys();
        let scopes =
            items(&mut selected.json, resources).flat_map(|resource| items(resource, scopes));
        for records in scopes.filter_map(|scope| scope.get_mut(records)?.as_array_mut()) {
            records.retain(is_included);
            is_empty &= records.is_empty();
        }
        (!is_empty).then_some(selected)
    }

    pub fn to_line(&self) -> Vec<u8> {
        format!("{}\n", self.json).into()
    }

    pub fn into_protobuf(self) -> Option<Vec<u8>> {
        fn encode<T: Message + DeserializeOwned>(json: Value) -> Option<Vec<u8>> {
            Some(serde_json::from_value::<T>(json).ok()?.encode_to_vec())
        }
        match self.signal {
            Signal::Logs => encode::<Logs>(self.json),
            Signal::Metrics => encode::<Metrics>(self.json),
            Signal::Spans => encode::<Spans>(self.json),
        }
    }
}

fn items<'a>(holder: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    holder.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten()
}

/// Removes the box's own attributes and nulls, and writes out an empty list, which the OTLP types
/// need. Both parsers bound the depth.
fn tidy(value: &mut Value) {
    let is_own = |item: &Value| {
        let key = item.get("key").and_then(Value::as_str).unwrap_or_default();
        OWN_ATTRIBUTES.iter().any(|prefix| key.starts_with(prefix))
    };
    match value {
        Value::Array(items) => {
            items.retain(|item| !is_own(item));
            items.iter_mut().for_each(tidy);
        }
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for key in ["arrayValue", "kvlistValue"] {
                if let Some(Value::Object(list)) = fields.get_mut(key) {
                    list.entry("values").or_insert_with(|| json!([]));
                }
            }
            fields.values_mut().for_each(tidy);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_may_leave_defaults_out_but_may_not_swell() {
        let relay =
            |body: &[u8], is_json| Payload::from_agent(Signal::Logs, body, is_json, "box", "run");
        let record = json!({ "traceId": null, "body": { "arrayValue": {} }, "timeUnixNano": 1 });
        let sparse = json!({ "resourceLogs": [{ "scopeLogs": [{ "logRecords": [record] }] }] });
        let payload = relay(sparse.to_string().as_bytes(), true).unwrap();
        assert!(
            bulkhead_audit_log::is_agents_line(&payload.to_line())
                && payload.into_protobuf().is_some()
        );

        let empty_resources = |count| relay(&b"\x0a\x00".repeat(count), false).is_some();
        assert_eq!([0, 64, 65, 200_000].map(empty_resources), [false, true, false, false]);
    }
}
