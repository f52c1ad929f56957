//! What this host has, and who else is using it.

pub mod digests;
pub mod huge_pages;
mod leases;
mod memory;
mod reservation;

pub use leases::{Lease, Role};
pub use memory::{can_swap, free_swap, headroom_of, own_headroom};
pub use reservation::Reservation;
