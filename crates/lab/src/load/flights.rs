//! A publisher's messages that await their answers.

use std::collections::VecDeque;

use weir_codec::PacketId;

use super::stamp::Stamp;

const IDS: usize = u16::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaiting {
    Receipt,
    Completion,
    Nothing,
}

pub struct Flight {
    /// Its stream counts among the worker's.
    pub stamp: Stamp,
    pub awaiting: Awaiting,
}

/// Packet identifiers are given out in turn, so one is its flight's place in the queue.
#[derive(Default)]
pub struct Flights {
    queue: VecDeque<Flight>,
    first: usize,
    open: usize,
}

impl Flights {
    fn id(&self, place: usize) -> PacketId {
        PacketId::MIN.saturating_add(((self.first + place) % IDS) as u16)
    }

    pub fn open(&self) -> usize {
        self.open
    }

    pub fn room(&self, limit: u16) -> usize {
        usize::from(limit).saturating_sub(self.open).min(IDS - self.queue.len())
    }

    #[inline]
    pub fn launch(&mut self, stamp: Stamp) -> PacketId {
        self.queue.push_back(Flight { stamp, awaiting: Awaiting::Receipt });
        self.open += 1;
        self.id(self.queue.len() - 1)
    }

    #[inline]
    pub fn find(&mut self, id: PacketId) -> Option<&mut Flight> {
        let place = (usize::from(id.get()) - 1 + IDS - self.first) % IDS;
        self.queue.get_mut(place).filter(|flight| flight.awaiting != Awaiting::Nothing)
    }

    /// After a flight has been set to await nothing.
    #[inline]
    pub fn note_landing(&mut self) {
        self.open -= 1;
        while self.queue.front().is_some_and(|flight| flight.awaiting == Awaiting::Nothing) {
            self.queue.pop_front();
            self.first = (self.first + 1) % IDS;
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (PacketId, &Flight)> {
        self.queue.iter().enumerate().map(|(place, flight)| (self.id(place), flight))
    }
}
