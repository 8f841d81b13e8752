//! Reads a client's frame. One that a server could read in another way is rejected.

use std::borrow::Cow;

use bulkhead_canonical::json::{self, Object};
use bulkhead_canonical::{canonical_uri, escaped_uri};
use bulkhead_checkpoint::proto::McpInput;
use serde_json::value::RawValue;

use crate::limits;
use crate::rpc::{Codes, INVALID_PARAMS, INVALID_REQUEST, Id, NOT_JSON};

const KEYS: &[&str] = &["jsonrpc", "id", "method", "params", "result", "error"];
const PARAMS: &[&str] = &["name", "uri", "arguments", "inputResponses"];
const TOOL_CALL: &str = "tools/call";
const PROMPT_GET: &str = "prompts/get";
const COMPLETE: &str = "completion/complete";
const LISTEN: &str = "subscriptions/listen";
pub const SUBSCRIBE: &str = "resources/subscribe";
/// The methods whose requests name a tool, a prompt or a resource.
const ITEM_METHODS: &[&str] = &[
    TOOL_CALL,
    PROMPT_GET,
    COMPLETE,
    LISTEN,
    SUBSCRIBE,
    "resources/read",
    "resources/unsubscribe",
];

#[derive(Debug)]
pub struct Frame<'a> {
    /// What the server is to get.
    pub text: Cow<'a, str>,
    pub kind: Kind,
}

#[derive(Debug)]
pub enum Kind {
    Request(Box<Request>),
    /// The client's reply to a request of the server's.
    Reply {
        id: Id,
        result: Option<String>,
    },
}

#[derive(Debug)]
pub struct Request {
    /// A notification has none.
    pub id: Option<Id>,
    /// What the policy is asked about, except the server's name.
    pub input: McpInput,
    /// The resources of a `subscriptions/listen`, as a rule sees them.
    pub subscribed_uris: Vec<String>,
    pub codes: &'static Codes,
    pub traceparent: Option<String>,
    pub progress_token: Option<Id>,
    /// The request that it cancels.
    pub cancels: Option<Id>,
    /// The keys of the server's `inputRequests` that it answers.
    pub answers: Vec<String>,
    /// Its `inputResponses`, which hold those answers.
    pub responses: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct Rejection {
    pub id: Option<Id>,
    pub code: i32,
    pub reason: String,
}

impl Rejection {
    pub fn new(code: i32, reason: impl Into<String>) -> Self {
        Self { id: None, code, reason: reason.into() }
    }

    pub fn too_large() -> Self {
        Self::new(
            INVALID_REQUEST,
            format!("it is over the limit of {} MiB", limits::FRAME_BYTES >> 20),
        )
    }
}

/// A rejection carries the frame's id where that can be read, so that the client gets an answer.
pub fn parse(bytes: &[u8]) -> Result<Frame<'_>, Rejection> {
    if bytes.len() > limits::FRAME_BYTES {
        /// Only what a refusal needs, so that the other members take no memory.
        #[derive(serde::Deserialize)]
        struct Outline<'a> {
            #[serde(borrow)]
            id: &'a RawValue,
            #[serde(rename = "method")]
            _method: serde::de::IgnoredAny,
        }
        let id = serde_json::from_slice::<Outline<'_>>(bytes)
            .ok()
            .and_then(|request| Id::parse(request.id));
        return Err(Rejection { id, ..Rejection::too_large() });
    }
    let text =
        std::str::from_utf8(bytes).map_err(|_| Rejection::new(NOT_JSON, "it is not UTF-8"))?;
    let top = Object::parse(text);
    read(text, top.as_ref()).map_err(|rejection| {
        // A reply's id is the server's, and the client would take it for one of its own.
        let is_request = |top: &Object<'_>| top.members().any(|(key, _)| key == "method");
        Rejection {
            id: top.filter(is_request).and_then(|top| Id::parse(top.get("id")?)),
            ..rejection
        }
    })
}

