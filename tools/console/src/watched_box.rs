//! The box that the console shows. Everything except its log comes from running `bulkhead`
//! commands, so the page always agrees with the command line.

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use bulkhead_config::HostEnv;
use bulkhead_fleet::Result;
use bulkhead_preset::KnownBox;
use serde_json::{Value, json};

use crate::decisions::Decisions;

pub struct WatchedBox {
    pub decisions: Decisions,
    /// `None` for the project of the current folder.
    config: Option<PathBuf>,
    shared_dir: PathBuf,
    host_env: HostEnv,
    title: String,
}

impl WatchedBox {
    pub fn open(config: Option<&Path>) -> std::result::Result<Self, Box<dyn std::error::Error>> {
        let host_env = HostEnv::from_environment()?;
        let title = bulkhead_preset::shown(
            &config.map_or(host_env.cwd.clone(), |path| host_env.cwd.join(path)),
            &host_env,
        );
        let known = KnownBox::find(config, &host_env)?;
        Ok(Self {
            decisions: Decisions::follow(known.shared_dir.join(bulkhead_launcher::LOG_FOLDER))?,
            config: config.map(Into::into),
            shared_dir: known.shared_dir,
            host_env,
            title,
        })
    }

    pub async fn overview(&self) -> Value {
        let is_running = matches!(bulkhead_config::running_pid(&self.shared_dir), Ok(Some(_)))
            || KnownBox::find(self.config.as_deref(), &self.host_env)
                .is_ok_and(|it| !it.running().is_empty());
        let (status, questions) = if is_running {
            tokio::join!(self.json_lines(&["status"]), self.json_lines(&["approve"]))
        } else {
            (Ok(Vec::new()), Ok(Vec::new()))
        };
        let status_error =
            status.as_ref().err().or(questions.as_ref().err()).map(ToString::to_string);
        let services = status.ok().and_then(|status| status.first()?.get("services").cloned());
        json!({
            "title": self.title, "running": is_running, "status_error": status_error, "services": services.unwrap_or(json!([])),
            "questions": questions.unwrap_or_default(), "denials": self.decisions.denials(),
        })
    }

    pub async fn explain(&self, number: u64) -> Result<Value> {
        let decision =
            self.decisions.json_for_explain(number).ok_or("that decision is no longer kept")?;
        Ok(stdout_if_success(
            self.run_bulkhead(&["policy", "explain"], &["--decision", &decision]).await?,
        )?
        .into())
    }

    pub async fn policy(&self) -> Result<Value> {
        // The exit status is ignored: the command fails for a policy with errors, but still lists
        // them.
        let output = self.run_bulkhead(&["policy", "check"], &["--json"]).await?;
        let check: Value =
            serde_json::from_slice(&output.stdout).map_err(|_| error_text(&output))?;
        let file = check.get("file").and_then(Value::as_str).unwrap_or_default();
        let text = std::fs::read_to_string(file)?;
        Ok(json!({ "check": check, "text": text.trim_start_matches('\u{feff}') }))
    }

    pub async fn approve(&self, id: &str, answer: &str, wider: bool) -> Result<()> {
        let flag = match answer {
            "once" => None,
            "deny" => Some("--deny".into()),
            time => Some(format!("--for={time}")),
        };
        let flags = flag.as_deref().into_iter().chain(wider.then_some("--wider"));
        let args: Vec<_> = flags.chain(["--", id]).collect();
        stdout_if_success(self.run_bulkhead(&["approve"], &args).await?).map(drop)
    }

    /// Runs a `bulkhead` command with `--json`, and parses each line that it prints.
    pub async fn json_lines(&self, verb: &[&str]) -> Result<Vec<Value>> {
        stdout_if_success(self.run_bulkhead(verb, &["--json"]).await?)?
            .lines()
            .map(|line| Ok(serde_json::from_str(line)?))
            .collect()
    }

    async fn run_bulkhead(&self, verb: &[&str], args: &[&str]) -> Result<Output> {
        let mut command = Command::new(bulkhead_fleet::launcher()?);
        let which = self.config.iter().flat_map(|config| ["--config".as_ref(), config.as_os_str()]);
        command.args(verb).args(which).args(args).stdin(Stdio::null());
        Ok(tokio::task::spawn_blocking(move || command.output()).await??)
    }
}

fn stdout_if_success(output: Output) -> Result<String> {
    if output.status.success() {
        Ok(String::from_utf8_lossy(&output.stdout).into())
    } else {
        Err(error_text(&output).into())
    }
}

fn error_text(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("bulkhead: error: ").into()
}
