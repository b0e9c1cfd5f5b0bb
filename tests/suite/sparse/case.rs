//! Random patterns and operands, and one SDDMM against which any number of candidates are checked.

use fastrand::Rng;
use warpweft::reference::{Expected, TF32_NORM_TOLERANCE, norm_tolerance};
use warpweft::{Device, Element, Pattern, Precision, Ranking, Sddmm, SddmmCandidate, SddmmEpilogue, Storage, Stream};

use crate::tensor::{Fill, Placed};

/// A pattern on the host.
#[derive(Clone, Debug)]
pub struct Positions {
    pub shape: [usize; 2],
    pub entries: Vec<[usize; 2]>,
}

impl Positions {
    /// The entries at which `holds`, by row and then column.
    pub fn of(shape: [usize; 2], mut holds: impl FnMut(usize, usize) -> bool) -> Self {
        let all = (0..shape[0]).flat_map(|row| (0..shape[1]).map(move |column| [row, column]));
        Self { shape, entries: all.filter(|&[row, column]| holds(row, column)).collect() }
    }

    /// A full band, a part that is a tenth full, a full row and scattered entries, so that every path has work.
    pub fn mixed(shape: [usize; 2], random: &mut Rng) -> Self {
        let (band, hub) = (random.usize(1..50), random.usize(..shape[0]));
        Self::of(shape, |row, column| {
            let chance = if column < shape[1] / 3 { 0.1 } else { 0.002 };
            row == hub || (row < shape[0] / 2 && row.abs_diff(column) < band) || (row % 7 != 3 && random.f64() < chance)
        })
    }

    /// The same with some entries repeated, in no order.
    pub fn scrambled(mut self, random: &mut Rng) -> Self {
        self.entries.extend_from_within(..self.entries.len() / 9);
        random.shuffle(&mut self.entries);
        self
    }

    pub fn upload(&self, device: &Device) -> Pattern {
        let [rows, columns] = [0, 1].map(|i| self.entries.iter().map(|entry| entry[i]).collect::<Vec<_>>());
        Pattern::coo(&device.stream().unwrap(), self.shape, &rows, &columns).unwrap()
    }
}

/// Where the elements of a batch of matrices lie.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// Batches, rows and depth.
    pub shape: [usize; 3],
    pub strides: [usize; 3],
    pub alignment: usize,
}

impl Placement {
    pub fn packed(shape: [usize; 3]) -> Self {
        Self { shape, strides: [shape[1] * shape[2], shape[2], 1], alignment: 16 }
    }

    pub fn random(shape: [usize; 3], random: &mut Rng) -> Self {
        let ([batches, rows, depth], packed) = (shape, Self::packed(shape));
        let (row, column) = (depth + random.choice([1, 8]).unwrap(), rows + random.usize(..3));
        match random.u8(..8) {
            0 => Self { strides: [rows * row, row, 1], ..packed },
            1 => Self { strides: [depth * column, 1, column], ..packed },
            2 => Self { strides: [depth, batches * depth, 1], ..packed },
            3 => Self { alignment: 2, ..packed },
            _ => packed,
        }
    }

    pub fn storage(&self) -> Storage {
        Storage::strided(self.strides).alignment(self.alignment)
    }

    pub fn place<T: Element>(&self, stream: &Stream, values: &[T]) -> Placed<T> {
        Placed::new(stream, values, &self.shape, &self.strides, self.alignment)
    }

    /// Values in logical order. With a batch stride of 0, all batches are alike.
    pub fn values<T: Element>(&self, fill: Fill, random: &mut Rng) -> Vec<T> {
        let [batches, rows, depth] = self.shape;
        let distinct = if self.strides[0] == 0 { batches.min(1) } else { batches };
        fill.values::<T>(distinct * rows * depth, random).repeat(batches / distinct.max(1))
    }

    pub fn row<'a, T>(&self, values: &'a [T], batch: usize, row: usize) -> &'a [T] {
        &values[(batch * self.shape[1] + row) * self.shape[2]..][..self.shape[2]]
    }
}

/// All that an SDDMM has besides its pattern and its types.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub a: Placement,
    pub b: Placement,
    pub value_strides: [usize; 2],
    pub precision: Precision,
    pub fill: Fill,
    pub alpha: f64,
    pub beta: f64,
    pub has_factors: bool,
}

impl Setup {
    pub fn plain(positions: &Positions, batches: usize, depth: usize) -> Self {
        let [a, b] = positions.shape.map(|rows| Placement::packed([batches, rows, depth]));
        let (value_strides, precision) = ([positions.entries.len(), 1], Precision::Full);
        Self { a, b, value_strides, precision, fill: Fill::Noise, alpha: 1.0, beta: 0.0, has_factors: false }
    }

