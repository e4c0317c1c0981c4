//! A broker that answers: started afresh in a folder of its own, or found where the user said.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use super::process::{Process, find};
use super::{Broker, Launch, Remote, config};
use crate::cores::Cores;
use crate::interrupt;
use crate::net::{Authority, Endpoint, TlsFiles, Url};
use crate::scenario::{Setup, redact};

const START_WITHIN: Duration = Duration::from_secs(60);

pub struct Running {
    pub endpoint: Endpoint,
    /// Without secrets.
    pub config: Vec<String>,
    process: Option<Process>,
    /// After the process, so that it is removed after the process has ended.
    _folder: Option<TempDir>,
}

/// From below the ports that the kernel gives to clients, one of which could take it before the broker does.
fn free_port() -> Result<u16> {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..32_000)).take(100);
    ports.find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()).context("no port is free on loopback")
}

/// `/tmp` is often in memory, where a sync costs nothing.
fn scratch_folder() -> Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("weir-lab-").permissions(fs::Permissions::from_mode(0o700));
    let on_disk = std::env::var_os("TMPDIR").is_none().then(|| builder.tempdir_in("/var/tmp").ok()).flatten();
    on_disk.map_or_else(|| builder.tempdir(), Ok).context("cannot make a folder for the broker")
}

fn certificates(folder: &Path, setup: &Setup) -> Result<TlsFiles> {
    if !setup.transport.is_tls() {
        return Ok(TlsFiles::default());
    }
    let authority = Authority::create(folder)?;
    ["broker", "client"].into_iter().try_for_each(|name| authority.issue(folder, name))?;
    let own = |name| setup.mutual_tls.then(|| folder.join(name));
    Ok(TlsFiles { ca: Some(folder.join("ca.pem")), cert: own("client.pem"), key: own("client.key"), insecure: false })
}

impl Broker {
    /// For each of its URLs, one for each address of that host.
    pub fn endpoints(&self, remote: &Remote) -> Result<Vec<Vec<Endpoint>>> {
        let resolve = |url: &Url| {
            let mut url = url.clone();
            url.credentials = self.credentials.clone();
            Endpoint::resolve(&url, &remote.tls)
        };
        remote.urls().map(resolve).collect()
    }
}

impl Running {
    pub fn at(endpoint: Endpoint) -> Self {
        Self { endpoint, config: Vec::new(), process: None, _folder: None }
    }

    /// `names` are further placeholders in its config. One that is not measured shares the lab's cores.
    pub fn spawn(
        broker: &Broker,
        launch: &Launch,
        setup: &Setup,
        names: &[(&str, String)],
        cores: &Cores,
        is_measured: bool,
    ) -> Result<Self> {
        let (folder, port, lines) = (scratch_folder()?, free_port()?, config::lines(setup, &broker.config));
        let (dir, file) = (folder.path().to_string_lossy(), folder.path().join("mosquitto.conf"));
        let fill = |text: &str| {
            let text = names.iter().fold(text.to_owned(), |text, (name, value)| text.replace(name, value));
            text.replace("{port}", &port.to_string()).replace("{dir}", &dir)
        };
        fs::write(&file, fill(&(lines.join("\n") + "\n")))?;
        let mut url = Url::loopback(setup.transport, port);
        url.credentials = broker.credentials.clone();
        let endpoint = Endpoint::resolve(&url, &certificates(folder.path(), setup)?)?.remove(0);
        let (mut command, is_configured) = match launch {
            Launch::Program(program) => (Command::new(find(program)?), true),
            Launch::Command(line) => (Command::new("/bin/sh"), line.contains("{config}")),
        };
        match launch {
            Launch::Program(_) => command.arg("-c").arg(&file).current_dir(folder.path()),
            Launch::Command(line) => command.arg("-c").arg(fill(line).replace("{config}", &file.to_string_lossy())),
        };
        let process = if is_measured { cores.for_broker(|| Process::start(command))? } else { Process::start(command) };
        let process = process.context("cannot start the broker")?;
        let config = lines.iter().filter(|_| is_configured).map(|line| redact::line(line)).collect();
        let running = Self { endpoint, config, process: Some(process), _folder: Some(folder) };
        let deadline = Instant::now() + START_WITHIN;
        while TcpStream::connect(running.endpoint.address).is_err() {
            running.check_alive()?;
            interrupt::check()?;
            ensure!(Instant::now() < deadline, "the broker did not listen on port {port} within {START_WITHIN:?}");
            sleep(Duration::from_millis(10));
        }
        Ok(running)
    }

    pub fn pid(&self) -> Option<i32> {
        self.process.as_ref().map(Process::pid)
    }

    pub fn check_alive(&self) -> Result<()> {
        let Some((process, ending)) = self.process.as_ref().and_then(|process| Some((process, process.ending()?)))
        else {
            return Ok(());
        };
        // Its last output may still be in the pipe.
        sleep(Duration::from_millis(50));
        match self.endpoint.quote(&redact::line(&process.last_words())) {
            words if words.is_empty() => bail!("the broker {ending}"),
            words => bail!("the broker {ending}; it last said: {words}"),
        }
    }
}
