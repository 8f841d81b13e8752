//! Answers the services' and the operator's requests to the supervisor. A service that sends a bad request is
//! restarted.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use bulkhead_config::Config;
use bulkhead_proto::v1::services::{self, State};
use bulkhead_proto::v1::{
    DeciderRequest, GatewayReplaced, ReadSecret, Secret, Services, Warning, decider_request,
};
use bulkhead_proto::{Channel, ChannelError};
use bulkhead_sandbox::Enclosure;
use bulkhead_service_spec::Service;
use bulkhead_service_spec::mcp::SERVER_LOGS;

use super::children::{Children, ready};
use super::supervised::{Cause, Phase};
use crate::Result;
use crate::context::LaunchContext;
use crate::plan::Plan;
use crate::scores::Dialer;

const MAX_WARNINGS: usize = 20;
/// How long a killed gateway gets to exit. The decider gives up after as long.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// The MCP checkpoint's warnings. They are held back until the agent has left the terminal.
#[derive(Default)]
pub(super) struct Warnings(Vec<String>);

/// Answers one message on a service's channel for requests.
pub(super) fn serve(
    service: Service,
    context: &LaunchContext<'_>,
    children: &mut Children<'_>,
) -> Result<()> {
    match service {
        Service::EGRESS => serve_secret(context, children),
        Service::SCORE => serve_dial(&context.dialer, children),
        _ => Err(format!("the supervisor takes no request of the {} service", service.name).into()),
    }
}

fn serve_secret(context: &LaunchContext<'_>, children: &mut Children<'_>) -> Result<()> {
    let gateway = children.get(Service::EGRESS)?;
    let Some(channel) = gateway.live().and_then(|process| process.requests.as_ref()) else {
        return Ok(());
    };
    let answer = |question: ReadSecret| match (
        context.config.reread_secret_file(&question.route),
        &context.fetcher,
    ) {
        (Some(Ok(text)), _) => channel.send(&Secret { text, ..Secret::default() }),
        (None, Some(fetcher)) => {
            // Only a gateway that does not wait for its answers can fill this channel.
            fetcher.set_send_timeout(Some(Duration::from_secs(1)))?;
            fetcher.send_with(&question, &[channel.as_fd()])
        }
        (read, _) => {
            let cause = read
                .and_then(|it| it.err())
                .map_or("the config has no such route".into(), |it| it.to_string());
            channel.send(&Secret { refused: Some(cause), ..Secret::default() })
        }
    };
    match channel.receive().and_then(answer) {
        Ok(()) => {}
        // A gateway with no secret to renew has no use for the channel.
        Err(ChannelError::Closed) => {
            if let Some(process) = &mut gateway.process {
                process.requests = None;
            }
        }
        Err(_) => gateway.await_exit(),
    }
    Ok(())
}

fn serve_dial(dialer: &Dialer, children: &mut Children<'_>) -> Result<()> {
    let service = children.get(Service::SCORE)?;
    let channel = service.live().and_then(|process| process.requests.as_ref());
    if channel.is_some_and(|channel| dialer.answer(channel).is_err()) {
        service.await_exit();
    }
    Ok(())
}

/// Only a whole box's decider makes requests.
pub(super) fn serve_decider(
    enclosure: &Enclosure,
    plan: &Plan<'_>,
    children: &mut Children<'_>,
) -> Result<()> {
    let request = with_decider(children, |channel| channel.receive::<DeciderRequest>())?;
    match request.and_then(|request| request.body) {
        Some(decider_request::Body::ReplaceGateway(_)) => {
            // This ends every connection. Clients that connect meanwhile wait for the new gateway.
            children.get(Service::EGRESS)?.kill(Cause::Overdue);
            if !children.wait_for_exit(Service::EGRESS, KILL_TIMEOUT) {
                let gateway = children.get(Service::EGRESS)?;
                return Err(gateway.failure("could not be killed after it").into());
            }
            with_decider(children, |channel| channel.send(&GatewayReplaced {}))?;
        }
        Some(decider_request::Body::Ahead(request)) => {
            let Children { ahead, services, .. } = children;
            let answer = ahead.serve(request, enclosure, plan, services);
            with_decider(children, |channel| channel.send(&answer))?;
        }
        None => children.get(Service::DECIDER)?.await_exit(),
    }
    Ok(())
}

/// Returns `None` if the decider's channel has broken.
fn with_decider<T>(
    children: &mut Children<'_>,
    talk: impl FnOnce(&Channel) -> std::result::Result<T, ChannelError>,
) -> Result<Option<T>> {
    let decider = children.get(Service::DECIDER)?;
    let result = decider.live().and_then(|process| talk(process.requests.as_ref()?).ok());
    if result.is_none() {
        decider.await_exit();
    }
    Ok(result)
}

pub(super) fn serve_status(listener: &UnixListener, children: &Children<'_>) {
    let Ok((operator, _)) = listener.accept() else { return };
    let mut status = Services::default();
    let mut pidfds = Vec::new();
    for supervised in &children.services {
        let pid = supervised.live().map(|process| process.pid);
        // As the first process of a pid namespace, this one has other numbers for them than the host has.
        let host_pid = if std::process::id() == 1 {
            None
        } else {
            pid.map(|pid| pid.as_raw_nonzero().get().unsigned_abs())
        };
        let pidfd: Option<OwnedFd> = match pid {
            #[cfg(target_os = "linux")]
            Some(pid) if host_pid.is_none() => {
                rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).ok()
            }
            _ => None,
        };
        let state = match supervised.phase {
            _ if pidfd.is_none() && host_pid.is_none() => State::Down,
            Phase::Serving => State::Serving,
            _ => State::Starting,
        };
        pidfds.extend(pidfd);
        status.services.push(services::Service {
            name: supervised.service().name.into(),
            state: state.into(),
            pid: host_pid,
            restarts: supervised.restarts(),
            last_failure: supervised.last_failure.clone(),
            has_answered: supervised.live().is_some_and(|process| process.has_answered),
        });
    }
    // It fits the socket's buffer, and an operator who has left needs no answer.
    let _ = operator.set_nonblocking(true);
    let _ = Channel::from(operator)
        .send_with(&status, &pidfds.iter().map(AsFd::as_fd).collect::<Vec<_>>());
}

impl Warnings {
    /// Reads one warning, and returns whether there was one.
    pub fn read(&mut self, config: &Config, children: &mut Children<'_>) -> bool {
        let Ok(broker) = children.get(Service::MCP) else { return false };
        if broker.phase != Phase::Serving {
            return false;
        }
        let control = broker.live().map(|process| &process.control);
        let Some(control) =
            control.filter(|channel| ready(&[channel.as_fd()], Some(Instant::now())) == [true])
        else {
            return false;
        };
        let Ok(Warning { text }) = control.receive() else {
            broker.await_exit();
            return false;
        };
        match self.0.len() {
            ..MAX_WARNINGS => self.0.push(text),
            MAX_WARNINGS => self.0.push(format!(
                "further warnings are in {}",
                config.box_dir.join(SERVER_LOGS).display()
            )),
            _ => {}
        }
        true
    }

    pub fn report(mut self, config: &Config, children: &mut Children<'_>) -> Vec<String> {
        while self.0.len() <= MAX_WARNINGS && self.read(config, children) {}
        let restarts = children.services.iter().filter_map(|supervised| supervised.warning());
        self.0
            .into_iter()
            .chain(restarts)
            .map(|warning| format!("bulkhead: warning: {warning}"))
            .collect()
    }
}
