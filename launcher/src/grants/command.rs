//! `bulkhead allow` and `bulkhead revoke`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use bulkhead_config::{Checkout, GRANTS_NAME, HostEnv};
use bulkhead_preset::{Project, shown};
use bulkhead_proto::VERSION;
use bulkhead_proto::text::printable;
use bulkhead_proto::v1::{ApplyGrants, Started};
use clap::{Args, ValueHint};

use super::file::{self, Entry, MAX_GRANTS};
use super::{ANOTHER_TREE, Grant, Grants};
use crate::paths::GRANTS_SOCKET;
use crate::{Result, output, running};

const APPLY_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The flags that `allow` shares with `run` and `shell`.
#[derive(Args)]
pub(crate) struct Flags {
    /// Let the box read this folder or file. A file is also unmasked.
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    read: Vec<String>,
    /// Let the box read and change this folder or file
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    write: Vec<String>,
    /// Make localhost:PORT in the box lead to that port on this machine, for any TCP
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    host_port: Vec<String>,
    /// Pass this variable in, with its real value
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    env: Vec<String>,
    /// Relay any TCP to this server unread, as for a database
    #[arg(long, value_name = "HOST:PORT")]
    tunnel: Vec<String>,
    /// Let git create and update these branches on your remotes, as in 'agent/*'
    #[arg(long, value_name = "PATTERN")]
    push: Vec<String>,
    /// Let git reach this remote too with your credentials
    #[arg(long, value_name = "URL")]
    remote: Vec<String>,
    /// Let gh use your log-in, for all that it can do on github.com
    #[arg(long)]
    gh: bool,
    /// Let this program, such as gdb or strace, trace the programs that it starts
    #[arg(long, value_name = "PROGRAM", value_delimiter = ',')]
    debugger: Vec<String>,
    /// Let the box use this machine's GPUs, from its next start
    #[arg(long)]
    gpu: bool,
}

#[derive(Args)]
pub(crate) struct Named {
    /// HOST, HOST:PORT or '*.DOMAIN', perhaps with one /PATH. Without a port it means 80 and 443.
    #[arg(value_name = "HOST", value_hint = ValueHint::Hostname)]
    hosts: Vec<String>,
    /// Only requests to HOST with this method
    #[arg(long, value_name = "METHOD", requires = "hosts")]
    method: Option<String>,
    #[command(flatten)]
    flags: Flags,
    /// For all of your projects, and not only this one
    #[arg(long)]
    everywhere: bool,
}

#[derive(Args)]
pub(crate) struct Allow {
    #[command(flatten)]
    named: Named,
    /// End the grant after this long, such as 15m
    #[arg(long = "for", value_name = "TIME", value_parser = time)]
    time: Option<Duration>,
    /// Print the grants that hold here
    #[arg(long, exclusive = true)]
    list: bool,
}

#[derive(Args)]
pub(crate) struct Revoke {
    #[command(flatten)]
    named: Named,
    /// Revoke every grant
    #[arg(long)]
    all: bool,
}

/// One file of grants, and the runs that take it.
pub(crate) struct Scope<'a> {
    host_env: &'a HostEnv,
    /// `None` for all projects.
    project: Option<Project<'a>>,
}

impl Flags {
    pub fn grants(&self, host_env: &HostEnv) -> Result<Vec<Grant>> {
        let Self { read, write, host_port, env, tunnel, push, remote, gh, debugger, gpu } = self;
        let flags = [
            ("--read", read),
            ("--write", write),
            ("--host-port", host_port),
            ("--env", env),
            ("--tunnel", tunnel),
            ("--push", push),
            ("--remote", remote),
            ("--debugger", debugger),
        ];
        let pairs =
            flags.into_iter().flat_map(|(flag, values)| values.iter().map(move |it| [flag, it]));
        pairs
            .map(|words| Grant::parse(&words, host_env))
            .chain(gh.then_some(Ok(Grant::Gh)))
            .chain(gpu.then_some(Ok(Grant::Gpu)))
            .collect()
    }
}

impl Named {
    fn grants(&self, host_env: &HostEnv) -> Result<Vec<Grant>> {
        let method = self.method.iter().flat_map(|method| ["--method", method]);
        let hosts =
            self.hosts.iter().map(|host| method.clone().chain([&**host]).collect::<Vec<_>>());
        let hosts = hosts.map(|words| Grant::parse(&words, host_env)).collect::<Result<_>>()?;
        Ok([hosts, self.flags.grants(host_env)?].concat())
    }

    fn scope<'a>(&self, host_env: &'a HostEnv) -> Result<Scope<'a>> {
        if self.everywhere {
            Ok(Scope { host_env, project: None })
        } else {
            Scope::of_project(host_env)
        }
    }
}

