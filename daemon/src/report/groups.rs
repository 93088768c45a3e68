//! The trees of groups, with what each child borrows.

use std::fmt::{self, Formatter};

use sluis_core::packet::Direction;

use super::describe_controls;
use crate::{
    api::{
        self,
        status::{GroupReport, Report, RuleReport, ShareReport},
    },
    interface::STANDARD_FRAME_BYTES,
    policy::{
        Entry, Group, Policy,
        hierarchy::{Hierarchy, Node},
        names,
    },
    units::{
        Rate,
        print::{self, printable},
    },
};

#[derive(Clone, Copy)]
pub enum TreeRow<'r> {
    Group(&'r GroupReport),
    Rule(&'r RuleReport),
}

impl ShareReport {
    pub fn new(child: Entry, node: &Node) -> Option<Self> {
        Some(Self { parent: child.parent()?.to_owned(), ceil_bps: node.ceil_bps, priority: node.priority })
    }
}

impl GroupReport {
    pub fn all(policy: &Policy, hierarchy: &Hierarchy) -> Vec<Self> {
        let first_class_node = policy.entry_count();
        let second_budgets =
            &policy.groups[policy.groups.partition_point(|group| group.direction == Direction::Egress)..];
        let report = |(group, node): (&Group, &Node)| {
            let classes = node.children.iter().filter(|&&child| child >= first_class_node);
            Self {
                name: group.name.clone(),
                direction: second_budgets
                    .iter()
                    .any(|other| other.name == group.name)
                    .then_some(group.direction.into()),
                cir_bps: group.limit.cir.tokens_per_s,
                bc_bits: node.bursts(&group.limit, STANDARD_FRAME_BYTES).1,
                subscribers: classes.map(|&class| hierarchy.nodes[class].subscriber_count).sum(),
                share: ShareReport::new(Entry::Group(group), node),
                controls: describe_controls(Entry::Group(group)),
                load: None,
            }
        };
        policy.groups.iter().zip(&hierarchy.nodes[first_class_node - policy.groups.len()..]).map(report).collect()
    }

    /// With its direction, if it has one.
    pub fn label(&self) -> String {
        self.direction.map_or(self.name.clone(), |direction| {
            format!("{} {}", self.name, names::of(names::WAYS, direction.into()))
        })
    }

    fn holds(&self, share: &Option<ShareReport>, direction: Option<api::Direction>) -> bool {
        share.as_ref().is_some_and(|share| share.parent == self.name)
            && (self.direction.is_none() || self.direction == direction)
    }
}

impl Report {
    /// Each group, followed by its children; each with the lines that lead to it.
    pub fn tree(&self) -> Vec<(String, TreeRow<'_>)> {
        let mut rows = Vec::new();
        for root in self.groups.iter().filter(|group| group.share.is_none()) {
            rows.push((String::new(), TreeRow::Group(root)));
            self.add_children(root, "", &mut rows);
        }
        rows
    }

    fn add_children<'r>(&'r self, parent: &GroupReport, indent: &str, rows: &mut Vec<(String, TreeRow<'r>)>) {
        let rules = self.rules.iter().filter(|rule| parent.holds(&rule.share, Some(rule.direction))).map(TreeRow::Rule);
        let groups = self.groups.iter().filter(|group| parent.holds(&group.share, group.direction)).map(TreeRow::Group);
        let mut children = rules.chain(groups).peekable();
        while let Some(child) = children.next() {
            let (fork, below) = if children.peek().is_some() { ("├ ", "│ ") } else { ("└ ", "  ") };
            rows.push((format!("{indent}{fork}"), child));
            if let TreeRow::Group(group) = child {
                self.add_children(group, &format!("{indent}{below}"), rows);
            }
        }
    }

    pub(super) fn write_tree(&self, out: &mut Formatter) -> fmt::Result {
        let mut rows = vec![["group", "CIR", "ceil", "priority", "passed", "borrowed"].map(str::to_owned)];
        rows.extend(self.tree().into_iter().map(|(lines, branch)| branch.cells(&lines)));
        let is_live = self.groups.iter().any(|group| group.load.is_some());
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..if is_live { 6 } else { 4 }).map(width).collect();
        for row in &rows {
            let figures: String =
                row.iter().zip(&widths).skip(1).map(|(cell, &width)| format!("  {cell:>width$}")).collect();
            writeln!(out, "{}", format!("{:<1$}{figures}", row[0], widths[0]).trim_end())?;
        }
        for group in &self.groups {
            let line =
                |(label, text)| writeln!(out, "{}", printable(&format!("group {}: {label} {text}", group.label())));
            group.controls.iter().try_for_each(line)?;
        }
        writeln!(out)
    }
}

impl TreeRow<'_> {
    fn cells(self, lines: &str) -> [String; 6] {
        let (label, cir_bps, share, rates) = match self {
            Self::Group(group) => {
                let label = match group.subscribers {
                    0 => group.label(),
                    count => format!("{} ({})", group.label(), print::counted(count as usize, "subscriber")),
                };
                (label, Some(group.cir_bps), &group.share, group.load.map(|load| [load.passed_bps, load.borrowed_bps]))
            }
            Self::Rule(rule) => {
                let rates = rule.live.as_ref().map(|live| [live.passed_bps, live.borrowed_bps.unwrap_or(0)]);
                (
                    rule.name.clone(),
                    rule.limit.as_ref().and_then(|limit| limit.total_bps.or(limit.cir_bps)),
                    &rule.share,
                    rates,
                )
            }
        };
        let [cir, ceil] =
            [cir_bps, share.as_ref().map(|share| share.ceil_bps)].map(|bps| bps.map(Rate::bits).map(print::rate));
        let [passed, borrowed] = rates.unwrap_or_default().map(|bps| Some(print::rounded(bps as f64, "bit/s")));
        let priority = share.as_ref().map(|share| share.priority.to_string());
        [Some(printable(&format!("{lines}{label}"))), cir, ceil, priority, passed, borrowed.filter(|_| share.is_some())]
            .map(Option::unwrap_or_default)
    }
}
