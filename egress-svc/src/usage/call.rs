//! Works out what one model call has spent, from its reply where that says and from its request otherwise.

use std::sync::Arc;

use bulkhead_checkpoint::proto::TokenEstimate;
use bulkhead_checkpoint::proto::egress_setup::Route;
use http::{HeaderMap, StatusCode};

use super::estimate::{Estimate, LONGEST_OUTPUT};
use super::prices::{Prices, Rate};
use super::{Counts, Overruns, Reader, Usage, is_model_call, tokens_in};

/// The ends of the paths at which providers count a prompt's tokens and run no model.
const COUNTING_PATHS: [&str; 4] =
    ["/messages/count_tokens", "/responses/input_tokens", "/count-tokens", ":countTokens"];
/// Claude Code posts its own telemetry to the model's host.
const TELEMETRY_PATH: &str = "/api/event_logging/";

/// A POST whose tokens, cost or model a rule reads.
#[derive(Clone)]
pub struct Call {
    host: String,
    estimate: Estimate,
    /// Its path is one at which a provider runs no model.
    is_free: bool,
    runs_a_model: bool,
    rate: Option<Rate>,
    overruns: Arc<Overruns>,
}

/// What is known of a call's reply.
#[derive(Default)]
pub enum Reply {
    /// None has come, or it cannot be read.
    #[default]
    Unseen,
    /// The server has said that it did not run the model.
    Refused,
    /// The server failed, perhaps after the model had read the prompt.
    Failed,
    Reading(Box<Reader>),
}

impl Reply {
    pub fn new(status: StatusCode, headers: &HeaderMap) -> Self {
        const OVERLOADED: u16 = 529;
        match status.as_u16() {
            200..300 => Self::Reading(Reader::new(headers).into()),
            300..500 | 503 | OVERLOADED => Self::Refused,
            _ => Self::Failed,
        }
    }

    /// Whether this chunk holds the event that tells a client that the reply is complete.
    pub fn read(&mut self, chunk: &[u8]) -> bool {
        match self {
            Self::Reading(reader) => reader.read(chunk),
            _ => false,
        }
    }
}

impl Call {
    pub fn new(host: &str, path: &str, estimate: Estimate, overruns: Arc<Overruns>) -> Self {
        let is_free = path.starts_with(TELEMETRY_PATH)
            || COUNTING_PATHS.iter().any(|end| path.ends_with(end));
        let runs_a_model = !is_free && is_model_call(path);
        Self { host: host.into(), estimate, is_free, runs_a_model, rate: None, overruns }
    }

    /// Whatever its path, a request runs a model if it spends a model's secret, or spends any and names a model or
    /// starts a batch.
    pub fn priced(self, prices: &Prices, route: Option<&Route>) -> Self {
        let Estimate { model, is_fast, is_deferred, .. } = &self.estimate;
        let spends =
            route.is_some_and(|route| route.is_for_a_model || model.is_some() || *is_deferred);
        let runs_a_model = self.runs_a_model || !self.is_free && spends;
        Self {
            runs_a_model,
            rate: model.as_ref().and_then(|model| prices.rate(model, *is_fast)),
            ..self
        }
    }

    pub fn model(&self) -> Option<&str> {
        self.estimate.model.as_deref()
    }

    pub fn cost(&self, usage: &Usage) -> Option<u64> {
        self.rate.as_ref().map(|rate| rate.cost(usage))
    }

    /// The tokens that a budget must reserve for this call. This changes as other calls to the host
    /// end.
    pub fn bounds(&self) -> TokenEstimate {
        let tokens = self.overruns.raise(&self.host, &self.estimate);
        TokenEstimate {
            cost_micros: self.cost(&self.usage(&Reply::Unseen, 0)),
            max_cost_micros: self
                .rate
                .as_ref()
                .map(|it| it.max_cost(tokens.max_input_tokens, tokens.max_output_tokens)),
            runs_a_model: self.runs_a_model,
            is_fast: self.estimate.is_fast,
            ..tokens
        }
    }

    /// Returns the usage to record. `sent_bytes` matters for a streamed body, of which the estimate
    /// saw only the start.
    pub fn usage(&self, reply: &Reply, sent_bytes: u64) -> Usage {
        let estimate = &self.estimate;
        let counts = match reply {
            Reply::Refused => return Usage::default(),
            Reply::Failed => Counts::default(),
            Reply::Reading(reader) => reader.counts(),
            Reply::Unseen => {
                Counts { output_so_far: estimate.unseen_output_tokens, ..Counts::default() }
            }
        };
        if self.is_free && counts.input.is_none() && counts.output.is_none() {
            return Usage::default();
        }
        let mut guessed_output = counts.output_so_far.max(1);
        if estimate.is_deferred {
            guessed_output = guessed_output.max(estimate.unseen_output_tokens);
        }
        // A picture or a recording has far more bytes than any reply has tokens.
        guessed_output = guessed_output.min(estimate.max_output_tokens.max(LONGEST_OUTPUT));
        let output_tokens =
            counts.output.unwrap_or(if estimate.is_embedding { 0 } else { guessed_output });
        if let Some(input_tokens) = counts.input {
            self.overruns.record(&self.host, estimate, input_tokens, output_tokens);
        }
        let guessed_input = estimate.input_tokens.max(tokens_in(sent_bytes));
        Usage {
            input_tokens: counts.input.unwrap_or(guessed_input),
            output_tokens,
            cache: counts.cache,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spent(path: &str, request: &str, reply: &Reply) -> Usage {
        let estimate = Estimate::of_body(path, "", request.as_bytes());
        Call::new("a.test", path, estimate, Arc::default()).usage(reply, 0)
    }

    #[test]
    fn an_embedding_spends_its_input_and_no_output() {
        let mut reply = Reply::new(StatusCode::OK, &HeaderMap::new());
        reply.read(br#"{"embeddings":[{"values":[0.25,0.5]},{"values":[0.25,0.5]}]}"#);
        let usage = spent("/models/a:batchEmbedContents", r#"{"requests":[{},{}] }"#, &reply);
        assert_eq!(usage, Usage { input_tokens: 6, ..Usage::default() });
    }

    #[test]
    fn only_a_call_that_streams_stops_when_its_client_hangs_up() {
        let output = |path| spent(path, r#"{"max_tokens":500}"#, &Reply::Unseen).output_tokens;
        assert_eq!([output("/model/a/converse-stream"), output("/upstream/chat")], [1, 500]);
    }
}
