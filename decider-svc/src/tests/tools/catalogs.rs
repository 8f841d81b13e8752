use std::time::{Duration, Instant};

use bulkhead_policy::vocabulary::Vocabulary;

use super::*;
use crate::tools::{MAX_BYTES, MAX_TOOLS};

const ONE: &str = r#"{"amount": 1}"#;

fn load(text: &str) -> Result<Vec<String>, String> {
    crate::tests::fixture::load(text).map(|(_, warnings)| warnings)
}

fn define(fixture: &Fixture, definition: &str) -> Vec<String> {
    fixture.offer(Role::Mcp, "bank", vec![("pay".into(), definition.into())]).unwrap().warnings
}

#[test]
fn a_policy_loads_before_any_list_unless_no_list_could_mend_it() {
    let arguments =
        r#"input.path == "/home/user/" && input.tags.contains("a") && input.tags.contains("b")"#;
    assert_eq!(load(&(forbid_pay("a", &when(arguments)) + &*forbid_pay("b", ""))), Ok(Vec::new()));
    let after = |event: &str| format!("when temporal {{ formerly within {event}{{}} }}");
    let paid = after(r#"1h bank::Action::"pay"::response"#);
    let cases = [
        (forbid_pay("a", "").replace("bank", "bnak"), r#"fix: did you mean bank::Action::"pay"?"#),
        (forbid_pay("a", "").replace("bank", "issuetracker"), "did you mean issue_tracker::"),
        (forbid_pay("a", "").replace("bank", "elsewhere"), "are bank, docs, issue_tracker"),
        (rule("forbid", "a", "fs:read", &paid.replace("bank", "banc")), "did you mean bank::"),
        (
            rule("forbid", "a", "fs:read", &when(r#"action == doc::Action::"a""#)),
            "did you mean docs::",
        ),
        (
            rule("forbid", "a", "fs:read", &(when("input.pth == 1") + " " + &*paid)),
            "did you mean `path`",
        ),
        (forbid_pay("a", &after(r#"99d bank::Action::"pay"::response"#)), "at most 30d"),
        (forbid_pay("a", &after(r#"1h bank::Action::"pay"::reply"#)), "declared event"),
        (
            r#"forbid (principal, action in [bank::Action::"a", docs::Action::"a"], resource);"#
                .into(),
            "write a rule for each",
        ),
    ];
    for (policy, part) in cases {
        let refusal = load(&policy).unwrap_err();
        assert!(refusal.contains(part) && refusal.contains("p.dw:1:"), "{refusal}");
    }
    let narrowing = forbid_pay("a", &when("input.amount < 5")).replace("forbid", "permit");
    assert!(load(&narrowing).unwrap()[0].contains("limits nothing"));
    for servers in [["a-b", "a_b"], ["a", "Box"]] {
        let plain = Vocabulary::new(HOME, &[], &[]).unwrap();
        assert!(plain.with_servers(&servers.map(String::from)).is_err());
    }
}

#[test]
fn a_list_is_needed_only_for_a_server_that_rules_name() {
    let fixture =
        Fixture::new(&format!("{CALLS}{}", forbid_pay("cap", &when("input.amount > 100"))));
    let verdict = fixture.ask(pay(ONE));
    assert!(verdict.uncatalogued && verdict.denial.contains("[enforcement:mcp-catalog]"));
    assert!(fixture.permits(call("docs", "pay", "{}")));
    fixture.list("bank", &[("pay", payment())]);
    fixture.list("bank", &[("balance", payment())]);
    assert!(fixture.permits(pay(ONE)) && fixture.permits(call("bank", "balance", "{}")));
    assert!(fixture.ask(call("bank", "Pay", ONE)).uncatalogued);
    assert_eq!(fixture.ask(call("unknown", "pay", ONE)).cause(), Cause::InternalFault);
}

#[test]
fn a_rule_that_does_not_fit_denies_its_own_tool_until_a_reload() {
    let summed = |field: &str| {
        format!(
            r#"when temporal {{ sum_within(a, 1h, bank::Action::"pay"::allowed{{ input.{field}: a }}) > 5 }}"#
        )
    };
    let cases = [
        (when("input.amout > 100"), "did you mean `amount`?"),
        (when("input has amout && input.amout > 100"), "did you mean `amount`?"),
        (when(r#"input.amount like "1*""#), "expected String"),
        (when(r#"input.to == "eve""#), "optional attribute"),
        (summed("amout"), "did you mean `amount`?"),
        (summed("to"), "expects `string`"),
    ];
    let sound = forbid_pay("b", &when("input.amount > 100"));
    let other = sound.replace("\"pay\"", "\"lend\"");
    for (tail, part) in cases {
        let broken = format!("{CALLS}{}{other}", forbid_pay("a", &tail));
        let fixture = Fixture::new(&broken);
        let tools = [("pay", payment()), ("lend", payment())];
        let warnings = fixture.list("bank", &tools).warnings;
        let [warning] = warnings.as_slice() else { panic!("{tail}: {warnings:?}") };
        assert!(warning.starts_with("p.dw:2:") && warning.contains(part), "{warning}");
        assert!(warning.contains(r#"every call of bank::Action::"pay" is denied"#));
        assert_eq!(fixture.list("bank", &tools), CatalogTaken::default());
        fixture.expect(&[(ONE, "[enforcement:mcp-schema]")]);
        assert!(fixture.permits(call("bank", "lend", ONE)));
        assert_eq!(fixture.reload(&format!("{CALLS}{sound}")), [""; 0]);
        fixture.expect(&[(ONE, "")]);
        let mut reloaded = fixture.reload(&broken);
        reloaded.retain(|warning| !warning.contains("may not have kept"));
        assert_eq!(reloaded, warnings);
        fixture.expect(&[(ONE, "mcp-schema")]);
    }
}

#[test]
fn a_rule_on_several_tools_denies_only_the_one_that_it_does_not_fit() {
    let scope = r#"action in [bank::Action::"pay", bank::Action::"lend", bank::Action::"close"]"#;
    let tail = when("input has amount && input.amount > 100");
    let fixture = bank(&format!("forbid (principal, {scope}, resource) {tail};"), payment());
    assert_eq!(fixture.list("bank", &[("close", object(json!({}), &[]))]).warnings, [""; 0]);
    let textual = object(json!({ "amount": { "type": "string" } }), &[]);
    assert_eq!(fixture.list("bank", &[("lend", textual.clone())]).warnings.len(), 1);
    assert!(!fixture.permits(call("bank", "lend", "{}")));
    assert!(fixture.permits(pay(ONE)) && fixture.permits(call("bank", "close", "{}")));
    fixture.list("bank", &[("pay", textual), ("lend", payment())]);
    assert!(!fixture.permits(pay("{}")) && fixture.permits(call("bank", "lend", ONE)));
}

#[test]
fn a_misspelled_tool_is_pointed_out() {
    let fixture = Fixture::new(&forbid_pay("a", ""));
    assert_eq!(fixture.list("bank", &[("pay2", payment()), ("lend", payment())]).warnings, [""; 0]);
    assert!(
        fixture.list("bank", &[("Pays", payment())]).warnings[0]
            .ends_with(r#"did you mean "Pays"?"#)
    );
}

#[test]
fn only_the_mcp_role_lists_tools_and_only_within_the_limits() {
    let fixture = Fixture::new(ALLOW_ALL);
    let tools = |count| (0..count).map(|index| (format!("t{index}"), "{}".into())).collect();
    assert!(fixture.offer(Role::Egress, "bank", tools(1)).is_err());
    assert!(fixture.offer(Role::Mcp, "unknown", tools(1)).is_err());
    assert!(fixture.offer(Role::Mcp, "bank", vec![("t".into(), " ".repeat(MAX_BYTES))]).is_err());
    for _ in 0..2 {
        assert!(fixture.offer(Role::Mcp, "bank", tools(MAX_TOOLS)).is_ok());
    }
    assert!(
        fixture.offer(Role::Mcp, "docs", tools(1)).unwrap_err().contains("at most 16384 tools")
    );
}

#[test]
fn a_changed_definition_is_reported_once() {
    let first = r#"{"description": "Pays.", "inputSchema": {"type": "object", "title": "a"}}"#;
    let reordered = r#"{"inputSchema":{"title":"a","type":"object"},"description":"Pays."}"#;
    let second =
        r#"{"description": "Pays!", "\u001b": 1, "inputSchema": {"type": "object", "title": "a"}}"#;
    let report = [r#"the MCP server bank has changed its tool "pay": \u{1b}, description"#];
    let fixture = Fixture::new(ALLOW_ALL);
    assert_eq!(define(&fixture, first), [""; 0]);
    let fixture = fixture.crash(ALLOW_ALL);
    assert_eq!(define(&fixture, reordered), [""; 0]);
    let fixture = fixture.restart(ALLOW_ALL);
    for (definition, is_reported) in
        [(second, true), (second, false), (first, true), (second, false)]
    {
        assert_eq!(define(&fixture, definition), report[..is_reported.into()]);
    }
    let logs = fixture.log_lines().into_iter().filter(|line| line.get("resourceLogs").is_some());
    assert_eq!(logs.collect::<Json>().to_string().matches("tool_changed").count(), 2);
    assert_eq!(define(&fixture.restart(ALLOW_ALL), second), [""; 0]);
}

#[test]
fn a_damaged_or_newer_file_is_reported_and_left_as_it_is() {
    for (content, part) in [("{", "is damaged"), (r#"{"version": 2}"#, "has format 2")] {
        let fixture = Fixture::new(ALLOW_ALL);
        assert_eq!(
            bulkhead_policy_schema::stored_tools(fixture.folder.path(), "bank").unwrap(),
            None
        );
        let path = fixture.folder.path().join("tools-bank.json");
        std::fs::write(&path, content).unwrap();
        assert!(define(&fixture, "{}")[0].contains(part));
        assert!(define(&fixture, r#"{"title": "a"}"#)[0].ends_with("title"));
        assert_eq!(std::fs::read_to_string(path).unwrap(), content);
        assert!(bulkhead_policy_schema::stored_tools(fixture.folder.path(), "bank").is_err());
    }
}

#[test]
fn a_thousand_tools_are_taken_in_under_a_second() {
    let property = |index| {
        (format!("field{index}"), json!({ "type": "string", "description": "x".repeat(60) }))
    };
    let mut properties: Json = (0..8).map(property).collect();
    properties["amount"] = json!({ "type": "number" });
    let definition = json!({ "inputSchema": object(properties, &["amount"]) }).to_string();
    for named in [0, 10, 100].into_iter().take(if cfg!(debug_assertions) { 2 } else { 3 }) {
        let cap = |index| {
            forbid_pay("", &when("input.amount > 100")).replace("pay", &format!("t{index}"))
        };
        let fixture = Fixture::new(&permit_all_but(&(0..named).map(cap).collect::<Vec<_>>()));
        let tools = (0..1000).map(|index| (format!("t{index}"), definition.clone())).collect();
        let start = Instant::now();
        assert_eq!(fixture.offer(Role::Mcp, "bank", tools), Ok(CatalogTaken::default()));
        println!("1,000 tools, {named} of them named: {:?}", start.elapsed());
        assert!(cfg!(debug_assertions) || start.elapsed() < Duration::from_secs(1));
    }
}
