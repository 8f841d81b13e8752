//! Asks the operator in the terminal that the agent is using.
//!
//! The box has only its own terminal, so it cannot type here. It can make the real one reply to an escape sequence, and
//! it can be typed at when a question comes. So a question opens only on the reserved key, the job's output waits while
//! it is open, and only a key that comes alone and after a pause answers it.

mod asked;
mod screen;
mod sequences;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_alias::client::Overlay;
use bulkhead_config::HostEnv;
use rustix::termios::{Winsize, tcgetpgrp};

use crate::questions::{self, Choice};
use asked::{Asked, TIMEOUT};
use screen::Screen;
use sequences::{Input, Keyboard};

/// Ctrl-], which is the agent's whenever no question waits.
const RESERVED_KEY: u8 = 0x1d;
/// Esc and Ctrl-C.
const CLOSING_KEYS: [u8; 2] = [0x1b, 0x03];
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Longer than the gap between the keys of a word.
const PAUSE: Duration = Duration::from_millis(400);
/// How long the terminal has to say where its cursor is.
const CURSOR_TIMEOUT: Duration = Duration::from_secs(1);
/// A question that is left open stops holding the agent's output after this long.
const LONGEST_OPEN: Duration = Duration::from_secs(120);
const FAILURE_TIME: Duration = Duration::from_secs(6);

pub(crate) struct Prompt {
    box_dir: PathBuf,
    is_a_project: bool,
    host_env: HostEnv,
    screen: Screen,
    keyboard: Keyboard,
    /// Oldest first.
    waiting: Vec<Asked>,
    /// Why the last answer was not taken, and until when that is shown.
    failure: Option<(String, Instant)>,
    stage: Stage,
    /// An answer's key came too soon after another key.
    was_hasty: bool,
    /// The terminal has been asked where its cursor is, and the reply is not the job's.
    is_owed_a_reply: bool,
    polled: Instant,
    last_input: Instant,
    last_key: Instant,
}

enum Stage {
    Idle,
    /// There is something to show, since this moment, and the job's output has stopped inside a sequence.
    Due(Instant),
    Locating(Instant),
    Notice,
    /// It stays the same question, whatever comes or goes meanwhile.
    Open(Box<Asked>, Instant),
}

impl Prompt {
    /// `None` unless a person is at the terminal.
    pub fn new(box_dir: &Path, is_a_project: bool, host_env: &HostEnv) -> Option<Self> {
        let is_in_front = tcgetpgrp(io::stdin()) == Ok(rustix::process::getpgrp());
        let can_draw = std::env::var_os("TERM").is_some_and(|it| it != "dumb");
        let now = Instant::now();
        (is_in_front && can_draw && io::stdout().is_terminal()).then(|| Self {
            box_dir: box_dir.into(),
            is_a_project,
            host_env: host_env.clone(),
            screen: Screen::new(),
            keyboard: Keyboard::default(),
            waiting: Vec::new(),
            failure: None,
            stage: Stage::Idle,
            was_hasty: false,
            is_owed_a_reply: false,
            polled: now,
            last_input: now,
            last_key: now,
        })
    }

    fn poll(&mut self) {
        self.waiting.clear();
        // A decider that is restarting has no questions.
        for question in questions::list(&self.box_dir, TIMEOUT).unwrap_or_default() {
            let id = question.id.clone();
            match Asked::new(question, self.is_a_project, &self.host_env) {
                Some(asked) => self.waiting.push(asked),
                // If this fails, the question is refused when its time is up.
                None => drop(questions::answer(&self.box_dir, &id, Choice::Deny, TIMEOUT)),
            }
        }
        // A request that has been refused can wait for minutes for a retry, and must not hide one that is held.
        self.waiting.sort_by_key(|asked| !asked.question.is_waiting);
        self.failure.take_if(|(_, until)| *until < Instant::now());
        self.polled = Instant::now();
    }

    fn notice(&self) -> Option<String> {
        if let Some((failure, _)) = &self.failure {
            return Some(format!(" bulkhead: {failure} "));
        }
        let (asked, others) = self.waiting.split_first()?;
        let others =
            if others.is_empty() { String::new() } else { format!(", {} more", others.len()) };
        Some(format!(
            " bulkhead: Ctrl-] to answer ({} s{others}): {}? ",
            asked.question.seconds_left,
            asked.wish()
        ))
    }

