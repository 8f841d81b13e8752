//! The servers, which run on the host and end with their test.

use std::fs;
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::net::{self, AddressFamily, SocketType};
use serde_json::Value;

use crate::harness::{Running, TestBox, eventually};

/// The servers' folder in the test's home, where no box can see it.
pub const FOLDER: &str = "servers";

/// A server from `tests/fixtures/servers`.
pub struct Fixture {
    _process: Running,
    log: PathBuf,
    pub port: u16,
    pub plain_port: u16,
}

/// A packaged server, which has to be told its port.
pub struct Daemon {
    _process: Running,
    _reservation: OwnedFd,
    log: PathBuf,
    pub port: u16,
}

impl Fixture {
    /// Serves `/files/…` from `servers/files`.
    pub fn web(test_box: &TestBox) -> Self {
        Self::start(test_box, "web", include_str!("../../fixtures/servers/web.py"), &[])
    }

    /// Speaks TLS for the plain server on that port.
    pub fn tls_front(test_box: &TestBox, port: u16) -> Self {
        let source = include_str!("../../fixtures/servers/tls_front.py");
        Self::start(test_box, "tls_front", source, &[&port.to_string()])
    }

    pub fn start(test_box: &TestBox, name: &str, source: &str, args: &[&str]) -> Self {
        test_box
            .write(
                &format!("{FOLDER}/serving.py"),
                include_str!("../../fixtures/servers/serving.py"),
            )
            .write(&format!("{FOLDER}/{name}.py"), source)
            .write(&format!("{FOLDER}/{name}.log"), "");
        let folder = test_box.at(FOLDER);
        let mut process = Running::start(
            test_box.host("python3").current_dir(&folder).arg(format!("{name}.py")).args(args),
        );
        let [port, plain_port] = [" ", "\n"].map(|end| process.expect(end).trim().parse().unwrap());
        Self { _process: process, log: folder.join(format!("{name}.log")), port, plain_port }
    }

    /// Returns the logged requests. Each has `path` and `headers`, and for HTTP `method` and `tls`.
    pub fn requests(&self) -> Vec<Value> {
        let log = fs::read_to_string(&self.log).unwrap();
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn paths(&self) -> Vec<String> {
        self.requests().iter().map(|request| request["path"].as_str().unwrap().into()).collect()
    }

    /// Returns a header's value in each request, or an empty text where it is missing.
    pub fn header(&self, name: &str) -> Vec<String> {
        let value = |request: &Value| request["headers"][name].as_str().unwrap_or_default().into();
        self.requests().iter().map(value).collect()
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        assert_eq!(self.paths(), [""; 0]);
    }
}

impl Daemon {
    /// nghttpd speaks only HTTP/2. It echoes an upload, and serves `servers/files` as `/files`.
    pub fn http2(test_box: &TestBox) -> Self {
        Self::start(
            test_box,
            "/usr/sbin/nghttpd -v -a 127.0.0.1 --echo-upload $PORT key.pem cert.pem",
        )
    }

    /// The same without TLS.
    pub fn h2c(test_box: &TestBox) -> Self {
        Self::start(test_box, "/usr/sbin/nghttpd -v -a 127.0.0.1 --echo-upload --no-tls $PORT")
    }

    /// The last line of `script` is the server, which listens on `$PORT` and prints its log.
    pub fn start(test_box: &TestBox, script: &str) -> Self {
        let (reservation, port) = reserve_port();
        let log = test_box.at(FOLDER).join(format!("{port}.log"));
        let (before, server) = script.rsplit_once('\n').unwrap_or(("", script));
        let mut command = test_box.host("bash");
        command.current_dir(test_box.at(FOLDER)).env("PORT", port.to_string());
        let process = Running::start(
            command.arg("-c").arg(format!("{before}\nexec {server} >>$PORT.log 2>&1")),
        );
        eventually(server, || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok());
        Self { _process: process, _reservation: reservation, log, port }
    }

    /// What follows `marker` in each line of the log that has it.
    pub fn logged(&self, marker: &str) -> Vec<String> {
        let log = fs::read_to_string(&self.log).unwrap();
        log.lines().filter_map(|line| Some(line.split_once(marker)?.1.trim().into())).collect()
    }

    /// The requests that nghttpd has had.
    pub fn paths(&self) -> Vec<String> {
        self.logged(" :path: ")
    }
}

/// While a socket is bound and does not listen, the kernel gives its port to nobody who asks for any
/// port, and still lets a server that names it listen there.
pub fn reserve_port() -> (OwnedFd, u16) {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC).unwrap();
    net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = SocketAddrV4::try_from(net::getsockname(&socket).unwrap()).unwrap().port();
    (socket, port)
}
