//! Bringing the buffers back: the files before runsc starts, their bytes ahead of the driver.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use runsc_hooks::control::{
    ALL_READY, Answer, FileName, Header, MAX_GPUS, MAX_PROCESSES, READY_UNIT, Slot, encode_ready,
};
use runsc_hooks::tool::device_map::{Pair, parse_uuid};
use tokio_util::sync::CancellationToken;

use super::control::Control;
use super::exchange::Exchange;
use super::hand_over::HandOver;
use super::topology::Gpu;
use super::{Buffers, MAX_BUFFER, stream_name};
use crate::disk::Restrictions;
use crate::gofer::whole_stream::load_into;
use crate::store::{Loader, Snapshot};
use crate::sys::threads::{self, Background, try_each_in_parallel};

const HEARTBEAT: Duration = Duration::from_millis(200);

/// The sentry saved each mapping as a file name, so the files must exist when it restores.
/// The control file is new, so nothing counts as ready that has not been verified here.
pub fn prepare(
    exchange: &Exchange,
    snapshot: &Snapshot,
    (buffers, hand_over): (&Buffers, Option<HandOver>),
    moves: (&[Gpu], &[Gpu]),
    cores: Option<u64>,
    loads_first: bool,
) -> Result<()> {
    if !exchange.is_mounted() {
        let remedy = "restore as root and without --overlay2=all, or take the snapshot with --gpu-buffer=sandbox";
        ensure!(
            buffers.slots.is_empty() && hand_over.is_none(),
            "this snapshot's GPU buffer needs a tmpfs that reaches the sandbox; {remedy}"
        );
        return Ok(());
    }
    let token = u64::from_str_radix(&buffers.token, 16).context("the manifest's GPU token is malformed")?;
    exchange.empty(false)?;
    let control = exchange.begin(token)?;
    control.set(Header::Cores.word(), cores.unwrap_or(0))?;
    control.set(Header::LoadFirst.word(), loads_first.into())?;
    if let Some(HandOver { processes }) = hand_over {
        control.set(Header::ProcessesAway.word(), processes)?;
        control.set(Header::Keeper.word(), 1)?;
    }
    let mut total = 0;
    for &slot in &buffers.slots {
        ensure!(slot < MAX_PROCESSES, "the manifest lists a GPU buffer that cannot exist");
        let len = snapshot.stream(&stream_name(slot))?.len();
        ensure!(len <= MAX_BUFFER, "the snapshot has a GPU buffer that is larger than any GPU");
        exchange.create(FileName { token, slot: Some(slot) }, len)?;
        control.set(Slot::Wanted.word(slot), len)?;
        control.set(Slot::Answer.word(slot), Answer::NewFile as u64)?;
        control.set(Slot::Held.word(slot), 1)?;
        total += len;
    }
    write_device_map(&control, moves)?;
    exchange.make_room(total)
}

/// Each GPU of the snapshot with the one that takes its place. Empty where that is unknown.
pub fn device_map((old, new): (&[Gpu], &[Gpu])) -> Vec<Pair> {
    let pair = |(old, new): (&Gpu, &Gpu)| Some([parse_uuid(&old.uuid)?, parse_uuid(&new.uuid)?]);
    old.iter().zip(new).take(MAX_GPUS).map(pair).collect::<Option<_>>().unwrap_or_default()
}

fn write_device_map(control: &Control, moves: (&[Gpu], &[Gpu])) -> Result<()> {
    let pairs = device_map(moves);
    if pairs.iter().any(|[old, new]| old != new) {
        for (number, word) in pairs.as_flattened().as_flattened().as_chunks().0.iter().enumerate() {
            control.set(Header::FirstDevicePair.word() + number, u64::from_le_bytes(*word))?;
        }
        control.set(Header::DevicePairs.word(), pairs.len() as u64)?;
    }
    Ok(())
}

/// Fills the files that `prepare` made. A failure is reported, and then told to the sandbox,
/// which ends.
pub fn load(
    exchange: &Exchange,
    loader: &Arc<Loader>,
    buffers: &Buffers,
    stop: &CancellationToken,
    report: &(dyn Fn(anyhow::Error) + Sync),
) {
    let Some((token, control)) = exchange.control() else {
        return report(anyhow!("the GPU buffers' control file is gone"));
    };
    let control = Arc::new(control);
    let beating = control.clone();
    let _heart = Background::spawn("heartbeat", move |stop| send_heartbeats(&beating, stop));
    let load_slot = |&slot: &usize| {
        let file = exchange.open(FileName { token, slot: Some(slot) })?;
        let announce = |units| Ok(control.set(Slot::Ready.word(slot), encode_ready(units))?);
        load_into(loader, &stream_name(slot), file, true, |loaded| {
            ensure!(!stop.is_cancelled(), "the sandbox ended before its GPU state was loaded");
            announce((loaded / READY_UNIT).min(u64::from(ALL_READY) - 1) as u32)
        })?;
        announce(ALL_READY)
    };
    let load_or_fail = |slot| {
        if let Err(error) = load_slot(slot) {
            // Stopping means that the sandbox has ended, for a reason that runsc reports.
            if !stop.is_cancelled() {
                report(error);
            }
            control.set(Header::Failed.word(), 1)?;
        }
        Ok(())
    };
    // Where the word cannot be written, the heartbeat's end tells the sandbox the same.
    let _ = try_each_in_parallel(buffers.slots.iter(), MAX_PROCESSES, load_or_fail);
}

/// The same before the driver begins, for a process that will not stay.
pub fn load_whole(exchange: &Exchange, snapshot: Arc<Snapshot>, buffers: &Buffers) -> Result<()> {
    let (restrictions, failure) = (Restrictions::from_settings(&snapshot.context)?, OnceLock::new());
    let loader = Arc::new(Loader::start(snapshot, restrictions)?);
    load(exchange, &loader, buffers, &Default::default(), &|error| drop(failure.set(error)));
    failure.into_inner().map_or(Ok(()), Err)
}

/// If the storage stalls, the watchdog ends this process, and so the heartbeat.
fn send_heartbeats(control: &Control, stop: &CancellationToken) {
    let _ =
        (1..).find(|count| control.set(Header::Heartbeat.word(), *count).is_err() || threads::sleep(stop, HEARTBEAT));
}
