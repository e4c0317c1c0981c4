//! The `mosquitto.conf` of a broker that the lab starts.

use crate::scenario::Setup;

/// Each is left out if the scenario sets it.
const DEFAULTS: [&str; 7] = [
    "allow_anonymous true",
    "set_tcp_nodelay true",
    "sys_interval 1",
    // Mosquitto's own limits, 20 and 1,000, would be all that most runs measure.
    "max_inflight_messages 1000",
    "max_queued_messages 100000",
    // A line for each connection would be measured too.
    "log_type error",
    "log_type warning",
];

/// Before an option's name, it leaves that to the broker.
const OWN_DEFAULT: &str = "default";
const LISTENER: &str = "listener {port} 127.0.0.1";

/// With `{port}` and `{dir}` still in them. The scenario's lines follow the listener, so that they apply to it.
pub fn lines(setup: &Setup, own: &[String]) -> Vec<String> {
    let option = |line: &str| line.split_whitespace().find(|word| *word != OWN_DEFAULT).map(str::to_owned);
    let given: Vec<String> = setup.config.iter().chain(own).cloned().collect();
    let is_unset = |line: &&str| given.iter().all(|given| option(given) != option(line));
    // Started as root, a broker would become a user that cannot read its own folder.
    let user = nix::unistd::geteuid().is_root().then_some("user root");
    let mut lines: Vec<&str> = DEFAULTS.into_iter().chain(user).filter(is_unset).collect();
    if setup.transport.is_websocket() {
        // Mosquitto 2.0 does not start without a plain listener, and ignores the address unless told the domain.
        lines.extend(["listener 0 {dir}/socket", LISTENER, "protocol websockets", "socket_domain ipv4"]);
    } else {
        lines.push(LISTENER);
    }
    if setup.transport.is_tls() {
        lines.extend(["certfile {dir}/broker.pem", "keyfile {dir}/broker.key"]);
    }
    if setup.mutual_tls {
        lines.extend(["cafile {dir}/ca.pem", "require_certificate true"]);
    }
    let given = given.into_iter().filter(|line| line.split_whitespace().next() != Some(OWN_DEFAULT));
    lines.into_iter().map(str::to_owned).chain(given).collect()
}
