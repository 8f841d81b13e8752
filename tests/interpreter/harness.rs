//! A throwaway project with stand-in checkpoints, in which a script runs in the interpreter or in
//! GNU bash.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use crate::checkpoints::{Checkpoints, PROGRAM, ROOT};

const TREE: &str = include_str!("../../tests/fixtures/shell-tree.sh");
const LISTING: &str =
    r"find . -printf '%p %y %m %l\n' | sort; find . -type f -print0 | sort -z | xargs -0 cksum";

pub struct TestBox {
    top: tempfile::TempDir,
    checkpoints: Arc<Checkpoints>,
}

#[derive(Debug, PartialEq)]
pub struct Output {
    pub status: i32,
    /// Each byte that is not UTF-8 is shown as an escape.
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    let text = |bytes: &[u8]| {
        let chunks = bytes.utf8_chunks();
        chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
    };
    let status = output.status.code().unwrap_or(-1);
    Output { status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

impl TestBox {
    pub fn new() -> Self {
        Self::with_tree(TREE)
    }

    /// `tree` is the script that fills the project.
    pub fn with_tree(tree: &str) -> Self {
        let top = tempfile::tempdir().unwrap();
        std::fs::create_dir(top.path().join("project")).unwrap();
        std::fs::create_dir(top.path().join("tmp")).unwrap();
        let test_box = Self { checkpoints: Checkpoints::start(top.path()), top };
        assert_eq!(test_box.bash(tree).status, 0);
        test_box
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.top.path().join(name)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().stdin(Stdio::null()).env("TMPDIR", self.path("tmp"));
        command.envs([("PATH", "/usr/bin:/bin"), ("LC_ALL", "C.UTF-8"), ("HOME", "/nonexistent")]);
        command
    }

    pub fn interpreter(&self, name: &str) -> Command {
        let mut command = self.command(PROGRAM);
        command.arg0(name).current_dir(self.path("tmp")).env("BULKHEAD_CWD", ROOT);
        command.env("BULKHEAD_FILES_SOCKET", self.path("files"));
        command.env("BULKHEAD_SHELL_SOCKET", self.path("shell"));
        command
    }

    pub fn shell(&self, script: &str) -> Output {
        run(self.interpreter("bash").args(["-c", script]))
    }

    pub fn bash(&self, script: &str) -> Output {
        run(self.command("bash").current_dir(self.path("project")).args(["-c", script]))
    }

    /// What the checkpoints have been asked since the last call.
    pub fn log(&self) -> Vec<String> {
        self.checkpoints.log.lock().unwrap().split_off(0)
    }
}

/// How `script` differs from GNU bash in its output, its status or the files that it leaves.
pub fn difference(script: &str) -> Option<String> {
    difference_in(TREE, script)
}

/// The same, in a project that `tree` fills.
pub fn difference_in(tree: &str, script: &str) -> Option<String> {
    let run_and_list = |run: fn(&TestBox, &str) -> Output| {
        let test_box = TestBox::with_tree(tree);
        (run(&test_box, script), test_box.bash(LISTING).stdout)
    };
    let (ours, our_files) = run_and_list(TestBox::shell);
    let (theirs, their_files) = run_and_list(TestBox::bash);
    if ours.status == theirs.status && ours.stdout == theirs.stdout && our_files == their_files {
        return None;
    }
    let only_in = |one: &str, other: &str| -> Vec<String> {
        one.lines().filter(|line| !other.lines().any(|it| it == *line)).map(Into::into).collect()
    };
    let more = only_in(&our_files, &their_files);
    let fewer = only_in(&their_files, &our_files);
    Some(format!("{script}\n  ours {ours:?} {more:?}\n  bash {theirs:?} {fewer:?}"))
}
