//! Passes what the log has written to its watchers. The log never waits for a watcher: decisions
//! that do not fit in its backlog are only counted.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::Notify;

use crate::lock;

/// A watcher that is this far behind misses what comes next.
const MAX_BACKLOG_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Feed(Mutex<Vec<Weak<Watcher>>>);

#[derive(Default)]
pub struct Watcher {
    backlog: Mutex<Backlog>,
    arrived: Notify,
}

#[derive(Default)]
struct Backlog {
    items: VecDeque<FeedItem>,
    bytes: usize,
}

#[derive(Debug, PartialEq)]
pub enum FeedItem {
    Lines(Arc<[u8]>),
    /// The number of decisions that the watcher missed.
    Missed(u64),
}

impl Feed {
    pub fn watch(&self) -> Arc<Watcher> {
        let watcher = Arc::default();
        let mut watchers = lock(&self.0);
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(Arc::downgrade(&watcher));
        watcher
    }

    pub fn is_watched(&self) -> bool {
        lock(&self.0).iter().any(|watcher| watcher.strong_count() > 0)
    }

    /// `decisions` is how many of those the lines hold.
    pub fn offer(&self, lines: &[u8], decisions: u64) {
        let watchers: Vec<_> = lock(&self.0).iter().filter_map(Weak::upgrade).collect();
        if decisions == 0 {
            return;
        }
        let mut copy = None;
        for watcher in &watchers {
            let mut backlog = lock(&watcher.backlog);
            if backlog.bytes < MAX_BACKLOG_BYTES {
                backlog.bytes += lines.len();
                let copy = copy.get_or_insert_with(|| Arc::from(lines));
                backlog.items.push_back(FeedItem::Lines(Arc::clone(copy)));
            } else if let Some(FeedItem::Missed(missed)) = backlog.items.back_mut() {
                *missed += decisions;
            } else {
                backlog.items.push_back(FeedItem::Missed(decisions));
            }
            watcher.arrived.notify_one();
        }
    }
}

impl Watcher {
    pub async fn next(&self) -> FeedItem {
        loop {
            match self.take() {
                Some(item) => return item,
                None => self.arrived.notified().await,
            }
        }
    }

    fn take(&self) -> Option<FeedItem> {
        let mut backlog = lock(&self.backlog);
        let item = backlog.items.pop_front()?;
        if let FeedItem::Lines(lines) = &item {
            backlog.bytes -= lines.len();
        }
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_watcher_that_is_behind_misses_decisions_and_is_told_how_many() {
        let feed = Feed::default();
        let slow = feed.watch();
        let quick = feed.watch();
        let lines = vec![0; MAX_BACKLOG_BYTES];
        for decisions in [1, 2, 3] {
            feed.offer(&lines, decisions);
            assert!(matches!(quick.take(), Some(FeedItem::Lines(_))));
        }
        assert!(matches!(slow.take(), Some(FeedItem::Lines(_))));
        feed.offer(b"later", 1);
        assert_eq!(slow.take(), Some(FeedItem::Missed(5)));
        assert_eq!(slow.take(), Some(FeedItem::Lines(b"later".as_slice().into())));
    }
}
