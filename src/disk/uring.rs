//! One thread that drives one io_uring.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, TryRecvError, unbounded};
use io_uring::{IoUring, Probe, opcode, register::Restriction, squeue, types::Fd};
use nix::errno::Errno;
use nix::libc::POLLIN;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::{Buffer, Direction, Done, Request, Transfer, TransferError, blocking};

const DEPTH: usize = 128;
const OPERATIONS: [u8; 3] = [opcode::Read::CODE, opcode::Write::CODE, opcode::PollAdd::CODE];
const DOORBELL: u64 = u64::MAX;

pub struct Ring {
    // Dropped first, so that the thread finds the channel closed when the doorbell rings.
    requests: Sender<Request>,
    doorbell: Doorbell,
}

struct Doorbell(Arc<EventFd>);

impl Doorbell {
    fn ring(&self) {
        // Fails only on a full counter, which is a ringing bell.
        let _ = self.0.write(1);
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        self.ring();
    }
}

impl Ring {
    pub fn start() -> io::Result<Self> {
        let ring = IoUring::builder().setup_r_disabled().build(2 * DEPTH as u32)?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if !OPERATIONS.iter().all(|&op| probe.is_supported(op)) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // Or the ring would be a way round the gofer's seccomp filter.
        ring.submitter().register_restrictions(&mut OPERATIONS.map(Restriction::sqe_op))?;
        ring.submitter().register_enable_rings()?;
        // A seccomp filter can allow the setup and refuse the submissions.
        ring.submit_and_wait(0)?;
        let doorbell = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let (requests, inbox) = unbounded();
        let driver = Driver {
            ring,
            doorbell: doorbell.clone(),
            owners: HashMap::new(),
            waiting: VecDeque::new(),
            in_flight: HashMap::new(),
            next_key: 0,
        };
        std::thread::Builder::new().name("disk".into()).spawn(move || driver.run(&inbox))?;
        Ok(Self { requests, doorbell: Doorbell(doorbell) })
    }

    pub fn submit(&self, request: Request) {
        match self.requests.send(request) {
            Ok(()) => self.doorbell.ring(),
            Err(unsent) => blocking::perform(unsent.0),
        }
    }
}

/// A request whose buffer the kernel may be using.
struct Owner {
    buffer: Buffer,
    done: Done,
    unfinished: usize,
    outcome: Result<(), TransferError>,
}

struct Operation {
    owner: u64,
    direction: Direction,
    /// What is still to be moved.
    transfer: Transfer,
    fell_back: bool,
}

struct Driver {
    ring: IoUring,
    doorbell: Arc<EventFd>,
    owners: HashMap<u64, Owner>,
    waiting: VecDeque<Operation>,
    in_flight: HashMap<u64, Operation>,
    next_key: u64,
}

impl Driver {
    fn run(mut self, inbox: &Receiver<Request>) {
        self.listen_for_doorbell();
        loop {
            match inbox.try_recv() {
                Ok(request) => self.accept(request),
                Err(TryRecvError::Disconnected) if self.owners.is_empty() => return,
                Err(_) => {
                    if let Err(error) = self.turn() {
                        self.abandon(&error);
                        return inbox.iter().for_each(blocking::perform);
                    }
                }
            }
        }
    }

    fn key(&mut self) -> u64 {
        self.next_key += 1;
        self.next_key
    }

    fn accept(&mut self, Request { direction, buffer, transfers, done }: Request) {
        if transfers.is_empty() {
            return done(buffer, Ok(()));
        }
        let owner = self.key();
        self.owners.insert(owner, Owner { buffer, done, unfinished: transfers.len(), outcome: Ok(()) });
        self.waiting.extend(transfers.into_iter().map(|transfer| Operation {
            owner,
            direction,
            transfer,
            fell_back: false,
        }));
    }

