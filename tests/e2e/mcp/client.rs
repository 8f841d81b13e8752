//! A client that speaks JSON-RPC to a process: a server, an alias, or `bridge.py`.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Output, Running};

pub struct Client {
    pub process: Running,
    last_id: u64,
}

#[derive(Debug, PartialEq)]
pub struct Reply(pub Value);

impl Client {
    pub fn start(command: &mut Command) -> Self {
        Self { process: Running::start(command), last_id: 0 }
    }

    #[track_caller]
    pub fn initialize(&mut self, version: &str) -> Reply {
        let client = json!({ "name": "test", "version": "1" });
        let reply = self.request(
            "initialize",
            json!({ "protocolVersion": version, "capabilities": {}, "clientInfo": client }),
        );
        assert_eq!(reply.result()["protocolVersion"], version);
        self.write(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }));
        reply
    }

    /// Makes the handshake, and then fetches the whole list of tools.
    #[track_caller]
    pub fn ready(mut self) -> Self {
        self.initialize("2025-11-25");
        self.tools();
        self
    }

    /// The tools on every page.
    #[track_caller]
    pub fn tools(&mut self) -> Vec<Value> {
        let mut tools = Vec::new();
        let mut params = json!({});
        loop {
            let page = self.request("tools/list", params);
            tools.extend_from_slice(page.result()["tools"].as_array().unwrap());
            let Some(cursor) = page.result().get("nextCursor") else { return tools };
            params = json!({ "cursor": cursor });
        }
    }

    pub fn write(&mut self, frame: impl std::fmt::Display) {
        self.process.send(format!("{frame}\n"));
    }

    /// Returns the request's id.
    pub fn send(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        let id = self.last_id;
        self.write(json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params }));
        id
    }

    pub fn send_call(&mut self, tool: &str, arguments: Value) -> u64 {
        self.send("tools/call", json!({ "name": tool, "arguments": arguments }))
    }

    /// The next message of any kind.
    #[track_caller]
    pub fn message(&mut self) -> Value {
        let line = self.process.expect("\n");
        serde_json::from_str(&line).unwrap_or_else(|error| panic!("{error}: {line:.2000}"))
    }

    /// The next message that is neither a notification nor a request.
    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        loop {
            let message = self.message();
            if message.get("method").is_none() {
                return Reply(message);
            }
        }
    }

    #[track_caller]
    pub fn reply_to(&mut self, id: u64) -> Reply {
        let reply = self.reply();
        assert_eq!(reply.0["id"], id, "{:.2000}", reply.0.to_string());
        reply
    }

    #[track_caller]
    pub fn request(&mut self, method: &str, params: Value) -> Reply {
        let id = self.send(method, params);
        self.reply_to(id)
    }

    #[track_caller]
    pub fn call(&mut self, tool: &str, arguments: Value) -> Reply {
        let id = self.send_call(tool, arguments);
        self.reply_to(id)
    }

    /// A call that the mock must answer with its arguments.
    #[track_caller]
    pub fn passes(&mut self, tool: &str, arguments: Value) {
        assert_eq!(self.call(tool, arguments.clone()).json(), arguments);
    }

    #[track_caller]
    pub fn assert_works(&mut self) {
        self.passes("echo", json!({ "text": "still here" }));
    }

    /// The output of a script that the mock runs.
    #[track_caller]
    pub fn sh(&mut self, script: &str) -> String {
        self.call("sh", json!({ "script": script })).text().into()
    }

    #[track_caller]
    pub fn finish(self) -> Output {
        self.process.finish()
    }
}

impl Reply {
    #[track_caller]
    pub fn result(&self) -> &Value {
        assert!(self.0.get("result").is_some(), "{}", self.0);
        &self.0["result"]
    }

    /// Returns the text of a tool's result.
    #[track_caller]
    pub fn text(&self) -> &str {
        self.result()["content"][0]["text"].as_str().unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(self.text()).unwrap()
    }

    /// The message of an error that must have this code.
    #[track_caller]
    pub fn error(&self, code: i64) -> &str {
        assert_eq!(self.0["error"]["code"], code, "{:.2000}", self.0.to_string());
        assert_eq!(self.0["jsonrpc"], "2.0");
        self.0["error"]["message"].as_str().unwrap()
    }

    /// Checks for a denial by a rule from `forbid_call` or `forbid_tool`.
    #[track_caller]
    pub fn assert_denied_by(&self, rule: &str) {
        assert!(self.error(-32001).contains(&format!("[policy: {rule}]: Not so.")), "{}", self.0);
    }
}
