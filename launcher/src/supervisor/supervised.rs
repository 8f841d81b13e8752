//! One service over the life of a box: started, watched, killed if it hangs, and started again.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use bulkhead_proto::text::printable;
use bulkhead_proto::v1::{Started, Stop};
use bulkhead_sandbox::Enclosure;
use bulkhead_service_spec::Service;
use rustix::process::WaitStatus;

use super::backoff::Backoff;
use super::process::{Launched, Process, ProcessSpec};
use crate::Result;

/// How long a service gets to start. The decider may have a long history to read.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A service that misses this many heartbeats has hung. That takes less time than a checkpoint waits for a verdict.
const MISSED_HEARTBEATS: u32 = 5;
pub(super) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a service may stay stopped by a signal.
const STOPPED_TIMEOUT: Duration = Duration::from_millis(300);

/// How long a deferred service waits. By then the agent is under way, and a short command is over.
const DEFERRAL: Duration = Duration::from_secs(1);

const LEAVE_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Supervised {
    pub spec: ProcessSpec,
    /// The current process, until it has been reaped.
    pub process: Option<Process>,
    pub phase: Phase,
    pub last_failure: Option<String>,
    /// Its standard error.
    pub diagnostics: File,
    /// `None` for a standalone service, which has the supervisor's own standard error.
    diagnostics_path: Option<PathBuf>,
    /// When it last began to serve.
    serving_since: Option<Instant>,
    /// Why it is ending, where its exit status will not say.
    cause: Option<Cause>,
    backoff: Backoff,
    renewals: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// It has yet to be started. A client of one of its listeners ends the wait.
    Deferred {
        until: Instant,
    },
    Starting {
        until: Instant,
    },
    Serving,
    /// Its channel has broken. It is no longer listened to, and is killed unless it exits in time.
    Leaving {
        until: Instant,
    },
    /// It has been killed.
    Ending,
    Down {
        until: Instant,
    },
    /// It is in a crash loop, or has ended and is not to be restarted.
    GivenUp,
    /// The box is stopping, and it has been told so or killed.
    Dismissed,
    /// It exited with status 0 after it was dismissed.
    Finished,
}

pub(super) enum Cause {
    Hung(&'static str),
    /// The gateway was given no time to show whether it had hung.
    Overdue,
    /// It is to start again with another set-up, which is no failure.
    Renewed,
    /// The service's own error message, which may have several lines.
    Refused(String),
}

/// Empties the file.
pub(super) fn open_diagnostics(path: &Path) -> std::io::Result<File> {
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600).custom_flags(libc::O_APPEND);
    options.open(path)
}

impl Supervised {
    pub fn deferred(spec: ProcessSpec, diagnostics_path: Option<PathBuf>) -> Result<Self> {
        let diagnostics = match &diagnostics_path {
            Some(path) => open_diagnostics(path)?,
            None => std::io::stderr().as_fd().try_clone_to_owned()?.into(),
        };
        Ok(Self {
            process: None,
            phase: Phase::Deferred { until: Instant::now() + DEFERRAL },
            spec,
            last_failure: None,
            diagnostics,
            diagnostics_path,
            serving_since: None,
            cause: None,
            backoff: Backoff::default(),
            renewals: 0,
        })
    }

    pub fn start(&mut self, enclosure: &Enclosure) -> Result<()> {
        let ProcessSpec { sandbox, program, is_standalone, .. } = &self.spec;
        self.set_up(Launched::new(enclosure, sandbox, program, *is_standalone, &self.diagnostics)?)
    }

    pub fn set_up(&mut self, launched: Launched) -> Result<()> {
        self.process = Some(Process::set_up(launched, &self.spec)?);
        self.phase = Phase::Starting { until: Instant::now() + START_TIMEOUT };
        Ok(())
    }

    pub fn is_deferred(&self) -> bool {
        matches!(self.phase, Phase::Deferred { .. })
    }

    /// Starts it if it is deferred.
    pub fn wake(&mut self, enclosure: &Enclosure) {
        if self.is_deferred() {
            self.try_to_start(enclosure);
        }
    }

