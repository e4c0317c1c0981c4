//! The handshakes of QoS 0, 1 and 2 between a publisher, the broker and a subscriber, packet by packet.

use std::time::Duration;

use anyhow::{Result, ensure};
use etherparse::PacketBuilder;
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use serde::{Deserialize, Serialize};
use weir_codec::{Ack, AckKind, Header, Packet, PacketId, QoS, Reason};

use super::Venue;
use crate::clock::millis;
use crate::net::{Login, Solo};

/// The capture has made-up addresses, and MQTT's own port, so that Wireshark knows what it is.
const BROKER: ([u8; 4], u16) = ([192, 0, 2, 1], 1883);
const CLIENTS: [([u8; 4], u16); 2] = [([192, 0, 2, 2], 50_001), ([192, 0, 2, 3], 50_002)];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Traced {
    pub at_ms: f64,
    /// Of the handshake that it belongs to. Logins and subscriptions have none.
    pub qos: Option<u8>,
    pub is_publishers: bool,
    pub is_from_broker: bool,
    pub name: String,
    pub bytes: Vec<u8>,
}

struct Tracer<'v> {
    venue: &'v Venue<'v>,
    /// The subscriber, and the publisher.
    clients: [Solo; 2],
    qos: Option<u8>,
    trace: Vec<Traced>,
}

impl Tracer<'_> {
    /// Takes what has passed on a connection. A login is written again without its secrets.
    fn collect(&mut self, is_publishers: bool) {
        for (at, is_from_broker, mut bytes) in self.clients[usize::from(is_publishers)].take_tapped() {
            let header = Header::decode(&bytes).ok().flatten().expect("only whole packets are tapped");
            if let Some(Ok(Packet::Connect(connect))) =
                header.body(&bytes).map(|it| Packet::decode(header, it, self.venue.version))
            {
                let mut blank = Vec::new();
                weir_codec::Connect { username: None, password: None, ..connect }.encode(&mut blank);
                bytes = blank;
            }
            let (at_ms, qos, name) = (millis(at), self.qos, header.kind.to_string());
            self.trace.push(Traced { at_ms, qos, is_publishers, is_from_broker, name, bytes });
        }
    }

    /// Answers what comes to one client until its part of the handshake is over.
    fn play(&mut self, is_publishers: bool) -> Result<()> {
        let (solo, mut is_over) = (&mut self.clients[usize::from(is_publishers)], false);
        while !is_over {
            let mut answer = None;
            let has_come = solo.receive(self.venue.clock.now() + Solo::PATIENCE, |packet, _| {
                (answer, is_over) = match packet {
                    Packet::Publish(it) if it.qos == QoS::ExactlyOnce => {
                        (Some(AckKind::PubRec).zip(it.packet_id), false)
                    }
                    Packet::Publish(it) => (Some(AckKind::PubAck).zip(it.packet_id), true),
                    Packet::Ack(it) if it.kind == AckKind::PubRec => (Some((AckKind::PubRel, it.packet_id)), false),
                    Packet::Ack(it) if it.kind == AckKind::PubRel => (Some((AckKind::PubComp, it.packet_id)), true),
                    other => (None, matches!(other, Packet::Ack(_) | Packet::SubAck(_))),
                };
                Ok(true)
            })?;
            ensure!(has_come, "the broker left a handshake unfinished; check its access rules and the prefix");
            answer.map_or(Ok(()), |(kind, id)| solo.send(Packet::Ack(Ack::new(kind, id, Reason::SUCCESS))))?;
        }
        self.collect(is_publishers);
        Ok(())
    }
}

pub fn record(venue: &Venue<'_>) -> Result<Vec<Traced>> {
    let connect = |role: &str| {
        let client_id = &format!("lab{}{role}", venue.run);
        let login = Login { version: venue.version, client_id, keepalive_secs: 60, session_secs: None };
        Solo::log_in(venue.endpoint, &login, venue.clock, true)
    };
    let mut tracer = Tracer { venue, clients: [connect("sub")?, connect("pub")?], qos: None, trace: Vec::new() };
    tracer.clients[0].subscribe_at(&format!("{}test/+", venue.base), QoS::ExactlyOnce)?;
    tracer.play(false)?;
    tracer.collect(true);
    for qos in [QoS::AtMostOnce, QoS::AtLeastOnce, QoS::ExactlyOnce] {
        tracer.qos = Some(qos as u8);
        let (topic, id) = (format!("{}test/qos{}", venue.base, qos as u8), PacketId::new(qos as u16));
        tracer.clients[1].publish_at(&topic, b"hello", id.map(|id| (qos, id)), false)?;
        // Some brokers pass a message on only when it is released, so the publisher's part comes first.
        id.map_or(Ok(()), |_| tracer.play(true))?;
        tracer.collect(true);
        tracer.play(false)?;
    }
    let Tracer { clients, mut trace, .. } = tracer;
    clients.into_iter().for_each(Solo::disconnect);
    trace.sort_by(|a, b| a.at_ms.total_cmp(&b.at_ms));
    Ok(trace)
}

/// As a pcap file. MQTT's bytes and their times are as they were, under any TLS; TCP and IP are put round them here.
pub fn capture(trace: &[Traced], began: Duration) -> Result<Vec<u8>> {
    let mut writer = PcapWriter::with_header(Vec::new(), PcapHeader { datalink: DataLink::RAW, ..Default::default() })?;
    // By client, the next sequence number in each direction.
    let mut sequences = [[1u32; 2]; 2];
    for packet in trace {
        let (client, way) = (usize::from(packet.is_publishers), usize::from(packet.is_from_broker));
        let ends = [CLIENTS[client], BROKER];
        let ((from, from_port), (to, to_port), own) = (ends[way], ends[1 - way], &mut sequences[client]);
        let mut bytes = Vec::new();
        let segment = PacketBuilder::ipv4(from, to, 64).tcp(from_port, to_port, own[way], u16::MAX);
        segment.ack(own[1 - way]).psh().write(&mut bytes, &packet.bytes)?;
        own[way] += packet.bytes.len() as u32;
        let at = began + Duration::from_secs_f64(packet.at_ms / 1e3);
        writer.write_packet(&PcapPacket::new(at, bytes.len() as u32, &bytes))?;
    }
    Ok(writer.into_writer())
}