fn read<'a>(text: &'a str, top: Option<&Object<'a>>) -> Result<Frame<'a>, Rejection> {
    let invalid = |reason: &str| Rejection::new(INVALID_REQUEST, reason);

    json::check(text).map_err(|error| {
        Rejection::new(if error.is_data() { INVALID_REQUEST } else { NOT_JSON }, error.to_string())
    })?;
    let top = top.ok_or_else(|| invalid("it is a batch, or is not an object"))?;
    let params = top.object("params");
    reject_lookalike_keys(top, KEYS)?;
    reject_lookalike_keys(&params, PARAMS)?;
    if top.text("jsonrpc").as_deref() != Some("2.0") {
        return Err(invalid("its `jsonrpc` is not \"2.0\""));
    }
    let id = top
        .get("id")
        .map(|id| Id::parse(id).ok_or_else(|| invalid("its id is not a short string or a number")));
    let id = id.transpose()?;
    let method = match (["method", "result", "error"].map(|key| top.get(key).is_some()), &id) {
        ([true, false, false], _) => {
            top.text("method").ok_or_else(|| invalid("its method is not a string"))?
        }
        ([false, true, false] | [false, false, true], Some(id)) => {
            let kind = Kind::Reply { id: id.clone(), result: object_text(top, "result") };
            return Ok(Frame { text: text.into(), kind });
        }
        _ => return Err(invalid("it is not one request, notification or reply")),
    };
    if let Some(known) = json::lookalike_of(&method, ITEM_METHODS) {
        return Err(invalid(&format!("its method is another spelling of `{known}`")));
    }

    let meta = params.object("_meta");
    let mut request = Request {
        input: McpInput { request_id: id.as_ref().map(Id::text), method, ..McpInput::default() },
        id,
        subscribed_uris: Vec::new(),
        codes: Codes::for_version(protocol_version(&params).as_deref()),
        traceparent: meta.text("traceparent"),
        progress_token: meta.get("progressToken").and_then(Id::parse),
        cancels: None,
        responses: object_text(&params, "inputResponses"),
        answers: params.object("inputResponses").members().map(|(key, _)| key.into()).collect(),
    };
    if request.input.method == "notifications/cancelled" {
        request.cancels = params.get("requestId").and_then(Id::parse);
    }
    // Some servers also take parameters by position.
    if request.input.method == LISTEN
        && top.get("params").is_some_and(|raw| raw.get().starts_with('['))
    {
        return Err(bad_params("its params are not an object"));
    }
    let rewritten = read_items(text, &params, &mut request)?;
    Ok(Frame {
        text: rewritten.map_or(text.into(), Cow::from),
        kind: Kind::Request(request.into()),
    })
}

/// From 2026-07-28 on, each request says which version it speaks.
pub fn protocol_version(params: &Object<'_>) -> Option<String> {
    params.object("_meta").text("io.modelcontextprotocol/protocolVersion")
}

