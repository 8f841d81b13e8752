//! A rule on a resource or a prompt holds for every request that names it.

use serde_json::{Value, json};

use super::{Servers, Transport, forbid_call};

const LISTEN: &str = "subscriptions/listen";
const NO_KEYS: &str =
    r#"when { context.input has uri && context.input.uri like "file:///keys/*" }"#;

fn listening_to(uris: Value) -> Value {
    json!({ "notifications": { "toolsListChanged": true, "resourceSubscriptions": uris } })
}

#[test]
fn each_resource_that_a_client_listens_to_is_decided() {
    let by_method = r#"when { context.input.method == "resources/subscribe"
        && context.input has uri && context.input.uri == "demo://busy" }"#;
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        servers.rules(&[&forbid_call("no_keys", NO_KEYS), &forbid_call("not_busy", by_method)]);
        let mut client = servers.connect("docs");
        for (uris, rule) in [
            (json!(["file:///keys/a"]), "no_keys"),
            (json!(["file:///notes/a", "FILE:///notes/../%6beys/a"]), "no_keys"),
            (json!(["demo://busy"]), "not_busy"),
        ] {
            client.request(LISTEN, listening_to(uris)).assert_denied_by(rule);
        }
        for uris in [json!("file:///keys/a"), json!([["file:///keys/a"]]), json!(vec!["a:b"; 1025])]
        {
            client.request(LISTEN, listening_to(uris)).error(-32602);
        }
        let respelled =
            json!({ "notifications": { "resource_subscriptions": ["file:///keys/a"] } });
        client.request(LISTEN, respelled).error(-32600);

        client.request(LISTEN, listening_to(json!(["FILE:///notes/%61", "demo://calm"]))).result();
        let sent = listening_to(json!(["file:///notes/a", "demo://calm"]));
        assert_eq!(servers.seen("docs", LISTEN), [sent]);
        client.finish().ok();
        servers.test_box.assert_logged(&[
            "deny agent mcp:call docs/file:///keys/a no_keys",
            "permit agent mcp:call docs/demo://calm mcp",
        ]);
    });
}

#[test]
fn a_completion_or_an_extensions_request_is_decided_by_what_it_names() {
    let no_plan = r#"when { context.input has prompt && context.input.prompt == "plan" }"#;
    let prompt = |name| json!({ "ref": { "type": "ref/prompt", "name": name } });
    let resource = |uri| json!({ "ref": { "type": "ref/resource", "uri": uri } });
    let servers = Servers::docs(Transport::Stdio);
    servers.rules(&[&forbid_call("no_keys", NO_KEYS), &forbid_call("no_plan", no_plan)]);
    let mut client = servers.connect("docs");
    for (method, denied, rule, permitted) in [
        ("completion/complete", prompt("plan"), "no_plan", prompt("greet")),
        (
            "completion/complete",
            resource("file:///keys/{a}"),
            "no_keys",
            resource("https://{Host}/"),
        ),
        ("skills/get", json!({ "uri": "file:///keys/a" }), "no_keys", json!({ "uri": "a:b" })),
    ] {
        client.request(method, denied).assert_denied_by(rule);
        assert_eq!(client.request(method, permitted.clone()).result(), &permitted);
    }
    assert!(!servers.frames("docs").contains("plan") && !servers.frames("docs").contains("keys"));
}

#[test]
fn a_respelled_uri_never_names_another_resource() {
    let servers = Servers::docs(Transport::Stdio);
    let mut client = servers.connect("docs");
    let refused = client.request("resources/read", json!({ "uri": "s3://bucket/a/../b" }));
    assert!(refused.error(-32602).contains("`..` segment"), "{refused:?}");
    assert!(servers.seen("docs", "resources/read").is_empty());
    for method in ["resources/subscribe", "resources/unsubscribe"] {
        client.request(method, json!({ "uri": "file://localhost/a" })).result();
        assert_eq!(servers.seen("docs", method), [json!({ "uri": "file:///a" })]);
    }
}
