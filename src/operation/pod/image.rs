//! Telling images apart. A spec has only an image's name, under which its contents may change.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result};

use crate::context::Context;

/// Of the names, sizes and times of all files, which are the same on every node. Only before runsc has used the root.
pub fn digest(context: &Context, root: &Path) -> Result<String> {
    let directory = context.settings().state_directory()?.join("images");
    let known = layers_of(root).map(|(layers, _)| directory.join(blake3::hash(layers.as_bytes()).to_hex().as_str()));
    if let Some(digest) =
        known.as_ref().and_then(|path| fs::read_to_string(path).ok()).filter(|digest| digest.len() == 32)
    {
        return Ok(digest);
    }
    let mut hasher = blake3::Hasher::new();
    add_files(context, root, &mut hasher).with_context(|| format!("cannot read the image at {}", root.display()))?;
    let digest = hasher.finalize().to_hex()[..32].to_owned();
    let _ = known.map(|path| fs::create_dir_all(directory).and_then(|()| fs::write(path, &digest)));
    Ok(digest)
}

/// When the image came to this node.
pub fn arrival(root: &Path) -> Option<SystemTime> {
    layers_of(root).map(|(_, time)| time)
}

/// What names an overlay's lower layers on this node, where they never change, and the time of the top one.
fn layers_of(root: &Path) -> Option<(String, SystemTime)> {
    let (mounts, root) = (fs::read_to_string("/proc/self/mounts").ok()?, root.canonicalize().ok()?);
    let fields = mounts
        .lines()
        .map(|line| line.split(' ').collect::<Vec<_>>())
        .rfind(|fields| fields.get(1).is_some_and(|point| root == Path::new(point)))?;
    let layers = fields.get(3)?.split(',').find_map(|option| option.strip_prefix("lowerdir="))?;
    let top = fs::metadata(layers.split(':').next().filter(|top| top.starts_with('/'))?).ok()?;
    let time = SystemTime::UNIX_EPOCH + Duration::new(top.ctime() as u64, top.ctime_nsec() as u32);
    Some((format!("{layers} {} {time:?}", top.ino()), time))
}

fn add_files(context: &Context, root: &Path, hasher: &mut blake3::Hasher) -> std::io::Result<()> {
    let mut unread = vec![root.to_owned()];
    while let Some(directory) = unread.pop() {
        let mut entries = fs::read_dir(directory)?.collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        for entry in entries {
            let (path, facts) = (entry.path(), entry.metadata()?);
            if facts.is_dir() {
                unread.push(path);
            } else {
                let line = format!(
                    "{:?} {:?} {} {}\n",
                    path.strip_prefix(root).ok(),
                    path.read_link().ok(),
                    facts.len(),
                    facts.mtime()
                );
                hasher.update(line.as_bytes());
            }
        }
        context.note_progress();
    }
    Ok(())
}
