//! The ways to see a normalisation's tensors as tables of vectors, in which an element's channel depends only on its column.
//!
//! [`warpweft_kernels::ops::norm::tile`] defines the words.

use warpweft_kernels::ops::norm::cursor::{self, AXES, Tensor};

use crate::NormOperand;
use crate::norm::problem::Problem;
use crate::prelude::*;

/// The stride of each [`NormOperand`], in elements.
type Strides = [u64; NormOperand::ALL.len()];

#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub size: u64,
    strides: Strides,
}

impl Axis {
    const UNIT: Self = Self { size: 1, strides: [0; _] };

    /// The same axis in groups of `count`, if they are whole.
    fn grouped(self, count: u64) -> Option<Self> {
        let strides = self.strides.map(|stride| if self.size > count { stride * count } else { 0 });
        self.size.is_multiple_of(count).then_some(Self { size: self.size / count, strides })
    }

    /// This axis and an `outer` one as one, if that goes on where this ends.
    fn joined(self, outer: Self) -> Option<Self> {
        let continues = outer.size == 1 || outer.strides == self.strides.map(|stride| stride.saturating_mul(self.size));
        continues.then_some(Self { size: self.size * outer.size, ..self })
    }

    pub fn has_stride(self, stride: u64) -> bool {
        self.strides == [stride; _]
    }
}

#[derive(Clone, Debug)]
pub(super) struct View {
    /// What a column is, in the plural.
    pub name: &'static str,
    /// The elements of a vector.
    pub vector: u64,
    images: Axis,
    pub columns: Axis,
    /// At least one axis, innermost first.
    pub rows: Vec<Axis>,
    pub ranks_innermost: bool,
    /// The cells of a vector.
    pub cells: u64,
    /// The cells of a channel.
    pub run: u64,
    /// How often a row has each channel.
    pub pixels: u64,
}

impl View {
    /// In single elements, which suits any strides.
    pub fn of_elements(problem: &Problem) -> Result<Self> {
        let axis = |index: usize| {
            // An operand that the pass does not use must not hinder it.
            let used = NormOperand::ALL.map(|it| if problem.uses(it) { it } else { NormOperand::Input });
            let strides = used.map(|operand| problem.tensors[operand as usize].strides[index]);
            if problem.shape[index] == 1 { Axis::UNIT } else { Axis { size: problem.shape[index], strides } }
        };
        let reduced = (2..problem.shape.len()).chain(problem.is_batch.then_some(0));
        let (mut rows, result) =
            (reduced.map(axis).filter(|axis| axis.size > 1).collect::<Vec<_>>(), problem.result() as usize);
        rows.sort_by_key(|axis| axis.strides[result]);
        rows.dedup_by(|outer, inner| inner.joined(*outer).map(|both| *inner = both).is_some());
        if rows.len() > AXES {
            let (shape, count) = (&problem.shape, rows.len());
            return Err(Error::Unsupported(format!(
                "the strides of {shape:?} leave {count} separate axes to reduce over, but the most is {AXES}"
            )));
        }
        rows.extend(rows.is_empty().then_some(Axis::UNIT));
        let (images, columns) = (if problem.is_batch { Axis::UNIT } else { axis(0) }, axis(1));
        let ranks_innermost = rows[0].size > 1 && !(1..rows[0].strides[result]).contains(&columns.strides[result]);
        Ok(Self { name: "channels", vector: 1, images, columns, rows, ranks_innermost, cells: 1, run: 1, pixels: 1 })
    }

    /// The same, with any axis of the rows that is too long for the kernels' counters as the outermost.
    pub fn countable(mut self) -> Self {
        self.rows.sort_by_key(|axis| axis.size > Divisor::MAX.into());
        self
    }

