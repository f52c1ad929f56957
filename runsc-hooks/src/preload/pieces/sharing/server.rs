//! The thread that answers importers. It starts with the first export, and sleeps until one comes.

use core::time::Duration;

use super::{descriptors, events, ipc};
use crate::preload::lock::Lock;
use crate::preload::pieces::driver::{self, INVALID_CONTEXT, INVALID_HANDLE, OPERATING_SYSTEM, Result};
use crate::preload::pool;
use crate::socket::Socket;
use crate::sys::{self, EINTR, File, O_CLOEXEC, number};

const ADD: usize = 1;
const REMOVE: usize = 2;

#[derive(Clone, Copy)]
struct Server {
    name: u64,
    listener: usize,
    epoll: usize,
}

static SERVER: Lock<Option<Server>> = Lock::new(None);

/// `struct epoll_event`.
#[repr(C, packed)]
struct Readiness(u32, usize);

impl Server {
    fn start() -> Option<Self> {
        let name = sys::random()? | 1;
        // SAFETY: takes only an integer.
        let epoll = File(unsafe { sys::call(number::EPOLL_CREATE1, [O_CLOEXEC]) }.ok()?);
        let listener = Socket::listen(name).ok()?.0;
        let server = Self { name, listener: listener.0, epoll: epoll.0 };
        (server.change(ADD, listener.0).is_ok() && pool::spawn(serve, 0)).then_some(())?;
        Some(Self { name, listener: listener.leak(), epoll: epoll.leak() })
    }

    fn change(self, change: usize, descriptor: usize) -> Result {
        const READABLE: u32 = 1;
        let wanted = Readiness(READABLE, descriptor);
        // SAFETY: the kernel reads the event.
        let outcome =
            unsafe { sys::call(number::EPOLL_CTL, [self.epoll, change, descriptor, &raw const wanted as usize]) };
        outcome.map(drop).map_err(|_| OPERATING_SYSTEM)
    }
}

fn running() -> Result<Server> {
    let mut server = SERVER.lock();
    *server = server.or_else(Server::start);
    server.ok_or(OPERATING_SYSTEM)
}

/// For a handle.
pub fn name() -> Result<usize> {
    running().map(|server| server.name as usize)
}

/// From now on `descriptors::answer` gets what comes there.
pub fn watch(socket: &Socket) -> Result {
    running()?.change(ADD, socket.0.0)
}

/// Asks the exporter for what a handle stands for. As with the driver, a process cannot open its own.
pub fn ask([magic, name, secret, ..]: super::Handle) -> Result<Socket> {
    SERVER.lock().is_none_or(|own| own.name != name as u64).then_some(()).ok_or(INVALID_CONTEXT)?;
    let exporter = Socket::connect(name as u64).map_err(|_| INVALID_HANDLE)?;
    exporter.send([magic as u64, secret as u64], None).map(|()| exporter).ok_or(INVALID_HANDLE)
}

pub fn forget_after_fork() {
    // SAFETY: this is the child's only thread.
    if let Some(Server { listener, epoll, .. }) = unsafe { SERVER.take_over() }.take() {
        drop([File(listener), File(epoll)]);
    }
}

extern "C" fn serve(_: usize) -> usize {
    let Some(server) = *SERVER.lock() else { return 0 };
    driver::with_relaxed_capture(|| while serve_one(server).is_some() {});
    0
}

/// None if the application has closed our descriptors.
fn serve_one(server: Server) -> Option<()> {
    const TOO_MANY_FILES: [sys::Errno; 2] = [23, 24];
    let mut ready = Readiness(0, 0);
    // SAFETY: the kernel writes one event.
    match unsafe { sys::call(number::EPOLL_WAIT, [server.epoll, &raw mut ready as usize, 1, usize::MAX]) } {
        Ok(0) | Err(EINTR) => {}
        Err(_) => return None,
        Ok(_) if { ready.1 } == server.listener => match Socket::accept(server.listener) {
            Ok(client) => _ = answer(&client),
            Err(errno) if TOO_MANY_FILES.contains(&errno) => sys::sleep(Duration::from_millis(10)),
            Err(_) => return None,
        },
        Ok(_) => {
            if descriptors::answer(ready.1).is_none() {
                // Closing is not enough, since a child that is being started may have a copy.
                let _ = server.change(REMOVE, ready.1);
                descriptors::end(ready.1);
            }
        }
    }
    Some(())
}

fn answer(client: &Socket) -> Option<()> {
    client.receive_for_at_most(60);
    let [magic, secret @ (1..)] = client.receive()?.0 else { return None };
    if magic as usize == events::MAGIC { events::send_page(secret, client) } else { ipc::send_pieces(secret, client) }
}
