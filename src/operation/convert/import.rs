use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};

use super::PROGRAMS;
use crate::context::Context;
use crate::error::ErrorKind;
use crate::gofer::{Kind, STATE_FILE};
use crate::gpu::programs;
use crate::operation::facts::Facts;
use crate::runsc::additions::Programs;
use crate::runsc::completeness::{self, Sample, sample_len};
use crate::runsc::header::Header;
use crate::runsc::stock_image;
use crate::store::{Options, Totals, Writer};

pub fn import(context: &Context, source: &Path, target: &Path, options: Options) -> Result<Totals> {
    let shown = source.display();
    ensure!(stock_image::exists(source), "{shown} holds no image of runsc's; check the path");
    ensure!(
        !stock_image::exists(target),
        ErrorKind::Exists.error(format!("{} already holds an image; choose another directory", target.display()))
    );
    let kind = if source.join(STATE_FILE).exists() { Kind::Sandbox } else { Kind::Filesystem };
    ensure!(
        stock_image::count_parts(source) == 1,
        "{shown} was split with --fs-checkpoint-paths or prefixes, which a snapshot cannot express; keep it as it is"
    );
    let mut samples = BTreeMap::new();
    for &name in kind.files().iter().filter(|name| source.join(name).is_file()) {
        let path = source.join(name);
        let sample = || {
            anyhow::Ok(Sample { start: stock_image::read_start(&path, sample_len(name))?, len: path.metadata()?.len() })
        };
        samples.insert(name, sample().with_context(|| format!("cannot read {}", path.display()))?);
    }
    let check = || {
        ensure!(kind.is_whole(|name| samples.contains_key(name)), "a file is missing");
        completeness::check(|name| samples.get(name))
    };
    let header = check().with_context(|| format!("{shown} is not a whole image; take the checkpoint again"))?;

    let writer = Writer::create(context, target, options)?;
    context.begin_phase("import", samples.values().map(|sample| sample.len).sum());
    for name in samples.keys() {
        let path = source.join(name);
        let stored = writer.add_source(name, &File::open(&path)?, &Default::default());
        stored.inspect_err(|_| writer.discard()).with_context(|| format!("cannot import {}", path.display()))?;
    }
    let (exported, mut gpu_hooks) = (source.join(PROGRAMS), false);
    for spec in header.iter().flat_map(Header::specs) {
        let found =
            spec.programs().filter(|(kind, digest)| programs::digest(*kind, &exported).is_ok_and(|own| own == *digest));
        // The facts of an import are about a container without a name.
        if let Some((kind, _)) = found.filter(|(kind, _)| *kind == Programs::Clones || spec.container_name().is_none())
        {
            programs::store(kind, spec.container_name(), &exported, &writer)?;
            gpu_hooks |= kind == Programs::Gpu;
        }
    }
    let runsc_version = header.as_ref().and_then(|header| header.get("runsc_version")).unwrap_or_default().into();
    context.begin_phase("publish", 0);
    writer.publish(Facts { kind, runsc_version, gpu_hooks, unconfirmed: true, ..Facts::of_this_run() }.for_store()?)
}
