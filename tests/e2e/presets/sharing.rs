//! One project in several folders and runs.

use std::io::Read;
use std::net::TcpListener;

use rustix::process::Signal;

use super::init::{append, init};
use super::test_box;
use crate::harness::{Running, Sink, TestBox, WAIT_TIMEOUT, eventually, processes};

const OFFLINE: &str = r#"@id("offline") forbid (principal, action == Box::Action::"net:connect", resource)
    when temporal { formerly within 24h Box::Action::"fs:read"::allowed{ input.labels.customers: true } };"#;

/// A repository with a worktree beside it, labelled customers, and these rules.
pub fn repository(test_box: &TestBox, rules: &str) {
    test_box.write("project/customers/a.csv", "Ada\n").write("project/src/a", "");
    test_box.outside("git init -q; git add customers src README.md; git commit -qm Start; git worktree add -q ../tree").ok();
    let [config, policy] = init(test_box, &[]);
    test_box.write(
        &config,
        &test_box.read(&config).replace("# customers = [\"", "customers = [\"~/project/"),
    );
    append(test_box, &policy, rules);
}

pub const BUDGET: &str = r#"@id("sixty") forbid (principal, action == Box::Action::"http:request", resource)
    when { context.input.host == "shop.test" }
    when temporal { count_within(24h, Box::Action::"http:request"::allowed{ input.host: "shop.test" }) >= 60 };"#;

#[test]
fn rules_grants_and_history_follow_into_subfolders_worktrees_and_renames() {
    for (change, reader, sender) in [
        ("true", "project/customers", "tree"),
        ("true", "tree", "project/src"),
        ("mv ~/project ~/renamed", "renamed", "renamed/src"),
        ("git worktree move ../tree ../moved", "moved", "project"),
    ] {
        let (test_box, sink) = (test_box(), Sink::start());
        repository(&test_box, OFFLINE);
        test_box.here(&["allow", "a.test"]).ok();
        test_box.outside(change).ok();
        let mapped = format!("--map-host=a.test=127.0.0.1:{}", sink.port);
        let run = |folder, script| {
            Running::start(&mut test_box.in_folder(folder, &["shell", &mapped, "-c", script]))
                .finish()
        };
        assert_eq!(run(sender, "curl -s a.test/before").ok(), "ok");
        assert_eq!(run(reader, "cat a.csv 2>/dev/null || cat customers/a.csv").ok(), "Ada\n");
        run(sender, "curl -s a.test/after").says("offline");
        assert_eq!(sink.received("").len(), 1, "{change} {reader}");
    }
}

#[test]
fn a_folder_that_only_claims_to_be_a_worktree_gets_no_grant() {
    let test_box = test_box();
    repository(&test_box, "");
    test_box.here(&["allow", "a.test"]).ok();
    test_box.outside("mkdir ../stranger; cp ../tree/.git ../stranger").ok();
    let list = |folder| {
        Running::start(&mut test_box.in_folder(folder, &["allow", "--list"])).finish().stdout
    };
    assert_eq!([list("tree"), list("stranger")], ["a.test\n", ""]);
}

#[test]
fn three_runs_spend_one_budget_exactly_and_outlive_each_other() {
    let (test_box, sink) = (test_box(), Sink::start());
    repository(&test_box, BUDGET);
    let mapped = [format!("--map-host=shop.test=127.0.0.1:{}", sink.port)];
    let mut runs = ["project", "tree", "project"].map(|folder| test_box.start_in(folder, &mapped));
    test_box.here(&["allow", "shop.test"]).ok();
    let spend = |runs: &mut [Running], count: usize| {
        for (number, run) in runs.iter_mut().enumerate() {
            run.send(format!(
                "curl -sZ 'http://shop.test/{count}-{number}/[1-{count}]' >/dev/null 2>&1\n"
            ));
        }
        runs.iter_mut().for_each(|run| drop(run.expect("[0]\n")));
    };
    spend(&mut runs, 10);
    assert_eq!(sink.received("").len(), 30);
    let logged = || {
        let log = test_box.here(&["log", "--json"]).stdout;
        log.lines().filter(|it| it.contains("http:request") && !it.contains("sixty")).count()
    };
    eventually("the log has them", || logged() == 30);
    assert!(runs[1].ask("pwd").contains("/tree\n"));

    // The first run's decider is the one that made the history.
    let [first, second, third] = runs;
    processes::descendants(first.pid())
        .into_iter()
        .for_each(|pid| processes::signal_if_alive(pid, Signal::KILL));
    drop(first);
    let mut runs = [second, third, test_box.start_in("tree", &mapped)];
    spend(&mut runs, 25);
    assert_eq!(sink.received("").len(), 60);
    for (mut run, status) in runs.into_iter().zip([3, 0, 5]) {
        assert!(run.ask("curl -s shop.test/late").contains("[policy: sixty]"));
        run.send(format!("exit {status}\n"));
        run.finish().exits(status);
    }
    assert_eq!(logged(), 60);
    test_box.here(&["log", "--verify"]).ok();
    assert!(test_box.here(&["policy", "budgets"]).ok().contains("sixty: 60 of 60 "));
    assert!(test_box.here(&["policy", "replay"]).ok().contains("would change 0 of "));
}

