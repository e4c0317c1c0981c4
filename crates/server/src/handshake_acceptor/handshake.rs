//! The state machine for what precedes MQTT on one connection: a PROXY header, a TLS handshake and a WebSocket upgrade,
//! each only if the listener has it. A WebSocket listener with `http_dir` may serve a file instead.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use openssl::ssl::{Ssl, SslStream};
use weir_config::ProxyVersion;
use weir_core::{Peer, heap_size};
use weir_framing::http::{self, Request};
use weir_framing::proxy;

use super::client_hello;
use crate::credentials::Credential;
use crate::platform;
use crate::setup::ListenerSetup;
use crate::tls::{self, IDLE_TLS_BYTES, TLS_BYTES, TLS_HANDSHAKE_BYTES};
use crate::transport::{LayerSizes, MAX_CHUNK_BYTES, MaybeTls, Received};

/// The most memory of a WebSocket: one chunk that waits for the socket, and the framing's state.
const FRAMES_BYTES: usize = MAX_CHUNK_BYTES + 1024;
/// The memory charged for a parsed certificate, for each byte of its DER encoding.
const MEMORY_PER_CERTIFICATE_BYTE: usize = 8;
/// The longest TLS identity that is accepted as a user name.
const MAX_NAME_LEN: usize = 4096;
/// How much of an HTTP request is read in one step.
const REQUEST_READ_BYTES: usize = 4096;

/// What the connection is doing now. The methods for the stages return the next stage, or `None` to stay in this one.
enum Stage {
    Proxy,
    /// Waiting for the first TLS message, with no TLS state yet.
    ClientHello,
    Tls,
    /// Reading the HTTP request.
    Request,
    /// Sending an HTTP response, with the rest of its body if it has one. The connection is then closed, so a proxy's
    /// health check also ends here, with nothing to send.
    SendingBody(Option<io::Take<File>>),
    Done,
}

impl Stage {
    fn after_proxy(listener_setup: &ListenerSetup) -> Self {
        if listener_setup.tls.is_some() { Self::ClientHello } else { Self::Request }
    }
}

/// The result of [`Handshake::advance`].
pub enum Step {
    /// Nothing more can be done until the socket is ready.
    Waiting,
    /// There is more to do, after the other connections have had a turn.
    Again,
    /// The handshake has finished, and MQTT follows.
    Complete,
    /// The connection fetched a file or was a proxy's health check, and is to be closed.
    ServedWithoutMqtt,
}

/// A connection whose handshake has finished.
pub struct Finished {
    pub channel: MaybeTls,
    /// `Some` for a WebSocket, with any bytes that arrived behind the upgrade request.
    pub early_frames: Option<Vec<u8>>,
    pub credential: Credential,
    pub sizes: LayerSizes,
}

/// One connection's progress through its handshake.
pub struct Handshake {
    /// `None` only within [`Self::begin_tls`], while the socket is being wrapped.
    channel: Option<MaybeTls>,
    pub peer: Peer,
    /// The user name from the client's certificate or pre-shared key, or from the PROXY header.
    pub tls_identity: Option<String>,
    pub listener_setup: Arc<ListenerSetup>,
    /// Set once TLS has finished its handshake.
    credential: Option<Credential>,
    stage: Stage,
    /// The part of the PROXY header or HTTP request that has arrived so far.
    read: Vec<u8>,
    /// What OpenSSL has allocated in the steps so far, less what it has freed in them.
    openssl_bytes: isize,
}

