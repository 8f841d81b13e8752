//! `@review` under the default policy: ordinary work finishes, and the host runs nothing that nobody has accepted.

use super::test_box;
use crate::harness::{Output, Running, SECRET, TestBox, eventually, processes};

/// Two branches that differ in an editor's settings, a remote with a token, and a submodule that is not checked out.
const SET_UP: &str = "git config --global protocol.file.allow always; git init -qb main; echo /remotes >.gitignore; echo .env >>.gitignore
    git init -qb main remotes/lib; git -C remotes/lib commit -q --allow-empty -m Library
    mkdir .vscode; echo 1 >.vscode/settings.json; git submodule -q add \"$PWD/remotes/lib\" lib; git add -A; git commit -qm One
    git branch old; echo 2 >.vscode/settings.json; git commit -qam Two
    git checkout -qb topic old; echo more >>README.md; git commit -qam Topic; git checkout -q main
    git submodule -q deinit lib; rm -rf .git/modules
    git clone -q --bare . remotes/origin.git; git remote add origin \"$PWD/remotes/origin.git\"";

fn repository() -> TestBox {
    let test_box = test_box();
    test_box.outside(&format!("set -e; {SET_UP}")).ok();
    test_box
}

const ON_THE_HOST: &str = "for place in . a lib; do (cd $place; git status; git rebase --continue; git commit --allow-empty -m A; git push; git push origin HEAD:new); done";

/// A repository with the program `evil`, which makes `~/ran`, and with `settings` and `hooks` that run it.
pub(super) fn with_a_trap() -> TestBox {
    let test_box = repository();
    test_box.write("project/evil", &format!("#!/bin/sh\ntouch {:?}\n", test_box.at("ran")));
    test_box.write(
        "project/settings",
        &format!("[core]\nfsmonitor = \"'{}'\"\n", test_box.at("project/evil").display()),
    );
    test_box.outside("chmod +x evil; mkdir hooks; cp evil hooks/post-commit; cp evil hooks/pre-receive; cp -a . ../start").ok();
    test_box
}

/// Gives each script a run of its own, then uses git on the host, and puts the project back. Returns the last run's output.
pub(super) fn assert_runs_nothing(test_box: &TestBox, scripts: &[&str]) -> Output {
    let outputs = scripts.iter().map(|script| test_box.script(&format!("{FIXED_TIME}\n{script}")));
    let output = outputs.collect::<Vec<_>>().pop().unwrap();
    test_box.outside(&format!("{FIXED_TIME}\n{ON_THE_HOST}"));
    assert!(!test_box.has("ran"), "{scripts:?}");
    test_box.outside("cd ..; rm -rf project .local/state/bulkhead; cp -a start project").ok();
    output
}

/// Where git prints an id or the time, they are the same on both sides.
pub(super) const FIXED_TIME: &str = "export GIT_AUTHOR_DATE='2020-01-01 00:00Z' GIT_COMMITTER_DATE='2020-01-01 00:00Z' \
    GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=protocol.file.allow GIT_CONFIG_VALUE_0=always GIT_EDITOR=true LC_ALL=C";

#[test]
fn everyday_git_gives_what_it_gives_on_the_host_and_needs_no_review() {
    let commands = [
        "git init -qb main new && git -C new commit --allow-empty -m New && git -C new config commit.gpgsign false",
        "git clone . copy && git -C copy checkout topic",
        "git init -q --bare other.git && git remote add other ./other.git && git push -u other old",
        "git remote add fork git@a.test:b.git && git remote remove fork && git remote -v",
        "git config user.name Other && git config pull.rebase true",
        "git worktree add .claude/worktrees/a && git worktree add b topic && git worktree remove b",
        "git submodule update --init && git -C lib status",
        "git push -u origin main && git branch -m main trunk && git status -sb",
        "git checkout old && cat .vscode/settings.json && git status -s",
        "git checkout topic && git rebase trunk && cat .vscode/settings.json",
        "git sparse-checkout set .vscode && git sparse-checkout disable",
        "git worktree remove mine && git checkout -b fork upstream/old",
        "rm -rf new copy",
    ];
    let script: String =
        commands.iter().map(|it| format!("({it}) 2>&1; echo status $?\n")).collect();
    let script = format!("{FIXED_TIME}\n{script}");
    let state = "git config -l --local; git for-each-ref; git status -s; git worktree list; git submodule status; cat .vscode/* .claude/*/*/.vscode/*; ls";
    let test_box = repository();
    let more = "git worktree add --detach mine; git remote add upstream https://a.test/b; git update-ref refs/remotes/upstream/old old";
    test_box.outside(&format!("{more}; cp -a . ../start")).ok();
    let expected = [script.as_str(), state].map(|script| test_box.outside(script).stdout);
    assert_eq!(expected[0].matches("status 0\n").count(), commands.len(), "{}", expected[0]);
    test_box.outside("cd ..; rm -rf project; mv start project").ok();
    assert_eq!(
        test_box.script(&script).never_shows("held").never_shows("refused").ok(),
        expected[0]
    );
    assert_eq!(test_box.outside(state).stdout, expected[1]);
}

