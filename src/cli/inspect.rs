use anyhow::Result;

use super::output::{SnapshotArguments, size};
use super::{Invocation, Show};
use crate::gofer::Kind;
use crate::{Inspection, Snapshot};

pub fn run(invocation: &Invocation, arguments: &SnapshotArguments) -> Result<u8> {
    let report =
        invocation.observe(Show::default(), |context| Ok(Snapshot::open(context, &arguments.directory)?.inspect()?))?;
    let Inspection { snapshot, facts, sizes, packs, chunks, .. } = &report;
    let mut rows = vec![
        ("Snapshot", format!("{} (format {})", snapshot.display(), report.format_version)),
        ("Id", report.parent_id.iter().fold(report.id.clone(), |id, parent| format!("{id}, a child of {parent}"))),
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
    rows.extend(report.labels.iter().map(|(key, value)| ("Label", format!("{key}={value}"))));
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
