//! What a child must not take over from its parent: damage, and what a hook has wiped.

use std::fs;
use std::path::Path;

use runsnap_integration::{Spec, Tool, succeed};

use crate::agents::{Copies, verb, with_pipes};
use crate::support::*;

fn child_of(parent: &Path) -> String {
    format!("--parent={}", parent.display())
}

#[test]
fn whatever_may_become_the_only_copy_is_whole_although_its_parent_is_not() {
    let testbed = testbed();
    let (mut sandbox, [parent, child]) = (start(&testbed, "--dense 64"), ["a", "b"].map(|name| testbed.path(name)));
    let (expected, copies) = (sandbox.confirm("check").unwrap(), Copies::of(&testbed, &sandbox, 1));
    sandbox.snapshot(&parent, &["--leave-running"]).unwrap();
    let (pack, len) = largest_pack(&parent);
    rot(&pack, len / 2);
    let mut copy = with_pipes(&mut verb(&testbed, "fork", &[&child_of(&parent), &sandbox.id, &copies.1[0]]));
    assert_eq!(copy.confirm("check").unwrap(), expected);

    let report = sandbox.snapshot(&child, &[&child_of(&parent)]).unwrap();
    assert_eq!((own_fallbacks(&report), &report["status"]), (vec!["parent_damaged"], &"stopped".into()), "{report}");
    restored(&testbed, &child, &sandbox.bundle, &expected);
}

#[test]
fn a_chain_mends_itself_and_at_once_where_a_program_has_done_the_damage() {
    let testbed = testbed();
    let mut sandbox = start(&testbed, "--dense 32");
    let (expected, path) = (sandbox.confirm("check").unwrap(), |step: u32| testbed.path(&step.to_string()));
    sandbox.snapshot(&path(0), &["--leave-running"]).unwrap();
    let is_mended = |step: &u32| {
        let report = sandbox.snapshot(&path(*step), &["--leave-running", &child_of(&path(step - 1))]).unwrap();
        fallbacks(&report).contains(&"parent_damaged")
    };
    let (pack, len) = largest_pack(&path(0));
    flip_bit(&pack, len / 2);
    assert!(is_mended(&1));
    testbed.report("verify", &path(1)).unwrap();

    let (pack, len) = largest_pack(&path(1));
    rot(&pack, len / 2);
    let step = (2..40).find(is_mended).expect("no step has found the damage");
    restored(&testbed, &path(step), &sandbox.bundle, &expected);
}

#[test]
fn a_secret_that_a_hook_has_wiped_is_in_no_file_of_the_child() {
    const SECRET: &str = "a-secret-of-some-length";
    let testbed = testbed();
    // The secret lies amid memory that does not change, and the program knows it only backwards.
    let source = format!(
        r#"int main(int count, char **words) {{
            long size = 32 << 20;
            int file = open("/dev/shm/memory", O_RDWR | O_CREAT, 0600);
            ftruncate(file, size);
            char *memory = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
            if (count > 1) return !memset(memory + size / 2, 0, {len});
            for (long at = 0; at < size; at += 4) *(int *)(memory + at) = mrand48();
            for (volatile int at = 0; at < {len}; at++) memory[size / 2 + at] = "{backwards}"[{len} - 1 - at];
            puts("ready"), fflush(0), pause();
        }}"#,
        len = SECRET.len(),
        backwards = String::from_iter(SECRET.chars().rev()),
    );
    let headers = ["fcntl.h", "stdio.h", "stdlib.h", "string.h", "sys/mman.h", "unistd.h"];
    let program = compile(&testbed, "keeper", &source, headers.map(|name| ["-include", name]).as_flattened());
    let sandbox = testbed.start(Tool::Runsnap, &Spec::new(&["/keeper"]).bind(program, "/keeper", "ro")).unwrap();
    let has_secret =
        |name: &str| succeed(std::process::Command::new("grep").args(["-rqF", SECRET]).arg(testbed.path(name))).is_ok();
    sandbox.snapshot(&testbed.path("parent"), &["--leave-running", "--compression=none"]).unwrap();
    let flags = ["--save-restore-exec-argv=/keeper wipe", "--compression=none", &child_of(&testbed.path("parent"))];
    sandbox.snapshot(&testbed.path("child"), &flags).unwrap();
    assert_eq!(["parent", "child"].map(has_secret), [true, false]);
    fs::remove_dir_all(testbed.path("parent")).unwrap();
    testbed.report("verify", &testbed.path("child")).unwrap();
}
