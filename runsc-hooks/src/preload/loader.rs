//! The dynamic loader's services, for a library that itself stands in front of `dlsym`.

use core::ffi::{CStr, c_char, c_int};
use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::clones::objects;

pub const RTLD_DEFAULT: usize = 0;
pub const RTLD_NEXT: usize = usize::MAX;

unsafe extern "C" {
    #[cfg_attr(program = "preload", link_name = "dladdr@GLIBC_2.2.5")]
    fn dladdr(address: usize, info: &mut [usize; 4]) -> c_int;
    #[cfg_attr(program = "preload", link_name = "dlopen@GLIBC_2.2.5")]
    fn dlopen(name: *const c_char, flags: c_int) -> usize;
    #[cfg_attr(program = "preload", link_name = "dlerror@GLIBC_2.2.5")]
    safe fn dlerror() -> usize;
}

/// Where the library that holds `address` is loaded.
fn base_of(address: usize) -> usize {
    let mut info = [0; 4];
    // SAFETY: `Dl_info` is four pointers, and the address is only compared.
    unsafe { dladdr(address, &mut info) };
    info[1]
}

pub fn is_in_this_library(address: usize) -> bool {
    base_of(address) == base_of(is_in_this_library as *const () as usize)
}

/// The address of libc's `dlsym`. By name we would reach our own, and musl has no `dlvsym`, so it
/// is read from the symbol table of a library that has one of its relatives.
pub fn real_dlsym() -> usize {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    if FOUND.load(Relaxed) == 0 {
        // Several, since the program or another preloaded library may stand in for one.
        let relatives = [dladdr as *const (), dlerror as _, dlopen as _];
        let beside =
            |relative| objects::find_map(|object| object.holds(relative).then(|| object.function(c"dlsym"))?);
        let found = relatives.into_iter().find_map(|relative| beside(relative as usize));
        FOUND.store(found.expect("no libc has been loaded"), Relaxed);
    }
    FOUND.load(Relaxed)
}

/// libc's `dlsym`, as seen from this library. A failure is left for the caller's `dlerror`.
///
/// # Safety
/// `library` must be a handle, `RTLD_DEFAULT` or `RTLD_NEXT`.
pub unsafe fn symbol_in(library: usize, name: &CStr) -> usize {
    type Dlsym = unsafe extern "C" fn(usize, *const c_char) -> usize;
    // SAFETY: that is its type. `black_box` prevents a tail call, which would change whose `RTLD_NEXT` is meant.
    core::hint::black_box(unsafe { transmute::<usize, Dlsym>(real_dlsym())(library, name.as_ptr()) })
}

/// The definition behind ours, or 0.
fn next_symbol(name: &CStr) -> usize {
    // SAFETY: `RTLD_NEXT` is allowed.
    let address = unsafe { symbol_in(RTLD_NEXT, name) };
    if address == 0 {
        // The application must not find our failure.
        dlerror();
    }
    address
}

const RTLD_LAZY: c_int = 1;
const RTLD_NOLOAD: c_int = 4;

/// A function of libcuda, also where only a plug-in has loaded that. 0 if there is none.
pub fn driver_symbol(name: &CStr) -> usize {
    in_driver(name, RTLD_LAZY | RTLD_NOLOAD)
}

/// The same, but loads libcuda if need be, as would the lazy stub that we may be standing in for.
pub fn load_driver_symbol(name: &CStr) -> usize {
    in_driver(name, RTLD_LAZY)
}

fn in_driver(name: &CStr, flags: c_int) -> usize {
    match next_symbol(name) {
        // SAFETY: the name is NUL-terminated, and the handle is `dlopen`'s.
        0 => unsafe {
            let driver = dlopen(c"libcuda.so.1".as_ptr(), flags);
            if driver == 0 { 0 } else { symbol_in(driver, name) }
        },
        address => address,
    }
}

pub fn call_in_forked_children(handler: extern "C" fn()) {
    type Register = unsafe extern "C" fn(usize, usize, extern "C" fn(), usize) -> c_int;
    // glibc exports only the first, and musl only the second.
    let mut names = [c"__register_atfork", c"pthread_atfork"].into_iter();
    if let Some(register) = names.find_map(|name| Some(next_symbol(name)).filter(|address| *address != 0)) {
        // SAFETY: both take three optional handlers, and the first a library's handle, which may be null.
        unsafe { transmute::<usize, Register>(register)(0, 0, handler, 0) };
    }
}
