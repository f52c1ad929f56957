use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::output::{SnapshotArguments, size};
use crate::gofer::Kind;
use crate::operation::facts::Facts;
use crate::store::Sizes;

#[derive(Serialize)]
struct Report<'a> {
    snapshot: &'a Path,
    format_version: u32,
    #[serde(flatten)]
    sizes: Sizes,
    packs: usize,
    chunks: usize,
    /// The length of each.
    streams: BTreeMap<&'a str, u64>,
    facts: Facts,
}

pub fn run(arguments: &SnapshotArguments) -> Result<u8> {
    let snapshot = arguments.open()?;
    let report = Report {
        snapshot: &snapshot.path,
        format_version: snapshot.version(),
        sizes: snapshot.sizes(),
        packs: snapshot.pack_count(),
        chunks: snapshot.chunk_count(),
        streams: snapshot.streams().iter().map(|(name, stream)| (name.as_str(), stream.len())).collect(),
        facts: Facts::of(&snapshot)?,
    };
    let Report { facts, sizes, packs, chunks, .. } = &report;
    let mut rows = vec![
        ("Snapshot", format!("{} (format {})", snapshot.path.display(), report.format_version)),
        ("Container", facts.container_id.clone()),
        ("Created", format!("{} by runsnap {} on Linux {}", facts.created, facts.runsnap_version, facts.kernel)),
        ("runsc", facts.runsc_version.clone()),
        ("Image", format!("{}, of which zeros {}", size(sizes.image_bytes), size(sizes.zero_bytes))),
        ("Stored", format!("{} in {chunks} chunks and {packs} packs", size(sizes.stored_bytes))),
        ("New", size(sizes.new_bytes)),
        (
            "Shared",
            format!(
                "{} with its parent, inherited unread {}",
                size(sizes.lineage.shared_bytes),
                size(sizes.lineage.unread_bytes)
            ),
        ),
        ("Saved", format!("{} by compression", size(sizes.compression_saved_bytes))),
    ];
    rows.extend((facts.kind == Kind::Filesystem).then(|| ("Holds", "file systems only".into())));
    rows.extend(
        facts.unconfirmed.then(|| ("Status", "unconfirmed: runsnap did not see whether runsc's save succeeded".into())),
    );
    rows.extend(facts.driver_version.iter().map(|version| ("Driver", version.clone())));
    rows.extend(facts.gpus.iter().map(|gpu| ("GPU", gpu.to_string())));
    rows.extend(report.streams.iter().map(|(name, len)| ("Stream", format!("{name}, {}", size(*len)))));
    let lines: Vec<_> =
        rows.iter().map(|(label, value)| format!("{label:<10} {}", value.replace('\n', "\\n"))).collect();
    arguments.format.print(&report, &lines.join("\n"))
}
