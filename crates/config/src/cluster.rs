//! How a node reaches its cluster.

use std::path::PathBuf;
use std::time::Duration;

use crate::value::{Parsed, Value, quoted};
use crate::{Config, NamedFile, Place};

const DEFAULT_PORT: u16 = 4222;
const MOST_SERVERS: usize = 64;
const LEAST_MEMORY_LIMIT: usize = 32 << 20;
const LONGEST_NODE_NAME: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    /// Without their logins, so that they can be shown.
    pub urls: Vec<String>,
    pub login: Option<Login>,
    pub is_tls: bool,
    pub cafile: Option<PathBuf>,
    /// With its key.
    pub certificate: Option<(PathBuf, PathBuf)>,
    /// As `HOST:PORT`.
    pub monitors: Vec<String>,
    pub name: String,
    pub node: String,
    pub replicas: Option<u8>,
    pub timeout: Duration,
    /// For the queues of all nodes together.
    pub disk_limit: u64,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Login {
    Token(String),
    Password(String, String),
    /// The text of a `.creds` file.
    Credentials(String),
}

impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a secret")
    }
}

#[derive(Default)]
pub struct ClusterOptions {
    /// Of the first `cluster_url`.
    place: Option<Place>,
    urls: Vec<String>,
    login: Option<Login>,
    is_tls: bool,
    pub node: Option<String>,
    pub replicas: Option<u8>,
    pub name: Option<String>,
    pub timeout: Option<Duration>,
    pub credentials_file: Option<NamedFile>,
    pub cafile: Option<NamedFile>,
    pub certfile: Option<NamedFile>,
    pub keyfile: Option<NamedFile>,
    pub monitors: Vec<String>,
}

impl ClusterOptions {
    /// No error repeats the line, which may hold a password.
    pub fn add_urls(&mut self, value: &mut Value<'_>, place: Option<Place>) -> Parsed<()> {
        self.place = self.place.take().or(place);
        let mut words = vec![value.word()?];
        while value.leftover().is_some() {
            words.push(value.word()?);
        }
        words
            .into_iter()
            .flat_map(|word| word.split(','))
            .filter(|url| !url.is_empty())
            .try_for_each(|url| self.add(url))
    }

    fn add(&mut self, url: &str) -> Parsed<()> {
        let (scheme, rest) = url.split_once("://").ok_or("a URL starts with nats:// or tls://")?;
        if !matches!(scheme, "nats" | "tls") {
            return Err("a URL starts with nats:// or tls://".into());
        } else if self.urls.len() == MOST_SERVERS {
            return Err(format!("there can be {MOST_SERVERS} at most"));
        }
        let (secret, address) = rest.rsplit_once('@').map_or((None, rest), |(secret, address)| (Some(secret), address));
        let login = secret.map(|secret| match secret.split_once(':') {
            Some((user, password)) => Ok(Login::Password(unescaped(user)?, unescaped(password)?)),
            None => unescaped(secret).map(Login::Token),
        });
        match login.transpose()? {
            Some(login) if self.login.as_ref().is_some_and(|other| *other != login) => {
                return Err("the URLs have different logins, and one serves for them all".into());
            }
            login => self.login = self.login.take().or(login),
        }
        self.is_tls |= scheme == "tls";
        self.urls.push(format!("{scheme}://{}", host_and_port(address, DEFAULT_PORT)?));
        Ok(())
    }

    fn is_any_set(&self) -> bool {
        let files = [&self.credentials_file, &self.cafile, &self.certfile, &self.keyfile];
        let others = [self.node.is_some(), self.name.is_some(), self.replicas.is_some(), self.timeout.is_some()];
        files.iter().any(|file| file.is_some()) || others.contains(&true) || !self.monitors.is_empty()
    }

