use bulkhead_policy::action::Action;
use bulkhead_policy::home::Home;
use bulkhead_policy::policy::STACK_BYTES;

use super::fixture::*;

const RECENT_READ: &str =
    r#"when temporal { formerly within 1h Box::Action::"fs:read"::request{} }"#;

fn refusal(text: &str) -> String {
    load(text).err().unwrap_or_else(|| panic!("it loaded:\n{text}"))
}

/// A forbid whose condition stands on line 2.
fn forbid(action: &str, condition: &str) -> String {
    rule("forbid", "a", action, &format!("when {{\n{condition} }}"))
}

fn forbid_after(formula: &str) -> String {
    rule("forbid", "a", "fs:read", &format!("when temporal {{\n{formula} }}"))
}

#[test]
fn a_refusal_shows_cause_place_line_and_fix_through_a_bom_and_crlf() {
    let text = "\u{feff}// fs:raed é\r\npermit (principal,\r\n\taction == Box::Action::\"fs:raed\", resource);\r\n";
    let expected = [
        r#"policy file p.dw will not load: policy references unknown action: Box::Action::"fs:raed""#,
        r#"  --> p.dw:3:12"#,
        r#" 3 |     action == Box::Action::"fs:raed", resource);"#,
        r#"   |               ^"#,
        r#"  fix: did you mean `fs:read`? Write Box::Action::"fs:read""#,
    ];
    assert_eq!(refusal(text), expected.join("\n"));
    assert!(load(&text.replace("raed", "read")).is_ok());
}

