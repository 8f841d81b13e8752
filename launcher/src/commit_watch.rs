//! Tells a running box's decider when labelled content is committed, whether inside the box or outside it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use bulkhead_config::Config;
use bulkhead_preset::CommittedLabels;
use bulkhead_proto::v1::ReloadPolicy;
use bulkhead_service_spec::decider::RELOAD_SOCKET;

use crate::{Result, policy, running};

/// How often it looks for new repositories, and for a reload of the policy that watches another label.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct CommitWatch {
    committed: CommittedLabels,
    box_dir: PathBuf,
    last_discovery: Instant,
    /// Something was found that the decider has not been told.
    has_news: bool,
    /// They are held back until the job ends, so as not to draw on the agent's screen.
    pub warnings: Vec<String>,
}

impl CommitWatch {
    /// `None` if the box has no label or no policy. The box must be running.
    pub fn new(config: &Config, committed: CommittedLabels) -> Option<Self> {
        if config.labels.is_empty() {
            return None;
        }
        config.policy.as_ref()?;
        let mut watch = Self {
            committed,
            box_dir: config.box_dir.clone(),
            last_discovery: Instant::now(),
            has_news: false,
            warnings: Vec::new(),
        };
        watch.remember();
        Some(watch)
    }

    pub fn look(&mut self) {
        if self.last_discovery.elapsed() >= DISCOVERY_INTERVAL {
            self.committed
                .discover(&bulkhead_config::rules_in_force(&self.box_dir).unwrap_or_default());
            self.last_discovery = Instant::now();
        }
        self.has_news |= self.committed.search();
        // A decider that is being restarted is told next time.
        if self.has_news
            && let Ok(warnings) = self.tell_decider()
        {
            self.has_news = false;
            self.warnings.extend(warnings);
            self.remember();
        }
    }

    fn remember(&mut self) {
        self.warnings.extend(self.committed.remember().err().map(|error| error.to_string()));
    }

    fn tell_decider(&self) -> Result<Vec<String>> {
        let decider =
            running::connect(&self.box_dir, RELOAD_SOCKET)?.ok_or("the box has stopped")?;
        let request = ReloadPolicy { labels: self.committed.labels(), ..ReloadPolicy::default() };
        let answer = policy::send(&decider, request)?;
        answer.refused.map_or(Ok(answer.warnings), |refusal| Err(refusal.into()))
    }
}
