//! Small pointwise layers, by type.

use crate::ops::conv::gemv::Gemv;
use crate::tile::element::DType;

rows! { DType;
    conv_gemv_{bf16,f16,f32,f64} = Gemv<T>;
}
