//! A server that misbehaves fails its own calls only, and leaves no process.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use super::{Client, Servers, Transport};
use crate::harness::processes::{self, descendants, is_alive};
use crate::harness::{Running, eventually};

/// A running box, with a client of the server `docs` and one of the well-behaved `wiki`.
struct Pair {
    docs: Client,
    wiki: Client,
    running: Running,
    servers: Servers,
}

impl Pair {
    fn start(transport: Transport, more: &str) -> Self {
        let servers = Servers::new(&[("docs", transport, more), ("wiki", Transport::Stdio, "")]);
        let running = servers.test_box.start();
        let [mut docs, wiki] = ["docs", "wiki"].map(|name| servers.joining(name));
        // A short `timeout` may pass while the server is still starting.
        eventually("it answers", || docs.request("ping", json!({})).0.get("result").is_some());
        Self { docs: docs.ready(), wiki: wiki.ready(), running, servers }
    }

    /// Has `docs` start a daemon that ignores signals. Returns the pids of both.
    fn leave_a_child(&mut self) -> [i32; 2] {
        self.docs.sh("trap '' TERM HUP INT; setsid sleep 600 >/dev/null &");
        let daemon = || processes::find(self.running.pid(), &["sleep", "600"]);
        eventually("the daemon runs", || daemon().is_some());
        [self.process("mock-server docs"), daemon().unwrap()]
    }

    /// The last process of the box whose command line ends with these words.
    fn process(&self, words: &str) -> i32 {
        let end = words.replace(' ', "\0") + "\0";
        let matches = |pid: &i32| {
            fs::read(processes::file(*pid, "cmdline"))
                .is_ok_and(|line| line.ends_with(end.as_bytes()))
        };
        descendants(self.running.pid()).into_iter().rfind(matches).unwrap()
    }
}

#[track_caller]
fn assert_gone(pids: [i32; 2]) {
    eventually("the server and its child are gone", || !pids.into_iter().any(is_alive));
}

#[test]
fn a_silent_call_times_out_and_is_cancelled_while_one_with_progress_goes_on() {
    let mut pair = Pair::start(Transport::Stdio, "timeout = '2s'");
    let patient =
        pair.docs.send("tools/call", json!({ "name": "wait", "_meta": { "progressToken": "p" } }));
    assert_eq!(pair.docs.message()["params"], json!({ "progressToken": "p", "progress": 1 }));
    let silent = pair.docs.send_call("wait", json!({}));
    pair.wiki.assert_works();
    pair.docs.reply_to(silent).error(-32002);
    eventually("the server is told", || {
        let cancelled = pair.servers.seen("docs", "notifications/cancelled");
        cancelled.iter().any(|params| params["requestId"] == silent)
    });

    // The server now answers both. The client has had its one reply to the silent call.
    let release = pair.docs.send_call("release", json!({}));
    let mut replies = [pair.docs.reply(), pair.docs.reply()];
    replies.sort_by_key(|reply| reply.0["id"].as_u64());
    for (reply, id) in replies.iter().zip([patient, release]) {
        assert_eq!((&reply.0["id"], reply.text()), (&json!(id), "{}"));
    }
    pair.docs.assert_works();
}

#[test]
fn a_server_that_dies_fails_its_pending_calls_and_can_be_started_again() {
    let mut pair = Pair::start(Transport::Stdio, "");
    let pids = pair.leave_a_child();
    let waiting = pair.wiki.send_call("wait", json!({}));
    let pending = [pair.docs.send_call("hang", json!({})), pair.docs.send_call("die", json!({}))];
    let mut failed = [(); 2].map(|()| {
        let reply = pair.docs.reply();
        assert!(reply.error(-32002).contains("docs"), "{reply:?}");
        reply.0["id"].as_u64().unwrap()
    });
    failed.sort_unstable();
    assert_eq!(failed, pending);
    pair.docs.process.wait().exits(3);
    assert_gone(pids);

    pair.wiki.send_call("release", json!({}));
    let replies = [pair.wiki.reply(), pair.wiki.reply()];
    assert!(replies.iter().any(|reply| reply.0["id"] == waiting && reply.text() == "{}"));
    pair.servers.joining("docs").ready().assert_works();
}

