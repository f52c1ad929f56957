//! Drivers that make and use their buffer in different ways, on the fake.

use std::fs;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use runsc_hooks::control::{ALL_READY, Header, Slot, encode_ready};
use runsnap_integration::Tool;

use crate::fake_gpu::*;
use crate::support::*;

#[test]
fn every_drivers_buffer_is_recognised_and_its_zeros_are_skipped() {
    for (driver, habit) in [
        ("590.48.01", ""),
        (DRIVER_595, ""),
        ("999.1.2", "unpopulated"),
        (KNOWN_DRIVER, "unpopulated"),
        ("999.1.2", "direct"),
    ] {
        let testbed = testbed();
        let spec = gpu_spec(&testbed, "--fake-gpu 256", driver).variable("FAKE_CUDA_HABIT", habit);
        // With no worker to fault ahead, the blocks of zeros stay untouched.
        let spec = spec.variable("RUNSNAP_COPY_WORKERS", if habit == "direct" { "0" } else { "1" });
        let (mut sandbox, expected) = start_spec(&testbed, &spec);
        for (place, listed) in [("host", &[][..]), ("sandbox", &["no_host_buffer"])] {
            let (snapshot, flag) = (testbed.path(place), format!("--gpu-buffer={place}"));
            let report = sandbox.snapshot(&snapshot, &[TOGGLE, &flag, "--leave-running"]).unwrap();
            let listed = [listed, (habit == "direct").then_some("no_zero_skipping").as_slice()].concat();
            assert_eq!((places(&report), own_fallbacks(&report)), (vec![place], listed), "{driver} {habit}");
            assert!(number(&report["gpu"][0], "zero_bytes") > 60 * MIB, "{report}");
            assert_eq!((sandbox.confirm("check").unwrap(), buffer_bytes(&sandbox)), (expected.clone(), 0));
            restored(&testbed, &snapshot, &sandbox.bundle, &expected);
        }
    }
}

#[test]
fn a_driver_may_do_what_it_likes_with_its_buffer() {
    for (habit, listed) in [
        ("poisons", [&["no_zero_skipping"][..], &[]]),
        ("skips-zeros", [&[], &[]]),
        ("trims", [&[], &[]]),
        ("no-memcpy", [&["no_memcpy"], &["no_memcpy"]]),
    ] {
        let testbed = testbed();
        let spec = gpu_spec(&testbed, "--fake-gpu 128", "999.1.2").variable("FAKE_CUDA_HABIT", habit);
        let (mut sandbox, mut expected) = start_spec(&testbed, &spec);
        // The second cycle gets the first one's buffer, and has zeros where that had data.
        for (name, flag, listed) in
            [("first", "--keep-gpu-buffer", listed[0]), ("second", "--gpu-buffer=host", listed[1])]
        {
            let report = sandbox.snapshot(&testbed.path(name), &[TOGGLE, "--leave-running", flag]).unwrap();
            assert_eq!((places(&report), &*own_fallbacks(&report)), (vec!["host"], listed), "{habit}");
            assert_eq!(sandbox.confirm("check").unwrap(), expected, "{habit}");
            restored(&testbed, &testbed.path(name), &sandbox.bundle, &expected);
            expected = sandbox.confirm("clear").unwrap();
        }
        assert_eq!(buffer_bytes(&sandbox), 0, "{habit}");
    }
}

#[test]
fn an_unaligned_buffer_lies_in_its_file_as_it_does_in_memory() {
    let testbed = testbed();
    let (sandbox, _) = start_spec(&testbed, &gpu_spec(&testbed, "--fake-gpu 32", DRIVER_595));
    sandbox.snapshot(&testbed.path("first"), &["--leave-running", &format!("{TOGGLE} --skip resume")]).unwrap();
    let maps = run_in(&testbed, &sandbox, "grep 'runsnap-gpu/.*[.]0$' /proc/1/maps");
    let fields: Vec<_> = maps.split([' ', '-']).filter_map(|field| u64::from_str_radix(field, 16).ok()).collect();
    // Otherwise the kernel could not map the file's huge pages as such.
    assert_eq!((fields[0] % (2 * MIB), fields[2]), (4096, 4096), "{maps}");
}

/// The test plays a loader that is slow to bring the buffer's second half.
#[test]
fn an_access_to_what_is_not_loaded_waits_for_it() {
    for habit in ["direct", ""] {
        let testbed = testbed();
        let spec = gpu_spec(&testbed, "--fake-gpu 64", "999.1.2").variable("FAKE_CUDA_HABIT", habit);
        let (mut sandbox, expected) = start_spec(&testbed, &spec);
        sandbox.snapshot(&testbed.path("first"), &["--leave-running", &format!("{TOGGLE} --skip resume")]).unwrap();
        let (control, path) = (Control::of(&sandbox), &buffer_files(&sandbox)[0]);
        let (bytes, file) = (fs::read(path).unwrap(), fs::File::options().write(true).open(path).unwrap());
        let half = 32 * MIB as usize;
        file.write_all_at(&vec![0x77; bytes.len() - half], half as u64).unwrap();
        control.set(Slot::Ready.word(0), encode_ready(32));

        let mut toggle = testbed.command(Tool::Runsc, "exec");
        toggle.arg("--cap=CAP_SYS_PTRACE");
        let mut toggle =
            toggle.args([&sandbox.id, "/dev/.runsnap/cuda-checkpoint-group", "--toggle", "-p", "1"]).spawn().unwrap();
        let mut beats = 0;
        eventually("the driver has begun behind the guard", || {
            beats += 1;
            control.set(Header::Heartbeat.word(), beats);
            run_in(&testbed, &sandbox, "cat /proc/1/maps").contains(" 4000000000000 ")
        });
        std::thread::sleep(Duration::from_millis(300));
        assert!(toggle.try_wait().unwrap().is_none(), "it did not wait");
        file.write_all_at(&bytes[half..], half as u64).unwrap();
        control.set(Slot::Ready.word(0), encode_ready(ALL_READY));
        assert_eq!(exit_code(&mut toggle), Some(0));
        assert_eq!(sandbox.confirm("check").unwrap(), expected);
    }
}

#[test]
fn zeros_take_no_memory_on_their_way_back_either() {
    let testbed = testbed();
    let (mut sandbox, _) = start_spec(&testbed, &gpu_spec(&testbed, "--fake-gpu 512", DRIVER_595));
    let expected = sandbox.confirm("clear").unwrap();
    sandbox.snapshot(&testbed.path("first"), &["--leave-running", "--keep-gpu-buffer", TOGGLE]).unwrap();
    assert_eq!(sandbox.confirm("check").unwrap(), expected);
    // Half is data, and the workers had faulted up to 64 MiB ahead.
    assert!((256 * MIB..340 * MIB).contains(&buffer_bytes(&sandbox)), "{}", buffer_bytes(&sandbox));
}
