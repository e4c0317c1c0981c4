//! The handlers that list clients, bridges, bridges' refused messages and retained topics. Each returns one page, with
//! a cursor (`next`) that the caller passes as `after` to get the following page.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use weir_codec::{TopicFilter, Version};
use weir_core::{BridgeView, ClientCommandError, RetainedView, SessionView, Shard};

use super::Admin;
use super::reply::{HttpResult, Reply};
use super::routes::Query;
use super::views::{Bridge, Client, Page, Refused, Retained, sanitize};

const DEFAULT_ITEMS: usize = 100;
const MAX_ITEMS: usize = 1000;
/// Names can be 65,535 bytes long, so a page also ends once they add up to this.
const MAX_NAME_BYTES: usize = 128 << 10;
/// How many session slots a shard scans in one call, so that a listing never holds up its traffic for long.
const SLOTS_PER_CALL: usize = 256;

/// The page size, from the `limit` parameter.
fn limit(query: &Query) -> HttpResult<usize> {
    let limit = query.get("limit").map_or(Some(DEFAULT_ITEMS), |text| text.parse().ok());
    let limit = limit.filter(|limit| (1..=MAX_ITEMS).contains(limit));
    limit.ok_or_else(|| Reply::failure(400, format!("limit must be a number from 1 to {MAX_ITEMS}")))
}

fn bad_cursor() -> Reply {
    Reply::failure(400, "after must be the next value of an earlier page")
}

/// A client's position in the list, which is also the cursor. The largest backlog comes first, and the shard and the
/// session's slot break ties.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    /// The backlog's bytes, and its messages.
    backlog: Reverse<[u64; 2]>,
    shard: usize,
    slot: usize,
}

impl SortKey {
    fn parse(text: &str) -> Option<Self> {
        let numbers: Vec<u64> = text.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
        let [bytes, messages, shard, slot] = numbers.try_into().ok()?;
        let (shard, slot) = (shard.try_into().ok()?, u32::try_from(slot).ok()? as usize);
        Some(Self { backlog: Reverse([bytes, messages]), shard, slot })
    }

    fn cursor(&self) -> String {
        let Self { backlog: Reverse([bytes, messages]), shard, slot } = self;
        format!("{bytes}.{messages}.{shard}.{slot}")
    }
}

/// Collects the first `limit` clients that sort after `after`, from sessions that it is shown in any order.
struct PageBuilder {
    /// Whether to sort by backlog. Otherwise the order is by shard and slot.
    is_sorted: bool,
    after: Option<SortKey>,
    limit: usize,
    clients: BTreeMap<SortKey, Client>,
    name_bytes: usize,
    /// The first client that did not fit on the page. No later client may be added, or this one would be on no page.
    first_excluded: Option<SortKey>,
}

fn name_bytes(client: &Client) -> usize {
    client.id.len() + client.username.as_ref().map_or(0, String::len)
}

fn client(view: &SessionView<'_>) -> Client {
    let version_name = |version| match version {
        Version::V31 => "3.1",
        Version::V311 => "3.1.1",
        Version::V5 => "5",
    };
    Client {
        id: view.client_id.into(),
        username: view.username.map(Into::into),
        connected: view.connection.is_some(),
        address: view.connection.map(|(peer, _)| peer.address().map_or("unix".into(), |address| address.to_string())),
        mqtt: view.connection.map(|(_, version)| version_name(version).into()),
        is_bridge: view.is_bridge,
        offline_seconds: view.offline_secs,
        session_expiry_seconds: view.expiry_secs,
        subscriptions: view.subscriptions,
        backlog_messages: view.backlog_messages,
        backlog_bytes: view.backlog_bytes,
        dropped: view.losses,
    }
}

