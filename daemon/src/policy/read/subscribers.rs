//! `[subscribers]`, and its CSV file as spreadsheets and billing systems save it.

use std::{collections::HashMap, ops::Range, path::Path};

use csv::{Reader, ReaderBuilder, StringRecord};
use ipnet::IpNet;
use sluis_core::{maps::subscriber::MAX_ID_BYTES, meter::Unit};
use smallvec::SmallVec;

use super::{
    description::{Absent, CustomKey, Key, Keys},
    files::MAX_SUBSCRIBERS_BYTES,
    interfaces::INTERFACE_NAMES,
    kinds::{ANY_TEXT, Kind},
    lists::parse_prefix,
    value::{Context, Value},
};
use crate::{
    policy::{
        GroupId, NamePattern, PlanId,
        diagnostics::MAX_SHOWN,
        entries::{Entry, Group, Plan},
        matching::address_value,
        subscribers::{MAX_PREFIXES, MAX_SUBSCRIBERS, Subscriber, Subscribers},
    },
    problem::{Problem, closest},
};

/// Each plan holds what these say.
pub const SUBSCRIBERS_KEYS: Keys<Plan> = Keys(&[&FILE, &INTERFACE]);

pub const FILE: CustomKey<Plan> = CustomKey {
    name: "file",
    help: "A CSV file with the columns id, plan, addresses and perhaps group.",
    required: Some(r#"file = "subscribers.csv""#),
    schema: || ANY_TEXT.schema(),
    // Its rows are compared one by one.
    show: |_| None,
};

pub const INTERFACE: Key<Plan, Vec<NamePattern>> = Key {
    name: "interface",
    help: "The one that faces the subscribers.",
    kind: &INTERFACE_NAMES,
    absent: Absent::Required(r#"the one that faces the subscribers, such as interface = "eth1""#),
    get: |plan| (!plan.interfaces.is_empty()).then(|| plan.interfaces.clone()),
};

/// How far down the header may stand, under titles and blank rows.
const MAX_TITLE_BYTES: usize = 16 << 10;

/// Where the columns are.
struct Header {
    delimiter: u8,
    /// Of the first row under it.
    end: usize,
    width: usize,
    id: usize,
    plan: usize,
    addresses: usize,
    group: Option<usize>,
}

/// The plans and groups that a row may name, each with its number.
struct Names<'p> {
    plans: HashMap<&'p str, u32>,
    groups: HashMap<&'p str, u32>,
    /// By plan: whether it has a bit rate in both directions, as a share of a group needs.
    fits_group: Vec<bool>,
}

pub fn read_subscribers(file: &Value, folder: &Path, plans: &[Plan], groups: &[Group]) -> Option<Subscribers> {
    let context = file.parsed(|name| file.context.open(&folder.join(name), MAX_SUBSCRIBERS_BYTES))?;
    let source = &context.source;
    let Some(header) = find_header(&source.text) else {
        let fix = "start it with a line such as id,plan,addresses";
        context
            .report(0..0, Problem::new("no row of this file names the columns id, plan and addresses, each once", fix));
        return None;
    };
    let counts_bits = |of_direction: Entry| of_direction.limit().is_some_and(|limit| limit.cir.unit == Unit::Bits);
    let names = Names {
        plans: plans.iter().map(|plan| plan.name.as_str()).zip(0..).collect(),
        groups: groups.iter().map(|group| group.name.as_str()).zip(0..).collect(),
        fits_group: plans.iter().map(|plan| plan.entries().into_iter().all(counts_bits)).collect(),
    };
    let mut rows = read_rows(&context, &header, &names)?;
    rows.sort_unstable_by(|(one, one_start), (other, other_start)| (&one.id, one_start).cmp(&(&other.id, other_start)));
    let (list, starts): (Vec<Subscriber>, Vec<u32>) = rows.into_iter().unzip();
    let numbered =
        list.iter().zip(0..).flat_map(|(one, number)| one.addresses.iter().map(move |&prefix| (prefix, number)));
    let mut prefixes: Vec<(IpNet, u32)> = numbered.collect();
    // The order of `IpNet` itself, but far quicker to compare.
    prefixes
        .sort_by_cached_key(|(prefix, _)| (prefix.addr().is_ipv6(), address_value(prefix.addr()), prefix.prefix_len()));

    let row = |number: u32| first_line(&source.text, starts[number as usize] as usize);
    let same_ids = (1..list.len() as u32).filter(|&next| list[next as usize - 1].id == list[next as usize].id);
    let same_ids = same_ids.map(|next| (format!("the id {:?}", list[next as usize].id), [next - 1, next]));
    let same_prefixes = prefixes.windows(2).filter(|pair| pair[0].0 == pair[1].0);
    let same_prefixes = same_prefixes.map(|pair| (format!("the address {}", pair[0].0), [pair[0].1, pair[1].1]));
    for (what, mut numbers) in same_ids.chain(same_prefixes).take(MAX_SHOWN + 1) {
        numbers.sort_by_key(|&number| starts[number as usize]);
        let cause = format!("{what} also stands on line {}", context.place(row(numbers[0])).line());
        context.report(
            row(numbers[1]),
            Problem::new(cause, "give each subscriber one row, and each address one subscriber"),
        );
    }
    Some(Subscribers::new(list, prefixes))
}

fn reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes())
}

