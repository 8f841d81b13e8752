//! What all connections share: the ways to the decider and to the launcher.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use bulkhead_checkpoint::proto::ask::Input;
use bulkhead_checkpoint::proto::git_access_call::Call;
use bulkhead_checkpoint::proto::{
    Ask, Cause, Ending, GitAccessCall, GitAccessReply, GitFetchInput, GitSetup,
};
use bulkhead_checkpoint::{Channel, ChannelError, Client};

/// The longest silence in a push. Git sends nothing while it runs a hook or compresses objects.
pub const PUSH_TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub struct Checkpoint {
    pub bus: Client,
    pub setup: GitSetup,
}

/// Who asks about which remote.
pub struct Requester<'a> {
    pub caller: String,
    pub traceparent: String,
    pub remote: GitFetchInput,
    pub needs_permit: bool,
    /// The request will be made with the user's credentials.
    pub has_login: bool,
    /// Passes on that the request awaits approval, and returns whether anyone still wants it.
    pub keep_waiting: &'a dyn Fn(&str) -> bool,
}

/// Why a request does not go on. The message is the sentence for the agent.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Denied(String),
    #[error("the request could not be recorded: {0}")]
    Unrecorded(#[from] bulkhead_checkpoint::BusError),
}

impl Requester<'_> {
    pub fn ask(&self, input: Input) -> Ask {
        Ask {
            caller: self.caller.clone(),
            traceparent: self.traceparent.clone(),
            needs_no_permit: !self.needs_permit,
            input: Some(input),
            ..Ask::default()
        }
    }

    pub fn fetch(&self) -> Ask {
        self.ask(Input::GitFetch(self.remote.clone()))
    }
}

impl Checkpoint {
    /// Returns whether a permit matched each ask. What the server then does is not seen here, so history gets the
    /// response at once, before the effect.
    pub fn decide(&self, requester: &Requester<'_>, asks: Vec<Ask>) -> Result<bool, Refusal> {
        let is_wanted = |notice: Option<&str>| (requester.keep_waiting)(notice.unwrap_or_default());
        let decided = self.bus.wait(self.bus.decide_or_hold(asks), is_wanted);
        let permit = decided.map_err(|denial| Refusal::Denied(denial.text))?;
        let is_permitted = permit.verdicts().iter().all(|it| it.cause() == Cause::Permitted);
        self.bus.settle(permit, Ending::Indeterminate)?;
        Ok(is_permitted)
    }

    /// Returns the launcher's first reply, with its descriptor and the connection. The launcher bounds the wait.
    pub fn call_launcher(
        &self,
        call: Call,
    ) -> Result<(GitAccessReply, Option<OwnedFd>, Channel), ChannelError> {
        let launcher = Channel::from(UnixStream::connect(&self.setup.access_socket)?);
        launcher.send(&GitAccessCall { call: Some(call) })?;
        let (reply, descriptors) = launcher.receive_with()?;
        Ok((reply, descriptors.into_iter().next(), launcher))
    }
}

/// The connection of a channel, for the bytes that follow a message unframed.
pub fn unframed(channel: &Channel) -> io::Result<UnixStream> {
    Ok(channel.as_fd().try_clone_to_owned()?.into())
}