    /// Fills the queue, waits for something to end, and handles all that has.
    fn turn(&mut self) -> io::Result<()> {
        while self.in_flight.len() < DEPTH
            && let Some(operation) = self.waiting.pop_front()
        {
            self.launch(operation);
        }
        if let Err(error) = self.ring.submit_and_wait(1) {
            let errno = error.raw_os_error().map(Errno::from_raw);
            if !matches!(errno, Some(Errno::EINTR | Errno::EAGAIN | Errno::EBUSY)) {
                return Err(error);
            }
        }
        let ended: Vec<_> = self.ring.completion().map(|entry| (entry.user_data(), entry.result())).collect();
        for (key, result) in ended {
            match self.in_flight.remove(&key) {
                Some(operation) => self.advance(operation, result),
                None => {
                    let _ = self.doorbell.read();
                    self.listen_for_doorbell();
                }
            }
        }
        Ok(())
    }

    fn listen_for_doorbell(&mut self) {
        let entry = opcode::PollAdd::new(Fd(self.doorbell.as_raw_fd()), POLLIN as u32).build();
        // SAFETY: a poll refers to no memory.
        unsafe { self.push(&entry.user_data(DOORBELL)) };
    }

    fn launch(&mut self, operation: Operation) {
        let key = self.key();
        let Transfer { file, position, span } = &operation.transfer;
        let Some(owner) = self.owners.get_mut(&operation.owner) else { return };
        let bytes = &mut owner.buffer[span.clone()];
        let (file, len) = (Fd(file.file.as_raw_fd()), bytes.len() as u32);
        let entry = match operation.direction {
            Direction::Read => opcode::Read::new(file, bytes.as_mut_ptr(), len).offset(*position).build(),
            Direction::Write => opcode::Write::new(file, bytes.as_ptr(), len).offset(*position).build(),
        };
        self.in_flight.insert(key, operation);
        // SAFETY: the bytes lie in a mapping that does not move. Its owner stays in `owners`,
        // untouched, until the last of its operations has completed, and `abandon` leaks it.
        // The operation in `in_flight` keeps the file open.
        unsafe { self.push(&entry.user_data(key)) };
    }

    /// # Safety
    /// What the entry points to must stay valid until it completes.
    unsafe fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: passed on to the caller.
        let pushed = unsafe { self.ring.submission().push(entry) };
        assert!(pushed.is_ok(), "the queue holds twice the depth");
    }

    fn advance(&mut self, mut operation: Operation, result: i32) {
        let transfer = &mut operation.transfer;
        let failure = match result {
            1.. => {
                transfer.position += result as u64;
                transfer.span.start += result as usize;
                if transfer.span.is_empty() {
                    return self.finish(operation.owner, Ok(()));
                }
                return self.waiting.push_front(operation);
            }
            0 if operation.direction == Direction::Read => io::ErrorKind::UnexpectedEof.into(),
            0 => io::ErrorKind::WriteZero.into(),
            _ => io::Error::from_raw_os_error(-result),
        };
        if matches!(failure.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock) {
            self.waiting.push_front(operation);
        } else if !operation.fell_back && transfer.file.retry_buffered(&failure) {
            self.waiting.push_front(Operation { fell_back: true, ..operation });
        } else {
            let error = transfer.error(operation.direction, failure);
            self.finish(operation.owner, Err(error));
        }
    }

    fn finish(&mut self, key: u64, outcome: Result<(), TransferError>) {
        let Some(owner) = self.owners.get_mut(&key) else { return };
        owner.unfinished -= 1;
        if owner.outcome.is_ok() {
            owner.outcome = outcome;
        }
        if owner.unfinished == 0
            && let Some(owner) = self.owners.remove(&key)
        {
            (owner.done)(owner.buffer, owner.outcome);
        }
    }

    /// The ring has broken with operations in it: fail them without reusing their memory.
    fn abandon(&mut self, cause: &io::Error) {
        self.owners.values_mut().for_each(|owner| owner.buffer.leak_memory());
        let unfinished: Vec<_> =
            self.in_flight.drain().map(|(_, operation)| operation).chain(self.waiting.drain(..)).collect();
        for operation in unfinished {
            let error = operation.transfer.error(operation.direction, io::Error::other(format!("io_uring: {cause}")));
            self.finish(operation.owner, Err(error));
        }
    }
}
