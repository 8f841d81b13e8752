//! Runs one task in a box that has never run before.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bulkhead_cli_args::Boxes;

use crate::Result;
use crate::child::{self, Child};
use crate::outcome::{BAD_TASK, BOX_FAILED, Outcome, StepResult, TIMED_OUT};
use crate::scratch::Scratch;
use crate::task::{self, Task};
use crate::template::Template;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const READY: &str = "bulkhead-fleet-ready";

pub struct Runner {
    template: Template,
    has_agent: bool,
    launcher: PathBuf,
    timeout: Duration,
    is_cancelled: AtomicBool,
    scratch: Scratch,
    pub(crate) jobs: usize,
}

/// One task's progress.
struct Attempt<'a> {
    runner: &'a Runner,
    home: &'a Path,
    deadline: Instant,
    outcome: &'a mut Outcome,
}

/// An exit code and its cause.
struct Failure(i32, String);

impl Runner {
    /// Starts one box, so that a template or a host that cannot work fails here and not in every task.
    pub fn new(Boxes { config, jobs, timeout }: &Boxes) -> Result<Arc<Self>> {
        let scratch = Scratch::create().map_err(|error| {
            format!("cannot make a temporary folder: {error}\n  fix: set TMPDIR")
        })?;
        let template = match config {
            Some(config) => Template::read(config)?,
            None => {
                let demo = scratch.new_home()?;
                bulkhead_demo::lay_out(&demo.0)?;
                Template::read(&demo.0.join("box.toml"))?
            }
        };
        let copy = scratch.new_home()?;
        template.lay_out(&copy.0)?;
        Template::check_copy(&copy.0.join(&template.config))?;
        let runner = Self {
            template,
            has_agent: config.is_some(),
            launcher: child::launcher()?,
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            is_cancelled: false.into(),
            scratch,
            jobs: jobs.map_or_else(
                || 2 * std::thread::available_parallelism().map_or(1, usize::from),
                usize::from,
            ),
        };
        runner.run_trial_box().map(|()| runner.into())
    }

    /// Fails if not even a task with no steps can run here.
    pub(crate) fn run_trial_box(&self) -> Result<()> {
        let trial = Task::read(0, br#"{"steps": []}"#)
            .map_or_else(|refusal| *refusal, |task| self.run_blocking(&task, DEFAULT_TIMEOUT));
        trial.error.map_or(Ok(()), |error| Err(error.into()))
    }

    pub fn policy_text(&self) -> &str {
        &self.template.policy_text
    }

    pub(crate) fn digest(&self) -> String {
        self.template.digest()
    }

    pub async fn run(self: Arc<Self>, task: Task) -> Outcome {
        let lost = Outcome::new(task.id(), task.line);
        let outcome =
            tokio::task::spawn_blocking(move || self.run_blocking(&task, self.timeout)).await;
        outcome.unwrap_or_else(|error| lost.failed(BOX_FAILED, &error.to_string()))
    }

    /// Stops every box. The results of the tasks that were running must be discarded.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    fn run_blocking(&self, task: &Task, timeout: Duration) -> Outcome {
        let mut outcome = Outcome::new(task.id(), task.line);
        let start = Instant::now();
        let ended = self.scratch.new_home().map_err(Failure::from).and_then(|home| {
            Attempt {
                runner: self,
                home: &home.0,
                deadline: start + timeout,
                outcome: &mut outcome,
            }
            .run(task)
        });
        outcome.box_ms = start.elapsed().as_millis();
        match ended {
            Ok(exit_code) => {
                outcome.exit_code = exit_code;
                outcome
            }
            Err(Failure(exit_code, cause)) => outcome.failed(exit_code, &cause),
        }
    }
}

