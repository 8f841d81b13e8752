//! What a box needs from the machine, found before anything is created.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_config::Engine;
use bulkhead_sandbox::Backend;
use bulkhead_service_spec::Service;

use crate::{Result, test_switch};

const ALIAS: &str = "bulkhead-alias";
const ASK: &str = "bulkhead-ask";
const CREDENTIAL: &str = "bulkhead-credential";
const INTERPRETER: &str = "bulkhead-interpreter";
const CHANGE_TOOLS: &str = "bulkhead-changes";
const POLICY_TOOLS: &str = "bulkhead-policy";
const TRACE_LEVELS: [&str; 5] = ["error", "warn", "info", "debug", "trace"];
/// Only system folders: a box must not be able to supply its own shell.
const SHELL_FOLDERS: [&str; 4] =
    ["/bin", "/usr/bin", "/usr/local/bin", "/run/current-system/sw/bin"];

pub(crate) struct Host {
    pub backend: Backend,
    pub engine: Engine,
    /// This program. The others lie beside it.
    launcher: PathBuf,
    /// Canonical.
    pub bash: PathBuf,
    pub zsh: Option<PathBuf>,
    pub python: Option<PathBuf>,
    pub trace_level: String,
    /// For trying out a rule with a window.
    pub clock_ahead: Duration,
    pub boot_id: String,
    pub use_nftables: bool,
}

impl Host {
    pub fn inspect(engine: Engine) -> Result<Self> {
        let host = Self::with(backend(engine)?, engine)?;
        if engine == Engine::Native && host.backend.is_in_place() {
            return Err("the native engine needs Linux and its namespaces\n  fix: set `shell.engine = \"portable\"`".into());
        }
        if engine == Engine::Portable && !host.interpreter().is_file() {
            return Err(format!(
                "the portable engine needs {}, which is missing\n  fix: install Bulkhead with `make install FEATURES=portable`, or from the archive",
                host.interpreter().display()
            )
            .into());
        }
        Ok(host)
    }

    /// This machine, as if it had this back end.
    pub fn with(backend: Backend, engine: Engine) -> Result<Self> {
        let host = Self {
            backend,
            engine,
            launcher: std::env::current_exe()?.canonicalize()?,
            bash: shell("bash")
                .ok_or("bash is not installed\n  fix: install the `bash` package")?,
            zsh: shell("zsh"),
            python: shell("python3"),
            trace_level: trace_level()?,
            clock_ahead: clock_ahead()?,
            boot_id: boot_id(),
            use_nftables: test_switch::read(test_switch::NO_NFTABLES).is_none(),
        };
        match binaries_beside(&host.launcher).find(|binary| !binary.is_file()) {
            Some(missing) => Err(format!(
                "{} is missing\n  fix: keep all of Bulkhead's programs in one folder, as the \
                 archive and `cargo install` do",
                missing.display()
            )
            .into()),
            None => Ok(host),
        }
    }

    pub fn alias(&self) -> PathBuf {
        self.launcher.with_file_name(ALIAS)
    }

    pub fn credential_program(&self) -> PathBuf {
        self.launcher.with_file_name(CREDENTIAL)
    }

    pub fn interpreter(&self) -> PathBuf {
        self.launcher.with_file_name(INTERPRETER)
    }

    pub fn is_portable(&self) -> bool {
        self.engine == Engine::Portable
    }

    pub fn service(&self, service: Service) -> PathBuf {
        self.launcher.with_file_name(service.program)
    }

    pub fn binaries(&self) -> impl Iterator<Item = PathBuf> + use<> {
        binaries_beside(&self.launcher).chain([self.interpreter()]).chain(
            [ASK, CHANGE_TOOLS, CREDENTIAL, POLICY_TOOLS, "bulkhead-console", "bulkhead-fleet"]
                .map(|name| self.launcher.with_file_name(name)),
        )
    }
}

/// The programs that every box needs, the launcher first.
pub fn binaries_beside(launcher: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let names = [ALIAS].into_iter().chain(Service::ALL.iter().map(|service| service.program));
    let others: Vec<_> = names.map(|name| launcher.with_file_name(name)).collect();
    [launcher.into()].into_iter().chain(others)
}

/// Has the program `bulkhead-<name>` carry out this command line. Returns only if that cannot be run.
pub(crate) fn hand_over(name: &str) -> Result<std::process::ExitCode> {
    use std::os::unix::process::CommandExt;
    let program =
        std::env::current_exe()?.canonicalize()?.with_file_name(format!("bulkhead-{name}"));
    let error = std::process::Command::new(&program).args(std::env::args_os().skip(1)).exec();
    let fix = "keep all of Bulkhead's programs in one folder";
    Err(format!("cannot run {}: {error}\n  fix: {fix}", program.display()).into())
}

pub fn shell(name: &str) -> Option<PathBuf> {
    SHELL_FOLDERS.iter().find_map(|folder| Path::new(folder).join(name).canonicalize().ok())
}

#[cfg(target_os = "linux")]
fn backend(engine: Engine) -> Result<Backend> {
    // The call is made so that the outer box tells its user of the refusal.
    if Path::new(bulkhead_alias::ALIAS_PATH).exists()
        && nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWUSER).is_err()
    {
        return Err("this is inside a box, where no other can start\n  fix: run the command as it is, since it is confined already".into());
    }
    let landlock = bulkhead_sandbox::LandlockAbi::detect(landlock_cap()?)?;
    if engine == Engine::Native {
        bulkhead_sandbox::linux::Enclosure::check_tracing()?;
        bulkhead_sandbox::linux::Enclosure::check_fuse()?;
    }
    match test_switch::read(test_switch::NO_NAMESPACES) {
        None => Ok(Backend::Namespaces(landlock)),
        Some(_) if landlock.guards_sockets() => Ok(Backend::Landlock(landlock)),
        Some(_) => Err("BULKHEAD_NO_NAMESPACES needs Landlock ABI 9\n  fix: unset it".into()),
    }
}

#[cfg(target_os = "macos")]
fn backend(_: Engine) -> Result<Backend> {
    Ok(Backend::Seatbelt)
}

#[cfg(target_os = "linux")]
pub fn landlock_cap() -> Result<Option<u32>> {
    let Some(text) = test_switch::read(test_switch::LANDLOCK_ABI) else { return Ok(None) };
    let refusal =
        |_| format!("BULKHEAD_LANDLOCK_ABI is {text:?}\n  fix: set it to a number, or unset it");
    Ok(Some(text.parse().map_err(refusal)?))
}

/// Tells this boot from any other. Only Linux is asked.
pub(crate) fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

pub(crate) fn clock_ahead() -> Result<Duration> {
    const LONGEST: Duration = Duration::from_secs(366 * 24 * 60 * 60);
    let Some(text) = test_switch::read(test_switch::CLOCK_AHEAD) else { return Ok(Duration::ZERO) };
    let ahead = humantime::parse_duration(&text).ok().filter(|ahead| *ahead <= LONGEST);
    Ok(ahead.ok_or(format!(
        "BULKHEAD_CLOCK_AHEAD is {text:?}\n  fix: set it to a time such as 15m, up to a year"
    ))?)
}

fn trace_level() -> Result<String> {
    match std::env::var("BULKHEAD_LOG") {
        Ok(level) if TRACE_LEVELS.contains(&level.as_str()) => Ok(level),
        Ok(level) => {
            let levels = TRACE_LEVELS.join(", ");
            Err(format!("BULKHEAD_LOG is {level:?}\n  fix: set it to one of {levels}").into())
        }
        Err(_) => Ok("warn".into()),
    }
}
