//! Refers each Python interpreter to the Python checkpoint, which alone may raise `python:run`.

use std::os::unix::net::UnixStream;

use bulkhead_checkpoint::proto::python_ruling::{Permitted, Ruling};
use bulkhead_checkpoint::proto::to_python::{Body, Run};
use bulkhead_checkpoint::proto::{ProcessEnded, PythonRuling, Recorded, ToPython};
use bulkhead_checkpoint::{Channel, ChannelError, DEADLINE};

use crate::Checkpoint;
use crate::error::Refusal;
use crate::waiting::WaitCallback;

/// The prefix of the Python checkpoint's asks, among those that await a process's status.
const ASK_PREFIX: &str = "python/";
const SEARCH_PATH: &[u8] = b"PYTHONPATH=";

impl Checkpoint {
    /// Has the Python checkpoint decide a script, and waits while that awaits approval.
    pub(crate) fn rule_on_python(
        &self,
        run: Run,
        waiting: WaitCallback<'_>,
    ) -> Result<Permitted, Refusal> {
        let answer = self.tell_python(Body::Run(run)).and_then(|channel| {
            loop {
                match channel.receive::<PythonRuling>()?.ruling {
                    Some(Ruling::Waiting(notice))
                        if waiting(Some(&*notice).filter(|notice| !notice.is_empty())) => {}
                    ruling => return Ok(ruling),
                }
            }
        });
        match answer {
            Ok(Some(Ruling::Permitted(mut permitted))) => {
                permitted.awaited.iter_mut().for_each(|id| id.insert_str(0, ASK_PREFIX));
                Ok(permitted)
            }
            Ok(Some(Ruling::Refused(denial) | Ruling::Waiting(denial))) => {
                Err(Refusal::Denied(denial))
            }
            Ok(None) => Err(Refusal::NoPythonRuling),
            Err(error) => Err(Refusal::PythonUnreachable(error)),
        }
    }

    pub(crate) fn record_python(&self, awaited: Vec<String>, status: i32) {
        if awaited.is_empty() {
            return;
        }
        let told = self.tell_python(Body::Ended(ProcessEnded {
            awaited,
            status,
            ..ProcessEnded::default()
        }));
        if let Err(error) = told.and_then(|channel| channel.receive::<Recorded>()) {
            tracing::error!(%error, "a script's exit status was not recorded");
        }
    }

    fn tell_python(&self, body: Body) -> Result<Channel, ChannelError> {
        let channel = Channel::from(UnixStream::connect(&self.setup.python_socket)?);
        channel.set_send_timeout(Some(DEADLINE))?;
        channel.set_receive_timeout(Some(DEADLINE))?;
        channel.send(&ToPython { body: Some(body) })?;
        Ok(channel)
    }
}

/// Splits the asks into the Python checkpoint's, without their prefix, and this checkpoint's.
pub(crate) fn split_asks(mut awaited: Vec<String>) -> (Vec<String>, Vec<String>) {
    let pythons = awaited.extract_if(.., |id| id.starts_with(ASK_PREFIX));
    (pythons.map(|mut id| id.split_off(ASK_PREFIX.len())).collect(), awaited)
}

/// Puts a folder first in `PYTHONPATH`. An empty entry there would mean the current folder.
pub(crate) fn search_first(env: &mut Vec<Vec<u8>>, folder: &str) {
    let old = env.extract_if(.., |entry| entry.starts_with(SEARCH_PATH)).collect::<Vec<_>>();
    let old =
        old.first().and_then(|entry| entry.strip_prefix(SEARCH_PATH)).filter(|old| !old.is_empty());
    let folders: Vec<_> = [folder.as_bytes()].into_iter().chain(old).collect();
    env.push([SEARCH_PATH, &folders.join(&b':')].concat());
}
