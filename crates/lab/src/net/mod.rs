//! MQTT over TCP, TLS and WebSocket, from the client's side. Nothing here blocks but [`Solo`].

mod connection;
mod endpoint;
mod handshake;
mod solo;
mod tls;
mod transport;
mod url;

pub use connection::{Connection, READ_BYTES};
pub use endpoint::{Credentials, Endpoint, Secret};
pub use handshake::{Login, explain, put_subscribe};
pub use solo::Solo;
pub use tls::{Authority, TlsFiles};
pub use transport::Traffic;
pub use url::{Scheme, Url};
