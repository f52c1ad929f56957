//! The program and its libraries as they lie in memory. An image may lack libdl, so their tables are read here.

use core::ffi::{CStr, c_int};
use core::ops::Range;
use core::slice::from_raw_parts;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_EH_FRAME: u32 = 0x6474_e550;
const PF_R: u32 = 4;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_DEBUG: usize = 21;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    _offset: usize,
    address: usize,
    _physical_address: usize,
    _file_len: usize,
    len: usize,
    _alignment: usize,
}

/// One that is loaded, as the start of the loader's `dl_phdr_info`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Object {
    base: usize,
    _name: usize,
    segments: *const Segment,
    segment_count: u16,
}

/// The start of the loader's `link_map`.
#[repr(C)]
struct Link {
    base: usize,
    _name: usize,
    dynamic: usize,
    next: *const Link,
}

type Visitor<'a> = &'a mut dyn FnMut(Object) -> bool;

unsafe extern "C" {
    fn dl_iterate_phdr(call: unsafe extern "C" fn(&Object, usize, usize) -> c_int, visitor: usize) -> c_int;
}

/// In the order in which they were loaded. It takes a lock of the loader's.
pub fn find_map<T>(mut look: impl FnMut(Object) -> Option<T>) -> Option<T> {
    unsafe extern "C" fn call(object: &Object, _: usize, visitor: usize) -> c_int {
        // SAFETY: it is the one below, which nothing else uses meanwhile.
        unsafe { (*(visitor as *mut Visitor))(*object).into() }
    }
    let mut found = None;
    let mut visitor: Visitor = &mut |object| {
        found = look(object);
        found.is_some()
    };
    // SAFETY: the loader only passes the visitor on, with a description of each object.
    unsafe { dl_iterate_phdr(call, &raw mut visitor as usize) };
    found
}

/// The program's base, its segments and their count.
static PROGRAM: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

pub fn note_program() {
    if let Some(program) = find_map(Some) {
        let words = [program.base, program.segments as usize, program.segment_count.into()];
        PROGRAM.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
    }
}

/// The one with the code that is running at that address. It takes no lock and makes no system call, since the caller
/// may be a signal handler, a forked child or under a seccomp filter. Only after `note_program`.
pub fn running_at(address: usize) -> Option<Object> {
    let [base, segments, count] = PROGRAM.each_ref().map(|word| word.load(Relaxed));
    let program = Object { base, _name: 0, segments: segments as _, segment_count: count as u16 };
    if program.holds(address) {
        return Some(program);
    }
    // SAFETY: the loader keeps this list for debuggers, behind one word of `r_debug`. A library's code lies between
    // its ELF header and its dynamic section, so no memory is read of one that may be on its way out.
    unsafe {
        let first = *(program.dynamic(DT_DEBUG).filter(|list| *list != 0)? as *const *const Link).add(1);
        let mut links = core::iter::successors(first.as_ref(), |link| link.next.as_ref());
        let base = links.find(|link| link.base != 0 && (link.base..link.dynamic).contains(&address))?.base;
        (read::<[u8; 4]>(base) == *b"\x7fELF").then_some(())?;
        Some(Object {
            base,
            _name: 0,
            segments: (base + read::<usize>(base + 32)) as _,
            segment_count: read(base + 56),
        })
    }
}

/// # Safety
/// The bytes must be readable.
unsafe fn read<T>(address: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { (address as *const T).read_unaligned() }
}

impl Object {
    fn segments(self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        // SAFETY: a loaded object's program headers are mapped.
        let all = unsafe { from_raw_parts(self.segments, self.segment_count.into()) };
        let wanted = all.iter().filter(move |segment| segment.kind == kind && segment.flags & PF_R != 0);
        wanted.map(move |segment| {
            let start = self.base.wrapping_add(segment.address);
            start..start + segment.len
        })
    }

    pub fn holds(self, address: usize) -> bool {
        self.bytes_from(address).is_some()
    }

