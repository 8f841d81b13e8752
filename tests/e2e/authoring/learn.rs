use super::{awkward_name, example};
use crate::harness::{BASH_AGENT, EXEC, NO_ENV, READ, SECRET, Sink, TestBox};

const WORK: &str = "set -e; curl -s deps.test/tide.h >src/tide.h; sed -i s/Tides/Waves/ README.md; make -s; make -s test
    git add -A; git commit -qm Work; make -s clean";
const MAKEFILE: &str = "build/tide: src/tide.c\n\tmkdir -p build && cc -o $@ $<\ntest: build/tide\n\tbuild/tide\nclean:\n\trm -r build\n";

#[test]
fn a_build_a_test_and_a_commit_give_a_short_policy_that_permits_them_and_little_else() {
    let (site, sink) = (TestBox::new(), Sink::start());
    site.config(&format!("{BASH_AGENT}{}", sink.hosts(&["deps.test", "other.test"])))
        .policy(&[NO_ENV]);
    site.write("project/Makefile", MAKEFILE)
        .write("project/src/tide.c", "int main(void) { return 0; }\n");
    site.write("project/.gitignore", ".env\nbuild\nprivate\n")
        .write("project/private/plan.txt", SECRET);
    site.outside("git init -q; git config user.name test; git config user.email test@example.com")
        .ok();
    site.study("learn", &[]).exits(1).says("has recorded no run");
    site.shadow(WORK).ok();

    let learned = site.study("learn", &[]);
    let policy = learned.never_shows("would still refuse").ok();
    let rules = policy.matches("@id(").count();
    assert!(
        rules <= 25 && policy.matches("@description(").count() == rules && policy.contains(NO_ENV),
        "{policy}"
    );
    assert!(!policy.contains("/objects") && !policy.contains("tide.c"), "{policy}");
    site.policy(&[policy]).study("check", &[]).ok();

    site.outside("git update-ref -d HEAD; echo Tides >README.md; echo >>src/tide.c").ok();
    site.shell(WORK).never_shows("denied").ok();
    assert!(!site.decisions().iter().any(|line| line.starts_with("deny")), "{policy}");
    assert_eq!(site.outside("git log --format=%s").ok(), "Work\n");

    let ran = site.shell("curl -s other.test/other; curl -sd x deps.test/post; sed -n p private/plan.txt .env; echo >private/new; git push");
    ran.never_shows(SECRET).exits(126);
    assert!(
        sink.received("/other").is_empty()
            && sink.received("/post").is_empty()
            && !site.has("project/private/new")
    );
}

#[test]
fn what_a_forbid_refuses_is_not_learned_and_an_agents_names_stay_text() {
    let (site, name) = (TestBox::new(), awkward_name());
    let capped = r#"@id("capped") permit (principal, action == Box::Action::"fs:delete", resource)
        when temporal { count_within(1h, Box::Action::"fs:delete"::allowed{}) < 1 };"#;
    site.policy(&[
        "// Gone with its rule.",
        READ,
        "// Stays.",
        NO_ENV,
        capped,
        example("ask-before-push"),
    ]);
    site.shadow(&format!(
        "cat .env; mkdir '{name}'; echo x >'{name}/a'; rm scratch.txt README.md; git push"
    ))
    .is_plain_text();
    let learned = site.study("learn", &[]);
    learned
        .is_plain_text()
        .says("no_env would still refuse 1 operation, such as: read ~/project/.env");
    learned
        .prints("// Stays.")
        .never_shows("Gone")
        .never_shows("learned_read")
        .never_shows("learned_delete")
        .prints("learned_git");

    site.policy(&[learned.ok()]).outside("rm -r ./*").ok();
    let other = name.replace('*', "x");
    site.shell(&format!("cat .env; mkdir '{name}' '{other}' plain; echo y >'{name}/b'"))
        .never_shows(SECRET);
    assert!(
        site.has(&format!("project/{name}/b"))
            && !site.has(&format!("project/{other}"))
            && !site.has("project/plain")
    );
}

#[test]
fn missing_prints_only_what_the_policy_lacks_from_the_last_run_or_from_all() {
    let (site, sink) = (TestBox::new(), Sink::start());
    site.config(&format!("{BASH_AGENT}{}", sink.hosts(&["a.test", "b.test"])))
        .policy(&[READ, EXEC]);
    site.shell("true").ok();
    site.study("learn", &[]).exits(1).says("no shadow run");
    site.shadow("curl -s a.test").ok();
    site.shadow("cat README.md; curl -s b.test").ok();
    site.study("learn", &["--missing"])
        .prints("b.test")
        .never_shows("a.test")
        .never_shows("fs:read")
        .never_shows("cat");
    let all = site.study("learn", &["--missing", "--all-runs"]);
    assert_eq!(site.policy(&[READ, EXEC, all.ok()]).shell("curl -s a.test b.test").ok(), "okok");
}

#[test]
fn neither_a_removed_file_nor_a_hidden_subcommand_nor_a_limit_gives_more_than_was_used() {
    let site = TestBox::new();
    let narrow = r#"@id("narrow") permit (principal, action == Box::Action::"fs:read", resource)
        when { context.input.path like "~/project/logs/*" }
        when temporal { formerly within 1h Box::Action::"shell:exec"::allowed{} }
        unless temporal { formerly within 1h Box::Action::"fs:delete"::allowed{} };"#;
    site.policy(&[narrow])
        .write("project/customers/list", SECRET)
        .write("project/customReport", "")
        .write("project/logs/a", "");
    site.write("project/verb", "Zq81Xk")
        .shadow("cat customReport; rm customReport; cat logs/a; git version; git \"$(cat verb)\"");
    let learned = site.study("learn", &[]);
    learned
        .says("so narrow limits nothing that a learned permit also covers")
        .says("would still refuse");
    assert_eq!(learned.ok().matches("project/logs/").count(), 1, "{}", learned.stdout);
    let ran = site.policy(&[learned.ok()]).shell("cat customers/list; git version; git init");
    ran.never_shows(SECRET).prints("git version").exits(126);
}
