//! Waiting for the operator to approve a request, or for a model to score it. The checkpoint does the waiting, so a request whose caller has gone
//! simply stops being asked about, and the decider holds no reply back.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_wire::proto::{Ask, HoldState, Patience, reply, request};

use crate::client::{call, fault};
use crate::{BusError, Client, Denial, Permit};

/// Each may hold one of the checkpoint's threads. A further request is refused at once, and can be retried.
const MAX_WAITERS: usize = 32;

pub enum Decided {
    Final(Result<Permit, Denial>),
    Held(Held),
}

/// An operation that awaits approval. Dropping this withdraws the question.
pub struct Held {
    asks: Vec<Ask>,
    id: String,
    denial: Denial,
    is_new: bool,
    _place: Arc<()>,
}

impl Held {
    /// Between two calls of [`Client::follow`].
    pub const PAUSE: Duration = Duration::from_millis(100);

    /// The sentence for the agent, until it has been followed once. A wait for a model has none.
    pub fn news(&self) -> Option<&str> {
        Some(self.denial.text.as_str()).filter(|text| self.is_new && !text.is_empty())
    }
}

impl Client {
    /// Like [`Self::decide`], for a caller that can wait.
    pub fn decide_or_hold(&self, asks: Vec<Ask>) -> Decided {
        let has_room = Arc::strong_count(&self.waiters) <= MAX_WAITERS;
        self.decide_with(asks, if has_room { Patience::Waits } else { Patience::None })
    }

    /// Asks once what has become of it, and has it decided again if the wait is over.
    pub fn follow(&self, held: Held) -> Decided {
        let waiting = request::Body::Waiting(held.id.clone());
        let state = match self.presence.line().and_then(|line| call(&line, waiting)) {
            Ok(reply::Body::Hold(state)) => HoldState::try_from(state).unwrap_or_default(),
            Ok(_) => return Decided::Final(Err(fault(&BusError::Malformed))),
            Err(error) => return Decided::Final(Err(fault(&error))),
        };
        match state {
            HoldState::Waiting => Decided::Held(Held { is_new: false, ..held }),
            HoldState::Released => self.decide_with(held.asks, Patience::Waits),
            HoldState::Refused => self.decide_with(held.asks, Patience::Spent),
        }
    }

    /// Blocks while the operation is held and `is_wanted` says so. That gets [`Held::news`].
    pub fn wait(
        &self,
        mut decided: Decided,
        mut is_wanted: impl FnMut(Option<&str>) -> bool,
    ) -> Result<Permit, Denial> {
        loop {
            match decided {
                Decided::Final(verdict) => return verdict,
                Decided::Held(held) if !is_wanted(held.news()) => return Err(held.denial),
                Decided::Held(held) => {
                    std::thread::sleep(Held::PAUSE);
                    decided = self.follow(held);
                }
            }
        }
    }

    fn decide_with(&self, mut asks: Vec<Ask>, patience: Patience) -> Decided {
        asks.iter_mut().for_each(|ask| ask.set_patience(patience));
        match self.decide_keeping(&mut asks) {
            Err(mut denial) => match denial.hold.take() {
                Some(id) => {
                    let _place = Arc::clone(&self.waiters);
                    Decided::Held(Held { asks, id, denial, is_new: true, _place })
                }
                None => Decided::Final(Err(denial)),
            },
            permit => Decided::Final(permit),
        }
    }
}
