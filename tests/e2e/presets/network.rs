//! The default policy's network, and the flags that adjust it.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::{Web, test_box};
use crate::clients::servers::reserve_port;
use crate::harness::{Running, eventually};

pub const STATUS: &str = "status() { curl -so /dev/null -w '%{http_code} ' \"$@\"; };";

#[test]
fn a_registry_gives_downloads_and_takes_no_upload() {
    let test_box = test_box();
    let web = Web::start(&test_box);
    let url = "https://registry.npmjs.org/echo";
    let script = format!(
        "{STATUS} status {url}; status -I {url}; status -d x {url}; status -X PUT {url}; status -X GET -d x {url}
         echo x | status -X GET -T - {url}; status https://other.test/echo; status https://api.anthropic.com/echo; true"
    );
    assert_eq!(web.script(&test_box, &script).ok(), "200 200 403 403 403 403 000 000 ");
    let methods: Vec<_> =
        web.server.requests().iter().map(|request| request["method"].clone()).collect();
    assert_eq!(methods, ["GET", "HEAD"]);
}

#[test]
fn allow_host_opens_one_host_for_one_run() {
    let test_box = test_box();
    let web = Web::start(&test_box);
    let script = format!(
        "{STATUS} status -d x https://other.test/echo; status https://www.other.test/echo; true"
    );
    for (host, expected) in [
        ("Other.Test", "200 000 "),
        ("*.other.test", "000 200 "),
        ("other.test:8443", "000 000 "),
        ("other.test:443,www.other.test", "200 200 "),
    ] {
        assert_eq!(
            web.run(&test_box, "shell", &["--allow-host", host, "-c", &script]).ok(),
            expected,
            "{host}"
        );
    }
    assert_eq!(web.script(&test_box, &script).ok(), "000 000 ");
    assert_eq!(web.server.paths().len(), 4);
}

#[test]
fn a_host_where_anyone_can_publish_gives_only_the_tools_own_downloads() {
    let test_box = test_box();
    let web = Web::start(&test_box);
    for (host, own) in [
        ("storage.googleapis.com", "proxy-golang-org-prod"),
        ("github.com", "gradle/gradle-distributions/releases/download"),
        ("release-assets.githubusercontent.com", "github-production-release-asset/696192900"),
    ] {
        let script = format!(
            "{STATUS} for path in {own} {own}0 {own}/../other; do status -L --path-as-is https://{host}/$path/a.zip; done"
        );
        let before = web.server.paths().len();
        let output = web.script(&test_box, &script);
        assert_eq!(
            output.says(&format!("bulkhead allow --method GET {host}/")).ok(),
            "404 403 403 "
        );
        assert_eq!(web.server.paths()[before..], [format!("/{own}/a.zip")]);
    }
}

#[test]
fn a_dev_server_is_reachable_only_when_published() {
    let test_box = test_box();
    let (_reservation, port) = reserve_port();
    let server = ["python3", "-um", "http.server", "-b", "127.0.0.1", &port.to_string()];
    let mut closed = Running::start(test_box.in_folder("project", &["run"]).args(server));
    closed.expect("Serving");
    assert!(TcpStream::connect(("127.0.0.1", port)).is_err());

    let mut open = Running::start(
        test_box.in_folder("project", &["run", "--publish", &port.to_string()]).args(server),
    );
    open.expect("Serving");
    open.expect_error(&format!(" engine · 127.0.0.1:{port} leads to the box's port {port}\n"));
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let mut reply = String::new();
    stream
        .write_all(b"GET /README.md HTTP/1.0\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut reply))
        .unwrap();
    assert!(reply.ends_with("\r\nTides\n"), "{reply}");
    drop(open);
    eventually("the port closes", || TcpStream::connect(("127.0.0.1", port)).is_err());
}
