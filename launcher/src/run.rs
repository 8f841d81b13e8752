//! `run` and `shell`, on the operator's side: start or join a box, and wait for one job in it.

use std::ffi::{OsStr, OsString};
use std::os::unix::net::UnixListener;
use std::process::ExitCode;

use bulkhead_alias::client::Ended;
use bulkhead_changes::{Kind, Run, snapshot};
use bulkhead_config::{BoxDir, Config, ConfigFile, HostEnv};
use bulkhead_git_access::GitAccess;
use bulkhead_policy_schema::{Origin, parts};
use bulkhead_preset::{Job, Prepared, Project, shown};
use bulkhead_proto::v1::BoxStatus;
use bulkhead_proto::v1::attach::{Command, Words};
use bulkhead_proto::{Channel, text};
use bulkhead_review::Reviewer;
use bulkhead_sandbox::{Enclosure, RuntimeDir, Side, path_of, sys};
use bulkhead_service_spec::decider::LOG_FOLDER;
use bulkhead_service_spec::shell::OPERATOR_SOCKET;
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::stdio;

use crate::changes::{self, Changed};
use crate::commit_watch::CommitWatch;
use crate::context::LaunchContext;
use crate::grants::{self, Grant, Grants, InForce};
use crate::host::Host;
use crate::job::{bash, exit_code, run_job, run_shell};
use crate::limits::LimitMechanisms;
use crate::options::BoxOptions;
use crate::paths::RUNTIME_DIR_LINK;
use crate::plan::ALIAS;
use crate::prompt::Prompt;
use crate::run_record::record_run;
use crate::running::{connect, open_box_dir};
use crate::secrets::Fetcher;
use crate::slots::Slot;
use crate::summary::{Rules, RunLog, Summary, lost_with_tmp};
use crate::trust::BROWSER_STORE;
use crate::{Result, git, join, output, periodic, supervisor, wall_time};

const SUPERVISOR_LOST: &str = "the box was killed";

struct Supervisor {
    pid: Pid,
    channel: Channel,
    /// The git checkpoint calls on the first, and the gateway on the second.
    git_listeners: [UnixListener; 2],
    /// Only a box without namespaces has this. It is cleared while the box's lock is still held.
    _runtime_dir: Option<RuntimeDir>,
    _box_dir: BoxDir,
}

/// A run that is ready to start.
struct Ready {
    prepared: Prepared,
    /// It is set for a project's run.
    slot: Option<Slot>,
    grants: Grants,
    first_grants: InForce,
}

pub(crate) fn agent(options: &BoxOptions, args: &[OsString]) -> Result<ExitCode> {
    let operator = HostEnv::from_environment()?;
    let job =
        if options.which.config.is_some() { Job::Arguments(args) } else { Job::Command(args) };
    let ready = prepare(options, &operator, job)?;
    let prepared = &ready.prepared;
    if prepared.config.agent.is_none() {
        let path = prepared.config.source.as_typed.display();
        return Err(format!(
            "{path} has no `[agent]` table, so there is nothing to run\n  \
             fix: add one with `command = [\"<program>\"]`, or use `bulkhead shell`"
        )
        .into());
    }
    if let Some(lack) = prepared.preset.as_ref().and_then(|preset| preset.lack.as_deref()) {
        return Err(lack.into());
    }
    let words = Words { words: prepared.args.iter().map(text::bytes).collect() };
    start_and_run(ready, &operator, options, Command::Agent(words))
}

pub(crate) fn shell(options: &BoxOptions, command: Option<&OsStr>) -> Result<ExitCode> {
    let operator = HostEnv::from_environment()?;
    // A folder where no box has run has no config yet, and nothing to join.
    if let Ok(known) = options.which.find(&operator)
        && let Some(box_dir) = join::choose(options, &known, &operator)?
        && let Some(checkpoint) = connect(&box_dir, OPERATOR_SOCKET)?
    {
        join::check(options, &known.file, &box_dir, &operator)?;
        let prompt = Prompt::new(&box_dir, known.file.checkout.is_some(), &operator);
        return Ok(run_shell(checkpoint, command, prompt, || None));
    }
    start_and_run(prepare(options, &operator, Job::Shell)?, &operator, options, bash(command))
}

