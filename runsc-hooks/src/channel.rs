//! What the drop-in and the library tell each other.
//!
//! The channel is an array of words in the library's data, which the drop-in finds by its magic
//! and reaches with `process_vm_readv` and `process_vm_writev`. So it needs no file, costs an
//! application nothing at start, and travels in a snapshot with the process.

/// The last byte is the layout's version. A drop-in that finds no match takes the slow path.
pub const MAGIC: u64 = u64::from_le_bytes(*b"rsnpchn5");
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
    /// The addresses at which libcuda is loaded.
    DriverStart,
    DriverEnd,
    Keep,
    /// The NUMA node plus one, or 0.
    Node,
    /// Names the control file; 0 if no host has announced this checkpoint.
    Token,
    Slot,
    // Written by the library.
    /// A `control::Placement`.
    Placement,
    /// A `control::Fallback`, or 0.
    Fallback,
    BufferStart,
    BufferBytes,
    /// The memory of the blocks that the library has touched.
    TakenBytes,
    /// Written by the drop-in: 1 once it has seen that the buffer has no memory but that.
    UntouchedIsZero,
    /// What the driver has put into the buffer through `memcpy`, zeros included.
    CopiedBytes,
    ZeroBytes,
    AllocateNanoseconds,
    CopyNanoseconds,
    WaitNanoseconds,
    /// Changes for as long as the driver gets on.
    Progress,
    /// A `Guard`. The drop-in asks, and the library answers.
    Guard,
    /// What `cuDriverGetVersion` said at the last export.
    DriverVersion,
    /// The thread that carries out commands, once the process has had a piece.
    Agent,
    PieceBytes,
    /// Of the pieces that exist only on the host.
    AwayBytes,
    /// How many pieces other processes may have too.
    SharedPieces,
    /// How many calls are fetching another process's piece.
    Imports,
    /// 1 once the process has asked the driver about memory. Until then it may have no state but `cuInit`'s.
    HasUsedGpu,
    /// All the host memory that the process has ever pinned.
    PinnedBytes,
    /// Written by the drop-in: the name of its `broker`'s socket.
    Broker,
    /// Written by the drop-in: 1 while calls are to wait in front of the driver.
    Gate,
    /// Written by the drop-in: 1 while `cuCtxSynchronize` is to wait there, with or without a hand-over.
    SyncGate,
    /// How many calls of that are in the driver.
    Syncs,
    /// Written by the drop-in: 1 while the process's GPU state is with a suspend.
    Suspended,
    /// Written by the drop-in: a `Command`.
    Command,
    /// Written by the drop-in: names the control file, for that command.
    CommandToken,
    /// Written by the drop-in, last: counts the commands.
    Commanded,
    /// The driver's result of the last command, or `KEEPER_REFUSED`.
    Outcome,
    /// The `Commanded` that the outcome belongs to.
    Completed,
    /// For each `Special`, how much of it the process has.
    FirstSpecial,
    /// Written by the drop-in: the mask of the node's CPUs, or zeros.
    FirstCpus = Word::FirstSpecial as isize + Special::ALL.len() as isize,
}

/// It wakes the agent. libc keeps it from applications, and sends it only to a thread that is cancelled.
pub const AGENT_SIGNAL: usize = 32;
pub const KEEPER_REFUSED: u32 = u32::MAX;

/// For the agent.
#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    /// Until `Thaw`, calls that concern pieces wait.
    Freeze = 1,
    /// Shows each piece that the process has made to the keeper. The driver exports no others.
    Offer,
    /// Asks the keeper for the numbers of the imported pieces.
    FindImported,
    /// Gives the broker each shared piece that the process has made.
    Deposit,
    /// Lets go of the offered pieces. The application must be parked, for this and the next two.
    Release,
    /// Makes its own pieces again, for the keeper to fill, and deposits those that are shared.
    TakeBack,
    /// Fetches the imported ones from the broker. One whose maker has died becomes the process's own.
    TakeBackImported,
    /// Does nothing while a piece is away.
    Thaw,
}

impl Command {
    pub const ALL: [Self; 8] = [
        Self::Freeze,
        Self::Offer,
        Self::FindImported,
        Self::Deposit,
        Self::Release,
        Self::TakeBack,
        Self::TakeBackImported,
        Self::Thaw,
    ];
}

#[derive(Clone, Copy)]
pub enum Guard {
    Asked = 1,
    /// From now on, whatever touches an unloaded part of the buffer waits for it.
    Raised,
    Unavailable,
}

/// The kinds of GPU memory that a checkpoint may be unable to bring back.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Special {
    Managed,
    /// Through `cuIpcOpenMemHandle`.
    IpcImport,
    IpcExport,
    /// Through a descriptor or a fabric handle: an allocation, or a whole pool.
    HandleImport,
    HandleExport,
    FabricExport,
    Multicast,
    /// It comes back if it has been handed over, and then is no longer counted.
    ImportedPiece,
}

impl Special {
    pub const ALL: [Self; 8] = [
        Self::Managed,
        Self::IpcImport,
        Self::IpcExport,
        Self::HandleImport,
        Self::HandleExport,
        Self::FabricExport,
        Self::Multicast,
        Self::ImportedPiece,
    ];
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Idle,
    Checkpoint,
    Restore,
}
