//! The calls into the C library, OpenSSL and zstd that have no safe wrapper. No other module may use `unsafe`.
#![allow(unsafe_code)]

mod own_signer;
pub mod providers;
mod tcp_info;
mod zstd_decoder;

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_ulong, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foreign_types::{ForeignType, ForeignTypeRef};
use nix::sys::signal::SigSet;
use openssl::ssl::{SslContextBuilder, SslContextRef, SslRef, SslSession, SslStream};
use openssl::x509::{X509NameRef, X509StoreContextRef};
use openssl_sys as ffi;

pub use tcp_info::tcp_counters;
pub use zstd_decoder::ZstdDecoder;

/// Pins glibc's mmap and trim thresholds. Left alone they rise to 32 MiB, and large messages then fragment the heap.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 320 << 10), (libc::M_TRIM_THRESHOLD, 1 << 20)] {
        // SAFETY: `mallopt` takes no pointers, and locks the allocator itself.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

/// Returns the heap's free pages to the system. C libraries other than glibc do that by themselves.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes no pointers, and locks each arena itself.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Removes the unmodified, read-only pages of the program and its libraries from the resident set. Pages that are used
/// again are read back from the page cache.
pub fn release_program_pages() {
    let Some(_libraries) = providers::try_hold_libraries() else { return };
    let [maps, details] =
        ["/proc/self/maps", "/proc/self/smaps"].map(|it| std::fs::read_to_string(it).unwrap_or_default());
    // An emulator such as QEMU translates the addresses in `maps` but not in `smaps`. A range is used only if both
    // files list it.
    let is_ours = |span: &str| maps.lines().any(|line| line.split(' ').next() == Some(span));
    let mut read_only = None;
    for line in details.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [span, "r--p" | "r-xp", _, _, inode, _, ..] if inode != "0" && is_ours(span) => {
                read_only = span.split_once('-')
            }
            // This line follows its mapping's first line. In a file mapping, it gives the size of the modified pages.
            ["Anonymous:", changed, _] => {
                let address = |hex| usize::from_str_radix(hex, 16).ok();
                let span = read_only.take().and_then(|(start, end)| address(start).zip(address(end)));
                if let Some((start, end)) = span.filter(|_| changed == "0") {
                    // SAFETY: the range is a read-only file mapping with no modified page, so it reads the same
                    // afterwards. Such mappings belong to the loader, and `_libraries` keeps them loaded.
                    unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_DONTNEED) };
                }
            }
            _ => {}
        }
    }
}

/// Appends the local time as `strftime` formats it, or nothing if that would be very long.
pub fn append_time(out: &mut Vec<u8>, format: &CStr, epoch_secs: u64) {
    let (mut parts, mut text) = (MaybeUninit::<libc::tm>::zeroed(), [0u8; 256]);
    let time = epoch_secs.try_into().unwrap_or_default();
    // SAFETY: `time` and `parts` are valid for the calls, and zeroes are a valid `tm`. `format` ends in
    // NUL, and `strftime` writes at most `text.len()` bytes. Nothing here changes the environment, which
    // both read.
    let len = unsafe {
        libc::localtime_r(&time, parts.as_mut_ptr());
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), parts.as_ptr())
    };
    out.extend_from_slice(&text[..len]);
}

pub fn open_syslog(facility: c_int) {
    // SAFETY: the C library keeps the name, which is static.
    unsafe { libc::openlog(c"weir".as_ptr(), libc::LOG_PID, facility) };
}

pub fn syslog(level: c_int, line: &str) {
    let line = CString::new(line).unwrap_or_default();
    // SAFETY: the format takes exactly one string, and both end in NUL.
    unsafe { libc::syslog(level, c"%s".as_ptr(), line.as_ptr()) };
}

/// Forks. No other thread may be running.
pub fn fork() -> std::io::Result<nix::unistd::ForkResult> {
    // SAFETY: the only caller runs before any thread is started, so the child inherits no lock that is held.
    Ok(unsafe { nix::unistd::fork() }?)
}

/// Adds SIGRTMIN, which `nix` cannot name, to `set`.
pub fn with_first_realtime_signal(set: SigSet) -> SigSet {
    let mut raw = *set.as_ref();
    // SAFETY: `raw` is a copy of a set that is initialised, and stays one.
    unsafe {
        libc::sigaddset(&mut raw, libc::SIGRTMIN());
        SigSet::from_sigset_t_unchecked(raw)
    }
}