    /// Given the view of single elements, those of aligned vectors of so many.
    pub fn in_vectors(&self, vector: u64) -> Vec<Self> {
        let views = [self.of_channel_vectors(vector), self.of_planes(vector), self.of_whole_images(vector)];
        let fits = |view: &Self| {
            let mut strides = view.rows.iter().chain([&view.images, &view.columns]).flat_map(|axis| axis.strides);
            strides.all(|stride| stride.is_multiple_of(vector))
                && view.rows.len() <= 2
                && view.inner_axes().iter().map(|axis| axis.size).fold(view.columns.size * view.cells, u64::max)
                    <= Divisor::MAX.into()
        };
        views.into_iter().flatten().map(|view| Self { vector, ..view }).filter(fits).collect()
    }

    fn of_channel_vectors(&self, vector: u64) -> Option<Self> {
        let pixels = (vector >> self.columns.size.trailing_zeros()).max(1);
        let row = self.columns.joined(Axis { size: pixels, ..self.rows[0] }).filter(|row| row.has_stride(1))?;
        let (name, columns, rows) = ("vectors of channels", row.grouped(vector)?, self.rows_in_groups(pixels)?);
        Some(Self { name, columns, rows, ranks_innermost: false, cells: vector, pixels, ..*self })
    }

    fn of_planes(&self, vector: u64) -> Option<Self> {
        let rows = self.rows_in_groups(vector).filter(|_| self.rows[0].has_stride(1))?;
        Some(Self { name: "planes", rows, ranks_innermost: true, ..*self })
    }

    fn of_whole_images(&self, vector: u64) -> Option<Self> {
        let (plane, outer) = self.rows.split_first()?;
        let columns = plane.joined(self.columns).filter(|image| image.has_stride(1))?.grouped(vector)?;
        let (name, rows) = ("vectors across planes", if outer.is_empty() { vec![Axis::UNIT] } else { outer.into() });
        Some(Self { name, columns, rows, ranks_innermost: false, cells: vector, run: plane.size, ..*self })
    }

    fn rows_in_groups(&self, count: u64) -> Option<Vec<Axis>> {
        Some([&[self.rows[0].grouped(count)?], &self.rows[1..]].concat())
    }

    pub fn row_count(&self) -> u64 {
        self.rows.iter().map(|axis| axis.size).product()
    }

    /// The axes of the rows without the outermost.
    pub fn inner_axes(&self) -> &[Axis] {
        &self.rows[..self.rows.len() - 1]
    }

    /// The inner axes as the kernels take them, for a thread whose rows are `step` apart, and the step along the outermost.
    pub fn axes(&self, mut step: u64) -> ([cursor::Axis; AXES - 1], u64) {
        let axes = std::array::from_fn(|axis| {
            let size = self.inner_axes().get(axis).map_or(1, |axis| axis.size);
            let hop = step % size;
            step /= size;
            cursor::Axis { size: WideDivisor::new(size), hop }
        });
        (axes, step)
    }

    /// Each [`NormOperand`] as the kernels take it, without its address. A hop may leave the tensor, so strides wrap.
    pub fn tensors(&self, step: u64, element_bytes: u64) -> [Tensor; NormOperand::ALL.len()] {
        let (axes, outer_hop) = self.axes(step);
        std::array::from_fn(|operand| {
            let bytes = |axis: &Axis| axis.strides[operand] * element_bytes;
            let strides: Vec<_> = self.rows.iter().map(bytes).collect();
            let [image_stride, column_stride] = [&self.images, &self.columns].map(bytes);
            let outer_stride = strides[strides.len() - 1];
            let hop = outer_hop.wrapping_mul(outer_stride);
            let mut tensor = Tensor { image_stride, column_stride, outer_stride, hop, ..Tensor::zeroed() };
            for (i, (axis, pair)) in axes.iter().zip(strides.windows(2)).enumerate() {
                (tensor.inner_strides[i], tensor.hop) = (pair[0], tensor.hop.wrapping_add(axis.hop * pair[0]));
                tensor.wraps[i] = pair[1].wrapping_sub(axis.size.get().wrapping_mul(pair[0]));
            }
            tensor
        })
    }
}
