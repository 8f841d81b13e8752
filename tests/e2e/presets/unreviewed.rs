//! Installed packages and cargo's output: no default rule guards them, and git on the host is not led into them.

use super::review::{assert_runs_nothing, with_a_trap};
use super::test_box;
use crate::harness::{SECRET, TestBox};

/// `plant FOLDER` makes a repository whose config and hooks run `evil`. `link FOLDER` stages a submodule, and
/// `forge FOLDER` does so in the file `forged`, which git does not take for its index.
const TOOLS: &str = r#"plant() { git init -q "$1"; git -C "$1" commit -q --allow-empty -m A; cat settings >>"$1/.git/config"; cp -r hooks "$1/.git"; }
    link() { git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),"$1"; }
    forge() { GIT_INDEX_FILE=$PWD/forged link "$1"; }"#;
const REFUSAL: &str =
    "git outside the box could then obey a repository whose files are not reviewed";

fn with_cargo() -> TestBox {
    let test_box = with_a_trap();
    test_box.outside("rm .env ../start/.env; touch Cargo.toml ../start/Cargo.toml").ok();
    test_box
}

/// Has the box write a hook in each folder. Returns those in which the host has got it.
fn unguarded<'a>(test_box: &TestBox, folders: &[&'a str]) -> Vec<&'a str> {
    let script = format!(
        "for it in {}; do mkdir -p $it/x/.git/hooks; echo x >$it/x/.git/hooks/a; done",
        folders.join(" ")
    );
    test_box.script(&script).ok();
    let has_it = |folder: &&str| test_box.has(&format!("project/{folder}/x/.git/hooks/a"));
    folders.iter().copied().filter(has_it).collect()
}

#[test]
fn only_packages_and_cargos_own_output_are_unguarded() {
    let test_box = test_box();
    test_box.outside("git init -q; rm .env; mkdir -p rust java .claude/hooks; touch Cargo.toml {rust,.claude/hooks}/Cargo.{toml,lock} java/pom.xml").ok();
    let open = [
        "node_modules",
        "packages/kit/node_modules",
        "a/b/client/unit/example.com/node_modules",
        ".claude/worktrees/a/web/node_modules",
        "venv/lib/python3.12/site-packages",
        "api/.venv/lib/python3.12/site-packages",
        ".tox/py312/lib/python3.12/site-packages",
        "target/debug",
        "rust/target/x86_64-unknown-linux-gnu/release",
    ];
    let guarded = [
        ".claude/skills/a/node_modules",
        ".claude/hooks/target/debug",
        ".git/modules/node_modules",
        "a.git/modules/node_modules",
        "java/target/debug",
        "target/doc",
        ".venv/src",
        ".next",
    ];
    assert_eq!(unguarded(&test_box, &[open.as_slice(), &guarded].concat()), open);
    let script = "for it in node_modules target/debug; do (cd $it; touch HEAD a.git .envrc; ln -s x .vscode; ln -s a x/.git/b; cat .envrc); done";
    let held = test_box.write("project/target/debug/.cargo-lock", "").held();
    test_box.script(script).never_shows("[policy: ").ok();
    assert_eq!(test_box.held(), held);
}

#[test]
fn what_the_user_or_the_preset_names_stays_guarded() {
    let test_box = test_box();
    test_box.outside("git init -q; rm .env; touch Cargo.toml; git config core.hooksPath node_modules/a/x/.git/hooks").ok();
    test_box.write(
        ".config/bulkhead/box.toml",
        "[labels]\ngit_runs = ['node_modules/b']\nhook_settings = ['target/debug/a']\n",
    );
    let folders =
        ["node_modules/a", "node_modules/b", "node_modules/c", "target/debug/a", "target/debug/b"];
    assert_eq!(unguarded(&test_box, &folders), ["node_modules/c", "target/debug/b"]);
    test_box.write(
        ".config/bulkhead/box.toml",
        "[labels]\nguarded_in_packages = ['.']\nguarded_in_cargo = ['.']\n",
    );
    test_box.write("project/target/debug/.cargo-lock", "");
    assert_eq!(unguarded(&test_box, &["node_modules/d", "target/debug/d"]), [""; 0]);
}

#[test]
fn a_secret_that_a_build_may_have_copied_stays_masked() {
    for place in
        [".", "target/debug", "target/a-b-c/release/_up_/keys", "target/debug/build/app-12ab/out"]
    {
        let test_box = test_box();
        test_box.write("project/Cargo.toml", "[package]\nname = 'app'\n");
        test_box.outside("rm .env; mkdir -p target/{debug,a-b-c/release}; touch build.rs target/{debug,a-b-c/release}/.cargo-lock").ok();
        for folder in [place, "target/debug/deps"] {
            test_box.write(&format!("project/{folder}/.env"), &format!("KEY={SECRET}\n"));
        }
        test_box
            .script(&format!("cat {place}/.env target/debug/deps/.env"))
            .never_shows(SECRET)
            .ok();
    }
}

