//! The supervisor is the first process of a box's namespaces. It keeps the services running, builds sandboxes on
//! request and stops the box. However it ends, the kernel then ends everything else in the box. Without namespaces, it
//! and the launcher kill what is left instead.
//!
//! It trusts the shell checkpoint only to name a configured caller.

#[cfg_attr(not(target_os = "linux"), path = "ahead_absent.rs")]
mod ahead;
mod backoff;
mod children;
mod early;
mod finishing;
mod granting;
mod left_in_tmp;
pub(crate) mod prepare_dirs;
mod process;
mod process_scan;
mod publish;
mod requests;
#[cfg(target_os = "linux")]
pub(crate) mod single;
mod start;
mod streams;
mod supervised;
mod workloads;

use std::fs::File;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use bulkhead_config::BoxDir;
use bulkhead_proto::Channel;
use bulkhead_proto::v1::{BoxStatus, Stop};
use bulkhead_sandbox::{Enclosure, RuntimeDir, SandboxError, sys};
use bulkhead_service_spec::Service;

use crate::context::LaunchContext;
use crate::limits::{LimitEnforcer, LimitMechanisms};
use crate::paths::STATUS_SOCKET;
use crate::{Result, wall_time};
use children::{Children, Event};
use finishing::Finishing;
#[cfg(target_os = "linux")]
pub(crate) use finishing::await_helpers;
use finishing::{LeftoverReport, intercept_interrupts};
use process_scan::ProcessScanner;
use requests::Warnings;
use streams::OperatorStreams;

/// The time between SIGTERM and SIGKILL for what is left of the workloads.
const GRACE: Duration = Duration::from_secs(1);
/// How long killed workloads get to write their mappings back and exit. The files service then gets as long to store
/// that.
const WRITE_BACK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the decider gets to settle open requests and flush its log. The gateway then gets as long to export that.
const FLUSH_GRACE: Duration = Duration::from_secs(10);

const WRITE_BACK_FAILED: &str = "bulkhead: warning: some processes had not ended when the files service \
    stopped, so what they wrote through a shared mapping may be lost";

enum Ending {
    /// The launcher asked the box to stop, or was killed.
    Asked(LeftoverReport),
    OutOfTime,
}

/// Runs the box. Returns once it has stopped, and `launcher` has been told how.
pub(crate) fn supervise(
    enclosure: std::result::Result<Enclosure, SandboxError>,
    context: &LaunchContext<'_>,
    mechanisms: &LimitMechanisms,
    mut box_dir: BoxDir,
    launcher: &Channel,
) {
    let supervise = || -> Result<BoxStatus> {
        let mut enclosure = enclosure?;
        let operator = OperatorStreams::of_this_process();
        detach()?;
        let mut children = Children::new(context)?;
        let mut warnings = Warnings::default();
        let mut enforcer = LimitEnforcer::default();
        let served = serve(
            &mut enclosure,
            (context, mechanisms),
            &mut box_dir,
            &mut children,
            &mut warnings,
            &mut enforcer,
            (launcher, operator),
        );
        let mut report = warnings.report(context.config, &mut children);
        report.extend(enforcer.last_warning());
        if context.verbose {
            report.extend(children.ahead.report());
        }
        let mut cut_short = None;
        if let Ok(Ending::Asked(leftovers)) = &served {
            report.extend(leftovers.warnings.iter().map(|it| format!("bulkhead: warning: {it}")));
            cut_short.clone_from(&leftovers.failure);
        }
        if !children.end_workloads(&enclosure, libc::SIGKILL, WRITE_BACK_TIMEOUT) {
            report.push(WRITE_BACK_FAILED.into());
        }
        let out_of_time = matches!(served, Ok(Ending::OutOfTime));
        let failure =
            stop(&enclosure, context, &mut children, served.err().map(|error| error.to_string()));
        // A box that runs in place has a temporary folder of another name.
        let has_a_tmp = !context.host.backend.is_in_place();
        let left_in_tmp =
            if has_a_tmp { left_in_tmp::find(&context.runtime_dir) } else { Vec::new() };
        Ok(BoxStatus { report, failure: failure.or(cut_short), out_of_time, left_in_tmp })
    };
    let failed = |failure| BoxStatus { failure: Some(failure), ..BoxStatus::default() };
    let status = supervise().unwrap_or_else(|error| failed(error.to_string()));
    if context.host.backend.is_in_place() {
        RuntimeDir::clear(&context.runtime_dir);
    }
    // The launcher may have been killed.
    let _ = launcher.send(&status);
}

