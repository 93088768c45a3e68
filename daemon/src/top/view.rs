//! What `sluis top` shows: the rules, and for one of them a graph and its heaviest flows.

use std::{
    cmp::Reverse,
    collections::{HashMap, VecDeque},
};

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style, Stylize},
    symbols::Marker,
    text::{Line, Span},
    widgets::{Axis, Block, Borders, Chart, Dataset, GraphType, Paragraph, Row, Table, TableState},
};

use crate::{
    policy::names,
    report::{LiveReport, Report, RuleReport, flows::FlowsReport},
    units::print::{self, printable},
};

const HISTORY_S: usize = 60;
/// From this width on, the graph and the flows stand side by side.
const WIDE_COLUMNS: u16 = 130;
const OFFERED: Color = Color::Yellow;
const PASSED: Color = Color::Cyan;

#[derive(Default)]
pub struct View {
    report: Report,
    /// By rule: the offered and the passed rate in the rule's unit, oldest first.
    history: HashMap<String, VecDeque<[f64; 2]>>,
    selected_name: Option<String>,
    scroll: TableState,
    pub by_rate: bool,
    pub flows: Option<FlowsReport>,
    /// Why the daemon did not answer.
    pub failure: Option<String>,
}

impl View {
    pub fn show(&mut self, report: Report) {
        let mut earlier = std::mem::take(&mut self.history);
        for rule in &report.rules {
            let mut history = earlier.remove(&rule.name).unwrap_or_default();
            history.drain(..history.len().saturating_sub(HISTORY_S));
            history.push_back(rates(rule));
            self.history.insert(rule.name.clone(), history);
        }
        (self.report, self.failure) = (report, None);
    }

    fn rules(&self) -> Vec<&RuleReport> {
        let mut rules: Vec<_> = self.report.rules.iter().collect();
        if self.by_rate {
            rules.sort_by_key(|rule| Reverse(rule.live.as_ref().map(|live| live.offered_bps)));
        }
        rules
    }

    fn position(&self) -> usize {
        self.rules().iter().position(|rule| Some(&rule.name) == self.selected_name.as_ref()).unwrap_or(0)
    }

    pub fn selected(&self) -> Option<&RuleReport> {
        self.rules().get(self.position()).copied()
    }

    pub fn move_selection(&mut self, rows: isize) {
        let rules = self.rules();
        let target = rules.get(self.position().saturating_add_signed(rows)).or(rules.last());
        self.selected_name = target.map(|rule| rule.name.clone());
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let rule_rows = (1 + self.report.rules.len() as u16).min(frame.area().height * 3 / 10);
        let [rules, detail, footer] =
            Layout::vertical([Constraint::Length(rule_rows), Constraint::Fill(1), Constraint::Length(1)])
                .areas(frame.area());
        self.scroll.select(Some(self.position()));
        frame.render_stateful_widget(self.rules_table(), rules, &mut self.scroll);
        frame.render_widget(self.footer(), footer);

        let Some(rule) = self.selected() else { return };
        let has_keys = rule.limit.as_ref().is_some_and(|limit| limit.per.is_some());
        let [graph, flows] = match (has_keys, detail.width >= WIDE_COLUMNS) {
            (true, true) => Layout::horizontal([Constraint::Fill(1); 2]).spacing(2).areas(detail),
            (true, false) => Layout::vertical([Constraint::Fill(3), Constraint::Fill(2)]).areas(detail),
            (false, _) => Layout::vertical([Constraint::Fill(1), Constraint::Length(2)]).areas(detail),
        };
        self.draw_graph(frame, graph, rule);
        self.draw_flows(frame, flows, rule);
    }

