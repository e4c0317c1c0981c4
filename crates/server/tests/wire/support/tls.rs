//! A broker with a self-signed certificate, and a TLS client that accepts it.

use openssl::asn1::Asn1Time;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{SslConnector, SslMethod, SslVerifyMode};
use openssl::x509::X509;

use super::Weir;

/// The lines that give a listener the certificate of [`Weir::with_certificate`].
pub const CERTIFICATE: &str = "certfile {dir}/server.crt\nkeyfile {dir}/server.key";

impl Weir {
    pub fn with_certificate(config: &str) -> Self {
        let key = EcKey::generate(&EcGroup::from_curve_name(Nid::X9_62_PRIME256V1).unwrap()).unwrap();
        let (key, mut certificate) = (PKey::from_ec_key(key).unwrap(), X509::builder().unwrap());
        certificate.set_pubkey(&key).unwrap();
        certificate.set_not_before(&Asn1Time::days_from_now(0).unwrap()).unwrap();
        certificate.set_not_after(&Asn1Time::days_from_now(1).unwrap()).unwrap();
        certificate.sign(&key, MessageDigest::sha256()).unwrap();
        let [certificate, key] = [certificate.build().to_pem(), key.private_key_to_pem_pkcs8()]
            .map(|pem| String::from_utf8(pem.unwrap()).unwrap());
        Self::with_files(config, &[("server.crt", &certificate), ("server.key", &key)])
    }
}

pub fn trusting_connector() -> SslConnector {
    let mut builder = SslConnector::builder(SslMethod::tls_client()).unwrap();
    builder.set_verify(SslVerifyMode::NONE);
    builder.build()
}
