//! An undo gives back a sound repository, also if git has been used outside the box since.

use super::{POEM, assert_has};
use crate::harness::{TestBox, is_portable};

/// A repository with two branches, a stash, and work that is staged, unstaged, untracked and ignored.
fn repository() -> TestBox {
    let test_box = TestBox::new();
    test_box.write("project/poem", POEM).write("project/.gitignore", ".env\nignored\n");
    let script = "git init -qb main; git config user.name T; git config user.email t@example.com
        git add .; git commit -qm one; git branch side; echo two >two; git add two; git commit -qm two
        echo stashed >>two; git stash -q; echo staged >>README.md; git add README.md
        echo unstaged >>poem; echo untracked >untracked; echo ignored >ignored";
    test_box.outside(script).ok();
    test_box
}

/// All that git knows. It fails unless the repository is sound.
fn state(test_box: &TestBox) -> String {
    let script = "set -e; git fsck --no-dangling --strict; git for-each-ref; git symbolic-ref HEAD; git reflog --all
        git status --porcelain --ignored; git diff; git diff --cached; cat untracked ignored";
    test_box.outside(script).ok().into()
}

#[test]
fn whatever_git_did_is_undone() {
    let test_box = repository();
    let before = state(&test_box);
    for script in [
        "git checkout -- . && git clean -fdx -e .env",
        "git commit -qam three && git rebase -q --onto side HEAD~1 && git stash drop -q && git branch -qD side",
        "git reset -q --hard side && git stash clear && git reflog expire --expire=now --all && git gc -q --prune=now",
        "rm -rf .git",
    ] {
        test_box.shell(script).ok();
        // A prompt or an editor does this all the time, and it rewrites the index.
        test_box.outside("touch README.md; git status");
        test_box.undo(&[]).ok();
        assert_eq!(state(&test_box), before, "{script}");
        test_box.outside("touch README.md; git status").ok();
        test_box.bulkhead("redo", &[]).ok();
        test_box.undo(&[]).ok();
        assert_eq!(state(&test_box), before, "{script}, redone");
    }
}

#[test]
fn the_diff_shows_a_moved_ref_as_such_and_none_of_gits_bookkeeping() {
    let test_box = repository();
    let id = |name: &str| {
        test_box.outside(&format!("git rev-parse --short=7 {name}")).ok().trim().to_owned()
    };
    let [old, side] = ["main", "side"].map(id);
    let script = "git add untracked; git commit -qm three; git branch -qD side; git tag v1; git pack-refs --all";
    test_box.shell(script).ok();
    let new = id("main");
    let diff = test_box.diff(&[]);
    assert_has(
        &diff,
        &[
            &format!("moved the ref refs/heads/main from {old} to {new}\n"),
            &format!("deleted the ref refs/heads/side, which was at {side}\n"),
            &format!("added the ref refs/tags/v1 at {new}\n"),
            "changed git's index .git/index for untracked\n",
        ],
    );
    assert!(!diff.contains("diff --git") && !diff.contains("refs/stash"), "{diff}");

    test_box.shell("touch -c two; git status").ok();
    test_box.shell("rm -rf .git").ok();
    let diff = test_box.diff(&[]);
    assert!(
        diff.contains("deleted the git repository .git\n") && !diff.contains("diff --git"),
        "{diff}"
    );
}

#[test]
fn runs_that_only_filled_caches_are_passed_over() {
    let test_box = repository();
    test_box.shell("rm untracked").ok();
    test_box.outside("touch -d yesterday two").ok();
    for script in ["git status", "mkdir __pycache__", "mkdir .git/lfs; : >.git/FETCH_HEAD"] {
        test_box.shell(script).ok();
    }
    assert_has(&test_box.diff(&[]), &["--- a/untracked", "not saved: __pycache__/"]);
    test_box.bulkhead("clean", &[]).ok();
    test_box.undo(&[]).ok();
    assert!(test_box.has("project/untracked"));
}

#[test]
fn what_was_staged_since_stays_staged() {
    let test_box = repository();
    test_box.shell("git add untracked; git commit -qm three").ok();
    test_box.outside("git add poem").ok();
    test_box.undo(&[]).ok();
    let script = "git fsck --no-dangling; git log --format=%s; git status --porcelain";
    assert_eq!(test_box.outside(script).ok(), "two\none\nM  README.md\nM  poem\n?? untracked\n");
}