fn protocol_error(reason: &'static str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

/// Whether a peer is on a Unix socket, loopback or a private network. Only such a peer is trusted to be the operator's
/// proxy and to name the real client.
fn is_private_address(ip: Option<IpAddr>) -> bool {
    ip.is_none_or(|ip| match ip.to_canonical() {
        IpAddr::V4(ip) => ip.is_loopback() || ip.is_private(),
        IpAddr::V6(ip) => ip.is_loopback() || ip.is_unique_local(),
    })
}

impl Handshake {
    pub fn new(channel: MaybeTls, peer: Peer, listener_setup: Arc<ListenerSetup>) -> Self {
        let stage =
            if listener_setup.endpoint.proxy.is_some() { Stage::Proxy } else { Stage::after_proxy(&listener_setup) };
        Self {
            channel: Some(channel),
            peer,
            tls_identity: None,
            listener_setup,
            credential: None,
            stage,
            read: Vec::new(),
            openssl_bytes: 0,
        }
    }

    pub fn channel(&mut self) -> &mut MaybeTls {
        self.channel.as_mut().expect("the channel is only taken within begin_tls")
    }

    /// Whether the next step would give the connection to OpenSSL.
    pub fn is_about_to_begin_tls(&self) -> bool {
        matches!(self.stage, Stage::ClientHello)
    }

    /// Whether TLS cannot begin yet, because the ClientHello has not all arrived. It waits in the socket meanwhile, unless
    /// it is longer than one record may be.
    pub fn awaits_client_hello(&mut self) -> bool {
        if !self.is_about_to_begin_tls() {
            return false;
        }
        let mut buffer = [0; MAX_CHUNK_BYTES];
        let count = crate::listen::peek(&self.channel().buffered().socket, &mut buffer).unwrap_or(0);
        count < buffer.len() && client_hello::is_unfinished(&buffer[..count])
    }

    /// The heap bytes that the handshake holds between two steps.
    pub fn held_bytes(&self) -> usize {
        let unsent = self.channel.as_ref().map_or(0, |channel| channel.buffered().heap_bytes());
        let name = self.tls_identity.as_ref().map_or(0, String::capacity);
        self.read.capacity() + unsent + name + self.openssl_bytes.clamp(0, TLS_HANDSHAKE_BYTES as isize) as usize
    }

    /// The most heap bytes that the handshake can hold during its next step, or once that has finished it.
    pub fn peak_bytes(&self) -> usize {
        // A buffer that grows by doubling is held twice while it is copied.
        let plain = self.held_bytes() + 2 * self.read.capacity().max(REQUEST_READ_BYTES) + FRAMES_BYTES;
        let has_tls = self.listener_setup.tls.is_some() && !matches!(self.stage, Stage::Proxy);
        if has_tls { plain.max(TLS_HANDSHAKE_BYTES) } else { plain }
    }

    /// Call this after [`Step::Complete`].
    pub fn finish(mut self) -> Finished {
        let credential = self.credential.take();
        let credential = credential.unwrap_or_else(|| Credential::new(self.peer.listener, None, &self.listener_setup));
        let min_openssl_bytes = match self.channel() {
            MaybeTls::Plain(_) => 0,
            MaybeTls::Tls(tls) => {
                let own = tls.ssl().peer_certificate();
                let sent = tls.ssl().peer_cert_chain().into_iter().flatten();
                let remembered = credential.chain().iter().filter(|_| tls.ssl().session_reused()).map(|it| &**it);
                let chain = own.as_deref().into_iter().chain(sent).chain(remembered);
                // If OpenSSL's allocations cannot be counted, its buffers are paid for at the start.
                platform::openssl_bytes().map_or(TLS_BYTES, |_| IDLE_TLS_BYTES)
                    + MEMORY_PER_CERTIFICATE_BYTE
                        * chain.map(|it| it.to_der().map_or(0, |der| der.len())).sum::<usize>()
            }
        };
        let openssl_bytes = if platform::openssl_bytes().is_some() { self.openssl_bytes } else { 0 };
        let early_frames = self.listener_setup.endpoint.is_websocket().then_some(self.read);
        // The credential is in an `Arc`, and in the list for reloads.
        let other_bytes = heap_size(size_of::<Credential>() + 32)
            + credential.username().map_or(0, |name| 2 * heap_size(name.len()))
            + early_frames.as_ref().map_or(0, Vec::capacity);
        let channel = self.channel.expect("the channel is only taken within begin_tls");
        Finished {
            channel,
            early_frames,
            credential,
            sizes: LayerSizes { openssl_bytes, min_openssl_bytes, other_bytes },
        }
    }

    /// Continues the handshake without blocking. An error of kind `InvalidData` is the client's protocol error.
    pub fn advance(&mut self) -> io::Result<Step> {
        let before = platform::openssl_bytes();
        let result = self.step();
        if matches!(self.channel, Some(MaybeTls::Tls(_))) {
            let growth = platform::openssl_bytes().zip(before).map(|(after, before)| after.wrapping_sub(before));
            self.openssl_bytes = growth.map_or(TLS_HANDSHAKE_BYTES as isize, |growth| self.openssl_bytes + growth);
        }
        result.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(Step::Waiting) } else { Err(error) })
    }

    fn step(&mut self) -> io::Result<Step> {
        loop {
            self.channel().buffered_mut().flush_unsent()?;
            let stage = match self.stage {
                Stage::Proxy => self.read_proxy_header()?,
                Stage::ClientHello => self.begin_tls()?,
                Stage::Tls => self.run_tls_handshake()?,
                Stage::Request if self.listener_setup.endpoint.is_websocket() => self.read_request()?,
                // Without WebSocket there is no HTTP request to read.
                Stage::Request | Stage::Done => return Ok(Step::Complete),
                Stage::SendingBody(_) => return self.send_body(),
            };
            let Some(stage) = stage else { return Ok(Step::Again) };
            self.stage = stage;
            // TLS needs more memory than has been reserved for this step.
            if self.is_about_to_begin_tls() {
                return Ok(Step::Again);
            }
        }
    }

    /// Peeks at the input and then consumes only the header, so that the bytes behind it stay in the socket.
    fn read_proxy_header(&mut self) -> io::Result<Option<Stage>> {
        let listener_setup = Arc::clone(&self.listener_setup);
        let mut buffer = [0; proxy::MAX_HEADER_LEN];
        let count = crate::listen::peek(&self.channel().buffered().socket, &mut buffer)?;
        let before = self.read.len();
        self.read.extend_from_slice(&buffer[..count]);
        let parse =
            if listener_setup.endpoint.proxy == Some(ProxyVersion::V1) { proxy::parse_v1 } else { proxy::parse_v2 };
        let parsed = parse(&self.read).map_err(protocol_error)?;
        let taken = parsed.as_ref().map_or(count, |(_, len)| len - before);
        (&self.channel().buffered().socket).read_exact(&mut buffer[..taken])?;
        let Some((proxied, _)) = parsed else {
            return if count == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(None) };
        };
        self.read = Vec::new();
        self.peer = Peer::new(proxied.source.or(self.peer.address()), self.peer.listener);
        let options = &listener_setup.endpoint.tls;
        // If the listener has no TLS of its own, the proxy is the one that checks client certificates.
        let needs_certificate = options.require_certificate && listener_setup.tls.is_none();
        if proxied.is_local {
            return Ok(Some(Stage::SendingBody(None)));
        } else if listener_setup.endpoint.proxy_must_have_tls && !proxied.has_tls {
            return Err(protocol_error("the client did not connect to the proxy with TLS"));
        } else if needs_certificate && !proxied.has_valid_certificate {
            return Err(protocol_error("the client gave the proxy no valid certificate"));
        }
        if needs_certificate && options.use_identity {
            self.set_tls_identity(proxied.common_name);
        }
        Ok(Some(Stage::after_proxy(&listener_setup)))
    }

    /// Ignores a name that is empty, too long or has control characters, since it is not valid as a user name.
    fn set_tls_identity(&mut self, name: Option<String>) {
        self.tls_identity =
            name.filter(|name| (1..=MAX_NAME_LEN).contains(&name.len()) && !name.contains(char::is_control));
    }

    fn begin_tls(&mut self) -> io::Result<Option<Stage>> {
        let Some(contexts) = &self.listener_setup.tls else { unreachable!("only a TLS listener has this stage") };
        // The connection is created from the context without authorities, because OpenSSL keeps a reference to the
        // first context for as long as the connection lives. See `tls::listener::Contexts`.
        let mut ssl = Ssl::new(&contexts.after_handshake)?;
        ssl.set_ssl_context(&contexts.for_handshake)?;
        ssl.set_accept_state();
        let Some(MaybeTls::Plain(buffered)) = self.channel.take() else { unreachable!("TLS is started only once") };
        self.channel = Some(MaybeTls::Tls(SslStream::new(ssl, buffered).expect("only a lack of memory fails it")));
        Ok(Some(Stage::Tls))
    }

    fn run_tls_handshake(&mut self) -> io::Result<Option<Stage>> {
        let Some(MaybeTls::Tls(stream)) = &mut self.channel else { unreachable!("this stage has TLS") };
        stream.get_mut().begin_turn();
        let device_lock = tls::lock_for_handshake(stream.ssl());
        let result = stream.do_handshake();
        drop(device_lock);
        match result.map_err(|error| tls::to_io_error(stream.ssl(), error)) {
            // The peer may have closed right behind a short read. That raises no event of its own, so read again.
            Err(error) if error.kind() == ErrorKind::WouldBlock && stream.get_ref().has_read => return Ok(None),
            result => result?,
        }
        platform::free_key_exchange(stream.ssl());
        if let Some(contexts) = &self.listener_setup.tls {
            platform::set_context(stream, &contexts.after_handshake);
        }
        let credential = Credential::new(self.peer.listener, Some(stream.ssl()), &self.listener_setup);
        self.set_tls_identity(credential.username().map(Into::into));
        self.credential = Some(credential);
        Ok(Some(Stage::Request))
    }

    /// Reads the HTTP request, and answers with the WebSocket upgrade, a file or an error.
    fn read_request(&mut self) -> io::Result<Option<Stage>> {
        let mut buffer = [0; REQUEST_READ_BYTES];
        let Received::Bytes { count, .. } = self.channel().read(&mut buffer)? else {
            return Err(ErrorKind::UnexpectedEof.into());
        };
        self.read.extend_from_slice(&buffer[..count]);
        let (request, len) = match http::parse(&self.read) {
            Ok(Some(parsed)) => parsed,
            Ok(None) => return Ok(None),
            Err(reason) => return self.refuse("400 Bad Request", reason),
        };
        self.read = self.read.split_off(len);
        let endpoint = &Arc::clone(&self.listener_setup).endpoint;
        match request {
            Request::Upgrade { response, origin, forwarded_for } => {
                if let Some(ip) = forwarded_for
                    && is_private_address(self.peer.ip)
                {
                    self.peer.ip = Some(ip);
                }
                let is_listed = |origin: String| endpoint.origins.iter().any(|it| it.eq_ignore_ascii_case(&origin));
                if !endpoint.origins.is_empty() && !origin.is_none_or(is_listed) {
                    return Err(protocol_error("the Origin header is not listed in websockets_origin"));
                }
                self.channel().send(response.as_bytes()).map(|()| Some(Stage::Done))
            }
            Request::File { path, wants_body } => {
                let Some(root) = &endpoint.http_dir else {
                    return self.refuse("404 Not Found", "the HTTP request is not a WebSocket upgrade");
                };
                let (head, body) = match open_within(root, &path) {
                    Some((file, name, len)) => {
                        (http::response_head("200 OK", &name, len), wants_body.then(|| file.take(len)))
                    }
                    None => (http::response_head("404 Not Found", "", 0), None),
                };
                self.channel().send(head.as_bytes()).map(|()| Some(Stage::SendingBody(body)))
            }
        }
    }

    /// Sends an HTTP error, and fails with `reason` for the log.
    fn refuse(&mut self, status: &str, reason: &'static str) -> io::Result<Option<Stage>> {
        _ = self.channel().send(http::response_head(status, "", 0).as_bytes());
        Err(protocol_error(reason))
    }

    /// Sends the next chunk of the file.
    fn send_body(&mut self) -> io::Result<Step> {
        let (Stage::SendingBody(Some(file)), mut buffer) = (&mut self.stage, [0; MAX_CHUNK_BYTES]) else {
            return Ok(Step::ServedWithoutMqtt);
        };
        match file.read(&mut buffer)? {
            0 => Ok(Step::ServedWithoutMqtt),
            count => self.channel().send(&buffer[..count]).map(|()| Step::Again),
        }
    }
}

/// Opens a file of `http_dir`, and returns it with its name and length. Returns `None` if `..` or a symbolic link leads
/// out of `root`.
pub fn open_within(root: &Path, path: &str) -> Option<(File, String, u64)> {
    let path = root.join(path);
    let path = if path.is_dir() { path.join("index.html") } else { path };
    let real = path
        .canonicalize()
        .ok()
        .filter(|real| real.is_file() && root.canonicalize().is_ok_and(|it| real.starts_with(it)))?;
    let file = File::open(real).ok()?;
    let len = file.metadata().ok()?.len();
    Some((file, path.file_name()?.to_string_lossy().into(), len))
}