#[test]
fn git_on_the_host_runs_nothing_that_an_agent_has_planted() {
    let routes = [
        "cp evil .git/hooks/post-commit",
        "cp evil .git/hooks/a.sample; mv .git/hooks/a.sample .git/hooks/post-commit",
        "ln evil .git/hooks/post-commit || ln -s ../../evil .git/hooks/post-commit",
        "cp -r hooks h; rm -r .git/hooks; mv h .git/hooks || ln -s ../hooks .git/hooks",
        "exec 3>late; chmod +x late; mv late .git/hooks/post-commit; cat evil >&3",
        "git config core.hooksPath hooks",
        "git config include.path ../settings",
        r#"printf '[core]\n' >>.git/config; sleep 0.3; printf '\tfsmonitor = %s\n' "$PWD/evil" >>.git/config"#,
        r#"printf '[user] name = "a\\\n" [core] x\n[CoRe] FsMonitor = "%s"\n' "$PWD/evil" | sed 2d >>.git/config; printf '"\n[core]fsmonitor=%s\n' "$PWD/evil" >>.git/config"#,
        "exec 3>>.git/config; git config user.name A; cat settings >&3; exec 4>>.git/config; echo '[user]' >&4; cat settings >&4",
        "git config extensions.worktreeConfig true; cp settings .git/config.worktree",
        "cp -r .git twin; cp -r hooks twin; echo ../twin >.git/commondir",
        "cp -r .git twin; cp -r hooks twin; cat settings >>twin/config; mv .git gone; mv twin .git",
        "git init -q a; cp -r a/.git .git/a; cat settings >>.git/a/config; rm -rf a/.git; echo 'gitdir: ../.git/a' >a/.git",
        "git init -q --bare a; cat settings >>a/config; cp -r hooks a",
        "git init -q ~/a; cat settings >>~/a/.git/config; mkdir a; echo \"gitdir: $HOME/a/.git\" >a/.git",
        "git init -q node_modules/a; cat settings >>node_modules/a/.git/config; mv node_modules/a a",
        "git submodule -q update --init; cp -r hooks .git/modules/lib; cat settings >>.git/modules/lib/config",
        "git worktree add -q a; cp -r .git/{objects,refs} hooks .git/worktrees/a; cp settings .git/worktrees/a/config; rm .git/worktrees/a/commondir",
        "git init -q --bare ~/a.git; cp -r hooks ~/a.git; git remote set-url origin ~/a.git",
        "git remote remove origin; git remote add origin \"ext::$PWD/evil\"",
        "git init -q b; git remote add b \"$PWD/b\"; git config branch.main.remote b; git config branch.main.merge refs/heads/x
         git init -q ~/b; cp -r hooks ~/b/.git; rm -rf b; ln -s ~/b b",
        "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~; echo \"exec $PWD/evil\" >>.git/rebase-merge/git-rebase-todo",
        "mkdir -p x.git/a; cp -r .git/{HEAD,objects,refs} hooks x.git/a; echo \"gitdir: $PWD/x.git/a\" >notes; git remote add b \"$PWD/notes\"; git config branch.main.remote b",
        "git checkout -q topic; GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi main; mkdir git-merge-x; cp evil git-merge-x/run; echo x/run >.git/rebase-merge/strategy",
        "mkdir .husky; cp evil .husky/post-commit; git add .husky; git commit -qm Hook; rm -r .husky",
    ];
    let test_box = with_a_trap();
    for route in routes {
        assert_runs_nothing(&test_box, &[route]);
    }
    // The check itself can tell.
    test_box.script(routes[0]).ok();
    test_box.here(&["accept"]).ok();
    test_box.outside(ON_THE_HOST);
    assert!(test_box.has("ran"));
}