    fn rules_table(&self) -> Table<'static> {
        let row = |rule: &RuleReport| {
            let (live, [offered, passed]) = (rule.live.clone().unwrap_or_default(), rates(rule));
            let drops = live.offered_pps.saturating_sub(live.passed_pps);
            let setting = match (cir(rule), &rule.action) {
                _ if !rule.enabled => "disabled".to_owned(),
                _ if live.hooks.is_empty() => "awaited".to_owned(),
                (Some(cir), _) => print::rounded(cir, unit(rule)),
                (None, action) => action.clone().unwrap_or_default(),
            };
            let figures = [
                setting.into(),
                print::rounded(offered, unit(rule)).fg(OFFERED),
                print::rounded(passed, unit(rule)).fg(PASSED),
                print::rounded(drops as f64, "pps").fg(if drops > 0 { Color::Red } else { Color::Reset }),
                live.queue_delay_ns.map(print::time).unwrap_or_default().into(),
            ];
            columns(printable(&rule.name), figures)
        };
        let header = columns("rule".to_owned(), ["CIR", "offered", "passed", "dropped", "delay"].map(Span::from));
        let widths = [Constraint::Fill(1)].into_iter().chain([11, 11, 11, 9, 8].map(Constraint::Length));
        Table::new(self.rules().into_iter().map(row), widths)
            .header(header.reversed())
            .row_highlight_style(Style::new().bold())
            .highlight_symbol("> ")
    }

    fn draw_graph(&self, frame: &mut Frame, area: Rect, rule: &RuleReport) {
        let history = &self.history[&rule.name];
        let [offered, passed] = [0, 1].map(|series| -> Vec<_> {
            history.iter().rev().enumerate().map(|(age_s, rates)| (-(age_s as f64), rates[series])).collect()
        });
        let top = 1.1 * offered.iter().map(|point| point.1).fold(1.0, f64::max);
        let line = |color, points| {
            Dataset::default().marker(Marker::Braille).graph_type(GraphType::Line).fg(color).data(points)
        };
        let place = format!(
            " {} on {} {}: ",
            rule.name,
            rule.interfaces.join(", "),
            names::of(names::DIRECTIONS, rule.direction)
        );
        let title =
            Line::from(vec![printable(&place).bold(), "offered".fg(OFFERED), ", ".into(), "passed ".fg(PASSED)]);
        let chart = Chart::new(vec![line(OFFERED, &offered), line(PASSED, &passed)])
            .block(Block::new().borders(Borders::TOP).title(title))
            .x_axis(
                Axis::default()
                    .bounds([-(HISTORY_S as f64), 0.0])
                    .labels([format!("-{HISTORY_S} s"), "now".to_owned()]),
            )
            .y_axis(
                Axis::default()
                    .bounds([0.0, top])
                    .labels([0.0, top / 2.0, top].map(|rate| format!("{:>11}", print::rounded(rate, unit(rule))))),
            );
        frame.render_widget(chart, area);
    }

    fn draw_flows(&self, frame: &mut Frame, area: Rect, rule: &RuleReport) {
        let block = Block::new().borders(Borders::TOP);
        let Some(report) = self.flows.as_ref().filter(|flows| flows.rule == rule.name) else {
            return frame.render_widget(block, area);
        };
        let Some(LiveReport { active_flows: Some(active), .. }) = rule.live else {
            return frame.render_widget(Paragraph::new(format!("bucket: {}", report.shared)).block(block), area);
        };
        let rows = report.flows.iter().map(|flow| {
            columns(
                flow.key.clone(),
                [print::rounded(flow.offered_bps as f64, "bit/s").fg(OFFERED), flow.level.to_string().into()],
            )
        });
        let table = Table::new(rows, [Constraint::Fill(1), Constraint::Length(11), Constraint::Length(16)])
            .header(columns("key".to_owned(), ["offered", "bucket"].map(Span::from)).underlined())
            .block(block.title(format!(" {} ", print::counted(active as usize, "active flow")).bold()));
        frame.render_widget(table, area);
    }

    fn footer(&self) -> Line<'static> {
        let order = if self.by_rate { "policy order" } else { "sort by rate" };
        let notices = self.report.notices();
        let notice = notices.first().map(|(label, text)| match notices.len() {
            1 => format!("{label}: {text}"),
            count => format!("1 of {count}, {label}: {text}"),
        });
        match &self.failure {
            Some(failure) => printable(failure).red().into(),
            None => Line::from(vec![
                format!("q quit  \u{2191}\u{2193} rule  s {order}  ").dim(),
                printable(&notice.unwrap_or_default()).magenta(),
            ]),
        }
    }
}

/// A name, and figures aligned to the right.
fn columns<const N: usize>(name: String, figures: [Span<'static>; N]) -> Row<'static> {
    Row::new([Line::from(name)].into_iter().chain(figures.map(Span::into_right_aligned_line)))
}

fn counts_packets(rule: &RuleReport) -> bool {
    rule.limit.as_ref().is_some_and(|limit| limit.cir_pps.is_some())
}

fn unit(rule: &RuleReport) -> &'static str {
    if counts_packets(rule) { "pps" } else { "bit/s" }
}

fn cir(rule: &RuleReport) -> Option<f64> {
    rule.limit.as_ref().and_then(|limit| limit.cir_pps.or(limit.cir_bps.map(|bps| bps as f64)))
}

/// Offered and passed, in the rule's unit.
fn rates(rule: &RuleReport) -> [f64; 2] {
    let Some(live) = &rule.live else { return [0.0; 2] };
    let rates =
        if counts_packets(rule) { [live.offered_pps, live.passed_pps] } else { [live.offered_bps, live.passed_bps] };
    rates.map(|rate| rate as f64)
}
