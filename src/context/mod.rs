//! What an operation carries.

pub mod meter;
pub mod settings;
pub mod watchdog;
