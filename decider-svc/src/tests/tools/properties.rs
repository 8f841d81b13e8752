//! Seeded random schemas, arguments and policies.

use dogwood_language::cedar::Schema;
use fastrand::Rng;

use super::*;

const KEYS: [&str; 10] =
    ["a", "A", "in", "", "__entity", "__cedar", "a.b", "\"};\n\\", "é\0'", "caller"];

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// A schema, and a value that fits it.
fn example(random: &mut Rng, depth: usize) -> (Json, Json) {
    match random.u8(..if depth == 0 { 7 } else { 12 }) {
        0 => (json!({ "type": "string" }), pick(random, &KEYS).into()),
        1 => (json!({ "type": "integer" }), random.i64(..).into()),
        2 => (json!({ "type": ["number", "null"] }), (random.f64() * 1e3).into()),
        3 => (json!({ "type": "boolean" }), random.bool().into()),
        4 => (
            json!({ "enum": ["a", 1, null] }),
            [json!("a"), json!(1), json!(null)][random.usize(..3)].clone(),
        ),
        5 => (json!(true), json!([{ "a": null }, 1.5])),
        6 => (
            json!({ "$ref": pick(random, &["#/$defs/loop", "#/none", "other.json"]) }),
            json!({ "a": 1 }),
        ),
        7 => {
            let (items, item) = example(random, depth - 1);
            (json!({ "type": "array", "items": items }), json!([item, item]))
        }
        8 | 9 => {
            let first = example(random, depth - 1);
            let second = example(random, depth - 1);
            let value = if random.bool() { first.1 } else { second.1 };
            (json!({ pick(random, &["anyOf", "oneOf"]): [first.0, second.0] }), value)
        }
        _ => record(random, depth - 1),
    }
}

fn record(random: &mut Rng, depth: usize) -> (Json, Json) {
    let mut properties = json!({});
    let mut value = json!({});
    let mut required = Vec::new();
    for key in KEYS {
        // `a` and `A` come together, or one would be a case variant of the other.
        if key.eq_ignore_ascii_case("a") || random.u8(..4) == 0 {
            let (schema, member) = example(random, depth);
            properties[key] = schema;
            if random.bool() {
                value[key] = member;
                required.extend(random.bool().then_some(key));
            }
        }
    }
    (object(properties, &required), value)
}

#[test]
fn arguments_that_fit_any_schema_pass_and_every_schema_can_be_generated() {
    let names: Vec<_> = (0..6).flat_map(|round| KEYS.map(|key| key.repeat(round + 1))).collect();
    let scope: Vec<_> =
        names.iter().map(|name| format!("bank::Action::\"{}\"", name.escape_default())).collect();
    let fixture = Fixture::new(&format!(
        "{CALLS}permit (principal, action in [{}], resource);",
        scope.join(", ")
    ));
    for seed in 0..6 {
        let mut random = Rng::with_seed(seed);
        let examples: std::collections::BTreeMap<_, _> =
            names.iter().map(|name| (name.as_str(), record(&mut random, 3))).collect();
        let with_loop = |(name, (schema, _)): (&&'_ str, &(Json, Json))| {
            let mut schema = schema.clone();
            schema["$defs"] = json!({ "loop": { "$ref": "#/$defs/loop" } });
            (name.to_string(), json!({ "inputSchema": schema }).to_string())
        };
        let taken =
            fixture.offer(Role::Mcp, "bank", examples.iter().map(with_loop).collect()).unwrap();
        assert!(taken.warnings.iter().all(|warning| warning.contains("has changed")), "{taken:?}");
        for (name, (schema, value)) in examples.iter().filter(|(name, _)| !name.contains('\0')) {
            let verdict = fixture.ask(call("bank", name, &value.to_string()));
            assert!(verdict.permits(), "seed {seed}: {}\n{schema}\n{value}", verdict.denial);
        }
        if seed == 0 {
            let tools = bulkhead_policy_schema::stored_tools(fixture.folder.path(), "bank")
                .unwrap()
                .unwrap();
            let (schema, _) =
                Schema::from_cedarschema_str(&(vocabulary().action_schema() + &*tools)).unwrap();
            let own = schema.actions().filter(|action| action.type_name().namespace() == "bank");
            let mut own: Vec<_> = own.map(|action| action.id().unescaped()).collect();
            own.sort_unstable();
            assert_eq!(own, examples.keys().copied().collect::<Vec<_>>());
        }
    }
}

