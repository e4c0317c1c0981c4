//! The TLS code that listeners and bridges share: common options, loading certificates, keys and revocation lists, and
//! turning OpenSSL's errors into readable ones.

pub mod bridge;
mod device_key;
mod key;
pub mod listener;
mod passphrase;
mod resumption;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::sync::Arc;

use openssl::dh::Dh;
use openssl::error::ErrorStack;
use openssl::ssl::{
    self, ErrorCode, SslContext, SslContextBuilder, SslFiletype, SslMethod, SslMode, SslOptions, SslRef,
    SslSessionCacheMode, SslVersion,
};
use openssl::x509::store::X509Lookup;
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509, X509VerifyResult};
use weir_config::{FileLine, NamedFile, Problems, Tls, TlsVersion};

pub use device_key::lock_for_handshake;
use key::Key;

/// The most memory that a handshake can take. OpenSSL allocates for a message whatever length the peer claims.
pub const TLS_HANDSHAKE_BYTES: usize = 288 << 10;
/// About the least that OpenSSL keeps for an established connection, without the client's certificates.
pub const IDLE_TLS_BYTES: usize = 16 << 10;
/// The most memory of an established connection: OpenSSL's state, a partly received record, and an unsent one.
pub const TLS_BYTES: usize = 60 << 10;
const DEFAULT_CIPHERS: &str = "DEFAULT:!aNULL:!eNULL:!LOW:!EXPORT:@STRENGTH";

/// The memory of the tables and caches that OpenSSL builds once for all connections, and of the code that they keep
/// resident. A small `memory_limit` is charged less, or it would have no room for a connection.
pub fn library_bytes(memory_limit: usize) -> usize {
    (memory_limit / 4).clamp(1 << 20, 3 << 20)
}

/// The first reason that OpenSSL gives for a failure.
pub fn reason(stack: &ErrorStack) -> &'static str {
    stack.errors().iter().find_map(|error| error.reason()).unwrap_or("OpenSSL gives no reason")
}

/// Sets the ciphers, and loads the files that `tls` names, apart from the key. Failures are added to `problems`. `prefix`
/// starts the option names in those messages: `bridge_`, or nothing for a listener.
pub fn load_ciphers_and_files(
    builder: &mut SslContextBuilder,
    tls: &Tls,
    prefix: &str,
    place: Option<&FileLine>,
    problems: &mut Problems,
) {
    let mut report_error = |option: &str, command: &str| {
        problems.error(
            place,
            format!("{prefix}{option}: OpenSSL knows none of these ciphers; `{command}` lists the known ones"),
        );
    };
    if builder.set_cipher_list(tls.ciphers.as_deref().unwrap_or(DEFAULT_CIPHERS)).is_err() {
        report_error("ciphers", "openssl ciphers");
    }
    if tls.ciphers_13.as_ref().is_some_and(|list| builder.set_ciphersuites(list).is_err()) {
        report_error("ciphers_tls1.3", "openssl ciphers -s -tls1_3");
    }
    type Step = fn(&mut SslContextBuilder, &NamedFile, &[u8], &Tls) -> Result<(), String>;
    let steps: [(_, Step); 4] = [
        (&tls.certfile, load_certificate_chain),
        (&tls.cafile, load_ca_file),
        (&tls.crlfile, load_crl),
        (&tls.dhparamfile, load_dh_parameters),
    ];
    for (file, step) in steps.into_iter().filter_map(|(file, step)| Some((file.as_ref()?, step))) {
        if let Some(pem) = file.read(problems)
            && let Err(fault) = step(builder, file, &pem, tls)
        {
            file.report_error(problems, format_args!("{} {fault}", file.path.display()));
        }
    }
    if let Some(folder) = &tls.capath
        && let Err(fault) = load_ca_folder(builder, folder)
    {
        folder.report_error(problems, format_args!("cannot read {}: {fault}", folder.path.display()));
    }
}

/// Creates a context with the options that listeners and bridges have in common.
fn common_builder(
    method: SslMethod,
    tls: &Tls,
    key: Option<&Key>,
    keylog: Option<&Arc<File>>,
) -> Result<SslContextBuilder, ErrorStack> {
    let is_in_device = key.is_some_and(|key| key.is_in_device);
    let mut builder = if is_in_device { device_key::context_builder(method) } else { SslContext::builder(method) }?;
    if let Some(Key { key, .. }) = key {
        builder.set_private_key(key)?;
    }
    builder.set_min_proto_version(Some(match tls.min_version {
        Some(TlsVersion::V1_1) => SslVersion::TLS1_1,
        Some(TlsVersion::V1_2) | None => SslVersion::TLS1_2,
        Some(TlsVersion::V1_3) => SslVersion::TLS1_3,
    }))?;
    builder
        .set_options(SslOptions::NO_COMPRESSION | SslOptions::NO_RENEGOTIATION | SslOptions::CIPHER_SERVER_PREFERENCE);
    builder.set_mode(SslMode::RELEASE_BUFFERS);
    builder.set_read_ahead(true);
    // A session cache would grow with every client. Sessions resume by ticket instead, which the client keeps and a
    // reload invalidates.
    builder.set_session_cache_mode(SslSessionCacheMode::OFF);
    if let Some(file) = keylog.cloned() {
        builder.set_keylog_callback(move |_, line| _ = (&*file).write_all(format!("{line}\n").as_bytes()));
    }
    Ok(builder)
}

