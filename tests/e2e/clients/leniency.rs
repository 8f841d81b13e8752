//! What real servers accept, and what they send besides a reply, crosses the gateway.

use super::servers::FOLDER;
use super::{CREDENTIAL, connect, test_box};
use crate::harness::{KEY, Running, TestBox};

/// It answers with the target as a server's code sees it, and prints its plain port and its TLS port.
const SERVER: &str = r#"
import http.server, ssl, sys, threading, urllib.parse
released = threading.Event()
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def log_message(self, *_): pass
    def do_GET(self):
        target, key = urllib.parse.unquote_to_bytes(self.path.encode("latin-1")), self.headers["x-api-key"]
        print(target, file=open("seen", "a"))
        if self.path == "/release":
            released.set()
        if self.path.startswith("/hints"):
            self.wfile.write(f"HTTP/1.1 103 Early Hints\r\nlink: </{key}>\r\n\r\n".encode())
        if self.path.endswith("/wait"):
            released.wait()
            released.clear()
        if self.path == "/hang":
            self.rfile.read()
            return print("left", file=open("seen", "a"))
        body = ascii(target).encode() + b"\n"
        self.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%X\r\n%b\r\n0\r\n" % (len(body), body))
        self.wfile.write(f"x-sum: {key}\r\n".encode() if self.path.startswith("/hints") else b"")
        self.wfile.write(b"content-length: 1\r\n\r\n" if self.path == "/framed" else b"\r\n")
plain, secure = (http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in "ab")
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[1] + "/cert.pem", sys.argv[1] + "/key.pem")
secure.socket = context.wrap_socket(secure.socket, server_side=True)
threading.Thread(target=plain.serve_forever, daemon=True).start()
threading.Thread(target=secure.serve_forever, daemon=True).start()
print(plain.server_port, secure.server_port, file=open("ports", "w"), flush=True)
sys.stdin.read()
"#;

/// Sends its argument, closes its sending side and prints the answer. It releases a reply that waits once the answer
/// has begun.
const HALF_CLOSER: &str = r#"
import socket, sys
def send(text):
    server = socket.create_connection((sys.argv[1], int(sys.argv[2])))
    server.sendall(text.encode().decode("unicode_escape").encode("latin-1"))
    server.shutdown(socket.SHUT_WR)
    return server.makefile("rb")
answer = send(sys.argv[3])
first = answer.read(1)
if "/wait" in sys.argv[3]:
    send("GET /release HTTP/1.1\r\nHost: plain.test\r\n\r\n").read()
sys.stdout.buffer.write(first + answer.read())
"#;

/// Returns the box, the server and its plain port.
fn start() -> (TestBox, Running, u16) {
    let test_box = test_box();
    test_box.write("project/send.py", HALF_CLOSER);
    let server = Running::start(test_box.host("python3").args(["-c", SERVER, FOLDER]));
    crate::harness::eventually("it listens", || {
        test_box.has("ports") && test_box.read("ports").ends_with('\n')
    });
    let ports: Vec<u16> =
        test_box.read("ports").split_whitespace().map(|it| it.parse().unwrap()).collect();
    connect(
        &test_box,
        &[("plain.test", ports[0]), ("api.test", ports[1]), ("other.test", ports[1])],
        CREDENTIAL,
    );
    (test_box, server, ports[0])
}

fn get(target: &str) -> String {
    format!(r"GET {target} HTTP/1.1\r\nHost: plain.test\r\n\r\n")
}

