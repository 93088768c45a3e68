//! A rule's `keys`. Each becomes a rule of its own, right before it.

use std::sync::Arc;

use ipnet::IpNet;
use serde_json::json;
use sluis_core::{maps::roots::MAX_RULES, packet::field::Field};
use toml::Value as Toml;

use super::{
    description::CustomKey,
    kinds::{Kind, RATE},
    limit::check_unit,
    lists::parse_prefix,
    matching::parse_number,
    value::{Table, Value},
};
use crate::{
    interface::STANDARD_FRAME_BYTES,
    policy::{
        Rule, Treatment,
        limit::{KeyPart, Limit, Per},
        matching::{AddressSet, Family, Match, address_value, value_address},
        ranges::Ranges,
        throttle::WHOLE,
    },
    problem::Problem,
    units::scale,
};

pub const KEYS: CustomKey<Rule> = CustomKey {
    name: "keys",
    help: "Keys with a rate of their own.",
    required: None,
    schema: || json!({"type": "object", "additionalProperties": RATE.schema()}),
    show: show_entry,
};

/// Some of a rule's keys.
struct Named {
    label: String,
    matcher: Match,
    /// There are 2 to the power of this.
    count_log2: u32,
}

/// The narrowest first.
pub fn read_keys(table: &Table, rule: &Rule) -> Option<Vec<Rule>> {
    let keys = KEYS.value(table)?.open_table(r#"a table such as { "192.0.2.7" = "50mbit" }"#)?;
    let limit = rule.limit()?;
    let refuse = |reason, fix| table.forbid(&[KEYS.name], reason, fix);
    let Some((per, field)) = limit.per.as_ref().and_then(|per| Some((per, named_field(per)?))) else {
        refuse(
            "needs `per` to be one of src, dst, vlan, inner-vlan or mark",
            "write a rule of its own for that traffic, ahead of this one",
        );
        return None;
    };
    if rule.share.parent.is_some() {
        refuse("would share the rule's guarantee unevenly", "write a rule of its own in the group, ahead of this one");
    }
    if keys.entries.len() >= MAX_RULES {
        refuse("has too many: each counts as a rule", "give them a plan, as subscribers");
        return None;
    }
    let (usual_cir, mut rules) = (limit.cir, Vec::<(u32, Rule)>::new());
    for value in keys.values() {
        let (named, limit) = match name(value.key, field, per, &rule.matcher) {
            _ if value.toml.is_table() => {
                value.reject_key(
                    "TOML reads these dots as tables",
                    r#"put the address in quotes: "192.0.2.7" = "50mbit""#,
                );
                continue;
            }
            Ok(named) => (named, own_limit(&value, limit)),
            Err(Problem { cause, fix }) => {
                value.reject_key(cause, fix);
                continue;
            }
        };
        let (name, Some(mut limit)) = (format!("{}/{}", rule.name, named.label), limit) else { continue };
        if rules.iter().any(|(_, earlier)| earlier.name == name) {
            value.reject_key(format!("the key {} is named twice", named.label), "keep one of the two");
        }
        // With room to spare, but no more than the rule has.
        let slots = 2u32.saturating_pow(named.count_log2 + 2).min(per.slots());
        limit.per = Some(Per { max_flows: (slots < per.slots()).then_some(slots).or(per.max_flows), ..per.clone() });
        let mut controls = rule.controls.clone();
        if let Some(above) = controls.ban.as_mut().and_then(|ban| ban.above.as_mut()) {
            above.tokens_per_s = scale(above.tokens_per_s, limit.cir.tokens_per_s, usual_cir.tokens_per_s);
        }
        let (treatment, key_of) = (Treatment::Limit(limit), Some(rule.name.clone()));
        rules.push((
            named.count_log2,
            Rule { name, matcher: named.matcher, treatment, key_of, controls, ..rule.clone() },
        ));
    }
    rules.sort_by_key(|(count_log2, _)| *count_log2);
    Some(rules.into_iter().map(|(_, rule)| rule).collect())
}

/// The entry of `keys` that `rule` was made from, if it was.
fn show_entry(rule: &Rule) -> Option<Toml> {
    let label = rule.name.strip_prefix(rule.key_of.as_ref()?)?.strip_prefix('/')?;
    Some(Toml::Table(toml::Table::from_iter([(label.to_owned(), RATE.show(&rule.limit()?.cir))])))
}

fn named_field(per: &Per) -> Option<Field> {
    Some(match per.parts[..] {
        [KeyPart::Src] => Field::Src,
        [KeyPart::Dst] => Field::Dst,
        [KeyPart::Vlan] => Field::Vlan,
        [KeyPart::InnerVlan] => Field::InnerVlan,
        [KeyPart::Mark] => Field::Mark,
        _ => return None,
    })
}

/// Its other rates and its bursts keep their proportion to CIR.
fn own_limit(value: &Value, limit: &Limit) -> Option<Limit> {
    let cir = RATE.read(value)?;
    check_unit(value, cir.unit, Some(limit.cir))?;
    let mut own = limit.clone();
    own.scale(scale(cir.tokens_per_s, WHOLE, limit.cir.tokens_per_s), STANDARD_FRAME_BYTES);
    Some(Limit { cir, ..own })
}

fn name(text: &str, field: Field, per: &Per, rule: &Match) -> Result<Named, Problem> {
    let outside =
        || Problem::new(format!("the rule's `match` never takes {text}"), "remove this key, or widen the match");
    let mut matcher = rule.clone();
    if !matches!(field, Field::Src | Field::Dst) {
        let number = Some(parse_number(field, text)?)
            .filter(|&number| rule.numbers(field).is_none_or(|all| all.contains(number)))
            .ok_or_else(outside)?;
        *match field {
            Field::Vlan => &mut matcher.vlan,
            Field::InnerVlan => &mut matcher.inner_vlan,
            _ => &mut matcher.mark,
        } = Some(Ranges::single(number));
        return Ok(Named { label: number.to_string(), matcher, count_log2: 0 });
    }
    let prefix = parse_prefix(text)?;
    let family = Family::of(prefix.addr());
    let key_length = [per.ipv4_prefix, per.ipv6_prefix][family as usize];
    // An address stands for the key that holds it.
    let prefix = IpNet::new(prefix.addr(), prefix.prefix_len().min(key_length)).map_or(prefix, |wider| wider.trunc());
    let (first, last) = (address_value(prefix.network()), address_value(prefix.broadcast()));
    let everything = Ranges::from_iter([(0, u128::MAX)]);
    let accepted =
        rule.sets(field, family).chain((!rule.names(field)).then_some(&everything)).flat_map(Ranges::as_slice);
    let common = accepted.map(|&(start, end)| (start.max(first), end.min(last))).filter(|(start, end)| start <= end);
    let common: Vec<_> = common.map(|(start, end)| (value_address(start), value_address(end))).collect();
    *if field == Field::Src { &mut matcher.src } else { &mut matcher.dst } =
        Some(vec![Arc::new(AddressSet::new(None, &common))]);
    // A list may hold it tomorrow.
    let uses_list = rule.addresses(field).into_iter().flatten().any(|set| set.list_name.is_some());
    (uses_list || matcher.accepts_family(family)).then_some(()).ok_or_else(outside)?;
    let label = if first == last { prefix.addr().to_string() } else { prefix.to_string() };
    Ok(Named { label, matcher, count_log2: (key_length - prefix.prefix_len()).into() })
}
