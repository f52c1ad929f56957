//! What runsnap does to containers and snapshots, a folder for each operation.

pub mod checkpoint;
pub mod convert;
pub mod doctor;
pub mod facts;
pub mod gate;
pub mod journal;
pub mod recovery;
pub mod replay;
pub mod restore;