    fn draw(&mut self, screen: &mut Vec<u8>) {
        match (&self.stage, self.notice()) {
            (Stage::Open(asked, _), _) => {
                let current = self
                    .waiting
                    .iter()
                    .map(|it| &it.question)
                    .find(|it| it.id == asked.question.id);
                let state = match current {
                    Some(it) if it.is_waiting => {
                        format!("The request waits another {} s.", it.seconds_left)
                    }
                    Some(_) => "The request was refused. Your answer holds for its retry.".into(),
                    None => "The request no longer waits.".into(),
                };
                let hint = if self.was_hasty {
                    "That may have been typing. Pause, and press it once."
                } else {
                    ""
                };
                self.screen.page(&asked.body(), &[hint.into(), state, asked.keys()], screen);
            }
            (Stage::Notice, Some(notice)) if self.screen.can_be_drawn_on() => {
                self.screen.notice(&notice, screen)
            }
            (Stage::Notice, Some(_)) => self.stage = Stage::Due(Instant::now()),
            (Stage::Idle, Some(_)) => self.stage = Stage::Due(Instant::now()),
            (Stage::Locating(_), _) | (Stage::Due(_), Some(_)) => {}
            (_, None) => self.clear(screen),
        }
    }

    /// Returns whether the key was the prompt's.
    fn take_key(&mut self, key: u8, is_deliberate: bool, screen: &mut Vec<u8>) -> bool {
        match (&self.stage, self.waiting.first()) {
            (Stage::Open(asked, _), _) => {
                let answer = asked.answer_for(key).filter(|_| is_deliberate);
                self.was_hasty = !is_deliberate && asked.answer_for(key).is_some();
                if answer.is_none() && !CLOSING_KEYS.contains(&key) {
                    return true;
                }
                let outcome =
                    answer.map(|answer| asked.answer(answer, &self.box_dir, &self.host_env));
                self.failure = outcome
                    .and_then(Result::err)
                    .map(|it| (it.to_string(), Instant::now() + FAILURE_TIME));
                self.screen.uncover(screen);
                self.stage = Stage::Notice;
                self.poll();
            }
            (_, Some(asked)) if key == RESERVED_KEY => {
                if !self.screen.can_be_drawn_on() {
                    self.screen.end_sequence(screen);
                }
                self.stage = Stage::Open(Box::new(asked.clone()), Instant::now());
            }
            _ => return false,
        }
        self.draw(screen);
        true
    }
}

impl Overlay for Prompt {
    fn show(&mut self, output: &[u8], screen: &mut Vec<u8>) {
        self.screen.show(output, screen);
        self.draw(screen);
    }

    fn take_keys(&mut self, typed: &[u8], job: &mut Vec<u8>, screen: &mut Vec<u8>) {
        if std::mem::replace(&mut self.last_input, Instant::now()).elapsed() > PAUSE {
            self.keyboard.settle();
        }
        let pieces = self.keyboard.split(typed);
        let is_alone = pieces.iter().filter(|it| matches!(it.0, Input::Key(_))).count() == 1;
        for (input, bytes) in pieces {
            match input {
                Input::CursorRow(row) if std::mem::take(&mut self.is_owed_a_reply) => {
                    if matches!(self.stage, Stage::Locating(_)) {
                        self.screen.align(row);
                        self.stage = Stage::Notice;
                    }
                }
                Input::Key(key) => {
                    let follows_a_pause =
                        std::mem::replace(&mut self.last_key, Instant::now()).elapsed() > PAUSE;
                    if !self.take_key(key, is_alone && follows_a_pause, screen) {
                        job.extend(bytes);
                    }
                }
                _ => job.extend(bytes),
            }
        }
    }

    fn tick(&mut self, screen: &mut Vec<u8>) {
        match self.stage {
            Stage::Due(since)
                if self.screen.can_be_drawn_on() || since.elapsed() > CURSOR_TIMEOUT =>
            {
                if !self.screen.can_be_drawn_on() {
                    self.screen.end_sequence(screen);
                }
                // A terminal that has not replied once is not asked again.
                self.stage = Stage::Notice;
                if !std::mem::replace(&mut self.is_owed_a_reply, true) {
                    screen.extend(b"\x1b[6n");
                    self.stage = Stage::Locating(Instant::now());
                }
            }
            Stage::Locating(since) if since.elapsed() > CURSOR_TIMEOUT => {
                self.stage = Stage::Notice
            }
            Stage::Open(_, since) if since.elapsed() > LONGEST_OPEN => self.clear(screen),
            _ => {}
        }
        if self.polled.elapsed() > POLL_INTERVAL {
            self.poll();
            self.draw(screen);
        } else if !self.screen.is_covered() {
            self.draw(screen);
        }
    }

    fn resize(&mut self, size: Winsize, screen: &mut Vec<u8>) {
        self.screen.resize(size.ws_row, size.ws_col, screen);
        // The terminal may have moved its rows.
        if matches!(self.stage, Stage::Notice) {
            self.stage = Stage::Idle;
        }
    }

    fn clear(&mut self, screen: &mut Vec<u8>) {
        self.screen.uncover(screen);
        self.stage = Stage::Idle;
    }

    fn holds_output(&self) -> bool {
        matches!(self.stage, Stage::Open(..) | Stage::Locating(_))
    }
}