    pub fn finish(self, config: &mut Config, host_name: &str, disk_limit: Option<u64>, reads_files: bool) {
        let (problems, place) = (&mut config.problems, self.place.as_ref());
        if self.urls.is_empty() {
            if place.is_none() && self.is_any_set() {
                problems.error(None, "there are options of a cluster, but no cluster_url");
            }
            return;
        }
        if config.settings.memory_limit < LEAST_MEMORY_LIMIT {
            problems.error(place, "a node of a cluster needs a memory_limit of 32MiB or more");
        }
        if let Some(bridge) = config.egresses.first() {
            let advice = "a node of a cluster has no bridges; put this one on the broker at its other end";
            problems.error(bridge.place.as_ref(), advice);
        }
        if config.storage.take().is_some() {
            problems.warn(place, "a cluster keeps everything in JetStream, so this node's own store is not used");
        }
        if self.certfile.is_some() != self.keyfile.is_some() {
            problems.error(place, "cluster_certfile and cluster_keyfile go together");
        }
        if self.login.is_some() && self.credentials_file.is_some() {
            problems.error(place, "there is a login in cluster_url, and another in cluster_credentials_file");
        }
        let node = self.node.unwrap_or_else(|| host_name.into());
        if node.len() > LONGEST_NODE_NAME {
            problems.error(place, format!("cluster_node may have {LONGEST_NODE_NAME} bytes at most"));
        }
        let mut read = |file: &NamedFile| reads_files.then(|| file.read(problems)).flatten().unwrap_or_default();
        let credentials = self.credentials_file.map(|file| String::from_utf8_lossy(&read(&file)).into_owned());
        // They are read again for each connection. This only shows that they are there.
        let [cafile, certfile, keyfile] = [self.cafile, self.certfile, self.keyfile]
            .map(|file| file.inspect(|file| _ = read(file)).map(|it| it.path));
        config.settings.is_clustered = true;
        config.cluster = Some(Cluster {
            urls: self.urls,
            login: self.login.or(credentials.map(Login::Credentials)),
            is_tls: self.is_tls || cafile.is_some() || certfile.is_some(),
            cafile,
            certificate: certfile.zip(keyfile),
            monitors: self.monitors,
            name: self.name.unwrap_or("weir".into()),
            node,
            replicas: self.replicas,
            timeout: self.timeout.unwrap_or(Duration::from_secs(5)),
            disk_limit: disk_limit.unwrap_or(1 << 30),
        });
    }
}

fn unescaped(text: &str) -> Parsed<String> {
    let mut parts = text.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let digits = part.split_at_checked(2).filter(|(digits, _)| digits.bytes().all(|it| it.is_ascii_hexdigit()));
        let (digits, rest) =
            digits.ok_or("in a login, % is followed by two hex digits, and stands for itself as %25")?;
        bytes.extend(u8::from_str_radix(digits, 16));
        bytes.extend_from_slice(rest.as_bytes());
    }
    String::from_utf8(bytes).map_err(|_| "its login is not UTF-8".into())
}

fn host_and_port(address: &str, default_port: u16) -> Parsed<String> {
    let address = address.strip_suffix('/').unwrap_or(address);
    let (host, port) = match address.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok().filter(|port| *port > 0).ok_or("a port is from 1 to 65535")?),
        None => (address, default_port),
    };
    let is_valid = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(numbers) => numbers.parse::<std::net::Ipv6Addr>().is_ok(),
        None => !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)),
    };
    if is_valid { Ok(format!("{host}:{port}")) } else { Err("a URL has a host and a port, and no path".into()) }
}

pub fn monitor_address(url: &str) -> Parsed<String> {
    host_and_port(url.strip_prefix("http://").ok_or("it must start with http://")?, 8222)
}

pub fn subject_name(name: &str) -> Parsed<String> {
    match name.len() <= 64 && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        true => Ok(name.into()),
        false => Err(format!("{} is not up to 64 letters, digits, - and _", quoted(name))),
    }
}

pub fn timeout(value: &mut Value<'_>) -> Parsed<Duration> {
    match value.word()?.strip_suffix('s').map(|secs| Value::new(secs).number(1..=600)) {
        Some(Ok(secs)) => Ok(Duration::from_secs(secs)),
        _ => Err("it must be from 1s to 600s, with the s".into()),
    }
}
