//! Events that other processes can open. Each is an ordinary event, and two counters in shared host memory.
//!
//! One counts the records, and the stream brings the other up to it. A stream only ever waits for a record that
//! has been submitted, so no wait can be part of a cycle.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, AtomicUsize};
use core::time::Duration;

use super::{Handle, server};
use crate::preload::list::List;
use crate::preload::lock::Lock;
use crate::preload::pieces::driver::{self, INVALID_HANDLE, NOT_READY, OPERATING_SYSTEM, OUT_OF_MEMORY, Result};
use crate::socket::Socket;
use crate::sys::{self, File, MAP_SHARED, Mapping, PROT_READ_WRITE};

pub const MAGIC: usize = usize::from_le_bytes(*b"rsnpevt1");
pub const INTERPROCESS: usize = 4;
const SLOTS: usize = 8192;
const PAGE_BYTES: usize = SLOTS * size_of::<Counters>();
const MAX_EXPORTERS: usize = 4096;

#[repr(C)]
struct Counters {
    recorded: AtomicU32,
    completed: AtomicU32,
}

/// The counters of all the events that one process has made. It is never unmapped.
#[derive(Clone, Copy)]
struct Page {
    secret: u64,
    address: usize,
}

#[derive(Clone, Copy)]
pub struct Event {
    handle: usize,
    page: usize,
    slot: usize,
}

struct Events {
    /// With its descriptor.
    own: Option<(Page, usize)>,
    opened: List<Page, MAX_EXPORTERS>,
    all: List<Event, { 2 * SLOTS }>,
    next_slot: usize,
}

static EVENTS: Lock<Events> = Lock::new(Events { own: None, opened: List::new(), all: List::new(), next_slot: 0 });
/// So that the calls on ordinary events take no lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

impl Page {
    fn map(secret: u64, file: &File) -> Option<Self> {
        let mapping = Mapping::new(PAGE_BYTES, PROT_READ_WRITE, MAP_SHARED, Some(file)).ok()?;
        mapping.keep_from_children();
        Some(Self { secret, address: mapping.leak() })
    }
}

impl Events {
    fn own_page(&mut self) -> Option<Page> {
        if self.own.is_none() {
            let file = File::in_memory(c"runsnap-events", PAGE_BYTES).ok()?;
            self.own = Some((Page::map(sys::random()? | 1, &file)?, file.leak()));
        }
        self.own.map(|(page, _)| page)
    }

    /// Returns the handle of a new event with those counters.
    fn add(&mut self, page: usize, slot: usize, create: impl FnOnce() -> Result<usize>) -> Result<usize> {
        (self.all.room() > 0).then_some(()).ok_or(OUT_OF_MEMORY)?;
        let event = Event { handle: 0, page, slot };
        // Here, since a failure would be too late at a record.
        event.completed_on_gpu()?;
        let handle = create()?;
        self.all.push(Event { handle, ..event });
        COUNT.store(self.all.len(), SeqCst);
        Ok(handle)
    }
}

pub fn forget_after_fork() {
    // SAFETY: this is the child's only thread, and nothing here needs a consistent list.
    let mut events = unsafe { EVENTS.take_over() };
    events.own.take().into_iter().for_each(|(_, descriptor)| drop(File(descriptor)));
    events.opened.clear();
    events.all.clear();
    COUNT.store(0, SeqCst);
}

/// `create_ordinary` makes the driver's event.
pub fn create(create_ordinary: impl FnOnce() -> Result<usize>) -> Result<usize> {
    let mut events = EVENTS.lock();
    let page = events.own_page().ok_or(OPERATING_SYSTEM)?.address;
    let is_free = |slot: &usize| events.all.iter().all(|event| (event.page, event.slot) != (page, *slot));
    // In turn, so that the importers of a destroyed event are long done with its counters.
    let slot = (0..SLOTS).map(|step| (events.next_slot + step) % SLOTS).find(is_free).ok_or(OUT_OF_MEMORY)?;
    events.next_slot = slot + 1;
    events.add(page, slot, create_ordinary)
}

