//! The rest of a QoS 1 or 2 exchange once its PUBLISH has been sent: the client's acknowledgements, PUBREL, and
//! retransmission after a reconnect.

use weir_codec::{Ack, AckKind, PacketId, QoS};

use super::Outgoing;
use crate::auth::Verdict;
use crate::base::{Barrier, DropReason};
use crate::connection::{CloseReason, Connection, TooLarge};
use crate::context::{Context, TurnOutput};
use crate::journal::FetchKind;
use crate::routing::{Delivery, Recipient, SessionAddress};
use crate::session::credentials::Credentials;
use crate::session::sender::{Decision, Sender};
use crate::session::transmit::transmit;
use crate::session::window::{AckOutcome, Retransmit, UnexpectedAck};

impl Outgoing {
    /// Applies a PUBACK, PUBREC or PUBCOMP, and tells the journal. Returns whether it belonged to an open exchange.
    #[inline]
    pub fn apply_ack(&mut self, ack: &Ack<'_>, cx: &mut Context) -> Result<bool, Box<CloseReason>> {
        let (kind, id, is_failure) = (ack.kind, ack.packet_id, ack.status.reason.is_failure());
        let AckOutcome { is_known, must_record } =
            self.window.acknowledge(kind, id, is_failure, &mut cx.memory.spares).map_err(|UnexpectedAck| {
                CloseReason::protocol_error(format_args!("message {id} is not waiting for a {}", kind.packet_kind()))
            })?;
        if must_record {
            self.record_ack(id, kind != AckKind::PubRec || is_failure, &mut cx.out);
        }
        Ok(is_known)
    }

    /// Retransmits the open exchanges, until none is left or one has to wait. It stops early at a message that cannot
    /// be sent, and returns that with the reason. The caller then accounts for the message, and calls this again.
    pub fn retransmit(
        &mut self,
        to: Receiver<'_>,
        sender: &mut impl Sender,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Option<(Delivery, DropReason)> {
        // A remote broker may have lowered its maximum QoS since these were first sent.
        let max_qos = sender.max_qos();
        while connection.output.accepts_messages() {
            match self.window.next_retransmit()? {
                Retransmit::Release(id) if max_qos < QoS::ExactlyOnce => self.finish_retransmit(id, &mut cx.out),
                Retransmit::Release(id) => {
                    send_release(id, to.client_id, to.is_persistent, connection, cx);
                    sender.handle_release_retransmitted(id, cx.env.now);
                    self.window.advance_retransmit();
                }
                Retransmit::Load(seqs) => {
                    self.stored_mut()?.fetch_in_flight(FetchKind::Retransmissions(seqs), to.address, cx);
                    break;
                }
                Retransmit::Publish(_, delivery) if delivery.message.envelope().is_stub => {
                    let wanted = FetchKind::Retained(self.window.next_stubs(), Recipient::new(to.address, 0));
                    self.stored_mut()?.fetch_in_flight(wanted, to.address, cx);
                    break;
                }
                Retransmit::Publish(id, delivery) => {
                    let verdict = to.credentials.check_delivery(delivery, connection.id, &cx.env);
                    if verdict == Verdict::Pending {
                        break;
                    }
                    let is_sent =
                        match sender.decide(delivery, Some(id), self.window.in_flight_totals(), connection, cx) {
                            Decision::Wait => break,
                            Decision::Withhold => {
                                sender.withhold(id, true, connection, cx);
                                Ok(true)
                            }
                            Decision::Drop(reason) => Err(reason),
                            Decision::Send if verdict != Verdict::Allow => Err(DropReason::NotAuthorised),
                            Decision::Send => {
                                if delivery.qos == QoS::ExactlyOnce && to.is_persistent {
                                    connection.hold_until_commit(Barrier::Publish, cx);
                                }
                                transmit(to.client_id, delivery, Some(id), true, sender, connection, cx)
                                    .map_err(|TooLarge| DropReason::TooLarge)
                            }
                        };
                    match is_sent {
                        Ok(true) if max_qos == QoS::AtMostOnce => self.finish_retransmit(id, &mut cx.out),
                        Ok(true) => self.window.advance_retransmit(),
                        Ok(false) => break,
                        Err(reason) => {
                            let delivery = delivery.clone();
                            if self.window.abandon_retransmit() {
                                // At QoS 2 the exchange goes on with PUBREL, as if it had had its PUBREC.
                                let is_finished = delivery.qos == QoS::AtLeastOnce;
                                self.record_ack(id, is_finished, &mut cx.out);
                            }
                            return Some((delivery, reason));
                        }
                    }
                }
            }
        }
        None
    }

    /// Ends the exchange that is next to be retransmitted, because no acknowledgement will come for it.
    fn finish_retransmit(&mut self, id: PacketId, out: &mut TurnOutput) {
        if self.window.finish_retransmit() {
            self.record_ack(id, true, out);
        }
    }
}

/// What retransmitting needs to know of the session.
pub struct Receiver<'a> {
    pub client_id: &'a str,
    pub address: SessionAddress,
    pub credentials: &'a Credentials,
    /// The session is persistent, and in the journal.
    pub is_persistent: bool,
}

/// Sends PUBREL. `is_persistent` says that the session is persistent, and in the journal.
pub fn send_release(id: PacketId, client_id: &str, is_persistent: bool, connection: &mut Connection, cx: &mut Context) {
    log!(cx.out.log, Debug, "Sending PUBREL to {client_id:.200} (m{id})");
    if is_persistent {
        // The client forgets the identifier on PUBREL, and would take a PUBLISH retransmitted after a crash for a new
        // one.
        connection.hold_until_commit(Barrier::PubRel, cx);
    }
    connection.send_ack(AckKind::PubRel, id, cx);
}
