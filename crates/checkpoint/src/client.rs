//! A checkpoint's side of the bus.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use bulkhead_proto::v1::{
    Ask, Catalog, CatalogTaken, Cause, Decide, Ending, Outcome, Reply, Report, Request, Verdict,
    ask, from_checkpoint, reply, request,
};
use prost::Message;

use crate::session::{DeciderConnection, Revocation, Session};
use crate::{BusError, Lease, MAX_MESSAGE_BYTES, MAX_STEPS, VERSION};

/// Asks the decider. Calls block, and any number of threads may make them at once.
pub struct Client {
    pub(crate) session: Arc<Session>,
    next_ask: AtomicU64,
    /// Each request on hold has a clone, so the reference count says how many are waiting.
    pub(crate) waiters: Arc<()>,
}

/// Proof that every step of an operation was permitted, or diverted where its ask allows that.
#[derive(Debug)]
#[must_use = "report how the operation ended"]
pub struct Permit {
    verdicts: Vec<Verdict>,
}

/// Why an operation may not go ahead.
#[derive(Debug, Clone)]
pub struct Denial {
    /// The sentence for the agent.
    pub text: String,
    pub cause: Cause,
    /// A tool's own action, if that refused the call.
    pub tool_action: Option<String>,
    /// The policy needs the tool's definition, and no list has given it.
    pub uncatalogued: bool,
    /// Nothing has been decided. See [`Verdict::wants_findings`].
    pub wants_findings: bool,
    pub wants_content: bool,
    pub wants_estimate: bool,
    /// The id to poll, if the operation is held and not finally refused.
    pub(crate) hold: Option<String>,
}

impl Permit {
    /// One verdict for each ask, in order.
    pub fn verdicts(&self) -> &[Verdict] {
        &self.verdicts
    }

    /// The ids of the asks whose outcome a history rule can match.
    pub fn awaited(&self) -> impl Iterator<Item = &str> {
        let awaited = self.verdicts.iter().filter(|verdict| verdict.awaits_outcome);
        awaited.map(|verdict| verdict.id.as_str())
    }
}

impl Client {
    /// The decider need not be listening yet.
    pub fn new(endpoint: &str) -> std::io::Result<Self> {
        Self::with_revocations(endpoint, drop)
    }

    /// Makes a client for a checkpoint whose asks name connections. `on_revoke` is called, on a thread
    /// of its own, when some of those must be closed.
    pub fn with_revocations(
        endpoint: &str,
        on_revoke: impl Fn(Revocation) + Send + 'static,
    ) -> std::io::Result<Self> {
        let session = Session::start(endpoint, on_revoke)?;
        Ok(Self { session, next_ask: AtomicU64::new(0), waiters: Arc::default() })
    }

    /// Waits for the decider and connects to its bus, which the first call would otherwise wait for.
    pub fn connect_ahead(&self) {
        if let Ok(decider) = self.session.wait_for_decider() {
            decider.dial_ahead();
        }
    }

    /// Tells the decider that a connection has ended. No ask that names it may still be waiting for
    /// its verdict.
    pub fn release(&self, connection: u64) {
        // A decider that is not there has forgotten it already.
        if let Some(decider) = self.session.decider_if_connected() {
            decider.notify(from_checkpoint::Body::Ended(connection));
        }
    }

    /// Decides the steps of one operation in one round trip, and fills in their ids.
    pub fn decide(&self, mut asks: Vec<Ask>) -> Result<Permit, Denial> {
        self.decide_borrowed(&mut asks)
    }

    /// Like [`Self::decide`], but leaves the asks with the caller for a second decision.
    pub(crate) fn decide_borrowed(&self, asks: &mut Vec<Ask>) -> Result<Permit, Denial> {
        let decider = self.session.wait_for_decider().map_err(|error| fault_denial(&error))?;
        for ask in asks.iter_mut() {
            let number = self.next_ask.fetch_add(1, Ordering::Relaxed);
            ask.id = format!("{}-{number}", decider.instance);
        }
        let steps = asks.len();
        let request = versioned(request::Body::Decide(Decide { asks: std::mem::take(asks) }));
        let reply = send(&decider, &request);
        if let Some(request::Body::Decide(decide)) = request.body {
            *asks = decide.asks;
        }
        let verdicts = match reply {
            Ok(reply::Body::Verdicts(reply)) => reply.verdicts,
            Ok(_) => return Err(fault_denial(&BusError::Malformed)),
            Err(error) => return Err(fault_denial(&error)),
        };
        let denial = asks.iter().zip(&verdicts).find(|(ask, verdict)| !lets_pass(ask, verdict));
        let denial = denial.map(|(_, verdict)| Denial {
            text: verdict.denial.clone(),
            cause: verdict.cause(),
            tool_action: verdict.tool_action.clone(),
            uncatalogued: verdict.uncatalogued,
            wants_findings: verdict.wants_findings,
            wants_content: verdict.wants_content,
            wants_estimate: verdict.wants_estimate,
            hold: verdict.hold.clone(),
        });
        let permit = Permit { verdicts };
        match denial {
            Some(denial) => {
                // The operation is refused whether or not the decider hears this.
                let _ = self.settle(permit, Ending::Withdrawn);
                Err(denial)
            }
            None if permit.verdicts.len() == steps => Ok(permit),
            None => Err(fault_denial(&BusError::Malformed)),
        }
    }

