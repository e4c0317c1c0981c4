use weir_codec::{QoS, Version};

use super::process::check_prefix;
use super::set_once;
use crate::value::{Parsed, Value, quoted};
use crate::{Family, Host};

options! {
    "listener" "PORT [HOST]" ["loopback only, on 1883"]
    "Listens on every address of the host, or of the machine. The options below apply to the latest \
     `listener` in their file. With none above them, they apply to a listener on port 1883."
    => |draft, value| draft.add_listener(port(value)?, host(value)?);

    "port" "PORT" ["1883"]
    "The port of the listener that has no `listener` line."
    => |draft, value| draft.implicit_endpoint().port = port(value)?;

    "bind_address" "HOST" ["every address"]
    "The host of the listener that has no `listener` line."
    => |draft, value| draft.implicit_endpoint().host = Host::Named(value.word()?.into());

    "bind_interface" "NAME" [""]
    "Accepts only connections that arrive through this network interface."
    => |draft, value| set_once(&mut draft.listener().endpoint.interface, value)?;

    "socket_domain" "ipv4|ipv6" ["both"]
    "Listens on one address family only."
    => |draft, value| draft.listener().endpoint.family = Some(value.choice(&[("ipv4", Family::V4), ("ipv6", Family::V6)])?);

    "protocol" "mqtt" ["`mqtt`"]
    "MQTT over TCP. Any other is an error."
    => |draft, value| value.choice(&[("mqtt", ())]).map(|()| draft.listener())?;

    "accept_protocol_versions" "LIST" ["3,4,5"]
    "The protocol levels to admit: 3 is MQTT 3.1, and 4 is 3.1.1."
    => |draft, value| draft.listener().settings.versions = versions(value)?;

    "listener_allow_anonymous" "true|false" ["`allow_anonymous`"]
    "Overrides `allow_anonymous`."
    => |draft, value| draft.listener().allow_anonymous = Some(value.boolean()?);

    "listener_auto_id_prefix" "TEXT" ["`auto_id_prefix`"]
    "Overrides `auto_id_prefix`."
    => |draft, value| set_once(&mut draft.listener().auto_id_prefix, value).and(check_prefix(&draft.listener().auto_id_prefix))?;

    "use_username_as_clientid" "true|false" ["`false`"]
    "Replaces each client's id with its user name, and refuses a client that has none."
    => |draft, value| draft.listener().settings.use_username_as_client_id = value.boolean()?;

    "max_connections" "COUNT" ["-1, no limit"]
    "Connections past this many are closed as they arrive."
    => |draft, value| draft.listener().settings.max_connections = value.limit(i32::MAX.into())?;

    "max_qos" "0|1|2" ["2"]
    "The highest QoS that clients may publish at, and that subscriptions are granted."
    => |draft, value| draft.listener().settings.max_qos = qos(value)?;

    "maximum_qos" "0|1|2" ["2"]
    "Another name for `max_qos`."
    => |draft, value| draft.listener().settings.max_qos = qos(value)?;

    "max_topic_alias" "COUNT" ["10"]
    "How many topic aliases a client may set."
    => |draft, value| draft.listener().settings.max_topic_alias = value.number(0..=65_535)?;

    "max_topic_alias_broker" "COUNT" ["10"]
    "How many topic aliases the broker sets for a client that accepts them. The first topics sent get them."
    => |draft, value| draft.listener().settings.max_topic_alias_broker = value.number(0..=65_535)?;
}

fn port(value: &mut Value<'_>) -> Parsed<u16> {
    value.number(1..=65_535)
}

fn host(value: &mut Value<'_>) -> Parsed<Host> {
    Ok(if value.leftover().is_some() { Host::Named(value.word()?.into()) } else { Host::Any })
}

fn qos(value: &mut Value<'_>) -> Parsed<QoS> {
    value.choice(&[("0", QoS::AtMostOnce), ("1", QoS::AtLeastOnce), ("2", QoS::ExactlyOnce)])
}

fn versions(value: &mut Value<'_>) -> Parsed<Vec<Version>> {
    let version = |level: &str| {
        let version = level.trim().parse().ok().and_then(Version::from_level);
        version.ok_or_else(|| format!("{} is not one of 3, 4, 5", quoted(level.trim())))
    };
    let levels = value.text()?.split(',').filter(|level| !level.trim().is_empty());
    let versions: Vec<Version> = levels.map(version).collect::<Parsed<_>>()?;
    if versions.is_empty() { Err("it names no version".into()) } else { Ok(versions) }
}
