//! The policy's vocabulary, and history through reloads, crashes and a full disk.

mod past;

use rustix::process::Signal;

use crate::harness::{
    BASH_AGENT, EXEC, Mock, READ, Running, Sink, TestBox, WRITE, binary, eventually,
    forbid_program, processes,
};

const BUDGET: &str = r#"@id("budget") forbid (principal, action == Box::Action::"fs:write", resource)
    when temporal { count_within(30d, Box::Action::"fs:write"::allowed{}) >= 2 };"#;

fn policy_verb(test_box: &TestBox, args: &[&str]) -> crate::harness::Output {
    Running::start(test_box.host(binary()).arg("policy").args(args).args(["--config", "box.toml"]))
        .finish()
}

#[test]
fn a_rule_can_name_any_argument_and_the_caller() {
    let test_box = TestBox::new();
    test_box.also(&[r#"@id("no_force") forbid (principal, action == Box::Action::"shell:exec", resource)
        when { context.input.caller == "shell" && context.input.args.containsAny(["-f", "--force"]) };"#]);
    test_box.shell("rm -v a b scratch.txt --force").exits(126).says("[policy: no_force]");
    assert!(test_box.has("project/scratch.txt"));
    test_box.agent("rm -v a b scratch.txt --force").ok();
    assert!(!test_box.has("project/scratch.txt"));
}

#[test]
fn a_label_covers_files_made_later_and_a_grant_around_them_is_reported() {
    let test_box = TestBox::new();
    let labels = "[labels]\nsecret = ['**/*.key', 'linked/**']\n";
    test_box.write("project/real/file", "hidden").outside("ln -s real linked").ok();
    test_box.config(&format!("{BASH_AGENT}{labels}"));
    test_box.also(&[r#"@id("no_secrets") forbid (principal, action == Box::Action::"fs:read", resource)
        when { context.input.labels.secret && context.input.operation == Box::FsReadOperation::"read_content" };"#]);
    let output = test_box.shell(
        "mkdir new; echo hidden >new/a.key; echo open >new/a.txt; cat new/* linked/file real/file",
    );
    assert_eq!(output.says("[policy: no_secrets]").stdout, "open\n");

    test_box.config(&format!("{BASH_AGENT}filesystem.read = ['project/new']\n{labels}"));
    test_box.shell("true").says("so no rule sees its files labelled secret");
    for (wrong, cause) in [
        ("a-b = ['x']", "a policy could not name it"),
        ("a = ['x[']", "unclosed"),
        ("a = ['../x']", "has `..`"),
    ] {
        test_box
            .config(&format!("{BASH_AGENT}[labels]\n{wrong}\n"))
            .shell("true")
            .exits(1)
            .says(cause)
            .says(&format!("--> box.toml:{}:", test_box.read("box.toml").lines().count()));
    }
}

#[test]
fn a_reload_keeps_history_and_a_bad_file_leaves_the_old_policy() {
    let test_box = TestBox::new();
    policy_verb(&test_box, &["reload"]).exits(1).says("this box is not running");
    let mut running = test_box.also(&[BUDGET]).start();
    assert_eq!(running.ask(": >one; ls one"), "one\n[0]");

    test_box.also(&["// A comment, and a rule above the budget.", &forbid_program("ls"), BUDGET]);
    assert_eq!(running.ask("ls one"), "one\n[0]", "an edit alone changes nothing");
    policy_verb(&test_box, &["reload"]).says("policy reloaded").ok();
    assert_eq!(running.ask("ls one"), "[126]");

    test_box.policy(&["permit (principal, action, resource)"]);
    policy_verb(&test_box, &["reload"])
        .exits(1)
        .says("policy.dw:1:")
        .says("keeps its current policy");
    test_box
        .write("other.dw", EXEC)
        .write("box.toml", &test_box.read("box.toml").replace("policy.dw", "other.dw"));
    policy_verb(&test_box, &["reload"])
        .exits(1)
        .says("does not name the policy file that the box started with");
    assert_eq!(running.ask("ls one"), "[126]");
    running.ask("echo >two; echo >three");
    assert!(test_box.has("project/two") && !test_box.has("project/three"));
}

#[test]
fn a_reload_closes_a_connection_that_it_forbids_and_says_what_needs_a_restart() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    test_box.config(&format!("{BASH_AGENT}{}", sink.hosts(&["a.test", "b.test"])));
    let mut running = test_box.also(&[&Mock::permit("a.test"), &Mock::permit("b.test")]).start();
    for (descriptor, host) in [(5, "a.test"), (6, "b.test")] {
        let head =
            format!(r"PUT http://{host}/ HTTP/1.1\r\nhost: {host}\r\ncontent-length: 9\r\n\r\nx");
        running.ask(&format!("exec {descriptor}<>/dev/tcp/127.0.0.1/${{HTTP_PROXY##*:}}; printf '{head}' >&{descriptor}"));
        eventually("the upload has begun", || {
            sink.received(host).iter().any(|upload| upload.body == b"x")
        });
    }
    let notes = r#"permit (principal, action == Box::Action::"fs:read", resource) when { context.input.path like "~/notes/*" };"#;
    test_box.also(&[&Mock::permit("b.test"), notes]);
    policy_verb(&test_box, &["reload"])
        .says("/notes/, which the box can reach only after a restart")
        .ok();
    running.ask("(trap '' PIPE; printf y >&5; printf y >&6)");
    eventually("one goes on and one is cut", || {
        sink.received("b.test")[0].body == b"xy" && sink.received("a.test")[0].was_cut
    });
    assert_eq!(sink.received("a.test")[0].body, b"x");
}

#[test]
fn the_schemas_are_written_with_the_configs_labels() {
    let test_box = TestBox::new();
    test_box.config(&format!("{BASH_AGENT}[labels]\nsensitive = ['customers/**']\n"));
    policy_verb(&test_box, &["generate-schema", "--output-dir", "new/schema"]).ok();
    assert!(test_box.read("new/schema/actions.cedarschema").contains("sensitive: Bool"));
    assert!(test_box.read("new/schema/events.dwschema").contains("::allowed"));
}

#[test]
fn a_rule_that_errors_denies() {
    let test_box = TestBox::new();
    test_box.also(&[
        r#"@id("overflows") forbid (principal, action == Box::Action::"shell:exec", resource)
        when { 9223372036854775807 + context.input.arg_count < 0 };"#,
    ]);
    assert_eq!(test_box.shell("ls").ok(), "README.md\nscratch.txt\n");
    test_box.shell("rm scratch.txt").exits(126).says("could not be evaluated").says("overflows");
    assert!(test_box.has("project/scratch.txt"));
}

/// `E2E_KILLS` sets how many times the decider is killed.
#[test]
fn no_effect_is_missing_from_history_after_the_decider_is_killed() {
    let kills: u64 = std::env::var("E2E_KILLS").map_or(20, |kills| kills.parse().unwrap());
    // A file can be read only if history has both the permit to write it and an end of that write.
    let witness = |kind: &str| {
        format!(
            r#"@id("{kind}") forbid (principal, action == Box::Action::"fs:read", resource)
            when {{ context.input.operation == Box::FsReadOperation::"read_content" }}
            unless temporal {{ formerly within 1h Box::Action::"fs:write"::{kind}{{ input.path: context.input.path }} }};"#
        )
    };
    let test_box = TestBox::new();
    test_box.policy(&[READ, WRITE, EXEC, &witness("allowed"), &witness("response")]);
    test_box.shell("cat README.md").exits(1).says("[policy: allowed]").says("[policy: response]");

    let mut random = fastrand::Rng::with_seed(6);
    let mut effects = 0;
    for round in 0..kills {
        test_box.outside(&format!("mkdir -p {round}/{{a,b,c}}")).ok();
        let load = format!(
            "for d in a b c; do (n=0; while : >{round}/$d/$((n++)); do [ -e /tmp/stop ] && break; done) & done; echo go; read -r; : >/tmp/stop; wait"
        );
        let mut running = Running::start(&mut test_box.command("run", &["--", &load]));
        running.expect("go");
        let decider = processes::service(running.pid(), "decider");
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..80_000)));
        processes::signal(decider, Signal::KILL);
        // The next decider records more, in the same history.
        eventually("it is back", || test_box.restarts("decider") == Some(1));
        running.finish().ok();
        let check = format!(
            "shopt -s nullglob; n=0; for f in {round}/*/*; do : <$f || exit; ((++n)); done; echo $n"
        );
        effects += test_box.shell(&check).ok().trim().parse::<u64>().unwrap();
    }
    println!("{effects} effects over {kills} kills");
    assert!(effects > kills);
    test_box.bulkhead("log", &["--verify"]).ok();
}

