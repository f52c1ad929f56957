//! The program inside the test sandboxes. It builds the memory that its flags ask for, prints
//! `ready`, and then answers one line for each command on standard input:
//!
//! - `result`, `check`: `ok` and a checksum if all its memory is intact, otherwise `corrupt`
//! - `peek`, `tenth`: the same for the last page alone, and for a tenth of the random memory
//! - `mutate N`: rewrites N percent of each region
//! - `count`: how often its ticker has run
//! - `stall`: the ticker's longest gap since the last `stall`, in seconds
//! - `save checkpoint`, `save fscheckpoint`: starts one itself, and says how it has ended
//! - `clear`: overwrites half of the fake GPU with zeros
//! - `cuda dlsym|proc NAME ARGUMENT...`: makes a driver call, and gives `ok` and its result
//! - `allocations COMMAND`: see `Allocations::answer`
//! - `sharing COMMAND`: see `Sharing::answer`
//! - `child COMMAND`: passes a command on to the first child
//! - `release`: lets the server answer its clients' `wait`
//! - `exit N`

#[allow(unsafe_code)]
mod allocations;
mod churn;
#[allow(unsafe_code)]
mod driver;
#[allow(unsafe_code)]
mod gpu;
mod hook;
mod memory;
#[allow(unsafe_code)]
mod segment;
mod server;
#[allow(unsafe_code)]
mod sharing;

use std::io::BufRead;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use allocations::Allocations;
use anyhow::{Context, Result, bail};
use clap::Parser;
use memory::{MIB, PAGE, Region};
use runsnap_integration::Conversation;
use sharing::Sharing;

#[derive(Parser)]
struct Options {
    /// MiB of random memory
    #[arg(long, default_value_t = 0)]
    dense: usize,
    /// MiB of random memory that compresses as bf16 weights do
    #[arg(long, default_value_t = 0)]
    weights: usize,
    /// MiB of touched zeros behind the random memory
    #[arg(long, default_value_t = 0)]
    zero_tail: usize,
    /// MiB of memory in which every second 64 MiB is touched zeros
    #[arg(long, default_value_t = 0)]
    stripes: usize,
    /// A number of mappings of a few pages, some of them zero
    #[arg(long, default_value_t = 0)]
    mappings: usize,
    /// MiB of memory that threads rewrite, free and map again without rest
    #[arg(long, default_value_t = 0)]
    churn: usize,
    /// MiB of random GPU memory
    #[arg(long, default_value_t = 0)]
    gpu: usize,
    /// MiB of pinned host memory beside that, of which one page in each 64 MiB is not zeros
    #[arg(long, default_value_t = 0)]
    pinned: usize,
    /// MiB on the fake GPU, of which the second quarter is zeros
    #[arg(long, default_value_t = 0)]
    fake_gpu: usize,
    /// MiB in one GPU allocation, beside three of 16 MiB from cuMemCreate
    #[arg(long, default_value_t = 0)]
    allocations: usize,
    /// On how many GPUs those are made
    #[arg(long, default_value_t = 1)]
    gpus: i32,
    /// Threads that use further such allocations without rest
    #[arg(long, default_value_t = 0)]
    busy: usize,
    /// Share GPU memory and events with the first child, or without one, with the parent
    #[arg(long)]
    shares: bool,
    /// Keep a copy of the random memory in this file too
    #[arg(long)]
    file: Option<PathBuf>,
    /// Start another workload with these comma-separated flags
    #[arg(long, allow_hyphen_values = true)]
    child: Vec<String>,
    /// Fork a process that only sleeps
    #[arg(long)]
    helper: bool,
    /// Run a thread that wakes every millisecond
    #[arg(long)]
    ticker: bool,
    /// Run a TCP server on this port
    #[arg(long)]
    serve: Option<u16>,
    /// MiB of memory that a thread overwrites as fast as it can
    #[arg(long, default_value_t = 0)]
    sweep: usize,
    /// GiB of a SysV segment, of which 16 pages are touched
    #[arg(long, default_value_t = 0)]
    segment: usize,
    #[command(subcommand)]
    hook: Option<hook::Hook>,
}

static TICKS: AtomicU64 = AtomicU64::new(0);
static LONGEST_GAP_MICROSECONDS: AtomicU64 = AtomicU64::new(0);

struct Workload {
    regions: Vec<Region>,
    file: Option<(PathBuf, u64)>,
    churn: Option<churn::Churn>,
    gpus: Vec<Box<dyn gpu::Gpu>>,
    allocations: Option<Allocations>,
    children: Vec<Conversation>,
    sharing: Option<Sharing>,
    shared_turns: u64,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(hook) = &options.hook {
        return hook.run();
    }
    let mut workload = Workload::build(&options)?;
    println!("ready");
    for line in std::io::stdin().lock().lines() {
        println!("{}", workload.answer(&line?)?);
    }
    // A real server does not end because the caller of `--detach` has gone.
    loop {
        std::thread::park();
    }
}

