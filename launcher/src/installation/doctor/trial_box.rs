//! The last word: a real box, in which one file can be read and another cannot.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::facts::Facts;
use crate::Result;

/// A box starts in well under a second. This only turns a hang into an answer.
const PATIENCE: Duration = Duration::from_secs(30);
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
/// goes through the shell checkpoint.
const SCRIPT: &str = r#"bash -c 'read -r word <open; read -r word <closed; echo "read: $word"'"#;
const EXPECTED: &str = "read: open";

/// `home` is an empty folder, so nothing of the operator's is involved.
pub(super) fn run(facts: &Facts, home: &Path) -> Result<()> {
    fs::create_dir(home.join("project"))?;
    for (name, text) in [
        ("box.toml", CONFIG),
        ("policy.dw", POLICY),
        ("project/open", "open\n"),
        ("project/closed", "closed\n"),
    ] {
        fs::write(home.join(name), text)?;
    }
    let output = File::create(home.join("output"))?;
    let shells = facts.bash.as_deref().and_then(Path::parent).unwrap_or(Path::new("/bin"));
    let launcher = Command::new(&facts.launcher)
        .args(["run", "--config", "box.toml", "--", SCRIPT])
        .current_dir(home)
        .env("HOME", home)
        .env("PATH", shells)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output)
        .spawn()?;
    wait(launcher)?;

    let output = fs::read(home.join("output"))?;
    let output = String::from_utf8_lossy(&output);
    if output.lines().any(|line| line == EXPECTED) {
        return Ok(());
    }
    Err(match output.split_once("bulkhead: error: ") {
        Some((_, error)) => error.trim_end().into(),
        None => format!("it did not do what its policy says\n{}", output.trim_end()).into(),
    })
}

fn wait(mut launcher: Child) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    // An error means that it has ended and, with SIGCHLD ignored, is gone already.
    while let Ok(None) = launcher.try_wait() {
        if Instant::now() > deadline {
            launcher.kill().and_then(|()| launcher.wait())?;
            return Err(format!("it had not ended after {} s", PATIENCE.as_secs()).into());
        }
        std::thread::sleep(RETRY);
    }
    Ok(())
}