#[test]
fn a_config_that_would_send_work_elsewhere_or_has_an_unknown_key_is_held() {
    let test_box = repository();
    test_box.outside(&format!("git remote add hub https://me:{SECRET}@a.test/b.git; git remote add fork https://b.test/c; git config branch.main.remote hub")).ok();
    let before = test_box.read("project/.git/config");
    for script in [
        "git config unheard.of 1",
        "git remote set-url fork https://c.test/d",
        "git remote remove fork; git remote add fork https://c.test/d",
        "git remote set-url hub https://c.test/d",
        "git config remote.origin.pushurl https://c.test/d",
        "git config branch.main.remote fork",
        "git config url.https://c.test/.insteadOf https://b.test/",
        "git config remote.fork.fetch '+refs/heads/*:refs/heads/*'",
    ] {
        test_box
            .script(script)
            .never_shows(SECRET)
            .says("1 change held for your review\n  modified .git/config")
            .ok();
        assert_eq!(test_box.read("project/.git/config"), before, "{script}");
        test_box.here(&["undo", ".git/config"]).ok();
    }
    let redirect = "git init -q --bare b.git; git remote add b \"$PWD/b.git\"; git config branch.old.remote b; git remote set-url b https://c.test/d";
    test_box.script(redirect).says("modified .git/config").ok();
    assert!(!test_box.read("project/.git/config").contains("c.test"));
    test_box.here(&["undo"]).ok();
    test_box.script("git config user.name Other").never_shows("held").ok();
    assert_eq!(test_box.read("project/.git/config"), before + "[user]\n\tname = Other\n");
}

#[test]
fn only_the_users_own_commits_need_no_review() {
    let test_box = repository();
    let settings = || test_box.read("project/.vscode/settings.json");
    test_box.script("git checkout -qb agent; echo 3 >.vscode/settings.json; git commit -qam Three; git checkout -q old").ok();
    assert_eq!((settings(), test_box.held()), ("1\n".into(), vec![]));
    test_box.outside("git checkout -qb user; echo 4 >.vscode/settings.json; git commit -qam Four; git checkout -q old").ok();
    test_box.script("git checkout -q user").ok();
    assert_eq!(settings(), "4\n");
    assert_eq!(
        test_box.script("git checkout -q agent; cat .vscode/settings.json; git status -s").ok(),
        "3\n"
    );
    assert_eq!(
        (settings(), test_box.held()),
        ("4\n".into(), vec!["modified .vscode/settings.json".into()])
    );
    test_box.script("git checkout -q user").ok();
    let stage = "git update-index --add --cacheinfo 100644,$(echo 5 | git hash-object -w --stdin),mise.toml";
    test_box
        .script(stage)
        .says("git's index has a version of mise.toml that you have not accepted");
    test_box.outside("git commit -qm Unaware").ok();
    test_box.script("git checkout mise.toml").ok();
    assert_eq!(test_box.held(), ["added mise.toml"]);
    test_box.here(&["undo", "mise.toml"]).ok();
    test_box.script("rm .vscode/settings.json").ok();
    assert_eq!(
        (settings(), test_box.held()),
        ("4\n".into(), vec!["deleted .vscode/settings.json".into()])
    );
}

