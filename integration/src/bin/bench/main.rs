//! Measures runsnap beside stock runsc. docs/performance.md explains the method.

mod agent;
mod cores;
mod crowd;
mod cycle;
mod driver;
mod first;
mod incremental;
mod measuring;
mod overheads;
mod pods;
mod remote;
mod safeguards;
mod shapes;
mod stock;
mod storage;
mod suspend;
mod table;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use runsnap_integration::{Spec, Testbed, Tool};
use storage::Storage;
use table::Table;

/// After a signal no new turn begins, so that the sandboxes are removed and the table is printed.
static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

fn goes_on() -> bool {
    !IS_INTERRUPTED.load(Relaxed)
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    /// The storage's own speed
    Storage,
    /// How fast all cores hash, copy and allocate memory
    Cores,
    /// 4 GiB of random memory
    Dense,
    /// The first checkpoint of dense, before any restore
    First,
    /// Snapshot sizes of memory that is mostly zeros or fragmented
    Sparse,
    /// How much is stored during a slow hook
    Hook,
    /// The pause of dense with --leave-running
    Pause,
    /// The same for 384 MiB that never hold still, and for a SysV segment of 16 TiB that is all but empty
    Restless,
    /// Fifty children of dense
    Lineage,
    /// A Python interpreter with a snapshot after each of 200 small steps
    Agent,
    /// --compression auto against none
    Compression,
    /// Eight restores at once
    Clones,
    /// A sandbox of 64 MiB
    Small,
    /// dense at a tenth of its size and in full
    Scale,
    /// dense through plain runsc's hook, and a verb that is only passed on
    Wrapping,
    /// What checking files costs a restore, and what fresh randomness costs a program
    Safeguards,
    /// Sixteen checkpoints at once, and a restore during four
    Crowd,
    /// push and pull beside rclone, with a local S3 server
    Transfer,
    /// A checkpoint straight into a bucket, beside a push alone
    Streaming,
    /// Restores from a URL over a slow link
    Url,
    /// The first restore of agent and the next, from a URL and from the storage
    Learning,
    /// A quarter of dense on an rclone mount
    Fuse,
    /// A Python server's pod under a kubelet: cold, restored, and beside an empty one
    Pods,
    /// 8 GiB of random GPU memory and 4 GiB of host memory
    GpuDense,
    /// A 3-billion-parameter Llama in PyTorch
    Llm,
    /// llm's suspend and resume, and two of them taking turns
    Suspend,
    /// The driver's cycle for 8 GiB, outside a sandbox
    Driver,
    /// What an application pays for a loop of allocating and freeing GPU memory
    GpuAllocations,
}

/// Measures runsnap beside stock runsc with its best flags
#[derive(Parser)]
pub struct Options {
    /// Where snapshots go; give several to compare storage
    #[arg(default_value = "/var/tmp")]
    directories: Vec<PathBuf>,
    #[arg(long, value_enum, value_delimiter = ',', default_value = "storage,cores,dense,sparse,hook")]
    scenarios: Vec<Scenario>,
    /// Measured rounds, after one that warms up; with 0, gpu-dense and llm take only first checkpoints
    #[arg(long, default_value_t = 5)]
    rounds: u16,
    /// MiB of host memory in dense and gpu-dense; the other sizes follow from it
    #[arg(long, default_value_t = 4096)]
    size: u64,
    /// MiB of GPU memory in gpu-dense, by default twice --size; llm fills it with further weights
    #[arg(long)]
    gpu_size: Option<u64>,
    /// MiB of pinned host memory in gpu-dense, nearly all zeros
    #[arg(long, default_value_t = 0)]
    pinned: u64,
    /// In dense, gpu-dense and llm, also take children after a restore and a 1% change, left running and not
    #[arg(long)]
    children: bool,
    /// In the same, also run with --compression=none
    #[arg(long)]
    uncompressed: bool,
    /// In the same, leave stock runsc out, as for a size whose buffer and image the host cannot hold
    #[arg(long)]
    alone: bool,
    /// NVIDIA's cuda-checkpoint, for the stock side of the GPU scenarios
    #[arg(long)]
    cuda_checkpoint: Option<PathBuf>,
    /// In gpu-dense and llm, how often the workloads are started for a first checkpoint
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    starts: u16,
    /// In the same, also run runsnap with the libcuda.so.1 of each of these directories
    #[arg(long, value_name = "DIR", value_delimiter = ',')]
    libcuda: Vec<PathBuf>,
    /// A Python with torch and transformers, under /usr or /opt
    #[arg(long, default_value = "/usr/bin/python3")]
    python: String,
    /// Keep the latest timelines of dense, gpu-dense, llm and url here
    #[arg(long, value_name = "DIR")]
    timelines: Option<PathBuf>,
    /// Write the JSON here instead of after the table
    #[arg(long)]
    json: Option<PathBuf>,
}

