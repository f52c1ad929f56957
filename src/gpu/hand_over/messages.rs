//! What a keeper and its command tell each other: JSON behind its length, with at most one descriptor.

use std::io::Read;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sys::descriptors;

/// From the keeper, during a checkpoint.
#[derive(Serialize, Deserialize)]
pub enum News {
    /// It comes with its descriptor, and has this length.
    Piece(u64),
    /// The pieces so far stay in use. The command answers whether it will store them, for this and the next.
    Precopy,
    /// The pieces so far are the checkpoint's.
    Accept,
    /// Let go of all pieces.
    Cancel,
    /// Why the keeper cannot do its part.
    Obstacle(String),
}

pub fn send(socket: &UnixStream, message: &impl Serialize, descriptor: Option<BorrowedFd>) -> Result<()> {
    let text = serde_json::to_vec(message)?;
    Ok(descriptors::send(socket, &[&(text.len() as u32).to_le_bytes()[..], &text].concat(), descriptor.as_slice())?)
}

pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> Result<(T, Option<OwnedFd>)> {
    let mut len = [0; 4];
    let mut received = descriptors::receive(socket, &mut len)?;
    socket.read_exact(&mut len[received.count..])?;
    let mut text = vec![0; u32::from_le_bytes(len) as usize];
    socket.read_exact(&mut text)?;
    Ok((serde_json::from_slice(&text)?, received.passed.pop()))
}
