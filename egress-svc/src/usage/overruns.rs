//! Remembers, for each host, how far its calls have gone beyond what their requests suggested.

use std::collections::HashMap;
use std::sync::Mutex;

use bulkhead_checkpoint::proto::TokenEstimate;

use super::estimate::{CONTEXT_WINDOW, Estimate};
use crate::{limits, lock};

/// Has an entry for each host that has reported its counts in this run.
#[derive(Default)]
pub struct Overruns(Mutex<HashMap<String, Largest>>);

/// The largest counts that were over their call's bounds.
#[derive(Clone, Copy, Default)]
struct Largest {
    input_tokens: u64,
    output_tokens: u64,
}

impl Overruns {
    /// Returns the estimate's bounds, raised to the host's largest overruns.
    ///
    /// Nothing is known of what a host adds to a prompt until it has reported a count, so its first
    /// calls may each fill a context window.
    pub fn raise(&self, host: &str, estimate: &Estimate) -> TokenEstimate {
        let unknown = Largest { input_tokens: CONTEXT_WINDOW, output_tokens: 0 };
        let largest = lock(&self.0).get(host).copied().unwrap_or(unknown);
        TokenEstimate {
            input_tokens: estimate.input_tokens,
            max_input_tokens: estimate.max_input_tokens.max(largest.input_tokens),
            max_output_tokens: estimate.max_output_tokens.max(largest.output_tokens),
            ..TokenEstimate::default()
        }
    }

    /// Records the counts that a call reported.
    pub fn record(&self, host: &str, estimate: &Estimate, input_tokens: u64, output_tokens: u64) {
        let mut hosts = lock(&self.0);
        if hosts.len() >= limits::MODEL_HOSTS && !hosts.contains_key(host) {
            return;
        }
        let largest = hosts.entry(host.into()).or_default();
        if input_tokens > estimate.max_input_tokens {
            largest.input_tokens = largest.input_tokens.max(input_tokens);
        }
        if output_tokens > estimate.max_output_tokens {
            largest.output_tokens = largest.output_tokens.max(output_tokens);
        }
    }
}
