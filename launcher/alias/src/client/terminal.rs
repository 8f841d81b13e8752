//! Copies between the client's terminal and the job's own.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use bulkhead_proto::v1::Relay;
use bulkhead_sandbox::sys;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read, write};
use rustix::process::{getpgrp, getpid};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{
    self, InputModes, LocalModes, OptionalActions, SpecialCodeIndex, Termios, isatty,
};

use super::{ClientKind, Overlay};

const CHUNK: usize = 16 << 10;
/// More than a terminal buffers, so that only a background job still writing is cut short.
const DRAIN_CHUNKS: usize = 64;
/// After a job's end, its terminal is shown until it pauses for `LAST_OUTPUT_PAUSE`, and for `LAST_OUTPUT_TIME` at
/// most.
const LAST_OUTPUT_PAUSE: Duration = Duration::from_millis(200);
const LAST_OUTPUT_TIME: Duration = Duration::from_secs(2);
const INTERRUPT: u8 = 0x03;
const END_OF_INPUT: u8 = 0x04;
/// What a program turns off to read a password or single keys.
const EDITING: LocalModes = LocalModes::ECHO.union(LocalModes::ICANON).union(LocalModes::ISIG);

pub(super) fn choose_relay(kind: ClientKind) -> Relay {
    let interactive = isatty(stdin()) && isatty(stdout());
    let in_front = || termios::tcgetpgrp(stdin()) == Ok(getpgrp());
    match kind {
        ClientKind::Operator if interactive => Relay::Raw,
        ClientKind::Operator if screen().is_some() => Relay::Lines,
        ClientKind::Operator => Relay::None,
        // Otherwise its caller may go on using the terminal, and may have other children that do.
        ClientKind::Alias { bare } if interactive && in_front() && (bare || !shares_group()) => {
            Relay::Raw
        }
        ClientKind::Alias { .. } if controlling_terminal().is_ok() => Relay::Beside,
        ClientKind::Alias { .. } => Relay::None,
    }
}

/// Whether this process is in its caller's group, as under a script and unlike under a prompt.
pub(super) fn shares_group() -> bool {
    getpgrp() != getpid()
}

fn controlling_terminal() -> io::Result<OwnedFd> {
    // On macOS, `poll` refuses a descriptor that was opened as `/dev/tty`.
    if cfg!(target_os = "macos") {
        return screen().ok_or(Errno::NOTTY)?.try_clone_to_owned();
    }
    Ok(File::options().read(true).write(true).open("/dev/tty")?.into())
}

/// The standard descriptor on which the job's output is shown.
fn screen() -> Option<BorrowedFd<'static>> {
    [stdout(), stderr(), stdin()].into_iter().find(|descriptor| isatty(descriptor))
}

pub(super) struct Terminal {
    master: OwnedFd,
    /// It is closed once the job has ended.
    slave: Option<OwnedFd>,
    screen: OwnedFd,
    keyboard: OwnedFd,
    relay: Relay,
    /// The real terminal's settings, while they are changed.
    saved: Option<Termios>,
    /// Keys that the job has not taken yet.
    typed: Vec<u8>,
    foreground: bool,
    keys: Keys,
    has_output: bool,
    overlay: Option<Box<dyn Overlay>>,
    /// Ctrl-C was typed, and raised no signal on this side because the terminal is raw.
    pub interrupted: bool,
}

#[derive(PartialEq)]
enum Keys {
    /// The job's input is elsewhere, so keys are left to others until it uses its terminal.
    Unclaimed,
    Read,
    Ended,
}

