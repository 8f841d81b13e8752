//! The actions of MCP tools.

mod arguments;
mod calls;
mod catalogs;
mod properties;

use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::*;
use serde_json::{Value as Json, json};

use super::fixture::*;

const CALLS: &str =
    "@id(\"calls\") permit (principal, action == Box::Action::\"mcp:call\", resource);\n";

fn call(server: &str, tool: &str, arguments: &str) -> Ask {
    ask(Input::Mcp(McpInput {
        server: server.into(),
        method: "tools/call".into(),
        tool: Some(tool.into()),
        arguments: Some(arguments.into()),
        request_id: Some("7".into()),
        ..McpInput::default()
    }))
}

fn pay(arguments: &str) -> Ask {
    call("bank", "pay", arguments)
}

/// A forbid on the tool `pay` of the server `bank`, on one line.
fn forbid_pay(id: &str, tail: &str) -> String {
    format!("@id({id:?}) forbid (principal, action == bank::Action::\"pay\", resource) {tail};\n")
}

fn when(condition: &str) -> String {
    format!("when {{ {} }}", condition.replace("input", "context.input"))
}

fn object(properties: Json, required: &[&str]) -> Json {
    json!({ "type": "object", "properties": properties, "required": required })
}

fn payment() -> Json {
    object(json!({ "amount": { "type": "number" }, "to": { "type": "string" } }), &["amount"])
}

/// A box that permits every call but for these rules, and has listed `pay`.
fn bank(rules: &str, schema: Json) -> Fixture {
    let fixture = Fixture::new(&format!("{CALLS}{rules}"));
    assert_eq!(fixture.list("bank", &[("pay", schema)]).warnings, [""; 0]);
    fixture
}

impl Fixture {
    fn offer(
        &self,
        role: Role,
        server: &str,
        tools: Vec<(String, String)>,
    ) -> Result<CatalogTaken, String> {
        let tools = tools.into_iter().map(|(name, definition)| catalog::Tool { name, definition });
        let catalog = Catalog { server: server.into(), tools: tools.collect() };
        match self.send(role, request::Body::Catalog(catalog)).recv().unwrap() {
            reply::Body::Catalog(taken) => Ok(taken),
            reply::Body::Refused(reason) => Err(reason),
            other => panic!("{other:?}"),
        }
    }

    /// Each tool with its input schema.
    fn list(&self, server: &str, tools: &[(&str, Json)]) -> CatalogTaken {
        let tool = |(name, schema): &(&str, Json)| {
            (name.to_string(), json!({ "name": name, "inputSchema": schema }).to_string())
        };
        self.offer(Role::Mcp, server, tools.iter().map(tool).collect()).unwrap()
    }

    /// For each set of arguments to `pay`, a part of its denial, or nothing if it is permitted.
    #[track_caller]
    fn expect(&self, cases: &[(&str, &str)]) {
        for (arguments, part) in cases {
            let verdict = self.ask(pay(arguments));
            assert_eq!(verdict.permits(), part.is_empty(), "{arguments}: {}", verdict.denial);
            assert!(verdict.denial.contains(part), "{arguments}: {}", verdict.denial);
        }
    }
}
