//! The second launch of a sum whose parts are packed tensors, by the type of the sums, and by whether it overlaps the
//! launch before it.

use crate::ops::part_sum::PartSum;

rows! { usize;
    part_sum_f32 = PartSum<f32, false>;
    part_sum_f32_early = PartSum<f32, true>;
    part_sum_f64 = PartSum<f64, false>;
}
