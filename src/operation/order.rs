//! Which of two snapshots is the newer. A clock can be set back, so whatever else tells comes before it.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::listing::ListedSnapshot;

/// A moment by a clock that cannot be set, and that holds for one boot of one host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uptime {
    boot: String,
    ms: u64,
}

impl Uptime {
    pub fn now() -> Option<Self> {
        let seconds: f64 = std::fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
        Some(Self { boot: crate::sys::boot_id()?.into(), ms: (seconds * 1e3) as u64 })
    }
}

/// The oldest first. Each one's `order_ms` is raised above that of every snapshot which is known to have come before it.
pub fn sort(snapshots: &mut [ListedSnapshot]) {
    let by_time = |a: &ListedSnapshot, b: &ListedSnapshot| (a.order_ms, &a.snapshot).cmp(&(b.order_ms, &b.snapshot));
    snapshots.sort_by(by_time);
    let pairs = successions(snapshots);
    // Bounded, since forged manifests can form a circle.
    for _ in 0..snapshots.len() {
        let mut is_settled = true;
        for &(earlier, later) in &pairs {
            if snapshots[later].order_ms <= snapshots[earlier].order_ms {
                (snapshots[later].order_ms, is_settled) = (snapshots[earlier].order_ms.saturating_add(1), false);
            }
        }
        if is_settled {
            break;
        }
    }
    snapshots.sort_by(by_time);
}

/// Each parent with its child, and each two that one container has had in a row on one boot.
fn successions(snapshots: &[ListedSnapshot]) -> Vec<(usize, usize)> {
    let all = || snapshots.iter().enumerate();
    let numbers: HashMap<_, _> = all().map(|(number, snapshot)| (&snapshot.id, number)).collect();
    let of_parents = all().filter_map(|(number, child)| Some((*numbers.get(child.parent_id.as_ref()?)?, number)));
    let mut timed: Vec<_> =
        all().filter_map(|(number, one)| Some((&one.container, one.uptime.as_ref()?, number))).collect();
    timed.sort();
    let in_a_row = timed.iter().zip(timed.iter().skip(1)).filter(|(a, b)| (a.0, &a.1.boot) == (b.0, &b.1.boot));
    in_a_row.map(|(a, b)| (a.2, b.2)).chain(of_parents).collect()
}
