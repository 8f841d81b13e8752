//! The Python checkpoint: asks `python:run` before each interpreter starts, records how it ends, and
//! supplies the prelude that scripts run with.
//!
//! Trusts the launcher, and the shell checkpoint, which alone can reach it. A command line is the
//! agent's text. No script runs in this process, so none can stop it.

mod command_line;

use std::os::unix::net::UnixListener;
use std::path::Path;

use bulkhead_checkpoint::proto::python_ruling::{Permitted, Ruling};
use bulkhead_checkpoint::proto::to_python::{Body, Run};
use bulkhead_checkpoint::proto::{Ask, PythonRuling, Recorded, Started, ToPython, ask, setup};
use bulkhead_checkpoint::service::{self, Launch, ServiceError};
use bulkhead_checkpoint::{Channel, ChannelError, Client, DEADLINE};

const PRELUDE: [(&str, &str); 2] = [
    ("sitecustomize.py", include_str!("../prelude/sitecustomize.py")),
    ("_bulkhead_fetch.py", include_str!("../prelude/_bulkhead_fetch.py")),
];

/// The most scripts that can wait for a verdict at once, each on a connection of its own.
const MAX_CONNECTIONS: usize = 512;

struct Checkpoint {
    bus: Client,
    prelude_path: String,
}

pub fn serve(launch: Launch) -> Result<(), ServiceError> {
    let Some(setup::Service::Python(setup)) = launch.setup.service else {
        return Err("the set-up is for another service".into());
    };
    let [listener] =
        launch.descriptors.try_into().map_err(|_| "the set-up needs one descriptor")?;
    for (name, source) in PRELUDE {
        let path = Path::new(&setup.prelude_folder).join(name);
        // After a restart, a script may be reading it.
        if !std::fs::read(&path).is_ok_and(|present| present == source.as_bytes()) {
            std::fs::write(path, source)
                .map_err(|error| format!("Python's prelude cannot be written: {error}"))?;
        }
    }
    let checkpoint =
        Checkpoint { bus: Client::new(&launch.setup.endpoint)?, prelude_path: setup.prelude_path };
    launch.control.send(&Started::default())?;
    service::accept(
        &UnixListener::from(listener),
        MAX_CONNECTIONS,
        |_| (),
        move |channel| checkpoint.answer(&channel),
    );
    Ok(())
}

impl Checkpoint {
    /// Answers one message: a script that is about to run, or the status of one that has ended.
    fn answer(&self, shell: &Channel) -> Result<(), ChannelError> {
        shell.set_receive_timeout(Some(DEADLINE))?;
        match shell.receive::<ToPython>()?.body {
            Some(Body::Run(run)) => {
                shell.send(&PythonRuling { ruling: Some(self.decide(run, shell)) })
            }
            Some(Body::Ended(ended)) => {
                self.bus.report_status(ended.awaited, ended.status);
                shell.send(&Recorded {})
            }
            None => Ok(()),
        }
    }

    /// Asks `python:run`. While the answer awaits approval, the shell checkpoint is told to wait.
    fn decide(&self, Run { caller, args, cwd, traceparent }: Run, shell: &Channel) -> Ruling {
        let input = Some(ask::Input::Python(command_line::what_runs(&args, &cwd)));
        let asks = vec![Ask { caller, traceparent, input, ..Ask::default() }];
        let is_wanted = |notice: Option<&str>| {
            let ruling = Some(Ruling::Waiting(notice.unwrap_or_default().into()));
            shell.send(&PythonRuling { ruling }).is_ok()
        };
        match self.bus.wait(self.bus.decide_or_hold(asks), is_wanted) {
            Ok(permit) => Ruling::Permitted(Permitted {
                awaited: permit.awaited().map(String::from).collect(),
                search_path: self.prelude_path.clone(),
            }),
            Err(denial) => Ruling::Refused(denial.text),
        }
    }
}
