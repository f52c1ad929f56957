//! `cuIpcGetMemHandle` and `cuIpcOpenMemHandle`, which the driver refuses for pieces.

use super::{Exported, Handle, importing, server};
use crate::preload::list::List;
use crate::preload::pieces::driver::{self, INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, OPERATING_SYSTEM, Result};
use crate::preload::pieces::table::{Allocation, Origin, TABLE};
use crate::socket::{Socket, Words};
use crate::sys::{self, File};

pub const MAGIC: usize = usize::from_le_bytes(*b"rsnpipc2");
/// 256 GiB.
const MAX_PARTS: usize = 1024;

fn can_be_exported(allocation: &Allocation) -> bool {
    matches!(allocation.origin, Origin::Plain | Origin::InSlab)
}

/// The allocation is in the locked table.
pub fn export(allocation: &mut Allocation) -> Result<Handle> {
    can_be_exported(allocation).then_some(()).ok_or(INVALID_VALUE)?;
    if allocation.key == 0 {
        allocation.key = sys::random().ok_or(OPERATING_SYSTEM)? | 1;
    }
    let Allocation { key, address, len, span, .. } = *allocation;
    Ok([MAGIC, server::name()?, key as usize, len, address - span.address, span.len, 0, 0])
}

pub fn send_pieces(key: u64, importer: &Socket) -> Option<()> {
    let is_wanted = |allocation: &&Allocation| allocation.key == key && can_be_exported(allocation);
    let span = TABLE.lock().allocations.iter().find(is_wanted)?.span;
    span.parts().try_for_each(|(address, _)| {
        let mut table = TABLE.lock();
        table.allocations.iter().find(is_wanted)?;
        let exported = Exported::of(table.piece_mapped_at(address)?).ok()?;
        drop(table);
        exported.send(importer)
    })
}

/// Returns the address. As with the driver, a handle that is open in this context is only counted.
pub fn open(handle @ [_, _, key, len, offset, span_len, ..]: Handle) -> Result<usize> {
    let (key, context) = (key as u64, driver::context()?);
    (context != 0).then_some(()).ok_or(INVALID_CONTEXT)?;
    let open_again = |allocation: &mut Allocation| match &mut allocation.origin {
        Origin::Opened(count) if allocation.key == key && allocation.context == context => {
            *count += 1;
            Some(allocation.address)
        }
        _ => None,
    };
    if let Some(address) = TABLE.lock().allocations.iter_mut().find_map(open_again) {
        return Ok(address);
    }
    importing(|| {
        // Before the lock is taken: the exporter may be opening a handle of ours just now.
        let (exporter, mut parts) = (server::ask(handle)?, List::<(Words, usize), MAX_PARTS>::new());
        let received = core::iter::from_fn(|| Exported::receive(&exporter)).take(MAX_PARTS);
        received.for_each(|Exported { words, file }| parts.push((words, file.leak())));
        let mut parts = parts.iter().map(|&(words, file)| Exported { words, file: File(file) });
        let mut table = TABLE.lock();
        let mut map = || {
            (table.allocations.room() > 0).then_some(()).ok_or(driver::OUT_OF_MEMORY)?;
            let device = table.note_current_device()?;
            Ok((device, table.map_span(span_len, |table, _| parts.next().ok_or(INVALID_HANDLE)?.import(table))?))
        };
        let mapped: Result<_> = map();
        parts.for_each(drop);
        let ((device, span), origin) = (mapped?, Origin::Opened(1));
        let (name, address) = (table.new_name(), span.address + offset);
        table.allocations.push(Allocation {
            name,
            address,
            len,
            span,
            origin,
            context,
            device,
            key,
            ..Allocation::default()
        });
        Ok(address)
    })
}
