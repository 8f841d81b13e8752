//! The JSON routes that the page calls, after its token has been checked. They are private to the
//! page, and are not a stable interface.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_cli_args::{Boxes, Console};
use bulkhead_fleet::{Queue, Result, Runner, Task};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{OnceCell, Semaphore};

use crate::decisions::Query;
use crate::watched_box::WatchedBox;

const MAX_PLAYGROUND_BOXES: usize = 2;
const PLAYGROUND_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);
const MAX_RESULT_BYTES: usize = 16 << 20;

pub struct Api {
    /// The box that is shown. It is unset until a box has run in the current folder.
    watched_box: OnceCell<WatchedBox>,
    queue: Option<Queue>,
    template: Option<PathBuf>,
    runner: OnceCell<Arc<Runner>>,
    playground_slots: Arc<Semaphore>,
}

#[derive(Deserialize)]
struct Approval {
    id: String,
    /// `once`, `deny` or a time.
    answer: String,
    /// With a time, whether the approval covers the question's wider scope.
    #[serde(default)]
    wider: bool,
}

impl Api {
    pub fn new(Console { config, template, .. }: &Console, queue: Option<Queue>) -> Result<Self> {
        let watched_box = config.as_deref().map(|config| open_box(Some(config))).transpose()?;
        let runner = template.as_ref().map(|path| new_runner(Some(path.clone()))).transpose()?;
        Ok(Self {
            watched_box: OnceCell::new_with(watched_box),
            queue,
            template: template.clone(),
            runner: OnceCell::new_with(runner),
            playground_slots: Semaphore::new(MAX_PLAYGROUND_BOXES).into(),
        })
    }

    /// Returns the reply's JSON, or `None` if there is no such route.
    pub async fn answer(
        &self,
        method: &str,
        path: &str,
        query: &Query,
        body: &[u8],
    ) -> Result<Option<String>> {
        let watched_box = || self.watched_box.get_or_try_init(|| async { open_box(None) });
        let answer = match (method, path) {
            ("GET", "/api/decisions") => watched_box().await?.decisions.page(query),
            ("GET", "/api/overview") => watched_box().await?.overview().await,
            ("GET", "/api/explanation") => {
                watched_box()
                    .await?
                    .explain(query.get("number").ok_or("it names no decision")?.parse()?)
                    .await?
            }
            ("GET", "/api/budgets") => {
                watched_box().await?.json_lines(&["policy", "budgets"]).await?.into()
            }
            ("GET", "/api/policy") => watched_box().await?.policy().await?,
            ("GET", "/api/fleet") => {
                serde_json::to_value(bulkhead_fleet::status(self.queue.as_ref()).await?)?
            }
            ("GET", "/api/template") => {
                let name = self.template.as_ref().map(bulkhead_proto::text::as_text);
                json!({ "name": name, "policy": self.runner().await?.policy_text() })
            }
            ("POST", "/api/approval") => {
                let Approval { id, answer, wider } = serde_json::from_slice(body)?;
                watched_box().await?.approve(&id, &answer, wider).await.map(|()| Value::Null)?
            }
            ("POST", "/api/playground") => return self.run_in_playground(body).await.map(Some),
            _ => return Ok(None),
        };
        Ok(Some(answer.to_string()))
    }

    pub fn stop(&self) {
        if let Some(runner) = self.runner.get() {
            runner.cancel();
        }
    }

    async fn run_in_playground(&self, task: &[u8]) -> Result<String> {
        let slot = Arc::clone(&self.playground_slots)
            .try_acquire_owned()
            .map_err(|_| "two boxes are running in the playground; wait for one")?;
        let outcome = match Task::read(1, task) {
            Ok(task) => {
                // The box keeps running if the page disconnects, so the spawned task holds the semaphore's
                // permit.
                let run = Arc::clone(self.runner().await?).run(task);
                tokio::spawn(async move {
                    let outcome = run.await;
                    drop(slot);
                    outcome
                })
                .await?
            }
            Err(refusal) => *refusal,
        };
        Ok(outcome.into_line(MAX_RESULT_BYTES))
    }

    async fn runner(&self) -> Result<&Arc<Runner>> {
        self.runner
            .get_or_try_init(|| async { tokio::task::spawn_blocking(|| new_runner(None)).await? })
            .await
    }
}

fn open_box(config: Option<&Path>) -> Result<WatchedBox> {
    WatchedBox::open(config).map_err(|error| error.to_string().into())
}

fn new_runner(config: Option<PathBuf>) -> Result<Arc<Runner>> {
    Runner::new(&Boxes { config, jobs: None, timeout: Some(PLAYGROUND_TIMEOUT) })
}
