//! What runsnap does to containers and snapshots, a folder for each operation.

pub mod checkpoint;
pub mod convert;
pub mod create;
mod dependencies;
pub mod doctor;
pub mod facts;
pub mod fork;
pub mod gate;
mod helper;
pub mod journal;
pub mod keeper;
pub mod labels;
pub mod listing;
mod order;
pub mod pod;
pub mod prune;
pub mod recovery;
mod remover;
pub mod replay;
pub mod restore;
pub mod rollback;
pub mod suspend;
