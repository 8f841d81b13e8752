//! Finds the command that a calling thread belongs to, from the notes that the shell checkpoint makes at each exec.
//!
//! A note is written before its program runs. The answer only labels a change, so a wrong one permits nothing.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use bulkhead_change_store::{Actor, StepEnd};
use bulkhead_checkpoint::proto::StepNote;
use prost::Message;

use crate::callers::Thread;

pub(crate) struct Steps {
    path: PathBuf,
    /// Absent until the shell checkpoint has made it.
    file: Option<File>,
    /// The start of a note whose rest has not been written.
    unread: Vec<u8>,
    /// By its sandbox and its id there, the step of each process that has made an exec.
    by_process: HashMap<(u64, i32), u64>,
    actors: HashMap<u64, Actor>,
}

impl Steps {
    pub fn new(path: PathBuf) -> Self {
        let by_process = HashMap::new();
        Self { path, file: None, unread: Vec::new(), by_process, actors: HashMap::new() }
    }

    pub fn actor_of(&mut self, thread: &Thread) -> Actor {
        self.read_notes();
        let sandbox = thread.origin.sandbox;
        let step = thread.relatives().find_map(|process| self.by_process.get(&(sandbox, process)));
        let actor =
            step.and_then(|step| self.actors.get(step)).cloned().unwrap_or_else(unknown_actor);
        if actor.is_session {
            Actor { step_end: StepEnd::PauseOrInterruption, ..actor }
        } else if &*thread.origin.caller == "agent" {
            Actor { step_end: StepEnd::Interruption, ..actor }
        } else {
            actor
        }
    }

    fn read_notes(&mut self) {
        if self.file.is_none() {
            self.file = File::open(&self.path).ok();
        }
        // With `take`, the read does not first ask for the file's size.
        let read = self.file.as_ref().map(|file| file.take(u64::MAX).read_to_end(&mut self.unread));
        if !matches!(read, Some(Ok(1..))) {
            return;
        }
        let mut rest = self.unread.as_slice();
        let mut after = rest;
        while let Ok(note) = StepNote::decode_length_delimited(&mut after) {
            let StepNote { sandbox, pid, step, command, is_session } = note;
            self.by_process.insert((sandbox, pid), step);
            if let Some(command) = command {
                let command = bulkhead_masking::mask_command(&command).into();
                let actor = Actor { key: step, command, is_session, ..Actor::default() };
                self.actors.insert(step, actor);
            }
            rest = after;
        }
        self.unread = rest.into();
    }
}

/// Stands for whatever has no note, such as the kernel when it writes a mapping back.
pub(crate) fn unknown_actor() -> Actor {
    Actor { is_session: true, ..Actor::default() }
}
