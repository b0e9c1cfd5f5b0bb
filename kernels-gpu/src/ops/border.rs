//! Reflect, replicate and circular padding along one axis: which element a position holds, and the inverse.
//!
//! Positions count from the axis's first element, so those of the padding before it are negative.

use core::ops::{Add, Mul, Sub};

use crate::prelude::*;

/// The signed integer in which a kernel counts positions.
pub trait Position: Pod + Ord + From<i8> + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {}

impl Position for i32 {}
impl Position for i64 {}

/// The padding of one axis. Position `p` of the padding holds element `slope × p + intercept`.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub struct Border<I> {
    /// The elements along the axis.
    pub size: I,
    /// The positions of padding before them and after them.
    pub widths: [I; 2],
    /// −1 to reflect, 0 to replicate, and 1 to wrap around.
    pub slope: I,
    /// The intercept of each side.
    pub intercepts: [I; 2],
    /// The position of the launch's index 0.
    pub origin: I,
}

// SAFETY: it is `repr(C)`, and all its fields are `I`s, so it has no padding.
unsafe impl<I: Position> Pod for Border<I> {}

impl<I: Position> Border<I> {
    /// That of an axis without such padding, along which each index stands for itself.
    pub fn none() -> Self {
        Self { slope: 1.into(), ..Self::zeroed() }
    }

    /// Whether it is not [`Self::none`].
    pub fn is_some(&self) -> bool {
        self.size > 0.into()
    }

    /// The element that an `index` along the padded axis holds.
    pub fn source(&self, index: I) -> I {
        let position = index + self.origin;
        let is_before = position < 0.into();
        let copied = self.slope * position + if is_before { self.intercepts[0] } else { self.intercepts[1] };
        if is_before || position >= self.size { copied } else { position }
    }

    /// The positions that hold the element with this `index`.
    fn copies(&self, index: I) -> Copies<I> {
        let (element, [zero, one]) = (index + self.origin, [0.into(), 1.into()]);
        let side = |start: I, width: I, intercept: I| {
            if self.slope == zero {
                return (start, if element == intercept { width } else { zero });
            }
            let position = self.slope * (element - intercept);
            (position, if start <= position && position < start + width { one } else { zero })
        };
        let before = side(zero - self.widths[0], self.widths[0], self.intercepts[0]);
        let after = side(self.size, self.widths[1], self.intercepts[1]);
        Copies { own: element, before: before.0, before_count: before.1, after: after.0, last: before.1 + after.1 }
    }
}

/// An element's own position, then a run of positions before the axis, and then one after it.
#[derive(Clone, Copy)]
struct Copies<I> {
    own: I,
    before: I,
    before_count: I,
    after: I,
    /// The number of the last of them all, where the element's own is 0.
    last: I,
}

impl<I: Position> Copies<I> {
    fn for_each(self, mut visit: impl FnMut(I)) {
        let (mut number, mut position) = (I::from(0), self.own);
        loop {
            visit(position);
            if number == self.last {
                return;
            }
            position = number + if number < self.before_count { self.before } else { self.after - self.before_count };
            number = number + 1.into();
        }
    }
}

/// Visits each position of the padded tensor that holds a `pixel`, in a fixed order that starts with the pixel's own.
pub fn for_each_copy<I: Position>(borders: &[Border<I>; 3], pixel: [I; 3], mut visit: impl FnMut([I; 3])) {
    let (columns, rows, planes) =
        (borders[0].copies(pixel[0]), borders[1].copies(pixel[1]), borders[2].copies(pixel[2]));
    planes.for_each(|z| rows.for_each(|y| columns.for_each(|x| visit([x, y, z]))));
}
