//! Checkpoints two containers at once in one process, and cancels the second while its memory is being stored.
//!
//! Usage: two_checkpoints RUNSNAP DIRECTORY FIRST SECOND [runsc's global flags]

use std::path::Path;
use std::thread;
use std::time::Duration;

use runsnap::{CheckpointOptions, Context, ErrorKind, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [program, directory, first, second, runsc_flags @ ..] = arguments.as_slice() else {
        return Err("usage: two_checkpoints RUNSNAP DIRECTORY FIRST SECOND [runsc's global flags]".into());
    };
    let settings = Settings::load(program)?.with_runsc_flags(runsc_flags);

    // Each operation has a context of its own. One clone goes to its thread, and we keep the other.
    let start = |id: &str| {
        let mut options = CheckpointOptions::new(id, Path::new(directory).join(id));
        options.leave_running = true;
        let context = Context::new(settings.clone());
        (context.clone(), thread::spawn(move || runsnap::checkpoint(&context, options)))
    };
    let ((_, kept), (handle, doomed)) = (start(first), start(second));

    while !doomed.is_finished() && handle.progress().is_none_or(|progress| progress.done_bytes == 0) {
        thread::sleep(Duration::from_millis(1));
    }
    handle.cancel();

    for (id, checkpoint) in [(first, kept), (second, doomed)] {
        match checkpoint.join().map_err(|_| "a thread has panicked")? {
            Ok(report) => println!("{id}: saved to {}, and is {}", report.snapshot.display(), report.status),
            Err(error) if error.kind() == ErrorKind::Cancelled => println!("{id}: cancelled"),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