impl Terminal {
    pub fn new(
        master: OwnedFd,
        slave: OwnedFd,
        relay: Relay,
        overlay: Option<Box<dyn Overlay>>,
    ) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&master, true)?;
        rustix::io::ioctl_fionbio(&slave, true)?;
        sys::enter_packet_mode(master.as_fd())?;
        let screen = match screen() {
            Some(screen) if relay != Relay::Beside => screen.try_clone_to_owned()?,
            _ => controlling_terminal()?,
        };
        let (keyboard, keys) = if relay != Relay::Beside && isatty(stdin()) {
            (stdin().try_clone_to_owned()?, Keys::Read)
        } else {
            (controlling_terminal().or_else(|_| screen.try_clone())?, Keys::Unclaimed)
        };
        Ok(Self {
            master,
            slave: Some(slave),
            screen,
            keyboard,
            relay,
            saved: None,
            typed: Vec::new(),
            foreground: false,
            keys,
            has_output: true,
            overlay,
            interrupted: false,
        })
    }

    /// Takes the real terminal when this process has come to the foreground. Says if it is there.
    pub fn follow_foreground(&mut self) -> bool {
        // A terminal that is not the controlling one has no background to be in.
        let now = termios::tcgetpgrp(&self.keyboard).ok().is_none_or(|group| group == getpgrp());
        if !std::mem::replace(&mut self.foreground, now) && now {
            self.copy_size();
            match self.relay {
                Relay::Raw => self.change_settings(Termios::make_raw),
                _ => self.mirror_settings(),
            }
        }
        now
    }

    /// Whether keys are still left to others.
    pub fn awaits_a_reader(&mut self) -> bool {
        // An empty read fails only while another is blocked on the same terminal.
        let is_read = |slave: &OwnedFd| read(slave, &mut [0; 0]) == Err(Errno::AGAIN);
        if self.keys == Keys::Unclaimed && self.slave.as_ref().is_some_and(is_read) {
            self.claim_keys();
        }
        self.keys == Keys::Unclaimed
    }

    pub fn has_an_overlay(&self) -> bool {
        self.overlay.is_some()
    }

    pub fn restore(&mut self) {
        self.draw(|overlay, screen| overlay.clear(screen));
        self.foreground = false;
        self.restore_settings();
    }

    /// The kernel then sends SIGWINCH to the job's foreground.
    pub fn copy_size(&mut self) {
        if let Ok(size) = termios::tcgetwinsize(&self.screen) {
            self.draw(|overlay, screen| overlay.resize(size, screen));
            let _ = termios::tcsetwinsize(&self.master, size);
        }
    }

    /// What to wait for on the real terminal and on the job's.
    pub fn sources(&self) -> [Option<(BorrowedFd<'_>, PollFlags)>; 2] {
        let wants_keys =
            self.keys == Keys::Read && self.foreground && self.has_output && self.typed.is_empty();
        let room = if self.typed.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
        [
            wants_keys.then(|| (self.keyboard.as_fd(), PollFlags::IN)),
            (self.has_output && !self.is_held())
                .then(|| (self.master.as_fd(), PollFlags::IN | room)),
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
        if job_ready && !self.is_held() {
            self.show_output();
        }
        if self.foreground {
            self.draw(|overlay, screen| overlay.tick(screen));
        }
    }

    /// Shows what the job wrote before it stopped or ended.
    pub fn drain(&mut self) {
        self.draw(|overlay, screen| overlay.clear(screen));
        for _ in 0..DRAIN_CHUNKS {
            if !self.show_output() {
                break;
            }
        }
    }

    /// Shows what the job's helpers still write, as `tee` does after `exec > >(tee log)`. Returns at once if there is none.
    pub fn show_last_output(mut self) {
        self.slave = None;
        let deadline = Instant::now() + LAST_OUTPUT_TIME;
        let pause = Timespec::try_from(LAST_OUTPUT_PAUSE).ok();
        while self.has_output
            && Instant::now() < deadline
            && poll(&mut [PollFd::new(&self.master, PollFlags::IN)], pause.as_ref()) == Ok(1)
        {
            self.show_output();
        }
    }

    /// The real terminal does the line editing and echoing for the job's terminal, so it must turn off whatever the job
    /// turns off.
    fn mirror_settings(&mut self) {
        let Ok(wanted) = termios::tcgetattr(&self.master) else { return };
        if !wanted.local_modes.contains(LocalModes::EXTPROC) {
            // `stty sane` turns it off, and every key would then be echoed twice.
            let _ = sys::leave_editing_to_master(self.master.as_fd());
        }
        let turned_off = EDITING - wanted.local_modes;
        if turned_off.is_empty() || !self.foreground {
            return self.restore_settings();
        }
        self.claim_keys();
        self.change_settings(|settings| {
            settings.local_modes -= turned_off;
            settings.input_modes -= InputModes::ICRNL - wanted.input_modes;
            settings.special_codes[SpecialCodeIndex::VMIN] = 1;
            settings.special_codes[SpecialCodeIndex::VTIME] = 0;
        });
    }

    fn change_settings(&mut self, change: impl FnOnce(&mut Termios)) {
        self.saved = self.saved.take().or_else(|| termios::tcgetattr(&self.keyboard).ok());
        if let Some(mut settings) = self.saved.clone() {
            change(&mut settings);
            // A terminal that has hung up takes no settings, and SIGHUP follows.
            let _ = termios::tcsetattr(&self.keyboard, OptionalActions::Drain, &settings);
        }
    }

    fn restore_settings(&mut self) {
        if let Some(settings) = self.saved.take() {
            let _ = termios::tcsetattr(&self.keyboard, OptionalActions::Drain, &settings);
        }
    }

    fn claim_keys(&mut self) {
        if self.keys == Keys::Unclaimed {
            self.keys = Keys::Read;
        }
    }

    fn read_keys(&mut self) {
        let mut buffer = [0; CHUNK];
        match read(&self.keyboard, &mut buffer) {
            Ok(0) if self.relay != Relay::Raw && isatty(&self.keyboard) => {
                self.typed.push(END_OF_INPUT)
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => self.keys = Keys::Ended,
            Ok(length) => {
                let keys = buffer.get(..length).unwrap_or_default();
                let mut for_the_job = Vec::new();
                let is_taken =
                    self.draw(|overlay, screen| overlay.take_keys(keys, &mut for_the_job, screen));
                self.typed.extend(if is_taken { &for_the_job } else { keys });
            }
        }
        self.interrupted |= self.relay == Relay::Raw && self.typed.contains(&INTERRUPT);
    }

    /// Shows the job's output. Returns whether there was any, or a change of its terminal's state.
    fn show_output(&mut self) -> bool {
        let mut buffer = [0; CHUNK];
        let output = match read(&self.master, &mut buffer).map(|length| buffer.get(..length)) {
            Err(Errno::AGAIN | Errno::INTR) => return false,
            // In packet mode a first byte of 0 announces data, and any other a change of state.
            Ok(Some([0, data @ ..])) => data,
            Ok(Some([_, ..])) => {
                if self.relay != Relay::Raw {
                    self.mirror_settings();
                }
                return true;
            }
            _ => {
                self.has_output = false;
                return false;
            }
        };
        self.claim_keys();
        if !self.draw(|overlay, screen| overlay.show(output, screen)) {
            self.write_screen(output);
        }
        true
    }

    fn is_held(&self) -> bool {
        self.overlay.as_ref().is_some_and(|overlay| overlay.holds_output())
    }

    /// Returns whether there is an overlay.
    fn draw(&mut self, call: impl FnOnce(&mut dyn Overlay, &mut Vec<u8>)) -> bool {
        let Some(overlay) = &mut self.overlay else { return false };
        let mut screen = Vec::new();
        call(overlay.as_mut(), &mut screen);
        self.write_screen(&screen);
        true
    }

    fn write_screen(&self, mut rest: &[u8]) {
        while !rest.is_empty() {
            match write(&self.screen, rest) {
                Ok(written) => rest = rest.get(written..).unwrap_or_default(),
                // Another program has left the shared terminal non-blocking.
                Err(Errno::AGAIN | Errno::INTR) => {
                    let _ = poll(&mut [PollFd::new(&self.screen, PollFlags::OUT)], None);
                }
                Err(_) => break,
            }
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.restore();
    }
}