/// Puts the tool, prompt or resources that the frame names into `request`. Returns the rewritten
/// frame if a URI had to be made canonical.
fn read_items(
    text: &str,
    params: &Object<'_>,
    request: &mut Request,
) -> Result<Option<String>, Rejection> {
    let input = &mut request.input;
    let name =
        |object: &Object<'_>, missing: &str| object.text("name").ok_or_else(|| bad_params(missing));
    match input.method.as_str() {
        TOOL_CALL => {
            input.tool = Some(name(params, "it names no tool")?);
            input.arguments = arguments(params)?;
            Ok(None)
        }
        PROMPT_GET => {
            input.prompt = Some(name(params, "it names no prompt")?);
            input.arguments = arguments(params)?;
            Ok(None)
        }
        COMPLETE => {
            reject_lookalike_keys(params, &["argument", "context", "ref"])?;
            let [argument, context] =
                ["argument", "context"].map(|key| params.get(key).map_or("null", RawValue::get));
            input.arguments = Some(format!(r#"{{"argument":{argument},"context":{context}}}"#));
            let reference = params.object("ref");
            reject_lookalike_keys(&reference, &["name", "type", "uri"])?;
            match reference.text("type").as_deref() {
                Some("ref/prompt") => {
                    input.prompt = Some(name(&reference, "it names no prompt")?);
                    Ok(None)
                }
                Some("ref/resource") => {
                    // A server looks a template up by its text, of which only a part is a URI.
                    let is_template = reference.text("uri").is_some_and(|uri| uri.contains('{'));
                    let rewritten = read_resource(text, reference.get("uri"), input)?;
                    Ok(if is_template { None } else { rewritten })
                }
                _ => Err(bad_params("it names no prompt or resource")),
            }
        }
        LISTEN => read_subscriptions(text, params, &mut request.subscribed_uris),
        // An extension's method may be about a resource too.
        method if ITEM_METHODS.contains(&method) || params.text("uri").is_some() => {
            read_resource(text, params.get("uri"), input)
        }
        _ => Ok(None),
    }
}

fn arguments(params: &Object<'_>) -> Result<Option<String>, Rejection> {
    match params.get("arguments").map(RawValue::get) {
        None | Some("null") => Ok(None),
        Some(object) if object.starts_with('{') => Ok(Some(object.into())),
        Some(_) => Err(bad_params("its arguments are not an object")),
    }
}

/// The JSON of a member that is an object.
fn object_text(parent: &Object<'_>, key: &str) -> Option<String> {
    parent.get(key).map(RawValue::get).filter(|text| text.starts_with('{')).map(String::from)
}

fn read_resource(
    text: &str,
    raw: Option<&RawValue>,
    input: &mut McpInput,
) -> Result<Option<String>, Rejection> {
    let (raw, written) = raw
        .and_then(|raw| Some((raw, serde_json::from_str::<String>(raw.get()).ok()?)))
        .ok_or_else(|| bad_params("it names no resource"))?;
    let canonical = canonical_uri(&written).map_err(bad_params)?;
    input.uri = Some(escaped_uri(&canonical));
    (canonical != written).then(|| replace(text, raw, canonical.into())).transpose()
}

fn read_subscriptions(
    text: &str,
    params: &Object<'_>,
    uris: &mut Vec<String>,
) -> Result<Option<String>, Rejection> {
    let is_given = |raw: &&RawValue| raw.get() != "null";
    reject_lookalike_keys(params, &["notifications"])?;
    let Some(filter) = params.get("notifications").filter(is_given) else { return Ok(None) };
    let filter = Object::parse(filter.get())
        .ok_or_else(|| bad_params("its `notifications` is not an object"))?;
    reject_lookalike_keys(&filter, &["resourceSubscriptions"])?;
    let Some(raw) = filter.get("resourceSubscriptions").filter(is_given) else { return Ok(None) };
    let written: Vec<String> = serde_json::from_str(raw.get())
        .map_err(|_| bad_params("its `resourceSubscriptions` is not a list of URIs"))?;
    let limit = limits::SUBSCRIBED_RESOURCES;
    if written.len() > limit {
        return Err(bad_params(format!(
            "it names over {limit} resources; listen to fewer at once"
        )));
    }
    let canonical = written.iter().map(|uri| canonical_uri(uri).map_err(bad_params));
    let canonical = canonical.collect::<Result<Vec<_>, _>>()?;
    uris.extend(canonical.iter().map(|uri| escaped_uri(uri)));
    (canonical != written).then(|| replace(text, raw, canonical.into())).transpose()
}

fn replace(text: &str, old: &RawValue, new: serde_json::Value) -> Result<String, Rejection> {
    json::splice(text, old, &new.to_string())
        .ok_or_else(|| bad_params("its URI cannot be replaced"))
}

fn reject_lookalike_keys(object: &Object<'_>, keys: &[&'static str]) -> Result<(), Rejection> {
    match object.find_lookalike_key(keys) {
        Some(key) => {
            Err(Rejection::new(INVALID_REQUEST, format!("a key is another spelling of `{key}`")))
        }
        None => Ok(()),
    }
}

fn bad_params(reason: impl ToString) -> Rejection {
    Rejection::new(INVALID_PARAMS, reason.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(rest: &str) -> String {
        format!(r#"{{"jsonrpc":"2.0","id":7,{rest}}}"#)
    }

    #[test]
    fn an_ambiguous_frame_is_rejected_under_its_id() {
        let deep = format!(r#""method":"a","params":{}1{}"#, "[".repeat(200), "]".repeat(200));
        let large = format!(r#""method":"a","params":"{}""#, "x".repeat(limits::FRAME_BYTES));
        for (rest, code) in [
            (r#""method":"ping","method":"tools/call""#, INVALID_REQUEST),
            (r#""method":"ping","\u006dethod":"tools/call""#, INVALID_REQUEST),
            (r#""method":"ping","Method":"tools/call""#, INVALID_REQUEST),
            (r#""method":"ping","method\u0000":"tools/call""#, INVALID_REQUEST),
            (r#""method":"ping","paramſ":{}"#, INVALID_REQUEST),
            (r#""method":"ping","result":{}"#, INVALID_REQUEST),
            (r#""method":"Tools/Call""#, INVALID_REQUEST),
            (r#""method":"tools/call","params":{"name":"a","NAME":"b"}"#, INVALID_REQUEST),
            (
                r#""method":"tools/call","params":{"name":"a","arguments":{"b":[{"c":1,"c":2}]}}"#,
                INVALID_REQUEST,
            ),
            (r#""method":"tools/call","params":{"name":"a","arguments":"{}"}"#, INVALID_PARAMS),
            (r#""method":"tools/call","params":["a"]"#, INVALID_PARAMS),
            (r#""method":"resources/read","params":{"uri":"file:///a\t"}"#, INVALID_PARAMS),
            (r#""method":"a","params":{"input_responses":{}}"#, INVALID_REQUEST),
            (r#""method":"Subscriptions/Listen""#, INVALID_REQUEST),
            (r#""method":"subscriptions/listen","params":{"Notifications":{}}"#, INVALID_REQUEST),
            (
                r#""method":"subscriptions/listen","params":{"notifications":[["a:b"]]}"#,
                INVALID_PARAMS,
            ),
            (r#""method":"subscriptions/listen","params":[{}]"#, INVALID_PARAMS),
            (r#""method":"completion/complete","params":{"ref":{"name":"a"}}"#, INVALID_PARAMS),
            (&deep, NOT_JSON),
            (&large, INVALID_REQUEST),
        ] {
            let Rejection { id, code: given, .. } = parse(request(rest).as_bytes()).unwrap_err();
            assert_eq!((id.unwrap().text(), given), ("7".into(), code), "{rest:.80}");
        }
        let ping = request(r#""method":"ping""#);
        assert!(parse(ping.as_bytes()).is_ok());
        for frame in [
            format!("[{ping}]"),
            format!("{ping}{ping}"),
            ping.replace('7', "null"),
            request(r#""id":8,"method":"a""#),
            request(r#""result":1,"error":2"#),
        ] {
            assert_eq!(parse(frame.as_bytes()).unwrap_err().id, None, "{frame}");
        }
    }

    #[test]
    fn the_server_gets_the_uri_that_is_decided_and_nothing_else_changes() {
        let read = |uri: &str| {
            request(&format!(r#""method":"resources/read", "params":{{"n":1.50,"uri":"{uri}"}}"#))
        };
        let written = read("FILE:///a/%2e%2e/my b");
        let Frame { text, kind: Kind::Request(request) } = parse(written.as_bytes()).unwrap()
        else {
            unreachable!()
        };
        assert_eq!(
            (&*text, request.input.uri.as_deref()),
            (&*read("file:///my b"), Some("file:///my%20b"))
        );
    }

    #[test]
    fn whatever_passes_is_read_as_another_parser_reads_it() {
        let mut random = fastrand::Rng::with_seed(2);
        let seed = request(
            r#""method":"tools/call","params":{"name":"a\u00e9","arguments":{"name":[1,{"b":null}]}}"#,
        );
        let mut passed = 0;
        for _ in 0..20_000 {
            let mut bytes = seed.clone().into_bytes();
            for _ in 0..random.usize(1..3) {
                let at = random.usize(..bytes.len());
                let from = random.usize(..seed.len());
                let piece = &seed.as_bytes()[from..seed.len().min(from + random.usize(..14))];
                bytes.splice(at..bytes.len().min(at + random.usize(..3)), piece.iter().copied());
            }
            let Ok(Frame { text, kind: Kind::Request(request) }) = parse(&bytes) else { continue };
            let value: serde_json::Value = serde_json::from_str(&text).unwrap();
            assert_eq!(value["method"], request.input.method);
            if request.input.method == TOOL_CALL {
                passed += 1;
                assert_eq!(value["params"]["name"].as_str(), request.input.tool.as_deref());
                let arguments = request.input.arguments.as_deref().unwrap_or("null");
                assert_eq!(
                    value["params"]["arguments"],
                    arguments.parse::<serde_json::Value>().unwrap()
                );
            }
        }
        assert!(passed > 500, "{passed}");
    }
}
