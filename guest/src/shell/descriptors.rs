//! The shell's tables of descriptors, which take the place of bashkit's.
//!
//! Each part of a script that runs beside others, a stage of a pipeline or a background job, is a
//! process with a table of its own. A redirection, a subshell or a substitution runs in its
//! parent's stead, so it is only a frame, which knows how to put the table back.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use tokio::sync::oneshot;

use super::stream::Stream;
use crate::job::Job;

/// The process of the script itself.
pub const ROOT: i64 = 0;
/// bash numbers process substitutions down from here, and `{name}>file` up from 10.
const FIRST_SUBSTITUTION: i32 = 63;
const FIRST_NAMED: i32 = 10;
const MAX_DESCRIPTORS: i32 = 1024;
/// What a builtin may write to a pipe whose reader has left. In bash it would mostly be first.
const SPARE_BYTES: usize = 64 << 10;

/// What a subshell inherits, and cannot change for its parent.
#[derive(Clone, Default)]
pub struct State {
    table: BTreeMap<i32, Arc<Stream>>,
    /// The process substitutions that the next command will close.
    pub substitutions: Vec<i32>,
    /// Whether a background job keeps standard input.
    pub has_own_input: bool,
    /// The status that it must end with, at its next step and before any effect.
    pub doom: Option<i32>,
    /// The status of a subshell whose `EXIT` trap has begun.
    pub ending: Option<i32>,
}

/// A command whose redirections are in force.
#[derive(Default)]
pub struct Frame {
    /// The number of the command in the rewritten text.
    pub site: u64,
    /// What each changed descriptor was before.
    replaced: Vec<(i32, Option<Arc<Stream>>)>,
    had_own_input: bool,
    /// For a subshell, its parent's state.
    outer: Option<State>,
    pub captured: Option<oneshot::Receiver<Vec<u8>>>,
    /// How many of its redirections have been reached, and whether one has failed.
    pub reached: usize,
    pub has_failed: bool,
}

/// The end of a pipe that waits for its stage to start.
pub enum End {
    Ready(Arc<Stream>),
    /// Deep in a script, bashkit runs the stages one after another.
    Later(oneshot::Receiver<Vec<u8>>),
}

#[derive(Default)]
pub struct Process {
    pub state: State,
    pub frames: Vec<Frame>,
    /// The background job that it is part of.
    pub job: i64,
    /// The ends of its running pipeline, by the number of the stage that writes.
    pub ends: BTreeMap<i64, End>,
    /// The descriptor that the last `{name}>file` got.
    pub named: i32,
    /// The result of the last test of a `[[`.
    pub verdict: Option<bool>,
    pub spare_bytes: usize,
    /// Whether it has set a trap that a signal would run.
    pub has_trap: bool,
    /// Whether a wrapped builtin is running.
    pub is_wrapping: bool,
}

impl Process {
    pub fn get(&self, number: i32) -> io::Result<Arc<Stream>> {
        self.state.table.get(&number).cloned().ok_or(Errno::BADF.into())
    }

    /// Changes a descriptor for good.
    pub fn set(&mut self, number: i32, stream: Option<Arc<Stream>>) -> Option<Arc<Stream>> {
        match stream {
            Some(stream) => self.state.table.insert(number, stream),
            None => self.state.table.remove(&number),
        }
    }

    /// Changes a descriptor until the innermost frame is left.
    pub fn redirect(&mut self, number: i32, stream: Option<Arc<Stream>>) {
        let before = self.set(number, stream);
        self.state.has_own_input |= number == 0;
        if let Some(frame) = self.frames.last_mut() {
            frame.replaced.push((number, before));
        }
    }

    pub fn check_number(number: i32) -> io::Result<i32> {
        if (0..MAX_DESCRIPTORS).contains(&number) { Ok(number) } else { Err(Errno::BADF.into()) }
    }

    fn free(&self, mut numbers: impl Iterator<Item = i32>) -> io::Result<i32> {
        numbers.find(|number| !self.state.table.contains_key(number)).ok_or(Errno::MFILE.into())
    }

    pub fn add_named(&mut self, stream: Arc<Stream>) -> io::Result<()> {
        self.named = self.free(FIRST_NAMED..MAX_DESCRIPTORS)?;
        self.set(self.named, Some(stream));
        Ok(())
    }

