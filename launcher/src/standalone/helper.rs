//! A helper is a child process that keeps one right which its parent is about to give up.

use bulkhead_proto::Channel;
use bulkhead_proto::v1::Started;
use bulkhead_sandbox::linux::sys;
use rustix::process::Pid;

use crate::Result;

/// The child runs `work` and exits. It holds a copy of each open descriptor, so `work` must return once
/// the channel has closed.
pub(super) fn fork(work: impl FnOnce(Channel)) -> Result<Channel> {
    fork_with_pid(work).map(|(_, channel)| channel)
}

pub(super) fn fork_with_pid(work: impl FnOnce(Channel)) -> Result<(Pid, Channel)> {
    let (near, far) = Channel::pair()?;
    let Some(child) = sys::fork().map_err(|error| format!("cannot start a process: {error}"))?
    else {
        drop(near);
        work(far);
        sys::exit_now(0)
    };
    Ok((child, near))
}

/// Tells the parent how a step went, and gives its result.
pub(super) fn report<T>(parent: &Channel, result: Result<T>) -> Option<T> {
    let refused = result.as_ref().err().map(ToString::to_string);
    parent.send(&Started { refused, ..Started::default() }).ok().and(result.ok())
}

/// Waits for [`report`].
pub(super) fn confirm(child: &Channel) -> Result<()> {
    let Started { refused, .. } = child.receive()?;
    refused.map_or(Ok(()), |refusal| Err(refusal.into()))
}