/// Whether a SIGHUP has been sent, and no thread has taken it yet.
pub fn is_hangup_pending() -> bool {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: `pending` is a set that is initialised, and stays one.
    unsafe { libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, libc::SIGHUP) == 1 }
}

/// Lowers the calling thread's priority, so that it gets about a quarter of a core that it shares with an event loop.
pub fn lower_thread_priority() {
    // SAFETY: `nice` takes no pointers. On Linux it affects only the calling thread.
    unsafe { libc::nice(5) };
}

// SAFETY: these are the signatures in OpenSSL's `crypto.h`, `evp.h`, `ssl.h`, `x509.h` and `x509_vfy.h`.
unsafe extern "C" {
    fn CRYPTO_set_mem_functions(
        allocate: unsafe extern "C" fn(usize, *const c_char, c_int) -> *mut c_void,
        reallocate: unsafe extern "C" fn(*mut c_void, usize, *const c_char, c_int) -> *mut c_void,
        free: unsafe extern "C" fn(*mut c_void, *const c_char, c_int),
    ) -> c_int;
    fn SSL_CTX_use_psk_identity_hint(context: *mut ffi::SSL_CTX, hint: *const c_char) -> c_int;
    fn EVP_PKEY_set_type(key: *mut ffi::EVP_PKEY, kind: c_int) -> c_int;
    fn SSL_rstate_string(ssl: *const ffi::SSL) -> *const c_char;
    fn SSL_has_pending(ssl: *const ffi::SSL) -> c_int;
    fn X509_STORE_CTX_set_flags(context: *mut ffi::X509_STORE_CTX, flags: c_ulong);
    fn X509_NAME_print_ex(out: *mut ffi::BIO, name: *const ffi::X509_NAME, indent: c_int, flags: c_ulong) -> c_int;
}

static IS_OPENSSL_COUNTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static OPENSSL_BYTES: Cell<isize> = const { Cell::new(0) };
}

/// Has OpenSSL's allocations counted for [`openssl_bytes`]. This works only before OpenSSL has allocated anything.
pub fn count_openssl_allocations() {
    /// Adds a block and its header to the thread's count, or subtracts them. The block must be null or from `malloc`.
    unsafe fn count(block: *mut c_void, sign: isize) -> *mut c_void {
        if !block.is_null() {
            // SAFETY: the caller passes a live block from `malloc`.
            let bytes = unsafe { libc::malloc_usable_size(block) } + size_of::<usize>();
            OPENSSL_BYTES.set(OPENSSL_BYTES.get().wrapping_add(sign * bytes as isize));
        }
        block
    }
    unsafe extern "C" fn allocate(len: usize, _: *const c_char, _: c_int) -> *mut c_void {
        // SAFETY: the block comes straight from `malloc`. OpenSSL's own function also returns null for 0 bytes.
        if len == 0 { std::ptr::null_mut() } else { unsafe { count(libc::malloc(len), 1) } }
    }
    unsafe extern "C" fn reallocate(block: *mut c_void, len: usize, file: *const c_char, line: c_int) -> *mut c_void {
        // SAFETY: OpenSSL passes null or a live block from these functions. A failed `realloc` leaves that block live.
        unsafe {
            if len == 0 {
                free(block, file, line);
                return std::ptr::null_mut();
            }
            let moved = libc::realloc(count(block, -1), len);
            count(if moved.is_null() { block } else { moved }, 1);
            moved
        }
    }
    unsafe extern "C" fn free(block: *mut c_void, _: *const c_char, _: c_int) {
        // SAFETY: OpenSSL passes null or a live block from these functions.
        unsafe { libc::free(count(block, -1)) }
    }
    // SAFETY: the three functions behave as `malloc`, `realloc` and `free` do, on any thread.
    IS_OPENSSL_COUNTED.store(unsafe { CRYPTO_set_mem_functions(allocate, reallocate, free) } == 1, Relaxed);
}

/// The bytes that OpenSSL has allocated on this thread, less those that it has freed on it. Only the difference between
/// two readings means anything, and they may wrap around. `None` if the allocations are not counted.
pub fn openssl_bytes() -> Option<isize> {
    IS_OPENSSL_COUNTED.load(Relaxed).then(|| OPENSSL_BYTES.get())
}

