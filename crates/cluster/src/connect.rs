//! Reaches one of the NATS servers, and goes on doing so.

use std::time::Duration;

use async_nats::{AuthError, Client, ConnectOptions};
use nkeys::KeyPair;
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
            let (jwt, key) = credentials(&text).map_err(|cause| format!("cluster_credentials_file {cause}"))?;
            options.jwt(jwt, move |nonce| std::future::ready(key.sign(&nonce).map_err(AuthError::new)))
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
    if !is_new_enough(&server.version) {
        Err(format!("NATS is version {:.40}, and must be 2.12 or later", server.version).into())
    } else if server.max_payload < PIECE_BYTES + HEADER_BYTES {
        Err(format!("NATS's max_payload is {}, and must be {} or more", server.max_payload, PIECE_BYTES + HEADER_BYTES)
            .into())
    } else {
        Ok(client)
    }
}

// The client can do these two itself, but with a regex engine that would add a megabyte to every broker.

/// The JWT and then the seed each follow a line of dashes with `BEGIN` in it.
fn credentials(text: &str) -> Result<(String, KeyPair), &'static str> {
    let lines: Vec<&str> = text.lines().map(str::trim).collect();
    let mut values = lines.windows(2).filter(|pair| pair[0].starts_with("---") && pair[0].contains("BEGIN"));
    let mut next = |lack| values.next().map(|pair| pair[1]).ok_or(lack);
    let (jwt, seed) = (next("holds no JWT")?, next("holds no seed")?);
    Ok((jwt.into(), KeyPair::from_seed(seed).map_err(|_| "holds a seed that is not valid")?))
}

fn is_new_enough(version: &str) -> bool {
    version.trim_start_matches('v').split(['.', '-']).map_while(|part| part.parse::<u32>().ok()).ge([2, 12])
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_compare_by_number() {
        let versions = ["", "1.99.0", "2.9.25", "2.11.17", "2.12.0-RC.1", "v2.12", "2.100.1", "3.0.0"];
        assert_eq!(versions.map(super::is_new_enough), [false, false, false, false, true, true, true, true]);
    }
}
