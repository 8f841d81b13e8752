//! The first process of a box's namespaces. It keeps the services running, builds sandboxes on request and
//! stops the box. However it ends, the kernel then ends everything else in the box. Where there are no namespaces,
//! it and the launcher sweep instead.
//!
//! Trusts the shell checkpoint only to name a configured caller.

mod backoff;
mod children;
pub(crate) mod furnish;
mod process;
mod publish;
mod requests;
mod start;
mod supervised;
mod workloads;

use std::fs::File;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use bulkhead_config::BoxDir;
use bulkhead_sandbox::{Enclosure, SandboxError, Service, Stage, sys};
use bulkhead_wire::Link;
use bulkhead_wire::proto::{BoxStatus, Stop};

use crate::brief::Brief;
use crate::limits::{Means, Warden};
use crate::{Result, wall_time};
use children::{Children, Event};
use requests::Warnings;

/// In the stage.
pub(crate) const ALIAS_SOCKET: &str = bulkhead_alias::SOCKET_NAME;
pub(crate) const OPERATOR_SOCKET: &str = "operator.sock";
pub(crate) const RELOAD_SOCKET: &str = "reload.sock";
pub(crate) const STATUS_SOCKET: &str = "status.sock";
pub(crate) const RESOLVER_SETTINGS: &str = "resolv.conf";

/// Between SIGTERM and SIGKILL for what is left of the workloads.
const GRACE: Duration = Duration::from_secs(1);
/// For the decider to settle what is open and flush its log, and then for the gateway to export that.
const FLUSH_GRACE: Duration = Duration::from_secs(10);

enum Ending {
    Asked,
    OutOfTime,
}

/// Returns once the box has stopped, and `launcher` has been told how.
pub(crate) fn keep(
    enclosure: std::result::Result<Enclosure, SandboxError>,
    brief: &Brief<'_>,
    means: &Means,
    mut box_dir: BoxDir,
    launcher: &Link,
) {
    let keep = || -> Result<BoxStatus> {
        let mut enclosure = enclosure?;
        detach()?;
        let mut children = Children::new(brief)?;
        let mut warnings = Warnings::default();
        let mut warden = Warden::default();
        let served = serve(
            &mut enclosure,
            (brief, means),
            &mut box_dir,
            &mut children,
            &mut warnings,
            &mut warden,
            launcher,
        );
        let mut report = warnings.report(brief.config, &mut children);
        report.extend(warden.last_warning());
        let out_of_time = matches!(served, Ok(Ending::OutOfTime));
        let failure =
            stop(&enclosure, brief, &mut children, served.err().map(|error| error.to_string()));
        Ok(BoxStatus { report, failure, out_of_time })
    };
    let failed = |failure| BoxStatus { failure: Some(failure), ..BoxStatus::default() };
    let status = keep().unwrap_or_else(|error| failed(error.to_string()));
    if brief.host.walls.are_in_place() {
        Stage::clear(&brief.stage);
    }
    // The launcher may have been killed.
    let _ = launcher.send(&status);
}

/// Lets go of the operator's terminal and pipes, and of signal settings that children would inherit.
fn detach() -> std::io::Result<()> {
    sys::reset_signals(1 << (libc::SIGPIPE - 1));
    // The keeper and each init hold descriptors for every sandbox or job. A job gets its caller's limit.
    sys::raise_file_limit()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

fn serve(
    enclosure: &mut Enclosure,
    (brief, means): (&Brief<'_>, &Means),
    box_dir: &mut BoxDir,
    children: &mut Children<'_>,
    warnings: &mut Warnings,
    warden: &mut Warden,
    launcher: &Link,
) -> Result<Ending> {
    let start::Running { plan, mut report, checkpoint } =
        start::start(enclosure, brief, box_dir, children, launcher)?;
    *warden = Warden::start(means, enclosure, plan.networks.identities.len())?;
    let limits = &brief.config.limits;
    report.extend(wall_time::report(limits, &warden.enforced));
    let deadline = limits.wall_time.map(|time| Instant::now() + time);
    let mut workloads = workloads::Workloads::new(enclosure, &plan, warden, brief.with_agent)?;
    let status = std::os::unix::net::UnixListener::bind(STATUS_SOCKET)?;
    status.set_nonblocking(true)?;
    launcher.send_with(&BoxStatus { report, ..BoxStatus::default() }, &[checkpoint.as_fd()])?;
    drop(checkpoint);
    let others: Vec<_> =
        [launcher.as_fd(), status.as_fd()].into_iter().chain(warden.alarm()).collect();
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        for event in children.next_events(enclosure, &others, deadline)? {
            match event {
                Event::Other(0) => {
                    children.end_workloads(GRACE);
                    return Ok(Ending::Asked);
                }
                Event::Other(1) => {
                    children.wake_all(enclosure);
                    requests::serve_status(&status, children)
                }
                Event::Other(_) => return Err(Warden::ALARM.into()),
                Event::Request(Service::Decider) => requests::replace_gateway(children)?,
                Event::Request(Service::Score) => requests::serve_dial(&brief.dialer, children)?,
                Event::Request(_) => requests::serve_secret(brief.config, children)?,
                Event::Control(Service::Shell) => workloads.serve_request(children)?,
                Event::Control(Service::Mcp) => drop(warnings.read(brief.config, children)),
                // It has nothing more to say, unless it is failing.
                Event::Control(service) => drop(children.get(service)?.read_started()),
            }
        }
    }
    children.end_workloads(GRACE);
    Ok(Ending::OutOfTime)
}

fn stop(
    enclosure: &Enclosure,
    brief: &Brief<'_>,
    children: &mut Children<'_>,
    failure: Option<String>,
) -> Option<String> {
    let exports = !brief.config.targets.is_empty();
    children.kill_all_but(|service| {
        service == Service::Decider || service == Service::Egress && exports
    });
    let stop = Stop { failure: failure.clone() };
    let stopped = children.stop(enclosure, Service::Decider, &stop, FLUSH_GRACE);
    if exports {
        // Export is best effort, and the gateway's own file says what it could not deliver.
        drop(children.stop(enclosure, Service::Egress, &stop, FLUSH_GRACE));
    }
    failure.or(stopped.err().map(|error| error.to_string()))
}
