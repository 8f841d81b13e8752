//! The steps by which a rewritten script drives [`super::descriptors`] without running a command.
//!
//! A step is a redirection from or to a path below [`STEP`]. bashkit reads an input just before a
//! command, and appends its output just after, however the command ends. So a step changes neither
//! `$?` nor `PIPESTATUS`, and `return`, `break` and `exit` cannot skip it.

use std::io;
use std::sync::Arc;

use bashkit::BuiltinContext;
use bulkhead_proto::lock;
use rustix::io::Errno;

use super::descriptors::{End, Process, ROOT};
use super::stream::Stream;
use super::{Shell, listing, refusals, wrapped};
use crate::files::read_whole;
use crate::job::{BROKEN_PIPE, Job};
use crate::{escape, notice};

/// A step's path goes on with its name, its process and its numbers.
pub const STEP: &str = "/dev/bulkhead/step";
/// The variable that holds the process. bashkit lists no variable whose name begins so.
pub const PROCESS: &str = "_TTY_bulkhead_process";
/// The variable that numbers the last background job.
pub const JOB: &str = "_TTY_bulkhead_job";
/// The variable that stands for `$$`.
pub const PID: &str = "_TTY_bulkhead_pid";
/// How often a stage that writes gives way, before it takes it that its reader is not running.
const TURNS: usize = 4;

pub fn process_of(context: &BuiltinContext<'_>) -> i64 {
    context.variables.get(PROCESS).and_then(|id| id.parse().ok()).unwrap_or(ROOT)
}

/// Closes a job's descriptors if it is dropped, which is how bashkit kills a job.
struct Watch<'a>(Option<(&'a Shell, i64)>);

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        if let Some((shell, id)) = self.0 {
            lock(&shell.processes).kill(id);
        }
    }
}

impl Shell {
    pub fn with<T>(&self, id: i64, change: impl FnOnce(&mut Process) -> T) -> io::Result<T> {
        lock(&self.processes).get(id).map(change)
    }

    pub fn stream(&self, id: i64, number: i32) -> io::Result<Arc<Stream>> {
        self.with(id, |process| process.get(number))?
    }

    /// Awaits `work` for a process that may be killed meanwhile.
    pub async fn watched<T>(&self, id: i64, work: impl Future<Output = T>) -> T {
        let mut watch = Watch(Some((self, id)));
        let done = work.await;
        watch.0 = None;
        done
    }

    /// The status that this process must end with, instead of doing anything more.
    pub fn doom(&self, id: i64) -> Option<i32> {
        self.with(id, |process| process.state.doom).unwrap_or(Some(BROKEN_PIPE))
    }

    pub fn condemn(self: &Arc<Self>, id: i64, status: i32) {
        let _ = self.with(id, |process| process.state.doom.get_or_insert(status).to_owned());
        wrapped::wrap_printers(self);
    }

    /// Writes a message of the shell's own to a process's standard error.
    pub async fn complain(&self, id: i64, text: &str) {
        if let Ok(stream) = self.stream(id, 2) {
            let _ = stream.write(&self.job, &escape::decode(text)).await;
        }
    }

