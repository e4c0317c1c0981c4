//! Packs the window of an offline session, whose messages are all on disk or no longer needed.

use weir_codec::AckKind;

use super::{Exchanges, Slot, Window};
use crate::base::{Packer, Unpacker};

/// What an exchange can await, in the order of the numbers that they are packed as.
const AWAITED: [AckKind; 4] = [AckKind::PubAck, AckKind::PubRec, AckKind::PubRel, AckKind::PubComp];

impl Window {
    /// Whether the window has at most `most` exchanges, and nothing that [`Self::pack_exchanges`] leaves out.
    pub fn can_pack(&self, most: usize) -> bool {
        let Exchanges { slots, reserved, .. } = self.open();
        slots.len() <= most && reserved.is_none() && slots.iter().all(|slot| slot.delivery.is_none())
    }

    /// The serial number of the next exchange, and how many are open.
    pub fn extent(&self) -> [u64; 2] {
        [self.next_serial, self.open().slots.len() as u64]
    }

    pub fn pack_exchanges(&self, out: &mut Packer<'_>) {
        for Slot { serial, awaits, seq, copy, is_recorded, .. } in &self.open().slots {
            let awaits = AWAITED.iter().position(|kind| kind == awaits).unwrap_or_default();
            out.numbers([self.next_serial - serial, *seq, awaits as u64, u64::from(*copy), u64::from(!is_recorded)]);
        }
    }

    /// The window that had this [`Self::extent`] and packed these exchanges.
    pub fn unpack([next_serial, count]: [u64; 2], from: &mut Unpacker<'_>) -> Self {
        let slots = (0..count).map(|_| {
            let [age, seq, awaits, copy, is_unrecorded] = from.numbers();
            let (serial, awaits) = (next_serial - age, AWAITED[awaits as usize]);
            Slot { seq, copy: copy as u32, is_recorded: is_unrecorded == 0, ..Slot::new(serial, awaits) }
        });
        let open = (count > 0).then(|| Box::new(Exchanges { slots: slots.collect(), ..Exchanges::new() }));
        Self { open, next_serial, limit: 0, counted: 0 }
    }
}
