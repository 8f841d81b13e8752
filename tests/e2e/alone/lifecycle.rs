//! Standalone services refuse a bad start, keep their state across restarts, and leave no process.

use super::*;

#[test]
fn a_budget_the_authority_and_the_placeholder_outlast_each_restart() {
    let (servers, _mock) = both();
    let test_box = &servers.test_box;
    let budget = r#"@id("budget") forbid (principal, action == Box::Action::"http:request", resource)
        when temporal { count_within(1h, Box::Action::"http:request"::allowed{}) >= 4 };
        @id("calls") forbid (principal, action == docs::Action::"echo", resource)
        when temporal { count_within(1h, docs::Action::"echo"::allowed{}) >= 3 };"#;
    servers.rules(&[&Mock::permit("model.test"), budget]);
    let mut decider = start(test_box, "decider");
    let mut gateway = start(test_box, "egress");
    let told =
        || ["client.env", "cert.pem"].map(|name| test_box.read(&format!("state/gateway/{name}")));
    let at_first = told();
    let mut desktop = broker(test_box, "docs").ready();

    for signal in [Signal::KILL, Signal::TERM] {
        stop(gateway, signal);
        gateway = start(test_box, "egress");
        assert_eq!(client(test_box, GET).ok(), "xx");
        stop(decider, signal);
        decider = start(test_box, "decider");
        assert_eq!(client(test_box, GET).ok(), "xx");
        // The client does not list the tools again.
        desktop.assert_works();
    }
    assert_eq!(told(), at_first);
    assert!(client(test_box, GET).stdout.contains("[policy: budget]"));

    stop(desktop.process, Signal::KILL);
    let mut desktop = broker(test_box, "docs").ready();
    desktop.assert_works();
    assert!(desktop.call("echo", json!({ "text": "" })).error(-32001).contains("[policy: calls]"));
    assert_eq!(servers.seen("docs", "tools/call").len(), 3);
}

#[test]
fn without_the_decider_nothing_passes_until_it_comes() {
    let (servers, _mock) = both();
    let test_box = &servers.test_box;
    let mut gateway = Running::start(&mut command(test_box, "egress", &[]));
    gateway.expect_error(NO_DECIDER);
    gateway.expect_error("NOT confined");
    let mut desktop = broker(test_box, "docs");
    desktop.initialize("2025-11-25");
    assert!(desktop.call("echo", json!({ "text": "" })).error(-32001).contains(NO_DECIDER));
    assert!(client(test_box, "curl -sS http://model.test/early").ok().contains(NO_DECIDER));
    assert!(servers.seen("docs", "tools/call").is_empty());
    assert!(!test_box.has("mock/log") || Mock::requests(test_box).is_empty());
    assert_eq!(names_in_status(test_box), ["egress", "mcp.docs"]);

    let _decider = start(test_box, "decider");
    eventually("the gateway is back", || client(test_box, GET).stdout == "xx");
    eventually("the broker is back", || {
        desktop.request("tools/list", json!({})).0.get("result").is_some()
    });
    desktop.assert_works();
}

#[test]
fn the_operators_verbs_work_on_a_long_path_and_a_second_holder_is_refused() {
    let (test_box, _mock) = model_box();
    let long = "deep-".repeat(30);
    edit_config(&test_box, "\"state\"", &format!("\"{long}\""));
    edit_config(&test_box, "[network]", &format!("{BASH_AGENT}[network]"));
    std::os::unix::fs::symlink(&long, test_box.at("state")).unwrap();
    let decider = start(&test_box, "decider");
    let gateway = start(&test_box, "egress");
    assert_eq!(test_box.service("decider")["pid"], decider.pid());
    assert_eq!(test_box.service("egress")["pid"], gateway.pid());
    attempt(&test_box, "decider", &[]).exits(1).says("in use by another decider");
    attempt(&test_box, "egress", &[]).exits(1).says("another bulkhead-egress");
    test_box.agent("true").exits(1).says("in use by another run");
    test_box.shell("true").exits(1).says("runs alone");

    assert_eq!(client(&test_box, GET).ok(), "xx");
    let reload = || {
        Running::start(test_box.host(binary()).args(["policy", "reload", "--config", "box.toml"]))
            .finish()
    };
    test_box.policy(&["permit"]);
    reload().exits(1).says("keeps its current policy");
    test_box.policy(&[]);
    reload().ok();
    client(&test_box, GET).says("403");

    // The file, and not the last reload, is what a new decider goes by.
    stop(decider, Signal::TERM).ok();
    test_box.policy(&[&Mock::permit("model.test")]);
    let decider = start(&test_box, "decider");
    assert_eq!(client(&test_box, GET).ok(), "xx");

    [gateway, decider].into_iter().for_each(|service| _ = stop(service, Signal::TERM).ok());
    test_box.bulkhead("status", &[]).exits(1).says("not running");
    let boxed = test_box.start();
    attempt(&test_box, "decider", &[]).exits(1).says("in use by another decider or run");
    boxed.finish().ok();
}

