//! Runs blocking calls off the network thread.

use std::io;
use std::sync::Arc;

use tokio::sync::Semaphore;

/// A share of the blocking threads, so that slow name lookups cannot hold up decisions.
#[derive(Clone)]
pub struct BlockingPool {
    threads: Arc<Semaphore>,
}

impl BlockingPool {
    pub fn new(threads: usize) -> Self {
        Self { threads: Arc::new(Semaphore::new(threads)) }
    }

    /// A call that has begun keeps its thread even if its caller gives up.
    pub async fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let slot = Arc::clone(&self.threads).acquire_owned().await.map_err(io::Error::other)?;
        let task = tokio::task::spawn_blocking(move || {
            let _slot = slot;
            call()
        });
        Ok(task.await?)
    }
}
