//! What the page asks for, once it has been let in. These routes are the page's own, and no contract.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_cli_args::{Boxes, Console};
use bulkhead_fleet::{Queue, Result, Runner, Task};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{OnceCell, Semaphore};

use crate::watched::Watched;

const PLAYED_AT_ONCE: usize = 2;
const PLAY_TIME: std::time::Duration = std::time::Duration::from_secs(60);
const MAX_RESULT_BYTES: usize = 16 << 20;

pub type Query = BTreeMap<String, String>;

pub struct Api {
    /// Empty while the folder has no box.
    watched: OnceCell<Watched>,
    queue: Option<Queue>,
    template: Option<PathBuf>,
    runner: OnceCell<Arc<Runner>>,
    plays: Arc<Semaphore>,
}

#[derive(Deserialize)]
struct Approval {
    id: String,
    /// `once`, `deny` or a time.
    answer: String,
    /// With a time: for all of the question's wider scope.
    #[serde(default)]
    wider: bool,
}

impl Api {
    pub fn new(Console { config, template, .. }: &Console, queue: Option<Queue>) -> Result<Self> {
        let watched = config.as_deref().map(|config| watch(Some(config))).transpose()?;
        let runner = template.as_ref().map(|path| runner(Some(path.clone()))).transpose()?;
        Ok(Self {
            watched: OnceCell::new_with(watched),
            queue,
            template: template.clone(),
            runner: OnceCell::new_with(runner),
            plays: Semaphore::new(PLAYED_AT_ONCE).into(),
        })
    }

    pub async fn answer(
        &self,
        method: &str,
        path: &str,
        query: &Query,
        body: &[u8],
    ) -> Result<Option<String>> {
        let watched = || self.watched.get_or_try_init(|| async { watch(None) });
        let answer = match (method, path) {
            ("GET", "/api/decisions") => watched().await?.decisions.page(query),
            ("GET", "/api/overview") => watched().await?.overview().await,
            ("GET", "/api/explanation") => {
                watched()
                    .await?
                    .explain(query.get("number").ok_or("it names no decision")?.parse()?)
                    .await?
            }
            ("GET", "/api/budgets") => {
                watched().await?.objects(&["policy", "budgets"]).await?.into()
            }
            ("GET", "/api/policy") => watched().await?.policy().await?,
            ("GET", "/api/fleet") => {
                serde_json::to_value(bulkhead_fleet::status(self.queue.as_ref()).await?)?
            }
            ("GET", "/api/template") => {
                let name = self.template.as_ref().map(bulkhead_proto::text::as_text);
                json!({ "name": name, "policy": self.runner().await?.policy_text() })
            }
            ("POST", "/api/approval") => {
                let Approval { id, answer, wider } = serde_json::from_slice(body)?;
                watched().await?.approve(&id, &answer, wider).await.map(|()| Value::Null)?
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
        let place = Arc::clone(&self.plays)
            .try_acquire_owned()
            .map_err(|_| "two boxes are running in the playground; wait for one")?;
        let outcome = match Task::read(1, task) {
            Ok(task) => {
                // The box runs on if the page goes away, so it must keep its place too.
                let run = Arc::clone(self.runner().await?).run(task);
                tokio::spawn(async move { (run.await, place).0 }).await?
            }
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

fn watch(config: Option<&Path>) -> Result<Watched> {
    Watched::open(config).map_err(|error| error.to_string().into())
}

fn runner(config: Option<PathBuf>) -> Result<Arc<Runner>> {
    Runner::new(&Boxes { config, jobs: None, timeout: Some(PLAY_TIME) })
}
