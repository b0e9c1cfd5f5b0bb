//! Tensors on the host, and the orders in which their elements can be visited.

use std::cmp::Reverse;
use std::fmt;
use std::num::IntErrorKind;
use std::ops::Deref;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use serde::Serialize;

/// Elements packed in logical order, the last axis innermost.
pub struct Tensor<T> {
    pub shape: Shape,
    pub values: Vec<T>,
}

/// One number for each axis. It prints and parses as `8x64x56x56`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Shape(pub Vec<usize>);

impl Shape {
    /// What may stand between two axes.
    pub const SEPARATORS: [char; 4] = ['x', 'X', '×', ','];

    /// The number of elements. Where that overflows it is `usize::MAX`, which no file or memory holds.
    pub fn elements(&self) -> usize {
        self.iter().copied().fold(1, usize::saturating_mul)
    }

    /// The strides of a tensor that is packed in logical order.
    pub fn packed_strides(&self) -> Vec<usize> {
        (0..self.len()).map(|axis| self[axis + 1..].iter().copied().fold(1, usize::saturating_mul)).collect()
    }

    /// The logical index of each element, in the order of a packed layout with these strides.
    pub fn in_memory_order(&self, strides: &[usize]) -> Walk {
        let mut outermost_first: Vec<_> = (0..self.len()).collect();
        outermost_first.sort_by_key(|&axis| Reverse(strides[axis]));
        self.walk(outermost_first)
    }

    /// The logical index of each element, with the axes nested in the given order, outermost first.
    pub fn walk(&self, order: impl IntoIterator<Item = usize>) -> Walk {
        let steps = self.packed_strides();
        let axes = order.into_iter().filter(|&axis| self[axis] > 1);
        let axes = axes.map(|axis| Counter { size: self[axis], step: steps[axis], position: 0 }).collect();
        Walk { axes, index: 0, left: self.elements() }
    }

    /// The logical index of the element whose position along each axis is `position(axis, size)`.
    pub fn index(&self, mut position: impl FnMut(usize, usize) -> usize) -> usize {
        self.iter().enumerate().fold(0, |index, (axis, &size)| index * size + position(axis, size))
    }

    /// The position along each axis of the element with this logical index.
    pub fn position(&self, mut index: usize) -> Vec<usize> {
        let mut position = self.0.clone();
        for size in position.iter_mut().rev() {
            (index, *size) = (index / *size, index % *size);
        }
        position
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.iter().map(usize::to_string).collect();
        f.write_str(&if sizes.is_empty() { "()".into() } else { sizes.join("x") })
    }
}

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split(Self::SEPARATORS).map(parse_size).collect::<Result<_>>().map(Self)
    }
}

pub fn parse_size(text: &str) -> Result<usize> {
    text.trim().parse::<usize>().map_err(|error| match error.kind() {
        IntErrorKind::Empty => anyhow!("a number is missing"),
        IntErrorKind::PosOverflow => anyhow!("{text} overflows {} bits", usize::BITS),
        _ => anyhow!("`{text}` is not a whole number from 0 up"),
    })
}

/// An odometer over a [`Shape`], which yields logical indices.
pub struct Walk {
    axes: Vec<Counter>,
    index: usize,
    left: usize,
}

struct Counter {
    size: usize,
    step: usize,
    position: usize,
}

impl Iterator for Walk {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        self.left = self.left.checked_sub(1)?;
        let index = self.index;
        for axis in self.axes.iter_mut().rev() {
            if axis.position + 1 < axis.size {
                (axis.position, self.index) = (axis.position + 1, self.index + axis.step);
                break;
            }
            (axis.position, self.index) = (0, self.index - axis.position * axis.step);
        }
        Some(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_follows_the_strides() {
        let channels_last: Vec<_> = Shape(vec![2, 2, 1, 3]).in_memory_order(&[6, 1, 6, 2]).collect();
        assert_eq!(channels_last, [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]);
        assert_eq!(Shape(vec![2, 0, 3]).walk(0..3).count(), 0);
        assert_eq!(Shape(vec![]).walk([]).collect::<Vec<_>>(), [0]);
    }

    #[test]
    fn an_index_and_a_position_convert_both_ways() {
        let shape = Shape(vec![2, 3, 4]);
        assert_eq!(shape.position(21), [1, 2, 1]);
        assert_eq!(shape.index(|axis, _| [1, 2, 1][axis]), 21);
    }
}