/// Sets the identity hint for pre-shared keys. Returns whether OpenSSL accepted it.
pub fn set_psk_hint(builder: &mut SslContextBuilder, hint: &str) -> bool {
    // SAFETY: the context is alive and not shared yet. The hint ends in NUL, and is copied.
    CString::new(hint).is_ok_and(|hint| unsafe { SSL_CTX_use_psk_identity_hint(builder.as_ptr(), hint.as_ptr()) } == 1)
}

/// Switches an established connection to another context.
pub fn set_context<S>(stream: &mut SslStream<S>, context: &SslContextRef) {
    // SAFETY: both are alive, nothing else is using the stream, and OpenSSL takes its own reference to the context.
    unsafe { ffi::SSL_set_SSL_CTX(stream.ssl().as_ptr(), context.as_ptr()) };
}

/// Whether OpenSSL holds bytes that it has read from the socket and has not returned, decrypted or not.
pub fn has_pending(ssl: &SslRef) -> bool {
    // SAFETY: the connection is alive, and the call only reads it.
    unsafe { SSL_has_pending(ssl.as_ptr()) == 1 }
}

/// Whether OpenSSL holds no part of a record, so that the next byte in the socket is the first of one.
pub fn is_between_records(ssl: &SslRef) -> bool {
    // SAFETY: the connection is alive, and OpenSSL returns a static string that ends in NUL.
    !has_pending(ssl) && unsafe { CStr::from_ptr(SSL_rstate_string(ssl.as_ptr())) } == c"RH"
}

/// Frees the two keys of a finished key exchange, which OpenSSL would keep until the connection closes. They take up to
/// 7 kB. Only a renegotiation could use them again, and that is turned off.
pub fn free_key_exchange(ssl: &SslRef) {
    let (own, peer) = (ssl.tmp_key().ok(), ssl.peer_tmp_key().ok());
    for key in own.iter().map(|key| key.as_ptr()).chain(peer.iter().map(|key| key.as_ptr())) {
        // SAFETY: the key is alive. The only other reference to it belongs to `ssl`, which no other thread is using.
        // Giving a key a new type frees its contents, and leaves a valid, empty key.
        unsafe { EVP_PKEY_set_type(key, ffi::EVP_PKEY_RSA) };
    }
}

/// Has a client's handshake offer the session that `der` encodes. Returns whether OpenSSL accepted it.
pub fn offer_session(ssl: &mut SslRef, der: &[u8]) -> bool {
    // SAFETY: a session must not belong to another context's cache. One that has just been decoded belongs to none.
    SslSession::from_der(der).is_ok_and(|session| unsafe { ssl.set_session(&session) }.is_ok())
}

/// Makes this verification accept certificates and revocation lists whatever their dates.
pub fn ignore_dates(context: &mut X509StoreContextRef) {
    // SAFETY: the context is alive and borrowed exclusively. The `openssl` crate lends one only once it is initialised.
    unsafe { X509_STORE_CTX_set_flags(context.as_ptr(), ffi::X509_V_FLAG_NO_CHECK_TIME) };
}

/// Lets OpenSSL choose Diffie-Hellman parameters that match the strength of the server's key.
pub fn enable_auto_dh(builder: &mut SslContextBuilder) {
    // SAFETY: the context is alive and not shared yet.
    unsafe { ffi::SSL_CTX_set_dh_auto(builder.as_ptr(), 1) };
}

/// Formats a distinguished name as RFC 2253 does, such as `CN=pump,O=Plant`.
pub fn rfc2253(name: &X509NameRef) -> Option<String> {
    const XN_FLAG_RFC2253: c_ulong = 0x0111_0317;
    // SAFETY: the name is alive. The buffer is checked, read only for its own length, and freed after the copy.
    unsafe {
        let (out, mut text) = (ffi::BIO_new(ffi::BIO_s_mem()), std::ptr::null_mut());
        if out.is_null() {
            return None;
        }
        let is_printed = X509_NAME_print_ex(out, name.as_ptr(), 0, XN_FLAG_RFC2253) > 0;
        let len = usize::try_from(ffi::BIO_get_mem_data(out, &mut text)).ok().filter(|len| is_printed && *len > 0);
        let bytes = len.map(|len| std::slice::from_raw_parts(text.cast::<u8>(), len).to_vec());
        ffi::BIO_free_all(out);
        String::from_utf8(bytes?).ok()
    }
}
