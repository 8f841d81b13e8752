//! The requests of one session that still await an answer, in each direction.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use bulkhead_bus::Permit;

use crate::limits;
use crate::rpc::Id;

/// A client's request: its `Client::number`, and its id.
pub type Key = (u64, Id);

pub struct Call {
    pub method: String,
    /// Absent until it is decided, and if it needs no decision.
    pub permit: Option<Permit>,
    pub progress_token: Option<Id>,
    /// When it was sent, or last made progress.
    pub heard_of: Instant,
}

#[derive(PartialEq)]
pub enum Question {
    Request(Id),
    /// A key of `inputRequests`, which the client answers by calling again.
    Input(String),
}

#[derive(Default)]
pub struct Open {
    pub calls: HashMap<Key, Call>,
    /// Calls that the broker has answered in the server's place. A late answer is dropped.
    timed_out: VecDeque<Key>,
    /// What the server has asked, oldest first, each with its method and when.
    questions: VecDeque<(Question, String, Instant)>,
}

impl Open {
    pub fn begin(&mut self, key: Key, call: Call) -> Result<(), String> {
        if self.calls.contains_key(&key) || self.timed_out.contains(&key) {
            return Err("its id is that of a request that the server has yet to answer".into());
        }
        if self.calls.len() >= limits::OPEN_REQUESTS {
            return Err(format!("{} requests are waiting for an answer", limits::OPEN_REQUESTS));
        }
        self.calls.insert(key, call);
        Ok(())
    }

    pub fn note_progress(&mut self, token: &Id) {
        let calls =
            self.calls.values_mut().filter(|call| call.progress_token.as_ref() == Some(token));
        calls.for_each(|call| call.heard_of = Instant::now());
    }

    /// A subscription has no end, and a call that was followed by a question may be waiting for a person.
    pub fn time_out(&mut self, timeout: Duration) -> Vec<(Key, Call)> {
        let asked = self.questions.iter().rev().find(|(question, method, _)| {
            matches!(question, Question::Request(_)) && method != "ping"
        });
        let asked = asked.map(|(.., when)| *when);
        let late = self.calls.extract_if(|_, call| {
            if asked.is_some_and(|when| when >= call.heard_of) {
                return false;
            }
            call.heard_of.elapsed() >= timeout && call.method != "subscriptions/listen"
        });
        let late: Vec<_> = late.collect();
        late.iter().for_each(|(key, _)| push_bounded(&mut self.timed_out, key.clone()));
        late
    }

    pub fn is_empty(&self) -> bool {
        let is_asked =
            self.questions.iter().any(|(question, ..)| matches!(question, Question::Request(_)));
        !is_asked && self.timed_out.is_empty() && self.is_idle()
    }

    /// No call awaits an answer. A subscription has none.
    pub fn is_idle(&self) -> bool {
        self.calls.values().all(|call| call.method == "subscriptions/listen")
    }

    /// Whether an answer with this key comes too late.
    pub fn take_timed_out(&mut self, key: &Key) -> bool {
        let at = self.timed_out.iter().position(|known| known == key);
        at.and_then(|at| self.timed_out.remove(at)).is_some()
    }

    pub fn ask(&mut self, question: Question, method: String) {
        // Several calls may use one key, so it stays known, and under each method that it has had.
        self.questions.retain(|(known, its, _)| *known != question || *its != method);
        push_bounded(&mut self.questions, (question, method, Instant::now()));
    }

    /// Ends a request of the server's, and gives its method.
    pub fn answer(&mut self, id: &Id) -> Option<String> {
        let at = self
            .questions
            .iter()
            .position(|(known, ..)| matches!(known, Question::Request(its) if its == id))?;
        let (_, method, asked) = self.questions.remove(at)?;
        if method != "ping" {
            let waiting = self.calls.values_mut().filter(|call| call.heard_of <= asked);
            waiting.for_each(|call| call.heard_of = Instant::now());
        }
        Some(method)
    }

    /// The methods that these keys of `inputResponses` answer, each once.
    pub fn methods_of(&self, keys: &[String]) -> Vec<String> {
        let answered = self
            .questions
            .iter()
            .filter(|(known, ..)| matches!(known, Question::Input(key) if keys.contains(key)));
        let mut methods: Vec<_> = answered.map(|(_, method, _)| method.clone()).collect();
        methods.sort();
        methods.dedup();
        methods
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == limits::OPEN_REQUESTS {
        queue.pop_front();
    }
    queue.push_back(item);
}
