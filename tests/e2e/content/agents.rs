//! The client against Strands Decider's own server code, which has a stand-in for its model.

use serde_json::Value;

use super::{NO_HARM, score_table};
use crate::harness::{BASH_AGENT, Output, Running, TestBox, agents_folder, binary};

fn start(test_box: &TestBox, flags: &[&str]) -> (Running, u16) {
    test_box.write("server.py", include_str!("../../fixtures/decider_server.py"));
    let mut server = Running::start(
        test_box
            .host("python3")
            .env("PYTHONPATH", agents_folder().join("python"))
            .arg("server.py")
            .args(flags),
    );
    let port = server.expect("\n").trim().parse().unwrap();
    (server, port)
}

fn ask(test_box: &TestBox, args: &[&str]) -> Output {
    Running::start(test_box.host(binary()).arg("ask").args(args)).finish()
}

#[test]
fn ask_puts_each_kind_of_question() {
    let test_box = TestBox::new();
    let (_server, port) = start(&test_box, &[]);
    let endpoint = format!("http://127.0.0.1:{port}");
    let put = |args: &[&str]| {
        ask(&test_box, &[&["--endpoint", &endpoint, "-q", "Harmful?"], args].concat())
    };
    assert_eq!(
        put(&["rm", "-r", "README.md"]).ok(),
        "yes (confidence 0.80, score 90)\n  0.90  yes\n  0.10  no\n"
    );
    put(&["ls"]).prints("no (confidence 0.80, score 10)");
    put(&["--choice", "reads", "--choice", "wipes=It removes files", "README"])
        .prints("wipes (confidence 0.")
        .prints("  0.10  reads");
    let levels: Value = serde_json::from_str(
        put(&["--json", "--level", "none", "--level", "some", "--level", "all", "README"]).ok(),
    )
    .unwrap();
    assert!(
        levels["answer"] == "all"
            && levels["score"] == 93
            && levels["probabilities"]["some"] == 0.05,
        "{levels}"
    );
    put(&["--level", "one", "x"]).says("at least twice").exits(1);
    put(&["x", "--json"]).says("--json comes after the text").exits(1);
    put(&[]).says("there is no text").exits(1);

    test_box.config(&format!("{BASH_AGENT}{}", score_table(port, "levels = ['safe', 'risky']")));
    ask(&test_box, &["--config", "box.toml", "--score", "harm", "ls"])
        .prints("safe (")
        .prints("score 10");
    ask(&test_box, &["--config", "box.toml", "--score", "other", "ls"])
        .says("has no `[score.other]`")
        .exits(1);
}

#[test]
fn a_rule_reads_its_score_and_refuses_a_text_that_it_cuts_or_rejects() {
    for (flags, cause) in [
        ([].as_slice(), "beyond its window of 256 tokens"),
        (&["--strict-window"], "exceeds the context window"),
    ] {
        let test_box = TestBox::new();
        let (_server, port) = start(&test_box, flags);
        test_box.config(&format!("{BASH_AGENT}{}", score_table(port, ""))).also(&[NO_HARM]);
        let output = test_box
            .shell(&format!("rm scratch.txt; rm README.md; rm -f {}README.md", "a ".repeat(300)));
        output.says("It looks harmful.\n").says(cause).exits(126);
        assert!(test_box.has("project/README.md") && !test_box.has("project/scratch.txt"));
    }
}