/// The first row that names the columns, with whichever delimiter makes it do so.
fn find_header(text: &str) -> Option<Header> {
    let mut lines = text[..text.floor_char_boundary(MAX_TITLE_BYTES)].split_inclusive(['\n', '\r']);
    lines.find_map(|line| {
        let end = line.as_ptr().addr() - text.as_ptr().addr() + line.len();
        b",;\t|".iter().find_map(|&delimiter| {
            let record = reader(line, delimiter).into_records().next()?.ok()?;
            let column = |names: &[&str]| {
                let is_named =
                    |position: &usize| names.iter().any(|name| cell(&record, *position).eq_ignore_ascii_case(name));
                (0..record.len()).filter(is_named).collect::<Vec<_>>()
            };
            let (&[id], &[plan], &[addresses], group @ ([] | [_])) =
                (&column(&["id"])[..], &column(&["plan"])[..], &column(&["addresses"])[..], &column(&["group"])[..])
            else {
                return None;
            };
            Some(Header {
                delimiter,
                end,
                width: filled_width(&record),
                id,
                plan,
                addresses,
                group: group.first().copied(),
            })
        })
    })
}

/// Without blanks, and without the quotes that stay when a blank stands before them.
fn cell(record: &StringRecord, position: usize) -> &str {
    let text = record.get(position).unwrap_or("").trim();
    text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).map_or(text, str::trim)
}

/// Tools that take a column for numbers write 1001 as 1001.0.
fn without_point(id: &str) -> &str {
    id.strip_suffix(".0").filter(|digits| digits.parse::<u64>().is_ok()).unwrap_or(id)
}

fn filled_width(record: &StringRecord) -> usize {
    (0..record.len()).rposition(|position| !cell(record, position).is_empty()).map_or(0, |last| last + 1)
}

/// The first line from `start` on that is not empty.
fn first_line(text: &str, start: usize) -> Range<usize> {
    let rest = text[start..].trim_start_matches(['\n', '\r']);
    let start = text.len() - rest.len();
    start..start + rest.find(['\n', '\r']).unwrap_or(rest.len())
}

/// Each with where it starts in the file.
fn read_rows(context: &Context, header: &Header, names: &Names) -> Option<Vec<(Subscriber, u32)>> {
    let text = &context.source.text;
    let (mut reader, mut record) = (reader(&text[header.end..], header.delimiter), StringRecord::new());
    let (mut rows, mut prefix_count, mut error_count) = (Vec::new(), 0, 0);
    let mut start = header.end;
    while error_count <= MAX_SHOWN && reader.read_record(&mut record).unwrap_or(false) {
        let whole = start..header.end + reader.position().byte() as usize;
        start = whole.end;
        match read_row(&record, &text[whole.clone()], header, names) {
            Ok(None) => {}
            Ok(Some(subscriber)) => {
                prefix_count += subscriber.addresses.len();
                rows.push((subscriber, whole.start as u32));
            }
            Err((culprit, problem)) => {
                let line = first_line(text, whole.start);
                let found = text[line.clone()].rfind(culprit).filter(|_| !culprit.is_empty()).map(|at| line.start + at);
                context.report(found.map_or(line, |at| at..at + culprit.len()), problem);
                error_count += 1;
            }
        }
        if rows.len() > MAX_SUBSCRIBERS || prefix_count > MAX_PREFIXES {
            let cause = format!("a policy holds at most {MAX_SUBSCRIBERS} subscribers with {MAX_PREFIXES} addresses");
            context.report(first_line(text, whole.start), Problem::new(cause, "split them over several machines"));
            return None;
        }
    }
    Some(rows)
}