fn certificates(pem: &[u8]) -> Result<Vec<X509>, String> {
    let certificates = X509::stack_from_pem(pem).map_err(|_| "holds a damaged certificate")?;
    if certificates.is_empty() { Err("holds no certificate in PEM format".into()) } else { Ok(certificates) }
}

fn openssl_refusal(error: ErrorStack) -> String {
    format!("is refused by OpenSSL: {}", reason(&error))
}

fn load_certificate_chain(builder: &mut SslContextBuilder, _: &NamedFile, pem: &[u8], _: &Tls) -> Result<(), String> {
    let mut chain = certificates(pem)?;
    builder.set_certificate(&chain.remove(0)).map_err(openssl_refusal)?;
    chain.into_iter().try_for_each(|issuer| builder.add_extra_chain_cert(issuer)).map_err(openssl_refusal)
}

fn load_ca_file(builder: &mut SslContextBuilder, _: &NamedFile, pem: &[u8], tls: &Tls) -> Result<(), String> {
    // The authorities' names are sent to clients only if there are few. A system's whole bundle would make every
    // handshake large.
    const MAX_ADVERTISED_CAS: usize = 20;
    let authorities = certificates(pem)?;
    if tls.require_certificate && tls.capath.is_none() && authorities.len() <= MAX_ADVERTISED_CAS {
        authorities.iter().try_for_each(|authority| builder.add_client_ca(authority)).map_err(openssl_refusal)?;
    }
    authorities
        .into_iter()
        .try_for_each(|authority| builder.cert_store_mut().add_cert(authority))
        .map_err(openssl_refusal)
}

fn load_ca_folder(builder: &mut SslContextBuilder, folder: &NamedFile) -> io::Result<()> {
    folder.path.read_dir()?;
    Ok(builder.load_verify_locations(None, Some(&folder.path))?)
}

fn load_crl(builder: &mut SslContextBuilder, file: &NamedFile, _: &[u8], _: &Tls) -> Result<(), String> {
    let store = builder.cert_store_mut();
    let lookup = store.add_lookup(X509Lookup::file()).map_err(openssl_refusal)?;
    lookup.load_crl_file(&file.path, SslFiletype::PEM).map_err(|_| "holds no revocation list in PEM format")?;
    store.set_flags(X509VerifyFlags::CRL_CHECK).map_err(openssl_refusal)
}

fn load_dh_parameters(builder: &mut SslContextBuilder, _: &NamedFile, pem: &[u8], _: &Tls) -> Result<(), String> {
    let parameters = Dh::params_from_pem(pem).map_err(|_| "holds no DH parameters in PEM format")?;
    builder.set_tmp_dh(&parameters).map_err(openssl_refusal)
}

/// Converts an OpenSSL error: to `WouldBlock` if the socket is not ready, and to `InvalidData` with a readable reason
/// if the peer broke the protocol.
pub fn to_io_error(ssl: &SslRef, error: ssl::Error) -> io::Error {
    if matches!(error.code(), ErrorCode::WANT_READ | ErrorCode::WANT_WRITE) {
        return ErrorKind::WouldBlock.into();
    }
    let reasons = error.ssl_error().into_iter().flat_map(ErrorStack::errors).filter_map(|error| error.reason());
    let reasons: Vec<&str> = reasons.collect();
    let fault = match reasons[..] {
        [] => return error.into_io_error().unwrap_or_else(|_| ErrorKind::UnexpectedEof.into()),
        ["unexpected eof while reading", ..] => return ErrorKind::UnexpectedEof.into(),
        _ if reasons.contains(&"certificate verify failed") && ssl.verify_result() != X509VerifyResult::OK => {
            format!("its certificate is refused: {}", ssl.verify_result().error_string())
        }
        ["wrong version number" | "http request" | "packet length too long", ..] if !ssl.is_init_finished() => {
            "the other side does not speak TLS".to_owned()
        }
        [first, ..] => first.to_owned(),
    };
    io::Error::new(ErrorKind::InvalidData, format!("TLS: {fault}"))
}
