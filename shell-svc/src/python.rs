//! Refers each Python interpreter to the Python checkpoint, which alone may raise `python:run`.

use std::os::unix::net::UnixStream;

use bulkhead_checkpoint::proto::python_ruling::{Permitted, Ruling};
use bulkhead_checkpoint::proto::to_python::{Body, Run};
use bulkhead_checkpoint::proto::{ProcessEnded, PythonRuling, Recorded, ToPython};
use bulkhead_checkpoint::{Channel, ChannelError, DEADLINE};

use crate::Checkpoint;
use crate::waiting::Waiting;

/// Marks that checkpoint's asks among those that await a process's status.
const MARK: &str = "python/";
const SEARCH_PATH: &[u8] = b"PYTHONPATH=";

impl Checkpoint {
    /// The error is the sentence for the agent.
    pub(crate) fn rule_on_python(
        &self,
        run: Run,
        waiting: Waiting<'_>,
    ) -> Result<Permitted, String> {
        let answer = self.tell_python(Body::Run(run)).and_then(|link| {
            loop {
                match link.receive::<PythonRuling>()?.ruling {
                    Some(Ruling::Waiting(news))
                        if waiting(Some(&*news).filter(|news| !news.is_empty())) => {}
                    ruling => return Ok(ruling),
                }
            }
        });
        match answer {
            Ok(Some(Ruling::Permitted(mut permitted))) => {
                permitted.awaited.iter_mut().for_each(|id| id.insert_str(0, MARK));
                Ok(permitted)
            }
            Ok(Some(Ruling::Refused(denial) | Ruling::Waiting(denial))) => Err(denial),
            Ok(None) => Err("the Python checkpoint gave no ruling".into()),
            Err(error) => Err(format!("the Python checkpoint did not answer: {error}")),
        }
    }

    pub(crate) fn record_python(&self, awaited: Vec<String>, status: i32) {
        if awaited.is_empty() {
            return;
        }
        let told = self.tell_python(Body::Ended(ProcessEnded { pid: 0, awaited, status }));
        if let Err(error) = told.and_then(|link| link.receive::<Recorded>()) {
            tracing::error!(%error, "a script's exit status was not recorded");
        }
    }

    fn tell_python(&self, body: Body) -> Result<Channel, ChannelError> {
        let link = Channel::from(UnixStream::connect(&self.setup.python_socket)?);
        link.set_send_timeout(Some(DEADLINE))?;
        link.set_receive_timeout(Some(DEADLINE))?;
        link.send(&ToPython { body: Some(body) })?;
        Ok(link)
    }
}

/// The Python checkpoint's asks, under their own ids, and then this one's.
pub(crate) fn divide(mut awaited: Vec<String>) -> (Vec<String>, Vec<String>) {
    let pythons = awaited.extract_if(.., |id| id.starts_with(MARK));
    (pythons.map(|mut id| id.split_off(MARK.len())).collect(), awaited)
}

/// Puts a folder first in `PYTHONPATH`. An empty entry there would mean the current folder.
pub(crate) fn search_first(env: &mut Vec<Vec<u8>>, folder: &str) {
    let old = env.extract_if(.., |entry| entry.starts_with(SEARCH_PATH)).collect::<Vec<_>>();
    let old =
        old.first().and_then(|entry| entry.strip_prefix(SEARCH_PATH)).filter(|old| !old.is_empty());
    let folders: Vec<_> = [folder.as_bytes()].into_iter().chain(old).collect();
    env.push([SEARCH_PATH, &folders.join(&b':')].concat());
}
