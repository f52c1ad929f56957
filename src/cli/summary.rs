//! What a checkpoint says on a terminal when it is done.

use super::output::size;
use crate::CheckpointReport;

pub fn of(report: &CheckpointReport) -> String {
    let CheckpointReport { container, snapshot, seconds, pause_seconds, status, sizes, io, gpu, bottleneck, .. } =
        report;
    let [scanned, zero, reused, written, early] = [
        report.scanned_bytes,
        report.scanned_zero_bytes,
        report.reused_bytes,
        report.written_bytes,
        report.precopied_bytes,
    ]
    .map(size);
    let mut text = format!(
        "Saved {container} to {} in {seconds:.2} s, with a pause of {pause_seconds:.2} s; it is {status}.\n\
         Scanned {scanned}: zero {zero}, reused {reused}, written {written} ({early} before the pause).\n\
         Bottleneck: {bottleneck} ({io}).",
        snapshot.display()
    );
    if sizes.lineage.shared_bytes > 0 {
        let (new, unread) = (size(sizes.new_bytes), size(sizes.lineage.unread_bytes));
        text += &format!("\nNew {new}; the rest is shared with the parent, {unread} of it unread.");
    }
    for process in gpu {
        text += &match process.buffer {
            "driver" => format!("\nCUDA process {}: through the driver's own buffer.", process.pid),
            place => format!(
                "\nCUDA process {}: {} through a buffer in the {place}'s memory.",
                process.pid,
                size(process.buffer_bytes)
            ),
        };
    }
    text
}
