//! The events of a request, and their stored form.

use std::collections::BTreeMap;

use bulkhead_proto::v1::{Ending, Outcome};
use dogwood_language::{Event, EventBuilder, Value};
use ring::digest::{Digest, SHA256};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json, json};

use crate::action::{ACTION_TYPE, Action, PRINCIPAL, RESOURCE, USAGE};
use crate::request::{Request, long};

/// The status of a command whose end nobody saw.
const UNKNOWN_STATUS: i64 = -1;
/// Marks an entity among stored records, as in Cedar's JSON. A tool's input has no entities,
/// and may have this key.
const ENTITY: &str = "__entity";

/// A checkpoint has reported an ending that the action cannot have.
#[derive(Debug, thiserror::Error)]
#[error("an outcome has no ending that fits {}", .0.name())]
pub struct UnfitEnding(Action);

pub fn request(request: &Request) -> Event {
    builder(request, "request").request_context_field("input", input(request)).build()
}

pub fn allowed(request: &Request) -> Event {
    builder(request, "allowed").build()
}

pub fn denied(request: &Request) -> Event {
    builder(request, "denied").build()
}

pub fn error(request: &Request) -> Event {
    builder(request, "error").build()
}

/// The response for a request whose checkpoint will never say how it ended.
pub fn indeterminate(request: &Request) -> Event {
    // A model that was never told to stop may have written all that it could.
    let output_tokens = request.estimate.map(|estimate| estimate.max_output_tokens);
    response(request, "indeterminate", &Outcome { output_tokens, ..Outcome::default() })
}

/// For a model call that is under way: the response that it would have if it spent all that it may.
pub fn upper_bound(request: &Request) -> Option<Event> {
    let estimate = request.estimate?;
    let outcome = Outcome {
        input_tokens: Some(estimate.max_input_tokens),
        output_tokens: Some(estimate.max_output_tokens),
        cached_tokens: Some(estimate.max_input_tokens),
        cost_micros: estimate.max_cost_micros,
        ..Outcome::default()
    };
    Some(response(request, "completed", &outcome))
}

/// The event for a reported outcome, if its ending has one.
pub fn ending(request: &Request, outcome: &Outcome) -> Result<Option<Event>, UnfitEnding> {
    let result = match outcome.ending() {
        Ending::Withdrawn => return Ok(None),
        Ending::Failed => return Ok(Some(error(request))),
        Ending::Completed => "completed",
        Ending::Indeterminate => "indeterminate",
        Ending::DescriptorIssued if request.action.is_file() => "descriptor_issued",
        Ending::DescriptorIssued | Ending::Unspecified => return Err(UnfitEnding(request.action)),
    };
    Ok(Some(response(request, result, outcome)))
}

pub fn at(event: Event, time: i64) -> Event {
    event.into_builder().timestamp(time).build()
}

fn response(request: &Request, result: &str, outcome: &Outcome) -> Event {
    let mut event = builder(request, "response");
    if request.action.is_file() {
        let result = Value::Entity { ty: "Box::FsResponseResult".into(), id: result.into() };
        event = event.field("output", "result", result);
    } else if request.action.is_process() {
        let status = outcome.status.unwrap_or(UNKNOWN_STATUS);
        event = event.field("output", "status", Value::Int(status));
    } else if request.action == Action::HttpRequest {
        if let Some(status) = outcome.status {
            event = event.field("output", "status", Value::Int(status));
        }
        // A model has read its prompt whether or not anyone saw the reply, unless its server refused the call.
        let was_refused = outcome.status.is_some_and(|status| status >= 400);
        let estimate = if was_refused { None } else { request.estimate };
        let input_tokens = outcome.input_tokens.or(estimate.map(|it| it.input_tokens));
        // A sum over several counts skips an event that lacks one.
        let or_zero = |count: Option<u64>| count.or(input_tokens.map(|_| 0));
        let cost = outcome.cost_micros.or(estimate.and_then(|it| it.cost_micros));
        let usage = [
            input_tokens,
            outcome.output_tokens.or(estimate.map(|_| 0)),
            or_zero(outcome.cached_tokens),
            cost,
        ];
        for (name, count) in USAGE.into_iter().zip(usage) {
            if let Some(count) = count {
                event = event.field("output", name, long(count));
            }
        }
        if let Some(delivered) = outcome.body_bytes {
            event = event.field("input", "body_bytes", long(delivered));
        }
    }
    event.build()
}

fn builder(request: &Request, kind: &str) -> EventBuilder {
    let event = match &request.tool {
        Some(tool) => blank(&tool.action_type(), &tool.name, kind, &request.id),
        None => blank(ACTION_TYPE, request.action.name(), kind, &request.id),
    };
    event.logged_field("input", input(request))
}

