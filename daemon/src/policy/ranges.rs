//! Sets of numbers: ports, marks and addresses alike.

/// Inclusive ranges that are sorted and neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ranges(Vec<(u128, u128)>);

impl Ranges {
    pub fn single(value: impl Into<u128>) -> Self {
        let value = value.into();
        Self(vec![(value, value)])
    }

    pub fn as_slice(&self) -> &[(u128, u128)] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, value: impl Into<u128>) -> bool {
        let value = value.into();
        self.contains_range((value, value))
    }

    pub fn contains_range(&self, (first, last): (u128, u128)) -> bool {
        let after = self.0.partition_point(|&(start, _)| start <= first);
        after > 0 && last <= self.0[after - 1].1
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|&range| self.contains_range(range))
    }
}

impl FromIterator<(u128, u128)> for Ranges {
    fn from_iter<I: IntoIterator<Item = (u128, u128)>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().collect();
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1.saturating_add(1);
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        ranges.shrink_to_fit();
        Self(ranges)
    }
}
