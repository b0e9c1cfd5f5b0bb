//! A stable counting sort, which costs no memory for each item where they are in order already.

use std::ops::Range;

use crate::Result;
use crate::sparse::problem::scratch;

/// Items in order of their group.
pub(crate) struct Grouping {
    /// The rank of each group's first item, and the number of items.
    pub starts: Vec<u32>,
    /// The index of the item of each rank, unless that is its rank.
    pub order: Option<Vec<u32>>,
}

impl Grouping {
    /// Sorts fewer than 2³² items into `groups`.
    pub fn new<T: Copy>(items: &[T], groups: usize, group_of: impl Fn(T) -> u32) -> Result<Self> {
        let mut starts = scratch::zeros::<u32>(groups + 1)?;
        items.iter().for_each(|&item| starts[group_of(item) as usize + 1] += 1);
        (0..groups).for_each(|group| starts[group + 1] += starts[group]);
        if items.is_sorted_by_key(|&item| group_of(item)) {
            return Ok(Self { starts, order: None });
        }
        let (mut order, mut next) = (scratch::zeros(items.len())?, scratch::collect(groups, starts.iter().copied())?);
        for (index, &item) in items.iter().enumerate() {
            let rank = &mut next[group_of(item) as usize];
            order[*rank as usize] = index as u32;
            *rank += 1;
        }
        Ok(Self { starts, order: Some(order) })
    }

    /// The number of groups.
    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    /// Visits the index of each item in these groups.
    pub fn for_each(&self, groups: Range<usize>, visit: impl FnMut(u32)) {
        let ranks = self.starts[groups.start]..self.starts[groups.end];
        match &self.order {
            Some(order) => order[ranks.start as usize..ranks.end as usize].iter().copied().for_each(visit),
            None => ranks.for_each(visit),
        }
    }
}
