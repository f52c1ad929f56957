//! What the drop-in and the library tell each other.
//!
//! The channel is an array of words in the library's data, which the drop-in finds by its magic
//! and reaches with `process_vm_readv` and `process_vm_writev`. So it needs no file, costs an
//! application nothing at start, and travels in a snapshot with the process.

/// The last byte is the layout's version. A drop-in that finds no match takes the slow path.
pub const MAGIC: u64 = u64::from_le_bytes(*b"rsnpchn1");
pub const CPU_WORDS: usize = 16;
pub const WORDS: usize = Word::FirstCpus as usize + CPU_WORDS;

#[derive(Clone, Copy)]
pub enum Word {
    Magic,
    // Written by the drop-in, `Phase` last.
    Phase,
    /// The process that is meant, since a fork inherits a copy of the channel.
    Pid,
    /// The driver's thread, the only one whose mapping may be the buffer.
    Thread,
    Workers,
    /// 1 if this driver is known to touch its buffer through `memcpy` alone.
    KnownDriver,
    Keep,
    /// The NUMA node plus one, or 0.
    Node,
    /// Names the control file; 0 if no host has announced this checkpoint.
    Token,
    Slot,
    // Written by the library.
    /// A `control::Placement`.
    Placement,
    BufferBytes,
    ZeroBytes,
    AllocateNanoseconds,
    CopyNanoseconds,
    WaitNanoseconds,
    /// Changes for as long as the driver gets on.
    Progress,
    /// Written by the drop-in: the mask of the node's CPUs, or zeros.
    FirstCpus,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Idle,
    Checkpoint,
    Restore,
}
