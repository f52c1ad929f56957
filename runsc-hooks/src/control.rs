//! The control file: what runsnap on the host shares with the programs in the sandbox.
//!
//! It is an array of 64-bit words, each with one writer. A snapshot brings its own programs
//! along, so a released layout must be served for good. A word may be added where zero means what
//! older programs do without it; any other change needs a new `VERSION`.

pub const VERSION: u64 = 1;

/// The read-only mount with the programs.
pub const PROGRAMS_DIRECTORY: &str = "/dev/.runsnap";
/// Under this name the drop-in behaves as NVIDIA's tool.
pub const DROP_IN: &str = "cuda-checkpoint";
/// Under this name it is meant for runsc, and the first toggle acts for all processes.
pub const GROUP_TOGGLE: &str = "cuda-checkpoint-group";
pub const LIBRARY: &str = "librunsnap-preload.so";
pub const LIBRARY_PATH: &core::ffi::CStr = c"/dev/.runsnap/librunsnap-preload.so";
/// What a container without GPU hooks gets in that one's place.
pub const CLONES_LIBRARY: &str = "librunsnap-clones.so";
pub const CLONES_LIBRARY_PATH: &core::ffi::CStr = c"/dev/.runsnap/librunsnap-clones.so";
/// Beside either library: four random bytes, which are new for each container.
pub const CLONE_FILE: &str = "clone";
pub const NODE_SCRIPT: &str = "node.js";
/// A program with this in its environment is not given the library.
pub const NO_PRELOAD: &str = "RUNSNAP_PRELOAD=off";
/// While this file is beside the programs, driver calls are made on one process at a time.
pub const SEQUENTIAL_FILE: &str = "sequential";
/// Makes the drop-in give up the buffers of processes that have died.
pub const RELEASE_FLAG: &str = "--release-dead-buffers";
/// These make it take the GPU from all processes, and give it back, outside any checkpoint of runsc's.
pub const SUSPEND_FLAG: &str = "--suspend-all";
pub const RESUME_FLAG: &str = "--resume-all";

/// The mount with the control file and the buffers. It cannot be listed, and their names start
/// with a token that only root can read, which keeps the container's other users out.
pub const EXCHANGE_DIRECTORY: &str = "/dev/.runsnap-gpu";
pub const TOKEN_FILE: &str = "token";

pub const MAX_PROCESSES: usize = 64;
pub const MAX_GPUS: usize = 32;
const HEADER_WORDS: usize = 256;
const SLOT_WORDS: usize = 32;
pub const WORDS: usize = HEADER_WORDS + MAX_PROCESSES * SLOT_WORDS;
pub const BYTES: usize = 8 * WORDS;

#[derive(Clone, Copy)]
pub enum Header {
    Version,
    /// Host: 1 once it answers requests for buffers.
    Announced,
    /// Drop-in: 1 once a checkpoint has taken up the announcement.
    Claimed,
    /// Host: changes for as long as the loading of buffers makes progress.
    Heartbeat,
    /// Host: 1 if a buffer cannot be loaded.
    Failed,
    /// Host: the cores that the sandbox may really use, or 0.
    Cores,
    /// Host: 1 if the buffers are to stay allocated for the next cycle.
    Keep,
    /// Drop-in: 1 once the processes run again.
    Finished,
    /// Host: the number of pairs that follow.
    DevicePairs,
    /// Host: for each GPU, its old and its new UUID, as two little-endian words each.
    FirstDevicePair,
    /// Host: 1 if the driver is not to begin before its buffers are loaded whole.
    LoadFirst = Header::FirstDevicePair as isize + 4 * MAX_GPUS as isize,
    /// Host: counts its updates of `Slot::Committed`.
    Updates,
    /// Host: changes for as long as a keeper answers requests, and is 0 if there is none.
    Keeper,
    /// Sandbox: a `hand_over::Request`.
    Request,
    Argument,
    /// Sandbox: counts the requests, and is written last.
    Asked,
    /// Keeper: a `hand_over::Reply`.
    Reply,
    /// Keeper: the number that it has given to the last offered piece.
    PieceNumber,
    /// Keeper: the `Asked` that it has answered, written last.
    Replied,
    /// Drop-in: how many processes have pieces that exist only on the host. A restore begins with the saved count.
    ProcessesAway,
    /// Drop-in: the sum of the checkpointed processes' `channel::Word::PinnedBytes`.
    PinnedBytes,
    /// Host: 1 makes the keeper end, whatever it holds.
    Dismissed,
}

impl Header {
    pub const fn word(self) -> usize {
        self as usize
    }
}