fn prepare(options: &BoxOptions, operator: &HostEnv, job: Job<'_>) -> Result<Ready> {
    let typed = options.grants.grants(operator)?;
    let (slot, file, mut grants, warnings) = match &options.which.config {
        Some(path) => (None, ConfigFile::named(path), Grants::default(), Vec::new()),
        None => {
            let project = Project::current(operator)?;
            let (slot, file, warnings) = Slot::take(&project, operator)?;
            (Some(slot), file, Grants::of_project(&project, operator), warnings)
        }
    };
    grants::command::print_caveats(&typed);
    for grant in typed {
        let grant = grants::command::check(&grant, &grants, operator)?;
        grants.add_for_this_run(grant, operator);
    }
    let first_grants = grants.read(operator)?;
    let mut flags = options.flags();
    for grant in &first_grants.grants {
        match grant {
            Grant::Read(path) => flags.readable.push(path.clone()),
            Grant::Write(path) => flags.writable.push(path.clone()),
            _ => {}
        }
    }
    let mut prepared = bulkhead_preset::prepare(&file, operator, &flags, job)?;
    prepared.config.warnings.extend(warnings);
    Ok(Ready { prepared, slot, grants, first_grants })
}

fn start_and_run(
    Ready { prepared, slot, grants, first_grants }: Ready,
    operator: &HostEnv,
    options: &BoxOptions,
    command: Command,
) -> Result<ExitCode> {
    let Prepared { config, preset, .. } = &prepared;
    let host = Host::inspect(config.engine)?;
    wall_time::check_no_other_is_needed(&config.limits, host.backend)?;
    let mechanisms = LimitMechanisms::choose(config.limits)?;
    let is_one_command = matches!(&command, Command::Shell(words) if !words.words.is_empty());
    let committed = crate::policy_input::search_git(config, operator);
    let run = changes::new_run(config, &command_line(config, &command))?;
    let mut reviewer = Reviewer::start(config, operator);
    let git_access =
        git::access(config, operator, &host, preset.as_ref(), &reviewer, grants.clone());
    let (questions, checkpoints_end) = Channel::pair()?;
    let prompt = Prompt::new(&config.box_dir, config.checkout.is_some(), operator);
    let mut fetcher = Fetcher::new(config, operator, &host, grants.clone())?;
    let (secret_requests, supervisors_end) = Channel::pair()?;
    let context = LaunchContext {
        run: Some(run.clone()),
        // A reload may bring `@mask` and `@review` rules.
        reviewer: config.has_its_own_view().then_some(checkpoints_end),
        labels: committed.labels(),
        credentials: fetcher.read_all()?,
        fetcher: Some(supervisors_end),
        target_secrets: config.read_target_secrets()?,
        upstream_proxy: config.read_upstream_proxy()?,
        dialer: crate::scores::Dialer::new(config),
        streams: [stdio::stdin(), stdio::stdout(), stdio::stderr()]
            .into_iter()
            .filter_map(path_of)
            .collect(),
        with_agent: matches!(command, Command::Agent(_)),
        verbose: options.verbose,
        shadow: options.shadow,
        preset: preset.as_ref(),
        is_one_command,
        git_remotes: git_access.remote_keys(),
        git_warnings: git_access.warnings(),
        grants: grants.clone(),
        first_grants,
        has_a_person: prompt.is_some(),
        ..LaunchContext::new(config, operator, host)
    };
    let (supervisor, checkpoint) = Supervisor::start(context, &mechanisms, slot, &git_access)?;
    let (git_stopper, stop_git) = Channel::pair()?;
    let log = RunLog::open(&config.shared_dir.join(LOG_FOLDER), run.id());
    let mut commits = CommitWatch::new(config, committed);
    let watch_commits = commits.as_mut().map(|commits| || commits.look());
    let note_alive = (run.record.kind == Kind::Snapshot).then_some(|| snapshot::note_alive(&run));
    let watched_job = || periodic::during(watch_commits, || run_job(checkpoint, command, prompt));
    let answer = || reviewer.serve(&questions);
    let answer_git = || git_access.serve(&supervisor.git_listeners, &stop_git);
    let run_and_stop = || {
        let ended = periodic::during(note_alive, watched_job);
        let stopped = supervisor.stop();
        questions.close();
        git_stopper.close();
        secret_requests.close();
        (ended, stopped)
    };
    let with_secrets = || periodic::beside(|| fetcher.serve(&secret_requests), run_and_stop);
    let (ended, stopped) = periodic::beside(answer, || periodic::beside(answer_git, with_secrets));
    let (stopped, left_in_tmp) = stopped;
    let strays =
        preset.as_ref().map(|it| changes::set_strays_aside(config, operator, &run, it, &reviewer));
    let staged = reviewer.finish();
    let which = config_flag(config, operator);
    let changed = changes::finish(config, &run, &run_flag(&run, operator, options, &which));
    let held = changes::held(config, &run, &staged, &which);
    drop(supervisor);
    let warnings = commits.into_iter().flat_map(|commits| commits.warnings);
    let warnings = warnings.chain(preset.iter().flat_map(|it| it.finish_run(config)));
    let unknown =
        changed.as_ref().err().map(|error| format!("the run's changes are not known: {error}"));
    let unreadable =
        held.as_ref().err().map(|error| format!("the held changes cannot be read: {error}"));
    let warnings = warnings.chain(strays.unwrap_or_default()).chain(unknown).chain(unreadable);
    output::print(
        &warnings.map(|warning| format!("bulkhead: warning: {warning}")).collect::<Vec<_>>(),
    );
    output::print(&held.unwrap_or_default());
    // Whoever runs one command under their own config has just seen each denial, and knows the rules.
    if let Ok(log) = log
        && (preset.is_some() || options.shadow || !is_one_command)
    {
        let policy = config.policy.as_ref();
        let policy =
            policy.map_or_else(|| "a policy".into(), |policy| shown(&policy.path, operator));
        let has_defaults =
            parts("", &config.shared_rules).iter().any(|it| it.origin == Origin::Defaults);
        let rules =
            Rules { policy: &policy, is_of_a_project: config.checkout.is_some(), has_defaults };
        // The caller of one command may be an agent, which must not learn what the host has.
        let host = (!is_one_command).then_some((&grants, operator));
        let mut summary = log.summarise(&rules, &which, host);
        summary.refusals.extend(lost_with_tmp(&left_in_tmp, rules.is_of_a_project));
        print_summary(changed.unwrap_or_default(), summary, is_one_command);
        if options.shadow {
            output::print(&[format!(
                "bulkhead: `bulkhead policy learn{which}` prints a policy for what this run did"
            )]);
        }
    }
    // A failure of the box is the cause of whatever became of the job.
    let ended = stopped.and_then(|out_of_time| {
        if out_of_time {
            output::print_error(&wall_time::ended(&config.limits));
            return Ok(Ended::Exited(wall_time::OUT_OF_TIME));
        }
        ended.map_err(|error| error.to_string())
    });
    // The next step may end this process by a signal.
    mechanisms.release();
    Ok(exit_code(ended))
}