    pub fn service(&self) -> Service {
        self.spec.service
    }

    /// How often it has been restarted after a failure.
    pub fn restarts(&self) -> u32 {
        self.spec.setup.restarts.saturating_sub(self.renewals)
    }

    /// Its process, while that is listened to.
    pub fn live(&self) -> Option<&Process> {
        match self.phase {
            Phase::Starting { .. } | Phase::Serving => self.process.as_ref(),
            _ => None,
        }
    }

    /// Reads the message by which it says that it serves, or why it cannot.
    pub fn read_started(&mut self) -> Option<Started> {
        match (self.live()?.control.receive::<Started>(), self.phase) {
            (Ok(Started { refused: Some(reason), .. }), _) => self.kill(Cause::Refused(reason)),
            (Ok(started), Phase::Starting { .. }) => {
                self.phase = Phase::Serving;
                self.serving_since = Some(Instant::now());
                return Some(started);
            }
            _ => self.await_exit(),
        }
        None
    }

    pub fn kill(&mut self, cause: Cause) {
        if self.phase != Phase::Ending
            && let Some(process) = &self.process
        {
            process.signal(libc::SIGKILL);
            self.phase = Phase::Ending;
            self.cause = Some(cause);
        }
    }

    pub fn dismiss(&mut self, stop: &Stop) {
        if let Some(process) = self.live() {
            process.signal(libc::SIGCONT);
            // If it has ended meanwhile, its status says how.
            let _ = process.control.send(stop);
            self.phase = Phase::Dismissed;
        }
    }

    /// One of its channels has ended or broken. It is probably exiting, and its status will say why.
    pub fn await_exit(&mut self) {
        if self.live().is_some() {
            self.phase = Phase::Leaving { until: Instant::now() + LEAVE_TIMEOUT };
        }
    }

    /// Records a status that `wait` returned for its process.
    pub fn record_status(&mut self, status: WaitStatus) {
        if status.stopped() || status.continued() {
            if let Some(process) = &mut self.process {
                process.stopped_since = status.stopped().then(Instant::now);
            }
            return;
        }
        let Some(process) = self.process.take() else { return };
        // Its last message may not have been read yet.
        let said = || {
            let reason = process.control.receive::<Started>().ok()?.refused?;
            status.exited().then_some(Cause::Refused(reason))
        };
        let was_stopped = process.stopped_since.is_some();
        let (how, is_own_fault) =
            match (self.cause.take().or_else(said), status.terminating_signal()) {
                (Some(Cause::Renewed), _) => {
                    self.renewals += 1;
                    self.phase = Phase::Down { until: Instant::now() };
                    return;
                }
                (Some(Cause::Hung(how)), _) => (how.into(), !was_stopped),
                (Some(Cause::Overdue), _) => {
                    ("did not close a forbidden connection in time".into(), false)
                }
                (Some(Cause::Refused(reason)), _) => {
                    self.cause = Some(Cause::Refused(reason.clone()));
                    (format!("failed: {}", reason.lines().next().unwrap_or_default()), true)
                }
                (None, Some(signal)) => {
                    (format!("was killed by signal {signal}"), signal != libc::SIGKILL)
                }
                (None, None) => (
                    format!("exited with status {}", status.exit_status().unwrap_or_default()),
                    true,
                ),
            };
        if self.phase == Phase::Dismissed && status.exit_status() == Some(0) {
            self.phase = Phase::Finished;
            return;
        }
        if self.phase != Phase::Dismissed && !self.spec.is_standalone {
            self.log_failure(&how);
        }
        self.fail(how, is_own_fault);
    }

