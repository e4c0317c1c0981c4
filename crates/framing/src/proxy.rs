//! The PROXY protocol's header, by which a load balancer says who its client is.

use std::net::SocketAddr;

use ppp::{v1, v2};

use crate::Fault;

const V1_START: &[u8] = b"PROXY ";
const LONGEST_V1: usize = 107;
const V2_FIXED_LEN: usize = 16;
pub const LONGEST_HEADER: usize = 4096;
/// In the first byte of the TLS entry.
const CLIENT_HAS_TLS: u8 = 1;
const CLIENT_HAS_CERTIFICATE: u8 = 2 | 4;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Proxied {
    pub source: Option<SocketAddr>,
    /// The proxy speaks for itself, as in a health check.
    pub is_local: bool,
    pub has_tls: bool,
    pub has_valid_certificate: bool,
    pub common_name: Option<String>,
}

/// The header with its length, once it is all there.
pub type Parsed = Result<Option<(Proxied, usize)>, Fault>;

fn could_start(bytes: &[u8], start: &[u8]) -> bool {
    bytes.iter().zip(start).all(|(own, wanted)| own == wanted)
}

pub fn parse_v1(bytes: &[u8]) -> Parsed {
    const FAULT: Fault = "it does not start with a valid PROXY header of version 1";
    let bytes = &bytes[..bytes.len().min(LONGEST_V1)];
    let Some(end) = bytes.iter().position(|byte| *byte == b'\n') else {
        return if could_start(bytes, V1_START) && bytes.len() < LONGEST_V1 { Ok(None) } else { Err(FAULT) };
    };
    let line = Some(&bytes[..=end]).filter(|line| line.is_ascii() && line.ends_with(b"\r\n")).ok_or(FAULT)?;
    let source = match v1::Header::try_from(line).map_err(|_| FAULT)?.addresses {
        v1::Addresses::Tcp4(it) => Some((it.source_address, it.source_port).into()),
        v1::Addresses::Tcp6(it) => Some((it.source_address, it.source_port).into()),
        v1::Addresses::Unknown => None,
    };
    Ok(Some((Proxied { source, ..Proxied::default() }, line.len())))
}

pub fn parse_v2(bytes: &[u8]) -> Parsed {
    const FAULT: Fault = "it does not start with a valid PROXY header of version 2";
    if !could_start(bytes, v2::PROTOCOL_PREFIX) {
        return Err(FAULT);
    }
    let Some([.., high, low]) = bytes.first_chunk::<V2_FIXED_LEN>() else { return Ok(None) };
    let len = V2_FIXED_LEN + usize::from(u16::from_be_bytes([*high, *low]));
    let header = match bytes.get(..len) {
        _ if len > LONGEST_HEADER => return Err("its PROXY header is too long"),
        Some(whole) => v2::Header::try_from(whole).map_err(|_| FAULT)?,
        None => return Ok(None),
    };
    let mut proxied = Proxied { is_local: header.command == v2::Command::Local, ..Proxied::default() };
    if !proxied.is_local {
        proxied.source = match header.addresses {
            v2::Addresses::IPv4(it) => Some((it.source_address, it.source_port).into()),
            v2::Addresses::IPv6(it) => Some((it.source_address, it.source_port).into()),
            _ => None,
        };
        for entry in header.tlvs() {
            let entry = entry.map_err(|_| FAULT)?;
            if entry.kind == v2::Type::SSL as u8 {
                read_tls(&entry.value, &mut proxied).ok_or(FAULT)?;
            }
        }
    }
    Ok(Some((proxied, len)))
}

fn read_tls(value: &[u8], proxied: &mut Proxied) -> Option<()> {
    let ([client, verdict @ ..], entries) = value.split_first_chunk::<5>()?;
    proxied.has_tls = client & CLIENT_HAS_TLS != 0;
    proxied.has_valid_certificate = proxied.has_tls && client & CLIENT_HAS_CERTIFICATE != 0 && *verdict == [0; 4];
    for entry in v2::TypeLengthValues::from(entries) {
        let entry = entry.ok()?;
        if entry.kind == v2::Type::SSLCommonName as u8 {
            proxied.common_name = Some(String::from_utf8(entry.value.into()).ok()?);
        }
    }
    Some(())
}