/// The command as the operator would type it, for the list of runs.
fn command_line(config: &Config, command: &Command) -> String {
    let (program, words) = match (command, &config.agent) {
        (Command::Agent(Words { words }), Some(agent)) => {
            (text::as_text(agent.program.found.file_name().unwrap_or_default()), words.as_slice())
        }
        (Command::Shell(Words { words }), _) => ("bash".into(), words.as_slice()),
        _ => Default::default(),
    };
    let words: Vec<_> = words.iter().map(|word| text::as_text(text::path(word))).collect();
    shlex::try_join([&program].into_iter().chain(&words).map(String::as_str)).unwrap_or(program)
}

/// What another verb needs in order to find this box.
fn config_flag(config: &Config, operator: &HostEnv) -> String {
    match config.checkout {
        Some(_) => String::new(),
        None => format!(" --config {}", shown(&config.source.as_typed, operator)),
    }
}

/// What `diff` and `undo` need in order to find this run. They look at all of a project's boxes.
fn run_flag(run: &Run, operator: &HostEnv, options: &BoxOptions, config_flag: &str) -> String {
    let running = options.which.find(operator).map(|known| known.running()).unwrap_or_default();
    if running.iter().any(|box_dir| *box_dir != run.box_dir) {
        return format!(" --run {}", run.short_id());
    }
    config_flag.into()
}

fn print_summary(changed: Changed, Summary { activity, refusals }: Summary, is_one_command: bool) {
    // Whoever typed the one command knows that it ran.
    let activity = if is_one_command && changed.totals.is_empty() { Vec::new() } else { activity };
    let totals = [changed.totals, activity].concat();
    if !totals.is_empty() {
        output::print(&[format!("bulkhead: {}", totals.join(" · "))]);
    }
    output::print(&[changed.details, refusals].concat());
}

