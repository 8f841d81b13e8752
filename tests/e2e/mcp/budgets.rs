//! Rules that count calls and sum their arguments are exact, however many calls come at once.

use serde_json::{Value, json};

use super::servers::tool;
use super::{Client, Servers, Transport, forbid_call, forbid_tool};
use crate::harness::{BASH_AGENT, Sink, TestBox};

fn sixty_an_hour() -> String {
    forbid_call(
        "rate",
        r#"when { context.input.method == "tools/call" } when temporal {
            bind(n, count_within(1h, Box::Action::"mcp:call"::allowed{ input.method: "tools/call" }), n >= 60) }"#,
    )
}

/// Every client makes `each` calls before any reads a reply. Returns how many `rule` let through.
fn burst(clients: &mut [Client], each: usize, tool: &str, arguments: &Value, rule: &str) -> usize {
    for _ in 0..each {
        for client in &mut *clients {
            client.send_call(tool, arguments.clone());
        }
    }
    let mut passed = 0;
    for client in clients {
        for _ in 0..each {
            let reply = client.reply();
            if reply.0.get("result").is_some() {
                assert_eq!(&reply.json(), arguments);
                passed += 1;
            } else {
                reply.assert_denied_by(rule);
            }
        }
    }
    passed
}

#[test]
fn sixty_calls_an_hour_gives_exactly_sixty_and_outlasts_the_box() {
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        servers.rules(&[&sixty_an_hour()]);
        let running = servers.test_box.start();
        let mut clients = [(); 3].map(|()| servers.joining("docs")).map(Client::ready);
        assert_eq!(burst(&mut clients, 30, "echo", &json!({ "text": "tide" }), "rate"), 60);
        for client in clients {
            client.finish().ok();
        }
        running.finish().ok();

        servers.connect("docs").call("echo", json!({ "text": "late" })).assert_denied_by("rate");
        assert_eq!(servers.seen("docs", "tools/call").len(), 60);
    });
}

#[test]
fn one_count_covers_both_transports() {
    let servers = Servers::new(&[("docs", Transport::Stdio, ""), ("wiki", Transport::Sse, "")]);
    servers.rules(&[&sixty_an_hour()]);
    let _running = servers.test_box.start();
    let mut clients = ["docs", "wiki"].map(|name| servers.joining(name)).map(Client::ready);
    // Neither could use up the allowance alone.
    assert_eq!(burst(&mut clients, 50, "echo", &json!({ "text": "tide" }), "rate"), 60);
    let seen = ["docs", "wiki"].map(|name| servers.seen(name, "tools/call").len());
    assert_eq!(seen[0] + seen[1], 60);
}

#[test]
fn a_sum_of_an_argument_is_never_overspent() {
    let budget = forbid_tool(
        "budget",
        "pay",
        r#"when temporal { bind(spent, sum_within(a, 24h, docs::Action::"pay"::allowed{ input.amount: a }),
            spent + context.input.amount > 100) }"#,
    );
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        servers.rules(&[&budget]);
        let mut clients = [servers.connect("docs")];
        // Each counts as 7.
        assert_eq!(burst(&mut clients, 25, "pay", &json!({ "amount": 6.5 }), "budget"), 14);
        let [client] = clients;
        client.finish().ok();

        let mut client = servers.connect("docs");
        client.call("pay", json!({ "amount": 3 })).assert_denied_by("budget");
        client.passes("pay", json!({ "amount": 2 }));
        client.call("pay", json!({ "amount": 0.01 })).assert_denied_by("budget");
        let paid = [vec![json!(6.5); 14], vec![json!(2)]].concat();
        assert_eq!(servers.arguments("pay", "amount"), json!(paid));
    });
}

#[test]
fn a_call_that_its_tools_rule_refuses_uses_none_of_the_allowance() {
    let servers = Servers::docs(Transport::Stdio);
    let cap = forbid_tool("cap", "pay", "when { context.input.amount > 100 }");
    servers.rules(&[&sixty_an_hour(), &cap]);
    let mut clients = [servers.connect("docs")];
    assert_eq!(burst(&mut clients, 10, "pay", &json!({ "amount": 101 }), "cap"), 0);
    assert_eq!(burst(&mut clients, 70, "pay", &json!({ "amount": 1 }), "rate"), 60);
    assert_eq!(servers.arguments("pay", "amount"), json!(vec![1; 60]));
}

#[test]
fn a_rule_can_wait_for_another_tools_response() {
    let look_first = forbid_tool(
        "look_first",
        "wipe",
        r#"unless temporal { formerly within 1h docs::Action::"find"::response{ input.shelf: "old" } }"#,
    );
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        servers.rules(&[&look_first]);
        let mut client = servers.connect("docs");
        client.passes("find", json!({ "shelf": "new" }));
        client.call("wipe", json!({})).assert_denied_by("look_first");
        assert!(!servers.frames("docs").contains("wipe"));
        client.passes("find", json!({ "shelf": "old" }));
        client.passes("wipe", json!({}));
    });
}

