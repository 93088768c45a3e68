//! What `sluis top` shows: a table, and for one of its lines a graph and the heaviest flows.

use std::collections::{HashMap, VecDeque};

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style, Stylize},
    symbols::Marker,
    text::{self, Span},
    widgets::{Axis, Block, Borders, Chart, Dataset, GraphType, Paragraph, Row, Table, TableState},
};

use super::lines::{Line, Sample};
use crate::{
    api::flows::FlowsReport,
    units::print::{self, printable},
};

const HISTORY_S: usize = 60;
/// From this width on, the graph and the flows stand side by side.
const WIDE_COLUMNS: u16 = 130;
/// Under this width, what a child borrows takes the place of what it offers.
const ROOMY_COLUMNS: u16 = 96;
const OFFERED: Color = Color::Yellow;
const PASSED: Color = Color::Cyan;

#[derive(Default)]
pub struct Screen {
    sample: Sample,
    /// By title: the offered and the passed rate, oldest first.
    history: HashMap<String, VecDeque<[f64; 2]>>,
    selected_title: Option<String>,
    scroll: TableState,
    pub by_rate: bool,
    /// With the title of their line.
    pub flows: Option<(String, FlowsReport)>,
    /// Why the daemon did not answer.
    pub failure: Option<String>,
}

struct Column {
    heading: &'static str,
    width: u16,
    cell: fn(&Line) -> Option<Span<'static>>,
}

const COLUMNS: [Column; 6] = [
    Column { heading: "CIR", width: 11, cell: |line| Some(line.setting.clone().into()) },
    Column { heading: "offered", width: 11, cell: |line| Some(print::rounded(line.offered?, line.unit).fg(OFFERED)) },
    Column { heading: "passed", width: 11, cell: |line| Some(print::rounded(line.passed, line.unit).fg(PASSED)) },
    Column {
        heading: "borrowed",
        width: 11,
        cell: |line| Some(print::rounded(line.borrowed_bps? as f64, "bit/s").into()),
    },
    Column {
        heading: "dropped",
        width: 9,
        cell: |line| {
            line.dropped_pps
                .map(|pps| print::rounded(pps as f64, "pps").fg(if pps > 0 { Color::Red } else { Color::Reset }))
        },
    },
    Column { heading: "delay", width: 8, cell: |line| Some(print::time(line.delay_ns?).into()) },
];

impl Screen {
    pub fn show(&mut self, sample: Sample) {
        let mut earlier = std::mem::take(&mut self.history);
        for line in &sample.lines {
            let mut history = earlier.remove(&line.title).unwrap_or_default();
            history.drain(..history.len().saturating_sub(HISTORY_S));
            history.push_back([line.offered.unwrap_or(line.passed), line.passed]);
            self.history.insert(line.title.clone(), history);
        }
        (self.sample, self.failure) = (sample, None);
    }

    fn lines(&self) -> Vec<&Line> {
        let mut lines: Vec<_> = self.sample.lines.iter().collect();
        if self.by_rate {
            lines.sort_by(|one, other| other.passed.total_cmp(&one.passed));
        }
        lines
    }

    fn position(&self) -> usize {
        self.lines().iter().position(|line| Some(&line.title) == self.selected_title.as_ref()).unwrap_or(0)
    }

    pub fn selected(&self) -> Option<&Line> {
        self.lines().get(self.position()).copied()
    }

    pub fn move_selection(&mut self, rows: isize) {
        let lines = self.lines();
        let target = lines.get(self.position().saturating_add_signed(rows)).or(lines.last());
        self.selected_title = target.map(|line| line.title.clone());
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let table_rows = (1 + self.sample.lines.len() as u16).min(frame.area().height * 2 / 5);
        let notice_rows = (self.sample.notices.len() as u16).min(frame.area().height / 5);
        let [table, detail, notices, footer] = Layout::vertical([
            Constraint::Length(table_rows),
            Constraint::Fill(1),
            Constraint::Length(notice_rows),
            Constraint::Length(1),
        ])
        .areas(frame.area());
        self.scroll.select(Some(self.position()));
        frame.render_stateful_widget(self.table(table.width), table, &mut self.scroll);
        let lines =
            self.sample.notices.iter().map(|(label, text)| printable(&format!("{label}: {text}")).magenta().into());
        frame.render_widget(Paragraph::new(lines.collect::<Vec<text::Line>>()), notices);
        frame.render_widget(self.footer(self.sample.notices.len() - usize::from(notice_rows)), footer);

        let Some(line) = self.selected() else { return };
        let [graph, flows] = match (line.has_keys, detail.width >= WIDE_COLUMNS) {
            (true, true) => Layout::horizontal([Constraint::Fill(1); 2]).spacing(2).areas(detail),
            (true, false) => Layout::vertical([Constraint::Fill(3), Constraint::Fill(2)]).areas(detail),
            (false, _) => Layout::vertical([Constraint::Fill(1), Constraint::Length(2)]).areas(detail),
        };
        self.draw_graph(frame, graph, line);
        self.draw_flows(frame, flows, line);
    }

