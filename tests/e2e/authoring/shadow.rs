//! Shadow rules and shadow runs log what they would refuse, and stop nothing but hard denies.

use crate::harness::{BASH_AGENT, NO_DELETES, NO_ENV, SECRET, Sink, TestBox};

#[test]
fn a_shadow_rule_is_logged_and_stops_nothing_and_the_others_hold() {
    let test_box = TestBox::new();
    let broken = r#"@id("broken") @shadow forbid (principal, action == Box::Action::"shell:exec", resource)
        when { context.input.program == "ls" && context.input.arg_count + 9223372036854775807 > 0 };"#;
    test_box.also(&["@shadow", NO_DELETES, broken]);
    let output = test_box.agent("bash -c 'rm scratch.txt; ls README.md; cat .env'");
    output
        .says("SHADOW: these rules are logged and stop nothing: no_deletes, broken")
        .prints("README.md")
        .never_shows(SECRET);
    output.says("SHADOW: would have refused 2 operations").says("bulkhead: refused 1 operation");
    assert!(!test_box.has("project/scratch.txt"));
    assert_eq!(
        test_box.logged_as("shadowed"),
        ["permit ~/project/scratch.txt no_deletes", "permit ls broken"]
    );
    test_box
        .policy_tool("explain", &["--find", "no_deletes"])
        .prints("verdict: shadow (no_deletes)")
        .prints("It passed, in shadow mode.");
}

#[test]
fn a_shadow_run_passes_what_the_policy_refuses_and_keeps_every_hard_deny() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    test_box
        .config(&format!("{BASH_AGENT}[files]\nroots = ['rules']\n{}", sink.hosts(&["a.test"])))
        .write("rules/policy.dw", NO_ENV);
    test_box
        .write(
            "box.toml",
            &test_box.read("box.toml").replace("\"policy.dw\"", "\"rules/policy.dw\""),
        )
        .write("private", "private");
    let script = format!(
        "cat .env; curl -s a.test/passes; echo >>../rules/policy.dw; cat ../private; curl -s --noproxy '' 127.0.0.1:{}/floor",
        sink.port
    );
    let output = test_box.shadow(&script);
    output
        .says("SHADOW MODE: THE POLICY STOPS NOTHING")
        .prints(SECRET)
        .says("SHADOW: would have refused")
        .says("bulkhead policy learn --config box.toml");
    assert!(!output.stdout.contains("private") && test_box.read("rules/policy.dw") == NO_ENV);
    assert_eq!((sink.received("/passes").len(), sink.received("/floor").len()), (1, 0));
    let shadowed = test_box.logged_as("shadowed");
    for line in ["permit ~/project/.env no_env", "permit a.test:80/passes <default-deny>"] {
        assert!(shadowed.contains(&line.into()), "{shadowed:#?}");
    }
    test_box.shell("cat .env").never_shows(SECRET).never_shows("SHADOW");
}

#[test]
fn a_shadow_run_stays_one_after_a_restart_and_cannot_be_asked_of_a_running_box() {
    let test_box = TestBox::new();
    let running = test_box.start();
    test_box.shadow("cat .env").exits(1).says("--shadow is for a whole run").never_shows(SECRET);
    running.finish().ok();

    let mut running = crate::harness::Running::start(
        &mut test_box.command("shell", &["--shadow", "-c", "echo up; read; cat .env"]),
    );
    running.expect("up");
    test_box.restart("decider", rustix::process::Signal::KILL);
    test_box.policy_tool("reload", &[]).ok();
    running.send("\n");
    running.finish().prints(SECRET);
}
