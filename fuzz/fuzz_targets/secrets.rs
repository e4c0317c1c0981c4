//! Password and PSK files read the same with a byte-order mark and another last line.
#![no_main]

use weir_config::{Problems, parse_keys, parse_passwords};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let read = |bytes: &[u8]| {
        let (path, mut problems) = ("secrets".as_ref(), Problems::default());
        (parse_passwords(path, bytes, &mut problems), parse_keys(path, bytes, &mut problems))
    };
    let clean = read(bytes);
    if bytes.first().is_some_and(u8::is_ascii) {
        assert!(read(&["\u{feff}".as_bytes(), bytes, b"\r\n"].concat()) == clean);
    }
});
