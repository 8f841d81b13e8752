//! A box with no namespaces: its ports and its processes are the host's.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use rustix::process::{Pid, Signal, test_kill_process};
use serde_json::json;

use super::{configure, test_box};
use crate::harness::kernel::{SOCKETS_ABI, has_landlock};
use crate::harness::{KEY, Mock, Running, eventually, processes};

#[test]
fn only_the_box_can_use_its_ports_and_it_can_use_no_other() {
    if !has_landlock(SOCKETS_ABI, "all of it") {
        return;
    }
    let mut test_box = test_box(true, "", "");
    let mock = Mock::start(&mut test_box, &json!({ "steps": [] }));
    configure(&test_box, "", &format!("{}secret.holders = ['shell']", mock.tables()));
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut running =
        test_box.also(&[&Mock::permit("model.test"), &Mock::permit("other.test")]).start();
    let port_of =
        |answer: String| answer.lines().next().unwrap().rsplit(':').next().unwrap().to_owned();
    let [own, shells] =
        ["echo $HTTP_PROXY", "bash -c 'echo $HTTP_PROXY'"].map(|line| port_of(running.ask(line)));

    let send = |port: &str, request: &str| {
        let mut stream = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
        let mut status = [0; 12];
        write!(stream, "{request}\r\nhost: other.test\r\ncontent-length: 0\r\n\r\n").unwrap();
        stream.read_exact(&mut status).unwrap();
        String::from_utf8_lossy(&status).into_owned()
    };
    assert_eq!(send(&own, "CONNECT other.test:443 HTTP/1.1"), "HTTP/1.1 407");
    assert_eq!(
        send(&own, "GET http://other.test/ HTTP/1.1\r\nproxy-authorization: Basic Ym94Og=="),
        "HTTP/1.1 407"
    );
    assert!(Mock::requests(&test_box).is_empty());
    let receiver = port_of(running.ask("echo $OTEL_EXPORTER_OTLP_ENDPOINT"));
    let (port, password) = receiver.split_once('/').unwrap();
    assert_eq!(send(port, "POST /v1/traces HTTP/1.1"), "HTTP/1.1 404");
    assert_eq!(send(port, &format!("POST /{password}/v1/traces HTTP/1.1")), "HTTP/1.1 200");

    for (port, status) in
        [(own, "[0]"), (shells, "[1]"), (other.local_addr().unwrap().port().to_string(), "[1]")]
    {
        assert!(
            running.ask(&format!("(: <>/dev/tcp/127.0.0.1/{port})")).ends_with(status),
            "{port}"
        );
    }
    let call = r#"bash -c 'curl -so /dev/null -w "%{http_code}" -H "x-api-key: $MODEL_KEY" -d {} https://model.test/messages'"#;
    assert_eq!(running.ask(call), "200[0]");
    assert_eq!(Mock::requests(&test_box)[0]["auth"]["x-api-key"], KEY);
    assert_eq!(test_box.shell("cat README.md").ok(), "Tides\n", "a shell can join");
}

#[test]
fn nothing_outlives_it_however_it_ends() {
    if !has_landlock(SOCKETS_ABI, "all of it") {
        return;
    }
    let is_alive = |pid| {
        test_kill_process(Pid::from_raw(pid).unwrap()).is_ok()
            && processes::status(pid, "State").is_none_or(|state| !state.starts_with('Z'))
    };
    for victim in ["nobody", "launcher", "supervisor"] {
        let test_box = test_box(
            true,
            if cfg!(target_os = "linux") { "exec = ['/usr']" } else { "exec = ['/bin']" },
            "",
        );
        let mut running = test_box.start();
        let daemon =
            "(set -m; (trap '' HUP TERM; exec sleep 600) >/dev/null 2>&1 & echo $!; echo $TMPDIR)";
        let answer = running.ask(daemon);
        let (daemon, tmp) = answer.trim_end_matches("\n[0]").split_once('\n').unwrap();
        let mut pids = ["decider", "egress", "files", "shell"]
            .map(|name| test_box.service(name)["pid"].as_i64().unwrap() as i32)
            .to_vec();
        pids.push(daemon.parse().unwrap());
        assert!(pids.iter().all(|pid| is_alive(*pid)) && Path::new(tmp).is_dir());
        match victim {
            "launcher" => processes::signal(running.pid(), Signal::KILL),
            "supervisor" => processes::signal(
                test_box.read("state/private/pid").trim().parse().unwrap(),
                Signal::KILL,
            ),
            _ => running.send("exit\n"),
        }
        running.wait();
        eventually("all of it is gone", || {
            !pids.iter().any(|pid| is_alive(*pid)) && !Path::new(tmp).parent().unwrap().exists()
        });
    }
}