pub fn find(handle: usize) -> Option<Event> {
    (COUNT.load(SeqCst) != 0).then(|| EVENTS.lock().all.iter().find(|event| event.handle == handle).copied())?
}

/// Before the driver destroys it, and may give its handle to another.
pub fn forget(handle: usize) {
    if COUNT.load(SeqCst) != 0 {
        let mut events = EVENTS.lock();
        events.all.take(|event| event.handle == handle);
        COUNT.store(events.all.len(), SeqCst);
    }
}

pub fn send_page(secret: u64, importer: &Socket) -> Option<()> {
    let (_, descriptor) = EVENTS.lock().own.filter(|(page, _)| page.secret == secret)?;
    importer.send([0; 2], Some(&core::mem::ManuallyDrop::new(File(descriptor))))
}

/// Returns the event's handle.
pub fn open(handle @ [_, _, secret, slot, ..]: Handle) -> Result<usize> {
    let known = |events: &Events| events.opened.iter().find(|page| page.secret == secret as u64).copied();
    let is_new = known(&EVENTS.lock()).is_none();
    // Without the lock: the exporter may be opening an event of ours just now.
    let file = is_new.then(|| server::ask(handle)?.receive_file().ok_or(INVALID_HANDLE)).transpose()?;
    let mut events = EVENTS.lock();
    let page = known(&events).or_else(|| Page::map(secret as u64, &file?.1).inspect(|page| events.opened.push(*page)));
    events.add(page.filter(|_| slot < SLOTS).ok_or(INVALID_HANDLE)?.address, slot, driver::create_event)
}

impl Event {
    fn counters(&self) -> &Counters {
        // SAFETY: the slot lies in a page that stays mapped, and any bits are valid counters.
        unsafe { &*(self.page as *const Counters).add(self.slot) }
    }

    fn completed_on_gpu(&self) -> Result<usize> {
        let page = driver::with_relaxed_capture(|| driver::share_with_gpus(self.page, PAGE_BYTES))?;
        Ok(page + (self.counters().completed.as_ptr() as usize - self.page))
    }

    fn has_completed(&self, record: u32) -> bool {
        self.counters().completed.load(SeqCst).wrapping_sub(record) as i32 >= 0
    }

    pub fn export(&self) -> Result<Handle> {
        let own = EVENTS.lock().own.filter(|(page, _)| page.address == self.page).ok_or(INVALID_HANDLE)?;
        Ok([MAGIC, server::name()?, own.0.secret as usize, self.slot, 0, 0, 0, 0])
    }

    /// Before the driver's own record, which then completes last. A capture sees only the driver's.
    pub fn record(&self, stream: usize) -> Result {
        if driver::is_capturing(stream) {
            return Ok(());
        }
        let _turn = EVENTS.lock();
        // Behind the last record, so that the counter never goes back.
        self.hold_back(stream)?;
        let record = self.counters().recorded.load(SeqCst).wrapping_add(1);
        driver::write_in_stream(stream, self.completed_on_gpu()?, record)?;
        self.counters().recorded.store(record, SeqCst);
        Ok(())
    }

    /// Makes a stream wait for the last record.
    pub fn hold_back(&self, stream: usize) -> Result {
        let record = self.counters().recorded.load(SeqCst);
        if self.has_completed(record) || driver::is_capturing(stream) {
            return Ok(());
        }
        driver::wait_in_stream(stream, self.completed_on_gpu()?, record)
    }

    pub fn query(&self) -> Result {
        self.has_completed(self.counters().recorded.load(SeqCst)).then_some(()).ok_or(NOT_READY)
    }

    pub fn wait(&self) {
        let record = self.counters().recorded.load(SeqCst);
        while !sys::poll_until(Duration::from_secs(60), || self.has_completed(record)) {}
    }
}
