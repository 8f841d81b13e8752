//! Each set-up of standalone services in docs/alone.md works as it is written there.

use super::*;

#[test]
fn each_service_has_its_own_help_and_version() {
    let test_box = TestBox::new();
    for service in SERVICES {
        let run =
            |args: &[&str]| Running::start(test_box.host(program(service)).args(args)).finish();
        let help = run(&["--help"]);
        assert!(help.ok().contains(&format!("Usage: bulkhead-{service} ")), "{}", help.stdout);
        assert!(help.ok().contains("NOT confined"));
        let version = format!("bulkhead-{service} {}\n", env!("CARGO_PKG_VERSION"));
        assert_eq!(run(&["--version"]).ok(), version);
        run(&[]).exits(2).says(&format!("bulkhead-{service} --help"));
    }
    assert!(!test_box.has("state"));
}

#[test]
fn the_manuals_proxy_adds_the_key_and_denies_the_rest() {
    let (test_box, mock) = model_box();
    let hosts =
        ["api", "www"].map(|name| format!("'{name}.example.com' = '127.0.0.1:{}'", mock.port));
    let network =
        format!("[network]\nhosts = {{ {} }}\nca_files = ['mock/root.pem']", hosts.join(", "));
    // The mock's certificate has only its own names.
    let local = |text: &str| {
        text.replace("api.example.com", "model.test").replace("www.example.com", "other.test")
    };
    test_box.write("box.toml", &local(&format!("{}{network}", example("# box.toml: a proxy"))));
    test_box.write("policy.dw", &local(example("// policy.dw: a proxy")));
    let decider = start(&test_box, "decider");
    let mut gateway = started(&mut command(&test_box, "egress", &["--listen", "127.0.0.1:0"]));
    assert_eq!(
        gateway.expect("no_proxy=127.0.0.1,localhost,::1\n"),
        test_box.read("state/gateway/client.env")
    );

    let script = local(example("# the client"));
    let output =
        Running::start(test_box.host("sh").env_remove("MODEL_KEY").args(["-c", &script])).finish();
    assert!(output.stdout.contains("mock: no such route"), "{}{}", output.stdout, output.stderr);
    output.says("403").never_shows(KEY);
    let requests = Mock::requests(&test_box);
    assert!(requests.len() == 1 && requests[0].to_string().contains(KEY), "{requests:?}");
    assert!(!test_box.read("state/gateway/client.env").contains(KEY));

    stop(gateway, Signal::INT).exits(0).never_shows(KEY);
    stop(decider, Signal::TERM).exits(0);
    let decisions = test_box.decisions().join("\n");
    assert!(decisions.contains("permit agent http:request"), "{decisions}");
    assert!(decisions.contains("deny agent net:connect other.test"), "{decisions}");
    test_box.bulkhead("log", &["--verify"]).ok();
}

#[test]
fn the_manuals_broker_passes_one_tool_and_stops_another() {
    let servers = Servers::docs(Transport::Stdio);
    let test_box = &servers.test_box;
    let config = example("# box.toml: a broker").replace("notes-server", "mock-server");
    test_box.write("box.toml", &config.replace("~/notes", "~/servers/docs"));
    test_box.write("policy.dw", example("// policy.dw: a broker"));
    let _decider = start(test_box, "decider");

    let settings: Value = example("{").parse().unwrap();
    let words = settings["mcpServers"]["notes"]["args"].as_array().unwrap().iter();
    let args: Vec<_> = words
        .map(|word| word.as_str().unwrap().replace("/home/me", test_box.home.to_str().unwrap()))
        .collect();
    let connect = || Client::start(test_box.host(program("mcp")).args(&args)).ready();
    let status: Value = test_box.bulkhead("status", &["--json"]).ok().parse().unwrap();
    UnixStream::connect(status["admin_socket"].as_str().unwrap()).unwrap();
    let mut clients = [connect(), connect(), connect()];
    assert_eq!(names_in_status(test_box), ["decider", "mcp.notes", "mcp.notes", "mcp.notes"]);
    for client in &mut clients {
        client.assert_works();
        assert!(client.call("erase", json!({})).error(-32001).contains("[policy: no_erasing]"));
    }
    for client in clients {
        let output = client.finish();
        assert!(output.ok().lines().all(|line| line.parse::<Value>().unwrap()["jsonrpc"] == "2.0"));
        output.says("NOT confined").says("has no network");
    }
    assert_eq!(servers.arguments("echo", "text").as_array().unwrap().len(), 3);
    assert_eq!(servers.seen("docs", "tools/call").len(), 3);
    attempt(test_box, "mcp", &["nodes"]).exits(1).says("no stdio server \"nodes\"").says("(notes)");
    attempt(test_box, "mcp", &[]).exits(1).says("no HTTP MCP server");
}

