//! Figures for each tick of a trial, on one clock.

/// The first column is the time, in seconds from the end of the warm-up to the end of the tick.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Option<f64>>>,
}

impl Timeline {
    /// Every row has the same names.
    pub fn push(&mut self, row: Vec<(&str, Option<f64>)>) {
        if self.columns.is_empty() {
            self.columns = row.iter().map(|(name, _)| (*name).to_owned()).collect();
        }
        self.rows.push(row.into_iter().map(|(_, value)| value.filter(|value| value.is_finite())).collect());
    }

    /// Times with their values. What is missing is left out.
    pub fn series(&self, name: &str) -> Vec<(f64, f64)> {
        let Some(column) = self.columns.iter().position(|known| known == name) else { return Vec::new() };
        self.rows.iter().filter_map(|row| Some(((*row.first()?)?, (*row.get(column)?)?))).collect()
    }
}