#[test]
fn a_published_port_is_the_only_one_that_it_can_listen_on() {
    if !has_landlock(SOCKETS_ABI, "all of it") {
        return;
    }
    let ports = [(); 2]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|listener| listener.local_addr().unwrap().port());
    let test_box = test_box(
        true,
        "exec = ['/usr']",
        &format!("[shell]\nfrom_host = ['python3']\n[network]\npublish = [{}]", ports[0]),
    );
    let serve = |port| {
        format!(
            "python3 -uc 'import socket; s = socket.create_server((\"127.0.0.1\", {port})); print(\"up\"); s.accept()[0].send(b\"hi\")'"
        )
    };
    test_box.shell(&serve(ports[1])).exits(1).says("PermissionError");
    let mut running = Running::start(&mut test_box.command("shell", &["-c", &serve(ports[0])]));
    running.expect("up");
    assert_eq!(
        std::io::read_to_string(TcpStream::connect(("127.0.0.1", ports[0])).unwrap()).unwrap(),
        "hi"
    );
    running.finish().ok();
}

#[test]
fn what_needs_namespaces_is_refused() {
    if !has_landlock(SOCKETS_ABI, "all of it") {
        return;
    }
    for (tables, cause) in [
        ("[limits]\nmemory = '1GiB'", "`limits.memory` cannot be enforced"),
        ("[network]\npublish = ['8080:80']", "cannot lead port 8080 to 80"),
        ("[shell]\nengine = 'native'", "the native engine needs Linux and its namespaces"),
    ] {
        let test_box = test_box(true, "", tables);
        test_box.shell("touch ran").exits(1).says(cause);
        assert!(!test_box.has("project/ran"));
    }
}

#[test]
fn a_preset_has_node_and_go_use_the_gateway_and_temporary_files_stay_in_the_box() {
    if !has_landlock(SOCKETS_ABI, "all of it") {
        return;
    }
    let test_box = test_box(true, "", "");
    let script = r#"echo $NODE_USE_ENV_PROXY $GODEBUG; echo x >"$TMPPREFIX"1; echo x >"$xcrun_db"; cd $TMPDIR; echo zsh* xcrun*"#;
    let mut command = test_box.host(crate::harness::binary());
    command.current_dir(test_box.at("project")).args(["run", "--", "bash", "-c", script]);
    assert_eq!(
        Running::start(&mut command).finish().ok(),
        "1 x509sslcertoverrideplatform=1\nzsh1 xcrun_db\n"
    );
}

#[test]
fn a_program_that_is_called_from_a_deleted_folder_starts_in_an_empty_one() {
    if !has_landlock(SOCKETS_ABI, "all of it") {
        return;
    }
    let test_box = test_box(true, "exec = ['/usr']", "[shell]\nfrom_host = ['ls']");
    let script = "mkdir $TMPDIR/gone; cd $TMPDIR/gone; rmdir ../gone; bash -c 'ls; echo $?'";
    assert_eq!(test_box.agent(script).ok(), "0\n");
}

#[test]
fn a_checkpoints_replacement_has_a_temporary_folder_of_its_own() {
    if !has_landlock(SOCKETS_ABI, "all of it") {
        return;
    }
    let test_box = test_box(true, "", "[checkpoint.python]\ncommand = ['./replacement']");
    let script = "#!/bin/sh\necho x >$TMPDIR/own && echo wrote >&2\necho x >$TMPDIR/../beside || echo kept out >&2\n";
    test_box.write("replacement", script).shell("true").exits(1);
    let log = test_box.read("state/private/python.log");
    assert!(log.contains("wrote") && log.contains("kept out"), "{log}");
}

#[test]
fn the_doctor_and_the_demo_pass() {
    if !has_landlock(SOCKETS_ABI, "all of it") {
        return;
    }
    let test_box = test_box(true, "", "");
    for verb in ["doctor", "demo"] {
        Running::start(test_box.host(crate::harness::binary()).arg(verb)).finish().ok();
    }
}
