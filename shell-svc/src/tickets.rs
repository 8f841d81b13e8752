//! Commands that were decided in one sandbox, and wait for their alias to start them in another.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bulkhead_checkpoint::text;

use crate::error::HandOverError;
use crate::job::Command;
use crate::lock;

/// A permit cannot be saved up for longer than this.
const LIFETIME: Duration = Duration::from_secs(10);

/// A command, or why its alias is to fail.
pub(crate) type DelegatedCommand = Result<Command, HandOverError>;

#[derive(Default)]
pub(crate) struct Tickets(Mutex<HashMap<String, (Instant, DelegatedCommand)>>);

impl Tickets {
    pub fn issue(&self, command: DelegatedCommand) -> std::io::Result<String> {
        let ticket = text::random_hex::<16>()?;
        lock(&self.0).insert(ticket.clone(), (Instant::now(), command));
        Ok(ticket)
    }

    /// Each ticket works once.
    pub fn redeem(&self, ticket: &str) -> DelegatedCommand {
        match lock(&self.0).entry(ticket.into()) {
            Entry::Occupied(entry) if entry.get().0.elapsed() < LIFETIME => entry.remove().1,
            // An expired ticket stays until `expire` has returned its asks.
            _ => Err(HandOverError::UnknownTicket),
        }
    }

    /// Drops the commands whose alias never came, and returns the asks that await their outcome.
    pub fn expire(&self) -> Vec<String> {
        let mut tickets = lock(&self.0);
        let expired = tickets.extract_if(|_, (issued, _)| issued.elapsed() >= LIFETIME);
        expired
            .flat_map(|(_, (_, delegated))| delegated)
            .flat_map(|command| command.awaited)
            .collect()
    }
}