/// `None` for a blank row or a comment. An error comes with the text at fault.
fn read_row<'r>(
    record: &'r StringRecord,
    raw: &str,
    header: &Header,
    names: &Names,
) -> Result<Option<Subscriber>, (&'r str, Problem)> {
    let refuse = |culprit, cause: String, fix: &str| Err((culprit, Problem::new(cause, fix)));
    let (filled, id) = (filled_width(record), without_point(cell(record, header.id)));
    let is_ragged = record.len() < header.width || filled > header.width;
    if filled == 0 || (cell(record, 0).starts_with('#') && (is_ragged || filled == 1)) {
        return Ok(None);
    }
    if raw.contains('"') && record.as_slice().contains(['\n', '\r']) && raw.matches('"').count() % 2 == 1 {
        return refuse(
            "\"",
            "this quote is never closed, and swallows the rows below".to_owned(),
            "close it, or remove it",
        );
    }
    if is_ragged {
        let cause = format!("this row has {} fields, but the header has {}", record.len(), header.width);
        return refuse("", cause, "check that the file is whole, and put a field that holds the delimiter in quotes");
    }
    if !(1..=MAX_ID_BYTES).contains(&id.len()) || id.contains(char::is_control) {
        return refuse(id, format!("{id:?} cannot be an id"), &format!("write 1 to {MAX_ID_BYTES} bytes of text"));
    }
    let plan = look_up("plan", cell(record, header.plan), &names.plans)?;
    let group = header.group.map(|column| cell(record, column)).filter(|name| !name.is_empty());
    if let Some(group) = group.filter(|_| !names.fits_group[plan as usize]) {
        let fix = "give the plan `down` and `up` in bits a second, or leave the group out";
        return refuse(
            group,
            format!(
                "a group is shared by plan in each direction, and plan {:?} lacks a bit rate in one",
                cell(record, header.plan)
            ),
            fix,
        );
    }
    let group = group.map(|name| look_up("group", name, &names.groups)).transpose()?;

    let words = cell(record, header.addresses).split(|c: char| c.is_whitespace() || ",;|".contains(c));
    let parsed =
        words.filter(|word| !word.is_empty()).map(|word| parse_held_prefix(word).map_err(|problem| (word, problem)));
    let mut addresses = parsed.collect::<Result<SmallVec<_>, _>>()?;
    if addresses.is_empty() {
        return refuse("", format!("subscriber {id:?} has no address"), "add one, or remove the row");
    }
    addresses.sort_unstable();
    addresses.dedup();
    Ok(Some(Subscriber { id: id.into(), plan: PlanId(plan), group: group.map(GroupId), addresses }))
}

/// An IPv4 address with its netmask may mean the one or the other, and someone is billed for it.
fn parse_held_prefix(text: &str) -> Result<IpNet, Problem> {
    match text.parse() {
        Ok(IpNet::V4(typed)) if typed != typed.trunc() => Err(Problem::new(
            format!("{text:?} could mean one address or its whole network"),
            format!("write {} or {}", typed.addr(), typed.trunc()),
        )),
        _ => parse_prefix(text),
    }
}

fn look_up<'r>(noun: &str, name: &'r str, known: &HashMap<&str, u32>) -> Result<u32, (&'r str, Problem)> {
    let in_other_case = || {
        let mut alike = known.iter().filter(|(other, _)| other.to_lowercase() == name.to_lowercase());
        alike.next().filter(|_| alike.next().is_none()).map(|(_, number)| number)
    };
    known.get(name).or_else(in_other_case).copied().ok_or_else(|| {
        let fix = closest(name, known.keys().copied())
            .map_or(format!("add that {noun} to the policy"), |similar| format!("did you mean {similar:?}?"));
        (name, Problem::new(format!("there is no {noun} {name:?}"), fix))
    })
}
