//! The calls into the C library that have no safe wrapper. No other module may use `unsafe`.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int};
use std::mem::MaybeUninit;

/// Fixes glibc's thresholds. Left alone they rise to 32 MiB, and large messages then fragment the heap.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 320 << 10), (libc::M_TRIM_THRESHOLD, 1 << 20)] {
        // SAFETY: it takes no pointers, and locks the allocator itself.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

/// Gives the heap's free pages back to the system. Other C libraries do so unasked.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointers, and locks each arena itself.
    unsafe {
        libc::malloc_trim(0)
    };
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