    pub fn random(positions: &Positions, batches: usize, depth: usize, random: &mut Rng) -> Self {
        let plain = Self::plain(positions, batches, depth);
        let entries = positions.entries.len();
        let mut setup = Self {
            a: Placement::random(plain.a.shape, random),
            b: Placement::random(plain.b.shape, random),
            value_strides: random.choice([[entries, 1], [entries + 3, 1], [1, batches]]).unwrap(),
            precision: random.choice([Precision::Full, Precision::Strict, Precision::Tf32]).unwrap(),
            fill: if random.bool() { Fill::Noise } else { Fill::Integers },
            alpha: random.choice([1.0, -0.5]).unwrap(),
            beta: random.choice([0.0, 0.0, 2.0]).unwrap(),
            has_factors: random.u8(..4) == 0,
        };
        if random.u8(..5) == 0 {
            setup.b.strides[0] = 0;
        }
        setup
    }

    pub fn describe(&self, pattern: &Pattern) -> Sddmm {
        let sddmm = Sddmm::new(pattern, self.a.shape[2]).batches(self.a.shape[0]).precision(self.precision);
        sddmm.a(self.a.storage()).b(self.b.storage()).value_strides(self.value_strides)
    }
}

pub struct Case<T, V = T> {
    pub sddmm: Sddmm,
    setup: Setup,
    operands: [Vec<T>; 2],
    old: Vec<V>,
    factors: Vec<V>,
    expected: Vec<Expected>,
}

impl<T: Element, V: Element> Case<T, V> {
    pub fn random(device: &Device, positions: &Positions, setup: Setup, random: &mut Rng) -> Self {
        let operands = [setup.a.values(setup.fill, random), setup.b.values(setup.fill, random)];
        Self::new(&positions.upload(device), positions, setup, operands, random)
    }

    pub fn new(
        pattern: &Pattern,
        positions: &Positions,
        setup: Setup,
        operands: [Vec<T>; 2],
        random: &mut Rng,
    ) -> Self {
        let (batches, entries) = (setup.a.shape[0], positions.entries.len());
        let [old, factors] = [(); 2].map(|()| setup.fill.values::<V>(batches * entries, random));
        let expected = (0..batches * entries).map(|i| {
            let (batch, [row, column]) = (i / entries, positions.entries[i % entries]);
            let pairs = setup.a.row(&operands[0], batch, row).iter().zip(setup.b.row(&operands[1], batch, column));
            let dot = Expected::dot(T::DTYPE, setup.precision, pairs.map(|(a, b)| (a.to_f64(), b.to_f64())));
            let factor = if setup.has_factors { factors[i].to_f64() } else { 1.0 };
            dot.stored_as(V::DTYPE).scaled(setup.alpha * factor).plus(setup.beta * old[i].to_f64())
        });
        Self { sddmm: setup.describe(pattern), expected: expected.collect(), setup, operands, old, factors }
    }

    pub fn ranking(&self, device: &Device) -> Ranking<SddmmCandidate> {
        self.sddmm.rank(T::DTYPE, V::DTYPE, device).unwrap()
    }

    pub fn check_best(&self, device: &Device) -> Vec<f64> {
        self.check(self.ranking(device).best().unwrap())
    }

    /// Runs a candidate, checks every value and their norm, and returns them.
    pub fn check(&self, candidate: &SddmmCandidate) -> Vec<f64> {
        let context = format!("{candidate} on {:?}", self.setup);
        let results = self.run(candidate).unwrap_or_else(|error| panic!("{error}\n{context}"));
        let rounds = T::DTYPE == warpweft::DType::F32 && self.setup.precision == Precision::Tf32;
        let tolerance = if rounds { TF32_NORM_TOLERANCE } else { norm_tolerance(T::DTYPE) };
        crate::judge::<V>(&results, &self.expected, self.setup.fill == Fill::Integers, tolerance, &context);
        results
    }

    fn run(&self, candidate: &SddmmCandidate) -> warpweft::Result<Vec<f64>> {
        let Setup { a, b, value_strides, alpha, beta, has_factors, .. } = self.setup;
        let plan = candidate.plan()?.typed_mixed::<T, V>()?;
        let stream = plan.device().stream()?;
        let shape = [a.shape[0], self.old.len() / a.shape[0].max(1)];
        let place = |values: &[V]| Placed::new(&stream, values, &shape, &value_strides, 2);
        let unwritten = vec![V::from_f64(f64::NAN); self.old.len()];
        let (mut values, factors) = (place(if beta == 0.0 { &unwritten } else { &self.old }), place(&self.factors));
        let (a, b) = (a.place(&stream, &self.operands[0]), b.place(&stream, &self.operands[1]));
        let epilogue = SddmmEpilogue::new().alpha(alpha).accumulate(beta);
        let epilogue = if has_factors { epilogue.factors(factors.view()) } else { epilogue };
        plan.run_fused(&stream, a.view(), b.view(), values.view_mut(), epilogue)?;
        Ok(values.values(&stream))
    }
}
