//! Whether runsc's files are all there, for when its exit status cannot be seen. A failed save
//! closes its files as a good one does. What this cannot parse passes.

use anyhow::{Context, Result, ensure};

use super::header::Header;

/// In the varint before a stream of objects: it is one, and the rest counts bytes.
const SIZED_STREAM: u64 = 3 << 62;

/// A file's length, and its first `sample_len` bytes.
#[derive(Default)]
pub struct Sample {
    pub start: Vec<u8>,
    pub len: u64,
}

pub fn sample_len(name: &str) -> u64 {
    match name {
        "checkpoint.img" => 17 << 20,
        "pages_meta.img" => 64 << 20,
        _ => 0,
    }
}

/// Returns the header, which only a sandbox's image has.
pub fn check<'a>(file: impl Fn(&str) -> Option<&'a Sample>) -> Result<Option<Header>> {
    let Some(state) = file("checkpoint.img") else {
        ensure!(
            file("fscheckpoint.pb").or(file("fscheckpoint.json")).is_some_and(|list| list.len > 0),
            "its list of files is empty"
        );
        return Ok(None);
    };
    let header = check_state(&state.start, state.len)?;
    match file("pages_meta.img").zip(file("pages.img")) {
        Some((metadata, pages)) if metadata.start.len() as u64 == metadata.len => {
            check_pages(&metadata.start, pages.len)?
        }
        Some(_) => {}
        None => ensure!(header.get("compression") != Some("none"), "its pages are missing"),
    }
    Ok(Some(header))
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let len = bytes.iter().take(10).position(|byte| *byte < 0x80)? + 1;
    Some(bytes.split_off(..len)?.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

fn skip<'a>(bytes: &mut &'a [u8], len: u64) -> Option<&'a [u8]> {
    bytes.split_off(..usize::try_from(len).ok()?)
}

/// The state file is a header and two streams: the processor's features, and the kernel.
fn check_state(start: &[u8], len: u64) -> Result<Header> {
    let header = Header::read(|_| anyhow::Ok(start.into()))?.context("checkpoint.img has no header")?;
    if header.get("compression") == Some("none") {
        let mut rest = &start[header.len as usize..];
        let features = varint(&mut rest).context("checkpoint.img ends after its header")?;
        if features >= SIZED_STREAM {
            let kernel = skip(&mut rest, features - SIZED_STREAM).and_then(|_| varint(&mut rest));
            let end = kernel
                .and_then(|kernel| kernel.checked_sub(SIZED_STREAM))
                .map(|len| (start.len() - rest.len()) as u64 + len);
            ensure!(end.is_some_and(|end| end <= len), "checkpoint.img lacks the kernel's state, or part of it");
        }
    }
    Ok(header)
}

/// The metadata lists the ranges whose pages make up the pages file.
fn check_pages(metadata: &[u8], pages_len: u64) -> Result<()> {
    ensure!(!metadata.is_empty(), "pages_meta.img is empty");
    let (mut rest, mut total) = (metadata, 0u64);
    let Some(main) = take_record(&mut rest).and_then(committed_bytes) else { return Ok(()) };
    let names = varint(&mut rest).context("pages_meta.img ends early")?;
    let Some(names) = names.checked_sub(SIZED_STREAM) else { return Ok(()) };
    skip(&mut rest, names).context("pages_meta.img ends early")?;
    while !rest.is_empty() {
        total = total
            .saturating_add(take_record(&mut rest).and_then(committed_bytes).context("pages_meta.img ends early")?);
    }
    let listed = total.saturating_add(main);
    ensure!(listed == pages_len, "pages.img has {pages_len} bytes, and pages_meta.img lists {listed}");
    Ok(())
}

fn take_record<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = u64::from_le_bytes(*skip(bytes, 8)?.first_chunk()?);
    skip(bytes, len)
}

/// One field of a protobuf message that has only numbers and messages: its tag, and either.
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<(u64, u64, &'a [u8])> {
    let (key, number) = (varint(bytes)?, varint(bytes)?);
    match key & 7 {
        0 => Some((key >> 3, number, &[])),
        2 => Some((key >> 3, 0, skip(bytes, number)?)),
        _ => None,
    }
}

fn committed_bytes(mut record: &[u8]) -> Option<u64> {
    const VERSION: u64 = 1;
    const ACCOUNT: u64 = 3;
    take_field(&mut record).filter(|(tag, number, _)| (*tag, *number) == (VERSION, 1))?;
    let mut total = 0u64;
    while !record.is_empty() {
        let (tag, _, mut range) = take_field(&mut record)?;
        let mut fields = [0; 6];
        while tag == ACCOUNT && !range.is_empty() {
            let (tag, number, _) = take_field(&mut range)?;
            if let Some(field) = fields.get_mut(tag as usize) {
                *field = number;
            }
        }
        let [_, start, end, _, _, is_committed] = fields;
        total = total.checked_add(if is_committed == 0 { 0 } else { end.checked_sub(start)? })?;
    }
    Some(total)
}
