//! `--launch-job`. Only NVIDIA's tool can make a job file, whose contents come from a private
//! interface of the driver. So that tool is used if it is installed. Otherwise the program runs
//! without a job, which it needs only for a checkpoint of shared GPU memory.

use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::CStr;

use super::{arguments, os};
use crate::control::DROP_IN;
use crate::sys;

fn nvidias_tool() -> Option<CString> {
    // Any build of the drop-in has the first line of its help.
    let ours = arguments::HELP.lines().next()?;
    let is_nvidias = |path: &String| os::read_text(format_args!("{path}")).is_some_and(|bytes| !bytes.contains(ours));
    CString::new(os::variable(c"PATH")?.split(':').map(|directory| format!("{directory}/{DROP_IN}")).find(is_nvidias)?)
        .ok()
}

/// Becomes the command. Returns only if that fails.
pub fn launch(command: &[&CStr]) -> String {
    match nvidias_tool() {
        Some(tool) => {
            os::execute(&[&tool, c"--launch-job"].into_iter().chain(command.iter().copied()).collect::<Vec<_>>())
        }
        None => {
            sys::write_all(
                2,
                b"runsnap: starting without a CUDA job, which only NVIDIA's cuda-checkpoint can make; \
                  put that on PATH if you need one\n",
            );
            os::execute(command)
        }
    }
}