    /// Asks for a lease, and returns it with a flag for each ask that it covers. A covered ask
    /// needs no further verdict. Returns `None` on any failure, and the asks are then decided as
    /// usual.
    pub fn request_leases(&self, asks: Vec<Ask>) -> Option<(Lease, Vec<bool>)> {
        let decider = self.session.decider_if_connected()?;
        let asked_at = Instant::now();
        let direct_channels = decider.direct_channels.as_ref()?;
        match call(&decider, request::Body::Foresee(Decide { asks })).ok()? {
            reply::Body::Leases(leases) => {
                Some((direct_channels.lease(leases.term, asked_at)?, leases.granted))
            }
            _ => None,
        }
    }

    /// The term in which the decider now gives leases. `None` if it cannot be asked.
    pub fn lease_term(&self) -> Option<u64> {
        let decider = self.session.decider_if_connected()?;
        match call(&decider, request::Body::Foresee(Decide::default())).ok()? {
            reply::Body::Leases(leases) => Some(leases.term),
            _ => None,
        }
    }

    /// Reports one ending for every step. Makes no round trip when no history rule awaits it.
    pub fn settle(&self, permit: Permit, ending: Ending) -> Result<(), BusError> {
        let outcome =
            |id: &str| Outcome { id: id.into(), ending: ending.into(), ..Outcome::default() };
        self.report(permit.awaited().map(outcome).collect())
    }

    /// Returns once the outcomes are durable.
    pub fn report(&self, outcomes: Vec<Outcome>) -> Result<(), BusError> {
        let report = |outcomes: &[Outcome]| {
            let report = request::Body::Report(Report { outcomes: outcomes.into() });
            match call(&*self.session.wait_for_decider()?, report)? {
                reply::Body::Recorded(_) => Ok(()),
                _ => Err(BusError::Malformed),
            }
        };
        // Every batch is sent, even after one has been refused.
        let results: Vec<_> = outcomes.chunks(MAX_STEPS).map(report).collect();
        results.into_iter().collect()
    }

    /// Returns once a process's exit status is in the history, as the response to each of these asks.
    pub fn report_status(&self, awaited: Vec<String>, status: i32) {
        let outcome = |id| Outcome {
            id,
            ending: Ending::Completed.into(),
            status: Some(status.into()),
            ..Outcome::default()
        };
        if let Err(error) = self.report(awaited.into_iter().map(outcome).collect()) {
            // A decider that cannot record denies everything after, so no rule is misled.
            tracing::error!(%error, "an exit status was not recorded");
        }
    }

    /// Tells the decider of tools that a server has listed.
    pub fn catalog(&self, catalog: Catalog) -> Result<CatalogTaken, BusError> {
        match call(&*self.session.wait_for_decider()?, request::Body::Catalog(catalog))? {
            reply::Body::Catalog(taken) => Ok(taken),
            _ => Err(BusError::Malformed),
        }
    }
}

/// Only a checkpoint that has offered to divert an ask gets a `Permit` with such a verdict.
fn lets_pass(ask: &Ask, verdict: &Verdict) -> bool {
    let diverts = matches!(&ask.input, Some(ask::Input::File(file)) if file.diverts);
    if diverts { verdict.goes_on() } else { verdict.permits() }
}

pub(crate) fn call(
    decider: &DeciderConnection,
    body: request::Body,
) -> Result<reply::Body, BusError> {
    send(decider, &versioned(body))
}

fn versioned(body: request::Body) -> Request {
    Request { version: VERSION, body: Some(body) }
}

fn send(decider: &DeciderConnection, request: &Request) -> Result<reply::Body, BusError> {
    // nng counts its own routing header against the receiver's limit.
    if request.encoded_len() > MAX_MESSAGE_BYTES - 64 {
        return Err(BusError::TooLarge);
    }
    let reply = match decider.direct_channels.as_ref().and_then(|direct| direct.call(request)) {
        Some(reply) => reply?,
        None => {
            Reply::decode(decider.call(&request.encode_to_vec())?.as_slice()).unwrap_or_default()
        }
    };
    match reply.body {
        Some(reply::Body::Refused(reason)) => Err(BusError::Refused(reason)),
        Some(body) => Ok(body),
        None => Err(BusError::Malformed),
    }
}

/// The denial for an operation that got no verdict.
pub(crate) fn fault_denial(error: &BusError) -> Denial {
    tracing::error!(%error, "denying without a verdict");
    Denial {
        text: format!(
            "policy denied this operation because the request could not be evaluated. ({error})"
        ),
        cause: Cause::InternalFault,
        tool_action: None,
        uncatalogued: false,
        wants_findings: false,
        wants_content: false,
        wants_estimate: false,
        hold: None,
    }
}
