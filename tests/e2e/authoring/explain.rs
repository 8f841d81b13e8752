use super::{awkward_name, example};
use crate::harness::{EXEC, NO_ENV, READ, SECRET, Sink, TestBox, forbid_program};
use crate::recipes::{repository, site};

#[test]
fn it_names_the_read_that_closed_the_network_also_in_a_later_run() {
    let sink = Sink::start();
    let site = site(example("offline-after-sensitive"), &sink.hosts(&["other.test"]));
    site.shell("cat README.md; curl -s other.test; cat customers/2026/list.csv; cat scratch.txt")
        .ok();
    site.shell("curl -s other.test; cat README.md").says("[policy: offline_after_sensitive]");
    let ran = site.study("explain", &[]);
    ran.prints("connect other.test:80\nverdict: deny (offline_after_sensitive)")
        .prints("permit network (policy.dw:18) matches");
    ran.prints("read ~/project/customers/2026/list.csv (allowed, by shell)")
        .never_shows("README")
        .never_shows("The journal lacks");
    site.study("explain", &["--find", "GET other.test"])
        .prints("verdict: permit (network)")
        .prints("since its last reset there was no fs:read::allowed");
    site.study("explain", &["GET", "third.test"])
        .prints("verdict: deny")
        .prints("customers/2026/list.csv");
}

#[test]
fn it_names_the_git_add_that_blocked_the_push() {
    let site = repository(example("tests-before-push"));
    site.shell("git push").exits(126);
    site.study("explain", &[])
        .prints("the last 15m had no shell:spawn::response{")
        .prints("input.command: \"make test\"");
    site.shell("make test; git add README.md; git status; git push").exits(126);
    let ran = site.study("explain", &[]);
    let (found, later) = ran.ok().split_once("but since then:").unwrap();
    assert!(found.contains("run make test (response, status 0, by shell)"), "{found}");
    assert!(
        later.contains("run git add README.md (response, status 0, by shell)")
            && !later.contains("git status"),
        "{later}"
    );
    site.study("explain", &["--at", "2001-01-01T00:00:00Z"]).exits(1).says("no denial is recorded");
}

#[test]
fn it_says_how_much_of_a_budget_is_left_and_spends_none() {
    let sink = Sink::start();
    let site = site(
        &[example("spending-cap"), example("write-budget")].concat(),
        &sink.hosts(&["pay.example.com"]),
    );
    site.shell("for n in 1 2 3; do echo >f$n; curl -sd amount=30 pay.example.com; done").ok();
    for _ in 0..2 {
        let ran = site.study("explain", &["POST pay.example.com with fields.amount=2500"]);
        ran.prints("verdict: deny (daily_spend)")
            .prints("budget: 9000 of 10000 used, 1000 left; this request asks for 2500");
        site.study("explain", &["write", "f4"])
            .prints("verdict: permit")
            .prints("budget: 3 of 60 used, 57 left");
    }
}

#[test]
fn the_rule_that_it_offers_allows_that_request_and_no_other() {
    let site = TestBox::new();
    let offered = |site: &TestBox| {
        let ran = site.study("explain", &[]);
        ran.is_plain_text().ok().rsplit_once(":\n").unwrap().1.to_owned()
    };
    site.policy(&[READ, EXEC, NO_ENV]);
    let name = awkward_name();
    let write = format!("echo x >'{name}'");
    site.shell(&write).exits(1);
    site.policy(&[READ, EXEC, NO_ENV, &offered(&site)]);
    site.shell(&format!("{write}; echo x >other")).exits(1);
    assert!(site.has(&format!("project/{name}")) && !site.has("project/other"));

    site.write("project/sub/.env", "other").shell("cat .env").exits(1);
    let amended = format!("{}{};", NO_ENV.trim_end_matches(';'), offered(&site));
    site.policy(&[READ, EXEC, &amended])
        .shell("cat .env sub/.env")
        .prints(SECRET)
        .never_shows("other")
        .exits(1);
    site.study("explain", &["--find", "project_re"]).prints("verdict: permit (project_read)");

    let no_rm = forbid_program("rm");
    site.also(&[&no_rm]).shell("rm scratch.txt").exits(126);
    let amended = format!("{}{};", no_rm.trim_end().trim_end_matches(';'), offered(&site));
    site.also(&[&amended]).shell("rm scratch.txt; rm README.md").exits(126);
    site.shell("rm READ*").exits(126);
    assert!(!site.has("project/scratch.txt") && site.has("project/README.md"));
    site.study("explain", &[]).prints("verdict: deny").never_shows("unless");
}

#[test]
fn a_floor_gets_no_rule_and_the_journal_keeps_no_secret_and_names_a_damaged_line() {
    let (site, sink) = (TestBox::new(), Sink::start());
    site.study("explain", &[]).exits(1).says("has recorded no run");
    site.also(&[r#"permit (principal, action == Box::Action::"net:connect", resource);"#])
        .write("project/token", SECRET);
    site.shell(&format!(r#"t=$(cat token); ls "$t"; git "$t"; python3 -c "'$t'"; curl -s --noproxy '' 127.0.0.1:{}"#, sink.port));
    site.study("explain", &[]).prints("which no rule lifts").never_shows("To allow it").ok();

    let path = "state/private/history/journal.000001.jsonl";
    let journal = site.read(path);
    assert!(journal.contains("<redacted>") && !journal.contains(SECRET), "{journal}");
    site.write(path, &format!("{journal}[1,{{\"turn\":")).study("explain", &[]).ok();
    site.shell("cat .env").exits(1);
    site.study("explain", &[]).prints("verdict: deny (no_env)");
    site.write(path, &journal.replacen("\n[", "\n?[", 1));
    for verb in ["explain", "replay", "learn"] {
        site.study(verb, &[])
            .exits(1)
            .says("line 2 of the journal")
            .says("journal.000001.jsonl is damaged");
    }
    site.shell("cat README.md").ok();
}