pub(crate) fn allow(Allow { named, time, list }: &Allow) -> Result<ExitCode> {
    let host_env = HostEnv::from_environment()?;
    let grants = named.grants(&host_env)?;
    if *list {
        return print_list(&host_env);
    }
    if grants.is_empty() {
        return Err("there is nothing to allow\n  fix: name a host, or pass --read, --write, --host-port, --env, --push or --list".into());
    }
    if let Some(word) = named.hosts.iter().find(|word| host_env.cwd.join(word).exists()) {
        let fix = format!("pass --read or --write; for a host of that name, write https://{word}");
        return Err(format!("{word} is a file or a folder\n  fix: {fix}").into());
    }
    if time.is_some() && grants.contains(&Grant::Gpu) {
        return Err("a running box cannot be made to give a GPU back\n  fix: leave --for out, or pass --gpu to one run".into());
    }
    let scope = named.scope(&host_env)?;
    let grants = scope.remember(&grants, time.map(|time| SystemTime::now() + time))?;
    let limit =
        time.map(|time| format!(" for {}", humantime::format_duration(time))).unwrap_or_default();
    let said = |grant: &Grant| {
        format!("bulkhead: allowed {} {}{limit}", grant.typed(&host_env), scope.name())
    };
    output::print(&grants.iter().map(said).collect::<Vec<_>>());
    print_caveats(&grants);
    let mut request = ApplyGrants::default();
    for grant in grants {
        if let Grant::Variable(name) = grant {
            request.variables.extend(std::env::var(&name).ok().map(|value| (name, value)));
        }
    }
    Ok(report(scope.apply(&request)?))
}

pub(crate) fn revoke(Revoke { named, all }: &Revoke) -> Result<ExitCode> {
    let host_env = HostEnv::from_environment()?;
    let scope = named.scope(&host_env)?;
    let real = |path: &Path| bulkhead_config::resolve(path).unwrap_or_else(|| path.into());
    let grants = named.grants(&host_env)?;
    if grants.is_empty() && !all {
        return Err("there is nothing to revoke\n  fix: repeat a line of `bulkhead allow --list`, or pass --all".into());
    }
    let mut said = Vec::new();
    file::edit(&scope.file(), &host_env, |entries| {
        // A path that has become a link since is revoked by the name that it was granted under.
        let names = |entry: &Entry, grant: &Grant| {
            [grant.clone(), grant.clone().with_path(real)].contains(&scope.here(&entry.grant))
        };
        if let Some(unknown) =
            grants.iter().find(|grant| !entries.iter().any(|it| names(it, grant)))
        {
            return Err(format!(
                "`{}` is not granted {}\n  fix: `bulkhead allow --list` shows what is; a grant for one run ends with that run",
                unknown.typed(&host_env),
                scope.name()
            )
            .into());
        }
        let revoked =
            entries.extract_if(.., |entry| *all || grants.iter().any(|it| names(entry, it)));
        said.extend(
            revoked
                .map(|it| format!("bulkhead: revoked {}", scope.here(&it.grant).typed(&host_env))),
        );
        Ok(())
    })?;
    output::print(&said);
    Ok(report(scope.apply(&ApplyGrants::default())?))
}

impl<'a> Scope<'a> {
    pub fn of_project(host_env: &'a HostEnv) -> Result<Self> {
        Ok(Self { host_env, project: Some(Project::current(host_env)?) })
    }

    /// Stores all of the grants or none. Returns them with their real paths.
    pub fn remember(&self, grants: &[Grant], until: Option<SystemTime>) -> Result<Vec<Grant>> {
        let checkout = self.checkout();
        let earlier = self
            .project
            .as_ref()
            .map(|it| Grants::of_project(it, self.host_env))
            .unwrap_or_default();
        let grants = grants.iter().map(|grant| check(grant, &earlier, self.host_env));
        let grants = grants.collect::<Result<Vec<_>>>()?;
        file::edit(&self.file(), self.host_env, |entries| {
            entries.retain(|entry| !grants.contains(&self.here(&entry.grant)));
            for (place, grant) in grants.iter().enumerate() {
                if grants.iter().take(place).any(|earlier| earlier == grant) {
                    continue;
                }
                // A path in a worktree is stored as the main one has it, and so holds in each.
                let in_main = |path: &Path| {
                    let rest =
                        checkout.and_then(|it| Some((&it.main, path.strip_prefix(&it.top).ok()?)));
                    rest.map_or(path.into(), |(main, rest)| main.iter().chain(rest).collect())
                };
                let is_a_file = grant.path().is_some_and(Path::is_file);
                entries.push(Entry::new(
                    grant.clone().with_path(in_main),
                    until,
                    is_a_file,
                    self.host_env,
                ));
            }
            if entries.len() > MAX_GRANTS {
                return Err(format!("there would be more than {MAX_GRANTS} grants\n  fix: revoke some, or write a rule").into());
            }
            Ok(())
        })?;
        self.project.iter().try_for_each(|project| project.remember().map(drop))?;
        Ok(grants)
    }