fn blank(action_type: &str, action: &str, kind: &str, id: &str) -> EventBuilder {
    Event::builder_for(&action_type.split("::").collect::<Vec<_>>(), action, kind)
        .principal_for(PRINCIPAL.0, PRINCIPAL.1)
        .resource_for(RESOURCE.0, RESOURCE.1)
        .logged_field("requestId", Value::String(id.into()))
}

fn input(request: &Request) -> Value {
    let fields = request.input.iter().map(|(name, value)| (name.to_string(), value.clone()));
    let mut fields: BTreeMap<_, _> = fields.collect();
    if let Some(Value::Object(labels)) = fields.get_mut("labels") {
        labels.extend(request.history_labels.iter().map(|name| (name.clone(), Value::Bool(true))));
    }
    Value::Object(fields)
}

pub fn request_id(event: &Event) -> &str {
    match event.field_path(&["requestId".into()]) {
        Some(Value::String(id)) => id,
        _ => "",
    }
}

/// The path or the program that an event is about. It is empty for any other.
pub fn subject(event: &Event) -> &str {
    let text = |name: &str| match event.field_path(&["input".into(), name.into()]) {
        Some(Value::String(text)) => Some(text.as_str()),
        _ => None,
    };
    text("path").or_else(|| text("program")).unwrap_or_default()
}

/// The form on disk. It names no field of any action, so new fields need no new version.
#[derive(Serialize, Deserialize)]
struct Stored {
    time: i64,
    action_type: String,
    action: String,
    kind: String,
    id: String,
    input: Map<String, Json>,
    output: Map<String, Json>,
}

pub fn encode(event: &Event) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&stored(event))
}

/// A digest that is the same for two events that differ only in their time and their request's id.
pub fn digest(event: &Event) -> serde_json::Result<Digest> {
    let text = serde_json::to_vec(&Stored { time: 0, id: String::new(), ..stored(event) })?;
    Ok(ring::digest::digest(&SHA256, &text))
}

fn stored(event: &Event) -> Stored {
    let group =
        |name| event.fields(name).map(|(key, value)| (key.into(), to_json(value))).collect();
    Stored {
        time: event.timestamp(),
        action_type: event.namespace().join("::"),
        action: event.action().into(),
        kind: event.kind().into(),
        id: request_id(event).into(),
        input: group("input"),
        output: group("output"),
    }
}

pub fn decode(bytes: &[u8]) -> serde_json::Result<Event> {
    let stored: Stored = serde_json::from_slice(bytes)?;
    let mut event = blank(&stored.action_type, &stored.action, &stored.kind, &stored.id);
    let has_entities = stored.action_type == ACTION_TYPE;
    for (group, fields) in [("input", stored.input), ("output", stored.output)] {
        if !fields.is_empty() {
            event = event.logged_field(group, Value::Object(from_fields(fields, has_entities)));
        }
    }
    Ok(event.timestamp(stored.time).build())
}

pub fn to_json(value: &Value) -> Json {
    match value {
        // No action has a field of either type.
        Value::Null | Value::Decimal(_) => Json::Null,
        Value::Bool(flag) => (*flag).into(),
        Value::Int(number) => (*number).into(),
        Value::String(text) => text.as_str().into(),
        Value::Entity { ty, id } => json!({ ENTITY: { "type": ty, "id": id } }),
        Value::Array(items) => items.iter().map(to_json).collect(),
        Value::Object(fields) => fields.iter().map(|(key, value)| (key, to_json(value))).collect(),
    }
}

fn from_json(json: Json, has_entities: bool) -> Value {
    match json {
        Json::Null => Value::Null,
        Json::Bool(flag) => Value::Bool(flag),
        Json::Number(number) => number.as_i64().map_or(Value::Null, Value::Int),
        Json::String(text) => Value::String(text),
        Json::Array(items) => {
            Value::Array(items.into_iter().map(|item| from_json(item, has_entities)).collect())
        }
        Json::Object(fields) => {
            let part = |name| Some(fields.get(ENTITY)?.get(name)?.as_str()?.to_string());
            match (part("type"), part("id")) {
                (Some(ty), Some(id)) if has_entities => Value::Entity { ty, id },
                _ => Value::Object(from_fields(fields, has_entities)),
            }
        }
    }
}

fn from_fields(fields: Map<String, Json>, has_entities: bool) -> BTreeMap<String, Value> {
    fields.into_iter().map(|(key, value)| (key, from_json(value, has_entities))).collect()
}