#[test]
fn an_mcp_call_closes_the_network_here_and_in_a_later_box() {
    let (servers, _mock) = both();
    let test_box = &servers.test_box;
    servers.rules(&[&Mock::permit("model.test"), example("// one history")]);
    let running = [start(test_box, "decider"), start(test_box, "egress")];
    let mut desktop = broker(test_box, "docs").ready();
    desktop.assert_works();
    assert_eq!(client(test_box, GET).ok(), "xx");

    desktop.passes("find", json!({ "shelf": "customers" }));
    client(test_box, GET).says("403");
    desktop.finish().ok();
    let is_the_denial = |line: &String| line.ends_with(" offline_after_find");
    eventually("the denial is logged", || test_box.decisions().iter().any(is_the_denial));

    running.into_iter().for_each(|service| _ = stop(service, Signal::KILL));
    let boxed = test_box
        .host(binary())
        .current_dir(test_box.at("project"))
        .args(["shell", "--config", "../box.toml", "-c", GET])
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&boxed.stderr);
    assert!(said.contains("[policy: offline_after_find]"), "{said}");
}

#[test]
fn an_http_server_is_reached_only_through_its_broker() {
    let servers = servers(&[("docs", Transport::Json, "")]);
    let test_box = &servers.test_box;
    servers.rules(&[
        r#"@id("no_wipe") forbid (principal, action == docs::Action::"wipe", resource);"#,
    ]);
    let _running = [start(test_box, "decider"), start(test_box, "egress")];
    let ping = r#"curl -sS -H 'content-type: application/json' -d '{"jsonrpc":"2.0","id":1,"method":"ping"}' https://docs.test/json"#;
    assert!(client(test_box, ping).ok().contains("bulkhead-mcp is not running"));
    assert_eq!(servers.frames("docs"), "");

    for signal in [Signal::KILL, Signal::TERM] {
        let exchanges = start(test_box, "mcp");
        attempt(test_box, "mcp", &[]).exits(1).says("another bulkhead-mcp");
        let bridge = "exec python3 project/bridge.py https://docs.test/json";
        let mut desktop = Client::start(&mut client_command(test_box, bridge)).ready();
        desktop.assert_works();
        assert!(desktop.call("wipe", json!({})).error(-32001).contains("[policy: no_wipe]"));
        stop(exchanges, signal);
        assert!(client(test_box, ping).ok().contains("bulkhead-mcp is not running"));
    }
    assert_eq!(servers.seen("docs", "tools/call").len(), 2);
}

#[test]
fn a_secret_file_is_renewed_and_the_log_is_exported() {
    let (test_box, _mock) = model_box();
    test_box.write("keys/model", "first-key-1234\n");
    edit_config(
        &test_box,
        "\"env://MODEL_KEY\"",
        "\"file://~/keys/model\"\nsecret.env = \"MODEL_KEY\"",
    );
    edit_config(
        &test_box,
        "[network]",
        "[telemetry.copy]\nkind = \"file\"\ndestination = \"copy.jsonl\"\n[network]",
    );
    let _decider = start(&test_box, "decider");
    let gateway = start(&test_box, "egress");
    let sent = || {
        client(&test_box, "curl -sS -H \"x-api-key: $MODEL_KEY\" https://model.test/").ok();
        Mock::requests(&test_box).last().unwrap().to_string()
    };
    assert!(sent().contains("first-key-1234"));
    test_box.write("keys/new", "second-key-5678\n");
    fs::rename(test_box.at("keys/new"), test_box.at("keys/model")).unwrap();
    assert!(sent().contains("second-key-5678"));
    client(&test_box, "curl -sS https://other.test/").says("403");
    eventually("the denial is exported", || test_box.read("copy.jsonl").contains("other.test"));

    let [service] = processes::descendants(gateway.pid())[..] else { panic!("no one child") };
    [gateway.pid(), service].into_iter().for_each(assert_confined);
    stop(gateway, Signal::KILL);
    eventually("the service has gone", || !processes::is_alive(service));
}