#[test]
fn a_service_that_dies_or_hangs_ends_its_supervisor_with_the_cause() {
    let test_box = TestBox::new();
    for (signal, cause) in
        [(Signal::KILL, "was killed by signal 9"), (Signal::STOP, "was stopped by a signal")]
    {
        let decider = start(&test_box, "decider");
        let [service] = processes::descendants(decider.pid())[..] else { panic!("no one child") };
        processes::signal(service, signal);
        decider.wait().exits(1).says(&format!("the decider service {cause}"));
        assert!(!processes::is_alive(service));
    }
}

#[test]
fn a_signal_to_every_process_of_a_unit_still_stops_the_decider_in_order() {
    let test_box = TestBox::new();
    let decider = start(&test_box, "decider");
    for service in processes::descendants(decider.pid()) {
        processes::signal(service, Signal::TERM);
    }
    stop(decider, Signal::TERM).exits(0);
    test_box.outside("grep -rq box_stopped ../state/private/telemetry").ok();
}

#[test]
fn a_service_keeps_no_descriptor_that_its_command_inherited() {
    let test_box = TestBox::new();
    let script = r#"exec 9>held; flock 9; exec "$0" --config box.toml"#;
    let _decider = started(test_box.host("sh").args(["-c", script]).arg(program("decider")));
    test_box.outside("flock --nonblock ../held true").ok();
}

#[test]
fn a_lost_history_or_a_bad_policy_refuses_the_start() {
    let test_box = TestBox::new();
    test_box.policy(&["permit"]);
    attempt(&test_box, "decider", &[]).exits(1).says("policy.dw");
    test_box.also(&[]);
    stop(start(&test_box, "decider"), Signal::KILL);
    fs::remove_dir_all(test_box.at("state/private/history")).unwrap();
    attempt(&test_box, "decider", &[]).exits(1).says("history");
}

#[test]
fn what_a_gateway_kept_is_left_alone_if_it_is_damaged_or_of_a_later_format() {
    let (test_box, _mock) = model_box();
    stop(start(&test_box, "egress"), Signal::TERM).exits(0);
    for name in ["authority", "entrances"] {
        let path = format!("state/private/gateway/{name}.json");
        let kept = test_box.read(&path);
        let later = kept.replace(r#""version":1"#, r#""version":2"#);
        for (content, cause) in [(later.as_str(), "has format 2"), (&kept[1..], "is damaged")] {
            test_box.write(&path, content);
            attempt(&test_box, "egress", &[]).exits(1).says(&format!("{name}.json {cause}"));
            assert_eq!(test_box.read(&path), content);
        }
        test_box.write(&path, &kept);
    }
    stop(start(&test_box, "egress"), Signal::TERM).exits(0);
}

#[test]
fn the_gateway_refuses_a_start_that_is_probably_a_mistake() {
    let (mut test_box, _mock) = model_box();
    attempt(&test_box, "egress", &["--listen", "0.0.0.0:0"])
        .exits(1)
        .says("--allow-remote-clients");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    attempt(&test_box, "egress", &["--listen", &taken.local_addr().unwrap().to_string()])
        .exits(1)
        .says("cannot listen");

    stop(start(&test_box, "egress"), Signal::TERM).ok();
    let again = format!("'{}' --config box.toml", program("egress").display());
    client(&test_box, &again).exits(1).says("its own placeholder");
    client(&test_box, &format!("MODEL_KEY=other {again}")).exits(1).says("is this gateway");
    test_box.variables.clear();
    attempt(&test_box, "egress", &[]).exits(1).says("MODEL_KEY is not set");
    edit_config(
        &test_box,
        "\"env://MODEL_KEY\"",
        "\"file:///etc/hostname\"\nsecret.env = \"MODEL_KEY\"",
    );
    attempt(&test_box, "egress", &[]).exits(1).says("lies in a system folder");
}

#[test]
fn no_process_is_left_however_a_broker_ends() {
    let servers = servers(&[("docs", Transport::Stdio, "")]);
    let test_box = &servers.test_box;
    test_box.write("servers/docs/linger", "");
    let _decider = start(test_box, "decider");
    for ending in ["input", "kill", "term", "crash"] {
        let mut desktop = broker(test_box, "docs").ready();
        desktop.sh("setsid sleep 600 >/dev/null 2>&1 &");
        let family = processes::descendants(desktop.process.pid());
        // The broker's service, the server, its parent and what it left behind.
        assert_eq!(family.len(), 4, "{ending}");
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
    Running::start(test_box.host("sh").args(["-c", script]).arg(program("mcp")).arg(call))
        .finish()
        .ok();
}
