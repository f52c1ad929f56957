//! The manual's commands work, its links lead somewhere, and the messages that it quotes exist.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use runsnap_integration::{Testbed, files_in, succeed};

use crate::fake_gpu::{spec_with_pieces, with_fake_on_host};
use crate::support::*;
use crate::veth::{ADDRESS, Veth};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(repository().join(path)).unwrap()
}

pub fn all_files(path: PathBuf) -> Vec<PathBuf> {
    if path.is_dir() { files_in(&path).into_iter().flat_map(all_files).collect() } else { vec![path] }
}

/// What lies between each `start` and the next `end`.
pub fn between<'a>(text: &'a str, start: &str, end: &str) -> Vec<&'a str> {
    text.split(start).skip(1).map(|rest| rest.split(end).next().unwrap()).collect()
}

/// Runs the commands from a heading on, and returns their output and what the page says that it is.
fn follow(
    testbed: &Testbed,
    page: &str,
    heading: &str,
    containers: &str,
    edit: impl FnOnce(String) -> String,
) -> (String, Vec<String>) {
    let page = read(page);
    let setup = format!(
        r#"runsnap() {{ "$0" --root="$ROOT" --ignore-cgroups "$@"; }}
        trap 'for id in {containers}; do runsnap delete --force $id; done' EXIT
        "#
    );
    let script = setup + &edit(between(page.split_once(heading).unwrap().1, "```sh\n", "```").concat());
    let mut shell = Command::new("timeout");
    shell.args(["300", "bash", "-ec", &script]).arg(&testbed.runsnap).current_dir(testbed.path(""));
    shell.env("ROOT", testbed.path("root")).env("RUNSNAP_STATE_DIR", testbed.path("state"));
    shell.envs(testbed.variables.iter().cloned());
    (succeed(&mut shell).unwrap(), between(&page, "```text\n", "```").into_iter().map(String::from).collect())
}

/// Each request has the workload behind it check its GPU memory.
const MODEL_SERVER: &str = r#"
import http.server, subprocess, sys
model = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
model.stdout.readline()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        model.stdin.write(b"check\n")
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + model.stdout.readline())
    do_POST = do_GET
http.server.socketserver.TCPServer(("", 8000), Handler).serve_forever()
"#;

#[test]
fn two_models_take_turns_as_it_is_written() {
    let testbed = with_fake_on_host(testbed());
    let networks = [("chat", ADDRESS, 32), ("code", "10.77.0.3", 48)].map(|(name, address, mib)| {
        let (veth, mut spec) = (Veth::new(address), spec_with_pieces(&testbed, &format!("--allocations {mib}")));
        let arguments = spec.0["process"]["args"].as_array_mut().unwrap();
        arguments.splice(..0, ["/usr/bin/python3", "-c", MODEL_SERVER].map(Into::into));
        fs::rename(testbed.bundle(&veth.around(spec)).unwrap(), testbed.path(name)).unwrap();
        veth
    });
    let edit = |script: String| {
        let [chat, code] = networks.each_ref().map(|veth| &veth.outside);
        let curl = format!(
            r#"curl() {{
                [[ $* == *{ADDRESS}* ]] && client={chat} || client={code}
                ip netns exec $client curl --noproxy '*' "$@"
            }}"#
        );
        let script = script.replace("/srv/", "$PWD/").replace("10.0.0.", "10.77.0.");
        format!("{curl}\n{script}\nrunsnap suspended")
    };
    let (output, _) = follow(&testbed, "docs/suspend.md", "## Two models", "chat code", edit);
    let answers: Vec<_> = output.lines().filter(|line| line.starts_with("ok ")).collect();
    assert!(matches!(answers[..], [chat, code, again] if chat == again && chat != code), "{output}");
    assert!(output.lines().last().unwrap().starts_with("code ") && !output.contains("chat"), "{output}");
}

/// They need Redis and numpy, and `scripts/test` skips tests by this name.
mod real_programs {
    use super::*;

    #[test]
    fn getting_started_works_as_it_is_written() {
        let (output, expected) = follow(
            &testbed(),
            "docs/getting-started.md",
            "## Describe the container",
            "server first second",
            |script| script,
        );
        assert!(output.ends_with(&expected[0]), "{output}");
    }

    #[test]
    fn the_agents_loop_works_as_it_is_written_and_only_openssl_does_without_the_recipe() {
        let follow =
            |edit: fn(String) -> String| follow(&testbed(), "docs/agents.md", "## Start the", "agent left right", edit);
        let (output, expected) = follow(|script| script);
        assert_eq!(output, expected.concat());
        let (output, _) =
            follow(|script| script.replace("        refresh_if_copied()\n", "        ssl.RAND_bytes(1)\n"));
        assert!(output.contains("agent [1, 'again']\n1\n1\n3\n"), "{output}");
    }
}

#[test]
fn every_link_leads_to_a_page_and_a_heading() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && letter != '-', "")
    };
    let mut count = 0;
    for page in all_files(repository().join("docs")).into_iter().chain([repository().join("README.md")]) {
        for link in between(&read(&page), "](", ")").into_iter().filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists(), "{link} in {page:?}");
            let has_heading = read(target).lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            assert!(heading.is_empty() || has_heading, "{link} in {page:?}");
            count += 1;
        }
    }
    assert!(count > 0);
}

#[test]
fn troubleshooting_quotes_messages_that_exist() {
    let files = ["src", "runsc-hooks/src"].into_iter().flat_map(|folder| all_files(repository().join(folder)));
    let source: String = files.filter(|file| file.extension() == Some("rs".as_ref())).map(read).collect();
    // As the compiler joins the lines of a long string.
    let source: String = source.split("\\\n").map(str::trim_start).collect();
    let page = read("docs/troubleshooting.md");
    let rows = between(&page, "| The message says |", "\n\n").into_iter().flat_map(|table| table.lines().skip(2));
    let first_cells = rows.map(|row| row.split('|').nth(1).unwrap()).filter(|cell| !cell.contains("docker"));
    let quotes: Vec<_> = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    let missing: Vec<_> = quotes.iter().filter(|quote| !source.contains(**quote)).collect();
    assert!(!quotes.is_empty() && missing.is_empty(), "{missing:?}");
}
