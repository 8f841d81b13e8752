//! `bulkhead policy learn` turns a shadow run into a policy that permits that work and little else.

use super::awkward_name;
use crate::harness::{BASH_AGENT, EXEC, NO_ENV, READ, SECRET, Sink, TestBox};

const WORK: &str = "set -e; curl -s deps.test/tide.h >src/tide.h; sed -i s/Tides/Waves/ README.md; make -s; make -s test
    git add -A; git commit -qm Work; make -s clean";
const MAKEFILE: &str = "build/tide: src/tide.c\n\tmkdir -p build && cc -o $@ $<\ntest: build/tide\n\tbuild/tide\nclean:\n\trm -r build\n";

#[test]
fn a_build_a_test_and_a_commit_give_a_short_policy_that_permits_them_and_little_else() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    test_box
        .config(&format!("{BASH_AGENT}{}", sink.hosts(&["deps.test", "other.test"])))
        .policy(&[NO_ENV]);
    test_box
        .write("project/Makefile", MAKEFILE)
        .write("project/src/tide.c", "int main(void) { return 0; }\n");
    test_box
        .write("project/.gitignore", ".env\nbuild\nprivate\n")
        .write("project/private/plan.txt", SECRET);
    test_box
        .outside("git init -q; git config user.name test; git config user.email test@example.com")
        .ok();
    test_box.policy_tool("learn", &[]).exits(1).says("has recorded no run");
    test_box.shadow(WORK).ok();

    let learned = test_box.policy_tool("learn", &[]);
    let policy = learned.never_shows("would still refuse").ok();
    let rules = policy.matches("@id(").count();
    assert!(
        rules <= 25 && policy.matches("@description(").count() == rules && policy.contains(NO_ENV),
        "{policy}"
    );
    assert!(!policy.contains("/objects") && !policy.contains("tide.c"), "{policy}");
    test_box.policy(&[policy]).policy_tool("check", &[]).ok();

    test_box.outside("git update-ref -d HEAD; echo Tides >README.md; echo >>src/tide.c").ok();
    test_box.shell(WORK).never_shows("denied").ok();
    assert!(!test_box.decisions().iter().any(|line| line.starts_with("deny")), "{policy}");
    assert_eq!(test_box.outside("git log --format=%s").ok(), "Work\n");

    let output = test_box.shell("curl -s other.test/other; curl -sd x deps.test/post; sed -n p private/plan.txt .env; echo >private/new; git push");
    output.never_shows(SECRET).exits(126);
    assert!(
        sink.received("/other").is_empty()
            && sink.received("/post").is_empty()
            && !test_box.has("project/private/new")
    );
}

#[test]
fn what_a_forbid_refuses_is_not_learned_and_an_agents_names_stay_text() {
    let test_box = TestBox::new();
    let name = awkward_name();
    let capped = r#"@id("capped") permit (principal, action == Box::Action::"fs:delete", resource)
        when temporal { count_within(1h, Box::Action::"fs:delete"::allowed{}) < 1 };"#;
    test_box.policy(&[
        "// Gone with its rule.",
        READ,
        "// Stays.",
        NO_ENV,
        capped,
        super::ASK_BEFORE_PUSH,
    ]);
    test_box
        .shadow(&format!(
            "cat .env; mkdir '{name}'; echo x >'{name}/a'; rm scratch.txt README.md; git push"
        ))
        .is_plain_text();
    let learned = test_box.policy_tool("learn", &[]);
    learned
        .is_plain_text()
        .says("no_env would still refuse 1 operation, such as: read ~/project/.env");
    learned
        .prints("// Stays.")
        .never_shows("Gone")
        .never_shows("learned_read")
        .never_shows("learned_delete")
        .prints("learned_git");

    test_box.policy(&[learned.ok()]).outside("rm -r ./*").ok();
    let other = name.replace('*', "x");
    test_box
        .shell(&format!("cat .env; mkdir '{name}' '{other}' plain; echo y >'{name}/b'"))
        .never_shows(SECRET);
    assert!(
        test_box.has(&format!("project/{name}/b"))
            && !test_box.has(&format!("project/{other}"))
            && !test_box.has("project/plain")
    );
}

#[test]
fn missing_prints_only_what_the_policy_lacks_from_the_last_run_or_from_all() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    test_box
        .config(&format!("{BASH_AGENT}{}", sink.hosts(&["a.test", "b.test"])))
        .policy(&[READ, EXEC]);
    test_box.shell("true").ok();
    test_box.policy_tool("learn", &[]).exits(1).says("no shadow run");
    test_box.shadow("curl -s a.test").ok();
    test_box.shadow("cat README.md; curl -s b.test").ok();
    test_box
        .policy_tool("learn", &["--missing"])
        .prints("b.test")
        .never_shows("a.test")
        .never_shows("fs:read")
        .never_shows("cat");
    let all = test_box.policy_tool("learn", &["--missing", "--all-runs"]);
    assert_eq!(
        test_box.policy(&[READ, EXEC, all.ok()]).shell("curl -s a.test b.test").ok(),
        "okok"
    );
}

#[test]
fn neither_a_removed_file_nor_a_hidden_subcommand_nor_a_limit_gives_more_than_was_used() {
    let test_box = TestBox::new();
    let narrow = r#"@id("narrow") permit (principal, action == Box::Action::"fs:read", resource)
        when { context.input.path like "~/project/logs/*" }
        when temporal { formerly within 1h Box::Action::"shell:exec"::allowed{} }
        unless temporal { formerly within 1h Box::Action::"fs:delete"::allowed{} };"#;
    test_box
        .policy(&[narrow])
        .write("project/customers/list", SECRET)
        .write("project/customReport", "")
        .write("project/logs/a", "");
    test_box
        .write("project/verb", "Zq81Xk")
        .shadow("cat customReport; rm customReport; cat logs/a; git version; git \"$(cat verb)\"");
    let learned = test_box.policy_tool("learn", &[]);
    learned
        .says("so narrow limits nothing that a learned permit also covers")
        .says("would still refuse");
    assert_eq!(learned.ok().matches("project/logs/").count(), 1, "{}", learned.stdout);
    let output =
        test_box.policy(&[learned.ok()]).shell("cat customers/list; git version; git init");
    output.never_shows(SECRET).prints("git version").exits(126);
}
