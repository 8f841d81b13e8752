//! The requests of one session that still await an answer, in each direction.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::Permit;

use crate::limits;
use crate::rpc::{Codes, Id};

const MAX_METHODS: usize = 8;

/// A client's request: its `Client::number`, and its id.
pub type Key = (u64, Id);

pub struct Call {
    pub method: String,
    pub codes: &'static Codes,
    /// Absent until it is decided, and if it needs no decision.
    pub permit: Option<Permit>,
    pub progress_token: Option<Id>,
    /// When it was sent, or last made progress.
    pub heard_of: Instant,
}

/// The server's open requests under one id. There are several if it reuses the id, or if clients without a
/// session share it, and a reply could then be meant for any.
struct Question {
    methods: BTreeSet<String>,
    unanswered: usize,
    /// When the last that is not a ping was asked.
    asked: Option<Instant>,
}

#[derive(Default)]
pub struct Open {
    pub calls: HashMap<Key, Call>,
    /// Calls that the broker has answered in the server's place. A late answer is dropped.
    timed_out: VecDeque<Key>,
    questions: HashMap<Id, Question>,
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

    /// False if the call is no longer open.
    pub fn keep_alive(&mut self, key: &Key) -> bool {
        self.calls.get_mut(key).map(|call| call.heard_of = Instant::now()).is_some()
    }

    pub fn note_progress(&mut self, token: &Id) {
        let calls =
            self.calls.values_mut().filter(|call| call.progress_token.as_ref() == Some(token));
        calls.for_each(|call| call.heard_of = Instant::now());
    }

    /// A subscription has no end, and a call that was followed by a question may be waiting for a person.
    pub fn time_out(&mut self, timeout: Duration) -> Vec<(Key, Call)> {
        let asked = self.questions.values().filter_map(|question| question.asked).max();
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
        self.questions.is_empty() && self.timed_out.is_empty() && self.is_idle()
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

    /// If too many are open, the oldest can no longer be answered.
    pub fn ask(&mut self, id: Id, method: String) {
        if self.questions.len() >= limits::OPEN_REQUESTS {
            let oldest = self
                .questions
                .iter()
                .min_by_key(|(_, question)| question.asked)
                .map(|(id, _)| id.clone());
            oldest.inspect(|id| drop(self.questions.remove(id)));
        }
        let question = self.questions.entry(id).or_insert(Question {
            methods: BTreeSet::new(),
            unanswered: 0,
            asked: None,
        });
        question.unanswered += 1;
        if method != "ping" {
            question.asked = Some(Instant::now());
            // A name that the decider refuses stands for any beyond the limit.
            question.methods.insert(if question.methods.len() < MAX_METHODS {
                method
            } else {
                String::new()
            });
        }
    }

    /// Ends a request of the server's, and gives each method that a reply must be decided under.
    pub fn answer(&mut self, id: &Id) -> Option<BTreeSet<String>> {
        let question = self.questions.get_mut(id)?;
        let (methods, asked) = (question.methods.clone(), question.asked);
        question.unanswered -= 1;
        if question.unanswered == 0 {
            self.questions.remove(id);
        }
        let waiting = self.calls.values_mut().filter(|call| Some(call.heard_of) <= asked);
        waiting.for_each(|call| call.heard_of = Instant::now());
        Some(methods)
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == limits::OPEN_REQUESTS {
        queue.pop_front();
    }
    queue.push_back(item);
}
