//! Keeping new calls out of the driver from just before a hand-over until the pieces are back.
//!
//! The driver's own lock is not enough. It looks an address up before it waits for that lock, and fails the call
//! if the piece is away. And a thread that waits for it as a reader owns it once it opens, even while parked.

use core::arch::naked_asm;
use core::ffi::c_int;
use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use super::{CHANNEL, channel};
use crate::channel::Word;
use crate::clones::objects::Next;
use crate::sys;

/// The calls that may take an address on a GPU.
const FAMILIES: [&str; 8] = ["cuMem", "cuPointer", "cuGraph", "cuStream", "cuLaunch", "cuTensorMap", "cuTex", "cuIpc"];
/// Several times as many as those have versions.
const STUBS: usize = 2048;
const STUB_BYTES: usize = 16;
const POLL: Duration = Duration::from_micros(500);
/// For a sandbox that is suspended.
const SLOW_POLL: Duration = Duration::from_millis(10);
const QUICK_POLLS: u64 = 5000;
const BUSY: c_int = 16;

/// The function behind each stub, or 0.
static TARGETS: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; _];
static READ_LOCK: Next = Next::new(c"pthread_rwlock_rdlock");
static TRY_READ_LOCK: Next = Next::new(c"pthread_rwlock_tryrdlock");

pub fn find_next_definitions() {
    READ_LOCK.find();
    TRY_READ_LOCK.find();
}

/// A forked child has none of its parent's calls, and is no part of its checkpoint.
pub extern "C" fn forget_after_fork() {
    [Word::Syncs, Word::SyncGate, Word::Suspended].into_iter().for_each(|word| channel(word).store(0, SeqCst));
}

pub fn applies_to(name: &[u8]) -> bool {
    FAMILIES.iter().any(|family| name.starts_with(family.as_bytes()))
}

pub fn is_closed() -> bool {
    channel(Word::Gate).load(SeqCst) != 0
}

/// One for each time that the gate is found closed.
fn polls() -> impl Iterator<Item = ()> {
    polls_while(is_closed)
}

fn polls_while(is_closed: fn() -> bool) -> impl Iterator<Item = ()> {
    (0..)
        .take_while(move |_| is_closed())
        .map(|count: u64| sys::sleep(if count < QUICK_POLLS { POLL } else { SLOW_POLL }))
}

pub extern "C" fn wait() {
    polls().for_each(drop);
}

/// For `cuCtxSynchronize`. Under libcuda 595 it breaks its process if it meets a checkpoint, so the drop-in keeps new
/// ones out and waits for the others.
pub fn synchronize(call: impl FnOnce()) {
    let (inside, is_closed) = (channel(Word::Syncs), || channel(Word::SyncGate).load(SeqCst) != 0);
    // Counted first, so that the drop-in sees either the count, or a call that will turn back.
    while (inside.fetch_add(1, SeqCst), is_closed()).1 {
        inside.fetch_sub(1, SeqCst);
        polls_while(is_closed).for_each(drop);
    }
    call();
    inside.fetch_sub(1, SeqCst);
}

/// A function that waits at the gate and then is `target`, whatever its arguments.
pub fn stub_for(target: usize) -> usize {
    let claim = |slot: &AtomicUsize| match slot.load(SeqCst) {
        0 => slot.compare_exchange(0, target, SeqCst, SeqCst).is_ok(),
        known => known == target,
    };
    TARGETS.iter().position(claim).map_or(target, |number| stubs as *const () as usize + number * STUB_BYTES)
}

/// Each stub puts its number into r11, which no argument uses. None of these calls takes more than two floats.
#[unsafe(naked)]
extern "C" fn stubs() {
    naked_asm!(
        ".cfi_startproc",
        ".set .Lnumber, 0",
        ".rept {count}",
        // By their bytes, so that each stub has the same length: endbr64, mov r11d, jmp, and padding.
        ".byte 0xf3, 0x0f, 0x1e, 0xfa, 0x41, 0xbb; .long .Lnumber",
        ".byte 0xe9; .long 2f - . - 4; .byte 0xcc",
        ".set .Lnumber, .Lnumber + 1",
        ".endr",
        "2: cmp qword ptr [rip + {channel} + {gate}], 0",
        "jne 4f",
        "3: lea r10, [rip + {targets}]",
        "jmp qword ptr [r10 + 8 * r11]",
        "4: push rdi; push rsi; push rdx; push rcx; push r8; push r9; push r11; sub rsp, 16",
        ".cfi_def_cfa_offset 80",
        "movq [rsp], xmm0; movq [rsp + 8], xmm1",
        "call {wait}",
        "movq xmm0, [rsp]; movq xmm1, [rsp + 8]",
        "add rsp, 16; pop r11; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
        ".cfi_def_cfa_offset 8",
        "jmp 3b",
        ".cfi_endproc",
        count = const STUBS,
        gate = const 8 * Word::Gate as usize,
        channel = sym CHANNEL,
        targets = sym TARGETS,
        wait = sym wait,
    )
}

/// While the gate is closed, a reader polls, and so takes no place in the lock's queue.
///
/// # Safety
/// As for C's `pthread_rwlock_rdlock`.
pub unsafe fn read_lock(lock: usize) -> c_int {
    // SAFETY: both take a lock, and every libc that we load on has them.
    let call = |next: &Next| unsafe { transmute::<usize, unsafe extern "C" fn(usize) -> c_int>(next.find())(lock) };
    let tries = is_closed().then_some(()).into_iter().chain(polls());
    tries.map(|()| call(&TRY_READ_LOCK)).find(|outcome| *outcome != BUSY).unwrap_or_else(|| call(&READ_LOCK))
}
