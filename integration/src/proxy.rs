//! A link with delay, limited bandwidth and faults, between a client and a server on loopback.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Status(u16),
    /// The connection closes before the server sees the request.
    Dropped,
    /// The server acts, and the client gets only this many bytes of the reply.
    CutAfter(u64),
    /// The connection stays open, and nothing comes.
    Silence,
}

type Chooser = Box<dyn FnMut(&str) -> Option<Fault> + Send>;

#[derive(Default)]
pub struct Link {
    pub delay: Duration,
    /// For all connections together, in each direction.
    pub bytes_per_second: Option<f64>,
    /// Is given each request's first line.
    pub fault: Option<Chooser>,
}

#[derive(Default)]
struct Direction {
    bytes: AtomicU64,
    busy_until: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Shared {
    link: Mutex<Link>,
    up: Direction,
    down: Direction,
    is_closed: AtomicBool,
}

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
}

impl Proxy {
    pub fn start(server_port: u16, link: Link) -> io::Result<Self> {
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0")?, Arc::<Shared>::default());
        let proxy = Self { port: listener.local_addr()?.port(), shared: shared.clone() };
        proxy.set(link);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.is_closed.load(SeqCst)) {
                let shared = shared.clone();
                std::thread::spawn(move || shared.relay(&client, &TcpStream::connect(("127.0.0.1", server_port))?));
            }
        });
        Ok(proxy)
    }

    /// Also resets the counts.
    pub fn set(&self, link: Link) {
        *self.shared.link.lock().unwrap() = link;
        [&self.shared.up, &self.shared.down].into_iter().for_each(|direction| direction.bytes.store(0, SeqCst));
    }

    pub fn uploaded(&self) -> u64 {
        self.shared.up.bytes.load(SeqCst)
    }

    pub fn downloaded(&self) -> u64 {
        self.shared.down.bytes.load(SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

/// Clients do not pipeline, so a request starts with a read.
fn request_line(bytes: &[u8]) -> Option<&str> {
    let line = str::from_utf8(bytes[..bytes.len().min(2000)].split(|byte| *byte == b'\r').next()?).ok()?;
    line.ends_with(" HTTP/1.1").then_some(line)
}

impl Shared {
    fn relay(&self, client: &TcpStream, server: &TcpStream) -> io::Result<()> {
        [client, server].into_iter().try_for_each(|stream| stream.set_nodelay(true))?;
        let (allowance, close) =
            (AtomicU64::new(u64::MAX), |_| [client, server].map(|stream| stream.shutdown(Shutdown::Both)));
        std::thread::scope(|scope| {
            scope.spawn(|| close(self.send_replies(client, server, &allowance)));
            let _ = close(self.send_requests(client, server, &allowance));
        });
        Ok(())
    }

    fn send_requests(&self, mut client: &TcpStream, mut server: &TcpStream, allowance: &AtomicU64) -> io::Result<()> {
        let mut bytes = vec![0; 1 << 18];
        while let count @ 1.. = client.read(&mut bytes)? {
            if let Some(line) = request_line(&bytes[..count]) {
                let mut link = self.link.lock().unwrap();
                let (fault, delay) = (link.fault.as_mut().and_then(|choose| choose(line)), link.delay);
                drop(link);
                std::thread::sleep(delay);
                match fault {
                    Some(Fault::Status(status)) => {
                        write!(client, "HTTP/1.1 {status} Fault\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")?
                    }
                    Some(Fault::Dropped) => break,
                    Some(Fault::CutAfter(bytes)) => allowance.store(bytes, SeqCst),
                    Some(Fault::Silence) | None => {}
                }
                if matches!(fault, Some(Fault::Status(_) | Fault::Silence)) {
                    return io::copy(&mut client, &mut io::sink()).map(drop);
                }
            }
            self.pace(&self.up, count);
            server.write_all(&bytes[..count])?;
        }
        Ok(())
    }

    fn send_replies(&self, mut client: &TcpStream, mut server: &TcpStream, allowance: &AtomicU64) -> io::Result<()> {
        let mut bytes = vec![0; 1 << 18];
        while let count @ 1.. = server.read(&mut bytes)? {
            let allowed = allowance.load(SeqCst).min(count as u64);
            allowance.fetch_sub(allowed, SeqCst);
            self.pace(&self.down, allowed as usize);
            client.write_all(&bytes[..allowed as usize])?;
            if allowed < count as u64 {
                break;
            }
        }
        Ok(())
    }

    /// A link that has been idle saves up nothing.
    fn pace(&self, direction: &Direction, bytes: usize) {
        direction.bytes.fetch_add(bytes as u64, SeqCst);
        let Some(speed) = self.link.lock().unwrap().bytes_per_second else { return };
        let mut busy_until = direction.busy_until.lock().unwrap();
        let end =
            busy_until.unwrap_or_else(Instant::now).max(Instant::now()) + Duration::from_secs_f64(bytes as f64 / speed);
        *busy_until = Some(end);
        drop(busy_until);
        std::thread::sleep(end.saturating_duration_since(Instant::now()));
    }
}