impl Options {
    fn nvidia_tool(&self) -> Result<PathBuf> {
        Ok(self.cuda_checkpoint.as_ref().context("the GPU scenarios need --cuda-checkpoint")?.canonicalize()?)
    }

    /// Round 0 warms up. The sides take turns to go first.
    fn turns(&self) -> impl Iterator<Item = (u16, Tool)> {
        let order = [[Tool::Runsc, Tool::Runsnap], [Tool::Runsnap, Tool::Runsc]];
        (0..=self.rounds)
            .flat_map(move |round| order[usize::from(round % 2)].map(|tool| (round, tool)))
            .take_while(|_| goes_on())
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    ctrlc::set_handler(|| IS_INTERRUPTED.store(true, Relaxed))?;
    let storages =
        options.directories.iter().map(|directory| Storage::in_directory(directory)).collect::<Result<Vec<_>>>()?;
    let mut table = Table::default();
    // What was measured is printed even if a later scenario fails.
    let outcome = options
        .scenarios
        .iter()
        .take_while(|_| goes_on())
        .try_for_each(|scenario| measure(*scenario, &options, &storages, &mut table));
    print!("{table}");
    match &options.json {
        Some(path) => std::fs::write(path, table.json()?)?,
        None => println!("{}", table.json()?),
    }
    ensure!(goes_on(), "interrupted; the table has what was measured until then");
    outcome
}

type OnStorage = fn(&Testbed, &Options, &Storage, &mut Table) -> Result<()>;

fn measure(scenario: Scenario, options: &Options, storages: &[Storage], table: &mut Table) -> Result<()> {
    let (testbed, size) = (Testbed::new()?, options.size);
    let on_gpu = |spec: Spec| options.nvidia_tool().map(|tool| spec.with_gpu().bind(tool, stock::NVIDIA_TOOL, "ro"));
    let mut on_each =
        |scenario: OnStorage| storages.iter().try_for_each(|storage| scenario(&testbed, options, storage, table));
    let (name, spec) = match scenario {
        Scenario::Storage => return storages.iter().try_for_each(|storage| storage.measure(options, table)),
        Scenario::Cores => return cores::measure(options, table),
        Scenario::Sparse => return shapes::sparse(&testbed, options, &storages[0], table),
        Scenario::First => return on_each(first::checkpoint),
        Scenario::Hook => return on_each(shapes::slow_hook),
        Scenario::Pause => return on_each(incremental::pause),
        Scenario::Restless => return on_each(incremental::restless),
        Scenario::Lineage => return on_each(incremental::lineage),
        Scenario::Agent => return on_each(agent::measure),
        Scenario::Compression => return on_each(incremental::compression),
        Scenario::Clones => return on_each(incremental::clones),
        Scenario::Scale => return on_each(overheads::scale),
        Scenario::Wrapping => return on_each(overheads::wrapping),
        Scenario::Safeguards => return on_each(safeguards::checks).and_then(|()| on_each(safeguards::randomness)),
        Scenario::Crowd => return on_each(crowd::checkpoints).and_then(|()| on_each(crowd::restore_among_checkpoints)),
        Scenario::Transfer => return on_each(remote::transfer),
        Scenario::Streaming => return on_each(remote::streaming),
        Scenario::Url => return on_each(remote::restore_from_url),
        Scenario::Learning => return on_each(remote::learned_pages),
        Scenario::Fuse => return remote::fuse(&testbed, options, table),
        Scenario::Pods => return pods::measure(options, table),
        Scenario::Small => ("small", Spec::workload("--dense 64")),
        Scenario::Suspend => {
            return suspend::measure(&testbed, options, &on_gpu(llm(&testbed.path("llm.py"), options)?)?, table);
        }
        Scenario::Driver => return driver::measure(&testbed, options, table),
        Scenario::GpuAllocations => return overheads::gpu_allocations(&testbed, options, table),
        Scenario::Dense => ("dense", Spec::workload(&format!("--dense {size}"))),
        Scenario::GpuDense => (
            "gpu-dense",
            on_gpu(Spec::workload(&format!(
                "--dense {size} --gpu {} --pinned {}",
                options.gpu_size.unwrap_or(2 * size),
                options.pinned
            )))?,
        ),
        Scenario::Llm => ("llm", on_gpu(llm(&testbed.path("llm.py"), options)?)?),
    };
    cycle::measure(&testbed, options, name, &spec, storages, table)
}

fn llm(script: &Path, options: &Options) -> Result<Spec> {
    std::fs::write(script, include_str!("../../../llm.py"))?;
    let mib = options.gpu_size.unwrap_or(0).to_string();
    Ok(Spec::new(&[&options.python, "/llm.py", &mib]).bind(script, "/llm.py", "ro"))
}
