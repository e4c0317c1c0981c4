//! Sessions and their subscriptions.

use std::collections::HashMap;
use std::io::{Read, Seek};

use weir_codec::{SubscribeOptions, SubscriptionFilter, Version, check_text};
use weir_store::{Disk, Record, SessionKey, SessionRecord};

use crate::chunk::{Client, NEVER_EXPIRES, Subscription};
use crate::convert::Converter;
use crate::file::Chunk;
use crate::room::{COPIES_OF_NAMES, SUBSCRIPTION_COST};
use crate::survey::Session;
use crate::{Error, Skip, Terms};

const LARGEST_SUBSCRIPTION_ID: u32 = (1 << 28) - 1;

/// How many seconds the client has been away, or why its session is left behind.
pub fn absence(client: &Client<'_>, terms: &Terms<'_>) -> Result<u32, Skip> {
    if client.id.is_empty() || check_text(client.id).and(check_text(client.username)).is_err() {
        return Err(Skip::InvalidSession);
    }
    // The file has the interval that the client asked for, and the deadline that it got.
    let most = terms.settings.persistent_client_expiration.map_or(u64::MAX, |most| most.as_secs());
    let granted = u64::from(client.expiry_secs).min(most) as u32;
    let left = match client.expires {
        Some(deadline) if granted != NEVER_EXPIRES => terms.secs_until(deadline).min(granted.into()),
        _ => granted.into(),
    };
    if left > 0 { Ok(granted - left as u32) } else { Err(Skip::ExpiredSession) }
}

fn is_valid(subscription: &Subscription<'_>) -> bool {
    match (SubscriptionFilter::parse(subscription.filter), SubscribeOptions::decode(subscription.options, Version::V5))
    {
        (Ok(filter), Ok(options)) => {
            subscription.id <= LARGEST_SUBSCRIPTION_ID && !(options.no_local && filter.group.is_some())
        }
        _ => false,
    }
}

impl<R: Read + Seek, D: Disk> Converter<'_, R, D> {
    pub fn add_session(&mut self, session: &Session) -> Result<(), Error> {
        let client = self.file.client(session.chunk)?;
        let record = SessionRecord {
            client_id: client.id,
            expiry_secs: client.expiry_secs,
            disconnected: Some(self.now - u64::from(session.absent_secs) * 1000),
            // Mosquitto numbers a message when it is queued, and Weir when it is sent.
            last_id: session.next_packet_id.map_or(client.last_id, |next| next - 1),
            owner: &self.terms.identity(client.port, client.username, &[]),
        };
        self.report.sessions += 1;
        self.writer.record(&Record::Session(session.key, record))
    }

    pub fn add_subscription(&mut self, chunk: Chunk, keys: &HashMap<Box<[u8]>, SessionKey>) -> Result<(), Error> {
        let subscription = self.file.subscription(chunk)?;
        let Subscription { id: subscription_id, options, client_id, filter } = subscription;
        match keys.get(client_id) {
            None => self.report.skip(Skip::SubscriptionWithoutSession, 1),
            Some(_) if !is_valid(&subscription) => self.report.skip(Skip::InvalidSubscription, 1),
            Some(&session) => {
                self.writer.room.take(SUBSCRIPTION_COST + COPIES_OF_NAMES * filter.len())?;
                self.writer.record(&Record::Subscribe { session, filter, options, subscription_id })?;
                self.report.subscriptions += 1;
            }
        }
        Ok(())
    }
}
