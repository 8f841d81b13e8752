//! The requests of one session that still await an answer, in each direction.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::Permit;

use crate::limits;
use crate::rpc::{Codes, Id};

/// The most methods that are remembered under one id of the server's.
const MAX_METHODS: usize = 8;

/// A client's request: its `Client::number`, and its id.
pub type Key = (u64, Id);

/// A request of the client's that awaits the server's answer.
pub struct Call {
    pub method: String,
    pub codes: &'static Codes,
    /// Absent until it is decided, and if it needs no decision.
    pub permit: Option<Permit>,
    pub progress_token: Option<Id>,
    /// When it was sent, or last made progress.
    pub last_activity: Instant,
}

/// The server's open requests under one id. There are several if it reuses the id, or if clients without a
/// session share it, and a reply could then be meant for any.
struct ServerRequest {
    methods: BTreeSet<String>,
    unanswered: usize,
    /// When the latest of them that is not a ping was sent.
    asked: Option<Instant>,
}

#[derive(Default)]
pub struct OpenRequests {
    pub calls: HashMap<Key, Call>,
    /// Calls that the broker has answered in the server's place. A late answer is dropped.
    timed_out: VecDeque<Key>,
    server_requests: HashMap<Id, ServerRequest>,
}

/// Why a client's request cannot be opened. The message is the reason for refusing its frame.
#[derive(Debug, thiserror::Error)]
pub enum BeginError {
    #[error("its id is that of a request that the server has yet to answer")]
    IdInUse,
    #[error("{} requests are waiting for an answer", limits::OPEN_REQUESTS)]
    TooMany,
}

impl OpenRequests {
    pub fn begin(&mut self, key: Key, call: Call) -> Result<(), BeginError> {
        if self.calls.contains_key(&key) || self.timed_out.contains(&key) {
            return Err(BeginError::IdInUse);
        }
        if self.calls.len() >= limits::OPEN_REQUESTS {
            return Err(BeginError::TooMany);
        }
        self.calls.insert(key, call);
        Ok(())
    }

    /// Restarts the call's timeout. Returns false if the call is no longer open.
    pub fn keep_alive(&mut self, key: &Key) -> bool {
        let Some(call) = self.calls.get_mut(key) else { return false };
        call.last_activity = Instant::now();
        true
    }

    pub fn record_progress(&mut self, token: &Id) {
        let calls =
            self.calls.values_mut().filter(|call| call.progress_token.as_ref() == Some(token));
        calls.for_each(|call| call.last_activity = Instant::now());
    }

    /// Removes and returns the calls that have waited too long. A subscription is exempt, as it has
    /// no end. So is a call after which the server sent a request of its own, as it may be waiting
    /// for a person.
    pub fn time_out(&mut self, timeout: Duration) -> Vec<(Key, Call)> {
        let asked = self.server_requests.values().filter_map(|request| request.asked).max();
        let late = self.calls.extract_if(|_, call| {
            if asked.is_some_and(|when| when >= call.last_activity) {
                return false;
            }
            call.last_activity.elapsed() >= timeout && call.method != "subscriptions/listen"
        });
        let late: Vec<_> = late.collect();
        late.iter().for_each(|(key, _)| push_bounded(&mut self.timed_out, key.clone()));
        late
    }

    pub fn is_empty(&self) -> bool {
        self.server_requests.is_empty() && self.timed_out.is_empty() && self.is_idle()
    }

    /// Whether no call awaits an answer. A subscription does not count, as it never gets one.
    pub fn is_idle(&self) -> bool {
        self.calls.values().all(|call| call.method == "subscriptions/listen")
    }

    /// Whether an answer with this key comes too late.
    pub fn take_timed_out(&mut self, key: &Key) -> bool {
        let at = self.timed_out.iter().position(|known| known == key);
        at.and_then(|at| self.timed_out.remove(at)).is_some()
    }

    /// Records a request of the server's. If too many are open, the oldest can no longer be
    /// answered.
    pub fn begin_server_request(&mut self, id: Id, method: String) {
        if self.server_requests.len() >= limits::OPEN_REQUESTS {
            let oldest = self
                .server_requests
                .iter()
                .min_by_key(|(_, request)| request.asked)
                .map(|(id, _)| id.clone());
            if let Some(oldest) = oldest {
                self.server_requests.remove(&oldest);
            }
        }
        let request = self.server_requests.entry(id).or_insert(ServerRequest {
            methods: BTreeSet::new(),
            unanswered: 0,
            asked: None,
        });
        request.unanswered += 1;
        if method != "ping" {
            request.asked = Some(Instant::now());
            // A name that the decider refuses stands for any beyond the limit.
            request.methods.insert(if request.methods.len() < MAX_METHODS {
                method
            } else {
                String::new()
            });
        }
    }

    /// Ends a request of the server's, and gives each method that a reply must be decided under.
    pub fn end_server_request(&mut self, id: &Id) -> Option<BTreeSet<String>> {
        let request = self.server_requests.get_mut(id)?;
        let methods = request.methods.clone();
        let asked = request.asked;
        request.unanswered -= 1;
        if request.unanswered == 0 {
            self.server_requests.remove(id);
        }
        let waiting = self.calls.values_mut().filter(|call| Some(call.last_activity) <= asked);
        waiting.for_each(|call| call.last_activity = Instant::now());
        Some(methods)
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == limits::OPEN_REQUESTS {
        queue.pop_front();
    }
    queue.push_back(item);
}