#[test]
fn a_target_that_the_server_accepts_reaches_it_with_the_same_meaning() {
    let (test_box, _server, port) = start();
    let curl = |flags: &str, origin: &str| {
        let targets =
            [r#"/?q="a""#, "/100%", "/a%zz/%4?b=%", "/<a>`|^?<b>`{c}[d]\\", r#"/{"a":1}?é"#];
        format!("curl -gsS {flags} {};", targets.map(|it| format!("'{origin}{it}'")).join(" "))
    };
    let outside = test_box.outside(&curl("", &format!("http://127.0.0.1:{port}")));
    let ways = [
        curl("", "http://plain.test"),
        curl("--noproxy '*'", "http://plain.test"),
        curl("--http1.1", "https://other.test"),
        curl("--http2", "https://other.test"),
    ];
    assert_eq!(test_box.shell(&ways.concat()).ok(), outside.ok().repeat(ways.len()));
    test_box.assert_logged(&["permit agent http:request plain.test:80/100%25 plain.test"]);
}

#[test]
fn a_client_that_closes_its_sending_side_gets_its_replies() {
    let (test_box, _server, port) = start();
    let requests = [get("/one"), get("/hints"), get(r#"/three?\xff""#)].concat();
    let outside = test_box.outside(&format!("python3 send.py 127.0.0.1 {port} '{requests}'"));
    assert_eq!(
        test_box.shell(&format!("python3 send.py plain.test 80 '{requests}'")).ok(),
        outside.ok()
    );
    assert_eq!(outside.stdout.matches("200 OK").count(), 3);

    for (target, start) in
        [("/wait", "HTTP/1.1 200 OK\r\n"), ("/hints/wait", "HTTP/1.1 103 Early Hints\r\n")]
    {
        let output = test_box.shell(&format!("python3 send.py plain.test 80 '{}'", get(target)));
        assert!(
            output.ok().starts_with(start) && output.stdout.contains(target),
            "{}",
            output.stdout
        );
    }
}

#[test]
fn a_server_learns_that_a_client_has_left() {
    let (test_box, _server, _) = start();
    let mut running = test_box.start();
    running.ask("curl -s plain.test/hang & client=$!");
    crate::harness::eventually("it has arrived", || test_box.has("seen"));
    running.ask("kill $client");
    crate::harness::eventually("it has left", || test_box.read("seen").contains("left"));
}

#[test]
fn hints_and_trailers_arrive_without_the_secret() {
    let (test_box, _server, _) = start();
    let output = test_box
        .shell(r#"curl -sS --http1.1 -D - -H "x-api-key: $API_KEY" https://api.test/hints"#);
    let text = output.never_shows(KEY).ok();
    assert!(
        text.contains("HTTP/1.1 103 Early Hints\r\nlink: </[REDACTED]>\r\n\r\nHTTP/1.1 200"),
        "{text}"
    );
    assert!(text.contains("x-sum: [REDACTED]\r\n"), "{text}");
    test_box.shell("curl -sS -D - plain.test/framed").never_shows("content-length").ok();
}

#[test]
fn fetch_gives_the_reply_that_follows_a_hint() {
    let (test_box, _server, _) = start();
    let fetch = r#"python3 -c 'print(fetch("http://plain.test/hints")["status"])'"#;
    assert_eq!(test_box.shell(fetch).ok(), "200\n");
}

#[test]
fn an_ambiguous_request_is_refused_with_the_reason() {
    let (test_box, _server, _) = start();
    let with = |headers: &str| format!(r"GET / HTTP/1.1\r\nHost: plain.test\r\n{headers}\r\n\r\n");
    let cases = [
        (get("/a b"), 400, "write a space or a control character in the target as %XX"),
        (get("/%/..%2f"), 400, "'..' beside an escaped separator"),
        (get("/%/../admin"), 303, "no path with a `.` or `..` segment"),
        (with("Name : value"), 400, "of the form `Name: value`"),
        (with(r"Content-Length: 1\r\nContent-Length: 2"), 400, "Content-Length is not one number"),
        (with(r"Transfer-Encoding: chunked, gzip"), 400, "not plain `chunked`"),
        (with(&[r"a: b"; 257].join(r"\r\n")), 431, "more than 64 KiB or 256 headers"),
    ];
    let script =
        cases.iter().map(|(request, ..)| format!("python3 send.py plain.test 80 '{request}';"));
    let output = test_box.shell(&script.collect::<String>());
    let replies: Vec<_> = output.ok().split("HTTP/1.1 ").skip(1).collect();
    assert_eq!(replies.len(), cases.len(), "{replies:#?}");
    for (reply, (_, status, reason)) in replies.iter().zip(cases) {
        assert!(reply.starts_with(&status.to_string()) && reply.contains(reason), "{reply}");
    }
    assert!(!test_box.has("seen"));
}
