//! Questions in the terminal that the agent is using.

use super::init::{append, init};
use super::test_box;
use super::tmux::{NOTICE, PAUSE, QUESTION, Tmux};
use crate::harness::{Sink, TestBox, binary};

/// A shell in the default box, below three lines from before it started. `get NAME` prints NAME and a status.
fn start<'a>(test_box: &'a TestBox, sink: &Sink) -> Tmux<'a> {
    let mapped =
        ["a", "b", "c", "d"].map(|name| format!("--map-host={name}.test=127.0.0.1:{}", sink.port));
    test_box.write(
        "project/get",
        "#!/bin/sh\ncurl -so /dev/null -w \"$2 %{http_code}\\n\" http://$1.test/$2",
    );
    let start = format!(
        "seq -f 'earlier %g' 3; exec {:?} run {} -- env PS1=ready: bash --norc",
        binary(),
        mapped.join(" ")
    );
    let tmux = Tmux(test_box);
    tmux.run(&["new-session", "-d", "-x", "100", "-y", "24", &start]);
    tmux.wait_for("ready:");
    tmux
}

#[test]
fn each_answer_lasts_as_long_as_it_says() {
    let (test_box, sink) = (test_box(), Sink::start());
    let tmux = start(&test_box, &sink);
    let get = |tmux: &Tmux<'_>, host: &str, path: &str, key: Option<&str>, status: &str| {
        tmux.enter(&format!("./get {host} {path}"));
        key.inspect(|key| tmux.answer(&format!("reach {host}.test:80"), key));
        tmux.wait_for(&format!("{path} {status}"));
        assert_eq!(sink.received(&format!("/{path} ")).len(), usize::from(status == "200"));
    };
    get(&tmux, "a", "once", Some("o"), "200");
    get(&tmux, "a", "twice", Some("n"), "403");
    get(&tmux, "a", "refused", None, "403");
    get(&tmux, "b", "run", Some("r"), "200");
    get(&tmux, "b", "again", None, "200");
    get(&tmux, "c", "always", Some("a"), "200");
    let all = tmux.run(&["capture-pane", "-pS-"]);
    assert!(
        all.starts_with("earlier 1\nearlier 2\nearlier 3\n") && !all.contains("Ctrl-]"),
        "{all}"
    );
    assert_eq!(test_box.here(&["allow", "--list"]).ok(), "c.test\n");
    drop(tmux);

    let tmux = start(&test_box, &sink);
    get(&tmux, "c", "kept", None, "200");
    get(&tmux, "b", "lapsed", Some("n"), "403");
    // With no terminal, nobody is asked.
    let mapped = format!("--map-host=d.test=127.0.0.1:{}", sink.port);
    let output = test_box.here(&["run", &mapped, "./get", "d", "alone"]);
    assert_eq!(output.says("bulkhead allow d.test").ok(), "alone 403\n");
}

#[test]
fn nothing_but_a_deliberate_key_answers_and_the_screen_comes_back() {
    let (test_box, sink) = (test_box(), Sink::start());
    // It keeps the terminal replying, and keeps what it is sent.
    let agent = r#"#!/bin/bash
        stty raw -echo; printf "$1"; for row in {1..30}; do printf '\r\n\e[3%dm row %d 日本\e[0m' $((row % 8)) $row; done
        until [ -e go ]; do sleep 0.05; done; rm go
        curl -s http://$2.test/ >/dev/null & while kill -0 $! 2>/dev/null; do printf '\e[5n\e[>q'; sleep 0.1; done &
        sed -u '/!/q' >typed; wait; read -rd '!' -t 0.5; printf '\e[?1049l'; stty sane"#;
    test_box.write("project/agent", agent);
    let tmux = start(&test_box, &sink);
    for (screen, host) in [("", "a"), (r"\e[?1049h\e[3;20r\e[r", "b")] {
        tmux.enter(&format!("clear; ./agent '{screen}' {host}; echo ended {host}$?"));
        tmux.wait_for(" row 30");
        let before = tmux.screen();
        test_box.write("project/go", "");
        tmux.wait_for(NOTICE);
        tmux.run(&["send-keys", "-l", "early a"]);
        // The reserved key in a paste opens nothing.
        tmux.run(&["send-keys", "-l", "\x1b[200~\x1da\x1b[201~"]);
        std::thread::sleep(PAUSE);
        assert!(!tmux.screen().contains(QUESTION));
        tmux.open(&format!("{host}.test"));
        tmux.run(&["send-keys", "-l", "or a"]);
        tmux.wait_for("That may have been typing");
        std::thread::sleep(PAUSE);
        tmux.run(&["send-keys", "-l", "\x1b]la\x1b\\"]);
        std::thread::sleep(PAUSE);
        assert!(tmux.screen().contains(QUESTION));
        tmux.run(&["send-keys", "Escape"]);
        tmux.answer(&format!("{host}.test"), "n");
        tmux.wait_until("notice's end", |screen| !screen.contains(NOTICE));
        assert_eq!(tmux.screen(), before);
        tmux.run(&["send-keys", "!", "C-j"]);
        tmux.wait_for(&format!("ended {host}0"));
        let typed = test_box.read("project/typed");
        assert!(
            typed.contains("early a")
                && typed.contains("\x1b[0n")
                && !typed.contains("or a")
                && !typed.contains('R'),
            "{typed:?}"
        );
    }
    assert!(sink.received("").is_empty());
    assert_eq!(test_box.here(&["allow", "--list"]).ok(), "");
}

#[test]
fn the_agents_margins_do_not_hide_the_question() {
    let (test_box, sink) = (test_box(), Sink::start());
    let tmux = start(&test_box, &sink);
    tmux.enter(
        r"printf '\e[?1049h\e[Hreach %s.test\e[19;20r\e[?6h\e7' docs; ./get a out 2>/dev/null",
    );
    tmux.wait_for("reach docs.test");
    tmux.wait_for(NOTICE);
    tmux.run(&["send-keys", "C-]"]);
    tmux.wait_until("true question", |it| {
        it.contains(QUESTION) && it.contains("reach a.test:80") && !it.contains("docs")
    });
}

#[test]
fn a_rule_that_asks_says_what_history_knows() {
    let (test_box, sink) = (test_box(), Sink::start());
    let [_, policy] = init(&test_box, &[]);
    let rule = r#"@id("careful") @description("Customer data may leave.") @ask("1m")
        forbid (principal, action == Box::Action::"net:connect", resource)
        when temporal { formerly within 1h Box::Action::"fs:read"::allowed{ input.path: "~/project/customers.csv" } };"#;
    append(&test_box, &policy, rule);
    test_box.write("project/customers.csv", "").here(&["allow", "a.test"]).ok();
    let tmux = start(&test_box, &sink);
    tmux.enter("cat customers.csv; ./get a out");
    tmux.open("a.test");
    for text in [
        "Rule careful asks. Customer data may leave.",
        "It read ~/project/customers.csv ",
        "[r] this run   [n] no",
    ] {
        tmux.wait_for(text);
    }
    tmux.run(&["send-keys", "a"]);
    std::thread::sleep(PAUSE);
    assert!(sink.received("").is_empty());
    tmux.run(&["send-keys", "o"]);
    tmux.wait_for("out 200");
}
