//! Headers end within their bytes, a file's path never climbs, and frames read the same however they are cut.
#![no_main]

use weir_framing::frames::Unframer;
use weir_framing::{api, http, proxy};

fn unframed(bytes: &[u8], piece: usize) -> Option<Vec<u8>> {
    let (mut unframer, mut payloads) = (Unframer::default(), Vec::new());
    for read in bytes.to_vec().chunks_mut(piece) {
        let len = unframer.unframe(read).ok()?;
        payloads.extend_from_slice(&read[..len]);
    }
    Some(payloads)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for (_, len) in [proxy::parse_v1(bytes), proxy::parse_v2(bytes)].into_iter().flatten().flatten() {
        assert!(len <= bytes.len());
    }
    if let Ok(Some((http::Request::File { path, .. }, _))) = http::parse(bytes) {
        assert!(!path.starts_with('/') && path.split('/').all(|part| part != ".."));
    }
    if let Ok(Some(request)) = api::Request::parse(bytes) {
        assert!(request.parameters().count() <= bytes.len() && request.host_name().is_some() == request.host.is_some());
    }
    assert_eq!(unframed(bytes, 3), unframed(bytes, bytes.len().max(1)));
});
