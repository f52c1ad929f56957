//! Two processes that have each other's GPU memory and events, and take turns to write there.

use std::os::fd::{BorrowedFd, RawFd};

use anyhow::{Result, bail, ensure};
use cudarc::driver::sys as api;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use super::driver::{READ_WRITE, allocate, call, create, enter, map, range_at, sum_of, unmap, write};
use super::memory::{MIB, Region, checksum};

/// Two that lie in one block, one with a block of its own, and one that would be handed over anyway.
const LENS: [usize; 4] = [512, 8192, 3 * MIB, 16 * MIB];
const CREATED: usize = 2 * MIB;
const BY_DESCRIPTOR: api::CUmemAllocationHandleType =
    api::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// The IPC handles of the allocations and then of the event, and a descriptor that a child inherits.
type Handles = (Vec<Vec<i8>>, Option<RawFd>);

pub struct Sharing {
    /// Each begins with the number of the next turn, and the rest never changes.
    own: Vec<(u64, usize)>,
    event: api::CUevent,
    pub handles: String,
    theirs: Handles,
    /// As `own`, with the other's event.
    opened: Vec<(u64, usize)>,
    opened_event: api::CUevent,
}

impl Sharing {
    pub fn new(is_parent: bool) -> Result<Self> {
        call!(cuInit(0));
        enter(0)?;
        let mut own = LENS.into_iter().map(|len| Ok((allocate(len)?, len))).collect::<Result<Vec<_>>>()?;
        let (mut handles, mut descriptor, mut event) = (Vec::new(), None, std::ptr::null_mut());
        for (address, _) in &own {
            let mut handle = api::CUipcMemHandle { reserved: [0; 64] };
            call!(cuIpcGetMemHandle(&mut handle, *address));
            handles.push(handle.reserved.to_vec());
        }
        let (mut handle, interprocess_without_timing) = (api::CUipcEventHandle { reserved: [0; 64] }, 6);
        call!(cuEventCreate(&mut event, interprocess_without_timing));
        call!(cuIpcGetEventHandle(&mut handle, event));
        handles.push(handle.reserved.to_vec());
        if is_parent {
            let (handle, descriptor) = (create(CREATED, 0, true)?, descriptor.insert(0));
            own.push((map(handle, CREATED, 0, READ_WRITE)?, CREATED));
            call!(cuMemExportToShareableHandle(std::ptr::from_mut(descriptor).cast(), handle, BY_DESCRIPTOR, 0));
            call!(cuMemRelease(handle));
            // SAFETY: it is never closed.
            fcntl(unsafe { BorrowedFd::borrow_raw(*descriptor) }, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        for &(address, len) in &own {
            write(address, &Region::new(len.max(MIB), |_| true)?.bytes()[..len])?;
            write(address, &[0; 8])?;
        }
        let handles = serde_json::to_string(&(handles, descriptor))?;
        Ok(Self { own, event, handles, theirs: Handles::default(), opened: Vec::new(), opened_event: event })
    }

    /// `handles`, `open HANDLES`, and `turn N`, which gives a checksum.
    pub fn answer(&mut self, line: &str) -> Result<String> {
        enter(0)?;
        match line.split_once(' ').unwrap_or((line, "")) {
            ("handles", _) => Ok(self.handles.clone()),
            ("open", handles) => {
                self.theirs = serde_json::from_str(handles)?;
                self.open().map(|()| "opened".into())
            }
            ("turn", number) => self.take_turn(number.parse()?).map(|sum| sum.to_string()),
            _ => bail!("unknown command {line:?}"),
        }
    }

    fn open(&mut self) -> Result<()> {
        let reserved = |number: usize| self.theirs.0[number].as_slice().try_into();
        for (number, len) in LENS.into_iter().enumerate() {
            let mut address = 0;
            call!(cuIpcOpenMemHandle_v2(&mut address, api::CUipcMemHandle { reserved: reserved(number)? }, 1));
            ensure!(range_at(address)? == (address, len), "an opened allocation has another range");
            self.opened.push((address, len));
        }
        call!(cuIpcOpenEventHandle(&mut self.opened_event, api::CUipcEventHandle { reserved: reserved(LENS.len())? }));
        if let Some(descriptor) = self.theirs.1 {
            let mut handle = 0;
            call!(cuMemImportFromShareableHandle(&mut handle, descriptor as _, BY_DESCRIPTOR));
            self.opened.push((map(handle, CREATED, 0, READ_WRITE)?, CREATED));
            call!(cuMemRelease(handle));
        }
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        for (address, len) in std::mem::take(&mut self.opened) {
            match len {
                CREATED => unmap(address, len)?,
                _ => call!(cuIpcCloseMemHandle(address)),
            }
        }
        call!(cuEventDestroy_v2(self.opened_event));
        Ok(())
    }

    /// It reads through what has been open all along, and writes through what it opens afresh.
    fn take_turn(&mut self, number: u64) -> Result<u64> {
        let (mut sum, stream) = (0, std::ptr::null_mut());
        call!(cuStreamWaitEvent(stream, self.opened_event, 0));
        call!(cuEventSynchronize(self.opened_event));
        call!(cuEventQuery(self.opened_event));
        for &(address, len) in self.own.iter().chain(&self.opened) {
            ensure!(
                sum_of(address, 8)? == checksum(&number.to_ne_bytes()),
                "a write to {len} shared bytes is not seen"
            );
            sum ^= sum_of(address + 8, len - 8)?;
        }
        self.close().and_then(|()| self.open())?;
        self.own
            .iter()
            .chain(&self.opened)
            .try_for_each(|(address, _)| write(*address, &(number + 1).to_ne_bytes()))?;
        call!(cuEventRecord(self.event, stream));
        Ok(sum)
    }
}
