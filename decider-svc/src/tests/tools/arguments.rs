use super::*;

const FORBIDDEN: &str = "[policy: a]";

fn with_argument(schema: Json, condition: &str) -> Fixture {
    let rule = forbid_pay("a", &when(&format!("input has x && {condition}")));
    bank(&rule, object(json!({ "x": schema }), &[]))
}

#[test]
fn a_cap_holds_for_fractions_and_a_misfit_is_refused() {
    bank(&forbid_pay("a", &when("input.amount > 100")), payment()).expect(&[
        (r#" {"amount": 100} "#, ""),
        (r#"{"amount": 99.5, "to": null, "memo": [1e999]}"#, ""),
        (r#"{"amount": 100.01}"#, FORBIDDEN),
        (r#"{"\u0061mount": 1e999}"#, FORBIDDEN),
        (r#"{"amount": "500"}"#, "[enforcement:mcp-refinement]"),
        (r#"{"amount": 1, "to": 5}"#, "`to` is not a string"),
        (r#"{"amount": null}"#, "`amount` is missing"),
        (r#"{"amount": 1, "AMOUNT": 500}"#, "`amount` is spelled in another case"),
        ("[]", "arguments that are not an object"),
        ("{", "arguments that are not JSON"),
    ]);
    with_argument(json!({ "type": "integer" }), "input.x == 5").expect(&[
        (r#"{"x": 6.0}"#, ""),
        (r#"{"x": 5.0}"#, FORBIDDEN),
        (r#"{"x": 5.5}"#, "is not an integer"),
    ]);
}

#[test]
fn a_union_is_read_as_the_type_that_the_rule_uses() {
    let union =
        json!({ "anyOf": [{ "type": "string" }, { "type": "number" }, { "type": "null" }] });
    with_argument(union.clone(), "input.x > 100").expect(&[
        (r#"{"x": 5}"#, ""),
        (r#"{"x": "5"}"#, ""),
        (r#"{"x": null}"#, ""),
        (r#"{"x": 500}"#, FORBIDDEN),
        (r#"{"x": "500"}"#, FORBIDDEN),
        (r#"{"x": "$500"}"#, "is not a number, which the policy reads it as"),
        (r#"{"x": true}"#, "is not a string or a number"),
    ]);
    with_argument(union.clone(), r#"input.x == "7""#).expect(&[
        (r#"{"x": 8}"#, ""),
        (r#"{"x": "7"}"#, FORBIDDEN),
        (r#"{"x": 0.7e1}"#, FORBIDDEN),
    ]);
    with_argument(union, "false").expect(&[(r#"{"x": 1.5}"#, ""), (r#"{"x": "a"}"#, "")]);
    let paths = json!({ "type": ["string", "array"], "items": { "type": "string" } });
    with_argument(paths.clone(), r#"input.x.contains("k")"#).expect(&[
        (r#"{"x": "a"}"#, ""),
        (r#"{"x": ["a", null]}"#, ""),
        (r#"{"x": "k"}"#, FORBIDDEN),
        (r#"{"x": ["a", "k"]}"#, FORBIDDEN),
        (r#"{"x": "[\"k\"]"}"#, "is not an array"),
    ]);
    with_argument(paths, r#"input.x like "k*""#)
        .expect(&[(r#"{"x": "a"}"#, ""), (r#"{"x": ["k"]}"#, "is not a string")]);
}

#[test]
fn references_are_followed_through_a_cycle() {
    let node =
        json!({ "size": { "enum": [1, 2, 3] }, "keys": {}, "next": { "$ref": "#/$defs/node" } });
    let mut schema = object(json!({ "top": { "allOf": [{ "$ref": "#/$defs/node" }] } }), &["top"]);
    schema["$defs"] = json!({ "node": object(node, &["size"]) });
    let condition = "input.top.size == 3 || (input.top has next.size && input.top.next.size > 1)";
    bank(&forbid_pay("a", &when(condition)), schema).expect(&[
        (r#"{"top": {"size": 1, "next": {"size": 1, "next": {"size": 2}}}}"#, ""),
        (r#"{"top": {"size": 3}}"#, FORBIDDEN),
        (r#"{"top": {"size": 1, "next": {"size": 2}}}"#, FORBIDDEN),
        (r#"{"top": {"size": 1, "next": {"Size": 2}}}"#, "`top.next.size` is spelled in"),
        (r#"{"top": {"size": 1, "Keyſ": 2}}"#, "`top.keys` is spelled in"),
    ]);
}

#[test]
fn a_tool_without_a_usable_schema_is_still_judged() {
    let fan = (0..40).map(|level| {
        let next = json!({ "$ref": format!("#/$defs/{}", level + 1) });
        (level.to_string(), object(json!({ "a": next, "b": next }), &[]))
    });
    let bomb = json!({ "properties": { "a": { "$ref": "#/$defs/0" }, "x": true }, "$defs": fan.collect::<Json>() });
    for schema in [json!(null), json!(true), json!(false), json!({ "$ref": "#" }), bomb] {
        bank(&forbid_pay("a", &when("input has x && input.x > 1")), schema).expect(&[
            ("{}", ""),
            (r#"{"x": 1}"#, ""),
            (r#"{"x": "2"}"#, FORBIDDEN),
            (r#"{"x": [2]}"#, "mcp-refinement"),
        ]);
    }
}

#[test]
fn the_caller_is_the_boxes_own_unless_the_tool_declares_one() {
    let rule = forbid_pay("a", &when(r#"input.caller == "shell""#));
    let fixture = bank(&rule, payment());
    fixture.expect(&[(r#"{"amount": 1, "caller": "agent"}"#, FORBIDDEN)]);
    assert!(
        fixture
            .permits(Ask { caller: "agent".into(), ..pay(r#"{"amount": 1, "caller": "shell"}"#) })
    );
    bank(&rule, object(json!({ "caller": { "type": "string" } }), &["caller"]))
        .expect(&[(r#"{"caller": "ann"}"#, ""), (r#"{"caller": "shell"}"#, FORBIDDEN)]);
}

#[test]
fn history_keeps_an_argument_that_looks_like_an_entity() {
    let seen = r#"when temporal { formerly within 1h
        bank::Action::"pay"::allowed{ input.x.__entity.id: "a", input.x.__entity.type: "b" } }"#;
    let policy = permit_all_but(&[rule("forbid", "a", "fs:read", seen)]);
    let fixture = Fixture::new(&policy);
    fixture.list("bank", &[("pay", json!({}))]);
    assert!(fixture.permits(read("/a")));
    let arguments =
        r#"{"x": {"__entity": {"id": "a", "type": "b"}, "$serde_json::private::RawValue": 1}}"#;
    assert!(fixture.permits(pay(arguments)));
    assert!(!fixture.restart(&policy).permits(read("/a")));
}
