//! Random sequences of git's everyday commands do the same in the default box as outside it.

use fastrand::Rng;

use super::review::FIXED_TIME;
use super::test_box;
use crate::harness::seeds;

const RUNS: usize = 2;
const COMMANDS_IN_A_RUN: usize = 20;
const FILES: [&str; 7] = [
    "README.md",
    ".vscode/settings.json",
    ".env.test",
    "keys/test.key",
    "mise.toml",
    ".claude/commands/a.md",
    ".npmrc",
];
const BRANCHES: [&str; 4] = ["main", "left", "right", "new"];

/// Each branch changes the tracked settings and secrets in its own way. `.env` is ignored, and so stays masked.
const SET_UP: &str = r#"set -e; git init -qb main; printf '/remotes\n/trees\n.env\n' >.git/info/exclude
    git init -qb main remotes/lib; for n in 1 2; do echo $n >remotes/lib/a; git -C remotes/lib add a; git -C remotes/lib commit -qm $n; done
    mkdir -p .vscode keys .claude/commands; git submodule -q add "$PWD/remotes/lib" lib
    fill() { for file; do printf 'KEY=%s\n\n\n\n' "$RANDOM-secret" >$file; done; git add -A; git commit -qm "$*"; }
    fill .vscode/settings.json .env.test keys/test.key
    git checkout -qb left; git -C lib checkout -q HEAD~; fill .vscode/settings.json mise.toml; fill .env.test
    git checkout -qb right main; git submodule -q update; git rm -q keys/test.key; fill .claude/commands/a.md .npmrc; fill .vscode/settings.json
    git checkout -q main; git clone -q --bare . remotes/origin.git; git remote add origin "$PWD/remotes/origin.git""#;

const STATE: &str = "git status --porcelain --branch; git for-each-ref; git rev-parse HEAD; git stash list
    find . \\( -name .git -o -name remotes -o -name .env \\) -prune -o -type f -printf '%p %m ' -exec md5sum {} \\; | sort";

fn command(random: &mut Rng) -> String {
    let file = random.choice(FILES).unwrap();
    let branch = random.choice(BRANCHES).unwrap();
    let number = random.u32(..1000);
    match random.u8(..30) {
        0..4 => format!("mkdir -p $(dirname {file}); echo A{number}=text >>{file}"),
        4 => format!("sed -i 1s/$/{number}/ {file}"),
        5..8 => format!("git add -A; git commit -m {number}"),
        8..12 => format!("git checkout {branch}"),
        12 => format!("git checkout -B new {branch}"),
        13 => format!("git merge {branch}"),
        14 | 15 => format!("git rebase {branch}"),
        16 => "git rebase --abort || git merge --abort || git cherry-pick --abort".into(),
        17 => format!("git cherry-pick {branch}"),
        18 => format!("git reset --hard {branch}"),
        19 => "git reset HEAD~".into(),
        20 => "git stash -u".into(),
        21 => "git stash pop".into(),
        22 => format!("git restore --source {branch} {file}"),
        23 => format!("git rm {file} || git clean -fd"),
        24 => format!("git mv {file} moved || git mv moved {file}"),
        25 => "git submodule update --init; git -C lib commit --allow-empty -m Inner".into(),
        26 => "git push -fu origin HEAD; git pull --rebase".into(),
        27 => format!("git branch -M {branch} new"),
        28 => format!("git worktree remove trees/a || git worktree add --detach trees/a {branch}"),
        _ => "git revert HEAD".into(),
    }
}

fn check(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut step = || {
        let command = command(&mut random);
        format!(
            "echo '$ {command}'; ({command}) >/dev/null 2>&1; echo status $?; git status --porcelain; git rev-parse HEAD\n"
        )
    };
    let scripts: [String; RUNS] = [(); RUNS].map(|()| {
        format!(
            "{FIXED_TIME}\n{}{STATE}",
            (0..COMMANDS_IN_A_RUN).map(|_| step()).collect::<String>()
        )
    });
    let test_box = test_box();
    test_box.outside(&format!("{FIXED_TIME}; RANDOM={seed}\n{SET_UP}; cp -a . ../start")).ok();
    let expected = scripts.each_ref().map(|script| test_box.outside(script).stdout);
    let expected_state = test_box.outside(STATE).stdout;
    test_box.outside("cd ..; rm -rf project; mv start project; cd project; git status").ok();

    for (script, expected) in scripts.iter().zip(expected) {
        let output = test_box.script(script);
        let same: Vec<_> = output
            .stdout
            .lines()
            .zip(expected.lines())
            .take_while(|(got, wanted)| got == wanted)
            .map(|it| it.0)
            .collect();
        let rest =
            |text: &str| text.lines().skip(same.len()).take(6).collect::<Vec<_>>().join("\n");
        let commands: Vec<_> = same.iter().filter(|line| line.starts_with('$')).collect();
        assert!(
            output.stdout == expected,
            "seed {seed}, after {commands:#?}\nbox:\n{}\nhost:\n{}",
            rest(&output.stdout),
            rest(&expected)
        );
        output.never_shows("refused");
    }
    if !test_box.held().is_empty() {
        test_box.here(&["accept"]).ok();
    }
    assert_eq!(test_box.outside(STATE).stdout, expected_state, "seed {seed}");
}

#[test]
fn status_refs_and_the_tree_agree() {
    seeds().for_each(check);
}