    pub fn add_substitution(&mut self, stream: Arc<Stream>) -> io::Result<()> {
        let number = self.free((FIRST_NAMED..=FIRST_SUBSTITUTION).rev())?;
        self.set(number, Some(stream));
        self.state.substitutions.push(number);
        Ok(())
    }

    /// Has the innermost frame close the process substitutions that were made for its command.
    pub fn adopt_substitutions(&mut self) {
        if let Some(frame) = self.frames.last_mut() {
            frame.replaced.extend(self.state.substitutions.drain(..).map(|number| (number, None)));
        }
    }

    pub fn enter(&mut self, site: u64, is_subshell: bool) {
        let outer = is_subshell.then(|| self.state.clone());
        if is_subshell {
            self.state.substitutions.clear();
            self.state.ending = None;
        }
        let had_own_input = self.state.has_own_input;
        self.frames.push(Frame { site, outer, had_own_input, ..Frame::default() });
    }

    /// Leaves the innermost frame of this site, and any that an error has left inside it. Returns
    /// its capture, and the doom of a subshell.
    pub fn leave(&mut self, site: u64) -> (Option<oneshot::Receiver<Vec<u8>>>, Option<i32>) {
        let mut left = (None, None);
        let at = self.frames.iter().rposition(|frame| frame.site == site);
        for frame in self.frames.split_off(at.unwrap_or(self.frames.len())).into_iter().rev() {
            left = (frame.captured, self.state.doom);
            if let Some(outer) = frame.outer {
                self.state = outer;
            } else {
                self.state.has_own_input = frame.had_own_input;
                for (number, before) in frame.replaced.into_iter().rev() {
                    self.set(number, before);
                }
            }
        }
        left
    }

    /// Keeps the redirections that are in force for the `EXIT` trap, as `exit` does.
    pub fn keep_redirections(&mut self) {
        let frames = self.frames.iter_mut().rev().take_while(|frame| frame.outer.is_none());
        frames.for_each(|frame| frame.replaced.clear());
    }

    pub fn fork(&self, job: i64) -> Self {
        let state = State { ending: None, ..self.state.clone() };
        Self { state, job, spare_bytes: SPARE_BYTES, ..Self::default() }
    }
}

pub struct Processes {
    all: BTreeMap<i64, Process>,
    /// The process whose command was last let through its redirections. A hook of bashkit's, which
    /// is shown no variable, finds its process here.
    pub latest: i64,
    /// The writing ends of the pipes to `>(command)`.
    pub feeds: Vec<Weak<Stream>>,
}

impl Processes {
    pub fn new(job: &Job) -> Self {
        let mut root = Process::default();
        for (number, file) in (0..).zip([&job.stdin, &job.stdout, &job.stderr]) {
            root.set(number, Some(Arc::new(Stream::Local(file.clone()))));
        }
        Self { all: [(ROOT, root)].into(), latest: ROOT, feeds: Vec::new() }
    }

    /// Fails for a process that has been killed.
    pub fn get(&mut self, id: i64) -> io::Result<&mut Process> {
        self.all.get_mut(&id).ok_or(Errno::SRCH.into())
    }

    pub fn start(&mut self, id: i64, process: Process) {
        self.all.insert(id, process);
    }

    pub fn end(&mut self, id: i64) {
        self.all.remove(&id);
    }

    /// Closes the script's pipes to `>(command)`, whose jobs wait for that.
    pub fn close_feeds(&mut self) {
        let is_fed = |stream: &Arc<Stream>| self.feeds.iter().any(|it| it.as_ptr() == &**stream);
        if let Some(root) = self.all.get_mut(&ROOT) {
            root.state.table.retain(|_, stream| !is_fed(stream));
        }
    }

    /// Whether a background job has set a trap that a signal would run.
    pub fn has_job_with_trap(&self) -> bool {
        self.all.values().any(|process| process.job != ROOT && process.has_trap)
    }

    /// Closes all that the background job with this process holds.
    pub fn kill(&mut self, id: i64) {
        if let Some(job) = self.all.get(&id).map(|it| it.job).filter(|job| *job != ROOT) {
            self.all.retain(|_, process| process.job != job);
        }
    }
}
