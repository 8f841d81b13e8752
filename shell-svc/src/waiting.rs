//! Tells a command that it awaits approval, and withdraws the request once nobody waits for the answer.

use std::os::fd::AsFd;

use bulkhead_checkpoint::Channel;
use bulkhead_checkpoint::proto::notice::{Process, Subject};
use bulkhead_checkpoint::proto::{Exec, ExecRuling, Notice, to_init};

use crate::sandboxes::Sandbox;
use crate::{Checkpoint, lock};

/// Called now and then while a command awaits approval, perhaps with a message for the agent. Returns whether the
/// command is still wanted.
pub(crate) type WaitCallback<'a> = &'a dyn Fn(Option<&str>) -> bool;

impl Sandbox {
    /// For a process that is stopped at an exec, which only its init can see.
    pub fn still_wants(&self, exec: &Exec, notice: Option<&str>) -> bool {
        let subject = Subject::Process(Process { sandbox: 0, thread: exec.pid });
        if let Some(text) = notice {
            self.print(text, Some(subject));
        }
        let Exec { pid, serial, .. } = *exec;
        self.send(to_init::Body::Waiting(ExecRuling { pid, serial, ..ExecRuling::default() }));
        lock(&self.undecided).contains(&serial)
    }

    fn print(&self, text: &str, subject: Option<Subject>) {
        self.send(to_init::Body::Notice(Notice { id: 0, text: text.into(), subject }));
    }
}

impl Checkpoint {
    /// For a call under the portable engine. All that its client can send meanwhile is a signal, or its end.
    pub(crate) fn still_wants(&self, client: &Channel, notice: Option<&str>) -> bool {
        if let Some((text, sandbox)) = notice.zip(self.sandboxes.with_newest_job()) {
            sandbox.print(text, None);
        }
        !bulkhead_checkpoint::is_readable(client.as_fd())
    }
}
