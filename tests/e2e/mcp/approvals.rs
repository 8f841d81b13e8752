//! A call that an `@ask` rule holds.

use serde_json::json;

use super::{Servers, Transport, forbid_tool};

#[test]
fn a_held_call_keeps_no_other_waiting_and_reaches_the_server_only_when_approved() {
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        servers
            .rules(&["@ask", &forbid_tool("large", "pay", "when { context.input.amount > 100 }")]);
        let mut client = servers.connect("docs");
        for (amount, flags) in [(101, ["--deny"].as_slice()), (102, &[])] {
            let id = client.send_call("pay", json!({ "amount": amount }));
            client.passes("echo", json!({ "text": "meanwhile" }));
            let question = servers.test_box.answer(flags);
            assert!(question["request"].as_str().unwrap().contains(&amount.to_string()));
            let reply = client.reply_to(id);
            if flags.is_empty() {
                assert_eq!(reply.json()["amount"], amount)
            } else {
                reply.assert_denied_by("large")
            }
        }
        assert_eq!(servers.arguments("pay", "amount"), json!([102]));
        client.finish().ok();
        servers.test_box.policy_tool("explain", &["--find", "101"]).prints("verdict: ask (large)");
    });
}

#[test]
fn a_timed_approval_covers_a_call_with_the_same_arguments() {
    let servers = Servers::docs(Transport::Stdio);
    servers.rules(&["@ask", &forbid_tool("ask", "pay", "")]);
    let mut client = servers.connect("docs");
    let id = client.send_call("pay", json!({ "amount": 1 }));
    servers.test_box.answer(&["--for", "15m"]);
    client.reply_to(id).result();
    client.passes("pay", json!({ "amount": 1 }));
    let id = client.send_call("pay", json!({ "amount": 1000 }));
    servers.test_box.answer(&["--deny"]);
    client.reply_to(id).assert_denied_by("ask");
    assert_eq!(servers.arguments("pay", "amount"), json!([1, 1]));
}
