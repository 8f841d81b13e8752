//! The decider's life: start from the launcher's set-up, serve each role, stop cleanly.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::thread::{Builder, ScopedJoinHandle};
use std::time::Duration;

use bulkhead_bus::proto::{DeciderSetup, Role, Started, Stop, setup};
use bulkhead_bus::service::{Launch, ServiceError};
use bulkhead_bus::{Endpoint, Link};

use crate::decider::Decider;
use crate::gateway::Gateway;
use crate::history::{History, Store, SystemClock};
use crate::policy::{self, Policy};
use crate::reload::Reloader;
use crate::telemetry::{Export, Log, Record};
use crate::tools::Tools;
use crate::vocabulary::Vocabulary;

pub fn run(launch: Launch) -> Result<(), ServiceError> {
    let Some(setup::Service::Decider(setup)) = &launch.setup.service else {
        return Err("the decider was given another service's set-up".into());
    };
    let descriptors =
        launch.descriptors.try_into().map_err(|_| "the decider needs four descriptors")?;
    let export = setup.exports.then(Export::start).transpose()?;
    let log =
        Log::open(Path::new(&setup.log_folder), &setup.box_id, &setup.run_id, export.clone())?;
    let log = Arc::new(log);
    let served = std::thread::scope(|scope| {
        let serving = || serve(setup, descriptors, &launch.control, &log, export.clone());
        join(deep_thread("control".into()).spawn_scoped(scope, serving))?
    });
    let failure = served.as_ref().map_or_else(|error| Some(error.to_string()), Clone::clone);
    log.push(vec![Record::control("box_stopped", &setup.box_id, failure.as_deref())]);
    let closed = log.close();
    export.iter().for_each(Export::drain);
    served?;
    Ok(closed?)
}

/// Returns how the box failed, if it did.
fn serve(
    setup: &DeciderSetup,
    [reloads, launcher, connections, telemetry]: [OwnedFd; 4],
    control: &Link,
    log: &Arc<Log>,
    export: Option<Export>,
) -> Result<Option<String>, ServiceError> {
    let (decider, endpoints, started) = start(setup, log)?;
    let decider = Arc::new(decider);
    Gateway::attend(
        Arc::clone(&decider),
        Arc::clone(log),
        export,
        launcher.into(),
        [connections, telemetry],
    )?;
    let (setup, reloaded, log, at_start) =
        (setup.clone(), Arc::clone(&decider), Arc::clone(log), started.clone());
    deep_thread("reload".into()).spawn(move || {
        Reloader { setup: &setup, decider: &reloaded, log: &log, at_start: &at_start }
            .serve(&reloads.into());
    })?;
    for (role, endpoint) in endpoints {
        let decider = Arc::clone(&decider);
        deep_thread(role.as_str_name().to_lowercase()).spawn(move || {
            loop {
                match endpoint.receive() {
                    Ok((body, responder)) => {
                        decider.serve(role, body, |reply| responder.send(reply))
                    }
                    // Its checkpoint gets no more verdicts, and so denies.
                    Err(error) => return tracing::error!(%error, ?role, "an endpoint has failed"),
                }
            }
        })?;
    }
    let failure = match control.send(&started).and_then(|()| control.receive()) {
        Ok(Stop { failure }) => failure,
        Err(error) => Some(format!("the launcher ended without stopping the box: {error}")),
    };
    decider.stop()?;
    Ok(failure)
}

type Ready = (Decider, Vec<(Role, Endpoint)>, Started);

fn start(setup: &DeciderSetup, log: &Arc<Log>) -> Result<Ready, ServiceError> {
    if !setup.home.starts_with('/') {
        return Err(format!("the home folder {:?} is not an absolute path", setup.home).into());
    }
    let vocabulary = Vocabulary::new(&setup.home, &setup.labels, &setup.fields)?
        .with_servers(&setup.mcp_servers)?;
    // The box's start waits for this. The policy needs the processor and the rest mostly the disk.
    let (policy, store, endpoints) = std::thread::scope(|scope| {
        let opening = Builder::new().name("open".into()).spawn_scoped(scope, || {
            (Store::open(Path::new(&setup.history_folder), setup.has_history), listen(setup))
        });
        let policy = load_policy(setup, &vocabulary, log);
        join(opening).map(|(store, endpoints)| (policy, store, endpoints))
    })?;
    let ((policy, warnings), store, endpoints) = (policy?, store?, endpoints?);
    let clock = SystemClock::ahead_by(Duration::from_secs(setup.clock_ahead_seconds));
    let history = History::open(store, &policy, Box::new(clock))?;
    log.push(vec![
        Record::control("policy_installed", policy_name(setup), None),
        Record::control("discovery_complete", &setup.box_id, None),
    ]);
    let named_paths = policy.named_paths(&vocabulary.home);
    let file_forbids = policy.file_forbids(&vocabulary.home);
    let separate_callers = separate_callers(setup, &policy);
    let roles = setup.endpoints.iter().map(|endpoint| endpoint.role());
    let tools = Tools::new(setup.history_folder.clone().into());
    let decider = Decider::new(policy, vocabulary, history, tools, Arc::clone(log), roles);
    Ok((
        decider,
        endpoints,
        Started { refused: None, warnings, named_paths, file_forbids, separate_callers },
    ))
}

/// Traffic is told apart by the network that it comes from, so each of these needs its own.
pub fn separate_callers(setup: &DeciderSetup, policy: &Policy) -> Vec<String> {
    let is_named =
        |caller: &&String| setup.holders.contains(caller) || policy.names_on_the_network(caller);
    setup.callers.iter().filter(is_named).cloned().collect()
}

fn load_policy(
    setup: &DeciderSetup,
    vocabulary: &Vocabulary,
    log: &Log,
) -> Result<(Policy, Vec<String>), ServiceError> {
    let file = setup.policy.clone().unwrap_or_default();
    Policy::load(&file.path, &file.text, vocabulary).map_err(|refusal| {
        log.push(vec![Record::control("policy_refused", policy_name(setup), Some(&refusal))]);
        refusal.into()
    })
}

pub fn policy_name(setup: &DeciderSetup) -> &str {
    let name = setup.policy.as_ref().and_then(|policy| policy.path.rsplit('/').next());
    name.unwrap_or("<no authored policy>")
}

fn listen(setup: &DeciderSetup) -> Result<Vec<(Role, Endpoint)>, ServiceError> {
    let mut endpoints = Vec::new();
    for endpoint in &setup.endpoints {
        let listening = Endpoint::listen(&endpoint.path)
            .map_err(|error| format!("cannot listen on {}: {error}", endpoint.path))?;
        endpoints.push((endpoint.role(), listening));
    }
    Ok(endpoints)
}

/// A thread that can load and evaluate any policy within the limits.
fn deep_thread(name: String) -> Builder {
    Builder::new().name(name).stack_size(policy::STACK_BYTES)
}

fn join<T>(thread: io::Result<ScopedJoinHandle<'_, T>>) -> Result<T, ServiceError> {
    let thread = thread.map_err(|error| format!("cannot start a thread: {error}"))?;
    thread.join().map_err(|_| "the decider met an internal error".into())
}
