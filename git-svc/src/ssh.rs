//! Stands between git in the box and the ssh that the launcher runs. A fetch is relayed, and a push is held until its
//! verdict.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use bulkhead_checkpoint::proto::ask::Input;
use bulkhead_checkpoint::proto::git_access_call::{Call, StartSsh};
use bulkhead_checkpoint::proto::git_access_reply::Remote;
use bulkhead_checkpoint::proto::{Ask, GitAccessReply, GitFetchInput, GitReply, git_call};
use bulkhead_checkpoint::{Channel, ChannelError, MASK};

use crate::checkpoint::{Checkpoint, PUSH_TIMEOUT, Requester};
use crate::push::Push;

const RECEIVE_PACK: &str = "git-receive-pack";
/// The list of no refs, after which a server ends without a complaint.
const NOTHING_TO_PUSH: &[u8] = b"0000";

/// Returns the last reply for the client.
pub fn serve(
    checkpoint: &Checkpoint,
    client: &Channel,
    call: &git_call::Ssh,
    traceparent: String,
) -> Result<GitReply, ChannelError> {
    let words = shlex::split(&call.command).unwrap_or_default();
    let [service, path, ..] = words.as_slice() else {
        return Ok(GitReply { is_declined: true, ..GitReply::default() });
    };
    let url = match call.port {
        Some(port) => format!("ssh://{}:{port}/{}", call.destination, path.trim_start_matches('/')),
        None => format!("{}:{path}", call.destination),
    };
    let (found, ..) = checkpoint.call_launcher(Call::FindRemote(url.clone()))?;
    let Some(Remote { host, written_host, repository, servers }) = found.remote else {
        return Ok(found.result.unwrap_or_default());
    };
    match service.as_str() {
        "git-upload-pack" | "git-upload-archive" | RECEIVE_PACK => {}
        // The server's answer would hold a token. The gateway asks for that itself, when it sees this stand-in.
        "git-lfs-authenticate" => {
            return Ok(GitReply::success(format!(
                r#"{{"href":"https://{written_host}/{repository}.git/info/lfs","header":{{"Authorization":"Bearer {MASK}"}}}}"#
            )));
        }
        _ => {
            return Ok(GitReply::failure(
                "only git's own commands are run with the user's SSH keys",
            ));
        }
    }
    let requester = Requester {
        // The socket does not say which sandbox has connected.
        caller: "agent".into(),
        traceparent,
        remote: GitFetchInput { host, repository },
        needs_permit: true,
        has_login: true,
        keep_waiting: &|notice| {
            let reply =
                if notice.is_empty() { GitReply::default() } else { GitReply::notice(notice) };
            client.send(&reply).is_ok()
        },
    };
    // The log and history get the connection once, and a forbid on any of its addresses stops it.
    let connect = |server| Ask {
        needs_no_permit: true,
        intermediate: true,
        no_outcome: true,
        ..requester.ask(Input::Connect(server))
    };
    let still_open: Vec<_> = servers.into_iter().map(connect).collect();
    let mut asks = [vec![requester.fetch()], still_open.clone()].concat();
    asks.last_mut()
        .into_iter()
        .for_each(|last| (last.intermediate, last.no_outcome) = (false, false));
    // A push begins by reading the remote's refs.
    if let Err(refusal) = checkpoint.decide(&requester, asks) {
        return Ok(GitReply::failure(refusal));
    }
    let start = StartSsh { url, service: service.clone(), protocol: call.protocol.clone() };
    let (started, server, launcher) = checkpoint.call_launcher(Call::StartSsh(start))?;
    let Some(server) = server.map(UnixStream::from) else {
        return Ok(started.result.unwrap_or_default());
    };
    let timeout = Duration::from_millis(checkpoint.setup.timeout_ms);
    let Ok(greeting) = first_bytes(&server, timeout) else {
        return Ok(GitReply::failure(format_args!(
            "ssh did not reach {} within {timeout:?}; the user can try it outside the box, where it may prompt",
            requester.remote.host
        )));
    };
    let (git, far_end) = UnixStream::pair()?;
    client.send_with(&GitReply::default(), &[far_end.as_fd()])?;
    drop(far_end);
    let refusal = std::thread::scope(|scope| {
        std::thread::Builder::new().name("replies".into()).spawn_scoped(scope, || {
            // Whichever side has gone, the other is told by the end of its stream.
            drop(io::copy(&mut greeting.as_slice().chain(&server), &mut &git));
            drop(git.shutdown(Shutdown::Both));
        })?;
        let sent = if service == RECEIVE_PACK && !greeting.is_empty() {
            // The policy may have closed the network since the connection was made.
            hold_push(checkpoint, &requester, still_open, &git, &server)
        } else {
            io::copy(&mut &git, &mut &server).map(|_| None)
        };
        drop(server.shutdown(Shutdown::Write));
        io::Result::Ok(sent.unwrap_or_default())
    })?;
    drop(server);
    launcher.set_receive_timeout(Some(timeout))?;
    let ended = launcher.receive::<GitAccessReply>()?.result.unwrap_or_default();
    Ok(refusal.map_or(ended, GitReply::failure))
}

/// A git server speaks first. Nothing comes if ssh has failed.
fn first_bytes(mut server: &UnixStream, timeout: Duration) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 4];
    server.set_read_timeout(Some(timeout))?;
    let length = match server.read(&mut bytes) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(error),
        length => length.unwrap_or_default(),
    };
    bytes.truncate(length);
    // On a Mac this fails once the other side has gone, and nothing waits then.
    drop(server.set_read_timeout(None));
    Ok(bytes)
}

/// Returns the sentence of a refusal that git could not be given as a report.
fn hold_push(
    checkpoint: &Checkpoint,
    requester: &Requester<'_>,
    first: Vec<Ask>,
    mut git: &UnixStream,
    mut server: &UnixStream,
) -> io::Result<Option<String>> {
    git.set_read_timeout(Some(PUSH_TIMEOUT))?;
    let mut source = BufReader::new(git);
    // Git leaves without a word if its hook has stopped the push.
    if io::BufRead::fill_buf(&mut source)?.is_empty() {
        return server.write_all(NOTHING_TO_PUSH).map(|()| None);
    }
    match Push::receive(checkpoint, requester, first, source) {
        Ok(push) => push.send(server).map(|()| None),
        Err(refusal) => {
            // A client that is still writing its pack would never come to read the report.
            git.shutdown(Shutdown::Read)?;
            let is_reported = !refusal.report.is_empty() && git.write_all(&refusal.report).is_ok();
            drop(server.write_all(NOTHING_TO_PUSH));
            Ok((!is_reported).then_some(refusal.sentence))
        }
    }
}
