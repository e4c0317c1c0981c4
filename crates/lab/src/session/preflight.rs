//! Everything that can be found wrong before any load is sent.

use std::collections::hash_map::{Entry, HashMap};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::agents::{self, Fleet};
use crate::broker::{self, Launch, Place, Running, consent};
use crate::load::{Layout, Share};
use crate::net::{Endpoint, Secret};
use crate::scenario::{Cell, Plan, Scenario};
use crate::units::{plural, show, show_bytes};
use crate::watch::Host;
use crate::{interrupt, trial};

/// For threads' pollers, links' listeners, the probe, and files.
const SPARE_FILES: usize = 32;

/// Returns how many files may be open. A broker that the lab starts inherits the limit.
pub fn raise_file_limit() -> Result<u64> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard))
}

fn local_ports() -> Option<usize> {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut ends = range.split_whitespace().map(str::parse::<usize>);
    let (low, high) = (ends.next()?.ok()?, ends.next()?.ok()?);
    (high + 1).checked_sub(low)
}

pub fn check_machine(cell: &Cell, plan: &Plan, most_files: u64) -> Result<()> {
    check_clients(plan, plan.clients(), most_files)?;
    check_memory(Layout::new(plan, &cell.broker.prefix, "000000")?.bytes() as u64)
}

/// For an agent.
pub fn check_room(plan: &Plan, layout: &Layout, share: Share<'_>) -> Result<()> {
    check_clients(plan, share.clients(), raise_file_limit()?)?;
    check_memory(share.bytes(layout) as u64)
}

fn check_clients(plan: &Plan, own: usize, most_files: u64) -> Result<()> {
    let (clients, threads) =
        (plural(own, "client"), plan.threads.or(std::thread::available_parallelism().ok().map(usize::from)));
    let linked: usize = plan.groups().filter(|group| group.link.is_some()).map(|group| group.clients).sum();
    let files = own + 2 * linked + 2 * threads.unwrap_or(1) + 4 * plan.links.len() + SPARE_FILES;
    let (needed, most) = (show(files as f64), show(most_files as f64));
    ensure!(
        files as u64 <= most_files,
        "too few file descriptors: {needed} are needed for {clients}, and the limit is {most}; raise `ulimit -n`"
    );
    if let Some(ports) = local_ports().filter(|ports| own > *ports) {
        bail!(
            "too few local ports: {clients} need one each, and net.ipv4.ip_local_port_range has {}",
            show(ports as f64)
        );
    }
    Ok(())
}

fn check_memory(bytes: u64) -> Result<()> {
    if let Some(host) = Host::read().filter(|host| bytes > host.available_bytes) {
        let (needed, free) = (show_bytes(bytes as f64), show_bytes(host.available_bytes as f64));
        bail!("too little memory: the lab may need {needed} for these clients and sizes, and {free} is free");
    }
    Ok(())
}

/// The first address that lets the lab in. Of several failures, one that says more than "refused" is reported.
pub fn reach(endpoints: &[Endpoint], version: weir_codec::Version) -> Result<Endpoint> {
    let mut errors = Vec::new();
    for endpoint in endpoints {
        match trial::greet(endpoint, version) {
            Ok(()) => return Ok(endpoint.clone()),
            Err(error) => errors.push(error),
        }
    }
    let most_telling = errors.into_iter().max_by_key(|error| !error.to_string().contains("nothing listens"));
    Err(most_telling.context("the host has no address")?)
}

/// Tells one way to a broker from another.
type Key = (String, Option<String>);

fn key(cell: &Cell) -> Key {
    let password = cell.broker.credentials.password.as_ref().map(Secret::reveal).map(str::to_owned);
    (format!("{:?} {:?}", cell.broker, trial::version_of(&cell.plan)), password)
}

/// Contacts no broker, and returns the addresses of those that run already.
pub fn allow(scenario: &Scenario, is_owner: bool, has_agents: bool) -> Result<HashMap<Key, Vec<Vec<Endpoint>>>> {
    let (most_files, mut addresses) = (raise_file_limit()?, HashMap::new());
    for cell in &scenario.cells {
        interrupt::check()?;
        let plan = cell.heaviest_plan();
        match &cell.broker.place {
            Place::Spawned(Launch::Program(program)) => drop(broker::find(program)?),
            Place::Spawned(Launch::Command(_)) => {}
            Place::Remote(remote) => {
                cell.need_of_spawn().map_or(Ok(()), |need| Err(anyhow::anyhow!("{}: {need}", remote.url)))?;
                if let Entry::Vacant(unknown) = addresses.entry(key(cell)) {
                    unknown.insert(cell.broker.endpoints(remote)?);
                }
                for endpoint in addresses[&key(cell)].iter().flatten().filter(|_| !is_owner) {
                    if let Some(why) = consent::objection(endpoint.address.ip(), &cell.broker.prefix, &plan) {
                        return Err(consent::refusal(&endpoint.url, &why));
                    }
                }
            }
        }
        // Each agent checks its own machine.
        if has_agents {
            Layout::new(&plan, &cell.broker.prefix, "000000").map(drop)?
        } else {
            check_machine(cell, &plan, most_files)?
        }
    }
    Ok(addresses)
}

#[derive(Clone, Copy)]
pub struct Leave {
    pub is_owner: bool,
    /// A broker that cannot be reached then has invalid trials, so long as another can.
    pub may_go_on_without_one: bool,
}

/// Returns where each cell's broker is, if it runs already. No broker is contacted unless all cells are allowed.
pub fn check(scenario: &Scenario, leave: Leave, fleet: Option<&Fleet>) -> Result<Vec<Vec<Endpoint>>> {
    fleet.map_or(Ok(()), |_| agents::refuse_unfit(scenario))?;
    let addresses = allow(scenario, leave.is_owner, fleet.is_some())?;
    let nodes = find_nodes(scenario, &addresses, leave.may_go_on_without_one)?;
    fleet.map_or(Ok(()), |fleet| agents::check(fleet, scenario)).map(|()| nodes)
}

fn find_nodes(
    scenario: &Scenario,
    addresses: &HashMap<Key, Vec<Vec<Endpoint>>>,
    may_go_on_without_one: bool,
) -> Result<Vec<Vec<Endpoint>>> {
    let (mut reached, mut nodes, mut failures) = (HashMap::new(), Vec::new(), Vec::new());
    for cell in &scenario.cells {
        if let Place::Remote(remote) = &cell.broker.place
            && !reached.contains_key(&key(cell))
        {
            let own = &addresses[&key(cell)];
            let found = remote.urls().zip(own).map(|(url, endpoints)| {
                reach(endpoints, trial::version_of(&cell.plan)).with_context(|| format!("cannot connect to {url}"))
            });
            let found = match found.collect::<Result<Vec<_>>>() {
                Ok(found) => trial::watcher(cell, &Running::at(found[0].clone()))?.read().map(|_| found)?,
                Err(error) => {
                    failures.push(error);
                    let firsts: Option<_> = own.iter().map(|endpoints| endpoints.first().cloned()).collect();
                    firsts.filter(|_| may_go_on_without_one).ok_or_else(|| failures.remove(0))?
                }
            };
            reached.insert(key(cell), found);
        }
        nodes.push(reached.get(&key(cell)).cloned().unwrap_or_default());
    }
    let has_none = failures.len() == reached.len() && nodes.iter().all(|own| !own.is_empty());
    failures.into_iter().next().filter(|_| has_none).map_or(Ok(nodes), Err)
}