    /// Does whatever has become due. Fails for a crash loop.
    pub fn advance(&mut self, enclosure: &Enclosure, is_heartbeat_due: bool) -> Result<()> {
        let now = Instant::now();
        let is_due = self.next_deadline().is_some_and(|moment| moment <= now);
        match (self.phase, &mut self.process) {
            (Phase::GivenUp, _) if self.spec.is_standalone => return Err(self.failure("").into()),
            (Phase::GivenUp, _) => {
                let times = self.backoff.in_a_row;
                return Err(self
                    .failure(&format!("has failed {times} times in a row, and last it"))
                    .into());
            }
            (Phase::Deferred { .. }, _) if is_due => self.wake(enclosure),
            (Phase::Down { .. }, _) if is_due => self.restart(enclosure),
            (Phase::Leaving { .. }, _) if is_due => {
                self.kill(Cause::Hung("broke its link to the launcher"))
            }
            (_, Some(process)) if is_due && process.stopped_since.is_some() => {
                self.kill(Cause::Hung("was stopped by a signal"))
            }
            (Phase::Starting { .. }, _) if is_due => {
                self.kill(Cause::Hung("did not start in time"))
            }
            (Phase::Serving, Some(process))
                if is_heartbeat_due && process.unanswered >= MISSED_HEARTBEATS =>
            {
                self.kill(Cause::Hung("stopped answering"))
            }
            (Phase::Serving, Some(process)) if is_heartbeat_due => process.send_heartbeat(),
            // A files service that was killed while the kernel dropped a file's pages for it cannot exit until a
            // successor serves the view.
            (Phase::Ending, Some(process)) if is_heartbeat_due && self.spec.view.is_some() => {
                process.unanswered += 1;
                if process.unanswered > MISSED_HEARTBEATS + 1 {
                    self.process = None;
                    self.cause = None;
                    let how = "was killed, and could not exit";
                    self.log_failure(how);
                    self.fail(how.into(), false);
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let stopped =
            self.live().and_then(|process| Some(process.stopped_since? + STOPPED_TIMEOUT));
        match self.phase {
            Phase::Starting { until } | Phase::Leaving { until } | Phase::Down { until } => {
                Some(stopped.unwrap_or(until))
            }
            Phase::Deferred { until } => Some(until),
            Phase::GivenUp => Some(Instant::now()),
            _ => stopped,
        }
    }

    pub fn restart(&mut self, enclosure: &Enclosure) {
        self.spec.setup.restarts += 1;
        self.cause = None;
        self.try_to_start(enclosure);
    }

    fn try_to_start(&mut self, enclosure: &Enclosure) {
        if let Err(error) = self.start(enclosure) {
            self.fail(format!("could not be started: {error}"), true);
        }
    }

    /// The error for the operator when the box cannot go on without this service. `before` is put before how it ended.
    pub fn failure(&self, before: &str) -> String {
        if let (Some(Cause::Refused(reason)), "") = (&self.cause, before) {
            return reason.clone();
        }
        let how = [before, self.last_failure.as_deref().unwrap_or("stopped answering")].join(" ");
        let failure = format!("the {} service {}", self.service().name, how.trim_start());
        match &self.diagnostics_path {
            Some(path) => format!("{failure}, so the box has stopped\n  see: {}", path.display()),
            None => failure,
        }
    }

    /// A warning for the operator, if the service has ever been restarted.
    pub fn warning(&self) -> Option<String> {
        let times = match self.restarts() {
            0 => return None,
            1 => "once".into(),
            times => format!("{times} times"),
        };
        let name = self.service().name;
        let path = self.diagnostics_path.as_ref()?.display();
        Some(format!("the {name} service was restarted {times}; see {path}"))
    }

    fn log_failure(&mut self, how: &str) {
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        // The box goes on even if its disk is full.
        let _ = writeln!(self.diagnostics, "{time} launcher: the service {}", printable(how));
    }

    fn fail(&mut self, how: String, is_own_fault: bool) {
        let served = self.serving_since.take().map(|since| since.elapsed()).unwrap_or_default();
        self.phase = match self.backoff.delay(served, is_own_fault) {
            Some(delay) if !self.spec.is_standalone => {
                Phase::Down { until: Instant::now() + delay }
            }
            _ => Phase::GivenUp,
        };
        self.last_failure = Some(how);
    }
}
