//! Sparse patterns, and the operations on them.

pub mod attention;
mod cache;
pub mod pattern;
mod plan;
pub mod products;
pub mod softmax;

/// The strides of a new tensor. If its heads lie `side_by_side`, its second axis is the outermost.
fn strides_of_result(shape: &[usize], side_by_side: bool) -> Vec<usize> {
    let span = |axes: &[usize]| axes.iter().map(|&size| size.max(1)).product();
    let mut strides: Vec<usize> = (1..=shape.len()).map(|axis| span(&shape[axis..])).collect();
    if side_by_side {
        (strides[0], strides[1]) = (strides[1], strides[1] * shape[0].max(1));
    }
    strides
}
