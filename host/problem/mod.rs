//! What the problems of all operations are stated in.

pub(crate) mod element;
pub(crate) mod strides;