#[test]
fn the_view_is_mounted_at_a_folder_until_its_checkpoint_ends() {
    let test_box = TestBox::new();
    test_box.config(example("# box.toml: a view")).also(&[NO_DELETES]);
    fs::create_dir(test_box.at("view")).unwrap();
    let run = |script: &str| Running::start(test_box.host("sh").args(["-c", script])).finish();
    let mount = |point: &str| {
        command(&test_box, "files", &["--mount", test_box.at(point).to_str().unwrap()])
    };
    Running::start(&mut mount("project")).finish().exits(1).says("overlaps");
    let view = test_box.at("view");
    attempt(&test_box, "files", &["--mount", view.to_str().unwrap(), "/usr"])
        .exits(1)
        .says("no root");

    let decider = start(&test_box, "decider");
    for signal in [Signal::TERM, Signal::KILL] {
        let files = started(&mut mount("view"));
        assert_confined(files.pid());
        assert_eq!(names_in_status(&test_box), ["decider", "files"]);
        let work = "cd view && mkdir -p src && echo low >src/tide && sed -i s/low/high/ src/tide && cat README.md && ls";
        assert_eq!(run(work).ok(), "Tides\nREADME.md\nscratch.txt\nsrc\n");
        assert_eq!(test_box.read("project/src/tide"), "high\n");
        run("cat view/.env").exits(1).says("Permission denied").never_shows(SECRET);
        run("rm -f view/scratch.txt").exits(1);
        assert!(test_box.has("project/scratch.txt"));
        test_box.write("project/outside", "seen\n");
        assert_eq!(run("cat view/outside").ok(), "seen\n");
        fs::remove_file(test_box.at("project/outside")).unwrap();
        stop(files, signal);
        assert_eq!(fs::read_dir(&view).unwrap().count(), 0);
    }

    let files = started(&mut mount("view"));
    // A checkpoint that first connects while the decider is stopping gets another message.
    assert_eq!(run("cat view/README.md").ok(), "Tides\n");
    stop(decider, Signal::TERM).ok();
    run("cat view/README.md").exits(1).says("Permission denied");
    stop(files, Signal::TERM).exits(0).says(NO_DECIDER);
    test_box.assert_logged(&["deny agent fs:read ~/project/.env no_env"]);
}

#[test]
fn the_python_checkpoint_rules_on_its_socket() {
    let test_box = TestBox::new();
    test_box.config("").policy(&[
        r#"@id("no_pip") forbid (principal, action == Box::Action::"python:run", resource)
        when { context.input has module && context.input.module == "pip" };"#,
    ]);
    let _running = [start(&test_box, "decider"), start(&test_box, "python")];
    let rule = |module: &str| {
        let link =
            Channel::from(UnixStream::connect(test_box.at("state/run/python.sock")).unwrap());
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
    let test_box = &servers.test_box;
    let link = |target: PathBuf, name: &str| {
        fs::create_dir_all(test_box.at(name).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, test_box.at(name)).unwrap();
    };
    link(binary().with_file_name(""), ".cargo/bin");
    link(test_box.home.clone(), ".config/bulkhead/work");
    test_box.write("runtime/.keep", "");
    for (service, unit) in UNITS {
        test_box.write(&format!(".config/systemd/user/bulkhead-{service}@.service"), unit);
    }
    let mut verify = test_box.host("systemd-analyze");
    verify.env("XDG_RUNTIME_DIR", test_box.at("runtime")).args(["--user", "--man=no", "verify"]);
    verify.args(UNITS.map(|(service, _)| format!("bulkhead-{service}@work.service")));
    let verified = Running::start(&mut verify).finish();
    // An unknown key or system call is only a warning.
    verified.exits(0).never_shows("bulkhead-");

    let manager = UnixDatagram::bind(test_box.at("runtime/notify")).unwrap();
    manager.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let running = UNITS.map(|(_, unit)| {
        let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
        let line = line.replace("%h", "~").replace("%E", "~/.config").replace("%i", "work");
        let mut shell = test_box.host("sh");
        shell
            .env("NOTIFY_SOCKET", test_box.at("runtime/notify"))
            .args(["-c", &format!("exec {line}")]);
        let running = started(&mut shell);
        let mut message = [0; 7];
        manager.recv(&mut message).unwrap();
        assert_eq!(&message, b"READY=1");
        running
    });
    running.into_iter().rev().for_each(|service| _ = stop(service, Signal::TERM).ok());
}