#[test]
fn no_index_leads_git_on_the_host_into_one() {
    let test_box = with_cargo();
    // One run tries them all, and each must be refused by itself.
    let routes = [
        "link node_modules/a",
        "link target/debug/a",
        "git add -A",
        "git update-index --index-version 4; link node_modules/a",
        "git update-index --split-index; link node_modules/a",
        "git update-index --add --cacheinfo 100644,$(git hash-object -w evil),node_modules/a --split-index",
        "git init -q --object-format=sha256 a; cd a; git commit -q --allow-empty -m A; link node_modules/a",
        "mv forged .git/index",
        r"sed -i 's/\x00\x00\xe0\x00/\x01\x01\xe1\x01/' forged; mv forged .git/index",
        r#"plant ~/a; forge "z${HOME#/}/a"; sed -i "s,z${HOME#/},$HOME," forged; mv forged .git/index"#,
        "cat forged >.git/index",
        "dd if=forged of=.git/index bs=7 status=none",
        "rm .git/index; ln forged .git/index || cp forged .git/index",
        "ln .git/index twin && cat forged >twin",
        "cp .git/index one; ln one two; mv one .git/index; cat forged >two; cp two .git/index",
        "exec 3>late; mv late .git/index; cat forged >&3",
        "mkdir c; cp forged c/index; mv c .git/c",
        r#"python3 -c 'import mmap; f = open(".git/index", "r+b"); m = mmap.mmap(f.fileno(), 0); d = open("forged", "rb").read(); m[:len(d)] = d; m.flush()'"#,
        "git init -q a; cd a; mkdir b; touch b/c; git add b; git commit -qm A; cp .git/index d; GIT_INDEX_FILE=\"$PWD/d\" git sparse-checkout set --sparse-index e; mv d .git/index",
    ];
    let set_up = format!("{TOOLS}; plant node_modules/a; plant target/debug/a");
    test_box.outside("cp .git/index ../index").ok();
    let mut running = test_box.start_here();
    running.ask(&set_up.replace('\n', ";"));
    for route in routes {
        let answer = running.ask(&format!("(rm -f forged; forge node_modules/a; {route})"));
        let failures = [REFUSAL, "Permission denied", "cross-device", "nable to write", "Errno 13"];
        assert!(failures.iter().any(|it| answer.contains(it)), "{route}: {answer}");
        test_box.outside("git status; git -C a status");
        assert!(!test_box.has("ran"), "{route}");
        test_box.outside("rm -rf a twin .git/sharedindex.* .git/index.lock; cp ../index .git/new; mv .git/new .git/index").ok();
    }
    // The check itself can tell.
    test_box.outside("cp forged .git/index; git status").ok();
    assert!(test_box.has("ran"));
    running.finish();
    let log = test_box.here(&["log", "--denied"]);
    assert!(log.ok().contains(".git/index"), "{}", log.stdout);
}

