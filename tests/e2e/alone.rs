//! Services that are started by hand, with no launcher, as docs/alone.md describes.

use std::fs;
use std::net::TcpListener;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::PathBuf;
use std::process::Command;

use bulkhead_wire::Link;
use bulkhead_wire::proto::python_ruling::Ruling;
use bulkhead_wire::proto::{PythonRuling, ToPython, to_python};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{BASH_AGENT, KEY, Mock, NO_DELETES, PATIENCE, Ran, Running, SECRET, Site};
use crate::harness::{binary, eventually, processes};
use crate::mcp::client::Client;
use crate::mcp::servers::{Servers, Transport};

const MANUAL: &str = include_str!("../../docs/alone.md");
const UNITS: [(&str, &str); 3] = [
    ("decider", include_str!("../../deploy/systemd/bulkhead-decider@.service")),
    ("egress", include_str!("../../deploy/systemd/bulkhead-egress@.service")),
    ("mcp", include_str!("../../deploy/systemd/bulkhead-mcp@.service")),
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

/// From `/`, where systemd starts a service.
fn command(site: &Site, service: &str, args: &[&str]) -> Command {
    let mut command = site.host(program(service));
    command.current_dir("/").arg("--config").arg(site.at("box.toml")).args(args);
    command
}

#[track_caller]
fn started(command: &mut Command) -> Running {
    let mut running = Running::start(command);
    running.expect_error("NOT confined");
    running
}

#[track_caller]
pub fn start(site: &Site, service: &str) -> Running {
    started(&mut command(site, service, &[]))
}

fn attempt(site: &Site, service: &str, args: &[&str]) -> Ran {
    Running::start(&mut command(site, service, args)).finish()
}

#[track_caller]
fn stop(running: Running, signal: Signal) -> Ran {
    processes::signal(running.pid(), signal);
    running.wait()
}

pub fn broker(site: &Site, name: &str) -> Client {
    Client::start(&mut command(site, "mcp", &[name]))
}

/// A program on the host that has been given the gateway's variables, and not the key.
fn client_command(site: &Site, script: &str) -> Command {
    let mut command = site.host("sh");
    command.env_remove("MODEL_KEY").arg("-c");
    command.arg(format!("set -a; . ./state/gateway/client.env; set +a; {script}"));
    command
}

fn client(site: &Site, script: &str) -> Ran {
    Running::start(&mut client_command(site, script)).finish()
}

fn edit_config(site: &Site, old: &str, new: &str) {
    let config = site.read("box.toml");
    assert!(config.contains(old), "{config}");
    site.write("box.toml", &config.replacen(old, new, 1));
}

fn model_site() -> (Site, Mock) {
    let mut site = Site::new();
    let mock = Mock::start(&mut site, &json!({ "steps": [] }));
    site.config(&mock.tables()).policy(&[&Mock::permit("model.test")]);
    (site, mock)
}

fn servers(declared: &[(&'static str, Transport, &str)]) -> Servers {
    let servers = Servers::new(declared);
    edit_config(&servers.site, BASH_AGENT, "");
    servers
}

/// The stdio server `docs`, and the model.
fn both() -> (Servers, Mock) {
    let mut servers = servers(&[("docs", Transport::Stdio, "")]);
    let mock = Mock::start(&mut servers.site, &json!({ "steps": [] }));
    edit_config(&servers.site, "[network]\nhosts = {  }\nca_files = []\n", &mock.tables());
    servers.rules(&[&Mock::permit("model.test")]);
    (servers, mock)
}

fn names_in_status(site: &Site) -> Vec<String> {
    let status: Value = site.bulkhead("status", &["--json"]).ok().parse().unwrap();
    let services = status["services"].as_array().unwrap().iter();
    services.map(|service| service["name"].as_str().unwrap().into()).collect()
}

#[test]
fn each_service_has_its_own_help_and_version() {
    let site = Site::new();
    for service in SERVICES {
        let run = |args: &[&str]| Running::start(site.host(program(service)).args(args)).finish();
        let help = run(&["--help"]);
        assert!(help.ok().contains(&format!("Usage: bulkhead-{service} ")), "{}", help.stdout);
        assert!(help.ok().contains("NOT confined") || help.ok().contains("cannot run alone"));
        let version = format!("bulkhead-{service} {}\n", env!("CARGO_PKG_VERSION"));
        assert_eq!(run(&["--version"]).ok(), version);
        run(&[]).exits(2).says(&format!("bulkhead-{service} --help"));
    }
    attempt(&site, "shell", &[]).exits(1).says("cannot run alone").says("bulkhead shell");
    assert!(!site.has("state"));
}

#[test]
fn the_manuals_proxy_adds_the_key_and_denies_the_rest() {
    let (site, mock) = model_site();
    let hosts =
        ["api", "www"].map(|name| format!("'{name}.example.com' = '127.0.0.1:{}'", mock.port));
    let network =
        format!("[network]\nhosts = {{ {} }}\nca_files = ['mock/root.pem']", hosts.join(", "));
    // The mock's certificate has only its own names.
    let local = |text: &str| {
        text.replace("api.example.com", "model.test").replace("www.example.com", "other.test")
    };
    site.write("box.toml", &local(&format!("{}{network}", example("# box.toml: a proxy"))));
    site.write("policy.dw", &local(example("// policy.dw: a proxy")));
    let decider = start(&site, "decider");
    let mut gateway = started(&mut command(&site, "egress", &["--listen", "127.0.0.1:0"]));
    assert_eq!(
        gateway.expect("no_proxy=127.0.0.1,localhost\n"),
        site.read("state/gateway/client.env")
    );

    let script = local(example("# the client"));
    let ran =
        Running::start(site.host("sh").env_remove("MODEL_KEY").args(["-c", &script])).finish();
    assert!(ran.stdout.contains("mock: no such route"), "{}{}", ran.stdout, ran.stderr);
    ran.says("403").never_shows(KEY);
    let requests = Mock::requests(&site);
    assert!(requests.len() == 1 && requests[0].to_string().contains(KEY), "{requests:?}");
    assert!(!site.read("state/gateway/client.env").contains(KEY));

    stop(gateway, Signal::INT).exits(0).never_shows(KEY);
    stop(decider, Signal::TERM).exits(0);
    let decisions = site.decisions().join("\n");
    assert!(decisions.contains("permit agent http:request"), "{decisions}");
    assert!(decisions.contains("deny agent net:connect other.test"), "{decisions}");
    site.bulkhead("log", &["--verify"]).ok();
}

#[test]
fn the_manuals_broker_passes_one_tool_and_stops_another() {
    let servers = Servers::docs(Transport::Stdio);
    let site = &servers.site;
    let config = example("# box.toml: a broker").replace("notes-server", "mock-server");
    site.write("box.toml", &config.replace("~/notes", "~/servers/docs"));
    site.write("policy.dw", example("// policy.dw: a broker"));
    let _decider = start(site, "decider");

    let settings: Value = example("{").parse().unwrap();
    let words = settings["mcpServers"]["notes"]["args"].as_array().unwrap().iter();
    let args: Vec<_> = words
        .map(|word| word.as_str().unwrap().replace("/home/me", site.home.to_str().unwrap()))
        .collect();
    let connect = || Client::start(site.host(program("mcp")).args(&args)).ready();
    let status: Value = site.bulkhead("status", &["--json"]).ok().parse().unwrap();
    UnixStream::connect(status["admin_socket"].as_str().unwrap()).unwrap();
    let mut clients = [connect(), connect(), connect()];
    assert_eq!(names_in_status(site), ["decider", "mcp.notes", "mcp.notes", "mcp.notes"]);
    for client in &mut clients {
        client.assert_works();
        assert!(client.call("erase", json!({})).error(-32001).contains("[policy: no_erasing]"));
    }
    for client in clients {
        let ran = client.finish();
        assert!(ran.ok().lines().all(|line| line.parse::<Value>().unwrap()["jsonrpc"] == "2.0"));
        ran.says("NOT confined").says("has no network");
    }
    assert_eq!(servers.arguments("echo", "text").as_array().unwrap().len(), 3);
    assert_eq!(servers.seen("docs", "tools/call").len(), 3);
    attempt(site, "mcp", &["nodes"]).exits(1).says("no stdio server \"nodes\"").says("(notes)");
    attempt(site, "mcp", &[]).exits(1).says("no HTTP MCP server");
}

#[test]
fn an_mcp_call_closes_the_network_here_and_in_a_later_box() {
    let (servers, _mock) = both();
    let site = &servers.site;
    servers.rules(&[&Mock::permit("model.test"), example("// one history")]);
    let running = [start(site, "decider"), start(site, "egress")];
    let mut desktop = broker(site, "docs").ready();
    desktop.assert_works();
    assert_eq!(client(site, GET).ok(), "xx");

    desktop.passes("find", json!({ "shelf": "customers" }));
    client(site, GET).says("403");
    desktop.finish().ok();
    let is_the_denial = |line: &String| line.ends_with(" offline_after_find");
    eventually("the denial is logged", || site.decisions().iter().any(is_the_denial));

    running.into_iter().for_each(|service| _ = stop(service, Signal::KILL));
    let boxed = site
        .host(binary())
        .current_dir(site.at("project"))
        .args(["shell", "--config", "../box.toml", "-c", GET])
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&boxed.stderr);
    assert!(said.contains("[policy: offline_after_find]"), "{said}");
}

#[test]
fn a_budget_the_authority_and_the_placeholder_outlast_each_restart() {
    let (servers, _mock) = both();
    let site = &servers.site;
    let budget = r#"@id("budget") forbid (principal, action == Box::Action::"http:request", resource)
        when temporal { count_within(1h, Box::Action::"http:request"::allowed{}) >= 4 };
        @id("calls") forbid (principal, action == docs::Action::"echo", resource)
        when temporal { count_within(1h, docs::Action::"echo"::allowed{}) >= 3 };"#;
    servers.rules(&[&Mock::permit("model.test"), budget]);
    let (mut decider, mut gateway) = (start(site, "decider"), start(site, "egress"));
    let told =
        || ["client.env", "cert.pem"].map(|name| site.read(&format!("state/gateway/{name}")));
    let (at_first, mut desktop) = (told(), broker(site, "docs").ready());

    for signal in [Signal::KILL, Signal::TERM] {
        stop(gateway, signal);
        gateway = start(site, "egress");
        assert_eq!(client(site, GET).ok(), "xx");
        stop(decider, signal);
        decider = start(site, "decider");
        assert_eq!(client(site, GET).ok(), "xx");
        // The client does not list the tools again.
        desktop.assert_works();
    }
    assert_eq!(told(), at_first);
    assert!(client(site, GET).stdout.contains("[policy: budget]"));

    stop(desktop.process, Signal::KILL);
    let mut desktop = broker(site, "docs").ready();
    desktop.assert_works();
    assert!(desktop.call("echo", json!({ "text": "" })).error(-32001).contains("[policy: calls]"));
    assert_eq!(servers.seen("docs", "tools/call").len(), 3);
}

#[test]
fn without_the_decider_nothing_passes_until_it_comes() {
    let (servers, _mock) = both();
    let site = &servers.site;
    let mut gateway = Running::start(&mut command(site, "egress", &[]));
    gateway.expect_error(NO_DECIDER);
    gateway.expect_error("NOT confined");
    let mut desktop = broker(site, "docs");
    desktop.initialize("2025-11-25");
    assert!(desktop.call("echo", json!({ "text": "" })).error(-32001).contains(NO_DECIDER));
    assert!(client(site, "curl -sS http://model.test/early").ok().contains(NO_DECIDER));
    assert!(servers.seen("docs", "tools/call").is_empty());
    assert!(!site.has("mock/log") || Mock::requests(site).is_empty());
    assert_eq!(names_in_status(site), ["egress", "mcp.docs"]);

    let _decider = start(site, "decider");
    eventually("the gateway is back", || client(site, GET).stdout == "xx");
    eventually("the broker is back", || {
        desktop.request("tools/list", json!({})).0.get("result").is_some()
    });
    desktop.assert_works();
}

#[test]
fn an_http_server_is_reached_only_through_its_broker() {
    let servers = servers(&[("docs", Transport::Json, "")]);
    let site = &servers.site;
    servers.rules(&[
        r#"@id("no_wipe") forbid (principal, action == docs::Action::"wipe", resource);"#,
    ]);
    let _running = [start(site, "decider"), start(site, "egress")];
    let ping = r#"curl -sS -H 'content-type: application/json' -d '{"jsonrpc":"2.0","id":1,"method":"ping"}' https://docs.test/json"#;
    assert!(client(site, ping).ok().contains("bulkhead-mcp is not running"));
    assert_eq!(servers.frames("docs"), "");

    for signal in [Signal::KILL, Signal::TERM] {
        let exchanges = start(site, "mcp");
        attempt(site, "mcp", &[]).exits(1).says("another bulkhead-mcp");
        let bridge = "exec python3 project/bridge.py https://docs.test/json";
        let mut desktop = Client::start(&mut client_command(site, bridge)).ready();
        desktop.assert_works();
        assert!(desktop.call("wipe", json!({})).error(-32001).contains("[policy: no_wipe]"));
        stop(exchanges, signal);
        assert!(client(site, ping).ok().contains("bulkhead-mcp is not running"));
    }
    assert_eq!(servers.seen("docs", "tools/call").len(), 2);
}

#[test]
fn the_operators_verbs_work_on_a_long_path_and_a_second_holder_is_refused() {
    let (site, _mock) = model_site();
    let long = "deep-".repeat(30);
    edit_config(&site, "\"state\"", &format!("\"{long}\""));
    edit_config(&site, "[network]", &format!("{BASH_AGENT}[network]"));
    std::os::unix::fs::symlink(&long, site.at("state")).unwrap();
    let (decider, gateway) = (start(&site, "decider"), start(&site, "egress"));
    assert_eq!(site.service("decider")["pid"], decider.pid());
    assert_eq!(site.service("egress")["pid"], gateway.pid());
    attempt(&site, "decider", &[]).exits(1).says("in use by another decider");
    attempt(&site, "egress", &[]).exits(1).says("another bulkhead-egress");
    site.agent("true").exits(1).says("in use by another run");
    site.shell("true").exits(1).says("runs alone");

    assert_eq!(client(&site, GET).ok(), "xx");
    let reload = || {
        Running::start(site.host(binary()).args(["policy", "reload", "--config", "box.toml"]))
            .finish()
    };
    site.policy(&["permit"]);
    reload().exits(1).says("keeps its current policy");
    site.policy(&[]);
    reload().ok();
    client(&site, GET).says("403");

    // The file, and not the last reload, is what a new decider goes by.
    stop(decider, Signal::TERM).ok();
    site.policy(&[&Mock::permit("model.test")]);
    let decider = start(&site, "decider");
    assert_eq!(client(&site, GET).ok(), "xx");

    [gateway, decider].into_iter().for_each(|service| _ = stop(service, Signal::TERM).ok());
    site.bulkhead("status", &[]).exits(1).says("not running");
    let boxed = site.start();
    attempt(&site, "decider", &[]).exits(1).says("in use by another decider or run");
    boxed.finish().ok();
}

#[test]
fn a_lost_history_or_a_bad_policy_refuses_the_start() {
    let site = Site::new();
    site.policy(&["permit"]);
    attempt(&site, "decider", &[]).exits(1).says("policy.dw");
    site.also(&[]);
    stop(start(&site, "decider"), Signal::KILL);
    fs::remove_dir_all(site.at("state/private/history")).unwrap();
    attempt(&site, "decider", &[]).exits(1).says("history");
}

#[test]
fn what_a_gateway_kept_is_left_alone_if_it_is_damaged_or_of_a_later_format() {
    let (site, _mock) = model_site();
    stop(start(&site, "egress"), Signal::TERM).exits(0);
    for name in ["authority", "entrances"] {
        let path = format!("state/private/gateway/{name}.json");
        let kept = site.read(&path);
        let later = kept.replace(r#""version":1"#, r#""version":2"#);
        for (content, cause) in [(later.as_str(), "has format 2"), (&kept[1..], "is damaged")] {
            site.write(&path, content);
            attempt(&site, "egress", &[]).exits(1).says(&format!("{name}.json {cause}"));
            assert_eq!(site.read(&path), content);
        }
        site.write(&path, &kept);
    }
    stop(start(&site, "egress"), Signal::TERM).exits(0);
}

#[test]
fn the_gateway_refuses_a_start_that_is_probably_a_mistake() {
    let (mut site, _mock) = model_site();
    attempt(&site, "egress", &["--listen", "0.0.0.0:0"]).exits(1).says("--allow-remote-clients");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    attempt(&site, "egress", &["--listen", &taken.local_addr().unwrap().to_string()])
        .exits(1)
        .says("cannot listen");

    stop(start(&site, "egress"), Signal::TERM).ok();
    let again = format!("'{}' --config box.toml", program("egress").display());
    client(&site, &again).exits(1).says("its own placeholder");
    client(&site, &format!("MODEL_KEY=other {again}")).exits(1).says("is this gateway");
    site.variables.clear();
    attempt(&site, "egress", &[]).exits(1).says("MODEL_KEY is not set");
}

#[test]
fn a_secret_file_is_renewed_and_the_log_is_exported() {
    let (site, _mock) = model_site();
    site.write("keys/model", "first-key-1234\n");
    edit_config(
        &site,
        "\"env://MODEL_KEY\"",
        "\"file://~/keys/model\"\nsecret.env = \"MODEL_KEY\"",
    );
    edit_config(
        &site,
        "[network]",
        "[telemetry.copy]\nkind = \"file\"\ndestination = \"copy.jsonl\"\n[network]",
    );
    let (_decider, gateway) = (start(&site, "decider"), start(&site, "egress"));
    let sent = || {
        client(&site, "curl -sS -H \"x-api-key: $MODEL_KEY\" https://model.test/").ok();
        Mock::requests(&site).last().unwrap().to_string()
    };
    assert!(sent().contains("first-key-1234"));
    site.write("keys/new", "second-key-5678\n");
    fs::rename(site.at("keys/new"), site.at("keys/model")).unwrap();
    assert!(sent().contains("second-key-5678"));
    client(&site, "curl -sS https://other.test/").says("403");
    eventually("the denial is exported", || site.read("copy.jsonl").contains("other.test"));

    let [reader] = processes::descendants(gateway.pid())[..] else { panic!("no one reader") };
    assert_confined(reader);
    stop(gateway, Signal::KILL);
    eventually("the reader has gone", || !processes::is_alive(reader));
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

#[test]
fn every_process_is_confined_or_does_not_start() {
    let (servers, _mock) = both();
    let site = &servers.site;
    for (service, args) in
        [("decider", &[][..]), ("egress", &[]), ("mcp", &["docs"]), ("python", &[])]
    {
        let mut command = command(site, service, args);
        Running::start(command.env("BULKHEAD_LANDLOCK_ABI", "0"))
            .finish()
            .exits(1)
            .says("Landlock");
    }
    let running = ["decider", "egress", "python"].map(|service| start(site, service));
    let desktop = broker(site, "docs").ready();
    for pid in running.iter().chain([&desktop.process]).map(Running::pid) {
        [pid].into_iter().chain(processes::descendants(pid)).for_each(assert_confined);
    }
    // Only root can read the gateway's variables, which hold the key.
    let variables = fs::read(processes::file(running[1].pid(), "environ"));
    assert_eq!(variables.is_ok(), rustix::process::geteuid().is_root());
}

#[test]
fn a_service_cannot_reach_a_file_outside_its_own_folders() {
    let servers = servers(&[("docs", Transport::Stdio, "")]);
    let site = &servers.site;
    let decider = start(site, "decider");
    // An operator has moved the server's log, and left a link.
    site.write("moved.log", "");
    std::os::unix::fs::symlink(site.at("moved.log"), site.at("state/private/mcp/docs.log"))
        .unwrap();
    let ran = Running::start(command(site, "mcp", &["docs"]).env("BULKHEAD_LOG", "debug")).finish();
    ran.exits(0).says("a line was not logged").says("Permission denied");
    assert_eq!(site.read("moved.log"), "");

    stop(decider, Signal::TERM).ok();
    for file in fs::read_dir(site.at("state/private/history")).unwrap().map(Result::unwrap) {
        let moved = site.home.join(file.file_name());
        fs::rename(file.path(), &moved).unwrap();
        std::os::unix::fs::symlink(moved, file.path()).unwrap();
    }
    attempt(site, "decider", &[]).exits(1).says("Permission denied");
}

#[test]
fn a_server_has_its_lists_its_variables_and_only_the_gateways_port() {
    let (servers, mock) = both();
    let site = &servers.site;
    site.write("shelf/open", "open\n").write("shelf/shut", "shut\n");
    edit_config(
        site,
        "read = ['servers/docs']",
        "deny = ['shelf/shut'], read = ['servers/docs', 'shelf']",
    );
    edit_config(site, "type = 'stdio'", "type = 'stdio'\nenv = { TIDE = 'high' }");
    let only_the_server = r#"permit (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource)
        when { context.input.caller == "mcp.docs" };"#;
    servers.rules(&[only_the_server]);
    let _decider = start(site, "decider");
    let direct =
        format!("curl -sS --noproxy '*' http://127.0.0.1:{}/bytes/2 || echo closed", mock.port);
    let old_kernel =
        || Client::start(command(site, "mcp", &["docs"]).env("BULKHEAD_LANDLOCK_ABI", "2"));

    assert_eq!(broker(site, "docs").ready().sh(&direct), "closed\n");
    let _gateway = start(site, "egress");
    assert_eq!(old_kernel().ready().sh(&direct), "closed\n");
    let mut desktop = broker(site, "docs").ready();
    assert_eq!(desktop.sh(&direct), "closed\n");
    assert_eq!(desktop.sh(GET), "xx");
    client(site, GET).says("403");

    for mut desktop in [desktop, old_kernel().ready()] {
        let closed = "project/.env box.toml shelf/shut state/private/gateway/authority.json";
        assert_eq!(desktop.sh(&format!("cd; cat {closed} shelf/open; touch shelf/new")), "open\n");
        assert!(!site.has("shelf/new"));
        let variables = desktop.sh("env");
        assert!(
            variables.contains("TIDE=high")
                && !variables.contains(KEY)
                && !variables.contains(SECRET)
        );
        assert_eq!(
            desktop.sh("echo kept >\"$(mktemp)\" && mkdir -p \"$npm_config_cache\" && echo yes"),
            "yes\n"
        );
    }
    assert!(site.has("state/private/mcp-cache/docs/npm"));

    edit_config(site, "type = 'stdio'", "type = 'stdio'\nnetwork.contain_egress = false");
    assert_eq!(broker(site, "docs").ready().sh(&direct), "xx");
}

#[test]
fn no_process_is_left_however_a_broker_ends() {
    let servers = servers(&[("docs", Transport::Stdio, "")]);
    let site = &servers.site;
    site.write("servers/docs/linger", "");
    let _decider = start(site, "decider");
    for ending in ["input", "kill", "term", "crash"] {
        let mut desktop = broker(site, "docs").ready();
        desktop.sh("setsid sleep 600 >/dev/null 2>&1 &");
        let family = processes::descendants(desktop.process.pid());
        assert_eq!(family.len(), 3, "{ending}");
        match ending {
            "input" => drop(desktop.finish()),
            "kill" => drop(stop(desktop.process, Signal::KILL)),
            "term" => drop(stop(desktop.process, Signal::TERM).ok()),
            _ => {
                desktop.call("die", json!({})).error(-32002);
                desktop.process.wait().exits(3).says("docs.log");
            }
        }
        eventually(ending, || !family.iter().copied().any(processes::is_alive));
    }

    // A client that goes in the middle of a call. It never reads, and ends once the server has the call.
    let call = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"hang"}}"#;
    let script = r#"echo "$1" | "$0" --config box.toml docs | until grep -q hang servers/docs/seen; do sleep 0.05; done"#;
    Running::start(site.host("sh").args(["-c", script]).arg(program("mcp")).arg(call))
        .finish()
        .ok();
}

#[test]
fn the_view_is_mounted_at_a_folder_until_its_checkpoint_ends() {
    let site = Site::new();
    site.config(example("# box.toml: a view")).also(&[NO_DELETES]);
    fs::create_dir(site.at("view")).unwrap();
    let run = |script: &str| Running::start(site.host("sh").args(["-c", script])).finish();
    let mount =
        |point: &str| command(&site, "files", &["--mount", site.at(point).to_str().unwrap()]);
    Running::start(&mut mount("project")).finish().exits(1).says("overlaps");
    let view = site.at("view");
    attempt(&site, "files", &["--mount", view.to_str().unwrap(), "/usr"]).exits(1).says("no root");

    let decider = start(&site, "decider");
    for signal in [Signal::TERM, Signal::KILL] {
        let files = started(&mut mount("view"));
        assert_confined(files.pid());
        assert_eq!(names_in_status(&site), ["decider", "files"]);
        let work = "cd view && mkdir -p src && echo low >src/tide && sed -i s/low/high/ src/tide && cat README.md && ls";
        assert_eq!(run(work).ok(), "Tides\nREADME.md\nscratch.txt\nsrc\n");
        assert_eq!(site.read("project/src/tide"), "high\n");
        run("cat view/.env").exits(1).says("Permission denied").never_shows(SECRET);
        run("rm -f view/scratch.txt").exits(1);
        assert!(site.has("project/scratch.txt"));
        site.write("project/outside", "seen\n");
        assert_eq!(run("cat view/outside").ok(), "seen\n");
        fs::remove_file(site.at("project/outside")).unwrap();
        stop(files, signal);
        assert_eq!(fs::read_dir(&view).unwrap().count(), 0);
    }

    let files = started(&mut mount("view"));
    stop(decider, Signal::TERM).ok();
    run("cat view/README.md").exits(1).says("Permission denied");
    stop(files, Signal::TERM).exits(0).says(NO_DECIDER);
    site.assert_logged(&["deny agent fs:read ~/project/.env no_env"]);
}

#[test]
fn the_python_checkpoint_rules_on_its_socket() {
    let site = Site::new();
    site.config("").policy(&[
        r#"@id("no_pip") forbid (principal, action == Box::Action::"python:run", resource)
        when { context.input has module && context.input.module == "pip" };"#,
    ]);
    let _running = [start(&site, "decider"), start(&site, "python")];
    let rule = |module: &str| {
        let link = Link::from(UnixStream::connect(site.at("state/run/python.sock")).unwrap());
        let args = vec![b"-m".to_vec(), module.into()];
        let run =
            to_python::Run { caller: "agent".into(), args, cwd: b"/".into(), ..Default::default() };
        link.send(&ToPython { body: Some(to_python::Body::Run(run)) }).unwrap();
        link.receive::<PythonRuling>().unwrap().ruling.unwrap()
    };
    assert!(matches!(rule("json"), Ruling::Permitted(_)));
    assert!(matches!(rule("pip"), Ruling::Refused(denial) if denial.contains("[policy: no_pip]")));
}

#[test]
fn the_units_verify_and_their_commands_report_ready() {
    let servers = servers(&[("docs", Transport::Json, "")]);
    let site = &servers.site;
    let link = |target: PathBuf, name: &str| {
        fs::create_dir_all(site.at(name).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, site.at(name)).unwrap();
    };
    link(binary().with_file_name(""), ".cargo/bin");
    link(site.home.clone(), ".config/bulkhead/work");
    site.write("runtime/.keep", "");
    for (service, unit) in UNITS {
        site.write(&format!(".config/systemd/user/bulkhead-{service}@.service"), unit);
    }
    let mut verify = site.host("systemd-analyze");
    verify.env("XDG_RUNTIME_DIR", site.at("runtime")).args(["--user", "--man=no", "verify"]);
    verify.args(UNITS.map(|(service, _)| format!("bulkhead-{service}@work.service")));
    let verified = Running::start(&mut verify).finish();
    // An unknown key or system call is only a warning.
    verified.exits(0).never_shows("bulkhead-");

    let manager = UnixDatagram::bind(site.at("runtime/notify")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let running = UNITS.map(|(_, unit)| {
        let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
        let line = line.replace("%h", "~").replace("%E", "~/.config").replace("%i", "work");
        let mut shell = site.host("sh");
        shell.env("NOTIFY_SOCKET", site.at("runtime/notify")).args(["-c", &format!("exec {line}")]);
        let (running, mut message) = (started(&mut shell), [0; 7]);
        manager.recv(&mut message).unwrap();
        assert_eq!(&message, b"READY=1");
        running
    });
    running.into_iter().rev().for_each(|service| _ = stop(service, Signal::TERM).ok());
}
