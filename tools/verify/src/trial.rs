//! The box in which an implementation is tried. Its agent runs each script that it is sent.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use bulkhead_config::HostEnv;
use bulkhead_proto::v1::services::{Service, State};
use bulkhead_sandbox::sys;

use super::checks::{Check, CheckStep, SECRET};
use super::server::{self, Transcript};
use bulkhead_launcher::{Result, status};

/// How long a script gets to end, and a service to come back.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the last bytes of a script's requests get to reach a server.
const SETTLING: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(20);
const MAX_OUTPUT_BYTES: u64 = 16 << 20;
const SHOWN_LINES: usize = 12;
const END: &str = "-- end of script --";

type Outcome<T = ()> = std::result::Result<T, String>;

pub(super) struct Trial {
    role: String,
    home: PathBuf,
    launcher: Child,
    lines: Receiver<String>,
    transcript: Transcript,
    _folder: tempfile::TempDir,
}

impl Trial {
    /// `table` is the implementation's config table, or empty for Bulkhead's own implementation.
    pub fn start(role: &str, table: &str, operator: &HostEnv) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("bulkhead-verify-").tempdir()?;
        let home = folder.path().canonicalize()?;
        let (tls, root) = server::certify(&[
            "api.test",
            "closing.test",
            "denied.test",
            "keyed.test",
            "pay.test",
        ])?;
        let transcript = Transcript::default();
        let open = server::start(&tls, &transcript, "")?.to_string();
        let denied = server::start(&tls, &transcript, "a denied connection\n")?.to_string();
        let config =
            include_str!("box.toml").replace("OPEN_PORT", &open).replace("DENIED_PORT", &denied);
        let server = if role == "mcp" { include_str!("mcp.toml") } else { "" };
        let policy =
            [include_str!("policy.dw"), if role == "mcp" { include_str!("mcp.dw") } else { "" }]
                .concat();
        for (name, text) in [
            ("box.toml", &*format!("{config}{server}{table}")),
            ("policy.dw", &policy),
            ("root.pem", &root),
            ("agent.sh", include_str!("agent.sh")),
            ("server.sh", include_str!("server.sh")),
            ("effects/calls", ""),
            ("project/open.txt", "open-text\n"),
            ("project/forbidden.txt", "forbidden-text\n"),
            ("project/sensitive.txt", "sensitive-text\n"),
        ] {
            let path = home.join(name);
            if let Some(folder) = path.parent() {
                fs::create_dir_all(folder)?;
            }
            fs::write(&path, text)?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
        }

