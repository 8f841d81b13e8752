//! Counts the bytes that a request sends, and stops them once their count has been recorded.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::limits;

/// One request's count. Its clones share it.
#[derive(Clone, Default)]
pub struct Meter {
    progress: watch::Sender<Progress>,
}

#[derive(Default)]
struct Progress {
    sent: u64,
    /// The upload has finished or was dropped.
    ended: bool,
    /// The count has been recorded, so it may not grow.
    closed: bool,
}

impl Meter {
    /// Lets no further byte through, and returns the final count.
    pub fn close(&self) -> u64 {
        self.progress.send_modify(|progress| progress.closed = true);
        self.sent()
    }

    fn sent(&self) -> u64 {
        self.progress.borrow().sent
    }

    /// Records that the upload will send no more.
    pub fn end(&self) {
        self.progress.send_modify(|progress| progress.ended = true);
    }

    pub fn has_ended(&self) -> bool {
        self.progress.borrow().ended
    }

    /// Waits until the upload has ended, or has made no progress for `pause`.
    pub async fn wait_for_end(&self, pause: Duration) {
        let mut progress = self.progress.subscribe();
        while !progress.borrow_and_update().ended {
            if timeout(pause, progress.changed()).await.is_err() {
                break;
            }
        }
    }

    /// Counts the bytes if they may still be sent, and returns whether they may.
    pub fn count(&self, bytes: u64) -> bool {
        self.progress.send_if_modified(|progress| {
            let passes = !progress.closed && progress.sent + bytes <= limits::UNMEASURED_BYTES;
            if passes {
                progress.sent += bytes;
            }
            passes
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_meter_stops_at_the_decided_size_and_once_it_is_read() {
        let meter = Meter::default();
        assert!(meter.count(7));
        assert!(!meter.count(limits::UNMEASURED_BYTES));
        assert_eq!(meter.close(), 7);
        assert!(!meter.count(1));
    }
}
