//! JSON-RPC's ids, and the errors that the broker sends in the place of a server or a client.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::limits;

pub const NOT_JSON: i32 = -32700;
pub const INVALID_REQUEST: i32 = -32600;
pub const INVALID_PARAMS: i32 = -32602;
pub const HEADER_MISMATCH: i32 = -32020;

/// The codes of the errors that neither JSON-RPC nor MCP defines.
#[derive(Debug)]
pub struct Codes {
    pub denied: i32,
    pub server_failed: i32,
    pub uncatalogued: i32,
}

impl Codes {
    /// The codes that Strands Box uses.
    pub const LEGACY: &Self = &Self { denied: -32001, server_failed: -32002, uncatalogued: -32003 };
    /// From 2026-07-28 on, the protocol forbids -32002, and wants other codes of an implementation's
    /// own to lie outside the range that JSON-RPC reserves.
    const CURRENT: &Self = &Self { denied: -31001, server_failed: -31002, uncatalogued: -31003 };

    /// The codes for a request that names this version of the protocol. Versions are dates, so they
    /// sort as text.
    pub fn for_version(version: Option<&str>) -> &'static Self {
        if version >= Some("2026-07-28") { Self::CURRENT } else { Self::LEGACY }
    }
}

/// A string or a number. Forms that a peer may echo as one another, such as `1` and `1.0`, are
/// equal.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Id(Value);

impl Id {
    pub fn parse(raw: &RawValue) -> Option<Self> {
        let value =
            serde_json::from_str(Some(raw.get()).filter(|text| text.len() <= limits::ID_BYTES)?)
                .ok()?;
        match &value {
            Value::Number(number) if number.is_f64() => {
                let whole = number.as_f64().filter(|float| *float == (*float as i64) as f64);
                Some(Self(whole.map_or(value, |float| (float as i64).into())))
            }
            Value::Number(_) | Value::String(_) => Some(Self(value)),
            _ => None,
        }
    }

    /// The id as the decision log shows it.
    pub fn text(&self) -> String {
        self.0.as_str().map_or_else(|| self.0.to_string(), String::from)
    }
}

pub fn error(id: Option<&Id>, code: i32, message: &str) -> String {
    let id = id.map(|id| &id.0);
    json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } }).to_string()
}

pub fn cancellation(id: &Id, reason: &str) -> String {
    let params = json!({ "requestId": id.0, "reason": reason });
    json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": params }).to_string()
}
