//! Either end of an HTTP/1.1 connection, byte by byte, so that a test can also break the rules.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, StreamOwned};

/// Only a test that is failing waits this long.
pub const READ_TIMEOUT: Duration = Duration::from_secs(30);

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Wire(BufReader<Box<dyn Stream>>);

#[derive(Debug, Clone)]
pub struct Message {
    pub head: String,
    pub body: String,
}

impl Wire {
    pub fn new(socket: TcpStream) -> Self {
        socket.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(BufReader::new(Box::new(socket)))
    }

    pub fn tls_client(self, config: Arc<ClientConfig>, name: &str) -> Self {
        let tls = ClientConnection::new(config, name.to_owned().try_into().unwrap()).unwrap();
        Self(BufReader::new(Box::new(StreamOwned::new(tls, self.0.into_inner()))))
    }

    pub fn tls_server(self, config: Arc<ServerConfig>) -> Self {
        let tls = ServerConnection::new(config).unwrap();
        Self(BufReader::new(Box::new(StreamOwned::new(tls, self.0.into_inner()))))
    }

    /// The peer may close at any point. The next read shows that.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let stream = self.0.get_mut();
        let _ = stream.write_all(bytes.as_ref()).and_then(|()| stream.flush());
        self
    }

    pub fn send_chunk(&mut self, text: &str) -> &mut Self {
        self.send(format!("{:x}\r\n{text}\r\n", text.len()))
    }

    /// `None` if the connection has ended.
    pub fn head(&mut self) -> Option<Message> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head += &self.line()?;
        }
        Some(Message { head, body: String::new() })
    }

    /// The last chunk is empty.
    pub fn chunk(&mut self) -> Option<String> {
        let length = usize::from_str_radix(self.line()?.trim(), 16).unwrap();
        let chunk = self.text(length)?;
        self.line().map(|_| chunk)
    }

    pub fn text(&mut self, length: usize) -> Option<String> {
        Some(String::from_utf8(self.bytes(length)?).unwrap())
    }

    pub fn bytes(&mut self, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).ok().map(|()| bytes)
    }

    pub fn with_body(&mut self, mut message: Message) -> Option<Message> {
        if message.header("transfer-encoding").is_some() {
            while let Some(chunk) = Some(self.chunk()?).filter(|chunk| !chunk.is_empty()) {
                message.body += &chunk;
            }
        } else if let Some(length) = message.header("content-length") {
            message.body = self.text(length.parse().unwrap())?;
        }
        Some(message)
    }

    pub fn message(&mut self) -> Option<Message> {
        self.head().and_then(|head| self.with_body(head))
    }

    /// Sends a request whose header lines are given without their endings, and returns the reply.
    pub fn request(&mut self, line: &str, headers: &[&str]) -> Message {
        self.send_head(line, headers).message().expect("the gateway closed the connection")
    }

    pub fn send_head(&mut self, line: &str, headers: &[&str]) -> &mut Self {
        let headers: String = headers.iter().flat_map(|header| [*header, "\r\n"]).collect();
        self.send(format!("{line} HTTP/1.1\r\n{headers}\r\n"))
    }

    fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                panic!("the peer neither spoke nor closed")
            }
            read => read.ok().filter(|length| *length > 0).map(|_| line),
        }
    }
}

impl Message {
    pub fn status(&self) -> u16 {
        self.head.split(' ').nth(1).unwrap().parse().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// The body, if this is the gateway's own 403.
    pub fn refusal(&self) -> Option<&str> {
        let marked = self.header("x-strands-box-egress") == Some("refused");
        (marked && self.status() == 403).then_some(&self.body)
    }
}
