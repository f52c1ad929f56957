//! The threads that drive connections, and blocking on their work.

use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(crate::sys::cores().min(8)).thread_name("network").enable_all().build()
});

pub fn runtime() -> Result<&'static Runtime> {
    RUNTIME.as_ref().map_err(|error| anyhow!("cannot start threads: {error}"))
}

/// Runs on the calling thread, which may belong to another runtime.
pub fn wait<T>(runtime: &Runtime, work: impl Future<Output = T>) -> T {
    let _context = runtime.enter();
    futures_executor::block_on(tokio::task::coop::unconstrained(work))
}
