//! The gradient of reflect, replicate and circular padding, by the result's type.

use crate::ops::conv::unpad::Unpad;
use crate::tile::element::DType;

rows! { DType;
    unpad_{bf16,f16,f32} = Unpad<T, 16>;
    unpad_{f64} = Unpad<T, 8>;
}
