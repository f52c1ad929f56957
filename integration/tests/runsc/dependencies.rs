//! A restore finds the files and the limits that its workload knows, or it is refused.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use runsnap_integration::{Sandbox, Spec, Testbed, Tool, files_in, succeed};
use serde_json::json;

use crate::agents::{Copies, rollback, verb, with_pipes};
use crate::misfits::refused;
use crate::support::*;

const OVERRULE: &str = "--restore-spec-validation=ignore";
const DATABASE: &str = "import sqlite3
db = sqlite3.connect('/data/db', isolation_level=None)
db.execute('create table if not exists t(n)')
def add(): db.execute('insert into t values(1)'); return db.execute('select count(*) from t').fetchone()[0]";

fn with_volume(testbed: &Testbed, spec: Spec) -> (Spec, PathBuf) {
    fs::create_dir(testbed.path("data")).unwrap();
    (spec.bind(testbed.path("data"), "/data", "rw"), testbed.path("data"))
}

fn run<'a>(testbed: &'a Testbed, tool: Tool, bundle: &Path) -> Sandbox<'a> {
    let mut sandbox = testbed.launch(tool, "run", bundle, &["--detach"]).unwrap().launched().unwrap();
    sandbox.expect_ready().unwrap_or_else(|error| panic!("{error}: {}", sandbox.errors()));
    sandbox
}

#[track_caller]
fn value(sandbox: &mut Sandbox, line: &str) -> String {
    sandbox.confirm(line).unwrap_or_else(|error| panic!("{error}: {}", sandbox.errors()))["ok ".len()..].into()
}

fn restore<'a>(testbed: &'a Testbed, bundle: &Path) -> Sandbox<'a> {
    testbed.restore(Tool::Runsnap, &testbed.path("snapshot"), bundle, &[]).unwrap()
}

/// With other inodes and new times.
fn copy_anew(directory: &Path) {
    let script = r#"cp -r --preserve=mode,ownership "$0" "$0.new"; mv "$0" "$0.old"; mv "$0.new" "$0"; rm -r "$0.old""#;
    succeed(Command::new("sh").args(["-ec", script]).arg(directory)).unwrap();
}

fn replace_keeping_its_time(path: &Path, bytes: &[u8]) {
    let (draft, time) = (path.with_extension("new"), path.metadata().unwrap().modified().unwrap());
    fs::write(&draft, bytes).and_then(|()| File::open(&draft)?.set_modified(time)).unwrap();
    fs::rename(draft, path).unwrap();
}

#[test]
fn another_build_of_a_loaded_library_is_refused_and_a_copy_of_it_restores() {
    let testbed = testbed();
    let build = |source: &str| fs::read(compile(&testbed, "build", source, &["-shared"])).unwrap();
    let [first, same_size, longer] = ["return 190;", "return 210;", "static char pad[9999] = {1}; return *pad;"]
        .map(|body| build(&format!("int price() {{ {body} }}")));
    assert!(first.len() == same_size.len() && first.len() < longer.len());
    let bundle = testbed.bundle(&Spec::python("import ctypes; price = ctypes.CDLL('/price.so').price")).unwrap();
    let (library, snapshot) = (bundle.join("rootfs/price.so"), testbed.path("snapshot"));
    fs::write(&library, &first).unwrap();
    run(&testbed, Tool::Runsnap, &bundle).snapshot(&snapshot, &[]).unwrap();
    for other in [&same_size, &longer] {
        replace_keeping_its_time(&library, other);
        refused(&testbed, &snapshot, &bundle, &["/price.so", "other contents", OVERRULE]);
    }
    replace_keeping_its_time(&library, &same_size);
    let mut overruled = testbed.restore(Tool::Runsnap, &snapshot, &bundle, &[OVERRULE]).unwrap();
    assert_eq!(value(&mut overruled, "price()"), "210");
    drop(overruled);
    fs::remove_file(&library).and_then(|()| fs::write(&library, &first)).unwrap();
    assert_eq!(value(&mut restore(&testbed, &bundle), "price()"), "190");
    // In place, once the host knows the file.
    rot(&library, 4200);
    refused(&testbed, &snapshot, &bundle, &["/price.so", "other contents"]);
}

