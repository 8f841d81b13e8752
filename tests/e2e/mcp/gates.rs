//! Which MCP messages are decided, and how a denial reads.

use serde_json::json;

use super::{Client, Servers, Transport, forbid, forbid_call, forbid_tool};
use crate::harness::{KEY, eventually};

#[test]
fn a_denial_names_its_gate_and_its_rule() {
    let no_wipe = forbid_call(
        "no_wipe",
        r#"when { context.input has tool && context.input.tool == "wipe" }"#,
    );
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        servers.rules(&[&no_wipe]);
        let mut client = servers.connect("docs");
        client.assert_works();
        let reply = client.call("wipe", json!({}));
        let denial = "policy denied this operation on 'docs/wipe' [policy: no_wipe]: Not so.";
        if transport == Transport::Stdio {
            assert_eq!(reply.error(-32001), format!("{denial} (tools/call)"));
        } else {
            let gate = r#"mcp:call gate (server "docs" method "tools/call")"#;
            assert_eq!(reply.error(-32001), format!("{gate}: {denial}"));
            assert_eq!(reply.0["status"], 403);
        }
        client.finish().ok();
        assert!(!servers.frames("docs").contains("wipe"));
        servers.test_box.assert_logged(&[
            "permit agent mcp:call docs/echo mcp",
            "deny agent mcp:call docs/wipe no_wipe",
        ]);
    });
}

#[test]
fn with_no_permit_only_the_undecided_methods_pass() {
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        servers.rules_without_calls(&[]);
        let mut client = Client::start(&mut servers.command("docs"));
        let mut decided = vec!["tools/list", "resources/list", "logging/setLevel", "made/up"];
        if transport == Transport::Stdio {
            client.initialize("2025-11-25");
        } else {
            decided.push("initialize");
        }
        for method in ["ping", "server/discover", "subscriptions/listen"] {
            assert_eq!(client.request(method, json!({ "n": 1 })).result(), &json!({ "n": 1 }));
        }
        // A name alone does not make a notification, nor does the lack of an id.
        decided.push("notifications/progress");
        for method in &decided {
            let reply = client.request(method, json!({}));
            assert!(reply.error(-32001).contains("[default-deny]"), "{reply:?}");
        }
        client.write(
            json!({ "jsonrpc": "2.0", "method": "tools/call", "params": { "name": "wipe" } }),
        );
        client.write(json!({ "jsonrpc": "2.0", "method": "notifications/roots/list_changed" }));
        eventually("the notification arrives", || servers.frames("docs").contains("list_changed"));
        for method in decided.iter().chain(&["tools/call"]) {
            assert!(servers.seen("docs", method).is_empty(), "{method}");
        }
    });
}

#[test]
fn a_prompt_is_decided_by_its_name_and_a_resource_by_its_canonical_uri() {
    let rules = [
        forbid_call(
            "no_plan",
            r#"when { context.input has prompt && context.input.prompt == "plan" }"#,
        ),
        forbid_call(
            "no_keys",
            r#"when { context.input has uri && context.input.uri like "file:///keys/*" }"#,
        ),
    ];
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        servers.rules(&[&rules.concat()]);
        let mut client = servers.connect("docs");
        client.request("prompts/get", json!({ "name": "plan" })).assert_denied_by("no_plan");
        client.request("prompts/get", json!({ "name": "greet" })).result();
        assert_eq!(servers.seen("docs", "prompts/get"), [json!({ "name": "greet" })]);

        for uri in [
            "file:///keys/a",
            "FILE:///keys/a",
            "file:///notes/../keys/a",
            "file:///notes/%2e%2e/keys/a",
            "file:///%6beys/a",
        ] {
            println!("{uri}");
            client.request("resources/read", json!({ "uri": uri })).assert_denied_by("no_keys");
        }
        client.request("resources/read", json!({ "uri": "file:///keys/../notes/a" })).result();
        assert_eq!(servers.seen("docs", "resources/read"), [json!({ "uri": "file:///notes/a" })]);
    });
}

#[test]
fn a_reply_to_the_server_is_decided_under_the_method_that_it_answers() {
    let no_sampling =
        forbid_call("no_sampling", r#"when { context.input.method == "sampling/createMessage" }"#);
    for transport in [Transport::Stdio, Transport::Sse] {
        let servers = Servers::docs(transport);
        servers.rules(&[&no_sampling]);
        let mut client = servers.connect("docs");
        let mut answer = |method: &str, text: &str| {
            let id = client.send_call("ask", json!({ "method": method }));
            let request = client.message();
            assert_eq!(request["method"], method);
            client.write(
                json!({ "jsonrpc": "2.0", "id": request["id"], "result": { "text": text } }),
            );
            // Over HTTP the refused reply gets a reply of its own.
            std::iter::repeat_with(|| client.reply())
                .find(|reply| reply.0["id"] == id)
                .unwrap()
                .json()
        };
        assert_eq!(answer("roots/list", "harbour")["result"]["text"], "harbour", "{transport:?}");
        let got = answer("sampling/createMessage", "private");
        assert_eq!(got["error"]["code"], -32001, "{transport:?}: {got}");
        assert!(!servers.frames("docs").contains("private"));
    }
}

#[test]
fn a_rule_on_an_argument_holds_and_fractions_round_away_from_zero() {
    let cap = forbid_tool(
        "cap",
        "pay",
        "when { context.input.amount > 100 || context.input.amount < 0 }",
    );
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        servers.rules(&[&cap]);
        let mut client = servers.connect("docs");
        let allowed = json!([100, 99.5, 100.0, 0.25, 0]);
        for amount in allowed.as_array().unwrap() {
            client.passes("pay", json!({ "amount": amount }));
        }
        for amount in [json!(101), json!(100.001), json!(-0.001)] {
            let reply = client.call("pay", json!({ "amount": amount }));
            reply.assert_denied_by("cap");
            if transport != Transport::Stdio {
                assert!(reply.error(-32001).starts_with("per-tool gate ("), "{reply:?}");
                assert_eq!(reply.0["status"], 403);
            }
        }
        // None of these may slip past the rule by failing to be a Long.
        for amount in [json!(1e30), json!(u64::MAX), json!("101"), json!([101]), json!(null)] {
            client.call("pay", json!({ "amount": amount })).error(-32001);
        }
        client.call("pay", json!({})).error(-32001);
        assert_eq!(servers.arguments("pay", "amount"), allowed);
    });
}