#[test]
fn a_full_disk_denies_says_so_and_destroys_nothing() {
    let test_box = TestBox::new();
    let spent = BUDGET.replace(">= 2", ">= 300");
    test_box
        .also(&[&spent])
        .write("box.toml", &test_box.read("box.toml").replace("\"state\"", "\"disk/state\""));
    // The small disk exists only in namespaces of the test's own.
    let script = r#"mkfifo gate; exec 3<>gate; mkdir disk; mount -t tmpfs -o size=8m none disk
        box() { "$0" shell --config box.toml -c "$1"; }
        box ': >before'
        box ': >ready; read -r; for n in {1..250}; do : >during$n || exit; done' <gate &
        until [ -e project/ready ]; do sleep 0.01; done
        cat /dev/zero >disk/filler 2>/dev/null; echo >&3; wait
        rm disk/filler
        box 'n=0; while : >after$n; do ((n++)); done' 2>last
        "$0" log --config box.toml --verify"#;
    let output = Running::start(
        test_box
            .host("unshare")
            .args(["--map-root-user", "--mount", "bash", "-c", script])
            .arg(binary()),
    )
    .finish();
    output.says("No space left on device").ok();
    assert!(!test_box.has("project/during250"));
    assert!(test_box.read("last").contains("[policy: budget]"), "{}", test_box.read("last"));
    // The write that met the full disk may have been recorded, though it was refused.
    let written = test_box.outside("ls | grep -cE '^(before|ready|during|after)'").stdout;
    assert!(matches!(written.trim(), "299" | "300"), "{written}{}", output.stderr);
}
