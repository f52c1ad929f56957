//! Restoring: giving runsc a bundle like the one that was saved, and a gofer to read from.

mod additions;
mod checks;
mod compatibility;
pub mod connections;
mod explained;
mod gofers;
mod limits;
pub mod server;
pub mod watcher;

use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

use crate::context::events;
use crate::context::meter::Counter;
use crate::error::{ErrorKind, Fallback};
use crate::gofer::Kind;
use crate::gpu::bundle::{self, Bundle};
use crate::gpu::hand_over::{self, messages};
use crate::gpu::{fallbacks as gpu_fallbacks, loading, record};
use crate::host::{Lease, Role, huge_pages};
use crate::operation::helper::Helper;
use crate::operation::keeper::{self, Task};
use crate::remote::{self, Access, CacheSettings};
use crate::runsc::flags::Flags;
use crate::runsc::record::Record;
use crate::runsc::sandbox_settings::INODES_FLAG;
use crate::runsc::spec::Spec;
use crate::runsc::wrapper::Streams;
use crate::runsc::{Runsc, State, Status, gofer_options, stock_image};
use crate::store::MANIFEST_FILE;
pub use checks::check_fit;
use checks::{Checked, check_and_add};
pub use compatibility::gpu_buffer_bytes;
use connections::Plan;
pub use explained::{run_or_explain, run_to_the_end, run_with_complaint};
pub use gofers::{Gofers, hear_reports};
use server::LoadRequest;

const START_POLL: Duration = Duration::from_millis(20);

pub struct Request {
    pub id: String,
    /// Or a URL.
    pub directory: PathBuf,
    pub cache: Option<CacheSettings>,
    /// Whether a detached restore waits for the GPU and the last page, so as to report on them.
    pub wait: bool,
    /// runsc's own flags.
    pub flags: Flags,
    pub streams: Streams,
}

impl Request {
    /// For a new container, from a directory, and to its last page.
    pub fn detached(id: String, directory: PathBuf, bundle: &std::path::Path, streams: Streams) -> Self {
        let flags = Flags::default().with("bundle", bundle).with("detach", "true");
        Self { id, directory, cache: None, wait: true, flags, streams }
    }
}

fn require_unstarted(State { id, status, .. }: &State) -> Result<()> {
    let exists = || format!("the container {id:?} exists and is {status}; delete it or choose another id");
    if *status == Status::Created { Ok(()) } else { Err(ErrorKind::Exists.error(exists())) }
}

/// Whether everything is to be loaded before anything runs.
pub fn loads_first(flags: &Flags) -> bool {
    flags.value("background").is_some() && !flags.is_set("background")
}

/// What a restore has done. It serializes to the report of `runsnap restore --json`, which has more.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct RestoreReport {
    /// The snapshot's directory or URL.
    pub snapshot: PathBuf,
    /// The new container's id.
    pub container: String,
    /// From the start until the call returned.
    pub seconds: f64,
    pub(crate) gpu: Vec<record::Process>,
    /// What it had to do without.
    pub fallbacks: Vec<Fallback>,
    /// runsc's: for an attached restore, the container's own.
    #[serde(skip)]
    pub(crate) status: ExitStatus,
    #[serde(skip)]
    pub(crate) loaded_bytes: u64,
    /// What runsc has said, if it has failed and that was asked for.
    #[serde(skip)]
    pub(crate) complaint: String,
}

/// The container that is restored into.
struct Target {
    id: String,
    /// runsc also restores into a container that `create` has made, and then ignores --bundle.
    existing: Option<State>,
    bundle: PathBuf,
    /// What is wrong with it is mostly for runsc to say.
    spec: Result<Spec>,
    loads_first: bool,
}