impl Supervisor {
    /// Starts the box, and also returns a connection to its shell checkpoint.
    fn start(
        mut context: LaunchContext<'_>,
        mechanisms: &LimitMechanisms,
        slot: Option<Slot>,
        git_access: &GitAccess<'_>,
    ) -> Result<(Self, Channel)> {
        let box_dir = open_box_dir(context.config)?;
        record_run(&context)?;
        let runtime_dir = make_runtime_dir(&mut context)?;
        context.git_variables = git_access.variables_for_the_box(&context.inside(ALIAS));
        if let Some(slot) = &slot {
            slot.share_placeholders(context.config, &mut context.credentials)?;
            slot.share_rules(context.config, context.operator)?;
        }
        if let Some(preset) = context.preset {
            let placeholders = context.config.placeholders(&context.credentials);
            preset.fill_home(
                context.config,
                placeholders,
                &git_access.settings_for_the_box(&context.inside(ALIAS)),
                slot.as_ref().is_none_or(Slot::is_alone),
            )?;
            if !context.host.backend.is_in_place() {
                preset.link_browser_store(context.inside(BROWSER_STORE).as_ref());
            }
            let announcement = preset.announce_committed_secrets(context.config)?;
            output::print(&Vec::from_iter(announcement.map(|it| format!("bulkhead: {it}"))));
        }
        if let Some(run) = &context.run {
            let warnings = changes::take_snapshot(context.config, run)?.into_iter();
            output::print(
                &warnings.map(|it| format!("bulkhead: warning: {it}")).collect::<Vec<_>>(),
            );
        }
        let (channel, inside) = Channel::pair()?;
        let pid = match Enclosure::fork(&context.runtime_dir, context.host.backend)? {
            Side::Outside(pid) => pid,
            Side::Inside(enclosure) => {
                drop(channel);
                supervisor::supervise(enclosure, &context, mechanisms, box_dir, &inside);
                sys::exit_now(0)
            }
        };
        drop(inside);
        let (status, descriptors) = channel.receive_with::<BoxStatus>().unwrap_or_default();
        output::print(&status.report);
        let Ok([checkpoint, calls, logins]) = <[_; 3]>::try_from(descriptors) else {
            reap(pid);
            return Err(status.failure.unwrap_or_else(|| SUPERVISOR_LOST.into()).into());
        };
        box_dir.publish_pid(pid.as_raw_nonzero().get().unsigned_abs())?;
        let git_listeners = [calls.into(), logins.into()];
        Ok((
            Self { pid, channel, git_listeners, _runtime_dir: runtime_dir, _box_dir: box_dir },
            checkpoint.into(),
        ))
    }

    /// Returns once nothing of the box is left. Says whether its wall time had ended, and which documents were
    /// in its /tmp.
    fn stop(&self) -> (std::result::Result<bool, String>, Vec<Vec<u8>>) {
        supervisor::request_stop(&self.channel);
        let status = self.channel.receive::<BoxStatus>();
        reap(self.pid);
        let Ok(status) = status else { return (Err(SUPERVISOR_LOST.into()), Vec::new()) };
        output::print(&status.report);
        (status.failure.map_or(Ok(status.out_of_time), Err), status.left_in_tmp)
    }
}

/// Creates the runtime directory of a box without namespaces. It first ends what is left of a run whose launcher and
/// supervisor were both killed.
fn make_runtime_dir(context: &mut LaunchContext<'_>) -> Result<Option<RuntimeDir>> {
    let link = context.config.box_dir.join(RUNTIME_DIR_LINK);
    if let Ok(old) = link.read_link() {
        RuntimeDir::clear_abandoned(&old);
        std::fs::remove_file(&link)?;
    }
    if !context.host.backend.is_in_place() {
        return Ok(None);
    }
    let runtime_dir = RuntimeDir::create()?;
    context.runtime_dir = runtime_dir.path().into();
    std::os::unix::fs::symlink(runtime_dir.path(), link)?;
    Ok(Some(runtime_dir))
}

fn reap(supervisor: Pid) {
    // With SIGCHLD ignored this still waits for the exit, and then fails.
    let _ = rustix::io::retry_on_intr(|| waitpid(Some(supervisor), WaitOptions::empty()));
}