/// Releases the operator's terminal and pipes, and resets the signal settings that children would inherit.
fn detach() -> std::io::Result<()> {
    sys::reset_signals(1 << (libc::SIGPIPE - 1));
    // The supervisor and each init hold descriptors for every sandbox or job. A job gets its caller's limit.
    sys::raise_file_limit()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

fn serve(
    enclosure: &mut Enclosure,
    (context, mechanisms): (&LaunchContext<'_>, &LimitMechanisms),
    box_dir: &mut BoxDir,
    children: &mut Children<'_>,
    warnings: &mut Warnings,
    enforcer: &mut LimitEnforcer,
    (launcher, operator): (&Channel, OperatorStreams),
) -> Result<Ending> {
    let start::Running { mut plan, mut granting, mut report, checkpoint, git_listeners } =
        start::start(enclosure, context, box_dir, children, launcher)?;
    *enforcer = LimitEnforcer::start(mechanisms, enclosure, plan.networks.identities.len())?;
    let limits = &context.config.limits;
    report.extend(wall_time::report(limits, &enforcer.enforced));
    let deadline = limits.wall_time.map(|time| Instant::now() + time);
    let mut workloads = workloads::Workloads::new(enclosure, &plan, enforcer, context.with_agent)?;
    workloads.build_spare(&plan, children);
    let status = std::os::unix::net::UnixListener::bind(STATUS_SOCKET)?;
    status.set_nonblocking(true)?;
    let handed: Vec<_> =
        [checkpoint.as_fd()].into_iter().chain(git_listeners.iter().map(AsFd::as_fd)).collect();
    launcher.send_with(&BoxStatus { report, ..BoxStatus::default() }, &handed)?;
    drop((checkpoint, git_listeners));
    let fixed: Vec<_> =
        [launcher.as_fd(), status.as_fd()].into_iter().chain(enforcer.alarm()).collect();
    // A helper that is finishing still needs every service, and perhaps a new sandbox.
    let mut finishing: Option<Finishing> = None;
    let mut is_asked = false;
    let mut has_finished = false;
    'serving: while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        has_finished = finishing.as_mut().is_some_and(|finishing| finishing.advance(children));
        if has_finished {
            break;
        }
        let until = finishing.iter().map(Finishing::next_scan).chain(deadline).min();
        granting.expire(&plan);
        let others: Vec<_> = fixed.iter().copied().chain(granting.sources()).collect();
        for event in children.next_events(enclosure, &others, until)? {
            match event {
                Event::Other(0) => {
                    // The first `Stop` says that the job has ended. A second one, or the launcher's death, ends
                    // the box at once.
                    let is_first = !std::mem::replace(&mut is_asked, true);
                    if launcher.receive::<Stop>().is_err() || !is_first {
                        break 'serving;
                    }
                    let Some(scanner) = ProcessScanner::open(enclosure, operator) else {
                        break 'serving;
                    };
                    finishing = Some(Finishing::begin(scanner));
                }
                Event::Other(1) => {
                    children.wake_all(enclosure);
                    requests::serve_status(&status, children)
                }
                Event::Other(place) if let Some(source) = place.checked_sub(fixed.len()) => {
                    granting.serve(source, enclosure, &mut plan, children)
                }
                Event::Other(_) => return Err(LimitEnforcer::ALARM.into()),
                Event::Request(Service::DECIDER) => {
                    requests::serve_decider(enclosure, &plan, children)?
                }
                Event::Request(service) => requests::serve(service, context, children)?,
                Event::Control(Service::SHELL) => workloads.serve_request(&plan, children)?,
                Event::Control(Service::MCP) => drop(warnings.read(context.config, children)),
                // Any other service writes to its control channel only when it is failing.
                Event::Control(service) => drop(children.get(service)?.read_started()),
            }
        }
    }
    if !has_finished && let Some(finishing) = &mut finishing {
        finishing.interrupt(children);
    }
    // No more requests are answered, and a process that waits for a mount could not be ended.
    if let Some(decider) = &mut children.get(Service::DECIDER)?.process {
        decider.requests = None;
    }
    children.end_workloads(enclosure, libc::SIGTERM, GRACE);
    if !is_asked {
        return Ok(Ending::OutOfTime);
    }
    let leftovers = finishing.map(|finishing| finishing.report_after_grace(children));
    Ok(Ending::Asked(leftovers.unwrap_or_default()))
}

/// Runs in the launcher: tells the supervisor that the job has ended, and returns once the supervisor's answer can be
/// read. An interrupt meanwhile makes the supervisor stop waiting for the job's helpers.
pub(crate) fn request_stop(supervisor: &Channel) {
    let interrupts = intercept_interrupts();
    // A supervisor that has stopped by itself has left its reason on the channel.
    let _ = supervisor.send(&Stop::default());
    let Ok(interrupts) = interrupts else { return };
    let sources = [supervisor.as_fd(), interrupts.as_fd()];
    if interrupts.during(|| children::ready(&sources, None)) == [false, true] {
        let _ = supervisor.send(&Stop::default());
    }
}

fn stop(
    enclosure: &Enclosure,
    context: &LaunchContext<'_>,
    children: &mut Children<'_>,
    failure: Option<String>,
) -> Option<String> {
    let exports = !context.config.targets.is_empty();
    let stop = Stop { failure: failure.clone() };
    let is_writing_back = children.dismiss(Service::FILES, &stop);
    children.kill_all_but(|service| match service {
        Service::DECIDER => true,
        Service::EGRESS => exports,
        Service::FILES => is_writing_back,
        _ => false,
    });
    // Its last safe changes need verdicts.
    if is_writing_back {
        children.wait_for_exit(Service::FILES, WRITE_BACK_TIMEOUT);
        children.kill_all_but(|service| service != Service::FILES);
    }
    let stopped = children.stop(enclosure, Service::DECIDER, &stop, FLUSH_GRACE);
    if exports {
        // Export is best effort, and the gateway's own file says what it could not deliver.
        drop(children.stop(enclosure, Service::EGRESS, &stop, FLUSH_GRACE));
    }
    failure.or(stopped.err().map(|error| error.to_string()))
}
