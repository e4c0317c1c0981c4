//! Takes a trial's sessions and retained messages off a broker that goes on running.

use anyhow::{Result, ensure};

use crate::clock::{Clock, SECOND};
use crate::load::{Layout, client_id};
use crate::net::{Endpoint, Solo};
use crate::results::distinct;
use crate::scenario::Plan;

const WITHIN_SECS: u64 = 60;

pub fn up(nodes: &[Endpoint], plan: &Plan, layout: &Layout, run: &str) -> Result<()> {
    let clock = Clock::start();
    let check_time = || {
        ensure!(clock.now() < WITHIN_SECS * SECOND, "removing them took over {WITHIN_SECS} s");
        Ok(())
    };
    let mut members = layout.publishers.iter().chain(&layout.subscribers);
    for (number, group) in plan.groups().enumerate() {
        for member in members.by_ref().take(group.clients).filter(|_| group.persistent) {
            check_time()?;
            Solo::connect(member.node(nodes), group.version, &client_id(run, number, member.index), clock)?
                .disconnect();
        }
    }
    let retainers = layout.publishers.iter().filter(|member| plan.publishers[member.group].retain);
    let topics = distinct(retainers.flat_map(|member| &member.topics).map(|(topic, _)| *topic));
    if !topics.is_empty() {
        let mut solo = Solo::connect(&nodes[0], super::version_of(plan), &format!("lab{run}tidy"), clock)?;
        for some in topics.chunks(500) {
            check_time()?;
            some.iter().try_for_each(|topic| solo.publish(&layout.topics[*topic], &[], true))?;
            solo.settle()?;
        }
        solo.disconnect();
    }
    Ok(())
}