impl Attempt<'_> {
    fn run(&mut self, task: &Task) -> std::result::Result<i32, Failure> {
        let template = &self.runner.template;
        let bad = |cause: String| Failure(BAD_TASK, format!("line {}: {cause}", task.line));
        template.lay_out(self.home)?;
        for (name, text) in &task.files {
            template
                .add_file(self.home, name, text)
                .map_err(|error| bad(format!("cannot write {name:?}: {error}")))?;
        }
        let ended = match &task.prompt {
            Some(_) if !self.runner.has_agent => Err(bad(
                "a prompt needs an agent; pass --config with a template that has one".into(),
            )),
            Some(prompt) => self.prompt(prompt),
            None => self.steps(task.steps.as_deref().unwrap_or_default()),
        };
        let logged = self.read_log();
        ended.and_then(|exit_code| {
            logged.map(|()| exit_code).map_err(|error| self.box_failure(&error.to_string()))
        })
    }

    fn prompt(&mut self, prompt: &str) -> std::result::Result<i32, Failure> {
        let mut command =
            self.bulkhead(&["fleet", "leash", &std::process::id().to_string(), "--", "run"]);
        // A prompt that starts with `-` gets a space before it, or the agent would take it for an
        // option.
        command.arg("--").arg(if prompt.starts_with('-') {
            format!(" {prompt}")
        } else {
            prompt.into()
        });
        let status = self.step("prompt", prompt, command)?;
        // An agent may exit with 124 or 125 too. Bulkhead's own failure is recognised by its error
        // line, or is assumed if the output was truncated.
        let cause = self.outcome.steps.last().and_then(|step| {
            let line = step.output.rsplit_once("bulkhead: error: ").map(|(_, cause)| cause);
            line.or(step.truncated.then_some("it ended early"))
        });
        match (status, cause) {
            (BOX_FAILED, Some(cause)) => Err(self.box_failure(cause)),
            (TIMED_OUT, Some(cause)) => Err(Failure(TIMED_OUT, cause.trim().into())),
            _ => Ok(status),
        }
    }

    /// Runs the steps in one box. A shell that waits on its input keeps the box open, and each
    /// step joins it. That shell ends when its input closes, so the box cannot outlive this
    /// process.
    fn steps(&mut self, steps: &[String]) -> std::result::Result<i32, Failure> {
        let mut command = self.bulkhead(&["shell"]);
        command.args(["-c", &format!("echo {READY}; read -r _; true")]).stdin(Stdio::piped());
        let mut holder = Child::start(command)?;
        let is_ready =
            |output: &[u8]| output.windows(READY.len()).any(|part| part == READY.as_bytes());
        if holder.wait(|output| !is_ready(output) && self.should_continue())?.is_some() {
            return Err(self.box_failure(&holder.output()));
        }
        let ran = steps.iter().try_for_each(|step| {
            // If the box has stopped, this step would start a new one.
            if holder.has_ended() {
                return Err(self.box_failure("it stopped before the last step"));
            }
            let line = task::command(step).unwrap_or_default();
            let mut command = self.bulkhead(&["shell"]);
            command.args(["-c", &line]);
            self.step(step, &line, command).map(drop)
        });
        match (holder.stop()?, ran) {
            (Some(0), ran) | (_, ran @ Err(Failure(TIMED_OUT, _))) => ran.map(|()| 0),
            (status, _) => {
                let output = holder.output();
                let status = status.unwrap_or(BOX_FAILED);
                let said = output.split_once(READY).map_or(&*output, |(_, later)| later);
                Err(self
                    .box_failure(&format!("it ended with the status {status}\n{}", said.trim())))
            }
        }
    }

    fn step(
        &mut self,
        step: &str,
        line: &str,
        command: Command,
    ) -> std::result::Result<i32, Failure> {
        let start = Instant::now();
        let mut child = Child::start(command)?;
        let status = child.wait(|_| self.should_continue())?;
        if status.is_none() {
            child.stop()?;
        }
        self.outcome.steps.push(StepResult {
            step: step.into(),
            command: line.into(),
            status: status.unwrap_or(TIMED_OUT),
            output: child.output(),
            truncated: child.is_truncated,
            ms: start.elapsed().as_millis(),
        });
        let time = humantime::format_duration(self.runner.timeout);
        status
            .ok_or_else(|| Failure(TIMED_OUT, format!("it took longer than {time}; see --timeout")))
    }

    fn read_log(&mut self) -> Result<()> {
        for decision in
            bulkhead_log_reader::decisions(&self.runner.template.log_folder(self.home)?)?
        {
            self.outcome.add(decision?);
        }
        Ok(())
    }

    fn should_continue(&self) -> bool {
        Instant::now() < self.deadline && !self.runner.is_cancelled.load(Relaxed)
    }

    /// Returns a `bulkhead` command whose home is this task's copy of the template. So a policy
    /// can name its project as `~/project`, and the real home is not involved.
    fn bulkhead(&self, verb: &[&str]) -> Command {
        let mut command = Command::new(&self.runner.launcher);
        command
            .args(verb)
            .arg("--config")
            .arg(&self.runner.template.config)
            .current_dir(self.home)
            .stdin(Stdio::null());
        command.env("HOME", self.home).env_remove("XDG_STATE_HOME").env_remove("XDG_CONFIG_HOME");
        command
    }

    fn box_failure(&self, cause: &str) -> Failure {
        let cause = cause
            .trim()
            .replace("bulkhead: error: ", "")
            .replace(&*self.home.to_string_lossy(), "~");
        Failure(BOX_FAILED, format!("the box failed: {cause}"))
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self(BOX_FAILED, format!("the box could not be run: {error}"))
    }
}