/// The words of one CUDA process.
#[derive(Clone, Copy)]
pub enum Slot {
    /// Library: the size of the buffer that the driver asks for.
    Wanted,
    /// Host: an `Answer`.
    Answer,
    /// Library: 1 while it has the buffer's file mapped. The drop-in clears it for a dead process.
    Held,
    /// Library: how far the driver has filled the buffer.
    Filled,
    /// Host: how much of the buffer may be read; see `encode_ready`.
    Ready,
    // The rest is the drop-in's record.
    Pid,
    /// A `Placement`.
    Placement,
    BufferBytes,
    ZeroBytes,
    /// For each `Step`, its start in Unix nanoseconds and its duration.
    FirstStep,
    /// A `Fallback`, or 0.
    Fallback = 24,
    /// Host: the memory that the buffer's file has.
    Committed,
    /// Drop-in: the process's memory that is made of pieces.
    PieceBytes,
    /// Drop-in: how much of that has been handed over.
    HandedBytes,
    /// As `FirstStep`, for the steps from `HandOver` on.
    FirstPieceStep,
}

impl Slot {
    pub const fn word(self, slot: usize) -> usize {
        HEADER_WORDS + slot * SLOT_WORDS + self as usize
    }
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Answer {
    /// The buffer's file exists, and is all zeros.
    NewFile = 1,
    /// The buffer's file exists, with what an earlier cycle left in it.
    KeptFile,
    UseOwnMemory,
    /// The buffer would exceed the sandbox's memory limit.
    NoRoom,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Placement {
    /// The driver's own mapping: the library is absent, or did not recognise it.
    Driver,
    Process,
    Host,
    Refused,
    /// The process has nothing on a GPU.
    NoBuffer,
}

/// Why a process did not get the fastest path.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Fallback {
    NoLibrary = 1,
    /// The driver made a buffer of its own, or a second one beside ours.
    NotRecognised,
    /// The driver uses the buffer by itself too, so zeros are moved like other bytes.
    NoZeroSkipping,
    /// The driver moves most of its bytes by other means than `memcpy`.
    NoMemcpy,
    /// The buffer could not be guarded, so the restore waited for all of it.
    NoGuard,
}

impl Fallback {
    pub const ALL: [Self; 5] =
        [Self::NoLibrary, Self::NotRecognised, Self::NoZeroSkipping, Self::NoMemcpy, Self::NoGuard];
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Step {
    Lock,
    /// Part of `Checkpoint`.
    Allocate,
    /// Part of `Checkpoint`: the time spent copying into the buffer.
    Copy,
    Checkpoint,
    /// Part of `Restore`: the time spent waiting for the host to load the buffer.
    Wait,
    Restore,
    Unlock,
    HandOver,
    /// It includes the wait for the host to load the pieces.
    HandBack,
}

impl Step {
    /// The word with the start. The duration is in the next.
    pub const fn word(self, slot: usize) -> usize {
        match (self as usize).checked_sub(Self::HandOver as usize) {
            Some(number) => Slot::FirstPieceStep.word(slot) + 2 * number,
            None => Slot::FirstStep.word(slot) + 2 * self as usize,
        }
    }
}

pub const READY_UNIT: u64 = 1 << 20;
pub const ALL_READY: u32 = u32::MAX;
pub const ALL_READY_BYTES: u64 = ALL_READY as u64 * READY_UNIT;

/// The host writes with `pwrite`, which can tear a word, so the count comes with its complement.
pub const fn encode_ready(units: u32) -> u64 {
    units as u64 | (!units as u64) << 32
}

/// Bytes that may be read. A torn or unwritten word allows none.
pub const fn ready_bytes(word: u64) -> u64 {
    if word == encode_ready(word as u32) { (word as u32) as u64 * READY_UNIT } else { 0 }
}

/// The name of the control file, or of a slot's buffer.
#[derive(Clone, Copy)]
pub struct FileName {
    pub token: u64,
    pub slot: Option<usize>,
}

impl core::fmt::Display for FileName {
    fn fmt(&self, out: &mut core::fmt::Formatter) -> core::fmt::Result {
        match self.slot {
            Some(slot) => write!(out, "{:016x}.{slot}", self.token),
            None => write!(out, "{:016x}.control", self.token),
        }
    }
}

const _: () = assert!(Header::Dismissed.word() < HEADER_WORDS);
const _: () = assert!(Step::Unlock.word(0) + 2 <= Slot::Fallback.word(0));
const _: () = assert!(Step::HandBack.word(0) + 2 <= Slot::Wanted.word(1));
