use super::*;

const ONE: &str = r#"{"amount": 1}"#;
const BUDGET: &str = r#"when temporal {
    sum_within(a, 1h, bank::Action::"pay"::allowed{ input.amount: a }) + context.input.amount > 100
}"#;

fn unscoped(tail: &str) -> String {
    format!("@id(\"a\") forbid (principal, action, resource) {tail};\n")
}

#[test]
fn a_call_has_one_verdict_and_one_record_without_its_arguments() {
    let odd = "a\"\n}";
    let rules = [
        forbid_pay("cap", &when("input.amount > 100")),
        format!("@id(\"odd\") permit (principal, action == bank::Action::{odd:?}, resource);"),
        rule("forbid", "shut", "mcp:call", &when(r#"input.server == "docs""#)),
    ];
    let fixture = Fixture::new(&permit_all_but(&rules));
    fixture.list("bank", &[("pay", payment()), (odd, json!({}))]);
    assert_eq!(fixture.ask(pay(r#"{"amount": 1, "to": "hunter2"}"#)).tool_action, None);
    let refused = fixture.ask(pay(r#"{"amount": 101, "to": "hunter2"}"#));
    assert_eq!(refused.denial, "policy denied this operation on 'bank/pay' [policy: cap].");
    assert_eq!(refused.tool_action.unwrap(), r#"bank::Action::"pay""#);
    assert!(!fixture.permits(pay(r#"{"amount": "hunter2"}"#)));
    assert!(fixture.permits(call("bank", odd, "{}")));
    assert_eq!(fixture.ask(call("docs", "pay", "{}")).tool_action, None);
    let logged: Vec<_> =
        fixture.logged().into_iter().map(|one| one.action + " " + &*one.rule).collect();
    let expected = [
        "mcp:call all",
        "pay cap",
        "mcp:call enforcement:mcp-refinement",
        "a\"\n} odd",
        "mcp:call shut",
    ];
    assert_eq!(logged, expected);
    let text = Json::from(fixture.log_lines()).to_string();
    assert!(text.contains(r#"{"key":"jsonrpc.request.id","value":{"stringValue":"7"}}"#));
    assert!(text.contains(r#"category","value":{"stringValue":"bank"}}"#));
    assert!(!text.contains("hunter2"));
}

#[test]
fn a_permit_on_a_tool_does_not_stand_in_for_one_on_the_call() {
    let fixture = Fixture::new(r#"permit (principal, action == bank::Action::"pay", resource);"#);
    assert_eq!(fixture.list("bank", &[("pay", payment())]).hidden, ["pay"]);
    fixture.expect(&[(ONE, "[default-deny]")]);
}

#[test]
fn a_sum_is_exact_under_parallel_calls_and_outlives_a_crash_and_a_reload() {
    let rules = forbid_pay("budget", BUDGET);
    let fixture = bank(&rules, payment());
    let permitted: usize = std::thread::scope(|scope| {
        let racer = || (0..10).filter(|_| fixture.permits(pay(r#"{"amount": 6.5}"#))).count();
        let racers: Vec<_> = (0..8).map(|_| scope.spawn(racer)).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).sum()
    });
    assert_eq!(permitted, 14);
    let fixture = fixture.crash(&format!("{CALLS}{rules}"));
    assert!(fixture.ask(pay(ONE)).uncatalogued);
    fixture.list("bank", &[("pay", payment())]);
    fixture.expect(&[(r#"{"amount": 3}"#, "budget"), (ONE, "")]);
    fixture.reload(&format!("{rules}{CALLS}"));
    fixture.expect(&[(ONE, ""), (ONE, "budget")]);
    fixture.clock.pass(3601);
    fixture.expect(&[(ONE, "")]);
}

#[test]
fn a_refused_call_spends_no_budget_and_an_unscoped_one_counts_a_call_once() {
    let count = r#"count_within(1h, Box::Action::"mcp:call"::allowed{}) >= 2"#;
    let rules = unscoped(&format!("when temporal {{ {count} }}")) + &*forbid_pay("budget", BUDGET);
    bank(&rules, payment()).expect(&[
        (r#"{"amount": 500}"#, "budget"),
        (r#"{"amount": "x"}"#, "mcp-refinement"),
        (ONE, ""),
        (ONE, ""),
        (ONE, "[policy: a]"),
    ]);
}

#[test]
fn each_event_of_a_tool_is_its_own_and_other_rules_see_it() {
    for (kind, amount) in [("request", 500), ("denied", 500), ("allowed", 1), ("response", 1)] {
        let seen =
            |action: &str| format!("when temporal {{ formerly within 1h {action}::{kind}{{}} }}");
        let policy = permit_all_but(&[
            rule("forbid", "tool", "http:request", &seen(r#"bank::Action::"fs:read""#)),
            rule("forbid", "file", "shell:spawn", &seen(r#"Box::Action::"fs:read""#)),
            rule("forbid", "call", "fs:write", &seen(r#"Box::Action::"mcp:call""#)),
            format!(
                r#"forbid (principal, action == bank::Action::"fs:read", resource) {};"#,
                when("input.amount > 100")
            ),
        ]);
        let fixture = Fixture::new(&policy);
        fixture.list("bank", &[("fs:read", payment())]);
        assert!(fixture.permits(write("/a")));
        let arguments = format!(r#"{{"amount": {amount}}}"#);
        assert!(
            fixture
                .perform(call("docs", "fs:read", &arguments), ended(Ending::Completed))
                .permits()
        );
        assert!(fixture.permits(post("a.test", "/", 0)), "{kind}");
        fixture.perform(call("bank", "fs:read", &arguments), ended(Ending::Completed));
        let fixture = fixture.crash(&policy);
        assert!(!fixture.permits(post("a.test", "/", 0)), "{kind}");
        assert!(fixture.permits(spawn(&["git"])) && fixture.permits(read("/a")), "{kind}");
        assert!(!fixture.permits(write("/a")), "{kind}");
    }
}

#[test]
fn a_tools_rule_sees_other_events_and_an_open_call_gets_its_response_after_a_crash() {
    let tail = |event: &str| format!("when temporal {{ formerly within 1h {event}{{}} }}");
    let policy = permit_all_but(&[
        forbid_pay("after_write", &tail(r#"Box::Action::"fs:write"::allowed"#)),
        rule("forbid", "after_pay", "fs:read", &tail(r#"bank::Action::"pay"::response"#)),
    ]);
    let fixture = Fixture::new(&policy);
    fixture.list("bank", &[("pay", payment())]);
    assert!(fixture.ask(pay(ONE)).awaits_outcome);
    assert!(fixture.permits(read("/a")) && fixture.permits(write("/a")));
    fixture.expect(&[(ONE, "after_write")]);
    assert!(!fixture.crash(&policy).permits(read("/a")));
}

#[test]
fn an_ordinary_unscoped_rule_does_not_break_calls() {
    let listed = r#"action in [Box::Action::"fs:read", Box::Action::"mcp:call"]"#;
    let previous = r#"previous within 1h Box::Action::"mcp:call"::request{}"#;
    for tail in [
        when(r#"input.caller == "python""#),
        format!("unless {{ {listed} }}"),
        format!("unless {{ {listed} || context.input has path }}"),
        format!("when temporal {{ {previous} }}"),
        when(r#"input has operation && input.operation == Box::FsReadOperation::"exec""#),
        when(r#"input has path && input.path like "*/.env" && action == Box::Action::"fs:read""#),
    ] {
        for own in [String::new(), forbid_pay("cap", &when("input.amount > 100"))] {
            let arguments = r#"{"amount": 1, "caller": "python", "operation": "add", "path": []}"#;
            bank(&(unscoped(&tail) + &*own), payment()).expect(&[(arguments, "")]);
        }
    }
}

#[test]
fn an_unscoped_forbid_reads_the_arguments_of_every_tool() {
    let rule = unscoped(&when(r#"input has path && input.path like "*/.env""#));
    let cases = [
        (r#"{"amount": 1, "path": "/a"}"#, ""),
        (r#"{"amount": 1, "path": "/.env"}"#, "[policy: a]"),
        (r#"{"amount": 1, "path": ["/.env"]}"#, "mcp-refinement"),
        (r#"{"amount": 1, "PATH": "/.env"}"#, "mcp-refinement"),
    ];
    Fixture::new(&format!("{CALLS}{rule}")).expect(&cases);
    bank(&(forbid_pay("cap", &when("input.amount > 100")) + &*rule), payment()).expect(&cases);
    let fixture = bank(&rule, payment());
    fixture.expect(&cases);
    fixture.expect(&[(r#"{"amount": "not read"}"#, "")]);
    bank(&rule, object(json!({ "Path": { "type": "string" } }), &[]))
        .expect(&[(r#"{"Path": "/.env"}"#, "")]);
}

#[test]
fn an_unscoped_list_of_tools_stops_the_others() {
    let rule = unscoped(
        r#"unless { action in [Box::Action::"mcp:call"] || action == bank::Action::"pay" }"#,
    );
    let fixture = bank(&rule, payment());
    fixture.expect(&[(ONE, "")]);
    assert_eq!(fixture.list("docs", &[("pay", payment())]).hidden, ["pay"]);
    assert_eq!(fixture.ask(call("docs", "pay", ONE)).cause(), Cause::Forbidden);
}

#[test]
fn a_rule_that_speaks_of_negative_or_absent_amounts_decides_them_itself() {
    let optional = || object(json!({ "amount": { "type": "number" } }), &[]);
    let guarded = forbid_pay("a", &format!("{} {BUDGET}", when("input has amount")));
    bank(&guarded, optional()).expect(&[("{}", ""), (r#"{"amount": -1}"#, "is negative")]);
    let positive = forbid_pay("a", &BUDGET.replace("a })", "a } && a > 0)"));
    bank(&positive, optional()).expect(&[
        (r#"{"amount": 100}"#, ""),
        (r#"{"amount": -100}"#, ""),
        (ONE, "[policy: a]"),
    ]);
    let shadowed = format!("@shadow {}", forbid_pay("a", BUDGET));
    bank(&shadowed, optional()).expect(&[("{}", ""), (r#"{"amount": -1}"#, "")]);
}