impl Workload {
    fn build(options: &Options) -> Result<Self> {
        let gpus = gpu::open(options.gpu * MIB, options.pinned * MIB, options.fake_gpu * MIB)?;
        let allocate = || Allocations::new(options.allocations * MIB, options.gpus, options.busy);
        let allocations = (options.allocations > 0).then(allocate).transpose()?;
        let (dense, stripe) = (options.dense * MIB / PAGE, 64 * MIB / PAGE);
        let mut regions = vec![Region::new(options.stripes * MIB, |page| page / stripe % 2 == 0)?];
        regions.push(Region::new(options.weights * MIB, |_| true)?.into_weights());
        for number in 0..options.mappings {
            regions.push(Region::new((2 + number % 23) * PAGE, |page| page % 4 != 1)?);
        }
        regions.push(Region::new((options.dense + options.zero_tail) * MIB, |page| page < dense)?);
        let last = &regions[regions.len() - 1];
        let write = |path: &PathBuf| {
            std::fs::write(path, last.bytes()).map(|()| (path.clone(), memory::checksum(last.bytes())))
        };
        let file = options.file.as_ref().map(write).transpose()?;
        let start = |flags: &String| {
            let mut child = Command::new(std::env::current_exe()?);
            let mut child = child.args(flags.split(',')).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            let mut conversation = Conversation::with(&mut child)?;
            conversation.expect_ready().map(|()| conversation)
        };
        let mut sharing = options.shares.then(|| Sharing::new(!options.child.is_empty())).transpose()?;
        let mut children = options.child.iter().map(start).collect::<Result<Vec<_>>>()?;
        if let Some((sharing, child)) = sharing.as_mut().zip(children.first_mut()) {
            child.confirm(&format!("sharing open {}", sharing.handles))?;
            sharing.answer(&child.confirm("sharing handles")?.replacen("ok", "open", 1))?;
        }
        if options.helper {
            gpu::fork_helper()?;
        }
        options.serve.map(server::start).transpose()?;
        if options.sweep > 0 {
            churn::sweep(options.sweep * MIB);
        }
        if options.segment > 0 {
            segment::touch(options.segment << 30)?;
        }
        if options.ticker {
            std::thread::spawn(tick);
        }
        Ok(Self {
            regions,
            file,
            churn: (options.churn > 0).then(|| churn::Churn::start(options.churn * MIB)),
            gpus,
            allocations,
            children,
            sharing,
            shared_turns: 0,
        })
    }

    fn answer(&mut self, line: &str) -> Result<String> {
        let verdict = |sum: Option<u64>| sum.map_or("corrupt".into(), |sum| format!("ok {sum:016x}"));
        Ok(match line.split_once(' ').unwrap_or((line, "")) {
            ("result" | "check", _) => verdict(self.check()?),
            ("peek", _) => verdict(self.regions.last().and_then(Region::check_last_page)),
            ("tenth", _) => verdict(self.regions.last().and_then(Region::check_tenth)),
            ("mutate", percent) => {
                let percent = percent.parse()?;
                self.regions.iter_mut().for_each(|region| region.rewrite(percent));
                self.allocations.iter_mut().try_for_each(|allocations| allocations.rewrite(percent))?;
                verdict(self.check()?)
            }
            ("clear", _) => {
                self.gpus.iter_mut().try_for_each(|gpu| gpu.clear_half())?;
                verdict(self.check()?)
            }
            ("cuda", call) => format!("ok {}", gpu::call_driver(call)?),
            ("allocations", line) => {
                format!("ok {}", self.allocations.as_mut().context("there are none")?.answer(line)?)
            }
            ("sharing", line) => format!("ok {}", self.sharing.as_mut().context("nothing is shared")?.answer(line)?),
            ("child", command) if !self.children.is_empty() => self.children[0].ask(command)?,
            ("release", _) => (server::release(), "ok released".into()).1,
            ("count", _) => TICKS.load(Relaxed).to_string(),
            ("stall", _) => {
                // Lets the ticker see the end of a gap that has only just ended.
                std::thread::sleep(Duration::from_millis(20));
                (LONGEST_GAP_MICROSECONDS.swap(0, Relaxed) as f64 / 1e6).to_string()
            }
            ("save", kind) => {
                let mut trigger =
                    std::fs::File::options().read(true).write(true).open(format!("/proc/gvisor/{kind}"))?;
                std::io::Write::write_all(&mut trigger, b"1")?;
                std::io::read_to_string(trigger)?.trim().into()
            }
            ("exit", status) => std::process::exit(status.parse()?),
            _ => bail!("unknown command {line:?}"),
        })
    }

    fn check(&mut self) -> Result<Option<u64>> {
        let mut sums: Vec<Option<u64>> = self.regions.iter().map(Region::check).collect();
        for gpu in &self.gpus {
            sums.push(gpu.check()?);
        }
        sums.extend(self.allocations.as_ref().map(Allocations::check).transpose()?);
        if let Some((sharing, child)) = self.sharing.as_mut().zip(self.children.first_mut()) {
            let ours = sharing.answer(&format!("turn {}", self.shared_turns))?;
            let theirs = child.confirm(&format!("sharing turn {}", self.shared_turns + 1))?;
            self.shared_turns += 2;
            sums.push(ours.parse().ok().filter(|_| theirs[3..] == ours));
        }
        for child in &mut self.children {
            sums.push(child.ask("check")?.strip_prefix("ok ").and_then(|sum| u64::from_str_radix(sum, 16).ok()));
        }
        if let Some((path, expected)) = &self.file {
            sums.push(Some(memory::checksum(&std::fs::read(path)?)).filter(|sum| sum == expected));
        }
        sums.extend(self.churn.iter().map(|churn| churn.survives_a_round().then_some(0)));
        Ok(sums.into_iter().try_fold(0u64, |total, sum| Some(total.rotate_left(1) ^ sum?)))
    }
}

fn tick() {
    loop {
        let before = Instant::now();
        std::thread::sleep(Duration::from_millis(1));
        TICKS.fetch_add(1, Relaxed);
        LONGEST_GAP_MICROSECONDS.fetch_max(before.elapsed().as_micros() as u64, Relaxed);
    }
}
