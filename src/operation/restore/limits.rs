//! Giving a restored sandbox its new limits to see.

use super::Target;
use crate::error::Fallback;
use crate::runsc::Runsc;
use crate::runsc::control::Control;
use crate::runsc::limits::Limits;
use crate::runsc::record::Record;

/// Once it runs. Returns what could not be changed.
pub(super) fn renew(runsc: &Runsc, target: &Target, saved: Limits) -> Vec<Fallback> {
    let sandbox = Record::sandbox(runsc, &target.id);
    let Some(new) = sandbox.and_then(|sandbox| Limits::given_to(sandbox.pid)) else { return Vec::new() };
    let mut fallbacks = Vec::new();
    if (Limits { cores: new.cores, ..saved }) != new {
        let containers = Vec::from_iter(Record::of_sandbox(runsc, &target.id).into_iter().map(|record| record.id));
        if let Err(error) = Control::connect(runsc, &target.id).and_then(|control| new.show(&control, &containers)) {
            let cause = format!("the workload still sees its original's limits: {error:#}");
            fallbacks.push(Fallback::new("limits_unchanged", cause, "start it afresh under the new ones").warning());
        }
    }
    if saved.cores != new.cores {
        let cause = format!(
            "the workload still sees its original's {} cores, and not the {} that it has",
            saved.cores, new.cores
        );
        let remedy = "to have it use another number, start it afresh with those";
        fallbacks.push(Fallback::new("cores_unchanged", cause, remedy).warning());
    }
    fallbacks
}
