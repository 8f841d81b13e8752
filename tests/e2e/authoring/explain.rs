//! `bulkhead policy explain` says why a request got its verdict, and which rule would allow it.

use super::{awkward_name, example};
use crate::harness::{EXEC, NO_ENV, READ, SECRET, Sink, TestBox, forbid_program};
use crate::recipes::{repository, test_box};

#[test]
fn it_names_the_read_that_closed_the_network_also_in_a_later_run() {
    let sink = Sink::start();
    let test_box = test_box(example("offline-after-sensitive"), &sink.hosts(&["other.test"]));
    test_box
        .shell("cat README.md; curl -s other.test; cat customers/2026/list.csv; cat scratch.txt")
        .ok();
    test_box.shell("curl -s other.test; cat README.md").says("[policy: offline_after_sensitive]");
    let output = test_box.policy_tool("explain", &[]);
    output
        .prints("connect other.test:80\nverdict: deny (offline_after_sensitive)")
        .prints("permit network (policy.dw:18) matches");
    output
        .prints("read ~/project/customers/2026/list.csv (allowed, by shell)")
        .never_shows("README")
        .never_shows("The journal lacks");
    test_box
        .policy_tool("explain", &["--find", "GET other.test"])
        .prints("verdict: permit (network)")
        .prints("since its last reset there was no fs:read::allowed");
    test_box
        .policy_tool("explain", &["GET", "third.test"])
        .prints("verdict: deny")
        .prints("customers/2026/list.csv");
}

#[test]
fn it_names_the_git_add_that_blocked_the_push() {
    let test_box = repository(super::TESTS_BEFORE_PUSH);
    test_box.shell("git push").exits(126);
    test_box
        .policy_tool("explain", &[])
        .prints("the last 15m had no shell:spawn::response{")
        .prints("input.command: \"make test\"");
    test_box.shell("make test; git add README.md; git status; git push").exits(126);
    let output = test_box.policy_tool("explain", &[]);
    let (found, later) = output.ok().split_once("but since then:").unwrap();
    assert!(found.contains("run make test (response, status 0, by shell)"), "{found}");
    assert!(
        later.contains("run git add README.md (response, status 0, by shell)")
            && !later.contains("git status"),
        "{later}"
    );
    test_box
        .policy_tool("explain", &["--at", "2001-01-01T00:00:00Z"])
        .exits(1)
        .says("no denial is recorded");
}

#[test]
fn it_says_how_much_of_a_budget_is_left_and_spends_none() {
    let sink = Sink::start();
    let test_box = test_box(
        &[example("spending-cap"), example("write-budget")].concat(),
        &sink.hosts(&["pay.example.com"]),
    );
    test_box.shell("for n in 1 2 3; do echo >f$n; curl -sd amount=30 pay.example.com; done").ok();
    for _ in 0..2 {
        let output =
            test_box.policy_tool("explain", &["POST pay.example.com with fields.amount=2500"]);
        output
            .prints("verdict: deny (daily_spend)")
            .prints("budget: 9000 of 10000 used, 1000 left; this request asks for 2500");
        test_box
            .policy_tool("explain", &["write", "f4"])
            .prints("verdict: permit")
            .prints("budget: 3 of 60 used, 57 left");
    }
}

#[test]
fn the_rule_that_it_offers_allows_that_request_and_no_other() {
    let test_box = TestBox::new();
    let offered = |test_box: &TestBox| {
        let output = test_box.policy_tool("explain", &[]);
        output.is_plain_text().ok().rsplit_once(":\n").unwrap().1.to_owned()
    };
    test_box.policy(&[READ, EXEC, NO_ENV]);
    let name = awkward_name();
    let write = format!("echo x >'{name}'");
    test_box.shell(&write).exits(1);
    test_box.policy(&[READ, EXEC, NO_ENV, &offered(&test_box)]);
    test_box.shell(&format!("{write}; echo x >other")).exits(1);
    assert!(test_box.has(&format!("project/{name}")) && !test_box.has("project/other"));

    test_box.write("project/sub/.env", "other").shell("cat .env").exits(1);
    let amended = format!("{}{};", NO_ENV.trim_end_matches(';'), offered(&test_box));
    test_box
        .policy(&[READ, EXEC, &amended])
        .shell("cat .env sub/.env")
        .prints(SECRET)
        .never_shows("other")
        .exits(1);
    test_box
        .policy_tool("explain", &["--find", "project_re"])
        .prints("verdict: permit (project_read)");

    let no_rm = forbid_program("rm");
    test_box.also(&[&no_rm]).shell("rm scratch.txt").exits(126);
    let amended = format!("{}{};", no_rm.trim_end().trim_end_matches(';'), offered(&test_box));
    test_box.also(&[&amended]).shell("rm scratch.txt; rm README.md").exits(126);
    test_box.shell("rm READ*").exits(126);
    assert!(!test_box.has("project/scratch.txt") && test_box.has("project/README.md"));
    test_box.policy_tool("explain", &[]).prints("verdict: deny").never_shows("unless");
}

#[test]
fn a_hard_deny_gets_no_rule_and_the_journal_keeps_no_secret_and_names_a_damaged_line() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    test_box.policy_tool("explain", &[]).exits(1).says("has recorded no run");
    test_box
        .also(&[r#"permit (principal, action == Box::Action::"net:connect", resource);"#])
        .write("project/token", SECRET);
    test_box.shell(&format!(r#"t=$(cat token); ls "$t"; git "$t"; python3 -c "'$t'"; curl -s --noproxy '' 127.0.0.1:{}"#, sink.port));
    test_box
        .policy_tool("explain", &[])
        .prints("which no rule lifts")
        .never_shows("To allow it")
        .ok();

    let path = "state/private/history/journal.000001.jsonl";
    let journal = test_box.read(path);
    assert!(journal.contains("<redacted>") && !journal.contains(SECRET), "{journal}");
    test_box.write(path, &format!("{journal}[1,{{\"turn\":")).policy_tool("explain", &[]).ok();
    test_box.shell("cat .env").exits(1);
    test_box.policy_tool("explain", &[]).prints("verdict: deny (no_env)");
    test_box.write(path, &journal.replacen("\n[", "\n?[", 1));
    for verb in ["explain", "replay", "learn"] {
        test_box
            .policy_tool(verb, &[])
            .exits(1)
            .says("line 2 of the journal")
            .says("journal.000001.jsonl is damaged");
    }
    test_box.shell("cat README.md").ok();
}
