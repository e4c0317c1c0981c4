use std::time::Duration;

use super::set_once;

options! {
    "include_dir" "DIR" [""]
    "Reads every `*.conf` in the directory at this point, in the order A, a, B, b."
    => |draft, value| draft.include = Some(value.text()?.into());

    "user" "NAME" ["`mosquitto`, or else `nobody`"]
    "Whom to run as once the listeners are bound, if started as root."
    => |draft, value| set_once(&mut draft.config.user, value)?;

    "shards" "COUNT" ["one for each usable core"]
    "Event loops, each on its own thread. Each needs 2 MiB of `memory_limit`. Weir only."
    => |draft, value| draft.config.shards = value.limit(1024)?;

    "allow_anonymous" "true|false" ["`false`, or `true` with no listener"]
    "Admits clients without checking who they are. There is no other login, so `false` admits nobody."
    => |draft, value| draft.allow_anonymous = Some(value.boolean()?);

    "auto_id_prefix" "TEXT" ["`auto-`"]
    "Starts the id given to a client that sends none."
    => |draft, value| set_once(&mut draft.auto_id_prefix, value).and(check_prefix(&draft.auto_id_prefix))?;

    "set_tcp_nodelay" "true|false" ["`true`"]
    "Turns off Nagle's algorithm. Weir batches its own writes."
    => |draft, value| draft.config.tcp_nodelay = value.boolean()?;

    "sys_interval" "SECONDS" ["10"]
    "How often `$SYS` is refreshed. With 0, only `$SYS/broker/status` is published."
    => |draft, value| draft.settings().sys_interval = value.limit(65_535)?.map(Duration::from_secs);
}

pub fn check_prefix(prefix: &Option<String>) -> Result<(), String> {
    const LONGEST: usize = 50;
    match prefix {
        Some(prefix) if prefix.len() > LONGEST || prefix.contains('\t') => {
            Err(format!("it must be at most {LONGEST} bytes, with no tab"))
        }
        _ => Ok(()),
    }
}
