//! What this host has, and who else is using it.

mod memory;
mod seats;

pub use memory::{has_swap, headroom_of, own_headroom};
pub use seats::{Role, Seat};
