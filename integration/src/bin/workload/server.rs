//! A TCP server. It answers the line `count` with the bytes that it has received before it, and `wait`
//! likewise once it has been released. Other lines are only counted.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

static IS_RELEASED: AtomicBool = AtomicBool::new(false);

pub fn start(port: u16) -> std::io::Result<()> {
    let listener = TcpListener::bind(("0.0.0.0", port))?;
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            std::thread::spawn(move || serve(&client));
        }
    });
    Ok(())
}

pub fn release() {
    IS_RELEASED.store(true, SeqCst);
}

fn serve(mut client: &TcpStream) -> std::io::Result<()> {
    let mut received = 0;
    for line in BufReader::new(client).lines() {
        let line = line?;
        while line == "wait" && !IS_RELEASED.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(5));
        }
        if line == "count" || line == "wait" {
            client.write_all(format!("{received}\n").as_bytes())?;
        }
        received += line.len() + 1;
    }
    Ok(())
}
