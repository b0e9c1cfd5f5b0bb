//! Softmax over a pattern's rows, by type.

use crate::ops::sparse::softmax::Softmax;
use crate::tile::element::DType;

rows! { DType;
    softmax_{bf16,f16,f32,f64} = Softmax<T>;
}
