//! Follows untraced jobs. Each is the child of a session leader, which reports its stops and its exit to init.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use bulkhead_proto::ChannelError;
use bulkhead_proto::v1::from_init;
use bulkhead_proto::v1::job_status::Status;
use rustix::process::{self, Pid, WaitOptions};

use super::{Init, Progress};
use crate::client::Ended;

/// A report is one of these and a number. None could be taken for the pid that comes first.
const EXITED: i32 = -1;
const KILLED: i32 = -2;
const STOPPED: i32 = -3;

/// Runs in the session leader, and returns once the command has ended.
pub(super) fn follow(command: Pid, init: Option<&UnixStream>) {
    while let Ok(Some((_, status))) = process::waitpid(Some(command), WaitOptions::UNTRACED) {
        let report = match (status.stopping_signal(), status.terminating_signal()) {
            (Some(signal), _) => [STOPPED, signal],
            (_, Some(signal)) => [KILLED, signal],
            _ => [EXITED, status.exit_status().unwrap_or_default()],
        };
        // If init has gone, nobody is waiting.
        if let Some(mut init) = init {
            let _ = init.write_all(report.map(i32::to_ne_bytes).as_flattened());
        }
    }
}

impl Init {
    pub(super) fn follow_leaders(&mut self) -> Result<Progress, ChannelError> {
        let next = |(number, job): (&u64, &super::Job)| {
            Some((*number, next_report(job.leader.as_ref()?)?))
        };
        let reports: Vec<_> = self.jobs.iter().filter_map(next).collect();
        let has_news = !reports.is_empty();
        for (number, report) in reports {
            let ended = match report {
                [STOPPED, signal] => {
                    self.report(number, Status::Stopped(signal), &[])?;
                    continue;
                }
                [EXITED, status] => Ended::Exited(status as u8),
                [KILLED, signal] => Ended::Killed(signal),
                _ => {
                    if let Some(job) = self.jobs.get(&number) {
                        job.signal(libc::SIGKILL);
                    }
                    Ended::Killed(libc::SIGKILL)
                }
            };
            if let Some(mut job) = self.jobs.remove(&number)
                && let Some(reason) = self.limit_notices.explain_end(ended)
            {
                job.denials.print(job.first(), &reason, |_| None);
            }
            self.report_end(number, ended)?;
            self.send(from_init::Body::JobGone(number))?;
        }
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                Err(_) => return Ok(Progress::NoneLeft),
                Ok(None) => return Ok(if has_news { Progress::More } else { Progress::Idle }),
            }
        }
    }

    /// Prints a denial for the newest job. Without a tracer, init cannot tell which job made a connection.
    pub(super) fn deliver_to_newest(&mut self, denial: &str) {
        if let Some((_, job)) = self.jobs.iter_mut().max_by_key(|(number, _)| **number) {
            job.denials.print(job.first(), denial, |_| None);
        }
    }
}

/// The leader's next report, which is all zeroes if the leader has been killed.
fn next_report(mut leader: &UnixStream) -> Option<[i32; 2]> {
    let mut bytes = [[0; 4]; 2];
    match leader.read(bytes.as_flattened_mut()) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        _ => Some(bytes.map(i32::from_ne_bytes)),
    }
}
