//! A standalone service confines itself, and an MCP server, before it serves.

use super::*;
use crate::harness::kernel::has_landlock;

#[test]
fn every_process_is_confined_or_does_not_start() {
    let (servers, _mock) = both();
    let test_box = &servers.test_box;
    for (service, args) in
        [("decider", &[][..]), ("egress", &[]), ("mcp", &["docs"]), ("python", &[])]
    {
        let mut command = command(test_box, service, args);
        Running::start(command.env("BULKHEAD_LANDLOCK_ABI", "0"))
            .finish()
            .exits(1)
            .says("Landlock");
    }
    let running = ["decider", "egress", "python"].map(|service| start(test_box, service));
    let desktop = broker(test_box, "docs").ready();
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
    let test_box = &servers.test_box;
    let decider = start(test_box, "decider");
    // An operator has moved the server's log, and left a link.
    test_box.write("moved.log", "");
    std::os::unix::fs::symlink(test_box.at("moved.log"), test_box.at("state/private/mcp/docs.log"))
        .unwrap();
    let mut broker =
        Running::start(command(test_box, "mcp", &["docs"]).env("BULKHEAD_LOG", "debug"));
    broker.expect_error("a line was not logged");
    broker.finish().exits(0).says("Permission denied");
    assert_eq!(test_box.read("moved.log"), "");

    stop(decider, Signal::TERM).ok();
    for file in fs::read_dir(test_box.at("state/private/history")).unwrap().map(Result::unwrap) {
        let moved = test_box.home.join(file.file_name());
        fs::rename(file.path(), &moved).unwrap();
        std::os::unix::fs::symlink(moved, file.path()).unwrap();
    }
    attempt(test_box, "decider", &[]).exits(1).says("Permission denied");
}

#[test]
fn a_server_has_its_lists_its_variables_and_only_the_gateways_port() {
    let (servers, mock) = both();
    let test_box = &servers.test_box;
    test_box.write("shelf/open", "open\n").write("shelf/shut", "shut\n");
    edit_config(
        test_box,
        "read = ['servers/docs']",
        "deny = ['shelf/shut'], read = ['servers/docs', 'shelf']",
    );
    edit_config(test_box, "type = 'stdio'", "type = 'stdio'\nenv = { TIDE = 'high' }");
    let only_the_server = r#"permit (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource)
        when { context.input.caller == "mcp.docs" };"#;
    servers.rules(&[only_the_server]);
    let _decider = start(test_box, "decider");
    let direct =
        format!("curl -sS --noproxy '*' http://127.0.0.1:{}/bytes/2 || echo closed", mock.port);
    let old_kernel =
        || Client::start(command(test_box, "mcp", &["docs"]).env("BULKHEAD_LANDLOCK_ABI", "2"));

    assert_eq!(broker(test_box, "docs").ready().sh(&direct), "closed\n");
    let _gateway = start(test_box, "egress");
    assert_eq!(old_kernel().ready().sh(&direct), "closed\n");
    let mut desktop = broker(test_box, "docs").ready();
    assert_eq!(desktop.sh(&direct), "closed\n");
    if has_landlock(4, "the request through the gateway") {
        assert_eq!(desktop.sh(GET), "xx");
    }
    client(test_box, GET).says("403");

    for mut desktop in [desktop, old_kernel().ready()] {
        let closed = "project/.env box.toml shelf/shut state/private/gateway/authority.json";
        assert_eq!(desktop.sh(&format!("cd; cat {closed} shelf/open; touch shelf/new")), "open\n");
        assert!(!test_box.has("shelf/new"));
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
    assert!(test_box.has("state/private/mcp-cache/docs/npm"));

    edit_config(test_box, "type = 'stdio'", "type = 'stdio'\nnetwork.contain_egress = false");
    assert_eq!(broker(test_box, "docs").ready().sh(&direct), "xx");
}

#[test]
fn a_server_reaches_no_socket_and_no_limit_of_the_users() {
    let servers = servers(&[("docs", Transport::Stdio, "")]);
    let test_box = &servers.test_box;
    let decider = start(test_box, "decider");
    let listener = UnixDatagram::bind(test_box.at("journal")).unwrap();
    listener.set_nonblocking(true).unwrap();
    let old_kernel =
        Client::start(command(test_box, "mcp", &["docs"]).env("BULKHEAD_LANDLOCK_ABI", "6"));
    for mut desktop in [broker(test_box, "docs").ready(), old_kernel.ready()] {
        let mut python = |code: &str| {
            desktop.sh(&format!("python3 -c 'from socket import *; from resource import *; {code}' 2>/dev/null; echo $?"))
        };
        assert_eq!(python("socketpair(); prlimit(0, RLIMIT_CORE, (0, 0))"), "0\n");
        let send =
            format!("socketpair(type=SOCK_DGRAM)[0].sendto(b\"x\", {:?})", test_box.at("journal"));
        assert_eq!(python(&send), "1\n");
        assert!(listener.recv(&mut [0]).is_err());
        assert_eq!(python(&format!("prlimit({}, RLIMIT_NOFILE, (0, 0))", decider.pid())), "1\n");
        desktop.assert_works();
    }
}

#[test]
fn a_tree_that_is_only_written_stays_writable_around_a_denied_path() {
    let servers = servers(&[("docs", Transport::Stdio, "")]);
    let test_box = &servers.test_box;
    test_box.write("out/open/note", "").write("out/shut/note", "");
    edit_config(test_box, "write = [", "deny = ['out/shut'], write = ['out', ");
    let _decider = start(test_box, "decider");
    broker(test_box, "docs").ready().sh("cd; echo low >out/open/note; echo low >out/shut/note");
    assert_eq!([test_box.read("out/open/note"), test_box.read("out/shut/note")], ["low\n", ""]);
}
