//! `bulkhead policy test` runs scenarios, and gives the verdicts that a real box would.

use crate::harness::{BASH_AGENT, Output, Running, Sink, TestBox, binary};

fn test(test_box: &TestBox, scenarios: &str) -> Output {
    test_box.write("a.scenarios", scenarios).policy_tool("test", &[])
}

macro_rules! examples {
    ($($folder:literal: $($name:literal),*;)*) => {
        [$($((concat!($folder, "/", $name), include_str!(concat!("../../../examples/", $folder, "/", $name)))),*),*]
    };
}

#[test]
fn every_recipe_passes_its_scenarios_and_its_check_and_is_in_the_manual() {
    let files = examples! {
        "git-credential": "box.toml", "policy.dw", "policy.scenarios";
        "recipes": "box.toml", "base.dw", "base.scenarios",
            "ask-before-push.dw", "ask-before-push.scenarios",
            "ask-for-new-hosts.dw", "ask-for-new-hosts.scenarios",
            "no-secrets-out.dw", "no-secrets-out.scenarios",
            "offline-after-sensitive.dw", "offline-after-sensitive.scenarios",
            "protected-git-hooks.dw", "protected-git-hooks.scenarios",
            "read-only-api.dw", "read-only-api.scenarios",
            "spending-cap.dw", "spending-cap.scenarios",
            "tests-before-push.dw", "tests-before-push.scenarios",
            "token-budget.dw", "token-budget.scenarios",
            "write-budget.dw", "write-budget.scenarios";
    };
    let test_box = TestBox::native();
    test_box.outside("rm -r ../project").ok();
    let policy =
        |args: &[&str]| Running::start(test_box.host(binary()).arg("policy").args(args)).finish();
    for (path, text) in files {
        test_box.write(&format!("examples/{path}"), text);
    }
    policy(&["test", "--strict", "examples"]).prints(" 0 failed; 24 of 24 rules reached").ok();
    for (path, text) in files.into_iter().filter(|(path, _)| path.ends_with(".dw")) {
        let config = format!("examples/{}/box.toml", path.split('/').next().unwrap());
        policy(&["check", "--strict", "--config", &config, &format!("examples/{path}")]).ok();
        let is_shown =
            include_str!("../../../docs/recipes.md").contains(&text[text.find("@id").unwrap()..]);
        assert!(is_shown || !path.starts_with("recipes/"), "docs/recipes.md differs from {path}");
    }
}

#[test]
fn a_failure_names_its_line_and_its_reason_and_a_rule_that_decided_nothing_is_reported() {
    let test_box = TestBox::native();
    let output = test(
        &test_box,
        "\u{feff}scenario the agent's files\r\n  read 'a b é'\r\n  read .env # no\r\nscenario other\r\n  run ls => permit shell_commands\r\n",
    );
    output.exits(1).prints("FAILED a.scenarios:3: the agent's files\n  read .env\n  expected: permit\n  got:      deny no_env\n");
    output
        .prints("forbid no_env (policy.dw:")
        .prints("no scenario reached programs (policy.dw:7)\n");
    output.prints("1 scenario passed, 1 failed; 3 of 5 rules reached");

    test(&test_box, "scenario a\nread .env => deny no_env").ok();
    test_box.policy_tool("test", &["--strict"]).exits(1);
    test(&test_box, "scenario a\nread .env => deny project_read").exits(1).prints("FAILED");
}