#[test]
fn a_server_that_ignores_the_end_of_its_input_ends_with_its_client() {
    for is_killed in [false, true] {
        let mut pair = Pair::start(Transport::Stdio, "");
        pair.servers.test_box.write("servers/docs/linger", "");
        let pids = pair.leave_a_child();
        if is_killed {
            pair.docs.send_call("hang", json!({}));
            eventually("a call is in flight", || pair.servers.frames("docs").contains("hang"));
            let alias = pair.process("mcp-docs");
            processes::signal(alias, Signal::KILL);
        } else {
            pair.docs.finish();
        }
        assert_gone(pids);
        pair.wiki.assert_works();
    }
}

#[test]
fn no_server_outlives_the_box() {
    let mut pair = Pair::start(Transport::Stdio, "");
    pair.servers.test_box.write("servers/docs/linger", "");
    let pids = pair.leave_a_child();
    processes::signal(pair.running.pid(), Signal::KILL);
    assert_gone(pids);
}

#[test]
fn a_server_that_reads_nothing_holds_up_no_other() {
    let mut pair = Pair::start(Transport::Stdio, "timeout = '2s'");
    let pids = pair.leave_a_child();
    processes::signal(pids[0], Signal::STOP);
    // More than a pipe holds.
    let id = pair.docs.send_call("echo", json!({ "text": "x".repeat(1 << 20) }));
    pair.wiki.assert_works();
    pair.docs.reply_to(id).error(-32002);
    pair.docs.finish();
    assert_gone(pids);
    pair.wiki.assert_works();
}

#[test]
fn standard_error_goes_to_the_log_escaped_and_not_to_the_client() {
    let servers = Servers::docs(Transport::Stdio);
    let mut client = servers.connect("docs");
    client.sh(r"printf 'low \033[2J tide\n%s' unfinished >&2");
    client.finish().never_shows("tide").ok();
    let log = servers.log("docs");
    assert!(["low ", "[2J tide", "unfinished"].iter().all(|part| log.contains(part)), "{log}");
    assert!(!log.contains('\x1b'), "{log:?}");
    servers.test_box.shell("cat ~/state/private/mcp/docs.log").never_shows("tide").exits(1);
}

#[test]
fn a_flood_on_standard_error_neither_blocks_nor_fills_the_disk() {
    const FLOOD: u64 = 40 << 20;
    let mut pair = Pair::start(Transport::Stdio, "");
    let half = format!("head -c {}", FLOOD / 2);
    let script = format!("yes $(seq 30) | {half} >&2; yes | tr -d '\\n' | {half} >&2; echo done");
    let id = pair.docs.send_call("sh", json!({ "script": script }));
    pair.wiki.assert_works();
    assert_eq!(pair.docs.reply_to(id).text(), "done\n");
    pair.docs.assert_works();
    pair.docs.finish().ok();
    let logs = fs::read_dir(pair.servers.test_box.at("state/private/mcp")).unwrap();
    let kept: u64 = logs.map(|log| log.unwrap().metadata().unwrap().len()).sum();
    assert!((1..FLOOD).contains(&kept), "{kept}");
}

#[test]
fn a_line_that_is_no_message_passes_as_it_would_directly_and_fails_no_call() {
    let mut pair = Pair::start(Transport::Stdio, "");
    for line in ["Server started!", "", "{\"jsonrpc\":", "[1,2]", "42"] {
        let id = pair.docs.send_call("print", json!({ "line": line }));
        assert_eq!(pair.docs.process.expect("\n"), format!("{line}\n"));
        assert_eq!(pair.docs.reply_to(id).json()["line"], line);
        pair.wiki.assert_works();
    }
    pair.docs.finish().ok();
}

#[test]
fn a_result_that_is_too_large_fails_its_call() {
    let mut pair = Pair::start(Transport::Stdio, "");
    pair.docs.call("large", json!({ "bytes": 128 << 20 })).error(-32002);
    pair.wiki.assert_works();
}

#[test]
fn a_remote_server_that_dies_fails_only_its_own_calls() {
    let mut pair = Pair::start(Transport::Json, "");
    pair.docs.send_call("hang", json!({}));
    eventually("the call is in flight", || pair.servers.frames("docs").contains("hang"));
    pair.wiki.assert_works();
    pair.servers.listening.clear();
    assert_eq!(pair.docs.reply().0["status"], 502);
    pair.wiki.assert_works();
}