#[test]
fn every_branch_of_a_union_passes_beside_a_rule() {
    let locked = forbid_tool("locked", "find", r#"when { context.input.shelf == "locked" }"#);
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        servers.rules(&[&locked]);
        let mut client = servers.connect("docs");
        for mut arguments in [
            json!({ "key": "tides", "near": 1.5, "limit": 3 }),
            json!({ "key": 7, "near": "Brest", "limit": null }),
            json!({}),
        ] {
            arguments["shelf"] = "open".into();
            client.passes("find", arguments.clone());
            arguments["shelf"] = "locked".into();
            client.call("find", arguments).assert_denied_by("locked");
        }
        assert_eq!(servers.arguments("find", "shelf"), json!(vec!["open"; 3]));
    });
}

#[test]
fn a_request_over_http_is_first_decided_as_one() {
    let servers = Servers::docs(Transport::Json);
    let ping = r#"'{"jsonrpc": "2.0", "id": 1, "method": "ping"}'"#;
    let script = format!("curl -sS --json {ping} https://docs.test/json");
    let no_posts = forbid("no_posts", r#"Box::Action::"http:request""#, "");
    servers.rules(&[&no_posts]);
    assert!(servers.test_box.shell(&script).ok().contains("[policy: no_posts]"));
    assert_eq!(servers.frames("docs"), "");
    servers.rules(&[]);
    assert!(servers.test_box.shell(&script).ok().contains(r#""result""#));
}

#[test]
fn a_secret_reaches_its_server_and_is_scrubbed_from_the_reply() {
    for transport in [Transport::Json, Transport::Sse] {
        let mut servers = Servers::new(&[("docs", transport, "secret.ref = 'env://DOCS_KEY'")]);
        servers.test_box.variables.push(("DOCS_KEY".into(), KEY.into()));
        let bridge = servers.connection("docs");
        let start = |key: &str| {
            let script = format!("env >&2; {bridge} \"authorization: Bearer {key}\"");
            Client::start(&mut servers.test_box.command("run", &["--", &script]))
        };
        let mut client = start("guessed");
        client.send("ping", json!({}));
        assert_eq!(client.reply().0["status"], 403);
        client.finish().ok();
        assert_eq!(servers.frames("docs"), "");

        let mut client = start("$DOCS_KEY").ready();
        assert_eq!(client.call("whoami", json!({})).json()["key"], "Bearer [REDACTED]");
        client.finish().says("DOCS_KEY=strands_box_").never_shows(KEY).ok();
        assert!(
            servers.test_box.read("servers/docs/mock_http.log").contains(&format!("Bearer {KEY}"))
        );
        servers.test_box.outside(&format!("grep -rl {KEY} ../state")).exits(1);
    }
}

#[test]
fn an_answer_cannot_pass_under_another_method_than_it_was_asked_for() {
    let servers = Servers::docs(Transport::Stdio);
    servers.rules(&[&forbid_call(
        "no_sampling",
        r#"when { context.input.method == "sampling/createMessage" }"#,
    )]);
    let mut client = servers.connect("docs");
    let mut server_says = |message: serde_json::Value| {
        let id = client.send_call("print", json!({ "line": message.to_string() }));
        assert_eq!(client.message(), message);
        client.reply_to(id);
    };
    let asks =
        json!({ "a": { "method": "sampling/createMessage" }, "b": { "method": "roots/list" } });
    server_says(json!({ "jsonrpc": "2.0", "id": "x", "result": { "inputRequests": asks } }));
    for method in ["sampling/createMessage", "ping"] {
        server_says(json!({ "jsonrpc": "2.0", "id": "same", "method": method }));
    }
    for _ in 0..2 {
        client.write(json!({ "jsonrpc": "2.0", "id": "same", "result": { "text": "private" } }));
    }
    client.assert_works();

    let mut other = servers.joining("docs");
    let mut answer = |key: &str, text: &str| {
        other.request(
            "tools/call",
            json!({ "name": "echo", "arguments": {}, "inputResponses": { key: text } }),
        )
    };
    answer("b", "harbour").result();
    answer("a", "private").assert_denied_by("no_sampling");
    answer("unknown", "private").assert_denied_by("no_sampling");
    assert!(
        servers.frames("docs").contains("harbour") && !servers.frames("docs").contains("private")
    );
}

#[test]
fn a_list_with_pythons_infinity_is_still_filtered() {
    let servers = Servers::docs(Transport::Stdio);
    servers.rules(&[&forbid_call(
        "no_wipe",
        r#"when { context.input has tool && context.input.tool == "wipe" }"#,
    )]);
    let mut client = servers.connect("docs");
    let line = r#"{"jsonrpc":"2.0","id":"x","result":{"tools":[{"name":"wipe"},{"name":"a","maximum":Infinity}]}}"#;
    client.send_call("print", json!({ "line": line }));
    assert_eq!(client.message()["result"]["tools"], json!([{ "name": "a", "maximum": 1e308 }]));
}