#[test]
fn under_other_inode_numbers_dlopen_finds_the_right_library_and_sqlite_still_writes() {
    let testbed = testbed();
    let (spec, _) =
        with_volume(&testbed, Spec::python(&format!("{DATABASE}\nimport ctypes; ctypes.CDLL('/data/1.so')")));
    let (bundle, data, snapshot) = (testbed.bundle(&spec).unwrap(), testbed.path("data"), testbed.path("snapshot"));
    let libraries = [1, 2].map(|number| {
        fs::read(compile(&testbed, "build", &format!("int number() {{ return {number}; }}"), &["-shared"])).unwrap()
    });
    let [one, two] = ["1.so", "2.so"].map(|name| data.join(name));
    let write = || fs::write(&one, &libraries[0]).and(fs::write(&two, &libraries[1])).unwrap();
    write();
    run(&testbed, Tool::Runsnap, &bundle).snapshot(&snapshot, &[]).unwrap();
    // The second library gets the inode that the first has had.
    fs::rename(&one, &two).map(|()| write()).unwrap();
    replace_keeping_its_time(&data.join("db"), &fs::read(data.join("db")).unwrap());
    let mut clone = restore(&testbed, &bundle);
    assert_eq!(value(&mut clone, "ctypes.CDLL('/data/2.so').number(), add()"), "(2, 1)");
    drop(clone);

    let plain = testbed.path("plain");
    run(&testbed, Tool::Runsc, &bundle).snapshot(&plain, &[]).unwrap();
    copy_anew(&data);
    let (_clone, report) =
        restored_with_report(&testbed, &mut testbed.command(Tool::Runsnap, "restore"), &plain, &bundle);
    assert_eq!(own_fallbacks(&report), ["inodes_changed"]);
}

#[test]
fn a_database_is_moved_but_never_shared_or_left_behind() {
    for mode in ["delete", "wal"] {
        let testbed = testbed();
        let (spec, data) =
            with_volume(&testbed, Spec::python(&format!("{DATABASE}\ndb.execute('pragma journal_mode={mode}')")));
        let (mut original, _copies) =
            (testbed.start(Tool::Runsnap, &spec).unwrap(), Copies(&testbed, vec!["copy".into()]));
        let (id, bundle, live) = (original.id.clone(), original.bundle.clone(), testbed.path("live"));
        assert_eq!(value(&mut original, "add()"), "1");
        fails(&mut verb(&testbed, "fork", &[&id, "copy"]), 121, &["/data/db", "overwrite each other", OVERRULE]);
        original.snapshot(&live, &["--leave-running"]).unwrap();
        refused(&testbed, &live, &bundle, &["/data/db", &id]);
        assert_eq!(value(&mut original, "add()"), "2");
        fails(&mut rollback(&testbed, &live, &id), 121, &["/data/db", "other contents"]);
        assert_eq!(value(&mut original, "add()"), "3");

        original.snapshot(&testbed.path("snapshot"), &[]).unwrap();
        drop(original);
        copy_anew(&data);
        let mut moved = restore(&testbed, &bundle);
        refused(&testbed, &testbed.path("snapshot"), &bundle, &["overwrite each other", &moved.id]);
        assert_eq!(value(&mut moved, "add()"), "4");
    }
}

