//! A checkpoint's side of the bus.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bulkhead_wire::proto::{
    Ask, Catalog, CatalogTaken, Cause, Decide, Ending, Outcome, Reply, Report, Request, Verdict,
    reply, request,
};
use nng::options::protocol::reqrep::ResendTime;
use nng::options::{Options, RecvMaxSize, RecvTimeout, SendTimeout};
use nng::{Protocol, Socket};
use prost::Message;

use crate::{BusError, DEADLINE, MAX_MESSAGE_BYTES, VERSION};

/// Asks the decider. Calls block, and any number of threads may make them at once.
pub struct Client {
    url: String,
    /// A REQ socket has one request in flight, so each concurrent call takes its own.
    idle: Mutex<Vec<Socket>>,
    /// Random, so that ids from a restarted checkpoint never repeat earlier ones.
    instance: String,
    next_ask: AtomicU64,
}

/// Proof that every step of an operation was permitted.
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
    /// Connects on first use, so the decider need not be listening yet.
    pub fn new(endpoint: &str) -> std::io::Result<Self> {
        Ok(Self {
            url: crate::url(endpoint),
            idle: Mutex::default(),
            instance: crate::text::random_hex::<8>()?,
            next_ask: AtomicU64::new(0),
        })
    }

    /// Decides the steps of one operation in one round trip, and fills in their ids.
    pub fn decide(&self, mut asks: Vec<Ask>) -> Result<Permit, Denial> {
        for ask in &mut asks {
            let number = self.next_ask.fetch_add(1, Ordering::Relaxed);
            ask.id = format!("{}-{number}", self.instance);
        }
        let steps = asks.len();
        let verdicts = match self.call(request::Body::Decide(Decide { asks })) {
            Ok(reply::Body::Verdicts(reply)) => reply.verdicts,
            Ok(_) => return Err(fault(&BusError::Malformed)),
            Err(error) => return Err(fault(&error)),
        };
        let denial = verdicts.iter().find(|verdict| !verdict.permits());
        let denial = denial.map(|verdict| Denial {
            text: verdict.denial.clone(),
            cause: verdict.cause(),
            tool_action: verdict.tool_action.clone(),
            uncatalogued: verdict.uncatalogued,
        });
        let permit = Permit { verdicts };
        match denial {
            Some(denial) => {
                // The operation is refused whether or not the decider hears this.
                let _ = self.settle(permit, Ending::Withdrawn);
                Err(denial)
            }
            None if permit.verdicts.len() == steps => Ok(permit),
            None => Err(fault(&BusError::Malformed)),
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
        if outcomes.is_empty() {
            return Ok(());
        }
        match self.call(request::Body::Report(Report { outcomes }))? {
            reply::Body::Recorded(_) => Ok(()),
            _ => Err(BusError::Malformed),
        }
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
        match self.call(request::Body::Catalog(catalog))? {
            reply::Body::Catalog(taken) => Ok(taken),
            _ => Err(BusError::Malformed),
        }
    }

    fn call(&self, body: request::Body) -> Result<reply::Body, BusError> {
        let request = Request { version: VERSION, body: Some(body) }.encode_to_vec();
        // nng counts its own routing header against the receiver's limit.
        if request.len() > MAX_MESSAGE_BYTES - 64 {
            return Err(BusError::TooLarge);
        }
        let idle = self.idle().pop();
        let socket = idle.map_or_else(|| self.dial(), Ok)?;
        socket.send(request.as_slice()).map_err(|(_, error)| error)?;
        let reply = socket.recv()?;
        self.idle().push(socket);
        match Reply::decode(reply.as_slice()).ok().and_then(|reply| reply.body) {
            Some(reply::Body::Refused(reason)) => Err(BusError::Refused(reason)),
            Some(body) => Ok(body),
            None => Err(BusError::Malformed),
        }
    }

    fn dial(&self) -> Result<Socket, nng::Error> {
        let socket = Socket::new(Protocol::Req0)?;
        // REQ would otherwise send a request again, and it could be decided twice.
        socket.set_opt::<ResendTime>(None)?;
        socket.set_opt::<RecvMaxSize>(MAX_MESSAGE_BYTES)?;
        socket.set_opt::<SendTimeout>(Some(DEADLINE))?;
        socket.set_opt::<RecvTimeout>(Some(DEADLINE))?;
        socket.dial(&self.url)?;
        Ok(socket)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Socket>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn fault(error: &BusError) -> Denial {
    tracing::error!(%error, "denying without a verdict");
    Denial {
        text: format!(
            "policy denied this operation because the request could not be evaluated. ({error})"
        ),
        cause: Cause::InternalFault,
        tool_action: None,
        uncatalogued: false,
    }
}
