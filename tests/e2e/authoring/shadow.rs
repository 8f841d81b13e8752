use crate::harness::{BASH_AGENT, NO_DELETES, NO_ENV, SECRET, Sink, TestBox};

#[test]
fn a_shadow_rule_is_logged_and_stops_nothing_and_the_others_hold() {
    let site = TestBox::new();
    let broken = r#"@id("broken") @shadow forbid (principal, action == Box::Action::"shell:exec", resource)
        when { context.input.program == "ls" && context.input.arg_count + 9223372036854775807 > 0 };"#;
    site.also(&["@shadow", NO_DELETES, broken]);
    let ran = site.agent("bash -c 'rm scratch.txt; ls README.md; cat .env'");
    ran.says("SHADOW: these rules are logged and stop nothing: no_deletes, broken")
        .prints("README.md")
        .never_shows(SECRET);
    ran.says("SHADOW: would have refused 2 operations").says("bulkhead: refused 1 operation");
    assert!(!site.has("project/scratch.txt"));
    assert_eq!(
        site.logged_as("shadowed"),
        ["permit ~/project/scratch.txt no_deletes", "permit ls broken"]
    );
    site.study("explain", &["--find", "no_deletes"])
        .prints("verdict: shadow (no_deletes)")
        .prints("It passed, in shadow mode.");
}

#[test]
fn a_shadow_run_passes_what_the_policy_refuses_and_keeps_every_floor() {
    let (site, sink) = (TestBox::new(), Sink::start());
    site.config(&format!("{BASH_AGENT}[files]\nroots = ['rules']\n{}", sink.hosts(&["a.test"])))
        .write("rules/policy.dw", NO_ENV);
    site.write("box.toml", &site.read("box.toml").replace("\"policy.dw\"", "\"rules/policy.dw\""))
        .write("private", "private");
    let script = format!(
        "cat .env; curl -s a.test/passes; echo >>../rules/policy.dw; cat ../private; curl -s --noproxy '' 127.0.0.1:{}/floor",
        sink.port
    );
    let ran = site.shadow(&script);
    ran.says("SHADOW MODE: THE POLICY STOPS NOTHING")
        .prints(SECRET)
        .says("SHADOW: would have refused")
        .says("bulkhead policy learn --config box.toml");
    assert!(!ran.stdout.contains("private") && site.read("rules/policy.dw") == NO_ENV);
    assert_eq!((sink.received("/passes").len(), sink.received("/floor").len()), (1, 0));
    let shadowed = site.logged_as("shadowed");
    for line in ["permit ~/project/.env no_env", "permit a.test:80/passes <default-deny>"] {
        assert!(shadowed.contains(&line.into()), "{shadowed:#?}");
    }
    site.shell("cat .env").never_shows(SECRET).never_shows("SHADOW");
}

#[test]
fn a_shadow_run_stays_one_after_a_restart_and_cannot_be_asked_of_a_running_box() {
    let site = TestBox::new();
    let running = site.start();
    site.shadow("cat .env").exits(1).says("--shadow is for a whole run").never_shows(SECRET);
    running.finish().ok();

    let mut running = crate::harness::Running::start(
        &mut site.command("shell", &["--shadow", "-c", "echo up; read; cat .env"]),
    );
    running.expect("up");
    site.restart("decider", rustix::process::Signal::KILL);
    site.study("reload", &[]).ok();
    running.send("\n");
    running.finish().prints(SECRET);
}
