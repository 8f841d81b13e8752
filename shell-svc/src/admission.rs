//! What is done with a client's request, once it has been decided.

use bulkhead_checkpoint::proto::job_status::Status;

use crate::Checkpoint;
use crate::job::Command;

pub(crate) enum Admission {
    /// The command is started as a job.
    Start(Box<Command>),
    /// The interpreter runs the command itself. These asks await its status.
    RunIt(Vec<String>),
    /// Nothing is started, and this is the only reply that the client gets.
    Closed(Status),
}

impl Checkpoint {
    /// Admits the command that a ticket was issued for.
    pub(crate) fn redeem(&self, ticket: &str) -> Admission {
        match self.tickets.redeem(ticket) {
            Ok(command) => Admission::Start(command.into()),
            Err(error) => Admission::Closed(Status::Failed(error.to_string())),
        }
    }
}
