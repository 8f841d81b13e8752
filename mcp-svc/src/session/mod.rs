//! Decides which of a client's frames reach the server, and records the outcome when the server
//! answers. Both transports use it.

mod open;

use std::borrow::Cow;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bulkhead_canonical::json::{self, Object};
use bulkhead_checkpoint::proto::{Ask, Ending, Floor, McpInput, ask};
use bulkhead_checkpoint::{Decided, Denial, Held, Permit};
use open::{Call, OpenRequests};

use crate::frame::{self, Frame, Kind, Rejection, Request};
use crate::rpc::{self, Codes, Id};
use crate::{Server, catalog, lock};

/// The methods that need no decision. A `subscriptions/listen` is decided only for the resources that it names.
const UNDECIDED: [&str; 3] = ["ping", "server/discover", "subscriptions/listen"];
/// The methods whose outcome is recorded, as a `::response` event.
const WITH_OUTCOME: [&str; 3] = ["prompts/get", "resources/read", "tools/call"];

/// The state of one stdio connection, or of one `Mcp-Session-Id`.
pub struct Session {
    server: Arc<Server>,
    transport: Transport,
    open: Mutex<OpenRequests>,
}

/// The transports differ as they do in Strands Box: each words a denial in its own way, and
/// `initialize` is decided only over HTTP.
#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Stdio,
    Http,
}

/// Who sent a frame.
pub struct Client {
    pub caller: String,
    pub traceparent: String,
    /// Clients with different numbers may use the same ids.
    pub number: u64,
}

/// What to do with a client's frame.
pub enum ClientAction<'a> {
    /// Send this text to the server. The id is that of a call that is now open.
    Forward(Cow<'a, str>, Option<Id>),
    Refuse(Refusal),
    /// The frame awaits approval. See [`Session::wait_for`].
    Hold(Box<HeldFrame>),
}

/// A frame that awaits the operator's approval.
pub struct HeldFrame {
    text: String,
    id: Option<Id>,
    method: String,
    codes: &'static Codes,
    held: Held,
}

#[derive(Default)]
pub struct Refusal {
    pub code: i32,
    pub message: String,
    /// The JSON-RPC error.
    pub frame: String,
    /// The refused frame is a notification or a cancelled call, so the client expects no answer.
    pub expects_no_answer: bool,
}

/// What the client gets of a server's message.
pub enum Delivery {
    Unchanged,
    Rewritten(String),
    Nothing,
}

impl Session {
    pub fn new(server: Arc<Server>, transport: Transport) -> Self {
        Self { server, transport, open: Mutex::default() }
    }

