//! The keeper, which answers the sandbox's requests. It holds pieces for as long as they exist nowhere else,
//! whatever becomes of the command.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use runsc_hooks::control::{self, Header};
use runsc_hooks::hand_over::{MAX_PIECES, Reply, Request};

use super::messages::{self, News};
use super::returning::{self, Returns, Supply};
use super::sentry::Sentry;
use super::table;
use crate::gpu::control::Control;
use crate::gpu::exchange::Exchange;
use crate::sys::cuda::Driver;

pub use super::filling::fill;

/// Requests come in bursts, one for each piece.
const BURST: Duration = Duration::from_millis(3);
const POLL: Duration = Duration::from_micros(500);
/// For a container that stays paused.
const IDLE_AFTER: Duration = Duration::from_secs(30);
const IDLE_POLL: Duration = Duration::from_millis(20);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const BOOT_TIMEOUT: Duration = Duration::from_secs(600);
const LOCK_FILE: &str = "keeper";

enum Holding {
    /// The sandbox has them too.
    Offered(Vec<(OwnedFd, u64)>),
    /// They are mapped only if they have to go back.
    Accepted(Vec<(OwnedFd, u64)>),
    Returning(Returns),
}

pub struct Keeper {
    driver: Driver,
    bundle: PathBuf,
    control: Control,
    sentry: Option<Sentry>,
    /// During a checkpoint.
    command: Option<UnixStream>,
    leaves_running: bool,
    holding: Holding,
    /// The numbers of the offered pieces that processes share, by their identities.
    shared: HashMap<u64, u64>,
    heartbeats: Cell<u64>,
}

/// Each keeper of a container has this open, from before its start.
pub fn sign_of_life(bundle: &Path) -> std::io::Result<File> {
    File::create(bundle.join(LOCK_FILE)).and_then(|file| file.lock_shared().map(|()| file))
}

pub fn is_running(bundle: &Path) -> bool {
    File::open(bundle.join(LOCK_FILE)).is_ok_and(|file| file.try_lock().is_err())
}

/// Opened once, at the keeper's start. By its name, a keeper that ends late would find the next checkpoint's.
pub struct ControlFile {
    bundle: PathBuf,
    control: Control,
}

impl ControlFile {
    pub fn open(bundle: PathBuf) -> Result<Self> {
        let (_, control) = Exchange::in_bundle(&bundle).control().context("the GPU's control file is gone")?;
        Ok(Self { bundle, control })
    }
}

impl Drop for ControlFile {
    /// So that the sandbox does not wait for a keeper that has ended, or could not begin.
    fn drop(&mut self) {
        let _ = self.control.set(Header::Keeper.word(), 0);
    }
}

impl Keeper {
    fn new(driver: Driver, file: &ControlFile, holding: Holding) -> Result<Self> {
        let (control, bundle) = (Control(file.control.0.try_clone()?), file.bundle.clone());
        Ok(Self {
            driver,
            bundle,
            control,
            sentry: None,
            command: None,
            leaves_running: true,
            holding,
            shared: HashMap::new(),
            heartbeats: Cell::new(0),
        })
    }

    pub fn for_checkpoint(
        file: &ControlFile,
        sentry_pid: i32,
        leaves_running: bool,
        command: UnixStream,
    ) -> Result<Self> {
        command.set_read_timeout(Some(COMMAND_TIMEOUT)).and(command.set_write_timeout(Some(COMMAND_TIMEOUT)))?;
        let sentry = Some(Sentry::new(sentry_pid)?);
        let keeper = Self::new(Driver::start()?, file, Holding::Offered(Vec::new()))?;
        Ok(Self { sentry, command: Some(command), leaves_running, ..keeper })
    }

    /// `supply` brings pieces of that many bytes.
    pub fn for_restore(driver: Driver, file: &ControlFile, supply: Supply, bytes: u64) -> Result<Self> {
        Self::new(driver, file, Holding::Returning(Returns::new(supply, bytes)?))
    }

    /// Returns once no piece needs us any more. `report` hears why one could not go back.
    pub fn serve(&mut self, report: &dyn Fn(anyhow::Error)) -> Result<()> {
        let (mut last_request, mut answered) = (Instant::now(), self.control.get(Header::Replied.word())?);
        loop {
            let asked = self.control.get(Header::Asked.word())?;
            // Seen twice, since one read can catch the word half written.
            if asked != answered && asked == self.control.get(Header::Asked.word())? {
                let reply = self.answer().unwrap_or_else(|error| {
                    match self.holding {
                        Holding::Offered(_) => _ = self.tell(&News::Obstacle(format!("{error:#}"))),
                        _ => report(error.context("cannot give the sandbox its GPU memory back")),
                    }
                    Reply::Refused
                });
                self.control.set(Header::Reply.word(), reply as u64)?;
                self.control.set(Header::Replied.word(), asked)?;
                (last_request, answered) = (Instant::now(), asked);
            } else if last_request.elapsed() < BURST {
                std::thread::yield_now();
            } else if self.is_needed(last_request)? {
                beat(&self.control, &self.heartbeats);
                std::thread::sleep(if last_request.elapsed() < IDLE_AFTER { POLL } else { IDLE_POLL });
            } else {
                return Ok(());
            }
        }
    }

    /// At a restore it is unknown at first.
    fn look_for_sentry(&mut self) -> Result<()> {
        if self.sentry.is_none() {
            self.sentry = Sentry::noted_pid(&self.bundle).map(Sentry::new).transpose()?;
        }
        Ok(())
    }

