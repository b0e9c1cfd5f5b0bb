//! The search through the ways to run a problem, which every family of kernels takes part in.
//!
//! A family has one description of its ways, which serves two [`Effort`]s. It estimates a way before it builds
//! anything, and skips whatever [`Search::wants`] rules out.

use std::ops::Add;
use std::sync::Arc;

use crate::conv::planner::recipe::Recipe;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::conv) enum Effort {
    /// Keeps only the fastest way so far, skips what cannot beat it, and climbs where there are too many to try.
    Quick,
    /// Keeps every way.
    Thorough,
}

/// The expected time of some launches, and their workspace.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::conv) struct Cost {
    pub us: f64,
    pub bytes: u64,
}

impl Cost {
    /// A time without workspace.
    pub fn of_us(us: f64) -> Self {
        Self { us, bytes: 0 }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { us: self.us + other.us, bytes: self.bytes.saturating_add(other.bytes) }
    }
}

/// A way to run a problem: a recipe, or the few numbers that one can be built from.
#[derive(Clone, Debug)]
pub(in crate::conv) struct Offer<T = Arc<dyn Recipe>> {
    pub cost: Cost,
    pub way: T,
}

/// The offers that are on one side of the workspace's limit.
struct Shelf<T> {
    /// The time that a quick search wants beaten.
    bound_us: f64,
    offers: Vec<Offer<T>>,
}

const NOWHERE: (u64, f64) = (u64::MAX, f64::INFINITY);

pub(in crate::conv) struct Search<T = Arc<dyn Recipe>> {
    effort: Effort,
    limit_bytes: u64,
    fitting: Shelf<T>,
    /// They explain refusals, and show when slices would pay.
    oversize: Shelf<T>,
    /// Of the offers since a climb started, wanted or not: the fewest bytes beyond the limit, and the least time with those.
    nearest: (u64, f64),
    /// The kernels that decline, each with its reason.
    refusals: Vec<(&'static str, String)>,
}

impl<T> Search<T> {
    pub fn new(effort: Effort, limit_bytes: u64) -> Self {
        Self::bounded(effort, limit_bytes, [f64::INFINITY; 2])
    }

    fn bounded(effort: Effort, limit_bytes: u64, bounds_us: [f64; 2]) -> Self {
        let [fitting, oversize] = bounds_us.map(|bound_us| Shelf { bound_us, offers: Vec::new() });
        Self { effort, limit_bytes, fitting, oversize, nearest: NOWHERE, refusals: Vec::new() }
    }

    /// A search for ways that become offers to this one, at no further cost.
    pub fn draft<U>(&self) -> Search<U> {
        self.part(Cost::default(), 1)
    }

    /// A search for a part of a way, which runs so many `times` besides launches that cost `others`.
    pub fn part<U>(&self, others: Cost, times: u64) -> Search<U> {
        let bounds_us = [&self.fitting, &self.oversize].map(|shelf| (shelf.bound_us - others.us) / times as f64);
        Search::bounded(self.effort, self.limit_bytes.saturating_sub(others.bytes), bounds_us)
    }

    /// The same search, quick.
    pub fn hurried(self) -> Self {
        Self { effort: Effort::Quick, ..self }
    }

    /// A search of the same kind that has nothing to beat.
    pub fn afresh(&self) -> Self {
        Self::new(self.effort, self.limit_bytes)
    }

    pub fn is_thorough(&self) -> bool {
        self.effort == Effort::Thorough
    }

    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes
    }

    /// Whether a way that costs at least this much could be kept.
    pub fn wants(&self, cost: Cost) -> bool {
        cost.us < self.fitting.bound_us && (cost.bytes <= self.limit_bytes || cost.us < self.oversize.bound_us)
    }

    /// Keeps a way if it is wanted.
    pub fn offer(&mut self, cost: Cost, way: T) {
        let excess = cost.bytes.saturating_sub(self.limit_bytes);
        if (excess, cost.us) < self.nearest {
            self.nearest = (excess, cost.us);
        }
        if self.wants(cost) {
            let shelf = if excess == 0 { &mut self.fitting } else { &mut self.oversize };
            if self.effort == Effort::Quick {
                shelf.offers.clear();
                shelf.bound_us = cost.us;
            }
            shelf.offers.push(Offer { cost, way });
        }
    }