#[test]
fn a_log_may_grow_or_be_missing_and_a_file_that_was_written_and_is_now_read_may_be_shared() {
    let testbed = testbed();
    let setup = "import mmap
with open('/data/model', 'wb') as file: file.write(bytes(9000) + b'weights')
model = mmap.mmap(os.open('/data/model', os.O_RDONLY), 0, prot=mmap.PROT_READ)
logs = [open('/data/a.log', 'a+'), open('/data/w.log', 'w')]
def log(): [print('line', file=file, flush=True) for file in logs]
log(); tail = open('/data/a.log')";
    let (spec, data) = with_volume(&testbed, Spec::python(setup));
    let (mut original, _copies) = (testbed.start(Tool::Runsnap, &spec).unwrap(), Copies(&testbed, vec!["copy".into()]));
    let (id, snapshot) = (original.id.clone(), testbed.path("snapshot"));
    original.snapshot(&snapshot, &["--leave-running"]).unwrap();
    value(&mut original, "log()");
    fs::write(data.join("other"), "").unwrap();
    let (elsewhere, mut spec) = (testbed.path("elsewhere"), spec.clone());
    fs::create_dir(&elsewhere).and_then(|()| fs::copy(data.join("model"), elsewhere.join("model"))).unwrap();
    spec.0["mounts"].as_array_mut().unwrap().last_mut().unwrap()["source"] = json!(elsewhere);
    value(&mut restore(&testbed, &testbed.bundle(&spec).unwrap()), "log()");
    assert_eq!(lines(&elsewhere.join("a.log")), ["line"]);
    succeed(&mut verb(&testbed, "fork", &[&id, "copy"])).unwrap();
    let answer =
        with_pipes(&mut rollback(&testbed, &snapshot, &id)).confirm("log(), model[9000:], tail.read()").unwrap();
    assert_eq!(answer, r"ok (None, b'weights', 'line\nline\nline\n')");
}

#[test]
fn a_file_that_is_replaced_while_in_use_is_refused_after_the_checkpoint_and_before_it() {
    let testbed = testbed();
    let setup = "import mmap
reader, mounted = open('/data/text'), open('/mounted')
with open('/link/model') as file: model = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
own = open('/data/own', 'w+'); os.remove('/data/own'); open('/data/own', 'w').close()";
    let (spec, data) = with_volume(&testbed, Spec::python(setup));
    let names = [("/data/text", "data/text"), ("/link/model", "models/model"), ("/mounted", "mounted")];
    fs::create_dir(testbed.path("models")).unwrap();
    names.iter().for_each(|(_, path)| fs::write(testbed.path(path), "old").unwrap());
    let spec = spec.bind(testbed.path("models"), "/link", "ro").bind(testbed.path("mounted"), "/mounted", "ro");
    let (bundle, snapshot) = (testbed.bundle(&spec).unwrap(), testbed.path("snapshot"));
    fs::create_dir(bundle.join("rootfs/real"))
        .and(std::os::unix::fs::symlink("real", bundle.join("rootfs/link")))
        .unwrap();
    assert_eq!(own_fallbacks(&run(&testbed, Tool::Runsnap, &bundle).snapshot(&snapshot, &[]).unwrap()), [""; 0]);
    for (name, path) in names {
        replace_keeping_its_time(&testbed.path(path), b"new");
        refused(&testbed, &snapshot, &bundle, &[name, "other contents"]);
        replace_keeping_its_time(&testbed.path(path), b"old");
    }

    let mut clone = restore(&testbed, &bundle);
    fs::rename(data.join("text"), data.join("text.1")).and(fs::write(data.join("text"), "new")).unwrap();
    fails(&mut clone.checkpoint_command(Tool::Runsnap, &testbed.path("last"), &[]), 121, &["/data/text", "replaced"]);
    assert_eq!(value(&mut clone, "reader.read(), reader.close()"), "('old', None)");
    replace_keeping_its_time(&testbed.path("models/model"), b"new");
    assert_eq!(own_fallbacks(&clone.snapshot(&testbed.path("live"), &["--leave-running"]).unwrap()), ["file_replaced"]);
    refused(&testbed, &testbed.path("live"), &bundle, &["/model", "replaced before"]);
}

