//! The tools for a policy's author, shadow mode and approvals.

mod approvals;
mod check;
mod explain;
mod learn;
mod replay;
mod scenarios;
mod shadow;

use serde_json::Value;

use crate::harness::{Output, Running, TestBox, binary, eventually, is_portable};

const ASK_BEFORE_PUSH: &str = include_str!("../../fixtures/policies/ask-before-push.dw");
pub const TESTS_BEFORE_PUSH: &str = include_str!("../../fixtures/policies/tests-before-push.dw");

/// Text that would close a string, a rule and a line if it were not escaped, and has terminal
/// escapes.
const AWKWARD: &str = "a\" }; permit (principal, action, resource); //\\ *\n\u{1b}[2J\u{202e}é";

fn awkward_name() -> String {
    let name = AWKWARD.replace('/', "_");
    // The embedded shell takes no such character in a path.
    if is_portable() { name.replace(['\n', '\u{1b}', '\u{202e}'], "") } else { name }
}

impl TestBox {
    /// Runs `bulkhead policy VERB` with this box's config.
    pub fn policy_tool(&self, verb: &str, args: &[&str]) -> Output {
        Running::start(
            self.host(binary()).args(["policy", verb, "--config", "box.toml"]).args(args),
        )
        .finish()
    }

    fn shadow(&self, script: &str) -> Output {
        self.bulkhead("shell", &["--shadow", "-c", script])
    }

    pub fn questions(&self) -> Vec<Value> {
        let listed = self.bulkhead("approve", &["--json"]);
        listed.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits for the one question, and answers it as from another terminal.
    #[track_caller]
    pub fn answer(&self, flags: &[&str]) -> Value {
        eventually("a question is put", || !self.questions().is_empty());
        let [question] = self.questions().try_into().unwrap();
        self.bulkhead("approve", &[&[question["id"].as_str().unwrap()], flags].concat()).ok();
        question
    }

    /// Each decision with this cause, as `<verdict> <resource> <rule>`.
    fn logged_as(&self, cause: &str) -> Vec<String> {
        let log = self.bulkhead("log", &["--json"]);
        let all = log.ok().lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let line = |it: Value| {
            ["verdict", "resource", "rule"].map(|key| it[key].as_str().unwrap()).join(" ")
        };
        all.filter(|it| it["cause"] == cause).map(line).collect()
    }
}

impl Output {
    #[track_caller]
    pub fn prints(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text), "no {text:?} in:\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    fn is_plain_text(&self) -> &Self {
        self.never_shows("\u{1b}").never_shows("\u{202e}")
    }
}

/// Returns the text of a recipe in `examples/recipes`.
fn example(path: &str) -> &'static str {
    macro_rules! recipes {
        ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../examples/recipes/", $name, ".dw")))),*] };
    }
    let all = recipes!("offline-after-sensitive", "spending-cap", "write-budget");
    all.into_iter().find(|(name, _)| *name == path).unwrap().1
}
