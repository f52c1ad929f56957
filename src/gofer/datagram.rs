//! stateipc: the requests and replies that travel through a window.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::Submission;
use crate::disk::Direction;

/// A completion's errno for the end of the file.
pub const END_OF_FILE: i32 = -1;

/// What the server allows on one open file.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub io_bytes: u32,
    pub ranges: u32,
    pub parallel: u32,
}

impl Limits {
    /// The largest request of either direction, which is larger than any reply.
    pub fn datagram_capacity(self) -> usize {
        16 + self.parallel as usize * (24 + 16 * self.ranges as usize)
    }
}

#[derive(Debug, PartialEq)]
pub struct Request {
    pub min_completions: u32,
    pub finalize: bool,
    pub submissions: Vec<Submission>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Completion {
    pub id: u32,
    pub bytes: u32,
    pub errno: i32,
}

/// Reads each byte of a datagram once, through a function that copies it out.
struct Fields<F> {
    copy: F,
    offset: usize,
}

impl<F: Fn(usize, &mut [u8]) -> bool> Fields<F> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        ensure!((self.copy)(self.offset, &mut bytes), "a request overruns its window");
        self.offset += N;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.take().map(u32::from_ne_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.take().map(u64::from_ne_bytes)
    }
}

/// Decodes `count` submissions, and checks them against the limits and the client files' sizes.
pub fn decode(
    copy: impl Fn(usize, &mut [u8]) -> bool,
    count: u32,
    direction: Direction,
    limits: Limits,
    file_sizes: &[u64],
) -> Result<Request> {
    ensure!(count <= limits.parallel, "a request has {count} submissions");
    let mut fields = Fields { copy, offset: 0 };
    let (min_completions, second_word) = (fields.u32()?, fields.u32()?);
    if direction == Direction::Write {
        let _reserve_hint = fields.u64()?;
    }
    let submissions = (0..count).map(|_| decode_submission(&mut fields, direction, limits, file_sizes));
    let finalize = direction == Direction::Write && second_word != 0;
    Ok(Request { min_completions, finalize, submissions: submissions.collect::<Result<_>>()? })
}

fn decode_submission(
    fields: &mut Fields<impl Fn(usize, &mut [u8]) -> bool>,
    direction: Direction,
    limits: Limits,
    file_sizes: &[u64],
) -> Result<Submission> {
    let id = fields.u32()?;
    let (offset, handle, range_count) = match direction {
        Direction::Read => {
            let _padding = fields.u32()?;
            (fields.u64()?, fields.u32()? as usize, fields.u32()?)
        }
        Direction::Write => {
            let (handle, range_count, _padding) = (fields.u32()?, fields.u32()?, fields.u32()?);
            (0, handle as usize, range_count)
        }
    };
    ensure!(id < limits.parallel, "the id {id} is out of range");
    ensure!(i64::try_from(offset).is_ok(), "a read starts at a negative offset");
    ensure!(handle < file_sizes.len(), "the client file {handle} is not registered");
    ensure!((1..=limits.ranges).contains(&range_count), "a submission has {range_count} ranges");
    let mut room = u64::from(limits.io_bytes);
    let mut decode_range = |_| -> Result<Range<u64>> {
        let range = fields.u64()?..fields.u64()?;
        ensure!(
            !range.is_empty() && range.end <= file_sizes[handle],
            "the range {range:?} is empty or outside its file"
        );
        ensure!(range.end - range.start <= room, "a submission is larger than {} bytes", limits.io_bytes);
        room -= range.end - range.start;
        Ok(range)
    };
    let ranges = (0..range_count).map(&mut decode_range).collect::<Result<_>>()?;
    Ok(Submission { id, client_file: handle, offset, ranges })
}

pub fn encode_reply(errno: i32, completions: &[Completion]) -> Vec<u8> {
    let mut reply = [errno.to_ne_bytes(), [0; 4]].concat();
    for Completion { id, bytes, errno } in completions {
        reply.extend([id.to_ne_bytes(), bytes.to_ne_bytes(), errno.to_ne_bytes()].as_flattened());
    }
    reply
}