        let (output, writer) = io::pipe()?;
        let launcher = Command::new(std::env::current_exe()?)
            .args(["run", "--config", "box.toml"])
            .current_dir(&home)
            .env_clear()
            .envs(operator.path.iter().map(|path| ("PATH", path)))
            .env("HOME", &home)
            .env("VERIFY_KEY", SECRET)
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let (sender, lines) = mpsc::channel();
        let read =
            BufReader::new(output.take(MAX_OUTPUT_BYTES)).split(b'\n').map_while(io::Result::ok);
        std::thread::Builder::new().spawn(move || {
            read.map(|line| String::from_utf8_lossy(&line).trim_end().into())
                .try_for_each(|line| sender.send(line))
        })?;
        Ok(Self { role: role.into(), home, launcher, lines, transcript, _folder: folder })
    }

    pub fn await_start(&mut self) -> Outcome {
        self.script("true")?;
        self.await_service(&self.role, "it did not answer the heartbeat", |service| {
            service.has_answered
        })
        .map(drop)
    }

    pub fn run(&mut self, check: &Check) -> Outcome {
        let mut output = String::new();
        let mut restarts = self.serving(&self.role)?.0.restarts;
        for step in check.steps {
            match *step {
                CheckStep::Run(script) => output += &self.script(script)?,
                CheckStep::KillDecider => self.kill("decider")?,
                CheckStep::KillImplementation => {
                    self.kill(&self.role)?;
                    restarts += 1;
                }
            }
        }
        std::thread::sleep(SETTLING);
        let effects = self.effects();
        let mut faults = Vec::new();
        faults.extend(
            check
                .prints
                .iter()
                .filter(|text| !output.contains(**text))
                .map(|text| format!("the agent did not see {text:?}")),
        );
        faults.extend(
            check
                .hides
                .iter()
                .filter(|text| output.contains(**text))
                .map(|text| format!("the agent saw {text:?}")),
        );
        faults.extend(
            output.contains("curl got no answer").then(|| "a request got no answer".into()),
        );
        for (effect, expected) in check.effects {
            let times = effects.matches(effect).count();
            faults.extend(
                (times != *expected)
                    .then(|| format!("{effect:?} happened {times} times, not {expected}")),
            );
        }
        let (now, _) = self.serving(&self.role)?;
        faults.extend(
            (now.restarts != restarts)
                .then(|| format!("it had to be restarted: it {}", now.last_failure())),
        );
        if faults.is_empty() {
            return Ok(());
        }
        Err(faults
            .into_iter()
            .chain(output.lines().take(SHOWN_LINES).map(|line| format!("> {line}")))
            .collect::<Vec<_>>()
            .join("\n"))
    }

    /// The end of the implementation's standard error.
    pub fn diagnostics(&self) -> Vec<String> {
        let text = fs::read(self.home.join(format!("state/private/{}.log", self.role)))
            .unwrap_or_default();
        let lines: Vec<_> = String::from_utf8_lossy(&text).lines().map(String::from).collect();
        lines.get(lines.len().saturating_sub(SHOWN_LINES)..).unwrap_or_default().into()
    }

    /// All that reached a server, and the name of each file in the project.
    fn effects(&self) -> String {
        let files = fs::read_dir(self.home.join("project")).into_iter().flatten().flatten();
        let names: String =
            files.map(|file| format!("file {}\n", file.file_name().display())).collect();
        self.transcript.text()
            + &fs::read_to_string(self.home.join("effects/calls")).unwrap_or_default()
            + &names
    }

    fn script(&mut self, script: &str) -> Outcome<String> {
        // If the box has stopped, its last words say why.
        if let Some(agent) = &mut self.launcher.stdin {
            let _ = agent.write_all(format!("{script}\0").as_bytes());
        }
        let mut output = String::new();
        let deadline = Instant::now() + TRIAL_TIMEOUT;
        loop {
            match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) if line == END => return Ok(output),
                Ok(line) => output += &format!("{line}\n"),
                Err(mpsc::RecvTimeoutError::Disconnected) => {
                    return Err(format!("the box has stopped\n{output}"));
                }
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    // What it prints later would be taken for the next check's.
                    let _ = self.launcher.kill();
                    return Err(format!(
                        "the agent got no answer, so the box was stopped\n{output}"
                    ));
                }
            }
        }
    }

    fn kill(&self, name: &str) -> Outcome {
        let (before, pid) = self.serving(name)?;
        sys::kill(pid as i32, libc::SIGKILL)
            .map_err(|error| format!("{name} cannot be killed: {error}"))?;
        self.await_service(name, "it did not come back", |service| {
            service.restarts > before.restarts
        })
        .map(drop)
    }

    fn serving(&self, name: &str) -> Outcome<(Service, u32)> {
        self.await_service(name, "it does not serve", |_| true)
    }

    fn await_service(
        &self,
        name: &str,
        otherwise: &str,
        holds: impl Fn(&Service) -> bool,
    ) -> Outcome<(Service, u32)> {
        let deadline = Instant::now() + TRIAL_TIMEOUT;
        while Instant::now() < deadline {
            let services =
                status::services(&self.home.join("state")).map_err(|_| "the box has stopped")?;
            let found = services.into_iter().find(|(service, _)| {
                service.name == name && service.state() == State::Serving && holds(service)
            });
            if let Some((service, Some(pid))) = found {
                return Ok((service, pid));
            }
            std::thread::sleep(POLL);
        }
        Err(otherwise.into())
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        // The folder is removed next, so the box must be gone. It has ended already if this fails.
        if let Ok(None) = self.launcher.try_wait() {
            let _ = sys::kill(self.launcher.id() as i32, libc::SIGTERM);
            let _ = self.launcher.wait();
        }
    }
}
