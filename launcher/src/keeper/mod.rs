//! The first process of a box's namespaces. It starts the services, builds sandboxes on request and
//! stops the box. However it ends, the kernel then ends everything else in the box.
//!
//! Trusts the shell checkpoint only to name a configured caller.

mod children;
mod furnish;
mod gateway;
mod publish;
mod start;
mod workloads;

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use bulkhead_config::{BoxDir, Config, Credential, Operator};
use bulkhead_sandbox::linux::{Enclosure, sys};
use bulkhead_sandbox::{SandboxError, Service};
use bulkhead_wire::Link;
use bulkhead_wire::proto::{BoxStatus, Stop, egress_setup};

use crate::Result;
use crate::host::Host;
use children::{Children, Request};

/// In the stage.
pub(crate) const ALIAS_SOCKET: &str = "shell.sock";
pub(crate) const OPERATOR_SOCKET: &str = "operator.sock";
pub(crate) const RELOAD_SOCKET: &str = "reload.sock";
pub(crate) const RESOLVER_SETTINGS: &str = "resolv.conf";

/// Between SIGTERM and SIGKILL for what is left of the workloads.
const GRACE: Duration = Duration::from_secs(1);
/// For the decider to settle what is open and flush its log, and then for the gateway to export that.
const FLUSH_GRACE: Duration = Duration::from_secs(10);

/// All that was settled before the box's namespaces were made.
pub(crate) struct Brief<'a> {
    pub config: &'a Config,
    pub operator: &'a Operator,
    /// One for each of the config's routes.
    pub credentials: Vec<Credential>,
    /// One for each of the config's telemetry targets.
    pub target_secrets: Vec<Option<String>>,
    pub upstream_proxy: egress_setup::Proxy,
    pub host: Host,
    pub with_agent: bool,
    pub verbose: bool,
}

/// Returns once the box has stopped, and `launcher` has been told how.
pub(crate) fn keep(
    enclosure: std::result::Result<Enclosure, SandboxError>,
    brief: &Brief<'_>,
    mut box_dir: BoxDir,
    launcher: &Link,
) {
    let keep = || -> Result<BoxStatus> {
        let mut enclosure = enclosure?;
        detach()?;
        let mut children = Children::new(brief)?;
        let failure = serve(&mut enclosure, brief, &mut box_dir, &mut children, launcher).err();
        let report = children.last_warnings();
        Ok(BoxStatus {
            report,
            failure: stop(brief, &mut children, failure.map(|error| error.to_string())),
        })
    };
    let failed = |failure| BoxStatus { report: Vec::new(), failure: Some(failure) };
    let status = keep().unwrap_or_else(|error| failed(error.to_string()));
    // The launcher may have been killed.
    let _ = launcher.send(&status);
}

/// Lets go of the operator's terminal and pipes, and of signal settings that children would inherit.
fn detach() -> std::io::Result<()> {
    sys::reset_signals(1 << (libc::SIGPIPE - 1));
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

fn serve(
    enclosure: &mut Enclosure,
    brief: &Brief<'_>,
    box_dir: &mut BoxDir,
    children: &mut Children<'_>,
    launcher: &Link,
) -> Result<()> {
    let start::Running { plan, report, checkpoint, view, mut gateway } =
        start::start(enclosure, brief, box_dir, children, launcher)?;
    let mut workloads = workloads::Workloads::new(enclosure, &plan, brief.with_agent)?;
    launcher.send_with(&BoxStatus { report, failure: None }, &[checkpoint.as_fd()])?;
    drop(checkpoint);
    loop {
        match children.next_request(launcher, &gateway)? {
            Request::Sandbox => workloads.serve_request(children)?,
            Request::Gateway => gateway.replace(enclosure, children, launcher)?,
            Request::Secret => gateway.serve_secret(brief.config, children)?,
            Request::Stop => break,
        }
    }
    children.end_workloads(GRACE);
    drop(view);
    Ok(())
}

/// The view has been dropped by now, so killing its server frees whatever waits on it.
fn stop(brief: &Brief<'_>, children: &mut Children<'_>, failure: Option<String>) -> Option<String> {
    let failure = failure.or_else(|| children.reap().err().map(|error| error.to_string()));
    let exports = !brief.config.targets.is_empty();
    children.kill_all_but(|service| {
        service == Service::Decider || service == Service::Egress && exports
    });
    let stop = Stop { failure: failure.clone() };
    let stopped = children.stop(Service::Decider, &stop, FLUSH_GRACE);
    if exports {
        // Export is best effort, and the gateway's own file says what it could not deliver.
        drop(children.stop(Service::Egress, &stop, FLUSH_GRACE));
    }
    failure.or(stopped.err().map(|error| error.to_string()))
}