#[test]
fn hard_links_and_rotated_logs_are_no_obstacle_but_a_replaced_mount_and_a_stores_log_are() {
    let testbed = testbed();
    let setup = "with open('/data/cached', 'w') as file: file.write('text')
os.link('/data/cached', '/data/installed'); os.mkdir('/data/store')
installed, mounted, log = open('/data/installed'), open('/mounted'), open('/data/app.log', 'a+', buffering=1)
lock, journal = open('/data/store/LOCK', 'w+'), open('/data/store/000003.log', 'w', buffering=1)
print('line', file=log)";
    let (spec, data) = with_volume(&testbed, Spec::python(setup));
    fs::write(testbed.path("mounted"), "old").unwrap();
    let mut original = testbed.start(Tool::Runsnap, &spec.bind(testbed.path("mounted"), "/mounted", "ro")).unwrap();
    fs::rename(data.join("app.log"), data.join("app.log.1")).and(fs::write(data.join("app.log"), "")).unwrap();
    assert_eq!(own_fallbacks(&original.snapshot(&testbed.path("snapshot"), &["--leave-running"]).unwrap()), [""; 0]);
    value(&mut original, "print('put', file=journal)");
    fails(&mut rollback(&testbed, &testbed.path("snapshot"), &original.id), 121, &["000003.log"]);

    replace_keeping_its_time(&testbed.path("mounted"), b"new");
    fails(&mut original.checkpoint_command(Tool::Runsnap, &testbed.path("last"), &[]), 121, &["/mounted", "replaced"]);
    let bundle = original.bundle.clone();
    drop(original);
    ["cached", "app.log.1"].iter().for_each(|name| fs::remove_file(data.join(name)).unwrap());
    fs::write(testbed.path("mounted"), "old").and(fs::write(data.join("store/000003.log"), "")).unwrap();
    assert_eq!(value(&mut restore(&testbed, &bundle), "installed.read(), mounted.read()"), "('text', 'old')");
}

#[test]
fn files_are_checked_under_runscs_other_ways_of_serving_them() {
    for flag in ["--directfs=false", "--overlay2=none", "--overlay2=all:memory", "--file-access-mounts=exclusive"] {
        let mut testbed = testbed();
        // Without directfs the sandbox runs as nobody, who must reach runsc.
        testbed.use_own_runsc().unwrap();
        testbed.globals.push(flag.into());
        let (spec, data) = with_volume(&testbed, Spec::python(&format!("{DATABASE}\nfile = open('/data/text')")));
        fs::write(data.join("text"), "old").unwrap();
        let original = testbed.start(Tool::Runsnap, &spec).unwrap();
        let (bundle, snapshot) = (original.bundle.clone(), testbed.path("snapshot"));
        assert_eq!(own_fallbacks(&original.snapshot(&snapshot, &[]).unwrap()), [""; 0], "{flag}");
        drop(original);
        fs::write(data.join("text"), "new").unwrap();
        refused(&testbed, &snapshot, &bundle, &["/data/text"]);
        fs::write(data.join("text"), "old").map(|()| copy_anew(&data)).unwrap();
        assert_eq!(value(&mut restore(&testbed, &bundle), "file.read(), add()"), "('old', 1)", "{flag}");
    }
}

#[test]
fn every_byte_of_a_model_of_100_gb_counts_and_a_copy_of_it_restores() {
    let testbed = testbed();
    let (path, len) = (testbed.path("model"), 100_000_000_000);
    let make = |middle: &[u8]| {
        let _ = fs::remove_file(&path);
        let file = File::create(&path).unwrap();
        file.set_len(len).and(file.write_all_at(middle, len / 2 + 12345)).unwrap();
    };
    make(b"1");
    let setup = "import mmap; model = mmap.mmap(os.open('/model', os.O_RDONLY), 0, prot=mmap.PROT_READ)";
    let original = testbed.start(Tool::Runsnap, &Spec::python(setup).bind(&path, "/model", "ro")).unwrap();
    original.snapshot(&testbed.path("snapshot"), &[]).unwrap();
    make(b"2");
    refused(&testbed, &testbed.path("snapshot"), &original.bundle, &["/model", "other contents"]);
    make(b"1");
    assert_eq!(value(&mut restore(&testbed, &original.bundle), "chr(model[len(model) // 2 + 12345])"), "1");
}

