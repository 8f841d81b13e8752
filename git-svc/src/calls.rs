//! Serves git in the box, which calls here in place of ssh, a credential helper and a signing program.

use bulkhead_checkpoint::proto::git_call::Call;
use bulkhead_checkpoint::proto::{GitCall, GitReply, GitSign, git_access_call};
use bulkhead_checkpoint::{Channel, ChannelError, DEADLINE, MASK};
use gix_object::{CommitRef, TagRef};

use crate::checkpoint::{Checkpoint, PUSH_TIMEOUT};
use crate::ssh;

const MAX_SIGNED_BYTES: usize = 1 << 20;

pub fn serve(checkpoint: &Checkpoint, client: &Channel) -> Result<(), ChannelError> {
    client.set_receive_timeout(Some(DEADLINE))?;
    client.set_send_timeout(Some(PUSH_TIMEOUT))?;
    let GitCall { call, traceparent } = client.receive()?;
    let reply = match call {
        Some(Call::Ssh(call)) => ssh::serve(checkpoint, client, &call, traceparent)?,
        Some(Call::Login(url)) => login(checkpoint, url)?,
        Some(Call::Sign(call)) => sign(checkpoint, call)?,
        None => return Ok(()),
    };
    client.send(&reply)
}

/// The stand-in only tells the gateway that git wants a log-in, so handing it out takes no decision.
fn login(checkpoint: &Checkpoint, url: String) -> Result<GitReply, ChannelError> {
    let (found, ..) = checkpoint.call_launcher(git_access_call::Call::FindRemote(url))?;
    if found.remote.is_none() {
        return Ok(found.result.unwrap_or_default());
    }
    Ok(GitReply::success(format!("username={MASK}\npassword={MASK}\n")))
}

fn sign(checkpoint: &Checkpoint, call: GitSign) -> Result<GitReply, ChannelError> {
    if !is_a_commit_or_tag(&call.payload) {
        return Ok(GitReply::failure(
            "the user's key signs only commits and tags, of at most 1 MiB",
        ));
    }
    let (signed, ..) = checkpoint.call_launcher(git_access_call::Call::Sign(call))?;
    Ok(signed.result.unwrap_or_default())
}

pub fn is_a_commit_or_tag(payload: &[u8]) -> bool {
    let parses = |hash| {
        CommitRef::from_bytes(payload, hash).is_ok()
            || TagRef::from_bytes(payload, hash).is_ok_and(|tag| tag.tagger.is_some())
    };
    payload.len() <= MAX_SIGNED_BYTES
        && [gix_hash::Kind::Sha1, gix_hash::Kind::Sha256].into_iter().any(parses)
}
