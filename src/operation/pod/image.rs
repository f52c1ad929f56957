//! Telling images apart. A spec has only an image's name, under which its contents may change.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result};

use super::tree::{self, Deadline};
use crate::context::Context;
use crate::host::digests::Digests;
use crate::sys::short_hash;

/// Of the names, sizes and times of all files, which are the same on every node. Only before runsc has used the root.
pub fn outline(digests: &Digests, root: &Path) -> Result<String> {
    let layers = layers_of(root);
    let key = layers.first().and_then(|top| key_of(top)).map(|top| format!("outline {top} {layers:?}"));
    cached(digests, key, || {
        let mut hasher = blake3::Hasher::new();
        add_files(&digests.context, root, &mut hasher)?;
        Ok(hasher.finalize().to_hex()[..32].to_owned())
    })
    .with_context(|| format!("cannot read the image at {}", root.display()))
}

/// Of every byte of these layers. A node reads each layer once.
pub fn contents(digests: &Digests, layers: &[PathBuf], deadline: Deadline) -> Result<String> {
    let of_layer = |layer: &PathBuf| {
        cached(digests, key_of(layer), || contents_of(digests, layer, deadline))
            .with_context(|| format!("cannot read the image's layer {}", layer.display()))
    };
    Ok(short_hash(layers.iter().map(of_layer).collect::<Result<String>>()?))
}

/// The same for a layer, or for a root that has none and that runsc has yet to use.
pub fn contents_of(digests: &Digests, root: &Path, deadline: Deadline) -> Result<String> {
    let listing = tree::list(&digests.context, root, usize::MAX, deadline, |_| true)?;
    let line = |(path, digest): (PathBuf, String)| {
        format!("{:?} {} {} {digest}\n", path.strip_prefix(root).ok(), listing[&path].uid(), listing[&path].gid())
    };
    Ok(short_hash(String::from_iter(tree::digests(digests, &listing, None, deadline)?.into_iter().map(line))))
}

fn cached(digests: &Digests, key: Option<String>, compute: impl FnOnce() -> Result<String>) -> Result<String> {
    let Some(key) = key else { return compute() };
    digests.recall(&key).map_or_else(|| compute().inspect(|digest| _ = digests.remember(&key, digest)), Ok)
}

/// What names a layer on this node, where it never changes.
fn key_of(layer: &Path) -> Option<String> {
    Some(format!("{layer:?} {} {:?}", layer.metadata().ok()?.ino(), arrival(layer)?))
}

/// When a layer came to this node.
pub fn arrival(layer: &Path) -> Option<SystemTime> {
    let facts = layer.metadata().ok()?;
    Some(SystemTime::UNIX_EPOCH + Duration::new(facts.ctime() as u64, facts.ctime_nsec() as u32))
}

/// The lower directories of an overlay, the top one first. Empty for any other root.
pub fn layers_of(root: &Path) -> Vec<PathBuf> {
    let find = || {
        let (mounts, root) = (fs::read_to_string("/proc/self/mounts").ok()?, root.canonicalize().ok()?);
        let fields = mounts
            .lines()
            .map(|line| line.split(' ').collect::<Vec<_>>())
            .rfind(|fields| fields.get(1).is_some_and(|point| root == Path::new(point)))?;
        layers_in(fields.get(3)?).into_iter().map(|layer| layer.is_dir().then_some(layer)).collect::<Option<Vec<_>>>()
    };
    find().unwrap_or_default()
}

/// Where there are many, containerd names them from the directory that has the upper one's own directory too.
fn layers_in(options: &str) -> Vec<PathBuf> {
    let values = |names: &'static [&str]| {
        options.split(',').filter_map(|option| option.split_once('=').filter(|(name, _)| names.contains(name)))
    };
    let base =
        values(&["upperdir"]).find_map(|(_, upper)| Path::new(upper).ancestors().nth(2)).unwrap_or(Path::new("/"));
    values(&["lowerdir", "lowerdir+"]).flat_map(|(_, layers)| layers.split(':')).map(|layer| base.join(layer)).collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_are_found_in_every_spelling() {
        for lower in ["lowerdir=/s/2/fs:/s/1/fs", "lowerdir=2/fs:1/fs", "lowerdir+=/s/2/fs,lowerdir+=/s/1/fs"] {
            assert_eq!(
                layers_in(&format!("rw,{lower},upperdir=/s/3/fs,workdir=/s/3/work")),
                ["/s/2/fs", "/s/1/fs"].map(Path::new)
            );
        }
    }
}