#[test]
fn each_mistake_is_refused_at_its_line() {
    let syntax = "failed to parse policy source: ";
    let schema = "policy fails schema validation: ";
    let inert = "policy compares an inert literal: ";
    let unknown = "policy references unknown action: ";
    let read_of = |path| {
        format!(r#"formerly within 1h Box::Action::"fs:read"::request{{ input.path: "{path}" }}"#)
    };
    let cases = [
        (forbid("fs:read", "context.input.path = 1"), syntax, ""),
        (format!("{ALLOW_ALL}\npermit (principal, action, resource)\n\n"), syntax, ""),
        (forbid("fs:read", "context.input.path ==\u{a0}\"/a\""), syntax, "no-break space"),
        ("\npermit\u{a0}(principal, action, resource);".into(), syntax, "no-break space"),
        (forbid("fs:read", "context.input.path == “/a”"), syntax, "curly quote"),
        (format!("\n# All of it\n{ALLOW_ALL}"), syntax, "comment with `//`"),
        (format!("\n/* All of it */\n{ALLOW_ALL}"), syntax, "comment with `//`"),
        (format!("\n```cedar\n{ALLOW_ALL}\n```"), syntax, "code fence"),
        (format!("\n\u{feff}{ALLOW_ALL}"), syntax, "invisible"),
        (forbid("fs:read", "Risk::Score(context.input.path).high"), syntax, "provider"),
        (forbid_after(r#"formerly Box::Action::"fs:read"::request{}"#), syntax, ""),
        (forbid("fs:read", r#"action == Box::Action::"shell:run""#), unknown, "shell:run"),
        (format!("\n{}", rule("forbid", "a", "fs", RECENT_READ)), unknown, "the actions are"),
        (forbid("fs:read", r#"context.input.pth == "/a""#), schema, "did you mean `path`"),
        (
            forbid("fs:read", r#"context.input.operation == Box::FsReadOperation::"x""#),
            schema,
            "read_content",
        ),
        (forbid("net:connect", r#"context.input.port like "4*""#), schema, r#"rule @id("a")"#),
        (forbid("shell:exec", r#"context.input.arg1 == "x""#), schema, "has arg1"),
        (forbid("fs:read", "context.input.labels.secret"), schema, "`[labels]` in box.toml"),
        (forbid_after(r#"formerly within 1h Box::Action::"fs:read"::done{}"#), schema, "done"),
        (forbid_after(&read_of("/a").replace("1h", "31d")), schema, "at most 30d"),
        (
            forbid("fs:read", r#"context.input.path like "/home/user/a/*""#),
            inert,
            "write \"~/a/*\"\n",
        ),
        (
            forbid("fs:read", r#"["/home/user/"].contains(context.input.path)"#),
            inert,
            "write \"~\"\n",
        ),
        (forbid("fs:read", r#"context.input.path == "/srv/""#), inert, "write \"/srv\"\n"),
        (forbid("fs:read", r#"context.input.path like "*/.git/""#), inert, "write \"*/.git/*\"\n"),
        (forbid("shell:spawn", r#""/home/user/x" != context.input.program_path"#), inert, "~/x"),
        (forbid_after(&read_of("/home/user/a")), inert, "write \"~/a\"\n"),
        (
            format!("{ALLOW_ALL}\n{ALLOW_ALL}"),
            "policy gives one @id to more than one rule: ",
            "rule 1 and rule 2",
        ),
        (
            format!("\n{}", rule("forbid", "a", "fs:other", "")),
            "policy names only a reserved action: ",
            "",
        ),
        (
            format!(
                "permit (principal, action, resource);\n{}",
                rule("permit", "a", "fs:write", RECENT_READ)
            ),
            "policy writes a cap as a permit: ",
            "the permit rule with no @id (rule 1)",
        ),
    ];
    for (policy, opening, detail) in cases {
        let text = refusal(&policy);
        assert!(text.starts_with(&format!("policy file p.dw will not load: {opening}")), "{text}");
        assert!(text.contains(detail) && text.contains("--> p.dw:2:"), "{text}");
        assert!(text.contains("^\n  fix: "), "{text}");
    }
}

#[test]
fn a_doubtful_rule_loads_with_one_warning() {
    let narrow = rule("permit", "b", "fs:write", r#"when { context.input.path == "/a" }"#);
    let cases = [
        (
            forbid("shell:spawn", r#"context.input.program == "/usr/bin/git""#),
            "compare program_path",
        ),
        (forbid("shell:spawn", r#"context.input.program == "tar""#), "the system's tar"),
        (forbid("shell:spawn", r#"context.input.program_path == "/bin/rm""#), "the system's rm"),
        (forbid("shell:spawn", r#"context.input.program_path like "*/dd""#), "the system's dd"),
        (forbid("fs:read", r#"context.input.path like "*/home/user/a""#), "spelled with ~"),
        (forbid("fs:read", r#"context.input.path like "/home/*""#), "spelled with ~"),
        (narrow + rule("permit", "a", "fs:write", RECENT_READ).as_str(), "does not limit"),
        (forbid_after(r#"previous within 1h Box::Action::"fs:read"::request{}"#), "every event"),
        (
            forbid("fs:read", r#"context.input.operation == Box::FsWriteOperation::"symlink""#),
            "is an operation of fs:write",
        ),
        (
            forbid("shell:exec", "context has output && context.output.status == 0"),
            "never match: `context.output` is empty",
        ),
        (forbid("fs:read", "!(context.input has operation)"), "exclude every action"),
        (
            "forbid (principal, action, resource) when { context.input has pth };".into(),
            "only a tool could have; did you mean `path`?",
        ),
        (
            forbid("shell:exec", r#"context.input.program == "a" && context.input.program == "b""#),
            "two values of program",
        ),
        (forbid("fs:read", r#"context.input.path like "src/*""#), "never relative"),
        (forbid("net:connect", r#"context.input.host == "https://a.test""#), "no scheme or path"),
        (forbid("http:request", r#"context.input.method == "post""#), "is uppercase"),
        (forbid("shell:exec", r#"context.input.cwd like "~/*""#), "cwd is absolute"),
        (forbid("fs:read", r#"context.input.caller == "git""#), "no such caller"),
        (
            forbid_after(r#"formerly within 1h Box::Action::"shell:exec"::error{}"#),
            "has no `::error` event",
        ),
        (
            forbid_after(
                r#"formerly within 1h Box::Action::"fs:read"::allowed{ input.path: "~/a/*" }"#,
            ),
            "a label",
        ),
        (
            forbid_after(
                r#"formerly within 1h Box::Action::"fs:write"::response{ output.result: Box::FsResponseResult::"descriptor_issued" }"#,
            ),
            "match `completed`",
        ),
        (forbid("net:connect", r#"context.input.host == "*.a.test""#), "only after `like`"),
        (forbid("net:connect", r#"context.input.host == "a.test:443""#), "has no port"),
        (forbid("http:request", r#"context.input.path == "~/a""#), "a URL's path"),
        (forbid("fs:read", r#"context.input.path like "~/a/../*""#), "no `.` or `..`"),
        (
            forbid_after(
                r#"formerly within 1h Box::Action::"fs:read"::allowed{ input.path: ".env" }"#,
            ),
            "never relative",
        ),
    ];
    for (policy, detail) in cases {
        let (_, warnings) = load(&policy).unwrap();
        assert!(
            matches!(&*warnings, [only] if only.starts_with("p.dw:") && only.contains(detail)),
            "{warnings:?}"
        );
    }
}

#[test]
fn every_shipped_policy_loads_without_a_word() {
    let top = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let examples = top.join("examples").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let folders = examples.filter(|path| path.is_dir()).chain([top.join("tests/bench")]);
    let files = folders
        .filter(|folder| !folder.ends_with("recipes"))
        .map(|folder| std::fs::read_to_string(folder.join("policy.dw")).unwrap());
    let manual = std::fs::read_to_string(top.join("docs/policy.md")).unwrap();
    let quoted = manual.split("```cedar").skip(1).map(|rest| rest.split("```").next().unwrap());
    let policies: Vec<_> = files.chain(quoted.map(String::from)).collect();
    assert!(policies.len() > 4);
    for policy in policies {
        let (_, warnings) = load(&policy).unwrap_or_else(|refusal| panic!("{refusal}"));
        assert!(warnings.is_empty(), "{warnings:?}");
    }
}

#[test]
fn a_file_forbid_is_bounded_only_where_its_condition_says_so() {
    let forbids = |action, condition: &str| {
        let policy = forbid(action, &condition.replace("PATH", "context.input.path"));
        load(&policy).unwrap().0.file_forbids(&Home::new(HOME))
    };
    let cases: [(_, &[_]); 5] = [
        (r#"PATH like "~/a/*" || PATH == "/b""#, &["/b", "/home/user/a/"]),
        (r#"PATH like "*.pem" && PATH like "/b/*""#, &["/b/"]),
        (r#"PATH like "*.pem" || PATH like "/b/*""#, &[]),
        (r#"PATH == "/b" || context.input.caller == "agent""#, &[]),
        (r#"!(PATH like "/b/*")"#, &[]),
    ];
    for (condition, beginnings) in cases {
        assert_eq!(forbids("fs:read", condition)[0].beginnings, beginnings, "{condition}");
    }
    let kinds = |action| -> Vec<_> {
        forbids(action, r#"PATH == "/b""#).iter().map(|rule| (rule.reads, rule.writes)).collect()
    };
    assert_eq!(kinds("fs:read"), [(true, false)]);
    assert_eq!(kinds("fs:move"), [(false, true)]);
    assert_eq!(kinds("http:request"), []);
}

#[test]
fn a_sound_rule_loads_without_a_word() {
    let anywhere =
        |condition| format!("forbid (principal, action, resource) when {{ {condition} }};");
    let policies = [
        forbid("http:request", r#"context.input.path == "/home/user/v1/""#),
        forbid(
            "fs:read",
            r#"context.input.path == "/" || context.input.path like "/home/user2/*""#,
        ),
        forbid("shell:exec", r#"context.input.cwd == "/home/user/app""#),
        forbid("shell:spawn", r#"context.input.program != "tar""#),
        forbid("shell:spawn", r#"context.input.program_path == "~/app/install""#),
        anywhere(
            r#"context.input has method && context.input has path && context.input.path == "/home/user/""#,
        ),
        anywhere(r#"action == Box::Action::"http:request" && context.input.path == "/v1/""#),
        forbid_after(
            r#"formerly within 30d Box::Action::"http:request"::request{ input.path: "/v1/" }"#,
        ),
        rule("permit", "a", "fs:read", "") + rule("permit", "b", "fs:write", RECENT_READ).as_str(),
    ];
    for policy in policies {
        assert_eq!(load(&policy).unwrap().1, [""; 0], "{policy}");
    }
}

#[test]
fn named_paths_are_those_that_file_permits_ask_for() {
    let policy = r#"
        permit (principal, action in [Box::Action::"fs:read", Box::Action::"fs:write"], resource)
        when { context.input.path == "~/app" || context.input.path like "~/app/*.rs" }
        unless { context.input.path like "/not/*" };
        permit (principal, action, resource)
        when { context.input has operation && (["/srv/a"].contains(context.input.path) || context.input.path like "*.md") };
        permit (principal, action == Box::Action::"http:request", resource) when { context.input.path like "/v1/*" };
        forbid (principal, action == Box::Action::"fs:read", resource) when { context.input.path == "/no" };
    "#;
    let named = load(policy).unwrap().0.named_paths(&Home::new(HOME));
    let named: Vec<_> = named.iter().map(|path| (path.text.as_str(), path.pattern)).collect();
    assert_eq!(named, [("/home/user/app", false), ("/home/user/app/", true), ("/srv/a", false)]);
}

#[test]
fn the_listed_file_fields_are_the_schemas() {
    let schema = vocabulary().action_schema();
    let inputs = schema.lines().filter(|line| line.contains("path: String, operation:"));
    let inputs: Vec<_> = inputs.map(|line| line.split_once('{').unwrap().1).collect();
    assert_eq!(inputs.len(), 5);
    for input in inputs {
        let fields = input.split(',').filter_map(|field| field.split_once(':'));
        let mut fields: Vec<_> = fields.map(|(name, _)| name.trim()).collect();
        fields.sort();
        assert_eq!(fields, Action::FILE_FIELDS);
    }
}

#[test]
fn a_rule_at_the_limits_is_evaluated_and_one_beyond_them_is_refused() {
    let chain =
        |links| forbid("fs:read", &format!("{}true", r#"context has input || "#.repeat(links)));
    let nested =
        |depth| forbid("fs:read", &format!("{}true{}", "(".repeat(depth), ")".repeat(depth)));
    let deep = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        for policy in [chain(1990), nested(31)] {
            assert!(Fixture::new(&policy).ask(read("/a")).denial.ends_with("[policy: a]."));
        }
    });
    deep.unwrap().join().unwrap();
    for policy in [chain(2001), nested(32), " ".repeat((1 << 20) + 1)] {
        let text = refusal(&policy);
        assert!(text.contains("policy is too large: ") && text.len() < 1000, "{text}");
    }
    assert!(
        load(&forbid(
            "fs:read",
            &format!(r#"context.input.path == "\"{0}" // {0}{1}"#, "(".repeat(99), "\n")
        ))
        .is_ok()
    );
}

#[test]
fn a_mangled_policy_loads_or_is_refused_in_printable_text() {
    let sound =
        forbid_after(r#"count_within(1h, Box::Action::"fs:read"::request{ input.path: "é" }) > 1"#);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..150 {
        let mut characters: Vec<_> = sound.chars().collect();
        let at = random.usize(..characters.len());
        let noise = "\"\\(){};*é\x1b\r/$?1".chars();
        characters[at] = random.choice(noise.collect::<Vec<_>>()).unwrap();
        if let Err(text) = load(&characters.iter().collect::<String>()) {
            assert!(text.starts_with("policy file p.dw will not load: "), "{text}");
            assert!(!text.contains(['\x1b', '\r']), "{text}");
        }
    }
}

#[test]
fn an_address_that_no_connection_has_gets_a_warning() {
    let warnings = |field: &str, test: &str| {
        let condition = format!("context.input has {field} && context.input.{field} {test}");
        load(&forbid("net:connect", &condition)).unwrap().1.len()
    };
    for (field, sound, futile) in [
        ("ip", r#"== "::1""#, r#"== "::ffff:10.0.0.1""#),
        ("ip4", r#"== "10.0.0.1""#, r#"== "10.0.0.0/8""#),
        ("ip4", r#"like "10.*""#, r#"like "fe80:*""#),
        ("ip6", r#"== "2001:db8::1""#, r#"== "2001:db8:0:0:0:0:0:1""#),
        ("ip6", r#"like "fe8*""#, r#"like "FE8*""#),
    ] {
        assert_eq!((warnings(field, sound), warnings(field, futile)), (0, 1), "{field} {futile}");
    }
}

#[test]
fn a_macro_counts_as_often_as_it_repeats_an_argument() {
    let read = r#"Box::Action::"fs:read"::allowed{}"#;
    let sum = format!(
        "sum n for (n: Long), (t: Timepoint). where formerly within 1h ({read} && tp(t) && n == 1)"
    );
    let policy = |uses: usize| {
        let body = vec!["?b"; uses].join(" && ");
        let wide = [read; 50].join(" && ");
        let call = format!("both({sum} && 1 > 0, formerly within 1h ({wide}))");
        // A macro may be defined after its use.
        format!("{}def temporal both(?a, ?b) {{ {body} && ?a > 0 }};", forbid_after(&call))
    };
    load(&policy(15)).unwrap_or_else(|refusal| panic!("{refusal}"));
    assert!(refusal(&policy(25)).contains("operators, with its macros expanded"));
}

#[test]
fn any_heap_of_brackets_and_macros_is_measured_without_a_panic() {
    let pieces = [
        "(",
        ")",
        "{",
        "}",
        "[",
        "]",
        ";",
        ",",
        ".",
        "\"",
        "//",
        "\n",
        "\\",
        "é",
        " has ",
        " is ",
        "?x",
        "d(",
        "bind(",
        " where ",
        "temporal {",
        "def cedar d(?x) { ?x && d(?x) };",
    ];
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..200 {
        let text: String =
            (0..random.usize(..80)).map(|_| random.choice(pieces).unwrap()).collect();
        assert!(refusal(&format!("permit {text}")).starts_with("policy file p.dw will not load: "));
    }
}