    /// Calls `visit`, which makes offers, for some choices that each have a rough cost, cheapest first.
    ///
    /// A thorough search visits them all. A quick one visits at `most` so many on each side of the limit, and none that
    /// is not wanted even at `optimism` times its rough time.
    pub fn screen<C>(
        &mut self,
        choices: impl Iterator<Item = (Cost, C)>,
        most: usize,
        optimism: f64,
        mut visit: impl FnMut(&mut Self, C),
    ) {
        let is_wanted = |search: &Self, cost: Cost| search.wants(Cost { us: optimism * cost.us, ..cost });
        let most = if self.is_thorough() { usize::MAX } else { most };
        // Bounds only fall, so a side visits at most its cheapest few. Keeping just those is quicker than sorting all.
        let mut sides: [Vec<(Cost, C)>; 2] = Default::default();
        choices.filter(|&(cost, _)| is_wanted(self, cost)).for_each(|(cost, choice)| {
            let side = &mut sides[usize::from(cost.bytes > self.limit_bytes)];
            let place = side.iter().rposition(|(other, _)| other.us <= cost.us).map_or(0, |before| before + 1);
            if place < most {
                side.truncate(most - 1);
                side.insert(place, (cost, choice));
            }
        });
        let [mut shortlist, oversize] = sides;
        shortlist.extend(oversize);
        shortlist.sort_by(|a, b| a.0.us.total_cmp(&b.0.us));
        for (cost, choice) in shortlist {
            if is_wanted(self, cost) {
                visit(self, choice);
            }
        }
    }

    /// Calls `visit`, which makes offers, for the points of a grid of choices with these `sizes`.
    ///
    /// A thorough search visits them all. A quick one goes from each of the `starts` to the fastest point of each line
    /// through it, axis by axis, and then from neighbour to neighbour until none is faster. It gives up a start that
    /// is `patience` times slower than what is wanted.
    pub fn explore<const N: usize>(
        &mut self,
        sizes: [usize; N],
        starts: &[[usize; N]],
        patience: f64,
        mut visit: impl FnMut(&mut Self, [usize; N]),
    ) {
        if self.is_thorough() || sizes.contains(&0) {
            for mut index in 0..sizes.iter().product() {
                visit(self, sizes.map(|size| (index % size, index /= size).0));
            }
            return;
        }
        for mut best in starts.iter().copied() {
            self.nearest = NOWHERE;
            visit(self, best);
            if self.nearest != NOWHERE && self.nearest.1 > patience * self.fitting.bound_us {
                continue;
            }
            let (mut turns, mut settled) = (0.., 0);
            while let Some(turn) = turns.next().filter(|_| settled < N) {
                let (axis, from, reach) = (turn % N, best, if turn < N { usize::MAX } else { 1 });
                for index in (0..sizes[axis]).filter(|index| (1..=reach).contains(&index.abs_diff(from[axis]))) {
                    let (mut point, to_beat) = (from, self.nearest);
                    point[axis] = index;
                    visit(self, point);
                    best = if self.nearest < to_beat { point } else { best };
                }
                settled = if best == from { settled + 1 } else { 1 };
            }
        }
    }

    /// Whether nothing has been kept.
    pub fn is_empty(&self) -> bool {
        self.fitting.offers.is_empty() && self.oversize.offers.is_empty()
    }

    /// The fastest offer within the limit.
    pub fn best(&self) -> Option<&Offer<T>> {
        self.fitting.offers.iter().min_by(|a, b| a.cost.us.total_cmp(&b.cost.us))
    }

    /// The cost of the fastest offer beyond the limit.
    pub fn best_oversize(&self) -> Option<Cost> {
        self.oversize.offers.iter().map(|offer| offer.cost).min_by(|a, b| a.us.total_cmp(&b.us))
    }

    /// Whether a way beyond the limit is so much faster than any within it, that making room for it should pay.
    pub fn is_cramped(&self) -> bool {
        const WORTHWHILE: f64 = 0.93;
        let fitting_us = self.best().map_or(self.fitting.bound_us, |offer| offer.cost.us);
        self.best_oversize().is_some_and(|cost| cost.us < WORTHWHILE * fitting_us)
    }

