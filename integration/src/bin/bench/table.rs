//! Samples, and their medians side by side.

use std::fmt;

use runsnap_integration::Tool;
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Default, Serialize)]
struct Row {
    workload: String,
    storage: String,
    measure: String,
    stock: Vec<f64>,
    runsnap: Vec<f64>,
}

#[derive(Default)]
pub struct Table {
    rows: Vec<Row>,
    /// runsnap's own account of each run.
    pub reports: Vec<Value>,
}

pub fn median(samples: &[f64]) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    Some((sorted.get(sorted.len() / 2)? + sorted[(sorted.len() - 1) / 2]) / 2.0)
}

impl Row {
    /// Stock over runsnap: above 1, runsnap took less.
    fn ratio(&self) -> Option<f64> {
        Some(median(&self.stock)? / median(&self.runsnap)?)
    }
}

impl Table {
    pub fn add(&mut self, [workload, storage, measure]: [&str; 3], tool: Tool, sample: f64) {
        eprintln!("{workload}, {storage}, {measure}: {tool:?} {sample:.3}");
        let found = self
            .rows
            .iter()
            .position(|row| [&row.workload, &row.storage, &row.measure] == [workload, storage, measure]);
        let number = found.unwrap_or_else(|| {
            self.rows.push(Row {
                workload: workload.into(),
                storage: storage.into(),
                measure: measure.into(),
                ..Row::default()
            });
            self.rows.len() - 1
        });
        let row = &mut self.rows[number];
        if tool == Tool::Runsc { &mut row.stock } else { &mut row.runsnap }.push(sample);
    }

    pub fn json(&self) -> serde_json::Result<String> {
        let summarize = |row: &Row| {
            let mut value = json!(row);
            value["stock_median"] = median(&row.stock).into();
            value["runsnap_median"] = median(&row.runsnap).into();
            value["ratio"] = row.ratio().into();
            value
        };
        let cores = std::thread::available_parallelism().map_or(0, usize::from);
        serde_json::to_string(
            &json!({"cores": cores, "rows": self.rows.iter().map(summarize).collect::<Vec<_>>(), "reports": self.reports}),
        )
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut line = |[workload, storage, measure, stock, ours, ratio]: [&str; 6]| {
            writeln!(out, "{workload:<14} {storage:<14} {measure:<58} {stock:>9} {ours:>9} {ratio:>7}")
        };
        line(["workload", "storage", "measure (median)", "stock", "runsnap", "ratio"])?;
        let show = |number: Option<f64>, suffix| number.map_or(String::new(), |number| format!("{number:.3}{suffix}"));
        self.rows.iter().try_for_each(|row| {
            let (stock, ours) = (show(median(&row.stock), ""), show(median(&row.runsnap), ""));
            line([&row.workload, &row.storage, &row.measure, &stock, &ours, &show(row.ratio(), "x")])
        })
    }
}
