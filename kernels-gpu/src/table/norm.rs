//! Batch and group normalisation. The planner takes the first row that suits, so the newest tier comes first.

use crate::ops::norm::{Backward, Forward, Spec, merge::Merge, tiled::Tiled};

rows! { Spec;
    norm_hopper_{bf16,f16} = Tiled<T, Forward, 8, 90>;
    norm_hopper_f32 = Tiled<f32, Forward, 4, 90>;
    norm_hopper_backward_{bf16,f16} = Tiled<T, Backward, 8, 90>;
    norm_hopper_backward_f32 = Tiled<f32, Backward, 4, 90>;
    norm_ampere_{bf16,f16} = Tiled<T, Forward, 8, 80>;
    norm_ampere_f32 = Tiled<f32, Forward, 4, 80>;
    norm_ampere_backward_{bf16,f16} = Tiled<T, Backward, 8, 80>;
    norm_ampere_backward_f32 = Tiled<f32, Backward, 4, 80>;
    norm_volta_{bf16,f16} = Tiled<T, Forward, 8, 70>;
    norm_volta_f32 = Tiled<f32, Forward, 4, 70>;
    norm_volta_backward_{bf16,f16} = Tiled<T, Backward, 8, 70>;
    norm_volta_backward_f32 = Tiled<f32, Backward, 4, 70>;
    norm_{bf16,f16,f32,f64} = Tiled<T, Forward, 1, 70>;
    norm_backward_{bf16,f16,f32,f64} = Tiled<T, Backward, 1, 70>;
    norm_merge_{bf16,f16,f32,f64} = Merge<T, Forward>;
    norm_merge_backward_{bf16,f16,f32,f64} = Merge<T, Backward>;
}
