//! How the libraries define the functions that they stand in front of.

macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller keeps the C function's contract.
            unsafe { $body }
        }
    )*};
}

/// A function in assembly that debuggers and profilers can unwind through.
macro_rules! export_in_assembly {
    ($name:ident, $target:path, $($line:literal),+) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            core::arch::naked_asm!(".cfi_startproc", $($line),+, ".cfi_endproc", sym $target)
        }
    };
}
