//! `bulkhead policy check` names each mistake, its place and its fix.

use serde_json::Value;

use crate::harness::{BASH_AGENT, TestBox};

/// The condition stands on the rule's second line.
fn rule(effect: &str, action: &str, tail: &str) -> String {
    format!("{effect} (principal, action == Box::Action::\"{action}\", resource)\n{tail};")
}

fn on_path(condition: &str) -> String {
    rule("forbid", "fs:read", &format!("when {{ {condition} }}"))
}

fn after(keyword: &str, formula: &str) -> String {
    rule("forbid", "fs:write", &format!("{keyword} temporal {{ {formula} }}"))
}

/// Each case has a policy, the text under the caret, and words of the message or the fix.
#[track_caller]
fn assert_finds(severity: &str, cases: &[(String, &str, &str)]) {
    let test_box = TestBox::native();
    test_box
        .config(&format!("{BASH_AGENT}[labels]\nsensitive = ['customers']\n"))
        .write("project/customers/list.csv", "");
    let mut misses = Vec::new();
    for (policy, place, words) in cases {
        let output = test_box.policy(&[policy]).policy_tool("check", &["--json"]);
        let report: Value =
            serde_json::from_str(&output.exits(i32::from(severity == "error")).stdout).unwrap();
        let is_it = |found: &Value| {
            let line = policy.lines().nth(found["line"].as_u64().unwrap() as usize - 1).unwrap();
            let pointed: String =
                line.chars().skip(found["column"].as_u64().unwrap() as usize - 1).collect();
            let text = format!(
                "{}; {}",
                found["message"].as_str().unwrap(),
                found["fix"].as_str().unwrap()
            );
            found["severity"] == severity
                && pointed.starts_with(place)
                && pointed.is_empty() == place.is_empty()
                && text.contains(words)
        };
        if !matches!(report["findings"].as_array().unwrap().as_slice(), [only] if is_it(only)) {
            misses
                .push(format!("{policy}\n  wanted {place:?}, {words:?}\n  {}", report["findings"]));
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n\n"));
}

#[test]
fn each_typical_mistake_gets_its_place_and_its_fix() {
    let read = r#"Box::Action::"fs:read""#;
    let all = "permit (principal, action, resource)";
    assert_finds(
        "error",
        &[
            (rule("permit", "fs:raed", ""), "Box::", "did you mean `fs:read`"),
            (rule("permit", "file:open", ""), "Box::", "did you mean `fs:read`"),
            (rule("permit", "shell:run", ""), "Box::", "did you mean `shell:spawn`"),
            (rule("permit", "http:get", ""), "Box::", "did you mean `http:request`"),
            (
                r#"permit (principal, action == Action::"fs:read", resource);"#.into(),
                "Action::",
                r#"write Box::Action::"fs:read""#,
            ),
            (
                r#"permit (principal, action == "fs:read", resource);"#.into(),
                "action ==",
                "write an action as",
            ),
            (rule("allow", "fs:read", ""), "allow", "begins with `permit`"),
            (rule("deny", "fs:read", ""), "deny", "begins with `forbid`"),
            (format!("{all}\n{all};"), "", "end the rule with `;`"),
            (format!("{all};\nwhen {{ true }};"), "when", "remove the `;`"),
            (format!("{all}\nif {{ true }};"), "if", "`when { … }`"),
            (format!("# All\n{all};"), "#", "comment with `//`"),
            (on_path(r#"context.input.path = "/a""#), "= ", "compare with `==`"),
            (on_path("context.input.path == '/a'"), "'", "double quotes"),
            (on_path(r#"context.input.path == "/a" or true"#), "or ", "write `||`"),
            (on_path(r#"context.input.path == "/a" and true"#), "and ", "write `&&`"),
            (
                on_path(r#"context.input.path.startsWith("/a")"#),
                ".startsWith",
                "like \"beginning*\"",
            ),
            (on_path(r#"resource.path == "/a""#), "resource.path", "`context.input.path`"),
            (on_path(r#"context.path == "/a""#), "context.path", "`context.input.path`"),
            (on_path(r#"context.input.pth == "/a""#), "context.input.pth", "did you mean `path`"),
            (on_path(r#"context.input.path in ["/a", "/b"]"#), "context.input.path", ".contains("),
            (
                on_path(r#"context.input.operation == "read_content""#),
                "context.input.operation",
                "Box::FsReadOperation::",
            ),
            (on_path("context.input.labels.secret"), "context.input.labels", "`[labels]`"),
            (
                on_path(r#"context.input.path == "~/project/""#),
                "context.input.path",
                r#"write "~/project""#,
            ),
            (
                rule("forbid", "shell:spawn", r#"when { context.input.subcommand == "push" }"#),
                "context.input.subcommand",
                "has subcommand",
            ),
            (
                rule("forbid", "net:connect", r#"when { context.input.port == "443" }"#),
                "context.input.port",
                "without quotes",
            ),
            (
                on_path(&format!("formerly within 1h {read}::allowed{{}}")),
                "formerly",
                "`when temporal",
            ),
            (after("when", &format!("formerly {read}::allowed{{}}")), "formerly", "within 1h"),
            (after("when", &format!("formerly within 1h {read}{{}}")), "{}", "name the event"),
            (
                after("when", &format!("formerly within 60d {read}::allowed{{}}")),
                "formerly",
                "at most 30d",
            ),
            (format!("@ask {all};"), "@ask", "add a forbid"),
            (format!("@shadow(\"false\") {}", on_path("true")), "@shadow", "bare `@shadow`"),
            (format!("@ask(\"Sure?\") {}", on_path("true")), "@ask", "@description"),
        ],
    );
}

#[test]
fn each_pitfall_gets_a_warning() {
    let event = |action: &str, rest: &str| format!("Box::Action::\"{action}\"::{rest}");
    let formerly = |action, rest| format!("formerly within 1h {}", event(action, rest));
    let count = |action, rest| format!("count_within(1h, {}) > 5", event(action, rest));
    let when =
        |effect, action, condition: &str| rule(effect, action, &format!("when {{ {condition} }}"));
    assert_finds("warning", &[
        (after("unless", &formerly("shell:spawn", "request{}")), "::request", "refused or has failed"),
        (after("unless", &formerly("shell:spawn", "response{}")), "::response", "output.status: 0"),
        (after("when", &count("fs:write", "request{}")), "::request", "count `::allowed`"),
        (after("when", &count("fs:write", "response{}")), "::response", "overspend"),
        (after("when", &count("net:connect", "request{}")), "::request", "twice"),
        (after("when", &formerly("fs:read", r#"response{ output.result: Box::FsResponseResult::"completed" }"#)), "\"completed", "descriptor_issued"),
        (after("when", &formerly("fs:read", r#"allowed{ input.path: "~/project/customers" }"#)), "\"~/project", "label"),
        (after("when", &formerly("shell:exec", r#"allowed{ input.program: "make" }"#)), "\"make", "name shell:spawn"),
        (when("permit", "net:connect", r#"context.input has ip && context.input.ip == "192.0.2.1""#), "has ip", "in a forbid"),
        (when("forbid", "shell:spawn", r#"context.input has arg1 && context.input.arg1 == "push""#), "arg1", "`subcommand`"),
        (when("forbid", "shell:exec", r#"context.input.program == "git""#), "\"git", "name shell:spawn"),
        (when("forbid", "shell:spawn", r#"context.input.program == "rm""#), "context.input", "shell:exec"),
        (when("permit", "fs:read", r#"context.input.path like "~/project/*""#), "\"~/project", r#"== "~/project""#),
        (when("permit", "fs:read", r#"context.input.path == "~/project""#), "\"~/project", r#"like "~/project/*""#),
        (when("forbid", "fs:write", r#"context.input.path == "~/a""#) + rule("permit", "fs:delete", "").as_str(), "\"~/a", "fs:delete"),
        (r#"forbid (principal, action, resource) when { context.input has path && context.input.path like "*/.env" };"#.into(), "\"*/.env", "URL"),
        (when("permit", "http:request", r#"context.input.host == "a.test""#), "\"http:request", "net:connect"),
        (when("permit", "net:connect", r#"context.input.host like "*example.com""#), "\"*example", "notexample.com"),
        (when("permit", "net:connect", r#"context.input.host like "example.*""#), "\"example", "anyone can register"),
        (on_path(r#"context.input.path like "*.{key,pem}""#), "\"*.{", "only `*`"),
        (on_path(r#"context.input.path == "~/project/*""#), "forbid", "only after `like`"),
        (on_path(r#"context.input.path == ".env""#), "forbid", "never relative"),
        (when("forbid", "net:connect", r#"context.input.host == "https://a.test""#), "forbid", "no scheme"),
        (when("forbid", "http:request", r#"context.input.method == "post""#), "forbid", "uppercase"),
        (format!("@shadw {}", on_path("true")), "@shadw", "did you mean `@shadow`"),
    ]);
}

#[test]
fn every_error_is_shown_with_its_line_and_a_caret() {
    let test_box = TestBox::native();
    test_box.policy(&[
        &rule("permit", "fs:raed", ""),
        &on_path("true"),
        &on_path("context.input.pth == \"é\""),
    ]);
    let output = test_box.policy_tool("check", &[]);
    output.exits(1).prints("policy.dw:1:30\n 1 | permit (principal, action == Box::Action::\"fs:raed\", resource)\n   |                              ^\n");
    output.prints("policy.dw:6:8").prints("(rule 3)").prints("policy.dw: 2 errors, 0 warnings\n");
}

#[test]
fn a_warning_fails_only_a_strict_check_and_a_direct_grant_gets_one() {
    let test_box = TestBox::native();
    assert_eq!(
        test_box.policy_tool("check", &["--strict"]).ok(),
        "policy.dw: 5 rules, 0 warnings\n"
    );
    test_box.config(&format!("{BASH_AGENT}filesystem.read = ['project']\n"));
    test_box.policy_tool("check", &[]).prints("so no_env cannot stop it there").ok();
    test_box.policy_tool("check", &["--strict"]).exits(1);
}

#[test]
fn the_default_policy_is_clean_and_a_file_needs_no_box() {
    let test_box = TestBox::native();
    let bulkhead = |args: &str| test_box.outside(&format!("{:?} {args}", crate::harness::binary()));
    bulkhead("policy check --strict ../policy.dw").prints("5 rules").ok();
    bulkhead("policy check").exits(1).says("no box has run");
    bulkhead("init").ok();
    bulkhead("policy check --strict").prints("0 warnings").ok();
}

#[test]
fn has_of_a_field_that_cannot_be_there_is_an_error() {
    let on = |action, condition: &str| rule("forbid", action, &format!("when {{ {condition} }}"));
    let anywhere = "forbid (principal, action, resource)\nunless { context.input has hots };";
    let in_macro = format!("def cedar odd() {{ context.input has pth }};\n{}", on_path("odd()"));
    assert_finds(
        "error",
        &[
            (
                on(
                    "shell:spawn",
                    r#"context.input has subcomand && context.input.subcomand == "push""#,
                ),
                "subcomand &&",
                "did you mean `subcommand`",
            ),
            (
                on("http:request", "context.input has ip4"),
                "ip4",
                "name an action that has it: net:connect",
            ),
            (
                on("net:connect", r#"context.input has "address""#),
                "address",
                "host, ip, ip4, ip6, port",
            ),
            (
                on("http:request", "context.input.fields has amount"),
                "amount",
                "add `[fields.amount]`",
            ),
            (
                on("http:request", "context has input.fields.amount"),
                "amount",
                "add `[fields.amount]`",
            ),
            (on("http:request", "context.input has scores.harm"), "harm", "add `[score.harm]`"),
            (on_path("context.input.labels has sensitve"), "sensitve", "did you mean `sensitive`"),
            (on_path("context.input has labels.secret"), "secret", "`[labels]`"),
            (on_path("if context has path then true else false"), "path", "in `context.input`"),
            (on_path("resource has path"), "path", "in `context.input`"),
            (anywhere.into(), "hots", "did you mean `host`"),
            (in_macro, "pth", "did you mean `path`"),
        ],
    );
}

#[test]
fn a_shape_that_would_take_long_to_load_is_refused_and_a_modest_one_loads() {
    let nest = |depth: usize, around: &dyn Fn(usize, String) -> String, inmost: &str| {
        (0..depth).fold(inmost.to_owned(), |inner, level| around(level, inner))
    };
    let count = r#"count_within(1h, Box::Action::"fs:read"::allowed{})"#;
    let binds = |depth| {
        after("when", &nest(depth, &|n, inner| format!("bind(n{n}, {count}, {inner})"), "n0 > 1"))
    };
    let doubled = |depth| {
        let calls =
            nest(depth, &|_, inner| format!("twice({inner})"), r#"context.input.path == "/a""#);
        format!("def cedar twice(?x) {{ ?x && ?x }};\n{}", on_path(&calls))
    };
    let tests = |depth| {
        on_path(&nest(
            depth,
            &|_, inner| format!("(if {inner} then context else context) has input.path"),
            "true",
        ))
    };
    let chain = |links| on_path(&format!("true{}", " == true".repeat(links)));
    let tools = |count| {
        let forbid =
            |n| format!("forbid (principal, action == bank::Action::\"t{n}\", resource);\n");
        (0..count).map(forbid).collect::<String>()
    };
    let test_box = TestBox::native();
    test_box.config(&format!("{BASH_AGENT}[mcp.bank]\ntype = 'stdio'\ncommand = ['cat']\n"));
    for (modest, excessive, why) in [
        (binds(8), binds(12), "nest too deeply"),
        (doubled(6), doubled(12), "with its macros expanded"),
        (tests(4), tests(12), "more than 2000 operators"),
        (chain(100), chain(2100), "more than 2000 operators"),
        (tools(40), tools(900), "it names 900 tools"),
    ] {
        test_box.policy(&[&modest]).policy_tool("check", &[]).ok();
        test_box
            .policy(&[&excessive])
            .policy_tool("check", &[])
            .exits(1)
            .prints("policy is too large")
            .prints(why);
    }
}