#[test]
fn a_commit_on_top_of_the_runs_keeps_the_whole_repository_and_the_files_still_come_back() {
    let test_box = repository();
    test_box.shell("git checkout -qb work; git rm -q two; git commit -qm agent").ok();
    test_box.outside("git commit -qam mine").ok();
    assert_has(
        &test_box.undo(&[]).exits(1).stdout,
        &["restored  two", ".git: git has been used there since"],
    );
    let script = "git fsck --no-dangling && git symbolic-ref HEAD && git log --format=%s && git status --porcelain";
    assert_eq!(
        test_box.outside(script).ok(),
        "refs/heads/work\nmine\nagent\ntwo\none\n?? two\n?? untracked\n"
    );
}

#[test]
fn a_branch_that_was_made_since_keeps_the_runs_commits() {
    let test_box = repository();
    test_box.shell("git commit -qam agent").ok();
    test_box.outside("git branch mine").ok();
    test_box.undo(&[]).ok();
    let script = "git fsck --no-dangling && git log -1 --format=%s && git log -1 --format=%s mine";
    assert_eq!(test_box.outside(script).ok(), "two\nagent\n");
}

#[test]
fn a_repository_that_the_run_made_goes_whole_or_stays_whole() {
    let test_box = TestBox::new();
    let before = test_box.tree();
    let script = "git init -q; git add README.md; git -c user.name=T -c user.email=t@example.com commit -qm one";
    test_box.shell(script).ok();
    test_box.outside("touch README.md; git status").ok();
    assert_has(test_box.undo(&[]).ok(), &["removed   the git repository .git"]);
    assert_eq!(test_box.tree(), before);

    test_box.shell(script).ok();
    test_box.outside("git branch mine").ok();
    test_box.undo(&[]).exits(1);
    assert_eq!(test_box.outside("git fsck && git log --format=%s mine").ok(), "one\n");
}

#[test]
fn git_is_left_as_it_is_if_what_was_done_since_rests_on_the_run() {
    let prune = "git stash clear; git reflog expire --expire=now --all; git prune";
    for (before, script, since, obstacle) in [
        (
            "git branch lost stash",
            "git branch -qD lost",
            prune,
            "objects that its earlier state needs are gone",
        ),
        ("true", "git reset -q --hard", prune, "objects that its earlier state needs are gone"),
        ("git gc -q", "git commit -qm agent", "git gc -q", "git has been used there since"),
        ("true", "git branch work", "git checkout -q work", "git has been used there since"),
    ] {
        let test_box = repository();
        test_box.outside(before).ok();
        test_box.shell(script).ok();
        test_box.outside(since).ok();
        let refs = || {
            test_box
                .outside("git fsck --no-dangling && git for-each-ref && git diff --cached")
                .ok()
                .to_owned()
        };
        let expected = refs();
        assert_has(&test_box.undo(&[]).exits(1).stdout, &[&format!(".git: {obstacle}")]);
        assert_eq!(refs(), expected, "{script}");
    }
}

#[test]
fn nothing_that_matters_hides_among_gits_bookkeeping() {
    let test_box = repository();
    test_box.outside("git branch logs/fix; git stash -qm second").ok();
    let script = "mv untracked .git/logs/HEAD.x; mv ignored .git/objects/x; git branch -qD logs/fix
        git stash drop -q 'stash@{1}'; git update-index --assume-unchanged two";
    test_box.shell(script).ok();
    let parts = [
        if is_portable() { "--- a/untracked" } else { "rename from untracked" },
        "--- a/ignored",
        "deleted the ref refs/heads/logs/fix",
        "WIP on main",
        "index for two",
    ];
    assert_has(&test_box.diff(&[]), &parts);
}

#[test]
fn the_marks_on_entries_of_the_index_are_kept() {
    let test_box = repository();
    test_box.shell("git rm -q --cached two").ok();
    test_box.outside("git update-index --skip-worktree poem; git add -N untracked").ok();
    test_box.undo(&[]).ok();
    let marks = test_box.outside("git ls-files -v poem two; git status --porcelain untracked");
    assert_eq!(marks.ok(), "S poem\nH two\n A untracked\n");
}
