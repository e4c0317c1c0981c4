//! Reaches one of the NATS servers, and goes on doing so.

use std::time::Duration;

use async_nats::{Client, ConnectOptions};
use weir_config::{Cluster, Login};
use weir_core::PIECE_BYTES;

use crate::Outcome;

/// Room for a piece's headers.
const HEADER_BYTES: usize = 4 << 10;
const RECONNECT_INTERVAL: Duration = Duration::from_millis(100);

/// Each of its subscriptions holds up to `capacity` messages, and drops any more.
pub async fn connect(config: &Cluster, capacity: usize) -> Outcome<Client> {
    let mut options = ConnectOptions::new()
        .name(format!("weir {}", config.node))
        .ignore_discovered_servers()
        .require_tls(config.is_tls)
        .connection_timeout(config.timeout / 5 * 2)
        .request_timeout(None)
        .reconnect_delay_callback(|tries| if tries > 1 { RECONNECT_INTERVAL } else { Duration::ZERO })
        .client_capacity(256)
        .subscription_capacity(capacity);
    options = match config.login.clone() {
        None => options,
        Some(Login::Token(token)) => options.token(token),
        Some(Login::Password(user, password)) => options.user_and_password(user, password),
        Some(Login::Credentials(text)) => {
            options.credentials(&text).map_err(|error| format!("cluster_credentials_file is not valid ({error})"))?
        }
    };
    if let Some(authorities) = &config.cafile {
        options = options.add_root_certificates(authorities.clone());
    }
    if let Some((certificate, key)) = config.certificate.clone() {
        options = options.add_client_certificate(certificate, key);
    }
    let client = options.connect(&config.urls).await.map_err(|error| format!("no NATS server takes it ({error})"))?;
    let server = client.server_info();
    if !client.is_server_compatible(2, 12, 0) {
        Err(format!("NATS is version {:.40}, and must be 2.12 or later", server.version).into())
    } else if server.max_payload < PIECE_BYTES + HEADER_BYTES {
        Err(format!("NATS's max_payload is {}, and must be {} or more", server.max_payload, PIECE_BYTES + HEADER_BYTES)
            .into())
    } else {
        Ok(client)
    }
}
