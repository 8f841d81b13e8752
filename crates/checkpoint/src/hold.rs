//! Waiting for the operator to approve a request, for a model to score it, or for other model calls to
//! release their share of a token budget. The checkpoint does the waiting, so a request whose caller has
//! gone simply stops being asked about, and the decider holds no reply back.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_proto::v1::{Ask, HoldState, Patience, reply, request};

use crate::client::{call, fault_denial};
use crate::{BusError, Client, Denial, Permit};

/// The limit on waiting requests, since each may block one of the checkpoint's threads. A further
/// request is refused at once, and can be retried.
const MAX_WAITERS: usize = 32;
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// The decider withdraws a question that nobody has polled for 3 s.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub enum Decided {
    Final(Result<Permit, Denial>),
    Held(Held),
}

/// An operation that waits. Dropping this withdraws the question.
pub struct Held {
    asks: Vec<Ask>,
    id: String,
    /// What the operation gets if its caller stops waiting.
    denial: Denial,
    is_new: bool,
    /// A clone of `Client::waiters`, which counts this operation.
    waiter: Arc<()>,
}

impl Held {
    /// How long to wait before [`Client::poll_hold`]. It grows with the number of waiters, so that
    /// their polling does not keep the decider from other requests.
    pub fn pause(&self) -> Duration {
        let batches = (Arc::strong_count(&self.waiter) - 1).div_ceil(MAX_WAITERS);
        SHORTEST_PAUSE.mul_f32(batches as f32).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }

    /// The message that tells the agent what it is waiting for. It is `None` after the first
    /// [`Client::poll_hold`], and when the wait is for a model.
    pub fn notice(&self) -> Option<&str> {
        Some(self.denial.text.as_str()).filter(|text| self.is_new && !text.is_empty())
    }
}

impl Client {
    /// Like [`Self::decide`], for a caller that can wait.
    pub fn decide_or_hold(&self, asks: Vec<Ask>) -> Decided {
        let has_room = Arc::strong_count(&self.waiters) <= MAX_WAITERS;
        self.decide_with(asks, if has_room { Patience::Waits } else { Patience::None })
    }

    /// The same for a caller whose waits hold no thread. Any number of them may wait.
    pub fn decide_or_hold_without_thread(&self, asks: Vec<Ask>) -> Decided {
        self.decide_with(asks, Patience::Waits)
    }

    /// Polls the decider once about a held operation. If the wait is over, `update` may bring the
    /// asks up to date, and they are decided again.
    pub fn poll_hold(&self, mut held: Held, update: impl FnOnce(&mut [Ask])) -> Decided {
        let waiting = request::Body::Waiting(held.id.clone());
        let state =
            match self.session.wait_for_decider().and_then(|decider| call(&decider, waiting)) {
                Ok(reply::Body::Hold(state)) => HoldState::try_from(state).unwrap_or_default(),
                Ok(_) => return Decided::Final(Err(fault_denial(&BusError::Malformed))),
                Err(error) => return Decided::Final(Err(fault_denial(&error))),
            };
        let patience = match state {
            HoldState::Waiting => return Decided::Held(Held { is_new: false, ..held }),
            HoldState::Released => Patience::Waits,
            HoldState::Refused => Patience::Spent,
        };
        update(&mut held.asks);
        self.decide_with(held.asks, patience)
    }

    /// Blocks while the operation is held and `is_wanted` returns true. `is_wanted` is given
    /// [`Held::notice`].
    pub fn wait(
        &self,
        mut decided: Decided,
        mut is_wanted: impl FnMut(Option<&str>) -> bool,
    ) -> Result<Permit, Denial> {
        loop {
            match decided {
                Decided::Final(verdict) => return verdict,
                Decided::Held(held) if !is_wanted(held.notice()) => return Err(held.denial),
                Decided::Held(held) => {
                    std::thread::sleep(held.pause());
                    decided = self.poll_hold(held, |_| ());
                }
            }
        }
    }

    fn decide_with(&self, mut asks: Vec<Ask>, patience: Patience) -> Decided {
        for ask in &mut asks {
            ask.set_patience(patience);
        }
        match self.decide_borrowed(&mut asks) {
            Err(mut denial) => match denial.hold.take() {
                Some(id) => {
                    let waiter = Arc::clone(&self.waiters);
                    Decided::Held(Held { asks, id, denial, is_new: true, waiter })
                }
                None => Decided::Final(Err(denial)),
            },
            permit => Decided::Final(permit),
        }
    }
}
