//! Clones draw their own keys, and nothing else changes for their programs.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

use runsnap_integration::{Sandbox, Spec, Testbed, Tool, succeed};

use crate::manual::{between, read};
use crate::support::*;

/// The original goes on beside them.
fn with_clones<'a>(testbed: &'a Testbed, original: Sandbox<'a>) -> [Sandbox<'a>; 3] {
    let snapshot = testbed.path(&format!("snapshot-{}", original.id));
    let report = original.snapshot(&snapshot, &["--leave-running"]).unwrap();
    assert_eq!(own_fallbacks(&report), [""; 0]);
    let [a, b] = [(); 2].map(|()| testbed.restore(Tool::Runsnap, &snapshot, &original.bundle, &[]).unwrap());
    [original, a, b]
}

fn different_answers(sandboxes: &mut [Sandbox], question: &str) -> usize {
    let ask = |sandbox: &mut Sandbox| {
        sandbox.confirm(question).unwrap_or_else(|error| panic!("{error}: {}", sandbox.errors()))
    };
    HashSet::<String>::from_iter(sandboxes.iter_mut().map(ask)).len()
}

/// It asks for its pid in the way that OpenSSL does, also from a signal handler and around a draw.
const DRAWER: &str = r#"
#include <openssl/rand.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
static int known, lies;
static void check(int signal) { if (getpid() != known) known = getpid(), lies++; }
int main() {
    unsigned long drawn;
    char line[99];
    known = syscall(SYS_getpid), signal(SIGUSR1, check), RAND_bytes((void *)&drawn, 8), puts("ready");
    while (fflush(stdout), fgets(line, 99, stdin)) {
        check(0), RAND_priv_bytes((void *)&drawn, 8), raise(SIGUSR1), check(0);
        printf("%s %lx\n", lies ? "lied" : "ok", drawn);
    }
}
"#;

#[test]
fn openssl_is_fresh_however_it_is_linked_and_no_other_caller_gets_a_false_pid() {
    let testbed = testbed();
    let builds: [(&[&str], &str); 4] = [
        (&["-lcrypto"], "off"),
        (&["-lcrypto"], "on"),
        (&["-l:libcrypto.a", "-s", "-O2"], "off"),
        (&["-l:libcrypto.a", "-s", "-no-pie", "-fno-plt"], "off"),
    ];
    for (number, (flags, gpu_hooks)) in builds.into_iter().enumerate() {
        let program = compile(&testbed, &format!("drawer{number}"), DRAWER, flags);
        let spec = Spec::new(&["env", "-i", "/drawer"]).bind(program, "/drawer", "ro");
        let original = testbed.start(Tool::Runsnap, &spec.annotate("dev.runsnap.gpu-hooks", gpu_hooks)).unwrap();
        let mut sandboxes = with_clones(&testbed, original);
        assert_eq!(different_answers(&mut sandboxes, ""), 3, "{flags:?}");
        let [.., clone] = sandboxes;
        assert_eq!(different_answers(&mut with_clones(&testbed, clone), ""), 3, "{flags:?}");
    }
}

#[test]
fn without_the_library_clones_are_alike_and_the_checkpoint_says_so() {
    let testbed = testbed();
    let spec = Spec::python("import ssl; ssl.RAND_bytes(1)").variable("RUNSNAP_PRELOAD", "off");
    let (original, snapshot) = (testbed.start(Tool::Runsnap, &spec).unwrap(), testbed.path("snapshot"));
    assert_eq!(original.state().unwrap()["bundle"], original.bundle.to_str().unwrap());
    assert_eq!(own_fallbacks(&original.snapshot(&snapshot, &[]).unwrap()), ["shared_randomness"]);
    let mut clones = [(); 2].map(|()| testbed.restore(Tool::Runsnap, &snapshot, &original.bundle, &[]).unwrap());
    assert_eq!(different_answers(&mut clones, "ssl.RAND_bytes(16)"), 1);
}

#[test]
fn the_library_needs_only_an_old_libc_and_is_not_missed_after_a_chroot() {
    let testbed = testbed();
    let script = "import subprocess
for name in 'lib', 'lib64', 'usr': os.makedirs('/jail/' + name); subprocess.check_call(['mount', '--bind', '/' + name, '/jail/' + name])";
    let mut spec = Spec::python(script);
    let rights = ["CAP_SYS_ADMIN", "CAP_SYS_CHROOT"];
    spec.0["process"]["capabilities"] =
        serde_json::json!({"bounding": rights, "effective": rights, "permitted": rights});
    let mut sandbox = testbed.start(Tool::Runsnap, &spec).unwrap();
    assert_eq!(
        sandbox.confirm("subprocess.getoutput('/usr/sbin/chroot /jail /usr/bin/echo quiet')").unwrap(),
        "ok quiet"
    );
    let library = format!("{}/programs/librunsnap-clones.so", sandbox.state().unwrap()["bundle"].as_str().unwrap());
    let needs = succeed(Command::new("objdump").args(["-p", &library])).unwrap();
    let needs =
        Vec::from_iter(needs.split_whitespace().filter(|word| word.starts_with("lib") || word.starts_with("GLIBC")));
    assert_eq!(needs, ["libc.so.6", "libc.so.6:", "GLIBC_2.2.5"]);
    crate::portability::stops_no_kind_of_program(&testbed, library.as_ref());
}

