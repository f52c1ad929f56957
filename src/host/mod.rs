//! What this host has, and who else is using it.

pub mod huge_pages;
mod memory;
mod reservation;
mod seats;

pub use memory::{can_swap, free_swap, headroom_of, own_headroom};
pub use reservation::Reservation;
pub use seats::{Role, Seat};