#[test]
fn an_image_named_root_at_the_top_of_its_file_system_restores() {
    let testbed = testbed();
    let (root, mut spec) = (mount(&testbed, "tmpfs", "").join("root"), Spec::workload("--dense 1 --file /copy"));
    fs::create_dir(&root).unwrap();
    spec.0["root"]["path"] = json!(root);
    let mut original = testbed.start(Tool::Runsnap, &spec).unwrap();
    let (expected, bundle) = (original.confirm("check").unwrap(), original.bundle.clone());
    original.snapshot(&testbed.path("snapshot"), &[]).unwrap();
    drop(original);
    restored(&testbed, &testbed.path("snapshot"), &bundle, &expected);
}

#[test]
fn a_created_container_takes_a_snapshot_without_the_library_and_its_spec_is_still_compared() {
    let testbed = testbed();
    let (spec, snapshot) = (Spec::workload("--dense 1"), testbed.path("snapshot"));
    let mut original = testbed.start(Tool::Runsc, &spec).unwrap();
    let expected = original.confirm("check").unwrap();
    original.snapshot(&snapshot, &[]).unwrap();
    let create = |spec: &Spec| {
        let created = testbed.launch::<&str>(Tool::Runsnap, "create", &testbed.bundle(spec).unwrap(), &[]);
        let (created, mut command) = (created.unwrap().launched().unwrap(), testbed.command(Tool::Runsnap, "restore"));
        command.args(["--detach", "--image-path"]).arg(&snapshot).arg(&created.id);
        (created, command)
    };
    let mut filtered = spec.clone();
    filtered.0["linux"]["seccomp"] = json!({"defaultAction": "SCMP_ACT_ALLOW"});
    let (_other, mut command) = create(&filtered);
    fails(&mut command, 121, &["linux.seccomp"]);
    let (mut clone, mut command) = create(&spec);
    assert!(command.status().unwrap().success());
    assert_eq!(fails(&mut verb(&testbed, "exec", &[&clone.id, "/bin/true"]), 0, &[]), "");
    assert_eq!(clone.confirm("check").unwrap(), expected);
    clone.snapshot(&testbed.path("again"), &[]).unwrap();
    restored(&testbed, &testbed.path("again"), &clone.bundle, &expected);
}

#[test]
fn a_snapshot_of_an_earlier_release_is_checked_by_its_lengths_alone() {
    let testbed = testbed();
    let (spec, data) = with_volume(&testbed, Spec::python("file = open('/data/text')"));
    let snapshot = testbed.path("snapshot");
    fs::write(data.join("text"), "old").unwrap();
    let original = testbed.start(Tool::Runsc, &spec).unwrap();
    original.snapshot(&snapshot, &[]).unwrap();
    edit_manifest(&snapshot, |manifest| {
        let facts = manifest["facts"].as_object_mut().unwrap();
        facts.retain(|name, _| name != "files" && name != "limits");
        facts.insert("host_files".into(), json!({"/data/text": 3}));
    });
    fs::write(data.join("text"), "").unwrap();
    refused(&testbed, &snapshot, &original.bundle, &["/data/text", "has only 0"]);
    fs::write(data.join("text"), "n").unwrap();
    assert_eq!(value(&mut restore(&testbed, &original.bundle), "file.read()"), "n");
    assert_eq!(files_in(&testbed.path("state/bundles")), [] as [PathBuf; 0]);
}

