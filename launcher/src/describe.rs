//! Describes a box to `bulkhead-policy`, which carries out most verbs of `bulkhead policy`.

use std::cell::RefCell;
use std::path::Path;

use bulkhead_cli_args::{Bypasses, Described, Lock, SearchGit};
use bulkhead_config::{BoxDir, HostEnv, PolicyTerms};
use bulkhead_preset::{CommittedLabels, Flags, Job, KnownBox, Project, label_for_decider};
use bulkhead_proto::text::as_text;
use bulkhead_service_spec::decider::{HISTORY_FOLDER, LOG_FOLDER};

use crate::grants::Grants;
use crate::policy_input::for_decider;
use crate::{Result, host, report};

/// With `may_lack`, a folder that has no box is described as having no labels, fields or servers.
pub fn describe(config: Option<&Path>, may_lack: bool) -> std::result::Result<Described, String> {
    let describe = || -> Result<Described> {
        let operator = HostEnv::from_environment()?;
        match KnownBox::find(config, &operator) {
            Ok(known) => of_config(known, &operator),
            Err(_) if may_lack && config.is_none() => Ok(Described {
                home: as_text(&operator.home),
                workspace: operator.cwd,
                ..Described::default()
            }),
            Err(error) => Err(error),
        }
    };
    describe().map_err(|error| error.to_string())
}

fn of_config(known: KnownBox, operator: &HostEnv) -> Result<Described> {
    let is_running = !known.running().is_empty();
    let KnownBox { file, shared_dir: box_dir, .. } = known;
    let mut shared = bulkhead_config::read_shared_rules(&file, operator)?;
    let mut flags = Flags::default();
    if file.checkout.is_some() {
        let grants = Grants::of_project(&Project::current(operator)?, operator).read(operator)?;
        shared += &grants.rules;
        flags.readable.extend(grants.paths().map(Into::into));
    }
    let PolicyTerms { workspace, labels, fields, scores, servers } =
        bulkhead_config::policy_terms(&file, operator)?;
    // A preset adds patterns and rules. A box that could not start here is described without them.
    let whole =
        bulkhead_preset::prepare(&file, operator, &flags, Job::Shell).ok().map(|it| it.config);
    let policy = bulkhead_config::read_policy(&file, operator).transpose().map(|policy| {
        let mut policy = policy.map_err(|error| error.to_string())?;
        // As the operator can open it from here.
        policy.as_typed = policy.path.strip_prefix(&operator.cwd).unwrap_or(&policy.path).into();
        Ok(for_decider(Some(&policy), "", ""))
    });
    Ok(Described {
        config: Some(file.path),
        shared,
        policy,
        added: whole.as_ref().map(|config| config.added_rules.clone()).unwrap_or_default(),
        home: as_text(&operator.home),
        workspace,
        labels: whole
            .as_ref()
            .map_or(&labels, |config| &config.labels)
            .iter()
            .map(label_for_decider)
            .collect(),
        fields,
        scores: scores.iter().map(crate::scores::for_decider).collect(),
        servers,
        history_folder: box_dir.join(HISTORY_FOLDER),
        log_folder: box_dir.join(LOG_FOLDER),
        boot_id: host::boot_id(),
        is_running,
        lock: BoxDir::id_in(&box_dir).map(|id| -> Lock {
            Box::new(move || {
                let lock = BoxDir::lock_only(&box_dir).map_err(|error| error.to_string())?;
                Ok((lock, id.clone()))
            })
        }),
        search_git: whole.as_ref().map(|config| -> SearchGit {
            let committed = RefCell::new(CommittedLabels::new(config, operator));
            Box::new(move |policy| {
                let mut committed = committed.borrow_mut();
                committed.discover(policy);
                committed.search();
                committed.labels()
            })
        }),
        bypasses: whole.map(|config| -> Bypasses {
            let governed = config.roots.iter().chain([&config.workspace]).cloned().collect();
            Box::new(move |forbids| report::bypasses(&config, forbids, &governed))
        }),
    })
}
