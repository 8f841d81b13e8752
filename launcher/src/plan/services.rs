//! Turns a service's spec into its sandbox.

use std::path::PathBuf;

use bulkhead_sandbox::{Access, Backend, MEMBER, Sandbox};
use bulkhead_service_spec::shell::{NOTICE_SOCKET, STEPS_FOLDER};
use bulkhead_service_spec::{Mount, Service};

use super::{Plan, System, overlap};
use crate::context::LaunchContext;
use crate::paths::{BUS, SIBLINGS, SIBLINGS_FOLDER, bus_folder, bus_socket, granted_folder};

/// The name under which the files checkpoint sees the store of changes.
pub(super) const SUBSTITUTES: &str = "substitutes";
pub(super) const STORE: &str = "changes";

/// The socket to which a service sends denials to be printed. It is empty for a service that has none.
pub(crate) fn notices(context: &LaunchContext<'_>, service: Service) -> String {
    if service.mounts.contains(&Mount::Socket(NOTICE_SOCKET)) {
        context.inside(NOTICE_SOCKET)
    } else {
        String::new()
    }
}

pub(crate) fn endpoint(context: &LaunchContext<'_>, checkpoint: Service) -> String {
    context.inside(&bus_socket(checkpoint))
}

/// The sandbox of any service but the files checkpoint, which also needs its roots.
pub(crate) fn sandbox(context: &LaunchContext<'_>, system: &System, service: Service) -> Sandbox {
    let config = context.config;
    let mut sandbox = without_mounts(context, service);
    for mount in service.mounts {
        match *mount {
            Mount::BoxFolder(name) => sandbox.expose(&config.box_dir.join(name), Access::Write),
            Mount::SharedFolder(name) => {
                sandbox.expose(&config.shared_dir.join(name), Access::Write)
            }
            Mount::Granted => context.show(&mut sandbox, &granted_folder(service), Access::Read),
            Mount::Siblings if context.has_siblings() => {
                context.show_as(
                    &mut sandbox,
                    &config.shared_dir.join(SIBLINGS_FOLDER),
                    SIBLINGS,
                    Access::Full,
                );
            }
            Mount::Siblings => {}
            Mount::RuntimeFolder(name) => context.show(&mut sandbox, name, Access::Write),
            Mount::Socket(name) => context.show(&mut sandbox, name, Access::Connect),
            Mount::NamesAndRoots => system.show_names_and_roots_in(&mut sandbox),
            Mount::WholeBus => context.show(&mut sandbox, BUS, Access::Full),
        }
    }
    // Seatbelt checks `fstat` and `ftruncate` by the file's path, even on a descriptor that was handed over.
    if service == Service::EGRESS && context.host.backend == Backend::Seatbelt {
        for file in config.targets.iter().filter_map(|target| target.file()) {
            sandbox.expose(file, Access::WriteOnly);
        }
    }
    sandbox
}

pub(crate) fn files(plan: &Plan<'_>) -> Sandbox {
    let config = plan.context.config;
    let mut sandbox = sandbox(plan.context, &plan.system, Service::FILES);
    sandbox.hidden.clear();
    for root in &plan.served {
        let is_written = plan.writable().any(|path| overlap(path, root));
        sandbox.expose(root, if is_written { Access::Write } else { Access::Read });
    }
    if let Some(run) = plan.context.saved_run() {
        plan.context.show_as(&mut sandbox, run.store().folder(), STORE, Access::Write);
        plan.context.show(&mut sandbox, STEPS_FOLDER, Access::Read);
    }
    if let Some(store) = plan.context.substitutes() {
        plan.context.show_as(&mut sandbox, store.folder(), SUBSTITUTES, Access::Write);
    }
    let unnamed =
        |store: &&PathBuf| store.exists() && !plan.granted().any(|path| path.starts_with(store));
    sandbox.hidden.extend(config.credential_stores.iter().filter(unnamed).cloned());
    sandbox.hidden.extend(config.secret_files().cloned());
    sandbox.hidden.extend(["private", "run"].map(|name| config.box_dir.join(name)));
    sandbox.hidden.insert(config.shared_dir.join("private"));
    sandbox
}

/// What every service has, whatever its spec's `mounts`.
pub(super) fn without_mounts(context: &LaunchContext<'_>, service: Service) -> Sandbox {
    let mut sandbox = Sandbox::of_service(service.privileges);
    System::show_libraries_in(&mut sandbox, context.host.backend);
    if context.host.backend.is_in_place() {
        context.show(&mut sandbox, MEMBER, Access::Read);
    }
    if service.checkpoint.is_some() {
        context.show(&mut sandbox, &bus_folder(service), Access::Connect);
    }
    // These may lie inside a system folder.
    let config = context.config;
    let own = [&config.workspace, &config.box_dir, &config.shared_dir];
    sandbox.hidden.extend(config.roots.iter().chain(own).cloned());
    sandbox
}
