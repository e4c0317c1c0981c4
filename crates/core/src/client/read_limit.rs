//! How much may be read from a connection that is in the middle of a packet. Memory for the packet is found before its
//! bytes are taken from the socket. `connection/input.rs` explains the two quotas.

use std::sync::Arc;

use weir_codec::Header;

use crate::base::{ConnectionId, Priority};
use crate::connection::{MIN_READ, Pause, READ_CHUNK, RECORD_RESERVATION_ROOM, SMALL_PACKET, Stop};
use crate::context::Context;
use crate::memory::Tier;
use crate::publish::{Room, make_room, refuse_unread, try_make_room};
use crate::session::Clients;

/// Returns how many bytes may be read of the packet that `header` starts, or why the connection must pause or close.
/// `read_size` is what any connection may read at the moment.
pub fn read_limit_mid_packet(
    id: ConnectionId,
    header: Header,
    read_size: usize,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<usize, Stop> {
    let broker = Arc::clone(&cx.env.broker);
    let Some(input) = clients.connections[id].input() else { return Ok(read_size) };
    let (len, missing) = (header.packet_len(), header.packet_len() - input.bytes().len());
    let limit_if_allocated = read_size.max(missing.min(READ_CHUNK));
    if input.growth_for(missing, header) == 0 {
        return Ok(limit_if_allocated);
    }
    // While the shared quota lasts, the packet grows as it arrives.
    let growth = input.growth_for(missing.min(read_size), header);
    if growth == 0 || (broker.unreserved_input.has_room(growth) && cx.memory.has_room(growth, Tier::Persistent)) {
        return Ok(read_size);
    }

    // Otherwise the whole packet is allocated now. The priority of its topic decides what may be shed for it.
    let growth = input.growth_for(missing, header);
    let priority = input.topic().map_or(Priority::Low, |topic| broker.priority_of(topic));
    let reach = cx.env.settings.shed_reach(priority);
    // Every connection has paid for the smallest read. So acknowledgements always arrive, and so does a short topic.
    if input.bytes().len() < MIN_READ && !cx.memory.has_room(growth, Tier::InTransit) {
        return Ok(MIN_READ - input.bytes().len());
    }
    let reads_records = clients.connections[id].reads_records();
    let may_go_on = if reads_records && !reserve_for_record(id, priority, clients, cx) {
        false
    } else if len > SMALL_PACKET {
        reserve_large(id, header, growth, priority, clients, cx)?
    } else {
        reads_records
            || try_make_room(growth, Tier::Reserve, reach, clients, cx)
            || fits_critical_reserve(growth, priority, cx)
    };
    let connection = &mut clients.connections[id];
    if connection.input().is_none() {
        // The packet has been refused, and the rest of it is skipped as it arrives.
        return Ok(read_size);
    }
    if !may_go_on {
        broker.record_memory_shortage(cx.env.now);
        return Err(Stop::Pause(Pause::InputMemory));
    }
    connection.reserve_input(header, cx);
    Ok(limit_if_allocated)
}

/// Makes a TLS connection's reservation for a packet of this priority, and sheds for it if that is needed.
fn reserve_for_record(id: ConnectionId, priority: Priority, clients: &mut Clients, cx: &mut Context) -> bool {
    if !clients.connections[id].has_record_reservation() {
        try_make_room(RECORD_RESERVATION_ROOM, Tier::Reserve, cx.env.settings.shed_reach(priority), clients, cx);
    }
    let tier = if priority == Priority::Critical { Tier::CriticalInput } else { Tier::Reserve };
    clients.connections[id].reserve_for_record(tier, cx)
}

fn fits_critical_reserve(growth: usize, priority: Priority, cx: &Context) -> bool {
    priority == Priority::Critical && cx.memory.has_room(growth, Tier::CriticalInput)
}

/// Finds memory for a large packet and takes its length from the quota for large packets, or else refuses the packet
/// unread. Returns `false` if it did neither, and the connection must wait.
fn reserve_large(
    id: ConnectionId,
    header: Header,
    growth: usize,
    priority: Priority,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<bool, Stop> {
    let (budget, len) = (Arc::clone(&cx.env.broker.budget), header.packet_len());
    if !budget.reservation_queue.claim(clients.connections[id].last_activity(), cx.env.now)
        || !budget.large_packets.has_room(len)
    {
        return Ok(false);
    }
    let room = match make_room(growth, Tier::InTransit, cx.env.settings.shed_reach(priority), clients, cx) {
        Room::Lacking if fits_critical_reserve(growth, priority, cx) => Room::Made,
        room => room,
    };
    let result = match room {
        Room::Made if budget.large_packets.try_take(len) => Ok(true),
        Room::Pending => Err(Stop::Pause(Pause::ShardOrJournal)),
        // Nobody is about to give memory back, so waiting would not help.
        Room::Lacking if budget.large_packets.used() == 0 => {
            refuse_unread(id, header, clients, cx).map(|()| true).map_err(Stop::Close)
        }
        _ => return Ok(false),
    };
    budget.reservation_queue.release();
    result
}