impl PageBuilder {
    /// Considers [`SLOTS_PER_CALL`] of the shard's session slots, starting at `from`. Returns whether there are more.
    fn scan_slots(&mut self, shard: &Shard, from: usize) -> bool {
        let end = from.saturating_add(SLOTS_PER_CALL);
        for (slot, view) in shard.sessions_in(from..end) {
            let backlog = if self.is_sorted { [view.backlog_bytes, view.backlog_messages] } else { [0; 2] };
            let key = SortKey { backlog: Reverse(backlog), shard: shard.id().index(), slot };
            if Some(key) > self.after && self.first_excluded.is_none_or(|first_excluded| key < first_excluded) {
                self.insert(key, client(&view));
            }
        }
        end < shard.session_slots()
    }

    fn insert(&mut self, key: SortKey, client: Client) {
        self.name_bytes += name_bytes(&client);
        self.clients.insert(key, client);
        while (self.clients.len() > self.limit || (self.name_bytes > MAX_NAME_BYTES && self.clients.len() > 1))
            && let Some((key, last)) = self.clients.pop_last()
        {
            self.first_excluded = Some(key);
            self.name_bytes -= name_bytes(&last);
        }
    }
}

/// With `is_sorted`, every page scans all sessions. Without it a page scans only as far as it needs, and no client that
/// exists throughout the listing is missed or listed twice.
pub fn page_of_clients(admin: &Admin, after: Option<&str>, limit: usize, is_sorted: bool) -> HttpResult<Page<Client>> {
    let parse = |text| SortKey::parse(text).ok_or_else(bad_cursor);
    let after = after.map(parse).transpose()?;
    let mut page =
        PageBuilder { is_sorted, after, limit, clients: BTreeMap::new(), name_bytes: 0, first_excluded: None };
    let (first_shard, first_slot) = match after {
        Some(key) if !is_sorted => (key.shard, key.slot),
        _ => (0, 0),
    };
    for (at, shard_calls) in admin.threads.shards.iter().enumerate().skip(first_shard) {
        let (mut from, mut has_more) = (if at == first_shard { first_slot } else { 0 }, true);
        while has_more && (is_sorted || page.first_excluded.is_none()) {
            (has_more, page) = shard_calls.call(move |shard| (page.scan_slots(shard, from), page))?;
            from = from.saturating_add(SLOTS_PER_CALL);
        }
    }
    let next = page.first_excluded.and(page.clients.keys().next_back()).map(SortKey::cursor);
    Ok(Page { items: page.clients.into_values().collect(), next })
}

pub fn clients(admin: &Admin, query: &Query) -> HttpResult {
    let is_sorted = match query.get("sort") {
        None | Some("backlog") => true,
        Some("none") => false,
        Some(_) => return Err(Reply::failure(400, "sort must be backlog or none")),
    };
    Ok(Reply::json(&page_of_clients(admin, query.get("after"), limit(query)?, is_sorted)?))
}

/// All bridges, sorted by name.
pub fn all_bridges(admin: &Admin) -> Result<Vec<Bridge>, String> {
    let bridge = |view: BridgeView| Bridge {
        name: view.name,
        address: view.address,
        state: view.state.into(),
        last_error: view.last_error,
        backlog_messages: view.backlog_messages,
        backlog_bytes: view.backlog_bytes,
        backlog_age_seconds: view.backlog_age_secs,
        refused_messages: view.refused_messages,
        refused_bytes: view.refused_bytes,
        dropped: view.losses,
        omitted: view.omissions,
        link_bytes: view.link_bytes,
        budget_left_bytes: view.budget_left,
    };
    let mut all = Vec::new();
    for shard_calls in &admin.threads.shards {
        // The age of a backlog on disk may have to be read by the journal writer first.
        if shard_calls.call(Shard::find_backlog_ages)? {
            // If the journal writer is busy, the last known age is shown.
            _ = admin.threads.await_journal(shard_calls, Duration::from_secs(1));
        }
        all.extend(shard_calls.call(|shard| shard.bridge_views())?.into_iter().map(bridge));
    }
    all.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(all)
}