/// An attached restore may end much later than it knows of a fallback, so `on_fallback` hears of each at once.
pub async fn run(runsc: &Runsc, request: &Request, on_fallback: &dyn Fn(&Fallback)) -> Result<RestoreReport> {
    let (began, context) = (Instant::now(), &runsc.context);
    context.begin_phase("check", 0);
    let Request { id, directory, flags, .. } = request;
    let is_stock = !directory.join(MANIFEST_FILE).exists()
        && (stock_image::exists(directory) || gofer_options::is_for_stock_gofer(directory));
    let complete = |address| Access::from_environment(context)?.completed(context, &address);
    let access = remote::Address::parse(directory)?.map(complete).transpose()?;
    let runsc = &runsc.hiding(access.iter().flat_map(Access::variable_names));
    let _lease = (flags.is_set("detach") && access.is_none()).then(|| Lease::take(context, Role::Start));
    let open = || remote::open(context, directory, &access.clone().unwrap_or_default(), request.cache.as_ref());
    let snapshot = if is_stock { None } else { Some(open()?) };
    let existing = runsc.existing(id).await;
    existing.iter().filter(|state| state.id == *id).try_for_each(require_unstarted)?;
    let bundle = existing.as_ref().map_or_else(|| bundle::user_bundle(flags), |state| Ok(state.bundle.clone()))?;
    let target =
        Target { id: id.clone(), existing, spec: Spec::read(&bundle), bundle, loads_first: loads_first(flags) };
    let (mut checked, additions) = match snapshot {
        Some(snapshot) => {
            let (checked, additions) = check_and_add(runsc, snapshot, &target).await?;
            (Some(checked), additions)
        }
        None => {
            let header = stock_image::header(directory);
            compatibility::check_stock(runsc, directory, header.as_ref(), &target)?;
            (None, additions::by_header(runsc, &target, header.as_ref(), (directory, None))?)
        }
    };
    let needs_flag = checked.as_ref().is_some_and(|checked| checked.virtual_inodes) && !runsc.globals.has(INODES_FLAG);
    let runsc = &if needs_flag { runsc.with_global(INODES_FLAG, "virtual") } else { runsc.clone() };
    let (claim, limits) = checked.as_mut().map_or((None, None), |checked| (checked.claim.take(), checked.limits));
    let container_count = checked.as_ref().map_or(1, |checked| checked.container_count);

    let path = checked.as_ref().map_or_else(|| std::path::absolute(directory), |checked| Ok(checked.path.clone()))?;
    let mut fallbacks = checked.as_ref().map_or_else(|| vec![stock_fallback()], |checked| checked.fallbacks.clone());
    let contested = checked.as_ref().and_then(|checked| checked.contested_network.as_ref());
    let plan = connections::plan(runsc, request, &target, contested);
    fallbacks.extend(plan.fallback.clone());
    fallbacks.iter().for_each(on_fallback);
    let (buffer_bytes, missed_before) =
        (checked.as_ref().map_or(0, |checked| checked.gpu_buffer_bytes), huge_pages::missed_bytes());
    let mut keeper = None;
    let starting = start(&plan, request, &target, checked, additions.as_ref(), access, &mut keeper);
    let once_running = || {
        drop(claim);
        fallbacks
            .extend(limits.into_iter().flat_map(|saved| limits::renew(runsc, &target, saved)).inspect(on_fallback));
    };
    let outcome = beside(starting, || is_whole(runsc, id, container_count), once_running).await;
    let has_started = outcome.as_ref().is_ok_and(|(status, _)| status.success());
    if let Some(keeper) = keeper.filter(|_| !has_started) {
        keeper.kill().await;
    }
    let gpu: Vec<_> = additions.iter().flat_map(|bundle| record::read(&bundle.exchange())).collect();
    record::add_to_timeline(context, &gpu);
    if let Some(bundle) = additions.filter(|_| !has_started) {
        bundle.remove_unless_used(runsc, id).await;
    }
    let (status, in_gofer) = outcome?;
    let of_processes = gpu_fallbacks::of_processes(&gpu, gpu_fallbacks::lacks_host_buffer(&fallbacks));
    // The count is the whole host's, and an attached restore may have run for days.
    let small_pages = gpu_fallbacks::of_huge_pages(buffer_bytes, missed_before).filter(|_| flags.is_set("detach"));
    for fallback in of_processes.into_iter().chain(small_pages).chain(in_gofer) {
        if fallbacks.iter().all(|listed| listed.cause != fallback.cause) {
            on_fallback(&fallback);
            fallbacks.push(fallback);
        }
    }
    let seconds = began.elapsed().as_secs_f64();
    let loaded_bytes = context.meter().get(Counter::Loaded);
    Ok(RestoreReport {
        snapshot: path,
        container: id.clone(),
        seconds,
        gpu,
        fallbacks,
        status,
        loaded_bytes,
        complaint: String::new(),
    })
}

/// Whether all of the sandbox's containers have been started. Until then nothing of a pod runs.
fn is_whole(runsc: &Runsc, id: &str, container_count: usize) -> bool {
    Record::of_sandbox(runsc, id).iter().filter(|record| record.status == Status::Running).count() >= container_count
}

/// Calls `then` as soon as the sandbox runs, since an attached restore lasts as long as that does.
async fn beside<T>(restore: impl Future<Output = T>, is_running: impl Fn() -> bool, then: impl FnOnce()) -> T {
    let mut restore = std::pin::pin!(restore);
    loop {
        let outcome = tokio::time::timeout(START_POLL, &mut restore).await;
        match (outcome, is_running()) {
            (outcome, true) => {
                then();
                return if let Ok(outcome) = outcome { outcome } else { restore.await };
            }
            (Ok(outcome), false) => return outcome,
            (Err(_), false) => {}
        }
    }
}

fn stock_fallback() -> Fallback {
    let cause = "this is a stock image, which runsc loads itself and does not verify";
    Fallback::new("stock_image", cause, "convert it with `runsnap import`")
}

