//! The search for a problem's recipes, to which every family of kernels makes offers.
//!
//! A family enumerates its recipes in one function, which serves both [`Effort`]s. It estimates a recipe before it builds
//! anything, and skips whatever [`Search::wants`] rules out.

use std::fmt;
use std::ops::Add;

use crate::Algorithm;
use crate::problem::constraints::Constraints;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effort {
    /// Keeps only the fastest recipe so far, and skips what cannot beat it.
    Quick,
    /// Keeps every recipe.
    Thorough,
}

/// The expected time of some launches, and their workspace.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Cost {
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

/// Why a kernel, or a family of them, declines a problem.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{kernel} declines, as {reason}")]
#[non_exhaustive]
pub struct Refusal {
    /// Its name, which may change.
    pub kernel: String,
    /// Its algorithm.
    pub algorithm: Algorithm,
    /// The rule that the problem or the device breaks.
    pub reason: String,
}

/// A recipe, or in a [draft](Search::draft) the few numbers that one can be built from, with its cost.
#[derive(Clone, Debug)]
pub(crate) struct Offer<T> {
    pub cost: Cost,
    pub recipe: T,
}

/// The offers that are on one side of the workspace's limit.
struct Offers<T> {
    /// The time that a quick search wants beaten.
    bound_us: f64,
    offers: Vec<Offer<T>>,
}

pub(crate) struct Search<T> {
    effort: Effort,
    limit_bytes: u64,
    fitting: Offers<T>,
    /// The offers beyond the limit, which explain refusals and show when slices would pay.
    oversize: Offers<T>,
    /// The least time of each recipe that was declined for the problem's size, and the slices in which it could run.
    in_slices: Vec<(f64, u64)>,
    /// The least time of a family whose copies of the filter take most of the workspace, or more.
    with_smaller_filter_us: f64,
    /// The only algorithm that is allowed.
    forced: Option<Algorithm>,
    /// The algorithm of the family that is making offers.
    algorithm: Algorithm,
    /// Only a thorough search keeps these.
    pub refusals: Vec<Refusal>,
}

impl<T> Search<T> {
    pub fn new(effort: Effort, Constraints { algorithm, workspace_limit }: Constraints) -> Self {
        Self::bounded(effort, algorithm, workspace_limit as u64, [f64::INFINITY; 2])
    }

    fn bounded(effort: Effort, forced: Option<Algorithm>, limit_bytes: u64, bounds_us: [f64; 2]) -> Self {
        let [fitting, oversize] = bounds_us.map(|bound_us| Offers { bound_us, offers: Vec::new() });
        Self {
            effort,
            limit_bytes,
            fitting,
            oversize,
            in_slices: Vec::new(),
            with_smaller_filter_us: f64::INFINITY,
            forced,
            algorithm: Algorithm::Direct,
            refusals: Vec::new(),
        }
    }

    /// A search for recipes that become offers to this one, at no further cost.
    pub fn draft<U>(&self) -> Search<U> {
        self.nested(Cost::default(), 1)
    }

    /// A search for the inner recipe of another, which runs so many `times` besides launches that cost `others`.
    pub fn nested<U>(&self, others: Cost, times: u64) -> Search<U> {
        let bounds_us = [&self.fitting, &self.oversize].map(|side| (side.bound_us - others.us) / times as f64);
        Search::bounded(self.effort, self.forced, self.limit_bytes.saturating_sub(others.bytes), bounds_us)
    }

    /// A quick search for a slice of a recipe, which runs so many `times` besides launches that cost `others`. Unlike a
    /// [`Self::nested`] one, it keeps an offer beyond the limit that is slower than those of the whole.
    pub fn slice(&self, others: Cost, times: u64) -> Self {
        let mut search = Self { effort: Effort::Quick, ..self.nested(others, times) };
        search.oversize.bound_us = f64::INFINITY;
        search
    }

    pub fn is_thorough(&self) -> bool {
        self.effort == Effort::Thorough
    }

