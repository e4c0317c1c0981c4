//! Caps the kernel's buffers for each socket. They are not resident memory, but a cgroup charges them, so
//! all connections share an allowance as large as `memory_limit`.

use mio::net::TcpStream;
use socket2::SockRef;
use weir_core::Broker;

/// Limits only what has not been sent, so a long link is still filled.
const UNSENT: (usize, usize) = (8 << 10, 256 << 10);
/// Below the kernel's first size, it would drop what it had already invited. Above its last, it does better
/// by itself. It doubles what it is asked for.
const RECEIVED: (usize, usize) = (64 << 10, 1 << 20);

/// The number of connections, as a power of two.
#[derive(Clone, Copy, Default)]
pub struct Crowd(u8);

impl Crowd {
    #[inline]
    pub fn of(broker: &Broker) -> Self {
        Self(broker.connection_count().max(2).next_power_of_two().ilog2() as u8)
    }

    /// `self` is the crowd that the socket's caps were last set for.
    #[inline]
    pub fn adjust(&mut self, now: Self, stream: &TcpStream, broker: &Broker) {
        if now.0 > self.0 || now.0 + 2 <= self.0 {
            *self = now;
            cap(stream, broker.settings().memory_limit >> now.0);
        }
    }
}

#[cold]
fn cap(stream: &TcpStream, share: usize) {
    // An old kernel without these keeps its own limits.
    let socket = SockRef::from(stream);
    _ = socket.set_tcp_notsent_lowat((share / 4).clamp(UNSENT.0, UNSENT.1) as u32);
    if share / 4 < RECEIVED.1 {
        _ = socket.set_recv_buffer_size((share / 4).max(RECEIVED.0));
    }
}
