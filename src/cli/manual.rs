//! `completions` and `man`, made from the same definitions as `--help`.

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_mangen::Man;
use serde_json::json;

use super::output::Format;
use super::verbs::Cli;

#[derive(clap::Args)]
#[command(mut_args(super::boolean))]
pub struct Completions {
    shell: clap_complete::Shell,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
#[command(mut_args(super::boolean))]
pub struct Page {
    #[command(flatten)]
    format: Format,
}

fn print(format: &Format, bytes: Vec<u8>) -> Result<u8> {
    let text = String::from_utf8(bytes)?.replace('\t', "    ");
    format.print(&json!({"text": text}), &text)
}

pub fn completions(Completions { shell, format }: &Completions) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(*shell, &mut Cli::command(), "runsnap", &mut script);
    print(format, script)
}

/// One page, with a section for each verb.
pub fn man(Page { format }: &Page) -> Result<u8> {
    let mut page = Vec::new();
    let mut command = Cli::command();
    command.build();
    let top = Man::new(command.clone());
    for section in [Man::render_title, Man::render_name_section, Man::render_synopsis_section] {
        section(&top, &mut page)?;
    }
    page.extend(preformatted("DESCRIPTION", &command.get_after_help().map(ToString::to_string).unwrap_or_default()));
    for verb in command.get_subcommands_mut() {
        let help = Command::render_help(verb).to_string();
        page.extend(preformatted(&verb.get_name().to_uppercase(), &help));
    }
    print(format, page)
}

fn preformatted(title: &str, text: &str) -> Vec<u8> {
    let lines: String =
        text.lines().map(|line| format!("\\&{}\n", line.replace('\\', "\\e").replace('-', "\\-"))).collect();
    format!(".SH {title}\n.nf\n{lines}.fi\n").into_bytes()
}