pub fn bridges(admin: &Admin, query: &Query) -> HttpResult {
    let (limit, mut items) = (limit(query)?, all_bridges(admin)?);
    items.retain(|bridge| Some(bridge.name.as_str()) > query.get("after"));
    let next = items.get(limit).map(|_| items[limit - 1].name.clone());
    items.truncate(limit);
    Ok(Reply::json(&Page { items, next }))
}

/// Runs `work` on the shard that has the bridge named by the `bridge` parameter.
pub fn on_bridge<T: Send + 'static>(
    admin: &Admin,
    query: &Query,
    work: impl Fn(&mut Shard, &str) -> Result<T, ClientCommandError> + Copy + Send + 'static,
) -> HttpResult<T> {
    let name = query.get("bridge").ok_or_else(|| Reply::failure(400, "this request needs bridge=NAME"))?;
    for shard_calls in &admin.threads.shards {
        let own = name.to_owned();
        if let Ok(result) = shard_calls.call(move |shard| work(shard, &own))? {
            return Ok(result);
        }
    }
    Err(Reply::failure(404, format!("there is no bridge {}", sanitize(name))))
}

/// Lists a bridge's refused messages: first those that are only in memory, and then those on disk. The cursor is `m` or
/// `d`, followed by a position in memory or on disk.
pub fn refused(admin: &Admin, query: &Query) -> HttpResult {
    let limit = limit(query)?;
    let parse = |text: &str| text.parse::<u64>().map_err(|_| bad_cursor());
    let (in_memory_after, on_disk_after) = match query.get("after").map(|text| text.split_at_checked(1)) {
        None => (None, 0),
        Some(Some(("m", position))) => (Some(parse(position)?), 0),
        Some(Some(("d", position))) => (Some(u64::MAX), parse(position)?),
        Some(_) => return Err(bad_cursor()),
    };
    let (mut found, key) =
        on_bridge(admin, query, move |shard, name| shard.list_refused(name, in_memory_after, limit))?;
    let mut place = 'm';
    // A key of 0 means that the journal has no refused messages for this bridge.
    if found.is_empty()
        && key != 0
        && let Some(journal_writer) = admin.threads.journal.get()
    {
        let now = admin.threads.now();
        let read = journal_writer.call(move |journal_writer| journal_writer.list_refused(key, on_disk_after, now))?;
        (found, place) = (read.map_err(|error| format!("cannot read the store: {error}"))?, 'd');
        found.truncate(limit);
    }
    let next = found.last().map(|last| format!("{place}{}", last.position));
    let items = found.into_iter().map(|view| Refused {
        topic: view.topic,
        qos: view.qos,
        payload_bytes: view.payload_bytes,
        age_seconds: view.age_secs,
    });
    Ok(Reply::json(&Page { items: items.collect(), next }))
}

/// Parses a topic filter from a request.
pub fn filter(text: &str) -> HttpResult<TopicFilter<'_>> {
    TopicFilter::parse(text.as_bytes()).map_err(|error| Reply::failure(400, format!("the filter is invalid: {error}")))
}

pub fn retained(admin: &Admin, query: &Query) -> HttpResult {
    let (limit, filter, threads) = (limit(query)?, filter(query.get("filter").unwrap_or("#"))?, &admin.threads);
    let (mut items, mut bytes) = (Vec::<Retained>::new(), 0);
    let mut resume_after = Some(query.get("after").unwrap_or_default().as_bytes().to_vec());
    while let Some(from) = resume_after {
        let found;
        (found, resume_after) = threads.broker.retained_after(filter, &from, threads.now());
        for RetainedView { topic, qos, payload_bytes, age_secs } in found {
            if items.len() == limit || bytes > MAX_NAME_BYTES {
                return Ok(Reply::json(&Page { next: items.last().map(|last| last.topic.clone()), items }));
            }
            bytes += topic.len();
            items.push(Retained { topic, qos, payload_bytes, age_seconds: age_secs });
        }
    }
    Ok(Reply::json(&Page { items, next: None }))
}
