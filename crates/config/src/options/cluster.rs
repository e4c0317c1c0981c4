use super::once;
use crate::cluster::{monitor_address, subject_name, timeout};

options! {
    "cluster_url" "URL..." ["none: the broker stands alone"]
    "Makes it a node of a [cluster](cluster.md) on these NATS servers. Each is `nats://HOST:PORT`, or `tls://` to \
     insist on TLS, and may have `USER:PASSWORD@` or `TOKEN@` before the host. It may be repeated. Weir only, as are \
     the rest."
    => |draft, value| draft.cluster.add_urls(value, draft.place.clone())?;

    "cluster_node" "NAME" ["the host's name"]
    "What logs call this node."
    => |draft, value| once(draft.text(value)?, &mut draft.cluster.node)?;

    "cluster_replicas" "COUNT" ["3, or 1 on a lone NATS server"]
    "How many NATS servers hold the stream, from 1 to 5. Setting it also changes a stream that exists."
    => |draft, value| draft.cluster.replicas = Some(value.number(1..=5)?);

    "cluster_name" "NAME" ["`weir`"]
    "Names the stream and starts its subjects, so that clusters can share NATS."
    => |draft, value| once(subject_name(value.word()?)?, &mut draft.cluster.name)?;

    "cluster_timeout" "SECONDSs" ["`5s`"]
    "How long a node may be silent before the others take its sessions. It must be the same on every node."
    => |draft, value| draft.cluster.timeout = Some(timeout(value)?);

    "cluster_credentials_file" "PATH" [""]
    "A NATS `.creds` file to log in with."
    => |draft, value| draft.cluster.credentials_file = Some(draft.file(value)?);

    "cluster_cafile" "PATH" ["the system's authorities"]
    "Who vouches for the NATS servers. It insists on TLS."
    => |draft, value| draft.cluster.cafile = Some(draft.file(value)?);

    "cluster_certfile" "PATH" [""]
    "The certificate to show them."
    => |draft, value| draft.cluster.certfile = Some(draft.file(value)?);

    "cluster_keyfile" "PATH" [""]
    "Its key."
    => |draft, value| draft.cluster.keyfile = Some(draft.file(value)?);

    "cluster_monitor_url" "URL" [""]
    "A NATS server's monitoring port, as `http://HOST:PORT`, which is asked at the start whether it syncs. Give one \
     line for each server."
    => |draft, value| draft.cluster.monitors.push(monitor_address(value.word()?)?);
}