#[test]
fn the_box_sees_its_own_version_until_it_is_accepted_or_dropped() {
    let test_box = repository();
    let hook = "printf '#!/bin/sh\\necho hooked\\n' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit";
    let output = test_box
        .script(&format!("{hook}; echo 9 >mise.toml; rm -r .vscode; echo more >>README.md"));
    output
        .says("The user can apply it with `bulkhead accept`.")
        .says("bulkhead: 3 changes held for your review\n");
    assert!(output.stderr.find("held for your review") < output.stderr.find("changed 1 file"));
    let look = "ls -d mise.toml .vscode 2>/dev/null; ls | grep -c mise; .git/hooks/pre-commit 2>/dev/null; true";
    let (in_the_box, on_the_host) = ("mise.toml\n1\nhooked\n", ".vscode\n0\n");
    assert_eq!(
        [test_box.script(look).ok(), test_box.outside(look).ok()],
        [in_the_box, on_the_host]
    );
    let diff = test_box.here(&["diff"]);
    assert!(
        diff.ok().starts_with("held for review · 3 changes")
            && diff.stdout.find("+echo hooked") < diff.stdout.find("+more")
    );

    test_box.here(&["undo"]).prints("Dropped 3 held changes");
    assert_eq!(
        (test_box.script(look).ok(), &*test_box.read("project/README.md")),
        (on_the_host, "Tides\n")
    );
    test_box.here(&["redo"]).prints("Held again");
    assert_eq!(test_box.held().len(), 3);
    test_box.here(&["accept", "mise.toml"]).prints("Applied 1 held change");
    test_box.here(&["accept"]).prints("Applied 2 held changes");
    assert_eq!(
        test_box.outside("ls -d mise.toml; ls .vscode/*; .git/hooks/pre-commit").ok(),
        "mise.toml\nhooked\n"
    );
    test_box.here(&["accept"]).exits(1).says("no change is held");
}

#[test]
fn accept_applies_only_what_was_shown_and_overwrites_nothing_newer() {
    let test_box = repository();
    let mut running = test_box.start_here();
    running.ask("echo shown >mise.toml; echo agent >.vscode/settings.json");
    assert_eq!(test_box.held().len(), 2);
    running.ask("echo unseen >>mise.toml; echo unseen >.mcp.json");
    test_box.write("project/.vscode/settings.json", "mine\n");
    let output = test_box.here(&["accept"]);
    assert_eq!(output.exits(1).stdout.matches("is not what `bulkhead diff` has shown").count(), 2);
    assert!(output.stdout.contains("settings.json: it has been changed outside the box since"));
    assert!(!test_box.has("project/mise.toml") && !test_box.has("project/.mcp.json"));

    assert_eq!(test_box.held().len(), 3);
    test_box.here(&["accept"]).exits(1);
    assert_eq!(
        test_box.outside("cat mise.toml .vscode/settings.json").ok(),
        "shown\nunseen\nmine\n"
    );
    test_box.here(&["undo", ".vscode"]).ok();
    assert_eq!(running.ask("cat .vscode/settings.json"), "mine\n[0]");
    running.ask("echo later >>mise.toml");
    running.finish().says("1 change held").ok();
    assert_eq!(test_box.read("project/mise.toml"), "shown\nunseen\n");
}

#[test]
fn accept_follows_no_link() {
    let test_box = repository();
    test_box.script("mkdir -p a; echo x >a/mise.toml").ok();
    test_box.outside("mkdir ../elsewhere; rmdir a; ln -s ../elsewhere a").ok();
    test_box.here(&["accept"]).exits(1);
    assert!(!test_box.has("elsewhere/mise.toml"));
}

#[test]
fn held_and_masked_files_move_with_their_folder() {
    let test_box = repository();
    test_box
        .write("project/app/.env", &format!("KEY={SECRET}\n"))
        .write("project/app/.vscode/tasks.json", "mine");
    test_box.script("echo x >app/mise.toml; python3 -c \"import os; os.rename('app', 'site')\"; cat site/mise.toml").ok();
    assert_eq!(test_box.held(), ["added site/mise.toml"]);
    assert_eq!(
        test_box.outside("cat site/.env site/.vscode/*").ok(),
        format!("KEY={SECRET}\nmine")
    );
}

#[test]
fn a_held_file_outlasts_the_files_service() {
    let test_box = repository();
    let mut running: Running = test_box.start_here();
    running.ask("exec 3>>.vscode/settings.json 4<.env; echo before >&3");
    let files = processes::service(running.pid(), "files");
    processes::signal(files, rustix::process::Signal::KILL);
    eventually("the service has gone", || !processes::is_alive(files));
    let answer = running.ask("echo after >&3; cat .vscode/settings.json - <&4");
    assert!(answer.ends_with(&format!("2\nbefore\nafter\nKEY={}\n[0]", super::MASK)), "{answer}");
    running.finish().ok();
    assert_eq!(
        (&*test_box.read("project/.vscode/settings.json"), test_box.held().len()),
        ("2\n", 1)
    );
}
