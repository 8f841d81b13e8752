//! Limits one role's rate of requests and its memory in the decider. Each role has its own quota,
//! so none can use up another's.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_bus::proto::{Verdict, request};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::lock;

/// The rate limit, counted in asks and outcomes. A second's worth may come at once.
const STEPS_A_SECOND: u32 = 500_000;
/// The memory for requests that have had no reply yet, as when they wait for the disk.
const MAX_WAITING_BYTES: usize = 64 << 20;
pub const MAX_WAITING_REQUESTS: usize = 1024;
/// The memory that an ask or an outcome is assumed to need, besides its own bytes.
const STEP_BYTES: usize = 1024;

pub struct Quota {
    waiting: Arc<Semaphore>,
    /// The time at which everything admitted so far would have been served, at the highest rate.
    paid_until: Mutex<Instant>,
    permits: AtomicU64,
    denials: AtomicU64,
}

#[derive(Debug, thiserror::Error)]
pub enum QuotaError {
    #[error("too many of this role's requests are waiting for a reply")]
    Memory,
    #[error("a role may send {STEPS_A_SECOND} asks and outcomes a second")]
    Rate,
}

impl Quota {
    pub fn new() -> Self {
        Self {
            waiting: Semaphore::new(MAX_WAITING_BYTES).into(),
            paid_until: Instant::now().into(),
            permits: 0.into(),
            denials: 0.into(),
        }
    }

    /// Admits or refuses a request without waiting. The request holds its place until its reply.
    pub fn admit(
        &self,
        body: &request::Body,
        now: Instant,
    ) -> Result<OwnedSemaphorePermit, QuotaError> {
        let steps = match body {
            request::Body::Decide(decide) | request::Body::Foresee(decide) => decide.asks.len(),
            request::Body::Report(report) => report.outcomes.len(),
            request::Body::Catalog(_) | request::Body::Waiting(_) => 1,
        };
        let bytes = body.encoded_len() + steps * STEP_BYTES;
        let place = u32::try_from(bytes.max(MAX_WAITING_BYTES / MAX_WAITING_REQUESTS)).ok();
        let place = place
            .and_then(|bytes| Arc::clone(&self.waiting).try_acquire_many_owned(bytes).ok())
            .ok_or(QuotaError::Memory)?;
        let second = Duration::from_secs(1);
        let cost = second / STEPS_A_SECOND * u32::try_from(steps.max(1)).unwrap_or(u32::MAX);
        let mut paid_until = lock(&self.paid_until);
        let due = now.max(*paid_until) + cost;
        if due > now + second {
            return Err(QuotaError::Rate);
        }
        *paid_until = due;
        Ok(place)
    }

    pub fn count(&self, verdicts: &[Verdict]) {
        let permits = verdicts.iter().filter(|verdict| verdict.permits()).count();
        self.permits.fetch_add(permits as u64, Relaxed);
        // A verdict without a denial's text only says what the decider needs first.
        let denials = verdicts.iter().filter(|verdict| !verdict.denial.is_empty()).count();
        self.denials.fetch_add(denials as u64, Relaxed);
    }

    pub fn count_uses(&self, uses: usize) {
        self.permits.fetch_add(uses as u64, Relaxed);
    }

    pub fn permits(&self) -> u64 {
        self.permits.load(Relaxed)
    }

    pub fn denials(&self) -> u64 {
        self.denials.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_bus::proto::{Ask, Decide};

    use super::*;

    #[test]
    fn the_rate_is_refused_beyond_its_limit_and_admitted_again_later() {
        let quota = Quota::new();
        let start = Instant::now();
        let batch = request::Body::Decide(Decide { asks: vec![Ask::default(); 1000] });
        let admitted = |now| (0..600).filter(|_| quota.admit(&batch, now).is_ok()).count();
        assert_eq!(admitted(start), 500);
        assert_eq!(admitted(start + Duration::from_millis(100)), 50);
        assert_eq!(admitted(start + Duration::from_secs(60)), 500);
    }

    #[test]
    fn large_requests_use_up_the_places_sooner() {
        let quota = Quota::new();
        let ask = Ask { caller: "x".repeat(7 << 20), ..Ask::default() };
        let large = request::Body::Decide(Decide { asks: vec![ask] });
        let mut places: Vec<_> =
            (0..20).map_while(|_| quota.admit(&large, Instant::now()).ok()).collect();
        assert_eq!(places.len(), 9);
        places.pop();
        assert!(quota.admit(&large, Instant::now()).is_ok());
    }
}