#[test]
fn every_kind_of_request_reaches_its_rules_and_no_history_passes_between_scenarios() {
    let test_box = TestBox::native();
    test_box.config(&format!("{BASH_AGENT}[mcp.bank]\ntype = 'stdio'\ncommand = ['absent']\n")).also(&[r#"
        @id("calls") permit (principal, action == Box::Action::"mcp:call", resource);
        @id("sum") forbid (principal, action == bank::Action::"pay", resource)
        when temporal { sum_within(a, 1h, bank::Action::"pay"::allowed{ input.amount: a }) + context.input.amount > 10 };
        @id("no_pip") @shadow forbid (principal, action == Box::Action::"python:run", resource)
        when { context.input has module && context.input.module == "pip" };
        @id("agent") forbid (principal, action == Box::Action::"fs:delete", resource) when { context.input.caller == "agent" };"#]);
    let scenario = r#"scenario all
        2 times call bank pay '{"amount": 5}'
        call bank pay '{"amount": 1}' => deny sum
        mcp bank resources/read file:///a => permit calls
        python -m pip install a => shadow no_pip
        python a.py => permit no-permit-needed
        delete a with caller=agent => deny agent
        run echo with love
        move .env b => deny no_env
        read ../elsewhere => deny default-deny
    "#;
    test(&test_box, &scenario.repeat(2)).prints("2 scenarios passed").ok();
}

#[test]
fn a_damaged_file_names_its_line_and_the_fix() {
    let test_box = TestBox::native();
    for (line, fix) in [
        ("raed a", "did you mean `read`?"),
        ("read a b", "takes one path"),
        ("read 'a", "a quote is not closed"),
        ("read a => denny", "did you mean `deny`?"),
        ("read a =>", "a verdict must follow"),
        ("run ls -> deny", "write `=>`"),
        ("run ls =>deny", "write `=>`"),
        ("run ls deny no_env", "write `=>`"),
        ("run make with status 2", "NAME=VALUE"),
        ("read a\rread b", "carriage return"),
        ("GET a.test with findings=card_numer", "did you mean `card_number`?"),
        ("read a => deny no_evn", "did you mean `no_env`?"),
        ("run ls with staus=1", "did you mean `status`?"),
        ("run ls with status=ok", "a whole number"),
        ("read a with status=1", "means nothing for `read`"),
        ("wait a while", "such as 16m"),
        ("0 times read a", "a number from 1"),
        ("GET ftp://a", "not a host or a URL"),
        ("POST a.test with fields.amount=1", "no `[fields.amount]`"),
        ("call bank pay", "no `[mcp.bank]`"),
        ("policy other.dw", "before the first scenario"),
        ("scenario empty", "no request to test"),
    ] {
        test(&test_box, &format!("scenario a\nread a\n{line}\n"))
            .exits(1)
            .says("a.scenarios:3: ")
            .says(fix);
    }
    test(&test_box, "read a").exits(1).says("a.scenarios:1: this is outside any scenario");
    std::fs::write(test_box.at("a.scenarios"), b"scenario a\nread \xff\n").unwrap();
    test_box.policy_tool("test", &[]).exits(1).says("a.scenarios:2: this line is not UTF-8");
}

#[test]
fn a_scenario_has_the_verdicts_of_a_real_box_on_seeded_work() {
    let test_box = TestBox::new();
    test_box.also(&[r#"
        forbid (principal, action == Box::Action::"fs:write", resource) when { context.input.path == "~/project/a" }
        when temporal { count_within(1h, Box::Action::"fs:write"::allowed{ input.path: "~/project/a" }) >= 6 };
        forbid (principal, action == Box::Action::"fs:write", resource) when { context.input.path == "~/project/b" }
        unless temporal {
          !Box::Action::"fs:read"::allowed{ input.path: "~/project/a", input.operation: Box::FsReadOperation::"read_content" }
          since within 1h Box::Action::"shell:exec"::response{ input.program: "ls", output.status: 0 } };
        forbid (principal, action == Box::Action::"shell:exec", resource) when { context.input.program == "ls" }
        when temporal { count_within(1h, Box::Action::"fs:write"::denied{ input.path: "~/project/b" }) > 9 };"#]);
    test_box.write("project/a", "").write("project/b", "");
    let steps = [
        ("true >>a", "write a"),
        ("true >>b", "write b"),
        ("true <a", "read a"),
        ("ls /dev/null", "run ls /dev/null"),
    ];
    let mut random = fastrand::Rng::with_seed(10);
    let work: Vec<_> = (0..120).map(|_| random.choice(steps).unwrap()).collect();
    let script: String = work
        .iter()
        .map(|(line, _)| format!("if ({line}) >/dev/null; then echo permit; else echo deny; fi\n"))
        .collect();
    let output = test_box.shell(&script);
    let lines: Vec<_> = work
        .iter()
        .zip(output.ok().lines())
        .map(|((_, step), verdict)| format!("{step} => {verdict}"))
        .collect();
    assert_eq!(lines.len(), work.len());
    for step in ["write a", "write b", "run ls /dev/null"] {
        assert!(
            ["permit", "deny"].iter().all(|it| lines.contains(&format!("{step} => {it}"))),
            "{lines:#?}"
        );
    }
    test(&test_box, &format!("scenario real\n{}", lines.join("\n")))
        .prints("1 scenario passed")
        .ok();
}

#[test]
fn the_search_for_files_passes_over_a_pipe_and_a_link_to_a_folder() {
    let test_box = TestBox::new();
    test_box.outside("mkfifo pipe.scenarios && ln -s .. up").ok();
    test(&test_box, "scenario a\nread README.md").prints("1 scenario passed").ok();
}

#[test]
fn ip4_and_ip6_reach_rules_and_history_in_each_form_of_an_address() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    test_box.config(&format!("{BASH_AGENT}{}", sink.hosts(&["a.test"]))).also(&[r#"
        permit (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource);
        @id("four") forbid (principal, action == Box::Action::"net:connect", resource)
        when { context.input has ip4 && (context.input.ip4 like "192.0.2.*" || context.input.ip4 like "0.*") };
        @id("six") forbid (principal, action == Box::Action::"net:connect", resource)
        when { context.input has ip6 && context.input.ip6 == "2001:db8::a" };
        @id("once") forbid (principal, action == Box::Action::"net:connect", resource)
        when { context.input has ip && !(context.input has ip6) }
        when temporal { formerly within 1h Box::Action::"net:connect"::allowed{ input.ip4: "127.0.0.1" } };"#]);
    let scenario = "scenario addresses
        connect a.test with ip4=192.0.2.1 => deny four
        connect a.test with ip=::ffff:192.0.2.1 => deny four
        connect a.test with ip=::192.0.2.1 => deny four
        connect a.test with ip=::ffff:0:c000:201 => deny four
        connect a.test with ip=64:ff9b::c000:201 => deny four
        connect a.test with ip=2002:c000:201::1 => deny four
        connect a.test with ip=2001:0:1:2:3:4:3fff:fdfe => deny four
        connect a.test with ip6=2001:DB8:0:0:0:0:0:A => deny six
        connect a.test with ip=2001:db8::c000:201
        connect a.test with ip=::1
        connect a.test with ip=::
        connect a.test with ip=198.51.100.1";
    test_box.shell("curl -s a.test/one; curl -s a.test/two").prints("[policy: once]");
    assert_eq!([sink.received("/one").len(), sink.received("/two").len()], [1, 0]);
    test(&test_box, scenario).prints("1 scenario passed").ok();
    test_box
        .policy_tool("explain", &["connect", "a.test", "with", "ip4=192.0.2.1"])
        .prints("verdict: deny (four");
}