    fn table(&self, width: u16) -> Table<'static> {
        let borrows = self.sample.lines.iter().any(|line| line.borrowed_bps.is_some());
        let is_shown = |column: &&Column| match column.heading {
            "borrowed" => borrows,
            "offered" => !borrows || width >= ROOMY_COLUMNS,
            _ => true,
        };
        let shown = || COLUMNS.iter().filter(is_shown);
        let row = |line: &Line| {
            let name = printable(&format!("{}{}", if self.by_rate { "" } else { &line.indent }, line.name));
            columns(name, shown().map(|column| (column.cell)(line).unwrap_or_default()))
        };
        let widths = [Constraint::Fill(1)].into_iter().chain(shown().map(|column| Constraint::Length(column.width)));
        Table::new(self.lines().into_iter().map(row), widths)
            .header(columns(String::new(), shown().map(|column| column.heading.into())).reversed())
            .row_highlight_style(Style::new().bold())
            .highlight_symbol("> ")
    }

    fn draw_graph(&self, frame: &mut Frame, area: Rect, line: &Line) {
        let history = &self.history[&line.title];
        let [offered, passed] = [0, 1].map(|series| -> Vec<_> {
            history.iter().rev().enumerate().map(|(age_s, rates)| (-(age_s as f64), rates[series])).collect()
        });
        let top = 1.1 * offered.iter().map(|point| point.1).fold(1.0, f64::max);
        let curve = |color, points| {
            Dataset::default().marker(Marker::Braille).graph_type(GraphType::Line).fg(color).data(points)
        };
        let title = vec![
            printable(&format!(" {}: ", line.title)).bold(),
            "offered".fg(OFFERED),
            ", ".into(),
            "passed ".fg(PASSED),
        ];
        let rate_labels = [0.0, top / 2.0, top].map(|rate| format!("{:>11}", print::rounded(rate, line.unit)));
        let chart = Chart::new(vec![curve(OFFERED, &offered), curve(PASSED, &passed)])
            .block(Block::new().borders(Borders::TOP).title(title))
            .x_axis(
                Axis::default()
                    .bounds([-(HISTORY_S as f64), 0.0])
                    .labels([format!("-{HISTORY_S} s"), "now".to_owned()]),
            )
            .y_axis(Axis::default().bounds([0.0, top]).labels(rate_labels));
        frame.render_widget(chart, area);
    }

    fn draw_flows(&self, frame: &mut Frame, area: Rect, line: &Line) {
        let block = Block::new().borders(Borders::TOP);
        let Some((_, report)) = self.flows.as_ref().filter(|(title, _)| *title == line.title) else {
            return frame.render_widget(block, area);
        };
        let Some(keys) = report.keys else {
            let level = report.shared.map(|level| format!("bucket: {level}"));
            return frame.render_widget(Paragraph::new(level.unwrap_or_default()).block(block), area);
        };
        let rows = report.flows.iter().map(|flow| {
            let [offered, _, bucket] = flow.cells();
            columns(printable(&flow.key), [offered.fg(OFFERED), bucket.into()])
        });
        let table = Table::new(rows, [Constraint::Fill(1), Constraint::Length(11), Constraint::Length(16)])
            .header(columns("key".to_owned(), ["offered", "bucket"].map(Span::from)).underlined())
            .block(block.title(format!(" the heaviest of {} ", print::counted(keys as usize, "key")).bold()));
        frame.render_widget(table, area);
    }

    fn footer(&self, hidden_notices: usize) -> text::Line<'static> {
        let order = if self.by_rate { "policy order" } else { "sort by rate" };
        let more = (hidden_notices > 0).then(|| format!("{hidden_notices} more in `sluis status`"));
        match &self.failure {
            Some(failure) => printable(failure).red().into(),
            None => vec![format!("q quit  ↑↓ select  s {order}  ").dim(), more.unwrap_or_default().magenta()].into(),
        }
    }
}

/// A name, and figures aligned to the right.
fn columns(name: String, figures: impl IntoIterator<Item = Span<'static>>) -> Row<'static> {
    Row::new([text::Line::from(name)].into_iter().chain(figures.into_iter().map(Span::into_right_aligned_line)))
}
