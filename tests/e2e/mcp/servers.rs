//! A box with mock MCP servers. Each keeps its tools, and what it was sent, in `servers/<name>`.

use std::process::Command;

use serde_json::{Value, json};

use super::{CALLS, Client};
use crate::harness::{BASH_AGENT, Mock, PATH, Running, TestBox, certify};

const MOCK: &str = include_str!("../../fixtures/mcp/mock_server.py");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Stdio,
    Json,
    Sse,
}

impl Transport {
    /// Runs a test on each transport, and names the one that fails.
    pub fn each(test: impl Fn(Self)) {
        for transport in [Self::Stdio, Self::Json, Self::Sse] {
            println!("over {transport:?}");
            test(transport);
        }
    }
}

pub struct Servers {
    /// The servers that run on the host.
    pub listening: Vec<Running>,
    pub test_box: TestBox,
    transports: Vec<(&'static str, Transport)>,
}

pub fn tool(name: &str, properties: Value, required: &[&str]) -> Value {
    let schema = json!({ "type": "object", "properties": properties, "required": required });
    json!({ "name": name, "description": format!("The {name} tool."), "inputSchema": schema })
}

pub fn usual_tools() -> Vec<Value> {
    let [string, number, integer] =
        ["string", "number", "integer"].map(|kind| json!({ "type": kind }));
    let find = json!({
        "shelf": string, "key": { "anyOf": [string, integer] }, "near": { "type": ["number", "string"] },
        "limit": { "type": ["integer", "null"] },
    });
    vec![
        tool("echo", json!({ "text": string }), &["text"]),
        tool("wipe", json!({}), &[]),
        tool("drop", json!({}), &[]),
        tool("purge", json!({}), &[]),
        tool("pay", json!({ "amount": number }), &["amount"]),
        tool("find", find, &["shelf"]),
        tool("erase", json!({}), &[]),
    ]
}

impl Servers {
    /// One server, named `docs`.
    pub fn docs(transport: Transport) -> Self {
        Self::new(&[("docs", transport, "")])
    }

    /// Declares servers, each with a name, a transport and more keys for its table. Every MCP call
    /// is permitted.
    pub fn new(declared: &[(&'static str, Transport, &str)]) -> Self {
        let mut test_box = TestBox::new();
        test_box
            .write("bin/mock-server", MOCK)
            .write("project/bridge.py", include_str!("../../fixtures/mcp/bridge.py"))
            .write("servers/mock_server.py", MOCK)
            .write("servers/mock_http.py", include_str!("../../fixtures/mcp/mock_http.py"))
            .write("servers/serving.py", include_str!("../../fixtures/servers/serving.py"));
        test_box
            .variables
            .push(("PATH".into(), format!("{}:{PATH}", test_box.at("bin").display())));
        let transports = declared.iter().map(|&(name, transport, _)| (name, transport)).collect();
        let mut servers = Self { listening: Vec::new(), test_box, transports };

        let mut tables = String::new();
        let mut hosts = Vec::new();
        let mut roots = Vec::new();
        for &(name, transport, more) in declared {
            let folder = format!("servers/{name}");
            servers
                .test_box
                .write(&format!("{folder}/seen"), "")
                .write(&format!("{folder}/starts"), "");
            servers.list(name, &usual_tools());
            let keys = if transport == Transport::Stdio {
                format!(
                    "type = 'stdio'\ncommand = ['mock-server', '{name}']\nworkspace = '{folder}'\n\
                     filesystem = {{ read = ['{folder}'], write = ['{folder}'] }}"
                )
            } else {
                hosts.push(format!("'{name}.test' = '127.0.0.1:{}'", servers.listen(name)));
                roots.push(format!("{folder}/root.pem"));
                format!("type = 'http'\ndestinations = ['{name}.test']")
            };
            tables += &format!("[mcp.{name}]\n{keys}\n{more}\n");
        }
        let network = format!("hosts = {{ {} }}\nca_files = {roots:?}", hosts.join(", "));
        servers.test_box.config(&format!("{BASH_AGENT}[network]\n{network}\n{tables}"));
        servers.rules(&[]);
        servers
    }

    /// Starts an HTTP server on the host, and returns its port.
    fn listen(&mut self, name: &str) -> String {
        let folder = format!("servers/{name}");
        certify(&self.test_box, &folder, &[&format!("{name}.test")]);
        let mut command = self.test_box.host("python3");
        command.current_dir(self.test_box.at(&folder)).arg("../mock_http.py");
        let mut process = Running::start(&mut command);
        let port = process.expect(" ").trim().into();
        self.listening.push(process);
        port
    }

    /// The usual policy, a permit for every MCP call, and these rules.
    pub fn rules(&self, rules: &[&str]) {
        self.rules_without_calls(&[&[CALLS], rules].concat());
    }

    pub fn rules_without_calls(&self, rules: &[&str]) {
        let permit = |(name, _): &(&str, _)| Mock::permit(&format!("{name}.test"));
        let hosts: String = self.transports.iter().map(permit).collect();
        self.test_box.also(&[&[hosts.as_str()], rules].concat());
    }

    /// Sets the tools that a server lists.
    pub fn list(&self, name: &str, tools: &[Value]) {
        self.test_box.write(&format!("servers/{name}/tools.json"), &json!(tools).to_string());
    }

    /// A script whose input and output are a connection to the server.
    pub fn connection(&self, name: &str) -> String {
        match self.transports.iter().find(|(known, _)| *known == name).unwrap().1 {
            Transport::Stdio => format!("mcp-{name}"),
            Transport::Json => format!("python3 bridge.py https://{name}.test/json"),
            Transport::Sse => format!("python3 bridge.py https://{name}.test/sse"),
        }
    }

    /// A box whose agent is the client.
    pub fn command(&self, name: &str) -> Command {
        self.test_box.command("run", &["--", &self.connection(name)])
    }

    #[track_caller]
    pub fn connect(&self, name: &str) -> Client {
        Client::start(&mut self.command(name)).ready()
    }

    /// A client in the shell of the box that is running.
    pub fn joining(&self, name: &str) -> Client {
        Client::start(&mut self.test_box.command("shell", &["-c", &self.connection(name)]))
    }

    /// Every frame that has reached the server, as it came.
    pub fn frames(&self, name: &str) -> String {
        self.test_box.read(&format!("servers/{name}/seen"))
    }

    /// Returns the `params` of each frame with this method that has reached the server.
    pub fn seen(&self, name: &str, method: &str) -> Vec<Value> {
        let parse = |line| serde_json::from_str::<Value>(line).unwrap();
        let frames: Vec<_> = self.frames(name).lines().map(parse).collect();
        let matching = frames.iter().filter(|frame| frame["method"] == method);
        matching.map(|frame| frame["params"].clone()).collect()
    }

    /// One argument of each call of a tool that has reached `docs`.
    pub fn arguments(&self, tool: &str, argument: &str) -> Value {
        let calls = self.seen("docs", "tools/call");
        let calls = calls.iter().filter(|call| call["name"] == tool);
        calls.map(|call| call["arguments"][argument].clone()).collect()
    }

    /// The arguments that a server was started with, a line for each start.
    pub fn starts(&self, name: &str) -> String {
        self.test_box.read(&format!("servers/{name}/starts"))
    }

    pub fn log(&self, name: &str) -> String {
        self.test_box.read(&format!("state/private/mcp/{name}.log"))
    }
}
