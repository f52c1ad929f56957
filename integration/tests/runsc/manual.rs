//! The manual's commands work, its links lead somewhere, and the messages that it quotes exist.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use runsnap_integration::{files_in, succeed};

use crate::support::*;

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
fn between<'a>(text: &'a str, start: &str, end: &str) -> Vec<&'a str> {
    text.split(start).skip(1).map(|rest| rest.split(end).next().unwrap()).collect()
}

/// They need Redis and numpy, and `scripts/test` skips tests by this name.
mod real_programs {
    use super::*;

    /// Runs the commands from a heading on, and returns their output and what the page says that it is.
    fn follow(
        page: &str,
        heading: &str,
        containers: &str,
        edit: impl FnOnce(String) -> String,
    ) -> (String, Vec<String>) {
        let (testbed, page) = (testbed(), read(page));
        let setup = format!(
            r#"runsnap() {{ "$0" --root="$ROOT" --ignore-cgroups "$@"; }}
            trap 'for id in {containers}; do runsnap delete --force $id; done' EXIT
            "#
        );
        let script = setup + &edit(between(page.split_once(heading).unwrap().1, "```sh\n", "```").concat());
        let mut shell = Command::new("timeout");
        shell.args(["300", "bash", "-ec", &script]).arg(&testbed.runsnap).current_dir(testbed.path(""));
        shell.env("ROOT", testbed.path("root")).env("RUNSNAP_STATE_DIR", testbed.path("state"));
        (succeed(&mut shell).unwrap(), between(&page, "```text\n", "```").into_iter().map(String::from).collect())
    }

    #[test]
    fn getting_started_works_as_it_is_written() {
        let (output, expected) =
            follow("docs/getting-started.md", "## Describe the container", "server first second", |script| script);
        assert!(output.ends_with(&expected[0]), "{output}");
    }

    #[test]
    fn the_agents_loop_works_as_it_is_written_and_its_clones_are_alike_without_the_recipe() {
        let follow = |edit: fn(String) -> String| follow("docs/agents.md", "## Start the", "agent left right", edit);
        let (output, expected) = follow(|script| script);
        assert_eq!(output, expected.concat());
        let (output, _) =
            follow(|script| script.replace("        refresh_if_copied()\n", "        ssl.RAND_bytes(1)\n"));
        assert!(output.contains("agent [1, 'again']\n1\n1\n1\n"), "{output}");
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
