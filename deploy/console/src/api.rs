//! What the page asks for, once it has been let in. These routes are the page's own, and no contract.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bulkhead_fleet::{Queue, Result, Runner, Task};
use bulkhead_verbs::{Boxes, Console};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{OnceCell, Semaphore};

use crate::watched::Watched;

const PLAYED_AT_ONCE: usize = 2;
const PLAY_TIME: std::time::Duration = std::time::Duration::from_secs(60);
const MAX_RESULT_BYTES: usize = 16 << 20;

pub type Query = BTreeMap<String, String>;

pub struct Api {
    /// Why there is none, in a folder that has no box.
    watched: std::result::Result<Watched, String>,
    queue: Option<Queue>,
    template: Option<PathBuf>,
    runner: OnceCell<Arc<Runner>>,
    plays: Semaphore,
}

#[derive(Deserialize)]
struct Approval {
    id: String,
    /// `once`, `deny` or a time.
    answer: String,
}

impl Api {
    pub fn new(Console { config, template, .. }: &Console, queue: Option<Queue>) -> Result<Self> {
        let watched = match Watched::open(config.as_deref()) {
            Err(error) if config.is_some() => return Err(error.to_string().into()),
            watched => watched.map_err(|error| error.to_string()),
        };
        let runner = template.as_ref().map(|path| runner(Some(path.clone()))).transpose()?;
        Ok(Self {
            watched,
            queue,
            template: template.clone(),
            runner: OnceCell::new_with(runner),
            plays: Semaphore::new(PLAYED_AT_ONCE),
        })
    }

    pub async fn answer(
        &self,
        method: &str,
        path: &str,
        query: &Query,
        body: &[u8],
    ) -> Result<Option<String>> {
        let watched = || self.watched.as_ref().map_err(String::clone);
        let answer = match (method, path) {
            ("GET", "/api/decisions") => watched()?.decisions.page(query),
            ("GET", "/api/overview") => watched()?.overview().await,
            ("GET", "/api/explanation") => {
                watched()?
                    .explain(query.get("number").ok_or("it names no decision")?.parse()?)
                    .await?
            }
            ("GET", "/api/budgets") => watched()?.objects(&["policy", "budgets"]).await?.into(),
            ("GET", "/api/policy") => watched()?.policy().await?,
            ("GET", "/api/fleet") => {
                serde_json::to_value(bulkhead_fleet::status(self.queue.as_ref()).await?)?
            }
            ("GET", "/api/template") => {
                let name = self.template.as_ref().map(bulkhead_wire::text::lossy);
                json!({ "name": name, "policy": self.runner().await?.policy_text() })
            }
            ("POST", "/api/approval") => {
                let Approval { id, answer } = serde_json::from_slice(body)?;
                watched()?.approve(&id, &answer).await.map(|()| Value::Null)?
            }
            ("POST", "/api/playground") => return self.play(body).await.map(Some),
            _ => return Ok(None),
        };
        Ok(Some(answer.to_string()))
    }

    pub fn stop(&self) {
        self.runner.get().inspect(|runner| runner.cancel());
    }

    async fn play(&self, task: &[u8]) -> Result<String> {
        let _place = self
            .plays
            .try_acquire()
            .map_err(|_| "two boxes are running in the playground; wait for one")?;
        let outcome = match Task::read(1, task) {
            Ok(task) => Arc::clone(self.runner().await?).run(task).await,
            Err(refusal) => *refusal,
        };
        Ok(outcome.into_line(MAX_RESULT_BYTES))
    }

    async fn runner(&self) -> Result<&Arc<Runner>> {
        self.runner
            .get_or_try_init(|| async { tokio::task::spawn_blocking(|| runner(None)).await? })
            .await
    }
}

fn runner(config: Option<PathBuf>) -> Result<Arc<Runner>> {
    Runner::new(&Boxes { config, jobs: None, timeout: Some(PLAY_TIME) })
}
