//! The box that the console shows. All but its log is had from `bulkhead`'s own verbs, so the page and they agree.

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use bulkhead_config::HostEnv;
use bulkhead_fleet::Result;
use bulkhead_preset::Project;
use serde_json::{Value, json};

use crate::decisions::Decisions;

pub struct Watched {
    pub decisions: Decisions,
    config: PathBuf,
    box_dir: PathBuf,
    title: String,
}

impl Watched {
    pub fn open(config: Option<&Path>) -> std::result::Result<Self, Box<dyn std::error::Error>> {
        let operator = HostEnv::from_environment()?;
        let title = bulkhead_preset::shown(
            &config.map_or(operator.cwd.clone(), |path| operator.cwd.join(path)),
            &operator,
        );
        let config =
            config.map_or_else(|| Project::current(&operator)?.config(), |path| Ok(path.into()))?;
        let box_dir = bulkhead_config::locate_box_dir(&config, &operator)?;
        Ok(Self {
            decisions: Decisions::follow(box_dir.join(bulkhead_launcher::LOG_FOLDER))?,
            config,
            box_dir,
            title,
        })
    }

    pub async fn overview(&self) -> Value {
        let is_running = matches!(bulkhead_config::running_pid(&self.box_dir), Ok(Some(_)));
        let (status, questions) = match is_running {
            true => tokio::join!(self.objects(&["status"]), self.objects(&["approve"])),
            false => (Ok(Vec::new()), Ok(Vec::new())),
        };
        let trouble = status.as_ref().err().or(questions.as_ref().err()).map(ToString::to_string);
        let services = status.ok().and_then(|status| status.first()?.get("services").cloned());
        json!({
            "title": self.title, "running": is_running, "trouble": trouble, "services": services.unwrap_or(json!([])),
            "questions": questions.unwrap_or_default(), "denials": self.decisions.denials(),
        })
    }

    pub async fn explain(&self, number: u64) -> Result<Value> {
        let decision = self.decisions.identify(number).ok_or("that decision is no longer kept")?;
        Ok(printed(self.ask(&["policy", "explain"], &["--decision", &decision]).await?)?.into())
    }

    pub async fn policy(&self) -> Result<Value> {
        // It fails for a policy with errors, and still lists them.
        let output = self.ask(&["policy", "check"], &["--json"]).await?;
        let check: Value =
            serde_json::from_slice(&output.stdout).map_err(|_| complaint(&output))?;
        let text = std::fs::read(check.get("file").and_then(Value::as_str).unwrap_or_default())?;
        Ok(
            json!({ "check": check, "text": String::from_utf8_lossy(&text).trim_start_matches('\u{feff}') }),
        )
    }

    pub async fn approve(&self, id: &str, answer: &str, wider: bool) -> Result<()> {
        let flag = match answer {
            "once" => None,
            "deny" => Some("--deny".into()),
            time => Some(format!("--for={time}")),
        };
        let flags = flag.as_deref().into_iter().chain(wider.then_some("--wider"));
        let args: Vec<_> = flags.chain(["--", id]).collect();
        printed(self.ask(&["approve"], &args).await?).map(drop)
    }

    /// The lines that the verb prints with `--json`.
    pub async fn objects(&self, verb: &[&str]) -> Result<Vec<Value>> {
        printed(self.ask(verb, &["--json"]).await?)?
            .lines()
            .map(|line| Ok(serde_json::from_str(line)?))
            .collect()
    }

    async fn ask(&self, verb: &[&str], args: &[&str]) -> Result<Output> {
        let mut command = Command::new(bulkhead_fleet::launcher()?);
        command.args(verb).arg("--config").arg(&self.config).args(args).stdin(Stdio::null());
        Ok(tokio::task::spawn_blocking(move || command.output()).await??)
    }
}

fn printed(output: Output) -> Result<String> {
    if output.status.success() {
        Ok(String::from_utf8_lossy(&output.stdout).into())
    } else {
        Err(complaint(&output).into())
    }
}

fn complaint(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("bulkhead: error: ").into()
}
