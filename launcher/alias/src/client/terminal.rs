//! Copies between the client's terminal and the job's own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bulkhead_wire::proto::Relay;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, read, write};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios, isatty};

use super::Standing;

const CHUNK: usize = 16 << 10;
/// More than a terminal buffers, so that only a background job still writing is cut short.
const DRAIN_CHUNKS: usize = 64;
const END_OF_INPUT: u8 = 0x04;

pub(super) fn choose_relay(standing: Standing) -> Relay {
    let interactive = isatty(stdin()) && isatty(stdout());
    match standing {
        Standing::Alias if interactive && in_foreground() => Relay::Raw,
        Standing::Operator if interactive => Relay::Raw,
        Standing::Operator if real_terminal().is_some() => Relay::Lines,
        _ => Relay::None,
    }
}

/// The descriptor on which the job's output is shown.
fn real_terminal() -> Option<BorrowedFd<'static>> {
    [stdout(), stderr(), stdin()].into_iter().find(|descriptor| isatty(descriptor))
}

fn in_foreground() -> bool {
    // A terminal that is not the controlling one has no background to be in.
    termios::tcgetpgrp(stdin()).ok().is_none_or(|group| group == rustix::process::getpgrp())
}

pub(super) struct Terminal {
    master: OwnedFd,
    real: BorrowedFd<'static>,
    relay: Relay,
    /// The real terminal's settings, while it is raw.
    saved: Option<Termios>,
    /// Typed, and not yet taken by the job.
    typed: Vec<u8>,
    foreground: bool,
    reads_keys: bool,
    has_output: bool,
}

impl Terminal {
    pub fn new(master: OwnedFd, relay: Relay) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&master, true)?;
        Ok(Self {
            master,
            real: real_terminal().unwrap_or(stdout()),
            relay,
            saved: None,
            typed: Vec::new(),
            foreground: false,
            reads_keys: isatty(stdin()),
            has_output: true,
        })
    }

    /// Takes the real terminal when this process has come to the foreground. Says if it is there.
    pub fn follow_foreground(&mut self) -> bool {
        let before = std::mem::replace(&mut self.foreground, in_foreground());
        if self.foreground && !before {
            self.copy_size();
            if self.relay == Relay::Raw
                && let Ok(mut settings) = termios::tcgetattr(stdin())
            {
                self.saved.get_or_insert(settings.clone());
                settings.make_raw();
                // A terminal that has hung up takes no settings, and SIGHUP follows.
                let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &settings);
            }
        }
        self.foreground
    }

    pub fn restore(&mut self) {
        self.foreground = false;
        if let Some(settings) = self.saved.take() {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &settings);
        }
    }

    /// The kernel then sends SIGWINCH to the job's foreground.
    pub fn copy_size(&self) {
        if let Ok(size) = termios::tcgetwinsize(self.real) {
            let _ = termios::tcsetwinsize(&self.master, size);
        }
    }

    /// What to wait for on the real terminal and on the job's.
    pub fn sources(&self) -> [Option<(BorrowedFd<'_>, PollFlags)>; 2] {
        let wants_keys =
            self.reads_keys && self.foreground && self.has_output && self.typed.is_empty();
        let room = if self.typed.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
        [
            wants_keys.then(|| (stdin(), PollFlags::IN)),
            self.has_output.then(|| (self.master.as_fd(), PollFlags::IN | room)),
        ]
    }

    pub fn relay(&mut self, keys_ready: bool, job_ready: bool) {
        if keys_ready {
            self.read_keys();
        }
        if !self.typed.is_empty()
            && let Ok(taken) = write(&self.master, &self.typed)
        {
            self.typed.drain(..taken);
        }
        if job_ready {
            self.show_output();
        }
    }

    /// Shows what the job wrote before it stopped or ended.
    pub fn drain(&mut self) {
        for _ in 0..DRAIN_CHUNKS {
            if !self.show_output() {
                break;
            }
        }
    }

    fn read_keys(&mut self) {
        let mut buffer = [0; CHUNK];
        match read(stdin(), &mut buffer) {
            Ok(0) if self.relay == Relay::Lines && isatty(stdin()) => self.typed.push(END_OF_INPUT),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => self.reads_keys = false,
            Ok(length) => self.typed.extend(buffer.iter().take(length)),
        }
    }

    /// Says whether there was any.
    fn show_output(&mut self) -> bool {
        let mut buffer = [0; CHUNK];
        let mut rest = match read(&self.master, &mut buffer) {
            Err(Errno::AGAIN | Errno::INTR) => return false,
            Ok(0) | Err(_) => {
                self.has_output = false;
                return false;
            }
            Ok(length) => buffer.get(..length).unwrap_or_default(),
        };
        while !rest.is_empty() {
            match write(self.real, rest) {
                Ok(written) => rest = rest.get(written..).unwrap_or_default(),
                // Another program has left the shared terminal non-blocking.
                Err(Errno::AGAIN | Errno::INTR) => {
                    let _ = poll(&mut [PollFd::from_borrowed_fd(self.real, PollFlags::OUT)], None);
                }
                Err(_) => break,
            }
        }
        true
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.restore();
    }
}