    /// Keeps, on each side of the limit, only so many of the fastest offers for each `key`.
    pub fn shortlist<K: Ord>(mut self, length: usize, key: impl Fn(&T) -> K) -> Self {
        for offers in [&mut self.fitting.offers, &mut self.oversize.offers] {
            offers.sort_by(|a, b| key(&a.way).cmp(&key(&b.way)).then(a.cost.us.total_cmp(&b.cost.us)));
            let mut kept = 0;
            offers.dedup_by(|next, last| {
                kept = if key(&next.way) == key(&last.way) { kept + 1 } else { 0 };
                kept >= length
            });
        }
        self
    }

    /// What has been kept within the limit.
    pub fn into_fitting(self) -> impl Iterator<Item = Offer<T>> {
        self.fitting.offers.into_iter()
    }

    /// What has been kept, on both sides of the limit.
    pub fn into_offers(self) -> impl Iterator<Item = Offer<T>> {
        self.fitting.offers.into_iter().chain(self.oversize.offers)
    }
}

impl Search {
    /// Offers a recipe that is expected to take so long.
    pub fn offer_recipe(&mut self, us: f64, recipe: impl Recipe + 'static) {
        self.offer(Cost { us, bytes: recipe.workspace_bytes() }, Arc::new(recipe));
    }

    /// Offers a recipe for each way of a [`Self::draft`] that `build` finds one for, and says whether there was any.
    pub fn adopt<U, R: Recipe + 'static>(&mut self, draft: Search<U>, build: impl Fn(U) -> Option<R>) -> bool {
        let mut is_built = false;
        for Offer { cost, way } in draft.into_offers() {
            if let Some(recipe) = self.wants(cost).then(|| build(way)).flatten() {
                self.offer_recipe(cost.us, recipe);
                is_built = true;
            }
        }
        is_built
    }

    /// Records why one kernel of a family declines.
    pub fn refuse(&mut self, kernel: &'static str, reason: String) {
        self.refusals.push((kernel, reason));
    }

    /// The refusals since the last call.
    pub fn take_refusals(&mut self) -> Vec<(&'static str, String)> {
        std::mem::take(&mut self.refusals)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A valley whose floor is at (3, 1), and in which the first column needs workspace.
    fn search(effort: Effort, limit_bytes: u64) -> (Search<[usize; 2]>, usize) {
        let (mut search, mut visits) = (Search::new(effort, limit_bytes), 0);
        search.explore([9, 9], &[[8, 8]], 1.0, |search, point @ [x, y]| {
            visits += 1;
            search.offer(Cost { us: (x.abs_diff(3) + 2 * y.abs_diff(1)) as f64, bytes: (y == 1).into() }, point);
        });
        (search, visits)
    }

    #[test]
    fn a_quick_search_finds_the_best_in_few_visits() {
        let ((quick, visits), (thorough, all)) = (search(Effort::Quick, 1), search(Effort::Thorough, 1));
        assert_eq!([quick.best().unwrap().way, thorough.best().unwrap().way], [[3, 1]; 2]);
        assert_eq!((visits, all), (19, 81));
        assert_eq!(
            (quick.into_offers().count(), thorough.shortlist(2, |point| point[0]).into_offers().count()),
            (1, 18)
        );
    }

    #[test]
    fn screening_visits_the_cheapest_few_on_each_side_of_the_limit() {
        let visits = |effort, is_offered: bool| {
            let (mut search, mut visited) = (Search::new(effort, 0), Vec::new());
            let costs = [(5.0, 0), (2.0, 1), (9.0, 0), (4.0, 0), (3.0, 1), (1.0, 1), (6.0, 0)];
            let choices = costs.into_iter().map(|(us, bytes)| Cost { us, bytes }).map(|cost| (cost, cost));
            search.screen(choices, 2, 0.9, |search, cost| {
                visited.push(cost.us);
                if is_offered {
                    search.offer(cost, ());
                }
            });
            visited
        };
        assert_eq!(visits(Effort::Thorough, true), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 9.0]);
        assert_eq!(visits(Effort::Quick, false), [1.0, 2.0, 4.0, 5.0]);
        assert_eq!(visits(Effort::Quick, true), [1.0, 4.0]);
    }

    #[test]
    fn what_passes_the_limit_is_kept_apart() {
        let (search, _) = search(Effort::Quick, 0);
        assert_eq!(search.best().unwrap().cost, Cost::of_us(2.0));
        assert_eq!(search.best_oversize(), Some(Cost { us: 0.0, bytes: 1 }));
    }
}
