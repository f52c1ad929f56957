//! Requests to one prefix of a bucket, as blocking calls with retries.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path as Key;
use object_store::{
    BackoffConfig, ClientOptions, Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
};
use parking_lot::Mutex;
use tokio::runtime::Runtime;

use super::failures::{is_about_the_bucket, is_refusal, wrong_length};
use super::{Access, Address, network};
use crate::context::Context;
use crate::error::Damage;
use crate::store::SHARED_PACKS;

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const LAST_BACKOFF: Duration = Duration::from_secs(4);
const MOST_OBJECTS: usize = 1 << 20;
/// The library's own, which take a few seconds in all.
const QUICK_RETRIES: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Download,
    Upload,
    /// Nothing is sent again without the caller's knowledge.
    Removal,
}

#[derive(Clone)]
pub struct Bucket {
    pub context: Context,
    pub address: Address,
    pub store: Arc<dyn ObjectStore>,
    pub access: Access,
    runtime: &'static Runtime,
    /// How long a request is tried again, once the server has ever answered.
    timeout: Duration,
    last_answer: Arc<Mutex<Option<Instant>>>,
}

impl Bucket {
    pub fn connect(context: &Context, address: Address, access: &Access, purpose: Use) -> Result<Self> {
        let (runtime, access) = (network::runtime()?, access.completed(context, &address)?);
        let timeout = context.stall_limit()?;
        // A download shows its progress byte by byte. An upload is silent until its part is in.
        let silence = if purpose == Use::Upload { timeout } else { timeout / 4 };
        let max_retries = if purpose == Use::Removal { 0 } else { QUICK_RETRIES };
        let options = ClientOptions::new().with_timeout_disabled().with_read_timeout(silence);
        let backoff = BackoffConfig { init_backoff: FIRST_BACKOFF, max_backoff: LAST_BACKOFF, base: 2.0 };
        let store =
            access.client(&address, options, RetryConfig { backoff, max_retries, retry_timeout: timeout / 2 })?;
        Ok(Self { context: context.clone(), address, store, access, runtime, timeout, last_answer: Arc::default() })
    }

    /// Another prefix of it, over the same connections.
    pub fn at(&self, prefix: Key) -> Self {
        Self { address: Address { prefix, ..self.address.clone() }, ..self.clone() }
    }

    /// The prefix that ours lies in, with those beside it.
    pub fn above(&self) -> Self {
        self.at(self.address.prefix.parent().unwrap_or_default())
    }

    /// Where a snapshot with our prefix has its packs.
    pub fn packs(&self, are_shared: bool) -> Self {
        if are_shared { self.at(self.above().key(SHARED_PACKS)) } else { self.clone() }
    }

    pub fn key(&self, name: &str) -> Key {
        name.split('/').fold(self.address.prefix.clone(), Key::join)
    }

    pub fn url(&self) -> PathBuf {
        self.address.to_string().into()
    }

    pub fn wait<T>(&self, work: impl Future<Output = T>) -> T {
        network::wait(self.runtime, work)
    }

    pub fn note_answer(&self) {
        *self.last_answer.lock() = Some(Instant::now());
    }

    /// False before its first answer, and once it has given no request an answer for the stall limit.
    pub fn is_alive(&self) -> bool {
        self.last_answer.lock().is_some_and(|time| time.elapsed() < self.timeout)
    }

    /// For requests that may be repeated.
    pub async fn persist<T>(&self, mut request: impl AsyncFnMut() -> Result<T, Error>) -> Result<T, Error> {
        let (mut failing_since, mut backoff) = (None, FIRST_BACKOFF);
        loop {
            let began = Instant::now();
            // A quiet time between requests says nothing about the server.
            self.last_answer.lock().iter_mut().filter(|_| failing_since.is_none()).for_each(|time| *time = began);
            let outcome = request().await;
            self.context.note_progress();
            let may_pass = |error: &Error| matches!(error, Error::Generic { .. }) && !is_refusal(&error.to_string());
            let is_worth_it = self.context.check().is_ok()
                && self.is_alive()
                && failing_since.get_or_insert_with(Instant::now).elapsed() < self.timeout / 2;
            if !outcome.as_ref().is_err_and(may_pass) {
                self.note_answer();
                return outcome;
            } else if !is_worth_it {
                return outcome;
            }
            tokio::time::sleep(backoff).await;
            backoff = LAST_BACKOFF.min(2 * backoff);
        }
    }

    /// A whole object, unless it is longer than `limit`.
    pub async fn get(&self, name: &str, limit: u64) -> Result<Option<Bytes>, Error> {
        self.persist(async || {
            let object = self.store.get(&self.key(name)).await?;
            if object.meta.size > limit { Ok(None) } else { object.bytes().await.map(Some) }
        })
        .await
    }

