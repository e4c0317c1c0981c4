//! `weir-lab watch`, and the lab's end of it. The watcher greets with a line of JSON that describes its machine, and
//! answers each byte with a line that holds a reading. So the lab's clock is the only one that matters.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;

use super::{Machine, Reading, Watcher};
use crate::text;

const MOST_CLIENTS: usize = 16;
const MOST_LINE_BYTES: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(10);
/// A lab that has not asked for this long has gone.
const LONGEST_SILENCE: Duration = Duration::from_secs(3600);

/// It returns only if it cannot go on.
pub fn serve(listener: &TcpListener, pids: &[i32]) -> Result<()> {
    let seats = Arc::new(());
    loop {
        let Ok((stream, _)) = listener.accept() else {
            thread::sleep(Duration::from_millis(100));
            continue;
        };
        if Arc::strong_count(&seats) <= MOST_CLIENTS {
            let (seat, pids) = (Arc::clone(&seats), pids.to_vec());
            // A client's failure is its own affair.
            thread::Builder::new().spawn(move || (answer(&stream, &pids).ok(), drop(seat)))?;
        }
    }
}

fn answer(mut stream: &TcpStream, pids: &[i32]) -> Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(LONGEST_SILENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let (mut watcher, mut line) = (Watcher::local(pids), serde_json::to_string(&Machine::this())?);
    loop {
        stream.write_all((line + "\n").as_bytes())?;
        stream.read_exact(&mut [0])?;
        let reading = watcher.as_mut().map_err(|error| error.to_string());
        line = serde_json::to_string(&reading.and_then(|watcher| watcher.read().map_err(|error| error.to_string())))?;
    }
}

pub struct Client {
    stream: BufReader<TcpStream>,
    pub machine: Machine,
}

impl Client {
    pub fn connect(address: &str) -> Result<Self> {
        let connect = || {
            let mut addresses = address.to_socket_addrs().context("the address is not HOST:PORT")?;
            let stream = addresses.find_map(|address| TcpStream::connect_timeout(&address, PATIENCE).ok());
            let stream = stream.context("nothing listens there")?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            let mut client = Self { stream: BufReader::new(stream), machine: Machine::default() };
            client.machine = client.line()?;
            anyhow::Ok(client)
        };
        connect().with_context(|| format!("cannot reach `weir-lab watch` at {}", text::tame(address)))
    }

    fn line<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        (&mut self.stream).take(MOST_LINE_BYTES).read_until(b'\n', &mut line).context("the watcher does not answer")?;
        serde_json::from_slice(&line).ok().context(if line.is_empty() {
            "the watcher has gone"
        } else {
            "the answer is not a watcher's"
        })
    }

    pub fn read(&mut self) -> Result<Reading> {
        self.stream.get_ref().write_all(b"\n").context("the watcher has gone")?;
        self.line::<Result<Reading, String>>()?.map_err(|why| anyhow!("{}", text::tame(&why)))
    }
}