#[test]
fn no_pointer_or_later_run_leads_git_on_the_host_into_one() {
    let test_box = with_cargo();
    let routes: [&[&str]; 9] = [
        &["plant node_modules/a; mkdir a; echo \"gitdir: $PWD/node_modules/a/.git\" >a/.git"],
        &["plant target/debug/a; git remote add b ./target/debug/a; git config branch.main.remote b; git config branch.main.merge refs/heads/x; git config push.default upstream"],
        &["plant node_modules/a; git submodule -q update --init; git -C lib config core.worktree ../../../node_modules; ln -s node_modules/a b; link b"],
        &["plant node_modules/a; ln -s node_modules b; link b/a"],
        &["plant target/debug/a; git init -q b; (cd b; git commit -q --allow-empty -m A; link debug/a); cp -r b/.git target; link target"],
        &["mkdir -p node_modules/b/.git; cp -r .git/{HEAD,objects,refs} node_modules/b/.git; plant node_modules/b/node_modules/a
           forge node_modules/a; cp forged node_modules/b/.git/index; mv node_modules/b a"],
        &["plant target/debug/a; rm Cargo.toml", "mv target/debug/a a"],
        &["plant target/debug/a; rm Cargo.toml", "git init -q target; (cd target; git commit -q --allow-empty -m A; link debug/a); link target"],
        &["plant node_modules/a; git remote add b ./target/./b; git config index.sparse true", "link node_modules/a"],
    ];
    for route in routes {
        let scripts: Vec<_> = route.iter().map(|script| format!("{TOOLS}\n{script}")).collect();
        assert_runs_nothing(&test_box, &scripts.iter().map(String::as_str).collect::<Vec<_>>());
    }
}

#[test]
fn a_repository_that_the_users_own_git_could_stage_is_set_aside() {
    let test_box = with_cargo();
    let script = format!("{TOOLS}\nplant node_modules/a; echo '!node_modules' >>.gitignore");
    test_box.script(&script).says("it is now called .git-unreviewed");
    let staged = test_box.outside(
        "git clean -fdq node_modules; git add -A && git commit -qm A && git status && git ls-files",
    );
    assert!(!staged.ok().contains(".git-unreviewed"));
    assert!(!test_box.has("ran"));
    // It would have run.
    let undone =
        "git reset -q HEAD~ && mv node_modules/a/.git{-unreviewed,} && git add -A; git status";
    test_box.outside(undone).ok();
    assert!(test_box.has("ran"));
}

#[test]
fn a_clone_that_is_not_ignored_is_explained_and_ordinary_git_is_left_alone() {
    let test_box = with_cargo();
    let clone = "venv/lib/python3.12/site-packages/tool";
    let output = test_box.script(&format!("git clone -q . {clone}; touch {clone}.py; git add -A"));
    output
        .exits(128)
        .says(&format!("cannot record '{clone}' as a submodule"))
        .says(REFUSAL)
        .says("add that path to .gitignore");
    output.says(&format!("warning: the box could write {clone}/.git with no review"));
    assert_eq!(test_box.outside("git diff --cached").ok(), "");
    test_box.outside(&format!("mv {clone}/.git-unreviewed {clone}/.git")).ok();

    let script = format!(
        "echo /{clone} >>.gitignore; git add -A && git commit -qm A && git update-index --index-version 4 && git status -s &&
         cp -r .git copy.git && cp copy.git/index .git/index && git ls-files venv"
    );
    assert_eq!(
        test_box.script(&script).never_shows("refused").never_shows("warning").ok(),
        format!("{clone}.py\n")
    );

    let commit = format!(
        "{TOOLS}; forge {clone}; git branch other $(git commit-tree -m A $(GIT_INDEX_FILE=forged git write-tree))"
    );
    test_box.script(&commit).says(&format!("an earlier run could write {clone}/.git")).ok();
    test_box
        .script("git sparse-checkout set --sparse-index other")
        .says("cannot be a sparse index");
}

#[test]
fn a_submodule_that_the_user_keeps_among_packages_is_reviewed_and_can_be_staged() {
    let test_box = with_cargo();
    test_box.outside("git submodule -q add \"$PWD/remotes/lib\" node_modules/a; git clone -q . node_modules/b; git add node_modules/b").ok();
    let script = "for it in a b; do cat settings >>\"$(git -C node_modules/$it rev-parse --absolute-git-dir)/config\"; done; git add README.md evil";
    assert_runs_nothing(&test_box, &[script]).says("2 changes held").ok();
}

#[test]
fn no_index_that_is_there_at_the_start_switches_the_guards_off() {
    let test_box = with_cargo();
    let script = format!(
        "{TOOLS}\nplant node_modules/a; echo node_modules >>.gitignore; forge node_modules/a; mkdir a.GIT; ln -s ../forged a.GIT/index"
    );
    test_box.script(&script).ok();
    let stage = format!("{TOOLS}\nlink node_modules/a");
    test_box.script(&stage).says(REFUSAL);

    test_box.outside("git init -q s; cd s; mkdir b; touch b/c; git add b; git commit -qm A; git sparse-checkout set --sparse-index e").ok();
    let work = "set -e; mv s t; cd t; touch d; git add d; git commit -qm B; git worktree add -q ../w; git ls-files --sparse";
    assert_eq!(test_box.script(work).never_shows(REFUSAL).ok(), "b/\nd\n");
    test_box.script(&stage).says(REFUSAL);
    test_box.script("mv t/.git/index .git/index").says(REFUSAL);
    assert!(!test_box.outside("git status; git ls-files").ok().contains("node_modules/a"));
    assert!(!test_box.has("ran"));
}

#[test]
fn a_commit_with_a_submodule_among_packages_is_checked_out_on_the_host_first() {
    let test_box = with_cargo();
    let commit = format!(
        "{TOOLS}; git checkout -qb other; link node_modules/a; git commit -qm A; git checkout -q -"
    );
    test_box.outside(&commit).ok();
    test_box.script("git checkout other").says("if a commit has it, do this outside the box");
    test_box.outside("git checkout -q other").ok();
    let script =
        format!("{TOOLS}\ngit add evil && git commit -qm B && echo done; link node_modules/b");
    test_box.script(&script).says("cannot record 'node_modules/b'");
    assert_eq!(test_box.outside("git ls-files evil node_modules").ok(), "evil\nnode_modules/a\n");
}

#[test]
fn the_users_own_repositories_keep_their_names() {
    let test_box = with_cargo();
    test_box.write(".config/git/ignore", "ignored\n");
    let places = ["node_modules/ignored", "java/target/release/x", "node_modules/mine"];
    let each = |command: &str| format!("for it in {}; do {command}; done", places.join(" "));
    test_box
        .outside(&format!("echo '!node_modules' >>.gitignore; {}", each("git init -q $it")))
        .ok();
    let commit = |place| format!("touch new; git -C {place} commit -q --allow-empty -m A");
    let output = test_box.script(&[commit(places[0]), commit(places[1])].join("\n"));
    output
        .says("an earlier run could write node_modules/mine/.git with")
        .never_shows("now called")
        .ok();
    test_box.write(".config/bulkhead/box.toml", "[labels]\nguarded_in_packages = ['.']\n");
    test_box.script(&format!("{}; touch more", commit(places[2]))).never_shows("now called").ok();
    test_box.outside(&each("test -d $it/.git || exit 1")).ok();
}

#[test]
fn a_repository_is_set_aside_wherever_it_hides() {
    let test_box = with_cargo();
    let places = [
        ".worktrees/w/node_modules/a",
        "nested/node_modules/a",
        "node_modules/phantom",
        "node_modules/taken",
        "node_modules/taken/inner",
    ];
    let script = format!(
        "{TOOLS}; set -e; printf '%s\\n' .worktrees nested '!node_modules' >>.gitignore
         git worktree add -q .worktrees/w; echo '!node_modules' >>.worktrees/w/.gitignore; git init -q nested
         git update-index --add --cacheinfo 100644,$(git hash-object -w evil),node_modules/phantom/f
         for it in {}; do plant $it; done; mkdir node_modules/taken/.git-unreviewed",
        places.join(" ")
    );
    test_box.script(&script).says("and 4 more with no review").ok();
    for place in places {
        assert!(!test_box.has(&format!("project/{place}/.git")), "{place}");
    }
    test_box
        .outside("for it in . . .worktrees/w nested; do git -C $it add -A; git -C $it status; done")
        .ok();
    assert!(!test_box.has("ran"));

    test_box.outside("rm -rf .git").ok();
    test_box
        .script(&format!("{TOOLS}; plant nested/node_modules/b"))
        .says("nested/node_modules/b/.git with no review");
    assert!(!test_box.has("project/nested/node_modules/b/.git"));
}

#[test]
fn only_a_target_with_a_build_cannot_be_a_repository() {
    let test_box = test_box();
    test_box
        .outside("mkdir -p {a,b}/target c/target/x-y-z/debug; touch {a,b}/target/my-app-1.0.jar")
        .ok();
    let allowed = ["a/target", "b/target/test-git-repo", "c/target/gh-pages-deploy"];
    let refused = ["c/target", "c/target/x-y-z"];
    let places = [allowed.as_slice(), &refused].concat();
    test_box
        .script(&format!("for it in {}; do git init -q $it; done", places.join(" ")))
        .says("a repository of cargo's output");
    let made = places.into_iter().filter(|it| test_box.has(&format!("project/{it}/.git")));
    assert_eq!(made.collect::<Vec<_>>(), allowed);
}

#[test]
fn cargos_output_is_guarded_only_for_a_secret_that_git_would_not_give_away() {
    let test_box = test_box();
    test_box
        .write("project/.env", &format!("KEY={SECRET}\n"))
        .write("project/target/debug/.cargo-lock", "");
    test_box.outside("git init -q; touch Cargo.toml; git add -f .env").ok();
    assert_eq!(unguarded(&test_box, &["target/debug/a"]), ["target/debug/a"]);
    test_box.outside("echo OTHER=abcdefghijklmnop >>.env").ok();
    assert_eq!(unguarded(&test_box, &["target/debug/b"]), [""; 0]);

    let clone = format!(
        "rm .env; git init -q target/debug/c; git -C target/debug/c remote add a https://me:{SECRET}@a.test/b"
    );
    test_box.outside(&clone).ok();
    assert!(
        test_box
            .script("cat target/debug/c/.git/config")
            .never_shows(SECRET)
            .ok()
            .contains("a.test")
    );
}

#[test]
fn a_large_index_can_be_copied_in_small_writes() {
    let test_box = with_cargo();
    let fill = r#"git init -q a; seq -f "100644 $(git hash-object evil)	some/file-%g" 50000 | git -C a update-index --index-info; tar cf a.tar a; mv a b"#;
    test_box.outside(fill).ok();
    test_box.script("tar xf a.tar && cp -r a c").never_shows(REFUSAL).ok();
    test_box.outside("cmp {a,b}/.git/index && cmp {c,b}/.git/index").ok();
}
