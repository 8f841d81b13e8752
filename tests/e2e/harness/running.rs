//! A started process. Every wait is bounded, so a hang fails its test with what was printed.

use std::io::{Read, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// The limit on every wait. It is far above any real one, and only turns a hang into a failure.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Running {
    child: Child,
    stdin: Option<ChildStdin>,
    stdout: Collector,
    stderr: Collector,
}

/// What a process left when it ended.
pub struct Output {
    /// The exit status, which is absent if a signal ended the process.
    pub status: Option<i32>,
    /// Standard output as it was written.
    pub bytes: Vec<u8>,
    pub stdout: String,
    pub stderr: String,
}

/// Reads a stream on a thread of its own, so that the writer never blocks.
pub struct Collector {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
    /// How much of the text `until` has returned.
    taken: usize,
}

/// Polls until `probe` gives something. `E2E_SLOWNESS=5` waits five times as long.
fn poll_until_timeout<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let slowness = std::env::var("E2E_SLOWNESS").map_or(1, |times| times.parse().unwrap());
    let deadline = Instant::now() + WAIT_TIMEOUT * slowness;
    loop {
        match probe() {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(3)),
            found => return found,
        }
    }
}

/// Waits until the condition holds, and fails the test if it never does.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    assert!(poll_until_timeout(|| holds().then_some(())).is_some(), "never true: {what}");
}

impl Collector {
    pub fn new(mut source: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let shared = Arc::clone(&bytes);
        let reader = std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(length @ 1..) = source.read(&mut buffer) {
                shared.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self { bytes, reader, taken: 0 }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }

    /// Waits for `marker`, and returns the text from the last call up to and including it.
    pub fn until(&mut self, marker: &str) -> Option<String> {
        let text = poll_until_timeout(|| {
            let ended = self.reader.is_finished();
            let rest = self.text().split_off(self.taken);
            let found = rest.find(marker).map(|at| rest[..at + marker.len()].to_owned());
            (ended || found.is_some()).then_some(found)
        })??;
        self.taken += text.len();
        Some(text)
    }
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap_or_else(|error| panic!("{piped:?}: {error}"));
        let stdout = Collector::new(child.stdout.take().unwrap());
        let stderr = Collector::new(child.stderr.take().unwrap());
        Self { stdin: child.stdin.take(), child, stdout, stderr }
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        // If the process has ended, a later assertion shows what it printed.
        let _ = self.stdin.as_mut().unwrap().write_all(bytes.as_ref());
    }

    /// Waits for `marker` on standard output, and returns the new text up to and including it.
    #[track_caller]
    pub fn expect(&mut self, marker: &str) -> String {
        let found = self.stdout.until(marker);
        found.unwrap_or_else(|| {
            panic!("no {marker:?} in:\n{}\n{}", self.stdout.text(), self.stderr.text())
        })
    }

    #[track_caller]
    pub fn expect_error(&mut self, marker: &str) {
        assert!(self.stderr.until(marker).is_some(), "no {marker:?} in:\n{}", self.stderr.text());
    }

    /// Sends a line to the agent of [`TestBox::start`](super::TestBox::start). Returns the line's
    /// output, and then its status in brackets.
    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.send(format!("{line}\n"));
        let mut answer = self.expect("]\n");
        while !answer
            .trim_end_matches("]\n")
            .trim_end_matches(|c: char| c.is_ascii_digit())
            .ends_with('[')
        {
            answer += &self.expect("]\n");
        }
        answer.trim_end().into()
    }

    pub fn close_input(&mut self) {
        self.stdin = None;
    }

    /// Closes the process's input, and waits for its end.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        self.close_input();
        self.wait()
    }

    /// Waits until the process has ended and nothing holds its output. Its input stays open.
    #[track_caller]
    pub fn wait(mut self) -> Output {
        let status = poll_until_timeout(|| {
            let closed = self.stdout.reader.is_finished() && self.stderr.reader.is_finished();
            let status = self.child.try_wait().unwrap();
            if closed { status } else { None }
        });
        let stdout = self.stdout.text();
        let stderr = self.stderr.text();
        let status = status.unwrap_or_else(|| panic!("it never ended:\n{stdout}\n{stderr}")).code();
        let bytes = self.stdout.bytes.lock().unwrap().clone();
        let stderr = super::kernel::without_socket_warning(super::adapted::adapt_stderr(stderr));
        Output { status, bytes, stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Output {
    #[track_caller]
    pub fn exits(&self, status: i32) -> &Self {
        assert_eq!(self.status, Some(status), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// The output of a run that must have succeeded.
    #[track_caller]
    pub fn ok(&self) -> &str {
        &self.exits(0).stdout
    }

    /// Checks that standard error has this text.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "no {text:?} in:\n{}\n{}", self.stderr, self.stdout);
        self
    }

    /// Checks that neither output has this text.
    #[track_caller]
    pub fn never_shows(&self, text: &str) -> &Self {
        assert!(
            !self.stdout.contains(text) && !self.stderr.contains(text),
            "{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }
}
