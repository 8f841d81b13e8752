//! The ways in and out besides the proxy: capture, DNS, published ports and the host's network.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::harness::{BASH_AGENT, Mock, Running, Sink, TestBox, binary, eventually, processes};

const DIRECT: &str = "env -i /usr/bin/curl -sS";

#[test]
fn a_client_that_ignores_the_proxy_is_decided_on_any_port() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    test_box.config(&format!("{BASH_AGENT}{}", sink.hosts(&["open.test", "closed.test"])));
    test_box.also(&[&Mock::permit("open.test")]);
    for target in
        ["open.test/a", "open.test:5173/b", "--resolve open.test:80:192.0.2.1 open.test/c"]
    {
        assert_eq!(test_box.shell(&format!("{DIRECT} {target}")).ok(), "ok");
    }
    test_box.assert_logged(&["permit agent http:request open.test:5173/b open.test"]);
    test_box
        .shell(&format!("{DIRECT} closed.test:5173/no"))
        .says("on 'closed.test:5173' [default-deny]");
    test_box
        .shell(&format!("{DIRECT} -H 'Host: closed.test' open.test/no"))
        .says("[enforcement:authority]");
    test_box
        .shell("exec 3<>/dev/tcp/open.test/22; echo SSH-2.0-no >&3; cat <&3")
        .says("'open.test:22' was not spoken to in HTTP, and is not in `[network] tunnels`");
    assert_eq!(sink.received("").len(), 3);
}

#[test]
fn without_nftables_the_webs_ports_and_those_of_tunnels_are_captured() {
    let mut test_box = TestBox::new();
    let sink = Sink::start();
    test_box.variables.push(("BULKHEAD_NO_NFTABLES".into(), "1".into()));
    test_box.config(&format!(
        "{BASH_AGENT}{}tunnels = ['open.test:2222']\n",
        sink.hosts(&["open.test"])
    ));
    test_box.also(&[&Mock::permit("open.test")]);
    let output =
        test_box.shell(&format!("{DIRECT} open.test/a open.test:2222/unread open.test:5173/no"));
    assert_eq!(output.exits(7).says("reaches only the ports [80, 443, 2222]").stdout, "okok");
    assert!(!test_box.decisions().concat().contains("/unread"));
}

/// The whole box runs in a network of the test's own, whose DNS server writes down each name.
#[test]
fn no_dns_query_leaves_for_a_name_that_the_policy_refuses() {
    let test_box = TestBox::new();
    test_box
        .also(&[&Mock::permit("permitted.test")])
        .write("resolv.conf", "nameserver 127.0.0.1\n");
    test_box.write(
        "host.py",
        r#"
import fcntl, socket, struct, subprocess, sys, threading
server = socket.socket(type=socket.SOCK_DGRAM)
fcntl.ioctl(server, 0x8914, struct.pack("16sH22x", b"lo", 1))
server.bind(("127.0.0.1", 53))
def serve():
    while True:
        query, client = server.recvfrom(512)
        print(query[13:13 + query[12]].decode(), file=open("asked", "a"), flush=True)
        server.sendto(query[:2] + b"\x81\x83" + query[4:], client)
threading.Thread(target=serve, daemon=True).start()
subprocess.run(["mount", "--bind", "resolv.conf", "/etc/resolv.conf"], check=True)
sys.exit(subprocess.run(sys.argv[1:]).returncode)
"#,
    );
    let script = format!(
        "getent hosts looked-up.test; curl -s proxied.test; {DIRECT} captured.test; curl -s permitted.test"
    );
    let mut command = test_box.host("unshare");
    command.args(["-cnm", "--keep-caps", "python3", "host.py"]).arg(binary());
    let output =
        Running::start(command.args(["shell", "--config", "box.toml", "-c", &script])).finish();
    assert!(
        output.says("no reply from permitted.test:80").ok().starts_with("198.1"),
        "{}",
        output.stdout
    );
    let asked = test_box.read("asked");
    assert!(!asked.is_empty() && asked.lines().all(|name| name == "permitted"), "{asked}");
}

#[test]
fn a_published_port_leads_to_a_server_in_the_box_while_that_runs() {
    let test_box = TestBox::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    test_box.config(&format!("{BASH_AGENT}[network]\npublish = ['{port}:3000']\n"));
    test_box.shell("true").exits(1).says(&format!("cannot listen on 127.0.0.1:{port}"));
    drop(taken);

    let mut running = test_box.start();
    running.expect_error(&format!("127.0.0.1:{port} leads to the box's port 3000"));
    running.ask("bash -c 'exec python3 -m http.server -b 127.0.0.1 3000' >/dev/null 2>&1 &");
    eventually("the page arrives", || {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let mut page = String::new();
        let _ = stream.write_all(b"GET /README.md HTTP/1.0\r\n\r\n");
        stream.read_to_string(&mut page).is_ok() && page.ends_with("Tides\n")
    });
    let relay = processes::service(running.pid(), "publish");
    let sees = |path: &str| processes::file(relay, "root").join(path).exists();
    assert!(sees(".bulkhead") && !sees(".bulkhead/bus"));
    let listening = std::fs::read_to_string(processes::file(relay, "net/tcp")).unwrap();
    assert!(listening.contains(":0BB8 "), "the relay is in the box's network, where 3000 is");
    running.finish().ok();
    assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
}

#[test]
fn only_a_tool_that_is_not_contained_has_the_hosts_network() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    let script =
        format!("curl -s 127.0.0.1:{}/${{0##*/}}; echo \" $? ${{HTTPS_PROXY-none}}\"", sink.port);
    test_box
        .write("project/free", &format!("#!/bin/sh\n{script}"))
        .write("project/held", &format!("#!/bin/sh\n{script}"));
    test_box.config(&format!(
        "{BASH_AGENT}[tool.free]\ncommand = ['~/project/free']\nnetwork.contain_egress = false\n\
         [tool.held]\ncommand = ['~/project/held']\n"
    ));
    let output = test_box.shell("./free; ./held");
    assert!(
        output.says("[tool.free] has the host's network").ok().starts_with("ok 0 none\n 7 http://"),
        "{}",
        output.stdout
    );
    assert_eq!((sink.received("free").len(), sink.received("held").len()), (1, 0));
    assert!(!test_box.decisions().concat().contains("net:connect"));
}
