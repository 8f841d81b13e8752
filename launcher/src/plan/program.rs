//! What runs in a service's sandbox: the box's own program, or the one that `[checkpoint.<role>]` names.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bulkhead_proto::text::bytes;
use bulkhead_sandbox::{Access, Backend, Sandbox, links_along};
use bulkhead_service_spec::Service;

use super::System;
use crate::context::LaunchContext;
use crate::paths::scratch_folder;
use crate::test_switch::{self, NO_NAMESPACES, SHORT_CACHES};
use crate::trust::MACOS_BUNDLE;

pub(crate) struct Program {
    /// The program's path inside the sandbox.
    pub path: PathBuf,
    pub argv: Vec<Vec<u8>>,
    pub env: Vec<Vec<u8>>,
}

impl Program {
    /// Adds to the role's sandbox only what the program needs in order to run.
    pub fn install(context: &LaunchContext<'_>, service: Service, sandbox: &mut Sandbox) -> Self {
        let config = context.config;
        let Some(table) = config.checkpoints.get(service.name) else {
            let name = format!("bulkhead-{}", service.name);
            let path =
                context.show_as(sandbox, &context.host.service(service), &name, Access::Read);
            // A sandboxed service cannot reach the keychain, so it reads root certificates from a file.
            let roots = (context.host.backend == Backend::Seatbelt)
                .then(|| format!("SSL_CERT_FILE={MACOS_BUNDLE}").into());
            let switch =
                test_switch::read(SHORT_CACHES).map(|_| format!("{SHORT_CACHES}=1").into());
            // Its channels then keep their sockets as on a Mac.
            let imitation = matches!(context.host.backend, Backend::Landlock(_))
                .then(|| format!("{NO_NAMESPACES}=1").into());
            let env = roots.into_iter().chain(switch).chain(imitation).collect();
            return Self { path, argv: vec![name.into()], env };
        };
        sandbox.has_a_runtime = true;
        System::inspect(context.host.backend).show_folders_in(sandbox);
        for file in [&table.program].into_iter().chain(&table.interpreters) {
            sandbox.expose_resolved(&file.found);
        }
        for grant in &table.grants {
            sandbox
                .links
                .extend(grant.through_link.iter().flat_map(|written| links_along(written)));
            sandbox.expose(&grant.path, Access::Read);
        }
        let sources = config.rule_files();
        // The files checkpoint has its own hard denies for what lies in its roots.
        let private = sources.chain(config.secret_files()).chain(&table.cut_out);
        sandbox.hidden.extend(
            private
                .filter(|path| table.grants.iter().any(|grant| path.starts_with(&grant.path)))
                .cloned(),
        );

        // The operator's `PATH` is not used, since it may have a folder that the box can write. `env` must find what
        // was checked.
        let folders =
            table.interpreters.iter().rev().filter_map(|file| file.found.parent()?.to_str());
        let path = folders.chain(["/usr/bin", "/bin"]).collect::<Vec<_>>().join(":");
        let tmp = if context.host.backend.is_in_place() {
            context.show(sandbox, &scratch_folder(service.name), Access::Write);
            context.inside(&scratch_folder(service.name))
        } else {
            "/dev/shm".into()
        };
        let mut env = BTreeMap::from([("PATH", path.as_str()), ("TMPDIR", tmp.as_str())]);
        env.extend(table.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        Self {
            path: table.program.path.clone(),
            argv: [bytes(&table.program.found)]
                .into_iter()
                .chain(table.args.iter().map(bytes))
                .collect(),
            env: env.iter().map(|(name, value)| format!("{name}={value}").into()).collect(),
        }
    }
}
