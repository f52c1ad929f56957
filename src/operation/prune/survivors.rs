//! Making sure that the snapshots which a prune keeps are whole, before it gives up others for them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::rules::{Rules, Verdict};
use crate::context::Context;
use crate::disk::Restrictions;
use crate::operation::listing::ListedSnapshot;
use crate::remote::{self, Access};
use crate::store::{self, Hold, Loader};
use crate::sys::paths::is_url;

pub struct Survivors<'a> {
    context: &'a Context,
    rules: &'a Rules<'a>,
    /// For each group that is to lose snapshots, the files that all of those have. Damage there spoils them too, so
    /// along a chain only what is new has to be read.
    common_files: HashMap<&'a str, HashSet<u128>>,
    holds: Vec<Hold>,
    pub problems: Vec<String>,
}

impl<'a> Survivors<'a> {
    pub fn new(context: &'a Context, snapshots: &'a [ListedSnapshot], rules: &'a Rules, lacks_room: bool) -> Self {
        let mut common_files = HashMap::<_, HashSet<_>>::new();
        for (snapshot, verdict) in snapshots.iter().zip(rules.verdicts(snapshots, |_, _| true)) {
            if verdict == Verdict::Remove || (verdict == Verdict::RemoveForRoom && lacks_room) {
                let own: HashSet<_> = snapshot.files.iter().map(|file| file.identity).collect();
                let common = common_files.entry(rules.group_of(snapshot));
                common.and_modify(|common| common.retain(|file| own.contains(file))).or_insert(own);
            }
        }
        Self { context, rules, common_files, holds: Vec::new(), problems: Vec::new() }
    }

    /// The newest is read back, and the others only have to open. One that cannot be checked does not count either.
    pub fn is_whole(&mut self, listed: &ListedSnapshot, is_newest: bool) -> bool {
        let Some(common) = self.common_files.get(self.rules.group_of(listed)) else { return true };
        match check(self.context, listed, is_newest.then_some(common)) {
            Ok(hold) => self.holds.extend(hold.filter(|_| is_newest)),
            Err(error) => {
                let shown = listed.snapshot.display();
                self.problems.push(format!("{shown} stays, and does not count as a whole snapshot: {error:#}"));
                return false;
            }
        }
        true
    }
}

/// With `unread`, all its other packs are read.
fn check(context: &Context, listed: &ListedSnapshot, unread: Option<&HashSet<u128>>) -> Result<Option<Hold>> {
    ensure!(!listed.is_marked, "a removal of it was broken off, and may yet take effect");
    let access = is_url(&listed.snapshot).then(|| Access::from_environment(context)).transpose()?;
    let snapshot = Arc::new(remote::open(context, &listed.snapshot, &access.unwrap_or_default(), None)?);
    if let Some(unread) = unread {
        let unread: HashSet<_> =
            listed.files.iter().filter(|file| unread.contains(&file.identity)).map(|file| &file.name).collect();
        let loader = Loader::start(snapshot.clone(), Restrictions::from_settings(context)?)?;
        let damaged = store::damaged_packs(&loader, |pack| !unread.contains(&pack.name.file_name()))?;
        damaged.into_iter().try_for_each(|(_, damage)| Err(damage))?;
    }
    Ok(snapshot.hold())
}
