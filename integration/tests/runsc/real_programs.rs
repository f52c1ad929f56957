//! Programs that nobody here wrote, snapshotted under load. Their clients run in the same sandbox,
//! over TCP, and must not notice.

use runsnap_integration::{Spec, Testbed, Tool};

use crate::support::*;

/// The script answers each line with `ok`, a count of the work done, and then what must never change.
fn lives_through_three_generations(testbed: &Testbed, spec: &Spec) {
    let mut sandbox = testbed.start(Tool::Runsnap, spec).unwrap();
    let ask = |sandbox: &mut runsnap_integration::Sandbox| {
        let answer = sandbox.confirm("check").unwrap_or_else(|error| panic!("{error}: {}", sandbox.errors()));
        let (count, invariant) = answer["ok ".len()..].split_once(' ').unwrap();
        (count.parse::<u64>().unwrap(), invariant.to_owned())
    };
    let (_, expected) = ask(&mut sandbox);
    let mut parent = None;
    for generation in 0..3 {
        let (snapshot, (before, _)) = (testbed.path(&format!("snapshot{generation}")), ask(&mut sandbox));
        let flags: Vec<_> =
            parent.as_deref().into_iter().chain((generation == 1).then_some("--leave-running")).collect();
        sandbox.snapshot(&snapshot, &flags).unwrap();
        parent = Some(format!("--parent={}", snapshot.display()));
        sandbox = testbed.restore(Tool::Runsnap, &snapshot, &sandbox.bundle, &[]).unwrap();
        let (restored, invariant) = ask(&mut sandbox);
        assert!(restored >= before && invariant == expected, "{invariant}");
        eventually("the clients go on", || ask(&mut sandbox).0 > restored);
    }
}

#[test]
fn redis_keeps_its_data_and_its_clients() {
    let script = r#"set -e
        redis-server --save '' --enable-debug-command yes >&2 &
        until redis-cli debug populate 300000 key 200 >&2; do sleep 0.1; done
        move="local n = math.random(99) redis.call('incr', 'count') redis.call('incrby', 'a' .. n, 7) redis.call('decrby', 'a' .. (n + 1), 7)"
        sum="local sum = 0 for n = 1, 100 do sum = sum + (redis.call('get', 'a' .. n) or 0) end return sum"
        redis-cli set count 0 >&2
        redis-benchmark -q -c 8 -n 2000000000 eval "$move" 0 >/dev/null &
        echo ready
        while read -r _; do
            kill -0 $!
            echo ok $(redis-cli get count) $(redis-cli eval "$sum" 0) $(redis-cli debug digest-value $(seq -f key:%g 0 97 299999) | md5sum)
        done
        sleep infinity"#;
    lives_through_three_generations(&testbed(), &Spec::new(&["/bin/sh", "-c", script]));
}

#[test]
fn postgresql_keeps_its_data_and_its_transactions() {
    let script = r#"set -e
        export PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):$PATH PGDATA=/dev/shm/data PGHOST=127.0.0.1 PGDATABASE=postgres
        { initdb --data-checksums --no-sync && pg_ctl start -o '-k /dev/shm' && pgbench -iq -s 2 && psql -c 'create extension amcheck'; } >&2
        pgbench -n -c 4 -T 3600 >&2 &
        echo ready
        while read -r _; do
            kill -0 $!
            pg_amcheck --heapallindexed -t 'pgbench*' >&2
            psql -AtF ' ' -c "select 'ok', count(*), coalesce(sum(delta), 0) - (select sum(abalance) from pgbench_accounts) from pgbench_history"
        done
        sleep infinity"#;
    let (mut spec, user) =
        (Spec::new(&["/bin/sh", "-c", script]), nix::unistd::User::from_name("postgres").unwrap().unwrap());
    spec.0["process"]["user"] = serde_json::json!({"uid": user.uid.as_raw(), "gid": user.gid.as_raw()});
    lives_through_three_generations(&testbed(), &spec);
}