async fn start(
    plan: &Plan,
    request: &Request,
    target: &Target,
    snapshot: Option<Checked>,
    additions: Option<&Bundle>,
    access: Option<Access>,
    started_keeper: &mut Option<Helper>,
) -> Result<(ExitStatus, Vec<Fallback>)> {
    let Plan { runsc, disconnects, .. } = plan;
    let mut gofers =
        Gofers::new(runsc, &request.streams, target.spec.as_ref().ok().filter(|_| target.existing.is_none()))?;
    let mut flags = gofers.serve_files(&request.flags)?.with("image-path", &request.directory);
    if let Some(bundle) = additions {
        flags = flags.with("bundle", &bundle.path);
    }
    let additions = additions.filter(|bundle| bundle.has_gpu_hooks());
    let gpu_bundle = additions.map(|bundle| bundle.path.clone());
    let is_ours = snapshot.is_some();
    let container_count = snapshot.as_ref().map_or(1, |checked| checked.container_count);
    if let Some(Checked { path, hold, family, mut gpu_memory, device_map, buffers, .. }) = snapshot {
        let load_request = LoadRequest {
            snapshot: path,
            family: Some(family),
            gpu_bundle,
            access,
            cache: request.cache.clone(),
            ..LoadRequest::default()
        };
        if let Some((device_map, bundle)) = device_map.zip(additions) {
            let request = Box::new(LoadRequest { wants_timeline: events::wants_timeline(), ..load_request.clone() });
            let task = Task::Restore { request, device_map, is_awaited: false };
            let (helper, socket) = keeper::spawn(runsc, &target.id, gofers.container_stderr(), &bundle.path, &task)?;
            *started_keeper = Some(helper);
            gofers.listen_to(socket.try_clone()?)?;
            // What the keeper allocates must not count as another's. If it has ended, it has said why.
            gpu_memory = Box::pin(async move { gpu_memory.await.map(|()| drop(messages::send(&socket, &(), None))) });
        }
        let pod = target.existing.as_ref().filter(|_| target.spec.as_ref().is_ok_and(Spec::is_in_pod));
        let awaits_keeper = target.loads_first && started_keeper.is_some();
        if awaits_keeper || pod.is_some() {
            std::mem::replace(&mut gpu_memory, Box::pin(async { Ok(()) })).await?;
        }
        if awaits_keeper {
            gofers.await_keeper().await?;
        }
        if let Some(state) = pod {
            // runsc starts a gofer only for a pod's first container, so that one's work for this one is ours.
            additions.iter().try_for_each(|bundle| hand_over::note_sentry(&bundle.path, state.pid))?;
            if let Some(((snapshot, buffers), bundle)) = buffers.zip(additions) {
                loading::load_whole(&bundle.exchange(), snapshot.into(), &buffers)?;
            }
        }
        let image_directory = gofers.serve(Kind::Sandbox, (load_request, hold), gpu_memory)?;
        // Older releases default otherwise.
        flags = flags.with("image-path", image_directory).with_default("background", "true");
    }
    runsc.context.check()?;
    runsc.context.begin_phase("start", 0);
    let (id, is_detached) = (&request.id, flags.is_set("detach"));
    let has_gpu = additions.is_some() || target.spec.as_ref().is_ok_and(|spec| spec.has_gpus(&runsc.globals));
    let reconnecting = disconnects.then(|| connections::spawn(runsc, id, gofers.container_stderr())).transpose()?;
    let restore = gofers.run("restore", &flags, id);
    let status = if has_gpu && !is_detached {
        watcher::beside(runsc, id, request.streams.stderr(), restore).await?
    } else {
        restore.await?
    };
    let is_whole = container_count <= 1 || is_whole(runsc, id, container_count);
    if let Some(helper) = reconnecting.filter(|_| is_whole || !status.success()) {
        connections::settle(helper, status.success() && is_detached).await;
    }
    let wait = status.success() && request.wait && is_ours && is_whole;
    let mut waited = Ok(());
    if wait && is_detached {
        runsc.context.rename_phase("GPU and last pages");
        waited = watcher::wait(&if target.existing.is_none() { runsc.cancellable() } else { runsc.clone() }, id).await;
    } else if (has_gpu || gofers.is_loading()) && is_detached && status.success() {
        watcher::spawn(runsc, id, gofers.container_stderr())?;
    }
    // A container that its user has created is not ours to delete, so that restore goes on.
    if let (Err(cancelled), None) = (runsc.context.check(), &target.existing) {
        runsc.delete(id).await?;
        return Err(cancelled);
    }
    // The gofer's failure explains more than runsc's.
    let fallbacks = gofers.finish(wait).await?;
    waited.map(|()| (status, fallbacks))
}
