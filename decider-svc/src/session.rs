//! What the decider remembers of one role: its latest verdicts, and the outcomes that it owes.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};

use bulkhead_bus::proto::{Ask, Verdict};
use bulkhead_policy::history::OpenRequest;
use bulkhead_policy::request::Request;

/// A repeated id is recognised among this many of a role's latest asks.
pub const REMEMBERED_ASKS: usize = 4096;
/// The longest name that a checkpoint may give its instance.
pub const MAX_INSTANCE_BYTES: usize = 64;
/// The memory for one role's open requests. It holds over 100,000 of ordinary size.
const MAX_OPEN_BYTES: usize = 128 << 20;

#[derive(Default)]
pub struct Session {
    hasher: RandomState,
    verdicts: HashMap<String, (u64, Verdict)>,
    oldest_first: VecDeque<String>,
    /// The open requests by id. A tool call can have two: `mcp:call`, then the tool's own action.
    open: HashMap<String, Vec<OpenRequest>>,
    open_bytes: usize,
    /// The instances of the role that are connected.
    pub present: HashSet<String>,
}

pub enum Seen {
    Never,
    /// The same ask, which got this verdict.
    Before(Verdict),
    /// Its id belongs to another request.
    Clash,
}

impl Session {
    pub fn seen(&self, ask: &Ask) -> Seen {
        match self.verdicts.get(&ask.id) {
            Some((digest, verdict)) if *digest == self.hasher.hash_one(ask) => {
                Seen::Before(verdict.clone())
            }
            Some(_) => Seen::Clash,
            None if self.open.contains_key(&ask.id) => Seen::Clash,
            None => Seen::Never,
        }
    }

    pub fn remember(&mut self, ask: &Ask, verdict: &Verdict) {
        if self.oldest_first.len() == REMEMBERED_ASKS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.verdicts.remove(&oldest);
        }
        self.oldest_first.push_back(ask.id.clone());
        self.verdicts.insert(ask.id.clone(), (self.hasher.hash_one(ask), verdict.clone()));
    }

    pub fn recently_permitted(&self, id: &str) -> bool {
        self.verdicts.get(id).is_some_and(|(_, verdict)| verdict.permits())
    }

    pub fn can_open(&self) -> bool {
        self.open_bytes < MAX_OPEN_BYTES
    }

    pub fn open(&mut self, open: OpenRequest) {
        self.open_bytes += open.request().bytes();
        self.open.entry(open.request().id.clone()).or_default().push(open);
    }

    pub fn open_requests(&self) -> impl Iterator<Item = &Request> {
        self.open.values().flatten().map(OpenRequest::request)
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    pub fn find_open(&self, id: &str) -> Option<&OpenRequest> {
        self.open.get(id)?.first()
    }

    pub fn close(&mut self, id: &str) -> Vec<OpenRequest> {
        let open = self.open.remove(id).unwrap_or_default();
        self.open_bytes -= open.iter().map(|open| open.request().bytes()).sum::<usize>();
        open
    }

    /// Forgets an instance, and returns the requests that it has left open.
    pub fn unregister(&mut self, instance: &str) -> Vec<OpenRequest> {
        self.present.remove(instance);
        let ids: Vec<_> =
            self.open.keys().filter(|id| instance_of(id) == instance).cloned().collect();
        ids.iter().flat_map(|id| self.close(id)).collect()
    }

    pub fn into_open(self) -> impl Iterator<Item = OpenRequest> {
        self.open.into_values().flatten()
    }
}

pub fn instance_of(id: &str) -> &str {
    id.split('-').next().unwrap_or_default()
}
