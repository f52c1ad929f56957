use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{ADDITIONS, EXCHANGE, PROGRAMS};
use crate::disk::{Directory, DiskFile};
use crate::error::Incompatible;
use crate::gofer::STATE_FILE;
use crate::gpu::programs;
use crate::operation::facts::Facts;
use crate::runsc::additions::Programs;
use crate::runsc::header::Header;
use crate::runsc::spec::Spec;
use crate::runsc::{gofer_options, stock_image};
use crate::store::{Loader, MANIFEST_FILE, Snapshot};
use crate::sys::paths::absolute_text_path;

/// Returns what it wrote. The file by which runsc knows an image comes last.
pub fn export(loader: &Loader, target: &Path) -> Result<Vec<PathBuf>> {
    let (snapshot, target) = (loader.snapshot(), absolute_text_path(target)?);
    let (facts, shown) = (Facts::of(snapshot)?, target.display());
    ensure!(
        !facts.has_gpu_state_on_host(),
        Incompatible(format!(
            "{} holds GPU buffers that runsc's files cannot express; restore it, and take a snapshot with --gpu-buffer=sandbox",
            snapshot.path.display()
        ))
    );
    let directory = Directory::ensure(&snapshot.context, &target)
        .with_context(|| format!("cannot write to {shown}; choose another directory"))?;
    let is_taken = stock_image::exists(&target)
        || [MANIFEST_FILE, gofer_options::FILE_NAME].iter().any(|name| directory.has(name));
    let lock = directory.try_lock();
    ensure!(
        !matches!(lock, Ok(false)) && !is_taken,
        "{shown} is in use for another image; choose another directory or remove it"
    );

    let mut names: Vec<&str> =
        facts.kind.files().iter().copied().filter(|name| snapshot.streams().contains_key(*name)).collect();
    // Without the lock, a draft may be that of an export which is under way.
    ensure!(
        lock.is_ok() || directory.names()?.is_empty(),
        "{shown} cannot be locked, and is not empty; choose an empty directory"
    );
    let is_unfinished = |name: &&str| directory.has(&format!("{name}.draft"));
    let mut in_the_way = names.iter().chain(&[PROGRAMS, EXCHANGE, ADDITIONS]).filter(|name| directory.has(name));
    if let Some(name) = in_the_way.next().filter(|_| !names.iter().any(is_unfinished)) {
        anyhow::bail!("{shown} already has a {name}; move that away or choose another directory");
    }
    names.sort_by_key(|name| stock_image::MARKERS.contains(name));
    let mut written = Vec::new();
    let outcome = write(loader, &facts, &directory, &names, &mut written);
    if outcome.is_err() {
        for path in &written {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        }
        directory.remove_created();
    }
    outcome.with_context(|| format!("cannot export to {shown}")).map(|()| written)
}

fn write(
    loader: &Loader,
    facts: &Facts,
    directory: &Directory,
    names: &[&str],
    written: &mut Vec<PathBuf>,
) -> Result<()> {
    let streams = loader.snapshot().streams();
    ensure!(facts.kind.is_whole(|name| streams.contains_key(name)), "the snapshot lacks some of runsc's files");
    let needed: u64 = names.iter().map(|name| streams[*name].len() - streams[*name].zero_bytes()).sum();
    ensure!(directory.free_bytes().is_none_or(|free| free >= needed), "it needs {} MiB; free some space", needed >> 20);
    directory.context.begin_phase("export", needed);
    // All first, so that for as long as the export is unfinished, a draft marks the other files as ours.
    let mut drafts = Vec::new();
    for name in names {
        let draft = format!("{name}.draft");
        let _ = directory.remove(&draft);
        drafts.push((name, directory.create(&draft)?, draft.clone()));
        written.push(directory.path.join(draft));
    }
    write_additions(loader.snapshot(), facts, &directory.path, written)?;
    for (name, file, draft) in drafts {
        loader.extract(name, file.try_clone()?)?;
        DiskFile::with_contents(&directory.context, file, directory.path.join(&draft), &[])?.sync()?;
        // What an interrupted export has left.
        let _ = directory.remove(name);
        directory.rename(&draft, name).and_then(|()| directory.sync())?;
        written.retain(|path| !path.ends_with(&draft));
        written.push(directory.path.join(name));
    }
    Ok(directory.sync_ancestors()?)
}

/// runsc restores only into the mounts that it saved.
fn write_additions(snapshot: &Snapshot, facts: &Facts, directory: &Path, written: &mut Vec<PathBuf>) -> Result<()> {
    let header =
        snapshot.streams().contains_key(STATE_FILE).then(|| Header::read(|len| snapshot.read(STATE_FILE, 0..len)));
    let container = facts.container_name.as_deref();
    let Some((kind, digest)) = header.transpose()?.flatten().and_then(|header| header.programs(container)) else {
        return Ok(());
    };
    let [programs, exchange, additions] = [PROGRAMS, EXCHANGE, ADDITIONS].map(|name| directory.join(name));
    for path in [&programs].into_iter().chain((kind == Programs::Gpu).then_some(&exchange)) {
        written.push(path.clone());
        DirBuilder::new().recursive(true).mode(0o755).create(path)?;
    }
    written.push(additions.clone());
    let container = container.filter(|_| kind == Programs::Clones);
    if programs::are_in(kind, container, snapshot) {
        programs::extract(kind, container, snapshot, &programs)
    } else {
        programs::install_by_digest(&snapshot.context, &programs, (kind, &digest), None)
    }?;
    programs::install_companions(&programs)?;
    let mut spec = Spec(json!({"process": {}}));
    spec.add(kind, &programs, &exchange, &digest)?;
    (kind == Programs::Gpu).then(|| spec.preload(kind)).transpose()?;
    fs::write(&additions, serde_json::to_string_pretty(&spec.0)? + "\n")?;
    let files = fs::read_dir(&programs)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    Ok(files.iter().chain([&programs, &additions]).try_for_each(|path| fs::File::open(path)?.sync_all())?)
}