/// They need PostgreSQL and Java, and `scripts/test` skips tests by this name.
mod real_programs {
    use super::*;

    #[test]
    fn postgresql_on_a_volume_is_moved_and_is_not_rolled_back_behind_its_files() {
        let testbed = testbed();
        let script = r#"set -e
            export PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):$PATH PGDATA=/data/pg PGHOST=127.0.0.1 PGDATABASE=postgres
            { initdb --no-sync && pg_ctl start -o '-k /dev/shm'; } >&2
            echo ready
            while read -r query; do echo ok $(psql -Atqc "$query"); done"#;
        let (mut spec, data) = with_volume(&testbed, Spec::new(&["/bin/sh", "-c", script]));
        let user = nix::unistd::User::from_name("postgres").unwrap().unwrap();
        spec.0["process"]["user"] = json!({"uid": user.uid.as_raw(), "gid": user.gid.as_raw()});
        nix::unistd::chown(&data, Some(user.uid), None).unwrap();
        let (mut original, live) = (testbed.start(Tool::Runsnap, &spec).unwrap(), testbed.path("live"));
        let (id, bundle) = (original.id.clone(), original.bundle.clone());
        original.snapshot(&live, &["--leave-running"]).unwrap();
        refused(&testbed, &live, &bundle, &["/data/pg", "overwrite each other"]);
        let fill = "create table t as select generate_series(1, 9999) n; select count(*) from t";
        assert_eq!(value(&mut original, fill), "9999");
        fails(&mut rollback(&testbed, &live, &id), 121, &["/data/pg/", "other contents"]);
        assert_eq!(value(&mut original, "select count(*) from t"), "9999");
        original.snapshot(&testbed.path("snapshot"), &[]).unwrap();
        drop(original);
        copy_anew(&data);
        assert_eq!(value(&mut restore(&testbed, &bundle), "insert into t values(0); select count(*) from t"), "10000");
    }

    #[test]
    fn a_new_jvm_sees_the_new_memory_limit_in_every_generation_and_other_cores_are_reported() {
        let mut testbed = testbed();
        testbed.globals.retain(|flag| flag != "--ignore-cgroups");
        let setup = r"import re, subprocess
def heap():
    flags = subprocess.check_output(['java', '-XX:+PrintFlagsFinal', '-version'], text=True)
    return round(int(re.search(r' MaxHeapSize += (\d+)', flags)[1]) / 2 ** 27) * 128";
        let limited = |mib: u64, cores: &str| {
            let mut spec = Spec::python(setup).memory_limit(mib * MIB);
            spec.0["linux"]["resources"]["cpu"] = json!({"cpus": cores});
            let cgroups = json!({"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "cgroup"});
            spec.0["mounts"].as_array_mut().unwrap().push(cgroups);
            testbed.bundle(&spec).unwrap()
        };
        let mut sandbox = run(&testbed, Tool::Runsnap, &limited(512, "0"));
        assert_eq!(value(&mut sandbox, "heap()"), "128");
        for (mib, cores, reported) in
            [(4096, "0-1", &["cores_unchanged"][..]), (2048, "0-1", &["cores_unchanged"]), (1024, "0", &[])]
        {
            let (snapshot, mut command) = (testbed.path(&mib.to_string()), testbed.command(Tool::Runsnap, "restore"));
            sandbox.snapshot(&snapshot, &[]).unwrap();
            let (clone, report) = restored_with_report(&testbed, &mut command, &snapshot, &limited(mib, cores));
            sandbox = clone;
            assert_eq!((value(&mut sandbox, "heap()"), &*own_fallbacks(&report)), ((mib / 4).to_string(), reported));
        }
        let mut attached =
            testbed.launch_restore(Tool::Runsnap, &testbed.path("4096"), &limited(3072, "0"), &[]).unwrap();
        eventually("an attached restore does the same", || value(&mut attached, "heap()") == "768");
    }
}