#[test]
fn no_schema_and_no_spelling_gets_an_amount_past_a_cap() {
    let fixture = Fixture::new(&format!(
        "{CALLS}{}",
        forbid_pay("cap", &when("input has a && input.a > 100"))
    ));
    let spellings =
        ["101", "100.5", "1e3", r#""101""#, r#"" 101""#, "[101]", r#"{"a": 101}"#, "true"];
    let mut random = Rng::with_seed(7);
    let mut passed = 0;
    for _ in 0..40 {
        let (schema, _) = example(&mut random, 2);
        fixture.list("bank", &[("pay", object(json!({ "a": schema }), &[]))]);
        passed += usize::from(fixture.permits(pay(r#"{"a": 100}"#)));
        for arguments in
            spellings.iter().flat_map(|value| ["a", "A"].map(|key| format!("{{{key:?}: {value}}}")))
        {
            assert!(!fixture.permits(pay(&arguments)), "{schema} {arguments}");
        }
    }
    assert!(passed > 10, "{passed}");
}

fn condition(random: &mut Rng, atoms: &[&str], depth: usize) -> String {
    let form = random.u8(..if depth == 0 { 1 } else { 6 });
    let mut part = || condition(random, atoms, depth - 1);
    match form {
        2 => format!("!({})", part()),
        3 => format!("({} && {})", part(), part()),
        4 => format!("({} || {})", part(), part()),
        5 => format!("(if {} then {} else {})", part(), part(), part()),
        _ => format!("({})", pick(random, atoms)),
    }
}

#[test]
fn no_call_gets_through_to_a_hidden_tool() {
    let anywhere = [
        "true",
        r#"input.caller == "shell""#,
        "input has tool",
        "input has uri",
        r#"input has server && input.server == "bank""#,
        r#"input has method && input.method like "tools/*""#,
        r#"input has tool && ["pay", "x"].contains(input.tool)"#,
        r#"input has tool && input.tool like "l*d""#,
        r#"input has amount && input.amount > 100"#,
        r#"action == bank::Action::"pay""#,
        r#"action == Box::Action::"mcp:call""#,
        r#"principal == Box::Agent::"self""#,
    ];
    let scopes = [r#" == Box::Action::"mcp:call""#, r#" == bank::Action::"lend""#, ""];
    let earlier = r#" unless temporal { formerly within 1h Box::Action::"mcp:call"::denied{} }"#;
    let tools = ["pay", "lend", "mcp:call"].map(|name| (name, json!({})));
    let mut hidden = 0;
    let mut reached = 0;
    for seed in 0..90 {
        let mut random = Rng::with_seed(seed);
        let policy = ["permit", "permit", "forbid", "forbid"].map(|effect| {
            let scope = pick(&mut random, &scopes);
            let tail = when(&condition(&mut random, &anywhere, 2));
            let history = if effect == "forbid" && random.u8(..4) == 0 { earlier } else { "" };
            format!("{effect} (principal, action{scope}, resource) {tail}{history};\n")
        });
        // Only a rule that judges tools may test for `amount`.
        if let Err(refusal) = load(&policy.concat()) {
            assert!(refusal.contains("tests for `context.input.amount`"), "{refusal}");
            continue;
        }
        let fixture = Fixture::new(&policy.concat());
        for server in ["bank", "docs"] {
            let taken = fixture.list(server, &tools);
            hidden += taken.hidden.len();
            for ((name, _), caller) in tools
                .iter()
                .flat_map(|tool| ["shell", "agent", "shell"].map(|caller| (tool, caller)))
            {
                for arguments in ["{}", r#"{"amount": 500}"#, r#"{"tool": "pay", "uri": "a"}"#] {
                    let permitted = fixture
                        .permits(Ask { caller: caller.into(), ..call(server, name, arguments) });
                    reached += usize::from(permitted);
                    assert!(
                        !(permitted && taken.hidden.iter().any(|own| own == name)),
                        "{server}/{name}\n{}",
                        policy.concat()
                    );
                }
            }
        }
    }
    assert!(hidden > 50 && reached > 50, "{hidden} {reached}");
}

#[test]
fn each_way_of_always_refusing_hides_a_tool() {
    let on_call = |effect, condition: &str| rule(effect, "a", "mcp:call", &when(condition));
    let cases = [
        (CALLS.to_string() + &*forbid_pay("a", ""), true),
        (
            CALLS.to_string() + &*on_call("forbid", r#"input has tool && input.tool like "p*""#),
            true,
        ),
        (
            on_call(
                "permit",
                r#"input.method == "tools/list" || (input has tool && input.tool == "lend")"#,
            ),
            true,
        ),
        (CALLS.to_string() + &*forbid_pay("a", &when("input.amount > 100")), false),
        (CALLS.to_string() + &*on_call("forbid", r#"input.caller == "shell""#), false),
    ];
    for (policy, hides) in cases {
        let taken = Fixture::new(&policy).list("bank", &[("pay", payment()), ("lend", payment())]);
        assert_eq!(taken.hidden, ["pay"][..hides.into()], "{policy}");
    }
}

#[test]
fn no_amounts_take_what_has_been_paid_past_a_cap() {
    let amounts = [
        "0", "-0.0", "0.4", "7", "30", "-0.001", "-50", "1e30", "-1e30", "null", r#""20""#,
        r#""-20""#,
    ];
    let sum = |kind| {
        format!(r#"sum_within(a, 1h, bank::Action::"pay"::{kind}{{ input.order.amount: a }})"#)
    };
    let scaled = r#"sum_within(a, 1h, exists (b: Long). (bank::Action::"pay"::allowed{ input.order.amount: b } && a == b * 2))"#;
    let own = "context.input.order.amount";
    let caps = [
        format!("when temporal {{ {} + {own} > 100 }}", sum("allowed")),
        format!("unless temporal {{ {own} <= 100 - {} }}", sum("allowed")),
        format!("when temporal {{ {} > 100 }}", sum("request")),
        format!("when temporal {{ {scaled} + {own} * 2 > 200 }}"),
    ];
    let order = object(json!({ "amount": { "type": ["number", "string", "null"] } }), &[]);
    let mut random = Rng::with_seed(1);
    for cap in caps.iter().cycle().take(12) {
        let fixture = bank(&forbid_pay("cap", cap), object(json!({ "order": order }), &[]));
        assert!(
            fixture.permits(pay(r#"{"order": {"amount": 1}}"#)) && !fixture.permits(pay("{}")),
            "{cap}"
        );
        let mut paid = 1.0;
        for _ in 0..80 {
            let amount = pick(&mut random, &amounts);
            if fixture.permits(pay(&format!(r#"{{"order": {{"amount": {amount}}}}}"#))) {
                let amount: f64 = amount.trim_matches('"').parse().expect(cap);
                paid += amount;
                assert!(amount >= 0.0 && paid <= 100.0, "{cap}: {amount} makes {paid}");
            }
        }
    }
}