#[test]
fn a_script_does_not_see_the_variable_and_a_host_that_went_down_keeps_no_bundle() {
    let testbed = testbed();
    let script = "echo ready; echo ok ${LD_PRELOAD-unset} $(grep -c -m 1 librunsnap-clones /proc/self/maps); sleep 99";
    let mut sandbox = testbed.start(Tool::Runsnap, &Spec::new(&["/bin/bash", "-c", script])).unwrap();
    assert_eq!(sandbox.read().unwrap(), "ok unset 1");
    let own = sandbox.state().unwrap()["bundle"].as_str().unwrap().to_owned();
    let earlier = format!("{}-boot00-x", own.rsplitn(3, '-').last().unwrap());
    succeed(Command::new("cp").args(["-r", &own, &earlier])).unwrap();
    succeed(Command::new("touch").args(["-d", "@0", &earlier])).unwrap();
    drop(start(&testbed, ""));
    assert_eq!(runsnap_integration::files_in(&testbed.path("state/bundles")), [own]);
}

/// They need Node, Java, Go and nginx, and `scripts/test` skips tests by this name.
mod real_programs {
    use super::*;

    /// `program` gets the generators and the remedies of the manual's table. It answers a number with a draw from that
    /// generator, and `mend` by applying the remedies.
    fn holds_for(language: &str, testbed: &Testbed, program: impl FnOnce(&[&str], &[&str]) -> Spec) {
        let page = read("docs/randomness.md");
        let table =
            between(&page, &format!("### {language}\n"), "\n#")[0].lines().filter(|line| line.starts_with("| `"));
        let rows = Vec::from_iter(table.map(|row| Vec::from_iter(row.split('|').skip(1).map(str::trim))));
        let code = |column: usize| {
            Vec::from_iter(rows.iter().filter_map(|row| row[column].strip_prefix('`')?.strip_suffix('`')))
        };
        let mut original = testbed.start(Tool::Runsnap, &program(&code(0), &code(2))).unwrap();
        (0..rows.len()).for_each(|number| drop(original.confirm(&number.to_string()).unwrap()));
        let mut sandboxes = with_clones(testbed, original);
        for is_mended in [false, true] {
            for (number, row) in rows.iter().enumerate() {
                let is_fresh = row[1] == "yes" || (is_mended && row[2].starts_with('`'));
                let count = different_answers(&mut sandboxes, &number.to_string());
                assert_eq!(count, if is_fresh { 3 } else { 1 }, "{row:?}, mended: {is_mended}");
            }
            different_answers(&mut sandboxes, "mend");
        }
        assert!(rows.len() >= 3);
    }

    fn numbered(generators: &[&str], case: impl Fn(usize, &str) -> String) -> String {
        generators.iter().enumerate().map(|(number, generator)| case(number, generator)).collect()
    }

    #[test]
    fn pythons_generators_are_as_the_manual_says() {
        holds_for("Python", &testbed(), |generators, remedies| {
            let program = format!(
                "import numpy, os, random, secrets, ssl, sys, uuid
generator = numpy.random.default_rng()
print('ready', flush=True)
for line in sys.stdin: print('ok', exec({:?}) if line == 'mend\\n' else eval({generators:?}[int(line)]), flush=True)",
                remedies.join(";")
            );
            Spec::new(&["/usr/bin/python3", "-c", &program])
        });
    }

    #[test]
    fn nodes_generators_are_as_the_manual_says() {
        holds_for("Node", &testbed(), |generators, _| {
            let program = format!(
                "const crypto = require('crypto');
                require('readline').createInterface({{input: process.stdin}})
                    .on('line', (line) => console.log('ok', JSON.stringify(eval({generators:?}[line]))));
                console.log('ready');"
            );
            Spec::new(&["node", "-e", &format!("{{ {program} }}")])
        });
    }

