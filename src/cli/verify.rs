use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use super::output::{self, SnapshotArguments, speed};
use super::{Invocation, Show};
use crate::Snapshot;
use crate::sys::paths::is_url;

pub fn run(invocation: &Invocation, arguments: &SnapshotArguments) -> Result<u8> {
    let (began, location) = (Instant::now(), &arguments.directory);
    let snapshot = if is_url(location) { location.clone() } else { std::path::absolute(location)? };
    let (mut damage, stored_bytes, io) =
        invocation.observe(Show::progress_bar(), |context| match Snapshot::open(context, location) {
            Ok(opened) => {
                let found = opened.verify()?;
                Ok((found.damage, Some(opened.sizes().stored_bytes), Some(found.io)))
            }
            Err(error) => Ok((vec![error.damage().cloned().ok_or(error)?], None, None)),
        })?;
    let seconds = began.elapsed().as_secs_f64();
    if arguments.format.json {
        let ok = damage.is_empty();
        let snapshot = snapshot.to_string_lossy();
        let mut report = json!({"snapshot": snapshot, "ok": ok, "damage": damage, "stored_bytes": stored_bytes, "seconds": seconds, "io": io});
        if let Some(last) = damage.last() {
            report["error"] = output::describe(&last.clone().into());
        }
        output::print_json(&report)?;
    }
    let Some(last) = damage.pop() else {
        let text = format!("{} is intact: {}", snapshot.display(), speed(stored_bytes.unwrap_or(0), seconds));
        return if arguments.format.json { Ok(0) } else { output::print(&text) };
    };
    damage.iter().for_each(|earlier| output::print_error(&format!("runsnap: {earlier}")));
    Err(last.into())
}