    /// Parses and decides one frame of a client's.
    pub fn admit<'a>(&self, client: &Client, bytes: &'a [u8]) -> ClientAction<'a> {
        if let Some(repaired) = json::replace_lone_surrogates(bytes) {
            return match self.admit(client, &repaired) {
                ClientAction::Forward(text, id) => {
                    ClientAction::Forward(text.into_owned().into(), id)
                }
                ClientAction::Refuse(refusal) => ClientAction::Refuse(refusal),
                ClientAction::Hold(frame) => ClientAction::Hold(frame),
            };
        }
        let action = frame::parse(bytes).and_then(|Frame { text, kind }| match kind {
            Kind::Request(request) => self.admit_request(client, text, *request),
            Kind::Reply { id, result } => self.admit_reply(client, text, &id, result),
        });
        action.unwrap_or_else(|rejection| self.reject(client, rejection))
    }

    /// Logs a frame that no permit could let through.
    pub fn reject(
        &self,
        client: &Client,
        Rejection { id, code, reason }: Rejection,
    ) -> ClientAction<'static> {
        let hard_deny = Floor {
            gate: "mcp-frame".into(),
            reason: format!("is refused: {reason}"),
            before_policy: true,
        };
        let input = McpInput {
            method: "frame".into(),
            request_id: id.as_ref().map(Id::text),
            ..McpInput::default()
        };
        drop(
            self.server.bus.decide(vec![Ask { floor: Some(hard_deny), ..self.ask(client, input) }]),
        );
        let message = format!("MCP frame refused: {reason}");
        ClientAction::Refuse(Refusal {
            frame: rpc::error(id.as_ref(), code, &message),
            code,
            message,
            expects_no_answer: false,
        })
    }

    /// Records the outcome of the call that the message answers, before the client can see it.
    pub fn deliver(&self, client: &Client, bytes: &[u8]) -> Delivery {
        let text = String::from_utf8_lossy(bytes);
        let read = |text: &str| {
            self.deliver_one(client, text).or_else(|| self.deliver_batch(client, text))
        };
        read(&text).or_else(|| read(&json::replace_non_finite_numbers(&text)?)).unwrap_or_else(
            || {
                if text.trim_start().starts_with('{') {
                    self.server
                        .log
                        .note("it sent a message that is not JSON, which was passed on unread");
                }
                Delivery::Unchanged
            },
        )
    }

    /// Delivers a batch of messages, which protocol 2025-03-26 lets a server send.
    fn deliver_batch(&self, client: &Client, text: &str) -> Option<Delivery> {
        let batch = json::array(text)?;
        let each =
            batch.iter().filter_map(|message| match self.deliver_one(client, message.get()) {
                Some(Delivery::Unchanged) | None => Some(message.get().to_owned()),
                Some(Delivery::Rewritten(text)) => Some(text),
                Some(Delivery::Nothing) => None,
            });
        Some(Delivery::Rewritten(format!("[{}]", each.collect::<Vec<_>>().join(","))))
    }

    /// Records a call as indeterminate, since no answer to it will be seen.
    pub fn abandon(&self, client: &Client, id: Id) {
        let call = lock(&self.open).calls.remove(&(client.number, id));
        if let Some(call) = call {
            self.report_outcome(call, Ending::Indeterminate);
        }
    }

    pub fn is_open(&self, client: &Client, id: &Id) -> bool {
        lock(&self.open).calls.contains_key(&(client.number, id.clone()))
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.open).is_idle()
    }

    /// Whether a request of the client's or of the server's awaits an answer.
    pub fn has_open_requests(&self) -> bool {
        !lock(&self.open).is_empty()
    }

    /// Fails each call that has waited too long. Returns, for each, the error for the client, and
    /// the notice for the server.
    pub fn time_out(&self) -> Vec<(String, String)> {
        let late = lock(&self.open).time_out(self.server.timeout);
        let cause =
            || format!("no answer came in {}", humantime::format_duration(self.server.timeout));
        let end =
            |((_, id), call)| (self.fail(&id, call, &cause()), rpc::cancellation(&id, &cause()));
        late.into_iter().map(end).collect()
    }

    /// Fails each call that is still open, and returns the errors for the client.
    pub fn fail_all(&self, cause: &str) -> Vec<String> {
        let calls = std::mem::take(&mut lock(&self.open).calls);
        calls.into_iter().map(|((_, id), call)| self.fail(&id, call, cause)).collect()
    }

    fn admit_request<'a>(
        &self,
        client: &Client,
        text: Cow<'a, str>,
        request: Request,
    ) -> Result<ClientAction<'a>, Rejection> {
        let Request {
            id,
            input,
            subscribed_uris,
            codes,
            traceparent,
            progress_token,
            cancels,
            answers,
            responses,
        } = request;
        let method = input.method.clone();
        let key = id.clone().map(|id| (client.number, id));
        if let Some(key) = key {
            let call = Call {
                method: method.clone(),
                codes,
                permit: None,
                progress_token,
                last_activity: Instant::now(),
            };
            let begun = lock(&self.open).begin(key, call);
            begun.map_err(|error| Rejection {
                id: id.clone(),
                code: rpc::INVALID_REQUEST,
                reason: error.to_string(),
            })?;
        }
        // Each resource of a `subscriptions/listen` is decided as the older `resources/subscribe`,
        // so one rule covers both.
        let subscribe =
            |uri| McpInput { method: frame::SUBSCRIBE.into(), uri: Some(uri), ..input.clone() };
        let mut own_inputs: Vec<_> = subscribed_uris.into_iter().map(subscribe).collect();
        if self.is_decided(&method, id.is_some()) {
            own_inputs.push(input);
        }
        if own_inputs.is_empty() {
            if let Some(cancelled) = cancels {
                self.abandon(client, cancelled);
            }
            return Ok(ClientAction::Forward(text, id));
        }

        let answered = self.server.inputs.methods_of(&answers);
        let inputs = answered.into_iter().map(|method| McpInput {
            method,
            arguments: responses.clone(),
            ..McpInput::default()
        });
        let mut asks: Vec<_> =
            inputs.chain(own_inputs).map(|input| self.ask(client, input)).collect();
        if let Some(traceparent) = &traceparent {
            for ask in &mut asks {
                ask.traceparent.clone_from(traceparent);
            }
        }
        Ok(match self.server.bus.decide_or_hold(asks) {
            Decided::Final(verdict) => self.apply_verdict(client, text, id, method, codes, verdict),
            Decided::Held(held) => ClientAction::Hold(
                HeldFrame { text: text.into_owned(), id, method, codes, held }.into(),
            ),
        })
    }

    /// Waits for the operator's answer, unless the client cancels or `is_wanted` says no. It never
    /// returns `Hold`.
    pub fn wait_for(
        &self,
        client: &Client,
        HeldFrame { text, id, method, codes, held }: HeldFrame,
        mut is_wanted: impl FnMut() -> bool,
    ) -> ClientAction<'static> {
        let key = id.clone().map(|id| (client.number, id));
        // The server has not seen the call yet, so its timeout is restarted at each check.
        let is_open = || key.as_ref().is_none_or(|key| lock(&self.open).keep_alive(key));
        let verdict = self.server.bus.wait(Decided::Held(held), |_| is_open() && is_wanted());
        self.apply_verdict(client, text.into(), id, method, codes, verdict)
    }

    fn apply_verdict<'a>(
        &self,
        client: &Client,
        text: Cow<'a, str>,
        id: Option<Id>,
        method: String,
        codes: &'static Codes,
        verdict: Result<Permit, Denial>,
    ) -> ClientAction<'a> {
        let key = id.clone().map(|id| (client.number, id));
        let mut open = lock(&self.open);
        match (verdict, key.as_ref().and_then(|key| open.calls.get_mut(key))) {
            (Ok(permit), Some(call)) => call.permit = Some(permit),
            (Ok(permit), None) => {
                drop(open);
                let permit = Some(permit);
                let last_activity = Instant::now();
                let call = Call { method, codes, permit, progress_token: None, last_activity };
                // A call that has been cancelled meanwhile, or has timed out, stays away from the server.
                if id.is_some() {
                    self.report_outcome(call, Ending::Withdrawn);
                    return ClientAction::Refuse(Refusal {
                        expects_no_answer: true,
                        ..Refusal::default()
                    });
                }
                self.report_outcome(call, Ending::Indeterminate);
            }
            (Err(denial), _) => {
                let expects_no_answer = key.is_none_or(|key| open.calls.remove(&key).is_none());
                let code = if denial.uncatalogued { codes.uncatalogued } else { codes.denied };
                let message = self.denial_message(&denial, &method);
                let frame = rpc::error(id.as_ref(), code, &message);
                return ClientAction::Refuse(Refusal { code, message, frame, expects_no_answer });
            }
        }
        ClientAction::Forward(text, id)
    }

    /// Decides the client's reply to a request of the server's. The server is waiting, so it gets an
    /// error in place of a reply that is denied.
    fn admit_reply<'a>(
        &self,
        client: &Client,
        text: Cow<'a, str>,
        id: &Id,
        result: Option<String>,
    ) -> Result<ClientAction<'a>, Rejection> {
        let methods = lock(&self.open).end_server_request(id);
        let methods = methods.ok_or_else(|| {
            Rejection::new(rpc::INVALID_REQUEST, "it answers nothing that the server has asked")
        })?;
        for method in methods {
            let input = McpInput {
                method: method.clone(),
                arguments: result.clone(),
                request_id: Some(id.text()),
                ..McpInput::default()
            };
            if let Err(denial) =
                self.server.bus.decide(vec![Ask { no_outcome: true, ..self.ask(client, input) }])
            {
                // A server sends requests of its own only before 2026-07-28.
                let error = rpc::error(
                    Some(id),
                    Codes::LEGACY.denied,
                    &self.denial_message(&denial, &method),
                );
                return Ok(ClientAction::Forward(error.into(), None));
            }
        }
        Ok(ClientAction::Forward(text, None))
    }

    fn is_decided(&self, method: &str, has_id: bool) -> bool {
        let is_handshake = method == "initialize" && self.transport == Transport::Stdio;
        !(UNDECIDED.contains(&method)
            || is_handshake
            || !has_id && method.starts_with("notifications/"))
    }

    fn ask(&self, client: &Client, input: McpInput) -> Ask {
        Ask {
            caller: client.caller.clone(),
            traceparent: client.traceparent.clone(),
            no_outcome: !WITH_OUTCOME.contains(&input.method.as_str()),
            input: Some(ask::Input::Mcp(McpInput { server: self.server.name.clone(), ..input })),
            ..Ask::default()
        }
    }

    fn denial_message(
        &self,
        Denial { text, tool_action, uncatalogued, .. }: &Denial,
        method: &str,
    ) -> String {
        if *uncatalogued {
            return format!("the tool is not in the accepted MCP catalog: {text}");
        }
        let method = truncate_method(method);
        match (self.transport, tool_action) {
            (Transport::Stdio, _) => format!("{text} ({method})"),
            (Transport::Http, Some(action)) => format!("per-tool gate ({action}): {text}"),
            (Transport::Http, None) => format!(
                "mcp:call gate (server \"{}\" method \"{method}\"): {text}",
                self.server.name
            ),
        }
    }

    /// Returns `None` if the text is not a JSON object.
    fn deliver_one(&self, client: &Client, text: &str) -> Option<Delivery> {
        Object::parse(text).map(|message| self.deliver_message(client, text, &message))
    }

    fn deliver_message(&self, client: &Client, text: &str, message: &Object<'_>) -> Delivery {
        let id = message.get("id").and_then(Id::parse);
        if let Some(method) = message.text("method") {
            self.track_server_message(message, method, id);
            return Delivery::Unchanged;
        }
        let Some(key) = id.map(|id| (client.number, id)) else { return Delivery::Unchanged };
        let result = message.object("result");
        let mut open = lock(&self.open);
        if open.take_timed_out(&key) {
            return Delivery::Nothing;
        }
        let call = open.calls.remove(&key);
        drop(open);
        self.server.inputs.record(&result.object("inputRequests"));
        // Over HTTP an answer may come on a later stream, when its call is no longer known.
        let may_be_a_list = call.as_ref().is_none_or(|call| call.method == "tools/list");
        if let Some(call) = call {
            self.report_outcome(call, Ending::Completed);
        }
        if !may_be_a_list {
            return Delivery::Unchanged;
        }
        result
            .get("tools")
            .and_then(|tools| catalog::filter_tools(&self.server, text, tools))
            .map_or(Delivery::Unchanged, Delivery::Rewritten)
    }

    /// Keeps track of a request or a notification from the server.
    fn track_server_message(&self, message: &Object<'_>, method: String, id: Option<Id>) {
        let param = |key| message.object("params").get(key).and_then(Id::parse);
        match (id, method.as_str()) {
            (Some(id), _) => lock(&self.open).begin_server_request(id, truncate_method(&method)),
            (None, "notifications/progress") => {
                if let Some(token) = param("progressToken") {
                    lock(&self.open).record_progress(&token);
                }
            }
            (None, "notifications/cancelled") => {
                if let Some(id) = param("requestId") {
                    lock(&self.open).end_server_request(&id);
                }
            }
            _ => {}
        }
    }

    /// Records a call as indeterminate, and returns the error for the client.
    fn fail(&self, id: &Id, call: Call, cause: &str) -> String {
        let message = format!(
            "MCP server \"{}\" failed during {}: {cause}",
            self.server.name,
            truncate_method(&call.method)
        );
        self.server.log.note(&message);
        let error = rpc::error(Some(id), call.codes.server_failed, &message);
        self.report_outcome(call, Ending::Indeterminate);
        error
    }

    fn report_outcome(&self, call: Call, ending: Ending) {
        if let Some(Err(error)) = call.permit.map(|permit| self.server.bus.settle(permit, ending)) {
            // A decider that cannot record denies everything after, so no rule is misled.
            tracing::error!(%error, "a call's outcome was not recorded");
        }
    }
}

/// Cuts a method's name to a length that the decider refuses, so that a long method cannot pass for
/// a shorter one.
fn truncate_method(method: &str) -> String {
    method.chars().take(256).collect()
}