#[test]
fn what_one_run_reads_ends_the_connections_of_another() {
    let test_box = test_box();
    repository(&test_box, OFFLINE);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let mut sender = test_box.start_in("tree", &[format!("--host-port={port}")]);
    assert_eq!(sender.ask(&format!("exec 7<>/dev/tcp/127.0.0.1/{port}; echo before >&7")), "[0]");
    let (mut stream, _) = listener.accept().unwrap();
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    stream.read_exact(&mut [0; 7]).unwrap();
    assert_eq!(test_box.start_here().ask("cat customers/a.csv"), "Ada\n[0]");
    sender.ask("(echo after >&7)");
    let mut rest = String::new();
    drop(stream.read_to_string(&mut rest));
    assert_eq!(rest, "");
}

#[test]
fn no_grant_and_no_nesting_leaves_another_work_trees_files_unguarded() {
    let test_box = test_box();
    let rule = r#"@id("private") forbid (principal, action == Box::Action::"fs:read", resource) when { context.input.labels.customers };"#;
    repository(&test_box, rule);
    test_box.outside("git worktree add -q .trees/inner").ok();
    assert_eq!(
        test_box.script("cat .trees/inner/README.md .trees/inner/customers/a.csv").exits(1).stdout,
        "Tides\n"
    );
    test_box.here(&["allow", "--read", "../tree"]).exits(1).says("another work tree");
    test_box.here(&["allow", "--everywhere", "--read", "~/project"]).ok();
    let read = format!("cat {:?}", test_box.at("project/customers/a.csv"));
    test_box.script_in("tree", &read).says("is left out").never_shows("Ada");
}

#[test]
fn undo_and_accept_keep_to_the_work_tree_that_they_are_run_in() {
    let test_box = test_box();
    repository(&test_box, "");
    let run =
        |folder, args: &[&str]| Running::start(&mut test_box.in_folder(folder, args)).finish();
    test_box.script("touch here; mkdir .vscode; echo {} >.vscode/tasks.json").ok();
    test_box.script_in("tree", "touch there").ok();
    assert!(!run("tree", &["diff"]).ok().contains("tasks.json"));
    assert_eq!(test_box.held(), ["added .vscode/tasks.json"]);
    run("tree", &["accept"]);
    assert!(!test_box.has("project/.vscode/tasks.json"));
    run("project", &["undo"]).ok();
    assert!(!test_box.has("project/here") && test_box.has("tree/there"));
    run("tree", &["undo"]).ok();
    assert!(!test_box.has("tree/there"));
}

#[test]
fn a_new_folder_at_a_renamed_projects_old_path_is_a_new_project() {
    let test_box = test_box();
    test_box.here(&["allow", "a.test"]).ok();
    test_box.outside("cd; mv project renamed").ok();
    test_box.script_in("renamed", "true").ok();
    test_box.write("project/a", "").here(&["allow", "b.test"]).ok();
    let list = |folder| {
        Running::start(&mut test_box.in_folder(folder, &["allow", "--list"])).finish().stdout
    };
    assert_eq!([list("renamed"), list("project")], ["a.test\n", "b.test\n"]);
}
