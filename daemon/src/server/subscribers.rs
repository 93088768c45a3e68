//! Reads the subscribers' accounts.

use std::thread;

use anyhow::Result;
use sluis_core::{
    maps::subscriber::Account,
    meter::{Unit, clock::NS_PER_S},
    packet::Direction,
};

use super::flows::{Heaviest, MEASURING_TIME};
use crate::{
    api::{
        counters::{Balance, Usage},
        flows::{FlowReport, FlowsReport, Level},
        status::LimitReport,
        subscribers::{DirectionReport, Identity, Statement, StatementRow, SubscriberReport},
    },
    dataplane::{Snapshot, accounts::Accounts},
    policy::{Entry, PlanId},
    problem::Problem,
    store::{Store, accounts::AccountRecord},
    sys::system::now_ns,
    units::scale,
};

/// Also of those who have left the policy.
pub fn statement(running: &Snapshot) -> Result<Statement> {
    let subscribers = &running.policy.subscribers;
    let plan_of =
        |id: &str| Some(running.policy.plan_name(&subscribers.list[subscribers.by_id(id)? as usize]).to_owned());
    Ok(Statement::new(running.accounts.totals()?, plan_of))
}

/// For when no daemon runs: from what is saved and what is still pinned. `None` if there is nothing.
pub fn saved_statement(store: &Store) -> Result<Option<Statement>> {
    let totals = Accounts::pinned(store)?.totals()?;
    Ok((!totals.is_empty()).then(|| Statement::new(totals, |_| None)))
}

/// `who` is an id or an address.
pub fn report(running: &Snapshot, who: &str) -> Result<SubscriberReport> {
    let number = running.policy.subscribers.find(who);
    let id = number.map_or(who, |number| &running.policy.subscribers.list[number as usize].id);
    let live = || number.map(|number| Balance::from(account(running, number))).unwrap_or_default();
    let (start_ns, earlier) = (now_ns(), live());
    thread::sleep(MEASURING_TIME);
    let (elapsed_ns, later) = (now_ns() - start_ns, live());
    let total = running
        .accounts
        .total_of(id, number.map(|number| running.account_indexes[number as usize]))?
        .ok_or_else(|| {
            let fix = if running.account_indexes.is_empty() {
                "plain `sluis status` shows the rules, and `sluis flows RULE` their keys"
            } else {
                "`sluis subscribers` lists them"
            };
            Problem::new(format!("no subscriber has the id or the address {who:?}"), fix)
        })?;

    let of_direction = |direction: Direction| {
        let [usage, earlier, later] = [total.balance, earlier, later]
            .map(|both| if direction == Direction::Egress { both.down } else { both.up });
        let per_second = |count: fn(&Usage) -> u64| scale(count(&later) - count(&earlier), NS_PER_S, elapsed_ns);
        let plan = number.map(|number| Entry::Plan(running.policy.plan(running.policy.plan_of(number)), direction));
        let limit =
            plan.and_then(|plan| Some(LimitReport::new(plan.limit()?, plan.full_frame_bytes(&running.interfaces))));
        let passed_bps = 8 * per_second(|usage| usage.passed.bytes);
        DirectionReport {
            level: number.filter(|_| limit.is_some()).map(|number| level(running, number, direction)),
            limit,
            usage,
            offered_bps: passed_bps + 8 * per_second(|usage| usage.dropped.bytes),
            passed_bps,
            dropped_pps: per_second(|usage| usage.dropped.packets),
        }
    };
    let identity = match number {
        Some(number) => Identity::of(&running.policy, &running.policy.subscribers.list[number as usize]),
        None => Identity { id: who.to_owned(), ..Identity::default() },
    };
    let is_overridden = number.is_some_and(|number| running.policy.own_plans.contains_key(&number));
    Ok(SubscriberReport {
        identity,
        is_overridden,
        down: of_direction(Direction::Egress),
        up: of_direction(Direction::Ingress),
    })
}

/// `None` if there is no such plan.
pub fn heaviest(running: &Snapshot, plan_name: &str, direction: Direction, count: usize) -> Option<FlowsReport> {
    let plan = PlanId(running.policy.plans.iter().position(|plan| plan.name == plan_name)? as u32);
    let members: Vec<_> =
        (0..running.account_indexes.len() as u32).filter(|&number| running.policy.plan_of(number) == plan).collect();
    let offered_bytes = |number: u32| {
        let Usage { passed, dropped } = Usage::from(&account(running, number).directions[direction as usize]);
        Some(passed.bytes + dropped.bytes)
    };
    let heaviest = Heaviest::measure(members.iter().copied(), offered_bytes, count);
    let flow = |&(number, per_second, bytes): &(u32, u64, u64)| {
        let key = running.policy.subscribers.list[number as usize].id.to_string();
        FlowReport::new(key, Unit::Bits, (per_second, bytes), level(running, number, direction))
    };
    let flows = heaviest.ranking.iter().map(flow).collect();
    Some(FlowsReport { rule: plan_name.to_owned(), shared: None, keys: Some(heaviest.key_count), flows })
}

fn level(running: &Snapshot, subscriber: u32, direction: Direction) -> Level {
    let plan = &running.rules[running.policy.index_of_plan(running.policy.plan_of(subscriber), direction)];
    let (of_direction, supply) =
        (&account(running, subscriber).directions[direction as usize], plan.profiles.committed.at(now_ns()));
    let tokens = if of_direction.clock_epoch.get() == plan.clock_epoch {
        supply.level(of_direction.state.committed())
    } else {
        supply.burst()
    };
    Level::new(plan.unit, tokens, supply.burst())
}

fn account(running: &Snapshot, subscriber: u32) -> &Account {
    running.accounts.account(running.account_indexes[subscriber as usize])
}

impl Statement {
    /// Of those with no plan, it lists the ones that have counted anything.
    fn new(totals: Vec<AccountRecord>, plan_of: impl Fn(&str) -> Option<String>) -> Self {
        let row = |entry: AccountRecord| StatementRow {
            plan: plan_of(&entry.id),
            since: entry.since(),
            balance: entry.balance,
            id: entry.id,
        };
        let is_of_use = |row: &StatementRow| row.plan.is_some() || row.balance != Balance::default();
        Self { subscribers: totals.into_iter().map(row).filter(is_of_use).collect() }
    }
}
