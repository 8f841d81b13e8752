//! Describes a box to `bulkhead-policy`, which carries out most verbs of `bulkhead policy`.

use std::cell::RefCell;
use std::path::Path;

use bulkhead_cli_args::{Bypasses, Described, Lock, SearchGit};
use bulkhead_config::{BoxDir, HostEnv, PolicyTerms};
use bulkhead_preset::{CommittedLabels, Flags, Job, Project, label_for_decider};
use bulkhead_proto::text::as_text;
use bulkhead_service_spec::decider::{HISTORY_FOLDER, LOG_FOLDER};

use crate::policy_input::for_decider;
use crate::{Result, host, report};

/// With `may_lack`, a folder that has no box is described as having no labels, fields or servers.
pub fn describe(config: Option<&Path>, may_lack: bool) -> std::result::Result<Described, String> {
    let describe = || -> Result<Described> {
        let operator = HostEnv::from_environment()?;
        let own = || Project::current(&operator)?.config();
        match config.map_or_else(own, |path| Ok(path.into())) {
            Ok(config) => of_config(&config, &operator),
            Err(_) if may_lack => Ok(Described {
                home: as_text(&operator.home),
                workspace: operator.cwd,
                ..Described::default()
            }),
            Err(error) => Err(error),
        }
    };
    describe().map_err(|error| error.to_string())
}

fn of_config(path: &Path, operator: &HostEnv) -> Result<Described> {
    let PolicyTerms { workspace, labels, fields, scores, servers } =
        bulkhead_config::policy_terms(path, operator)?;
    // A preset adds patterns and rules. A box that could not start here is described without them.
    let whole = bulkhead_preset::prepare(path, operator, &Flags::default(), Job::Shell)
        .ok()
        .map(|it| it.config);
    let policy = bulkhead_config::read_policy(path, operator).transpose().map(|policy| {
        let mut policy = policy.map_err(|error| error.to_string())?;
        // As the operator can open it from here.
        policy.as_typed = policy.path.strip_prefix(&operator.cwd).unwrap_or(&policy.path).into();
        Ok(for_decider(&policy, ""))
    });
    let box_dir = bulkhead_config::locate_box_dir(path, operator)?;
    Ok(Described {
        config: Some(path.into()),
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
        is_running: bulkhead_config::running_pid(&box_dir).is_ok_and(|pid| pid.is_some()),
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