    pub fn forced(&self) -> Option<Algorithm> {
        self.forced
    }

    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes
    }

    /// Starts a family's turn, and says whether it may make offers. If another algorithm is forced, it declines.
    pub fn admits(&mut self, family: &str, algorithm: Algorithm) -> bool {
        self.algorithm = algorithm;
        let Some(forced) = self.forced.filter(|&forced| forced != algorithm) else { return true };
        self.refuse(family, format_args!("only the {forced} algorithm is allowed"));
        false
    }

    /// Records why the family whose turn it is, or one of its kernels, declines.
    pub fn refuse(&mut self, kernel: &str, reason: impl fmt::Display) {
        if self.is_thorough() {
            self.refusals.push(Refusal {
                kernel: kernel.into(),
                algorithm: self.algorithm,
                reason: reason.to_string(),
            });
        }
    }

    /// Whether a recipe that costs at least this much could be kept.
    pub fn wants(&self, cost: Cost) -> bool {
        cost.us < self.fitting.bound_us && (cost.bytes <= self.limit_bytes || cost.us < self.oversize.bound_us)
    }

    /// Keeps a recipe if it is wanted.
    pub fn offer(&mut self, cost: Cost, recipe: T) {
        if self.wants(cost) {
            let side = if cost.bytes <= self.limit_bytes { &mut self.fitting } else { &mut self.oversize };
            if self.effort == Effort::Quick {
                side.offers.clear();
                side.bound_us = cost.us;
            }
            side.offers.push(Offer { cost, recipe });
        }
    }

    /// Calls `visit`, which makes offers, for some choices that each have a rough cost, cheapest first.
    ///
    /// A thorough search visits them all. A quick one visits those that are wanted at `optimism` times their rough time.
    /// After so `many` on one side of the limit, it visits only those that promise a clear gain.
    pub fn screen<C>(
        &mut self,
        choices: impl Iterator<Item = (Cost, C)>,
        many: usize,
        optimism: f64,
        mut visit: impl FnMut(&mut Self, C),
    ) {
        const CLEAR_GAIN: f64 = 1.08;
        let (limit_bytes, mut visits) = (self.limit_bytes, [0; 2]);
        let side = |cost: Cost| usize::from(cost.bytes > limit_bytes);
        let is_wanted = |search: &Self, visits: [usize; 2], cost: Cost| {
            search.wants(Cost { us: cost.us * if visits[side(cost)] < many { optimism } else { CLEAR_GAIN }, ..cost })
        };
        // Bounds only fall, and few choices outlast the first visits. So picking each is quicker than sorting all.
        let mut left: Vec<_> = choices.filter(|&(cost, _)| is_wanted(self, visits, cost)).collect();
        while let Some(cheapest) = (0..left.len()).min_by(|&a, &b| left[a].0.us.total_cmp(&left[b].0.us)) {
            let (cost, choice) = left.remove(cheapest);
            visit(self, choice);
            visits[side(cost)] += 1;
            left.retain(|&(cost, _)| is_wanted(self, visits, cost));
        }
    }

    /// The fastest offer within the limit.
    pub fn best(&self) -> Option<&Offer<T>> {
        self.fitting.offers.iter().min_by(|a, b| a.cost.us.total_cmp(&b.cost.us))
    }

    /// The fastest offer beyond the limit.
    pub fn best_oversize(&self) -> Option<&Offer<T>> {
        self.oversize.offers.iter().min_by(|a, b| a.cost.us.total_cmp(&b.cost.us))
    }

    /// Whether a recipe that takes so long is so much faster than any within the limit, that making room for it should pay.
    fn would_pay(&self, us: f64) -> bool {
        const WORTHWHILE: f64 = 0.93;
        us < WORTHWHILE * self.best().map_or(self.fitting.bound_us, |offer| offer.cost.us)
    }

    /// Whether a recipe beyond the limit is much faster than any within it.
    pub fn is_workspace_bound(&self) -> bool {
        self.best_oversize().is_some_and(|offer| self.would_pay(offer.cost.us))
    }

    /// Records a recipe that takes `floor_us` at best, but that cannot be tried with so many `bytes` of workspace.
    pub fn ask_for_slices(&mut self, bytes: f64, floor_us: f64) {
        const COUNTABLE_BYTES: u64 = 1 << 30;
        self.in_slices.push((floor_us, (bytes / self.limit_bytes.clamp(1, COUNTABLE_BYTES) as f64).ceil() as u64));
    }

    /// Records that a family has little or no room beside its copies of the filter, and takes `floor_us` at best.
    pub fn ask_for_smaller_filter(&mut self, floor_us: f64) {
        self.with_smaller_filter_us = self.with_smaller_filter_us.min(floor_us);
    }

    /// Whether a recipe could be much faster if its filter took less of the workspace.
    pub fn wants_smaller_filter(&self) -> bool {
        self.is_workspace_bound() || self.would_pay(self.with_smaller_filter_us)
    }

    /// How many times smaller the problem must be for a recipe that could be much faster, if there is one.
    pub fn slices_wanted(&self) -> Option<u64> {
        let shortfall = |Offer { cost, .. }: &Offer<T>| (cost.us, cost.bytes.div_ceil(self.limit_bytes.max(1)));
        let wishes = self.best_oversize().map(shortfall).into_iter().chain(self.in_slices.iter().copied());
        wishes.filter(|&(us, _)| self.would_pay(us)).map(|(_, count)| count).min()
    }

    /// Keeps, on each side of the limit, only so many of the fastest offers for each `key`.
    pub fn shortlist<K: Ord>(mut self, length: usize, key: impl Fn(&T) -> K) -> Self {
        for offers in [&mut self.fitting.offers, &mut self.oversize.offers] {
            offers.sort_by(|a, b| key(&a.recipe).cmp(&key(&b.recipe)).then(a.cost.us.total_cmp(&b.cost.us)));
            let mut kept = 0;
            offers.dedup_by(|next, last| {
                kept = if key(&next.recipe) == key(&last.recipe) { kept + 1 } else { 0 };
                kept >= length
            });
        }
        self
    }

    /// Ends a search by putting each recipe inside another, whose other launches take so long and need no workspace.
    pub fn wrap_offers(&mut self, others_us: f64, wrap: impl Fn(&T) -> T) {
        for offer in self.fitting.offers.iter_mut().chain(&mut self.oversize.offers) {
            *offer = Offer { cost: offer.cost + Cost::of_us(others_us), recipe: wrap(&offer.recipe) };
        }
    }

    /// Forgets the offers beyond the limit that are not worth a refusal.
    pub fn retain_oversize(&mut self, keep: impl Fn(&T) -> bool) {
        self.oversize.offers.retain(|offer| keep(&offer.recipe));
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

#[cfg(test)]
mod tests {
    use super::*;

    /// A valley whose floor is at (3, 1), and in which the second column needs workspace.
    fn search(effort: Effort, workspace_limit: usize) -> Search<[usize; 2]> {
        let mut search = Search::new(effort, Constraints { algorithm: None, workspace_limit });
        for point @ [x, y] in (0..81).map(|index| [index % 9, index / 9]) {
            search
                .offer(Cost { us: (usize::abs_diff(x, 3) + 2 * y.abs_diff(1)) as f64, bytes: (y == 1).into() }, point);
        }
        search
    }

    #[test]
    fn a_quick_search_keeps_only_the_best() {
        let (quick, thorough) = (search(Effort::Quick, 1), search(Effort::Thorough, 1));
        assert_eq!([quick.best().unwrap().recipe, thorough.best().unwrap().recipe], [[3, 1]; 2]);
        assert_eq!(
            (quick.into_offers().count(), thorough.shortlist(2, |point| point[0]).into_offers().count()),
            (1, 18)
        );
    }

    #[test]
    fn screening_visits_the_cheapest_until_none_promises_a_gain() {
        let visits = |effort, surprise: f64| {
            let (mut search, mut visited) =
                (Search::new(effort, Constraints { algorithm: None, workspace_limit: 0 }), Vec::new());
            let costs = [(5.0, 0), (2.0, 1), (9.0, 0), (4.0, 0), (3.0, 1), (1.0, 1), (6.0, 0)];
            let choices = costs.into_iter().map(|(us, bytes)| Cost { us, bytes }).map(|cost| (cost, cost));
            search.screen(choices, 2, 0.9, |search, cost| {
                visited.push(cost.us);
                search.offer(Cost { us: surprise * cost.us, ..cost }, ());
            });
            visited
        };
        assert_eq!(visits(Effort::Thorough, 1.0), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 9.0]);
        assert_eq!(visits(Effort::Quick, 1.0), [1.0, 4.0]);
        // The third choice on a side is visited only if it promises much.
        assert_eq!(visits(Effort::Quick, 1.55), [1.0, 4.0, 5.0]);
        assert_eq!(visits(Effort::Quick, 2.0), [1.0, 2.0, 4.0, 5.0, 6.0]);
    }

    #[test]
    fn what_passes_the_limit_is_kept_apart() {
        let search = search(Effort::Quick, 0);
        assert_eq!(search.best().unwrap().cost, Cost::of_us(2.0));
        assert_eq!(search.best_oversize().unwrap().cost, Cost { us: 0.0, bytes: 1 });
    }
}
