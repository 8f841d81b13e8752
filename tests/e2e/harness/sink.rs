//! A plain HTTP server on a loopback port, which keeps all that it is sent.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Clone, Default)]
pub struct Received {
    /// The request line and the headers, in lowercase.
    pub head: String,
    pub body: Vec<u8>,
    /// Whether the connection ended before the body did.
    pub was_cut: bool,
}

pub struct Sink {
    pub port: u16,
    received: Arc<Mutex<Vec<Received>>>,
}

impl Sink {
    pub fn start() -> Self {
        Self::answering(|_| (200, "ok".into()))
    }

    /// `answer` gives the status and the body, and may take its time.
    pub fn answering(answer: impl Fn(&Received) -> (u16, String) + Send + Sync + 'static) -> Self {
        let answer = Arc::new(answer);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let sink = Self { port: listener.local_addr().unwrap().port(), received: Arc::default() };
        let received = Arc::clone(&sink.received);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let received = Arc::clone(&received);
                let answer = Arc::clone(&answer);
                std::thread::spawn(move || {
                    serve_connection(BufReader::new(stream), &received, &*answer)
                });
            }
        });
        sink
    }

    /// A `[network]` table that maps each name here.
    pub fn hosts(&self, names: &[&str]) -> String {
        let entries: Vec<_> =
            names.iter().map(|name| format!("'{name}' = '127.0.0.1:{}'", self.port)).collect();
        format!("[network]\nhosts = {{ {} }}\n", entries.join(", "))
    }

    /// The requests whose head holds this text, as far as they have come.
    pub fn received(&self, text: &str) -> Vec<Received> {
        self.received
            .lock()
            .unwrap()
            .iter()
            .filter(|request| request.head.contains(text))
            .cloned()
            .collect()
    }
}

fn serve_connection(
    mut stream: BufReader<TcpStream>,
    received: &Mutex<Vec<Received>>,
    answer: &dyn Fn(&Received) -> (u16, String),
) -> Option<()> {
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            stream.read_line(&mut head).ok().filter(|length| *length > 0)?;
        }
        let head = head.to_lowercase();
        let length =
            head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut left = length.unwrap_or(0_usize);
        let mut buffer = vec![0; 64 << 10];
        let mut all = received.lock().unwrap();
        all.push(Received { head, ..Received::default() });
        let index = all.len() - 1;
        drop(all);
        while left > 0 {
            let length = stream.read(&mut buffer[..left.min(64 << 10)]).unwrap_or(0);
            let request = &mut received.lock().unwrap()[index];
            request.body.extend(&buffer[..length]);
            request.was_cut = length == 0;
            if request.was_cut {
                return None;
            }
            left -= length;
        }
        let request = received.lock().unwrap()[index].clone();
        let (status, body) = answer(&request);
        let reply = format!("HTTP/1.1 {status} OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream.get_mut().write_all(reply.as_bytes()).ok()?;
    }
}
