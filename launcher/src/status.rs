//! `bulkhead status`.

use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use bulkhead_config::HostEnv;
use bulkhead_proto::Channel;
use bulkhead_proto::procfs::ProcFile;
use bulkhead_proto::text::printable;
use bulkhead_proto::v1::Services;
use bulkhead_proto::v1::services::{Service, State};
use serde_json::json;

use crate::options::Which;
use crate::paths::{BUS, RUN, STATUS_SOCKET};
use crate::run_record::last_workspace;
use crate::{Result, running};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// Each service of the running box, with its pid unless it is down.
pub fn services(box_dir: &Path) -> Result<Vec<(Service, Option<u32>)>> {
    let mut sources = running::connect_to_standalone(box_dir);
    if !running::is_standalone(box_dir, bulkhead_service_spec::Service::DECIDER) {
        sources.extend(running::connect(box_dir, STATUS_SOCKET)?);
    }
    if sources.is_empty() {
        let fix = "start it with `bulkhead run` or `bulkhead shell`";
        return Err(format!("this box is not running\n  fix: {fix}").into());
    }
    Ok(sources.iter().map(ask).collect::<Result<Vec<_>>>()?.concat())
}

/// Asks a supervisor, or a service that runs alone.
fn ask(supervisor: &Channel) -> Result<Vec<(Service, Option<u32>)>> {
    supervisor.set_receive_timeout(Some(ANSWER_TIMEOUT))?;
    let answer = supervisor.receive_with::<Services>();
    let (Services { services }, pidfds) =
        answer.map_err(|error| format!("the box did not answer: {error}"))?;
    let mut pids = pidfds.iter().map(pid_of);
    let with_pid = |service: Service| {
        let is_down = service.state() == State::Down;
        let pid = service.pid.or_else(|| if is_down { None } else { pids.next().flatten() });
        (service, pid)
    };
    Ok(services.into_iter().map(with_pid).collect())
}

/// Of a project's runs, it shows one in the current folder, or else the first.
pub(crate) fn show(which: &Which, as_json: bool) -> Result<ExitCode> {
    let operator = HostEnv::from_environment()?;
    let known = which.find(&operator)?;
    let running = known.running();
    let here = running.iter().find(|it| last_workspace(it).as_ref() == Some(&operator.cwd));
    let box_dir = here.or(running.first()).unwrap_or(&known.shared_dir).clone();
    let mut table = format!("{:<9}{:<10}{:>8}{:>10}\n", "SERVICE", "STATE", "PID", "RESTARTS");
    let mut objects = Vec::new();
    for (service, pid) in services(&box_dir)? {
        let state = match service.state() {
            State::Serving if pid.is_some() => "serving",
            State::Starting if pid.is_some() => "starting",
            _ => "down",
        };
        let name = service.name;
        let restarts = service.restarts;
        let last_failure = service.last_failure;
        let shown = pid.map_or("-".into(), |pid| pid.to_string());
        let note = last_failure
            .as_ref()
            .map(|how| format!("  last it {}", printable(how)))
            .unwrap_or_default();
        table += &format!("{name:<8} {state:<10}{shown:>8}{restarts:>10}{note}\n");
        objects.push(json!({ "name": name, "state": state, "pid": pid, "restarts": restarts, "last_failure": last_failure }));
    }
    let runtime_dir = if running::is_standalone(&box_dir, bulkhead_service_spec::Service::DECIDER) {
        Some(box_dir.join(RUN))
    } else {
        bulkhead_config::running_pid(&box_dir)?
            .map(|supervisor| running::runtime_dir_of(&box_dir, supervisor))
    };
    let admin_socket =
        runtime_dir.map(|runtime_dir| format!("{}/{BUS}/admin.sock", runtime_dir.display()));
    let status = json!({ "services": objects, "admin_socket": admin_socket });
    let text = if as_json { format!("{status}\n") } else { table };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// The pid behind a pidfd, as this process's own namespace numbers it. `None` once it has ended.
fn pid_of(pidfd: &OwnedFd) -> Option<u32> {
    ProcFile::read(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?.number("Pid")
}
