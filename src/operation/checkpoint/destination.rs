//! Where a checkpoint writes: a directory, or straight into a bucket.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};

use super::Request;
use crate::context::Context;
use crate::remote::{self, Access, Address, Streaming, Token};
use crate::store::{Options, Parent, ParentCheck, Writer};
use crate::sys::paths::is_url;

pub struct Destination(Option<(Address, Access, Token)>);

impl Destination {
    pub fn of(context: &Context, Request { directory, parent, shares_packs, .. }: &Request) -> Result<Self> {
        let Some(address) = Address::parse(directory)? else {
            ensure!(
                !shares_packs,
                "--shared-packs is for a URL; in directories, a child shares its parent's packs anyway"
            );
            ensure!(
                !parent.as_deref().is_some_and(is_url),
                "the parent of a snapshot in a directory must be in one too; get it with `runsnap pull`"
            );
            return Ok(Self(None));
        };
        ensure!(
            parent.as_deref().is_none_or(is_url),
            "the parent of a snapshot in a bucket must be in that bucket; put it there with `runsnap push`"
        );
        let access = Access::from_environment(context)?.completed(context, &address)?;
        Ok(Self(Some((address, access, Token::random()?))))
    }

    /// The variables with credentials.
    pub fn secret_names(&self) -> impl Iterator<Item = String> {
        self.0.iter().flat_map(|(_, access, _)| access.variable_names())
    }

    pub fn token(&self) -> Option<Token> {
        self.0.as_ref().map(|(.., token)| *token)
    }

    pub fn create_writer(
        self,
        context: &Context,
        request: &Request,
        check: ParentCheck,
        has_hook: bool,
    ) -> Result<Writer> {
        let Request { compression, ref parent, .. } = *request;
        let Some((address, access, token)) = self.0 else {
            let options = Options::on_this_host(context, compression, parent.as_deref(), check)?;
            return Writer::create(context, &request.directory, options);
        };
        let parent = parent.as_ref().map(|url| remote::open(context, url, &access, None));
        let parent = parent.transpose().context(Parent::UNUSABLE)?;
        let target = Streaming::begin(context, address, (request.shares_packs, parent.as_ref()), token, &access)?;
        let options = Options::with_open_parent(context, compression, parent, check)?;
        // A hook may be there to wipe secrets, which must not stay behind in a pack.
        Writer::for_target(context, Arc::new(target), !has_hook, options)
    }
}
