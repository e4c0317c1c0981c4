//! The first four lines are a client id, a user name, a topic and a filter. The rest is an ACL file.
#![no_main]

use weir_codec::{TopicFilter, TopicName};
use weir_config::{Problems, parse_acl};
use weir_core::{Access, Asker};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [client_id, username, topic, filter, file] = bytes.splitn(5, |byte| *byte == b'\n').collect::<Vec<_>>()[..]
    else {
        return;
    };
    let acl = parse_acl("acl".as_ref(), file, &mut Problems::default());
    let asker = Asker { client_id, username: Some(username).filter(|name| !name.is_empty()) };
    if let (Ok(topic), Ok(filter)) = (TopicName::parse(topic), TopicFilter::parse(filter)) {
        assert!(acl.allows(asker, topic, Access::READ) || !(acl.covers(asker, filter) && filter.matches(topic)));
    }
});
