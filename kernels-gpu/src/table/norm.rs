//! Batch and group normalisation. The planner takes the first row that suits, so Hopper's come first.

use crate::ops::norm::{Backward, Forward, Spec, merge::Merge, tiled::Tiled};

rows! { Spec;
    norm_hopper_{bf16,f16} = Tiled<T, Forward, 8, true>;
    norm_hopper_f32 = Tiled<f32, Forward, 4, true>;
    norm_hopper_backward_{bf16,f16} = Tiled<T, Backward, 8, true>;
    norm_hopper_backward_f32 = Tiled<f32, Backward, 4, true>;
    norm_vector_{bf16,f16} = Tiled<T, Forward, 8, false>;
    norm_vector_f32 = Tiled<f32, Forward, 4, false>;
    norm_vector_backward_{bf16,f16} = Tiled<T, Backward, 8, false>;
    norm_vector_backward_f32 = Tiled<f32, Backward, 4, false>;
    norm_{bf16,f16,f32,f64} = Tiled<T, Forward, 1, false>;
    norm_backward_{bf16,f16,f32,f64} = Tiled<T, Backward, 1, false>;
    norm_merge_{bf16,f16,f32,f64} = Merge<T, Forward>;
    norm_merge_backward_{bf16,f16,f32,f64} = Merge<T, Backward>;
}