#[test]
fn no_negative_absent_or_huge_amount_gets_round_a_sum() {
    let servers = Servers::docs(Transport::Stdio);
    let amount = json!({ "amount": { "type": ["number", "string", "null"] } });
    servers.list("docs", &[tool("pay", amount, &[])]);
    servers.rules(&[&forbid_tool(
        "budget",
        "pay",
        r#"when temporal { sum_within(a, 24h, docs::Action::"pay"::allowed{ input.amount: a }) + context.input.amount > 100 }"#,
    )]);
    let mut client = servers.connect("docs");
    client.passes("pay", json!({ "amount": 100 }));
    for (arguments, why) in [
        (json!({ "amount": -100 }), "its `amount` is negative"),
        (json!({ "amount": -0.01 }), "its `amount` is negative"),
        (json!({ "amount": "-100" }), "its `amount` is negative"),
        (json!({ "amount": -1e30 }), "its `amount` is too large"),
        (json!({ "amount": null }), "its `amount` is missing"),
        (json!({}), "its `amount` is missing"),
    ] {
        let reply = client.call("pay", arguments).0.to_string();
        assert!(reply.contains("[enforcement:amount]") && reply.contains(why), "{reply}");
        client.call("pay", json!({ "amount": 1 })).assert_denied_by("budget");
    }
    client.passes("pay", json!({ "amount": 0 }));
    assert_eq!(servers.arguments("pay", "amount"), json!([100, 0]));
}

#[test]
fn no_negative_or_absent_field_gets_round_a_sum_of_requests() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    let field = "[fields.amount]\ndestinations = ['pay.test']\nform = 'amount'\n";
    test_box.config(&format!("{BASH_AGENT}{field}{}", sink.hosts(&["pay.test", "other.test"])));
    test_box.also(&[r#"
        permit (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource);
        @id("cap") forbid (principal, action == Box::Action::"http:request", resource) when temporal {
          sum_within(a, 1h, Box::Action::"http:request"::allowed{ input.host: "pay.test", input.fields.amount: a })
            + context.input.fields.amount > 100 };"#]);
    test_box.shell(
        "for body in amount=100 amount=-100 amount=1 price=gold; do curl -s -d $body pay.test/charge; done
         curl -s pay.test/balance; curl -s -d text=hello other.test/chat",
    )
    .prints("its `fields.amount` is negative")
    .prints("[policy: cap]")
    .prints("its `fields.amount` is missing");
    let arrived = ["/charge", "/balance", "/chat"].map(|path| sink.received(path).len());
    assert_eq!(arrived, [1, 1, 1]);
}

#[test]
fn a_refund_that_an_earlier_policy_let_through_does_not_lower_a_later_sum() {
    let servers = Servers::docs(Transport::Stdio);
    servers.list("docs", &[tool("pay", json!({ "amount": { "type": "integer" } }), &[])]);
    let paid = r#"docs::Action::"pay"::allowed{ input.amount: a }"#;
    let signed = format!("when temporal {{ sum_within(a, 24h, {paid} && a > 0) > 100000 }}");
    servers.rules(&[&forbid_tool("budget", "pay", &signed)]);
    let mut client = servers.connect("docs");
    client.passes("pay", json!({ "amount": 90 }));
    client.passes("pay", json!({ "amount": -10000 }));
    client.finish();

    // This one is on `mcp:call`, where it cannot test for the argument.
    servers.rules(&[&format!(
        r#"@id("budget") forbid (principal, action == Box::Action::"mcp:call", resource)
        when {{ context.input has tool }} when temporal {{ sum_within(a, 24h, {paid}) >= 100 }};"#
    )]);
    let mut client = servers.connect("docs");
    assert!(client.call("pay", json!({})).0.to_string().contains("its `amount` is missing"));
    client.passes("pay", json!({ "amount": 10 }));
    assert!(client.call("pay", json!({ "amount": 1 })).0.to_string().contains("[policy: budget]"));
    assert_eq!(servers.arguments("pay", "amount"), json!([90, -10000, 10]));
}

#[test]
fn a_name_that_may_be_a_slip_and_an_unescaped_object_key_are_warned_of() {
    let servers = Servers::docs(Transport::Stdio);
    let on_s3 = r#"forbid (principal, action == Box::Action::"http:request", resource)
        when { context.input.host like "*.s3.amazonaws.com" && context.input.path like "/year=2025/*" };"#;
    let by_name = r#"forbid (principal, action, resource) when { context.input has hostname && context.input.hostname == "a" };"#;
    servers.rules(&[on_s3, by_name]);
    let checked = servers.test_box.policy_tool("check", &["--strict"]);
    checked.exits(1).prints("did you mean `host`?").prints("as in `year%3D2026`");
    servers.rules(&[&on_s3.replace("r=2", "r%3D2"), &by_name.replace("hostname", "host")]);
    servers
        .test_box
        .policy_tool("check", &[])
        .never_shows("did you mean")
        .never_shows("year%3D2026")
        .ok();
}