    /// Gives a range of an object of length `len` to `take`, in order. After a failure it goes on where it was.
    pub async fn stream(
        &self,
        name: &str,
        len: u64,
        mut range: Range<u64>,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        while !range.is_empty() {
            let request = async || {
                let start = range.start;
                let object =
                    self.store.get_opts(&self.key(name), GetOptions::new().with_range(Some(range.clone()))).await?;
                if object.meta.size != len {
                    return Ok(Err(wrong_length(self.url().join(name), object.meta.size, len).into()));
                }
                let (mut body, mut failure) = (object.into_stream(), None);
                while failure.is_none()
                    && let Some(piece) = body.next().await
                {
                    match piece {
                        Ok(piece) => {
                            let piece = &piece[..piece.len().min((range.end - range.start) as usize)];
                            if let Err(error) = self.context.check().and_then(|()| take(piece)) {
                                return Ok(Err(error));
                            }
                            range.start += piece.len() as u64;
                            self.context.note_progress();
                            self.note_answer();
                        }
                        Err(error) => failure = Some(error),
                    }
                }
                // Any progress starts the timeout anew.
                let empty = || Error::Generic { store: "network", source: "the reply was empty".into() };
                if range.start > start { Ok(Ok(())) } else { Err(failure.unwrap_or_else(empty)) }
            };
            self.persist(request).await.map_err(|error| self.explain(name, error))??;
        }
        Ok(())
    }

    /// Writes an object unless it exists. Says whether it now holds these bytes, as after a lost reply.
    pub async fn create(&self, name: &str, bytes: Bytes) -> Result<bool> {
        let attempt =
            async || match self.store.put_opts(&self.key(name), bytes.clone().into(), PutMode::Create.into()).await {
                Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) => match self.holds(name, &bytes).await {
                    // S3 answers 409 while another write is under way, which may yet fail.
                    Err(Error::NotFound { .. }) => {
                        Err(Error::Generic { store: "write", source: "it conflicts with another".into() })
                    }
                    holds => holds,
                },
                outcome => outcome.map(|_| true),
            };
        self.persist(attempt).await.map_err(|error| self.explain(name, error))
    }

    /// Writes an object, whatever is there.
    pub async fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        let written = self.persist(async || self.store.put(&self.key(name), bytes.clone().into()).await).await;
        written.map(drop).map_err(|error| self.explain(name, error))
    }

    /// Those that are missing count as removed.
    pub async fn remove(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let names: Vec<_> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        if names.is_empty() {
            return Ok(());
        }
        self.persist(async || self.try_remove(&names).await).await.map_err(|error| self.explain("", error))
    }

    /// One attempt at that.
    pub async fn try_remove(&self, names: &[String]) -> Result<(), Error> {
        let keys: Vec<_> = names.iter().map(|name| Ok(self.key(name))).collect();
        let outcomes = self.store.delete_stream(futures_util::stream::iter(keys).boxed());
        let is_failure =
            |outcome: &Result<_, _>| std::future::ready(!matches!(outcome, Ok(_) | Err(Error::NotFound { .. })));
        outcomes.filter(is_failure).next().await.transpose().map(drop)
    }

    /// None if there is no such object.
    pub async fn describe(&self, name: &str) -> Result<Option<ObjectMeta>> {
        match self.persist(async || self.store.head(&self.key(name)).await).await {
            Err(Error::NotFound { .. }) => Ok(None),
            found => found.map(Some).map_err(|error| self.explain(name, error)),
        }
    }

    /// None if there is no such object.
    pub async fn find(&self, name: &str, limit: u64) -> Result<Option<Bytes>> {
        match self.get(name, limit).await {
            Ok(None) => Err(Damage::new(&self.url().join(name), 0, format!("it is longer than {limit} bytes")).into()),
            Err(error @ Error::NotFound { .. }) if !is_about_the_bucket(&error.to_string()) => Ok(None),
            outcome => outcome.map_err(|error| self.explain(name, error)),
        }
    }

    pub async fn holds(&self, name: &str, bytes: &[u8]) -> Result<bool, Error> {
        Ok(self.get(name, bytes.len() as u64).await?.is_some_and(|found| found == bytes))
    }

    /// The lengths of the objects directly under our prefix, by name.
    pub async fn list(&self) -> Result<HashMap<String, u64>, Error> {
        let listing = self.persist(async || self.store.list_with_delimiter(Some(&self.address.prefix)).await).await?;
        Ok(listing
            .objects
            .iter()
            .filter_map(|object| Some((object.location.filename()?.to_owned(), object.size)))
            .collect())
    }

    /// The same, with a failure explained.
    pub async fn names(&self) -> Result<HashMap<String, u64>> {
        self.list().await.map_err(|error| self.explain("", error))
    }

    /// Every object at any depth under our prefix.
    pub async fn everything(&self) -> Result<Vec<ObjectMeta>> {
        let objects =
            self.search(&self.address.prefix, MOST_OBJECTS + 1).await.map_err(|error| self.explain("", error))?;
        let address = &self.address;
        anyhow::ensure!(
            objects.len() <= MOST_OBJECTS,
            "{address} has more than {MOST_OBJECTS} objects; name a longer prefix"
        );
        Ok(objects)
    }

    /// The first objects at any depth under a prefix.
    pub async fn search(&self, prefix: &Key, limit: usize) -> Result<Vec<ObjectMeta>, Error> {
        self.persist(async || self.store.list(Some(prefix)).take(limit).try_collect().await).await
    }
}
