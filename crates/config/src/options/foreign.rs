//! Mosquitto's options that Weir does not act on. Leaving out one that guards access would be worse than not starting.

use crate::draft::Draft;
use crate::value::{Parsed, Value};

const NO_PLUGINS: &str =
    "Weir loads no plugins, and does not start more open than this asks; use password_file and acl_file";

options! {
    "plugin" "PATH" [""] "Stops the start." => |_, _| Err(NO_PLUGINS)?;
    "auth_plugin" "PATH" [""] "Stops the start." => |_, _| Err(NO_PLUGINS)?;
    "global_plugin" "PATH" [""] "Stops the start." => |_, _| Err(NO_PLUGINS)?;
    "plugin_load" "NAME PATH" [""] "Stops the start." => |_, _| Err(NO_PLUGINS)?;
    "plugin_use" "NAME" [""] "Stops the start." => |_, _| Err(NO_PLUGINS)?;

    "tls_engine" "NAME" [""] "Stops the start."
    => |_, _| Err("OpenSSL engines are not supported; give keyfile a PEM key")?;

    "plugin_opt_*" "VALUE" [""] "Warns. So does `auth_opt_*`."
    => |draft, value| ignore(draft, value, "Weir loads no plugins")?;

    "auth_plugin_deny_special_chars" "true|false" [""] "Warns."
    => |draft, value| ignore(draft, value, "Weir loads no plugins")?;

    "tls_engine_kpass_sha1" "HASH" [""] "Warns."
    => |draft, value| ignore(draft, value, "OpenSSL engines are not supported")?;

    "enable_control_api" "true|false" [""] "Warns."
    => |draft, value| ignore(draft, value, "there are no $CONTROL topics")?;

    "retry_interval" "SECONDS" [""] "Warns."
    => |draft, value| ignore(draft, value, "messages are sent again only after a reconnect")?;

    "retain_expiry_interval" "MINUTES" [""] "Warns."
    => |draft, value| ignore(draft, value, "retained messages are removed as they expire")?;

    "packet_buffer_size" "BYTES" [""] "Warns."
    => |draft, value| ignore(draft, value, "connections share their buffers")?;

    "websockets_headers_size" "BYTES" [""] "Warns."
    => |draft, value| ignore(draft, value, "a request's headers may take 64 KiB")?;

    "websockets_log_level" "LEVEL" [""] "Warns."
    => |draft, value| ignore(draft, value, "it is for libwebsockets")?;
}

fn ignore(draft: &mut Draft, value: &mut Value<'_>, why: &str) -> Parsed<()> {
    value.text()?;
    draft.warn(format!("{} has no effect: {why}", draft.option));
    Ok(())
}
