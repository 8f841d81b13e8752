//! Services that are started by hand, with no launcher, as docs/alone.md describes.

mod confinement;
mod lifecycle;
mod set_ups;
mod shell;

use std::fs;
use std::net::TcpListener;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::PathBuf;
use std::process::Command;

use bulkhead_proto::Channel;
use bulkhead_proto::v1::python_ruling::Ruling;
use bulkhead_proto::v1::{PythonRuling, ToPython, to_python};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{
    BASH_AGENT, KEY, Mock, NO_DELETES, Output, Running, SECRET, TestBox, WAIT_TIMEOUT,
};
use crate::harness::{binary, eventually, processes};
use crate::mcp::client::Client;
use crate::mcp::servers::{Servers, Transport};

const MANUAL: &str = include_str!("../../../docs/alone.md");
const UNITS: [(&str, &str); 3] = [
    ("decider", include_str!("../../../deploy/systemd/bulkhead-decider@.service")),
    ("egress", include_str!("../../../deploy/systemd/bulkhead-egress@.service")),
    ("mcp", include_str!("../../../deploy/systemd/bulkhead-mcp@.service")),
];
const SERVICES: [&str; 6] = ["decider", "egress", "files", "mcp", "python", "shell"];
const NO_DECIDER: &str = "the decider is not running";
const GET: &str = "curl -sS -H \"x-api-key: $MODEL_KEY\" https://model.test/bytes/2";

/// The block of the manual that starts with this comment.
fn example(first_line: &str) -> &'static str {
    let mut blocks = MANUAL.split("```").filter_map(|block| Some(block.split_once('\n')?.1));
    blocks.find(|block| block.starts_with(first_line)).unwrap()
}

pub fn program(service: &str) -> PathBuf {
    binary().with_file_name(format!("bulkhead-{service}"))
}

/// Prepares a service to run from `/`, where systemd starts one.
fn command(test_box: &TestBox, service: &str, args: &[&str]) -> Command {
    let mut command = test_box.host(program(service));
    command.current_dir("/").arg("--config").arg(test_box.at("box.toml")).args(args);
    command
}

#[track_caller]
fn started(command: &mut Command) -> Running {
    let mut running = Running::start(command);
    running.expect_error("NOT confined");
    running
}

#[track_caller]
pub fn start(test_box: &TestBox, service: &str) -> Running {
    started(&mut command(test_box, service, &[]))
}

/// Runs a service that is expected to end by itself, as when its start is refused.
fn attempt(test_box: &TestBox, service: &str, args: &[&str]) -> Output {
    Running::start(&mut command(test_box, service, args)).finish()
}

#[track_caller]
fn stop(running: Running, signal: Signal) -> Output {
    processes::signal(running.pid(), signal);
    running.wait()
}

pub fn broker(test_box: &TestBox, name: &str) -> Client {
    Client::start(&mut command(test_box, "mcp", &[name]))
}

/// A program on the host that has been given the gateway's variables, and not the key.
fn client_command(test_box: &TestBox, script: &str) -> Command {
    let mut command = test_box.host("sh");
    command.env_remove("MODEL_KEY").arg("-c");
    command.arg(format!("set -a; . ./state/gateway/client.env; set +a; {script}"));
    command
}

fn client(test_box: &TestBox, script: &str) -> Output {
    Running::start(&mut client_command(test_box, script)).finish()
}

fn edit_config(test_box: &TestBox, old: &str, new: &str) {
    let config = test_box.read("box.toml");
    assert!(config.contains(old), "{config}");
    test_box.write("box.toml", &config.replacen(old, new, 1));
}

fn model_box() -> (TestBox, Mock) {
    let mut test_box = TestBox::new();
    let mock = Mock::start(&mut test_box, &json!({ "steps": [] }));
    test_box.config(&mock.tables()).policy(&[&Mock::permit("model.test")]);
    (test_box, mock)
}

fn servers(declared: &[(&'static str, Transport, &str)]) -> Servers {
    let servers = Servers::new(declared);
    edit_config(&servers.test_box, BASH_AGENT, "");
    servers
}

/// Sets up both the stdio server `docs` and the mock model.
fn both() -> (Servers, Mock) {
    let mut servers = servers(&[("docs", Transport::Stdio, "")]);
    let mock = Mock::start(&mut servers.test_box, &json!({ "steps": [] }));
    edit_config(&servers.test_box, "[network]\nhosts = {  }\nca_files = []\n", &mock.tables());
    servers.rules(&[&Mock::permit("model.test")]);
    (servers, mock)
}

fn names_in_status(test_box: &TestBox) -> Vec<String> {
    let status: Value = test_box.bulkhead("status", &["--json"]).ok().parse().unwrap();
    let services = status["services"].as_array().unwrap().iter();
    services.map(|service| service["name"].as_str().unwrap().into()).collect()
}

#[track_caller]
fn assert_confined(pid: i32) {
    for thread in fs::read_dir(processes::file(pid, "task")).unwrap() {
        let thread = thread.unwrap().file_name().to_str().unwrap().parse().unwrap();
        let status = ["Seccomp", "NoNewPrivs", "CapPrm"].map(|key| processes::status(thread, key));
        // A thread may have ended meanwhile.
        if let [Some(seccomp), Some(privileges), Some(capabilities)] = status {
            assert_eq!([seccomp, privileges, capabilities], ["2", "1", "0000000000000000"]);
        }
    }
}
