//! The second launch of a split reduction, by the result's type and by whether it overlaps the launch before it.

use half::{bf16, f16};

use crate::ops::split_sum::SplitSum;
use crate::tile::element::DType;

rows! { DType;
    split_sum_bf16 = SplitSum<bf16, false>;
    split_sum_f16 = SplitSum<f16, false>;
    split_sum_f32 = SplitSum<f32, false>;
    split_sum_bf16_early = SplitSum<bf16, true>;
    split_sum_f16_early = SplitSum<f16, true>;
    split_sum_f32_early = SplitSum<f32, true>;
}