    /// Puts the file in force in each run that takes it. Returns their answers.
    pub fn apply(&self, request: &ApplyGrants) -> Result<Vec<Started>> {
        let mut box_dirs = Vec::new();
        if let Some(project) = &self.project {
            box_dirs = project.prepare()?.box_dirs;
        } else {
            for state in Project::state_folders(self.host_env) {
                box_dirs.extend(Project::box_dirs_in(&state));
            }
        }
        let answer = |box_dir: &PathBuf| {
            let failed = |error: Box<dyn std::error::Error>| Started {
                refused: Some(error.to_string()),
                ..Started::default()
            };
            apply_in(box_dir, request).unwrap_or_else(failed)
        };
        Ok(box_dirs.iter().map(answer).collect())
    }

    fn checkout(&self) -> Option<&Checkout> {
        self.project.as_ref().map(Project::checkout)
    }

    /// A stored grant, as it holds in the current work tree.
    fn here(&self, grant: &Grant) -> Grant {
        grant.clone().with_path(|path| self.checkout().map_or(path.into(), |it| it.map(path)))
    }

    fn file(&self) -> PathBuf {
        self.project
            .as_ref()
            .map_or_else(|| self.host_env.config_home.join(GRANTS_NAME), Project::grants_file)
    }

    fn name(&self) -> String {
        self.checkout()
            .map_or("everywhere".into(), |it| format!("in {}", shown(&it.main, self.host_env)))
    }
}

pub(crate) fn print_caveats(grants: &[Grant]) {
    output::print(&Vec::from_iter(
        grants.iter().filter_map(Grant::caveat).map(|it| format!("bulkhead: {it}")),
    ));
}

/// Checks a grant that the operator has just typed. `earlier` has those that hold already.
pub(crate) fn check(typed: &Grant, earlier: &Grants, host_env: &HostEnv) -> Result<Grant> {
    let grant = typed.clone().checked(host_env)?;
    let (Some(path), Some(as_typed)) = (grant.path(), typed.path()) else { return Ok(grant) };
    let name = shown(path, host_env);
    let checkout = earlier.checkout.as_ref();
    let top = checkout.map_or(&host_env.cwd, |it| &it.top);
    let is_in_project = |link: &Path| {
        link.is_symlink()
            && link
                .parent()
                .and_then(bulkhead_config::resolve)
                .is_some_and(|it| it.starts_with(top))
    };
    if !path.starts_with(top) && as_typed.ancestors().any(is_in_project) {
        return Err(format!(
            "that path leads to {name}, through a link that a box may have made\n  fix: if you mean that, name it"
        )
        .into());
    }
    // A file that the box was refused the making of does not exist yet. It can be made only where the box sees.
    let is_in_view =
        path.starts_with(top) || earlier.read(host_env)?.paths().any(|it| path.starts_with(it));
    if !path.exists() && !is_in_view {
        return Err(format!("{name} is not there\n  fix: create it, or correct the path").into());
    }
    if checkout.is_some_and(|it| it.map(path) != path || it.other_reached_by(path).is_some()) {
        return Err(format!(
            "{name} {ANOTHER_TREE}\n  fix: name a folder beside that, or run the agent there"
        )
        .into());
    }
    Ok(grant)
}

/// Asks one run's supervisor. A box that is not running has nothing to say.
pub(crate) fn apply_in(box_dir: &Path, request: &ApplyGrants) -> Result<Started> {
    let Some(supervisor) = running::connect(box_dir, GRANTS_SOCKET)? else {
        return Ok(Started::default());
    };
    supervisor.set_receive_timeout(Some(APPLY_TIMEOUT))?;
    let sent = supervisor.send(&ApplyGrants { version: VERSION, ..request.clone() });
    Ok(sent
        .and_then(|()| supervisor.receive())
        .map_err(|error| format!("it did not answer: {error}"))?)
}

fn report(answers: Vec<Started>) -> ExitCode {
    let mut status = ExitCode::SUCCESS;
    for Started { refused, warnings, .. } in answers {
        output::print(
            &warnings.iter().map(|it| format!("bulkhead: warning: {it}")).collect::<Vec<_>>(),
        );
        if let Some(refusal) = refused {
            output::print_error(&format!("a running box has not taken the change: {refusal}"));
            status = ExitCode::FAILURE;
        }
    }
    status
}

fn print_list(host_env: &HostEnv) -> Result<ExitCode> {
    let everywhere = Scope { host_env, project: None };
    let mut text = String::new();
    for scope in Scope::of_project(host_env).into_iter().chain([everywhere]) {
        let flag = if scope.project.is_some() { "" } else { "--everywhere " };
        for entry in file::read(&scope.file(), host_env)?.1.iter().filter(|it| !it.has_expired()) {
            let until = entry
                .until
                .map(|it| format!("    # until {}", humantime::format_rfc3339_seconds(it)));
            let grant = scope.here(&entry.grant).typed(host_env);
            text += &printable(&format!("{flag}{grant}{}", until.unwrap_or_default()));
            text.push('\n');
        }
    }
    if text.is_empty() {
        output::print(&["bulkhead: nothing is granted here".into()]);
    }
    output::write_stdout(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn time(text: &str) -> std::result::Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok();
    time.filter(|time| (Duration::from_secs(1)..=LONGEST).contains(time))
        .ok_or("write a time from 1s to 365days, such as 15m")
}
