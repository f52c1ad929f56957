//! The progress line on a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::fields::Fields;

const WITH_BYTES: &str =
    "{msg:<18} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
const WITHOUT_BYTES: &str = "{msg:<18} {elapsed}";

/// A bar for each phase, so that its speed is its own. Dropping one clears it.
#[derive(Default)]
pub struct ProgressBars(Mutex<Option<ProgressBar>>);

impl<S: Subscriber> Layer<S> for ProgressBars {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let (fields, mut shown) = (Fields::of(|fields| event.record(fields)), self.0.lock());
        let (phase, done, expected) = (fields.text("phase"), fields.number("done"), fields.number("expected"));
        shown.take_if(|bar| bar.message() != phase || (bar.length() > Some(0)) != (expected > 0));
        // The last sample of an operation has no phase.
        if !phase.is_empty() {
            shown.get_or_insert_with(|| new_bar(phase, done, expected)).update(|state| {
                state.set_len(if expected > 0 { expected.max(done) } else { 0 });
                state.set_pos(done);
            });
        }
    }
}

fn new_bar(phase: &str, done: u64, expected: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(if expected > 0 { WITH_BYTES } else { WITHOUT_BYTES });
    let bar = ProgressBar::new(expected).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.with_message(phase.to_owned()).with_position(done).with_finish(ProgressFinish::AndClear)
}