    fn is_needed(&mut self, last_request: Instant) -> Result<bool> {
        self.look_for_sentry()?;
        let words = self.control.read()?;
        let has_sandbox = match &self.sentry {
            Some(sentry) => !sentry.has_ended(),
            None => self.bundle.exists() && last_request.elapsed() < BOOT_TIMEOUT,
        };
        let is_all_back = words[Header::Finished.word()] != 0 && words[Header::ProcessesAway.word()] == 0;
        let is_abandoned = matches!(self.holding, Holding::Offered(_)) && self.command.as_ref().is_none_or(has_hung_up);
        let is_wanted = words[Header::Version.word()] == control::VERSION && words[Header::Dismissed.word()] == 0;
        Ok(has_sandbox && is_wanted && !is_all_back && !is_abandoned)
    }

    fn tell(&self, news: &News) -> Result<()> {
        messages::send(self.command.as_ref().context("no checkpoint is under way")?, news, None)
    }

    /// The command's answer.
    fn ask(&self, news: &News) -> Result<bool> {
        self.tell(news)?;
        self.command.as_ref().map_or(Ok(false), |command| Ok(messages::receive(command)?.0))
    }

    fn sentry(&mut self) -> Result<&mut Sentry> {
        self.look_for_sentry()?;
        self.sentry.as_mut().context("the gofer has not said which process the sandbox is")
    }

    fn start_returning(&mut self) -> Result<()> {
        if let Holding::Accepted(pieces) = &mut self.holding {
            let bytes = pieces.iter().map(|(_, len)| len).sum();
            self.holding = Holding::Returning(Returns::new(
                returning::map_in_background(self.driver, std::mem::take(pieces))?,
                bytes,
            )?);
        }
        Ok(())
    }

    fn answer(&mut self) -> Result<Reply> {
        let (word, argument) = (self.control.get(Header::Request.word())?, self.control.get(Header::Argument.word())?);
        let request = Request::ALL
            .into_iter()
            .find(|request| *request as u64 == word)
            .context("the sandbox has made an unknown request")?;
        if request == Request::AwaitLoading {
            // The command may still have the originals, which take the room for the copies.
            let _ = self.tell(&News::Cancel);
            self.start_returning()?;
        }
        if matches!(request, Request::Precopy | Request::Accept | Request::Cancel) {
            self.shared.clear();
        }
        let driver = self.driver;
        let shown = match request {
            Request::NoteDescriptors => return self.sentry()?.note_descriptors().map(|()| Reply::Done),
            Request::Offer | Request::Return | Request::ReturnAgain => {
                match self.sentry.as_ref().map(|sentry| sentry.new_piece(driver)).transpose()?.flatten() {
                    None => return Ok(Reply::Again),
                    shown => shown,
                }
            }
            _ => None,
        };
        let on_wait = || beat(&self.control, &self.heartbeats);
        match (request, &mut self.holding, shown) {
            (Request::Offer, Holding::Offered(pieces), Some((descriptor, _))) => {
                ensure!(
                    table::is_valid_len(argument) && pieces.len() < MAX_PIECES,
                    "the sandbox has offered too many pieces, or one of a wrong length"
                );
                let command = self.command.as_ref().context("no checkpoint is under way")?;
                messages::send(command, &News::Piece(argument), Some(descriptor.as_fd()))?;
                self.control.set(Header::PieceNumber.word(), pieces.len() as u64)?;
                pieces.push((descriptor, argument));
            }
            (Request::Identify, Holding::Offered(pieces), _) if self.shared.len() < pieces.len() => {
                self.shared.insert(argument, pieces.len() as u64 - 1);
            }
            (Request::Find, Holding::Offered(_), _) => {
                let Some(number) = self.shared.get(&argument) else { return Ok(Reply::Again) };
                self.control.set(Header::PieceNumber.word(), *number)?;
            }
            (Request::Precopy, Holding::Offered(pieces), _) => {
                pieces.clear();
                self.ask(&News::Precopy)?;
            }
            (Request::Accept, Holding::Offered(pieces), _) => {
                let pieces = std::mem::take(pieces);
                if !self.ask(&News::Accept)? {
                    return Ok(Reply::Refused);
                }
                self.holding = Holding::Accepted(pieces);
                if self.leaves_running {
                    self.start_returning()?;
                }
            }
            (Request::Cancel, ..) => {
                self.holding = Holding::Offered(Vec::new());
                self.tell(&News::Cancel)?;
            }
            (Request::AwaitLoading, Holding::Returning(returns), _) => returns.await_loading(&on_wait)?,
            (Request::ReturnAgain, Holding::Returning(returns), _) if returns.has_gone_back(argument as usize) => {}
            (Request::Return | Request::ReturnAgain, Holding::Returning(returns), Some(new)) => {
                returns.give_back(argument as usize, new, &on_wait)?
            }
            (Request::AwaitCopies, Holding::Returning(returns), _) => returns.await_copies()?,
            _ => bail!("the sandbox has asked for {request:?} out of turn"),
        }
        Ok(Reply::Done)
    }
}

/// The lowest byte stays set, so that no torn word reads as 0.
fn beat(control: &Control, count: &Cell<u64>) {
    count.set(count.get() + 1);
    let _ = control.set(Header::Keeper.word(), count.get() << 8 | 1);
}

fn has_hung_up(socket: &UnixStream) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO).is_ok_and(|count| count > 0)
}
