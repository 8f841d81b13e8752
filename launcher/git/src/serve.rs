//! Answers the git checkpoint and the gateway, each on a socket of its own.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_canonical::GitUrl;
use bulkhead_preset::plumbing::Repository;
use bulkhead_proto::v1::git_access_call::{Call, Commits};
use bulkhead_proto::v1::git_access_reply::Remote;
use bulkhead_proto::v1::{GitAccessCall, GitAccessReply, GitLogin, GitReply, ReadGitLogin};
use bulkhead_proto::{Channel, ChannelError};
use rustix::event::{PollFd, PollFlags, poll};

use crate::GitAccess;
use crate::remotes::is_in_the_config;
use crate::ssh::host_for_rules;
use bulkhead_preset::programs::AccessError;

/// A further call is closed unanswered.
const MAX_CALLS: usize = 128;
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);

impl GitAccess<'_> {
    /// Returns once `stop` is closed and every caller has gone. No program that it has started is then left.
    pub fn serve(&self, [calls, logins]: &[UnixListener; 2], stop: &Channel) {
        // Each call's thread holds a reference.
        let count = Arc::new(());
        std::thread::scope(|scope| {
            loop {
                let sources = [calls.as_fd(), logins.as_fd(), stop.as_fd()];
                let mut watched = sources.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
                let polled = poll(&mut watched, None);
                let [has_a_call, _, is_stopped] = watched.map(|it| !it.revents().is_empty());
                let listener = if has_a_call { calls } else { logins };
                if is_stopped || polled.is_err() {
                    return;
                }
                let Ok((caller, _)) = listener.accept() else { continue };
                let counted = Arc::clone(&count);
                if Arc::strong_count(&counted) > MAX_CALLS {
                    continue;
                }
                let answer = move || {
                    let caller = Channel::from(caller);
                    caller.set_receive_timeout(Some(MESSAGE_TIMEOUT))?;
                    caller.set_send_timeout(Some(MESSAGE_TIMEOUT))?;
                    let answered = if has_a_call {
                        self.answer_call(&caller)
                    } else {
                        self.answer_gateway(&caller)
                    };
                    drop(counted);
                    answered
                };
                // A caller that gets no answer refuses its request.
                drop(std::thread::Builder::new().name("git".into()).spawn_scoped(scope, answer));
            }
        });
    }

    fn answer_gateway(&self, gateway: &Channel) -> Result<(), ChannelError> {
        let login = self.login(&gateway.receive()?, gateway);
        gateway.send(&login.unwrap_or_else(|error| GitLogin {
            refused: Some(error.to_string()),
            ..GitLogin::default()
        }))
    }

    fn answer_call(&self, caller: &Channel) -> Result<(), ChannelError> {
        let mut file = None;
        let result = |result| GitAccessReply { result: Some(result), remote: None };
        let reply = match caller.receive::<GitAccessCall>()?.call {
            Some(Call::FindRemote(url)) => self.find_remote(&url, caller),
            Some(Call::StartSsh(call)) => self.run_ssh(&call, caller).map(result),
            Some(Call::Sign(call)) => self.sign(&call, caller).map(result),
            Some(Call::Commits(call)) => {
                file = self.commits(&call);
                Ok(GitAccessReply::default())
            }
            Some(Call::Pushing(Commits { tips, .. })) => {
                let noted = self.pushed.iter().try_for_each(|pushed| pushed.note(&tips));
                noted
                    .map(|()| GitAccessReply::default())
                    .map_err(|error| std::io::Error::other(error).into())
            }
            None => return Ok(()),
        };
        let reply = reply.unwrap_or_else(|error| result(GitReply::failure(error)));
        caller.send_with(&reply, &Vec::from_iter(file.as_ref().map(AsFd::as_fd)))
    }

    fn find_remote(&self, text: &str, caller: &Channel) -> Result<GitAccessReply, AccessError> {
        let declined = |reply| {
            Ok(GitAccessReply {
                result: Some(GitReply { is_declined: true, ..reply }),
                remote: None,
            })
        };
        let Some(wanted) = GitUrl::parse(text).filter(|url| !is_in_the_config(url, self.config))
        else {
            return declined(GitReply::default());
        };
        let key = wanted.https_key();
        let found = if wanted.is_ssh {
            self.ssh_remote(&wanted)
        } else {
            self.urls().into_iter().find(|it| it.https_key() == key)
        };
        let Some(url) = found else {
            let shown = wanted.to_string();
            let word = shlex::try_quote(&shown).unwrap_or_default();
            return declined(GitReply::notice(format_args!(
                "{word} is not a remote that the user has set, so it gets none of the user's credentials. \
                 To allow it, the user can run `bulkhead allow --remote {word}` outside the box."
            )));
        };
        let servers = if wanted.is_ssh { self.ssh_servers(&url, caller)? } else { Vec::new() };
        let host =
            servers.first().map_or(url.host.clone(), |server| host_for_rules(&url, &server.host));
        if !wanted.is_ssh
            && self
                .login(&ReadGitLogin { remote: key, lfs_operation: None }, caller)?
                .headers
                .is_empty()
        {
            return declined(GitReply::notice(format_args!(
                "the user's git has no log-in for {wanted}. The user can store one with a credential helper, outside the box."
            )));
        }
        Ok(GitAccessReply {
            remote: Some(Remote {
                host,
                written_host: url.host,
                repository: url.repository,
                servers,
            }),
            result: None,
        })
    }

    /// From the first of the project's repositories that has any.
    fn commits(&self, Commits { tips, known }: &Commits) -> Option<File> {
        let is_an_id =
            |id: &String| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if !tips.iter().chain([known]).all(is_an_id) {
            return None;
        }
        let git = bulkhead_preset::git_program(self.config, self.programs.trusted_paths.host_env)?;
        let main = Repository {
            timeout: self.programs.timeout,
            ..Repository::around(&self.config.workspace)?
        };
        let submodules = main.submodules();
        let mut batches = [main]
            .into_iter()
            .chain(submodules)
            .filter_map(|it| it.commits(&git, tips, known).ok());
        batches.find(|file| file.metadata().is_ok_and(|it| it.len() > 0))
    }
}