    /// Writes what bashkit has printed to one of a process's descriptors.
    pub async fn print(self: &Arc<Self>, id: i64, number: i32, text: &[u8]) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        if number == 2 {
            let text = String::from_utf8_lossy(text);
            self.watched(id, self.complain(id, &listing::without_own_lines(&text))).await;
            return Ok(());
        }
        if self.doom(id).is_some() {
            return Err(Errno::CANCELED.into());
        }
        let typed = std::str::from_utf8(text).map(|text| self.names.as_typed(text));
        let bytes = escape::decode(typed.as_ref().map_or(text, |typed| typed.as_bytes()));
        let written = async { self.stream(id, number)?.write(&self.job, &bytes).await };
        match self.watched(id, written).await {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                let is_spared = self.with(id, |process| {
                    process.spare_bytes = process.spare_bytes.saturating_sub(bytes.len());
                    process.spare_bytes > 0
                })?;
                if is_spared {
                    return Ok(());
                }
                self.condemn(id, BROKEN_PIPE);
                Err(error)
            }
            Err(error) => {
                self.complain(id, &format!("bash: write error: {}\n", notice::reason(&error)))
                    .await;
                Err(error)
            }
            done => done,
        }
    }

    /// Takes the step at `path`, below [`STEP`]. `text` is the output that was appended to it. An
    /// error keeps the command from running, or makes it fail.
    pub async fn step(self: Arc<Self>, path: &str, text: &[u8]) -> io::Result<Vec<u8>> {
        let mut words = path.split('/');
        let name = words.next().unwrap_or_default();
        let numbers: Vec<i64> = words.map_while(|word| word.parse().ok()).collect();
        match (name, &numbers[..]) {
            ("none", _) => {}
            ("replacement", _) if path.contains('&') || path.contains(r"\\") => {
                let (what, instead) = refusals::SPECIAL_REPLACEMENT;
                self.refuse(what, instead);
                return Err(Errno::CANCELED.into());
            }
            ("replacement", _) => {}
            ("out", &[id]) => self.print(id, 1, text).await?,
            ("error", &[id]) => {
                self.with(id, |process| process.is_wrapping = false)?;
                self.print(id, 2, text).await?;
            }
            ("trap", &[id]) if !self.with(id, |process| process.is_wrapping)? => {}
            ("exit", &[id]) => {
                lock(&self.processes).latest = id;
                self.with(id, Process::keep_redirections)?;
            }
            ("quiet", &[id, ..]) => self.print(id, 2, listing::before_own_trace(text)).await?,
            ("leave", &[id, site]) => {
                let printed = self.print(id, 1, text).await;
                self.with(id, |process| drop(process.leave(site as u64)))?;
                printed?;
            }
            ("end", &[id]) => {
                let printed = self.print(id, 1, text).await;
                lock(&self.processes).end(id);
                printed?;
            }
            ("enter", &[id, site]) => self.with(id, |it| it.enter(site as u64, false))?,
            ("subshell", &[id, site, ..]) => self.with(id, |it| it.enter(site as u64, true))?,
            ("gate", &[id, site, count]) => self.gate(id, site as u64, count as usize)?,
            ("capture", &[id, site, ref probed @ ..]) => {
                // The probe has met the error of an earlier word, and has kept it from bashkit.
                if probed.is_empty() {
                    self.condemn(id, 1);
                }
                self.with(id, |process| capture(process, site as u64))?;
                if self.doom(id).is_some() {
                    return Err(Errno::CANCELED.into());
                }
            }
            ("stage", &[parent, index, is_last, id, ..]) => {
                self.watched(parent, self.stage(parent, index, is_last == 1, id)).await?;
            }
            ("fork" | "feed", &[parent, id]) => self.fork(parent, id, name == "feed")?,
            ("source", &[id, number]) => {
                let stdin = self.stream(id, number as i32)?.reader()?;
                let job = Job { stdin, ..self.job.clone() };
                let read = tokio::task::spawn_blocking(move || read_whole(job.input()));
                let bytes = self.watched(id, read).await??;
                return Ok(self.names.prepare(&escape::encode(&bytes)).into());
            }
            _ => return Err(Errno::NOENT.into()),
        }
        Ok(Vec::new())
    }

    /// Lets a command run if its `count` redirections have been made.
    fn gate(self: &Arc<Self>, id: i64, site: u64, count: usize) -> io::Result<()> {
        lock(&self.processes).latest = id;
        let made = self.with(id, |process| {
            let frame = process.frames.last().filter(|it| it.site == site && it.reached > 0);
            frame.map(|frame| (frame.reached == count, frame.has_failed))
        })?;
        // An expansion has failed, as under `set -u`, in a subshell where bash has none.
        if made.is_none_or(|(is_complete, _)| !is_complete) {
            self.condemn(id, 1);
        }
        if made == Some((true, false)) && self.doom(id).is_none() {
            return Ok(());
        }
        if made.is_some() {
            self.with(id, |process| drop(process.leave(site)))?;
        }
        Err(Errno::CANCELED.into())
    }

    /// Starts a stage of a pipeline. Whichever of two neighbours is first makes their pipe.
    async fn stage(&self, parent: i64, index: i64, is_last: bool, id: i64) -> io::Result<()> {
        let mut process = self.with(parent, |parent| parent.fork(parent.job))?;
        let take = |index| self.with(parent, |parent| parent.ends.remove(&index));
        let offer = |index, end| self.with(parent, |parent| drop(parent.ends.insert(index, end)));
        if index > 0 {
            let input = match take(index - 1)? {
                Some(End::Later(bytes)) => Stream::of(&bytes.await.unwrap_or_default())?,
                _ => {
                    let (reader, writer) = Stream::pipe()?;
                    offer(index - 1, End::Ready(writer))?;
                    reader
                }
            };
            process.redirect(0, Some(input));
        }
        if !is_last {
            for _ in 0..TURNS {
                if !self.with(parent, |parent| parent.ends.contains_key(&index))? {
                    tokio::task::yield_now().await;
                }
            }
            let output = match take(index)? {
                Some(End::Ready(writer)) => writer,
                _ => {
                    let (writer, bytes) = Stream::capture();
                    offer(index, End::Later(bytes))?;
                    writer
                }
            };
            process.redirect(1, Some(output));
        }
        lock(&self.processes).start(id, process);
        Ok(())
    }

    /// Starts a background job. If it `is_fed`, it reads a process substitution of its parent's.
    fn fork(&self, parent: i64, id: i64, is_fed: bool) -> io::Result<()> {
        let mut processes = lock(&self.processes);
        let mut process = processes.get(parent)?.fork(id);
        process.spare_bytes = 0;
        if is_fed {
            let (reader, writer) = Stream::pipe()?;
            process.redirect(0, Some(reader));
            processes.feeds.retain(|feed| feed.strong_count() > 0);
            processes.feeds.push(Arc::downgrade(&writer));
            processes.get(parent)?.add_substitution(writer)?;
        } else if !process.state.has_own_input {
            process.set(0, Some(Stream::null()?));
        }
        processes.start(id, process);
        Ok(())
    }
}

fn capture(process: &mut Process, site: u64) {
    let (stream, captured) = Stream::capture();
    process.enter(site, true);
    process.set(1, Some(stream));
    if let Some(frame) = process.frames.last_mut() {
        frame.captured = Some(captured);
    }
}
