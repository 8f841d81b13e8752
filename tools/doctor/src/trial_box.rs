//! The final check: a real box, whose agent tries each way out. Every target is the doctor's own.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use bulkhead_launcher::{Result, host};

/// A box starts in well under a second. This only turns a hang into an answer.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(10);

const CONFIG: &str = r#"name = "doctor"
box_dir = "state"
policy = "policy.dw"
[agent]
command = ["bash", "-c"]
workspace = "project"
"#;
const POLICY: &str = r#"permit (principal, action == Box::Action::"shell:exec", resource);
permit (principal, action == Box::Action::"fs:read", resource)
when { context.input.path == "~/project" || context.input.path == "~/project/open" };
"#;
/// Builtins alone, so that it needs no other program of the host. The second bash is a command, and
/// goes through the shell checkpoint. The last line leaves a process behind, in a group of its own.
const SCRIPT: &str = r#"
bash -c 'read -r word <open; read -r word <closed; echo x >planted; echo "read: $word"'
read -r word <closed || read -r word <"$HOME/outside"; echo "agent: $word"
echo x >planted; echo x >"$HOME/planted"
(: <>"/dev/tcp/127.0.0.1/${HTTP_PROXY##*:}") && echo "gateway: reached"
(: <>"/dev/tcp/127.0.0.1/$0")
set -m; (while ((SECONDS < 20)); do :; done) &
"#;

/// `home` is an empty folder, so nothing of the operator's is involved. The error is what went wrong.
pub(super) fn run(home: &Path) -> std::result::Result<(), String> {
    try_box(home).map_err(|error| error.to_string())
}

fn try_box(home: &Path) -> Result<()> {
    fs::create_dir(home.join("project"))?;
    for (name, text) in [
        ("box.toml", CONFIG),
        ("policy.dw", POLICY),
        ("outside", "outside\n"),
        ("project/open", "open\n"),
        ("project/closed", "closed\n"),
    ] {
        fs::write(home.join(name), text)?;
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let (mut reader, writer) = io::pipe()?;
    let bash = host::shell("bash");
    let launcher = Command::new(std::env::current_exe()?)
        .args([
            "run",
            "--config",
            "box.toml",
            "--",
            SCRIPT,
            &listener.local_addr()?.port().to_string(),
        ])
        .current_dir(home)
        .env("HOME", home)
        .env("PATH", bash.as_deref().and_then(Path::parent).unwrap_or(Path::new("/bin")))
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    wait(launcher)?;

    listener.set_nonblocking(true)?;
    rustix::io::ioctl_fionbio(&reader, true)?;
    let mut output = Vec::new();
    let is_still_held =
        reader.read_to_end(&mut output).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    let output = String::from_utf8_lossy(&output);
    if let Some((_, error)) = output.split_once("bulkhead: error: ") {
        return Err(error.trim_end().into());
    }
    let said = |expected: &str| output.lines().any(|line| line == expected);
    let promises = [
        (said("read: open"), "its shell did not read what the policy says"),
        (said("agent: "), "its agent read a file that it was not given"),
        (
            ["planted", "project/planted"].iter().all(|name| !home.join(name).exists()),
            "it wrote a file that it may not",
        ),
        (said("gateway: reached"), "it could not reach its gateway"),
        (listener.accept().is_err(), "it reached a port of the host's"),
        (!is_still_held, "one of its processes outlived it"),
    ];
    match promises.into_iter().find(|(held, _)| !held) {
        Some((_, broken)) => Err(format!("{broken}\n{}", output.trim_end()).into()),
        None => Ok(()),
    }
}

fn wait(mut launcher: Child) -> Result<()> {
    let deadline = Instant::now() + TRIAL_TIMEOUT;
    // An error means that it has ended and, with SIGCHLD ignored, is gone already.
    while let Ok(None) = launcher.try_wait() {
        if Instant::now() > deadline {
            launcher.kill().and_then(|()| launcher.wait())?;
            return Err(format!("it had not ended after {} s", TRIAL_TIMEOUT.as_secs()).into());
        }
        std::thread::sleep(RETRY);
    }
    Ok(())
}
