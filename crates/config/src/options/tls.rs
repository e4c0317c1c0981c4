use super::once;
use crate::draft::Draft;
use crate::value::{Parsed, Value};
use crate::{Tls, TlsVersion};

options! {
    "certfile" "FILE" [""]
    "The listener's certificate, and then its chain, in PEM. With `keyfile`, it turns TLS on."
    => |draft, value| once(draft.file(value)?, &mut tls(draft).certfile)?;

    "keyfile" "FILE" [""]
    "Its key, without a passphrase."
    => |draft, value| once(draft.file(value)?, &mut tls(draft).keyfile)?;

    "cafile" "FILE" [""]
    "The authorities that sign clients' certificates."
    => |draft, value| once(draft.file(value)?, &mut tls(draft).cafile)?;

    "capath" "DIR" [""]
    "The same, as a directory prepared by `openssl rehash`."
    => |draft, value| once(draft.file(value)?, &mut tls(draft).capath)?;

    "crlfile" "FILE" [""]
    "Revoked client certificates."
    => |draft, value| once(draft.file(value)?, &mut tls(draft).crlfile)?;

    "require_certificate" "true|false" ["`false`"]
    "Admits only clients with a valid certificate."
    => |draft, value| tls(draft).require_certificate = value.boolean()?;

    "disable_client_cert_date_checks" "true|false" ["`false`"]
    "Also admits one that has expired, or is not valid yet."
    => |draft, value| tls(draft).ignores_dates = value.boolean()?;

    "use_identity_as_username" "true|false" ["`false`"]
    "The user name is the certificate's common name, or the PSK identity, and no password is checked."
    => |draft, value| tls(draft).use_identity = value.boolean()?;

    "use_subject_as_username" "true|false" ["`false`"]
    "The same with the whole subject, as RFC 2253 writes it."
    => |draft, value| tls(draft).use_subject = value.boolean()?;

    "tls_version" "tlsv1.1|tlsv1.2|tlsv1.3" ["`tlsv1.2`"]
    "The oldest version to accept."
    => |draft, value| tls(draft).least_version = Some(version(draft, value)?);

    "ciphers" "LIST" ["OpenSSL's, without the weak ones"]
    "For TLS 1.2, as `openssl ciphers` takes them."
    => |draft, value| once(draft.text(value)?, &mut tls(draft).ciphers)?;

    "ciphers_tls1.3" "LIST" ["OpenSSL's"]
    "For TLS 1.3."
    => |draft, value| once(draft.text(value)?, &mut tls(draft).ciphers_13)?;

    "dhparamfile" "FILE" ["chosen by the key's strength"]
    "Parameters for DHE ciphers."
    => |draft, value| once(draft.file(value)?, &mut tls(draft).dhparamfile)?;

    "psk_hint" "TEXT" [""]
    "Turns on TLS 1.2 with the pre-shared keys of `psk_file`, and is sent to clients."
    => |draft, value| once(draft.text(value)?, &mut tls(draft).psk_hint)?;

    "tls_keyform" "pem" ["`pem`"]
    "`engine` is an error: keys in an OpenSSL engine are not supported."
    => |_, value| value.choice(&[("pem", ())])?;
}

fn tls(draft: &mut Draft) -> &mut Tls {
    &mut draft.listener().endpoint.tls
}

pub fn version(draft: &mut Draft, value: &mut Value<'_>) -> Parsed<TlsVersion> {
    let versions = [("tlsv1.1", TlsVersion::V1_1), ("tlsv1.2", TlsVersion::V1_2), ("tlsv1.3", TlsVersion::V1_3)];
    let version = value.choice(&versions)?;
    if version == TlsVersion::V1_1 {
        draft.warn("TLS 1.1 is insecure, and OpenSSL accepts it only if ciphers ends in @SECLEVEL=0");
    }
    Ok(version)
}
