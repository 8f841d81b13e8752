//! Checks the HTTP headers that repeat parts of a frame. The policy sees the frame, but a load balancer
//! or a server may act on the headers, so the two must agree.

use std::collections::HashMap;
use std::sync::Mutex;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkhead_canonical::json::Object;
use bulkhead_checkpoint::proto::mcp_exchange::Header;
use serde_json::Value;

use crate::frame::{self, Rejection};
use crate::rpc::{HEADER_MISMATCH, Id};
use crate::{limits, lock};

const PARAMETER_PREFIX: &str = "mcp-param-";

/// Maps a header's lowercase name to the keys that lead to the argument that it repeats.
type Paths = HashMap<String, Vec<String>>;

/// For each tool of one server, the arguments that its definition marks with `x-mcp-header`.
#[derive(Default)]
pub struct ParameterHeaders(Mutex<HashMap<String, Paths>>);

impl ParameterHeaders {
    /// Remembers which arguments a tool's definition marks.
    pub fn record_tool(&self, tool: &str, definition: &str) {
        let mut paths = Paths::new();
        if definition.contains("x-mcp-header")
            && let Ok(definition) = serde_json::from_str::<Value>(definition)
            && let Some(schema) = definition.get("inputSchema")
        {
            find_header_marks(schema, &mut Vec::new(), &mut paths);
        }
        let mut tools = lock(&self.0);
        tools.remove(tool);
        if !paths.is_empty() && tools.len() < limits::TOOLS_WITH_HEADERS {
            tools.insert(tool.into(), paths);
        }
    }

    /// Refuses a header that disagrees with the body. A missing one misleads nobody, so that is left
    /// to the server.
    pub fn check(&self, headers: &[Header], body: &[u8]) -> Result<(), Rejection> {
        let text = String::from_utf8_lossy(body);
        let top = match Object::parse(&text) {
            Some(top) => top,
            None if body.is_empty() => Object::default(),
            // The frame parser will refuse this body, with a clearer reason.
            None => return Ok(()),
        };
        let method = top.text("method");
        let params = top.object("params");
        for Header { name, value } in headers {
            let is_same = |in_body: Option<&str>| in_body.is_some_and(|it| it.as_bytes() == value);
            let agrees = match name.as_str() {
                "mcp-method" => is_same(method.as_deref()),
                // Before 2026-07-28 the version is in the header alone.
                "mcp-protocol-version" => {
                    frame::protocol_version(&params).is_none_or(|version| is_same(Some(&version)))
                }
                "mcp-name" => decoded(value)
                    .is_some_and(|value| Some(value) == item_name(method.as_deref(), &params)),
                _ if name.starts_with(PARAMETER_PREFIX) => {
                    decoded(value).is_some_and(|value| self.has_argument(name, &value, &params))
                }
                _ => true,
            };
            if !agrees {
                return Err(Rejection {
                    id: if method.is_some() { top.get("id").and_then(Id::parse) } else { None },
                    code: HEADER_MISMATCH,
                    reason: format!("its header `{name}` does not match its body"),
                });
            }
        }
        Ok(())
    }

    /// Where no list in this run has said which argument a header repeats, it must repeat one of them.
    fn has_argument(&self, header: &str, value: &str, params: &Object<'_>) -> bool {
        let tool = params.text("name").unwrap_or_default();
        let path = lock(&self.0).get(&tool).and_then(|paths| paths.get(header)).cloned();
        let arguments = params.get("arguments");
        match path {
            Some(path) => path
                .iter()
                .fold(arguments, |found, key| Object::parse(found?.get())?.get(key))
                .is_some_and(|argument| equals_header_value(argument.get(), value)),
            None => arguments.is_some_and(|arguments| contains_value(arguments.get(), value, 0)),
        }
    }
}

fn find_header_marks(schema: &Value, keys: &mut Vec<String>, paths: &mut Paths) {
    if let Some(name) = schema.get("x-mcp-header").and_then(Value::as_str) {
        paths.insert(format!("{PARAMETER_PREFIX}{}", name.to_ascii_lowercase()), keys.clone());
    }
    for (key, property) in schema.get("properties").and_then(Value::as_object).into_iter().flatten()
    {
        keys.push(key.clone());
        find_header_marks(property, keys, paths);
        keys.pop();
    }
}

/// What `Mcp-Name` stands for.
fn item_name(method: Option<&str>, params: &Object<'_>) -> Option<String> {
    match method? {
        "tools/call" | "prompts/get" => params.text("name"),
        method if method.starts_with("tasks/") => params.text("taskId"),
        _ => params.text("uri").or_else(|| params.text("name")),
    }
}

/// A value that a header cannot carry as it is comes in Base64, between `=?base64?` and `?=`.
fn decoded(value: &[u8]) -> Option<String> {
    let bytes = match value.strip_prefix(b"=?base64?").and_then(|rest| rest.strip_suffix(b"?=")) {
        Some(encoded) => STANDARD.decode(encoded).ok()?,
        None => value.into(),
    };
    String::from_utf8(bytes).ok()
}

/// Whether the JSON, or a member of it at any depth up to the limit, equals the header's value.
fn contains_value(json: &str, value: &str, depth: usize) -> bool {
    match Object::parse(json) {
        Some(object) => {
            depth < limits::HEADER_ARGUMENT_DEPTH
                && object
                    .members()
                    .any(|(_, member)| contains_value(member.get(), value, depth + 1))
        }
        None => equals_header_value(json, value),
    }
}

/// Numbers are compared by value, so that `42` stands for `42.0`.
fn equals_header_value(json: &str, value: &str) -> bool {
    if json.starts_with('"') {
        return serde_json::from_str::<String>(json).is_ok_and(|text| text == value);
    }
    match json.parse::<f64>() {
        Ok(number) => value.parse() == Ok(number),
        Err(_) => matches!(json, "true" | "false") && json == value,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_must_repeat_the_part_of_the_frame_that_it_stands_for() {
        let known = ParameterHeaders::default();
        let schema = r#"{"properties":{"to":{"properties":{"port":{"x-mcp-header":"Port"}}}}}"#;
        known.record_tool("sail", &format!(r#"{{"inputSchema":{schema}}}"#));
        let call = r#"{"id":1,"method":"tools/call","params":{"name":"sail","uri":"a:b",
            "_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28"},
            "arguments":{"to":{"port":"Brést"},"from":"Cork","crew":4.0,"fast":true}}}"#;
        let task = r#"{"id":1,"method":"tasks/get","params":{"taskId":"7"}}"#;
        for (body, name, agreeing, differing) in [
            (call, "mcp-method", "tools/call", "Tools/Call"),
            (call, "mcp-protocol-version", "2026-07-28", "2025-11-25"),
            (call, "mcp-name", "=?base64?c2FpbA==?=", "a:b"),
            (call, "mcp-param-port", "=?base64?QnLDqXN0?=", "Cork"),
            (call, "mcp-param-unlisted", "Cork", "Oban"),
            (call, "mcp-param-unlisted", "4", "5"),
            (call, "mcp-param-unlisted", "true", "=?base64?!?="),
            (task, "mcp-name", "7", ""),
        ] {
            let check = |value: &str, body: &str| {
                let header = Header { name: name.into(), value: value.into() };
                known.check(&[header], body.as_bytes()).map_err(|rejection| rejection.code)
            };
            assert_eq!(check(agreeing, body), Ok(()), "{name}");
            assert_eq!(check(differing, body), Err(HEADER_MISMATCH), "{name}");
            assert_eq!(check(agreeing, "").is_ok(), name == "mcp-protocol-version", "{name}");
        }
    }
}