    /// To the end of their segment.
    pub fn bytes_from(self, address: usize) -> Option<&'static [u8]> {
        let segment = self.segments(PT_LOAD).find(|segment| segment.contains(&address))?;
        // SAFETY: the segment is mapped and readable.
        Some(unsafe { from_raw_parts(address as *const u8, segment.end - address) })
    }

    fn dynamic(self, tag: usize) -> Option<usize> {
        // SAFETY: the section is mapped, and consists of pairs of words.
        let entries = self.segments(PT_DYNAMIC).next()?.step_by(16).map(|at| unsafe { read::<[usize; 2]>(at) });
        entries.take_while(|[kind, _]| *kind != 0).find(|[kind, _]| *kind == tag).map(|[_, value]| value)
    }

    /// The default version of a function that it exports.
    pub fn function(self, name: &CStr) -> Option<usize> {
        const SYMBOL_BYTES: usize = 24;
        const FUNCTION: u8 = 2;
        const HIDDEN_VERSION: u16 = 0x8000;
        // glibc has added the base to an address there, but not for the vDSO, and musl never has.
        let table = |tag| {
            self.dynamic(tag).and_then(|at| [at, self.base.wrapping_add(at)].into_iter().find(|at| self.holds(*at)))
        };
        let (symbols, names, versions) = (table(DT_SYMTAB)?, table(DT_STRTAB)?, table(DT_VERSYM));
        // SAFETY: these are the ELF format's offsets, in the tables by which the loader itself finds symbols.
        unsafe {
            let word = |at| read::<u32>(at) as usize;
            let defined = |number: usize| {
                let symbol = symbols + SYMBOL_BYTES * number;
                let fits = read::<u8>(symbol + 4) & 15 == FUNCTION
                    && read::<u16>(symbol + 6) != 0
                    && versions.is_none_or(|versions| read::<u16>(versions + 2 * number) & HIDDEN_VERSION == 0)
                    && CStr::from_ptr((names + word(symbol)) as _) == name;
                fits.then(|| self.base.wrapping_add(read(symbol + 8)))
            };
            let Some(hashes) = table(DT_GNU_HASH) else { return (0..word(table(DT_HASH)? + 4)).find_map(defined) };
            let hash =
                name.to_bytes().iter().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(*byte as _));
            let (bucket_count, first_hashed) = (word(hashes), word(hashes + 4));
            let buckets = hashes + 16 + 8 * word(hashes + 8);
            let first = Some(word(buckets + 4 * (hash as usize).checked_rem(bucket_count)?));
            let has_next = |number: usize| word(buckets + 4 * (bucket_count + number - first_hashed)) & 1 == 0;
            let first = first.filter(|number| *number != 0 && *number >= first_hashed);
            core::iter::successors(first, |number| has_next(*number).then_some(number + 1)).find_map(defined)
        }
    }

    /// The code from the start of the function at that address to the start of the next, by the table for unwinding.
    pub fn code_around(self, address: usize) -> Option<&'static [u8]> {
        /// The table's version, and the encodings that every linker writes.
        const USUAL: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
        let segment = self.segments(PT_GNU_EH_FRAME).next()?;
        let table = self.bytes_from(segment.start)?.get(..segment.len())?.strip_prefix(&USUAL)?.get(8..)?;
        let start = |&[a, b, c, d, ..]: &[u8; 8]| segment.start.wrapping_add(i32::from_le_bytes([a, b, c, d]) as usize);
        let entries = table.as_chunks().0;
        let next = entries.partition_point(|entry| start(entry) <= address);
        let (first, end) = (start(entries.get(next.checked_sub(1)?)?), start(entries.get(next)?));
        self.bytes_from(first)?.get(..end - first)
    }
}

/// The definition behind one of ours, which may be an allocator's or a sanitizer's.
pub struct Next {
    name: &'static CStr,
    address: AtomicUsize,
}

impl Next {
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicUsize::new(0) }
    }

    /// 0 until it has been looked up. For callers that an allocator may call, where a lookup could recurse.
    pub fn known(&self) -> usize {
        self.address.load(Relaxed)
    }

    /// 0 if there is none.
    pub fn find(&self) -> usize {
        if self.known() == 0 {
            let mut is_behind = false;
            let found = find_map(|object| {
                let found = is_behind.then(|| object.function(self.name));
                is_behind = is_behind || object.holds(note_program as *const () as usize);
                found?
            });
            self.address.store(found.unwrap_or(0), Relaxed);
        }
        self.known()
    }
}