    #[test]
    fn nodes_functions_and_its_options_behave_as_before() {
        let program = "import { randomInt, randomUUID } from 'crypto';
            const code = (call) => { try { call() } catch (error) { return error.code } };
            const seen = new Set(Array.from({length: 999}, () => randomInt(-2, 3) + ' ' + randomInt(2)));
            console.log(process.env.NODE_OPTIONS, seen.size, randomUUID().length, randomUUID({}).length,
                code(() => randomInt(0)), code(() => randomInt(1, 2, 3)), code(() => randomUUID(1)));
            randomInt(1, (...given) => randomInt(7, 8, (...more) => console.log(given, more)));";
        let testbed = testbed();
        let sandbox = start(&testbed, "");
        for options in [&["-u", "NODE_OPTIONS"][..], &["NODE_OPTIONS=--no-warnings"]] {
            let words = [options, &["node", "--input-type=module", "-e", program]].concat();
            let inside = succeed(testbed.command(Tool::Runsnap, "exec").args([&sandbox.id, "env"]).args(&words));
            assert_eq!(inside.unwrap(), succeed(Command::new("env").args(&words)).unwrap());
        }
    }

    #[test]
    fn javas_generators_are_as_the_manual_says() {
        let testbed = testbed();
        holds_for("Java", &testbed, |generators, remedies| {
            let cases =
                numbered(generators, |number, generator| format!("case \"{number}\": drawn = {generator}; break;\n"));
            let program = format!(
                r#"import java.security.*; import java.util.*; import java.util.concurrent.*;
                class Draw {{ public static void main(String[] words) throws Exception {{
                    SecureRandom secure = new SecureRandom(), drbg = SecureRandom.getInstance("DRBG");
                    Random random = new Random();
                    System.out.println("ready");
                    for (Scanner lines = new Scanner(System.in); lines.hasNextLine();) {{
                        Object drawn = "";
                        switch (lines.nextLine()) {{ {cases} default: {}; }}
                        System.out.println("ok " + drawn);
                    }}
                }} }}"#,
                remedies.join(";")
            );
            fs::write(testbed.path("Draw.java"), program).unwrap();
            Spec::new(&["java", "/Draw.java"]).bind(testbed.path("Draw.java"), "/Draw.java", "ro")
        });
    }

    #[test]
    fn gos_generators_are_as_the_manual_says() {
        let testbed = testbed();
        holds_for("Go", &testbed, |generators, remedies| {
            let cases = numbered(generators, |number, generator| format!("case \"{number}\": say({generator})\n"));
            let program = format!(
                r#"package main
                import ("bufio"; crypto "crypto/rand"; "fmt"; "math/big"; "math/rand"; "os"; "runtime")
                func say(drawn ...interface{{}}) {{ fmt.Println("ok", drawn) }}
                func main() {{
                    runtime.LockOSThread()
                    limit, source := big.NewInt(1 << 62), rand.New(rand.NewSource(rand.Int63()))
                    fmt.Println("ready")
                    for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {{
                        switch lines.Text() {{
                        {cases} default: {}; say()
                        }}
                    }}
                }}"#,
                remedies.join(";")
            );
            fs::write(testbed.path("draw.go"), program).unwrap();
            let mut build = Command::new("go");
            succeed(
                build.args(["build", "draw.go"]).current_dir(testbed.path("")).env("GOCACHE", testbed.path("cache")),
            )
            .unwrap();
            Spec::new(&["/draw"]).bind(testbed.path("draw"), "/draw", "ro")
        });
    }

    #[test]
    fn replicas_of_nginx_send_their_own_server_random_and_key() {
        let testbed = testbed();
        let script = r#"set -e; cd /dev/shm
            openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=x 2>/dev/null
            echo 'user root; pid pid; error_log stderr; events {} http { access_log off; ssl_certificate cert; ssl_certificate_key key;
                client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
                server { listen 443 ssl; } }' >conf
            /usr/sbin/nginx -e stderr -p . -c conf
            echo ready
            while read -r field; do
                openssl s_client -connect 127.0.0.1:443 -tls1_2 -trace </dev/null >trace 2>&1
                echo ok $(sed -n '/ServerHello,/,$p' trace | grep -m 1 "$field")
            done"#;
        let mut spec = Spec::new(&["/bin/sh", "-c", script]);
        let rights = ["CAP_CHOWN", "CAP_SETUID", "CAP_SETGID", "CAP_NET_BIND_SERVICE"];
        spec.0["process"]["capabilities"] =
            serde_json::json!({"bounding": rights, "effective": rights, "permitted": rights});
        for field in ["random_bytes", "point (len"] {
            let mut original = testbed.start(Tool::Runsnap, &spec).unwrap();
            assert!(original.confirm(field).unwrap().contains(field));
            assert_eq!(different_answers(&mut with_clones(&testbed, original), field), 3, "{field}");
        }
    }
}
