//! Keeps model calls that run at once within a budget of tokens or of dollars.
//!
//! A call's tokens are known only when it ends. Until then it reserves its upper bound. A call that
//! would be refused if all those bounds were reached waits, and is decided again as the others end.
//! So a budget is exceeded by one call at most, and no call is refused for tokens that were never
//! spent.

use std::borrow::Cow;

use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::{Ask, Floor, HttpInput, Patience, TokenEstimate, Verdict};
use bulkhead_bus::{CONTEXT_WINDOW, LONGEST_OUTPUT, UNMEASURED_BYTES};
use bulkhead_policy::event;
use bulkhead_policy::subject::Subject;

use super::context::RequestContext;
use super::enrich::undecided;
use crate::session::Seen;

/// The id of every wait for a token budget. Nothing is stored for one: it is released whenever it
/// is polled.
pub const HOLD: &str = "token-budget";

const BYTES_PER_TOKEN: u64 = 4;
/// The size that is assumed of a prompt of unknown length, if the gateway gives no estimate.
const USUAL_INPUT_TOKENS: u64 = 4096;

impl RequestContext<'_> {
    /// Gives a model call its estimate. The error tells the gateway what to do before it asks again.
    pub(super) fn reserve<'a>(
        &mut self,
        original: &Ask,
        mut ask: Cow<'a, Ask>,
        subject: &Subject,
    ) -> Result<Cow<'a, Ask>, Verdict> {
        let Some(Input::Http(http)) = &original.input else { return Ok(ask) };
        let clauses = self.policy.clauses();
        let reads_model = self.policy.reads_model();
        if http.method != "POST"
            || ask.no_outcome
            || ask.floor.is_some()
            || !(reads_model || clauses.iter().any(|clause| clause.reads_usage()))
            || !matches!(self.session.seen(original), Seen::Never)
        {
            return Ok(ask);
        }
        let Ok((request, _)) = self.admit(&ask, subject) else { return Ok(ask) };
        let asked = event::request(&request);
        if !(reads_model || clauses.iter().any(|clause| clause.needs_usage(&asked))) {
            return Ok(ask);
        }
        if ask.estimate.is_none() {
            if ask.estimates {
                return Err(Verdict { wants_estimate: true, ..undecided() });
            }
            ask.to_mut().estimate = Some(estimate_from_size(http));
        }
        let estimate = ask.estimate.unwrap_or_default();
        let lacks_cost = estimate.cost_micros.is_none() && self.policy.needs_cost(&asked);
        let lacks_model = reads_model && http.model.is_none();
        if estimate.runs_a_model && (lacks_cost || lacks_model) && !self.policy.is_shadow_run() {
            ask.to_mut().floor = Some(unknown_model(http.model.as_deref(), &estimate));
            return Ok(ask);
        }

        let held: Vec<_> = self.session.open_requests().filter_map(event::upper_bound).collect();
        if held.is_empty() {
            return Ok(ask);
        }
        let mut decide = |held| {
            let holds = |index| self.transaction.would_hold_after(held, &request, index);
            self.policy.decide_with_exemptions(&request, &self.decider.vocabulary.home, holds)
        };
        let as_it_is = decide(&[]);
        let at_worst = decide(&held);
        if !as_it_is.may_pass() || at_worst.permits() || at_worst == as_it_is {
            return Ok(ask);
        }
        if ask.patience() == Patience::Waits {
            return Err(Verdict { hold: Some(HOLD.into()), ..undecided() });
        }
        let reason = "could not wait for the model calls that hold the rest of a token budget, \
                      and may be tried again when one has ended";
        ask.to_mut().floor =
            Some(Floor { gate: HOLD.into(), reason: reason.into(), before_policy: true });
        Ok(ask)
    }
}

/// Refuses a call that a rule on models or on dollars would otherwise pass by.
fn unknown_model(model: Option<&str>, estimate: &TokenEstimate) -> Floor {
    let reason = match model {
        Some(model) => format!(
            "calls a model that has no price, and a rule counts dollars. The user can add this line under [prices] in \
             box.toml, with the dollars for a million tokens: {model:?} = {{ input = 3, output = 15{} }}",
            if estimate.is_fast { ", fast = 2" } else { "" }
        ),
        None => "calls a model that cannot be told from the request, and a rule needs it. Name one model, in JSON of at \
                 most 8 MiB"
            .into(),
    };
    Floor { gate: "model".into(), reason, before_policy: false }
}

/// A gateway that gives no estimate cannot say what the request is, so it may be a model call.
fn estimate_from_size(http: &HttpInput) -> TokenEstimate {
    let bytes = Some(http.body_bytes).filter(|bytes| *bytes < UNMEASURED_BYTES);
    TokenEstimate {
        input_tokens: bytes.map_or(USUAL_INPUT_TOKENS, |bytes| (bytes / BYTES_PER_TOKEN).max(1)),
        max_input_tokens: bytes.unwrap_or(CONTEXT_WINDOW),
        max_output_tokens: LONGEST_OUTPUT,
        runs_a_model: true,
        ..TokenEstimate::default()
    }
}
