//! The general fprop and dgrad, by type and by output channels a thread. Then wgrad, by what it reads and writes. Then
//! the same for reflect, replicate and circular padding.

use crate::ops::conv::direct::{Spec, fprop::Fprop, wgrad::Wgrad};

rows! { Spec;
    conv_direct_{bf16,f16,f32,f64}_x1 = Fprop<T, 1, false>;
    conv_direct_{bf16,f16,f32,f64}_x8 = Fprop<T, 8, false>;
    conv_wgrad_{bf16,f16,f32,f64} = Wgrad<T, T, false>;
    conv_wgrad_{bf16,f16}_to_f32 = Wgrad<T, f32, false>;

    conv_direct_borders_{bf16,f16,f32,f64}_x1 = Fprop<T, 1, true>;
    conv_direct_borders_{bf16,f16,f32,f64}_x8 = Fprop<T, 8, true>;
    conv_wgrad_borders_{bf16,f16,f32,f64} = Wgrad<T, T, true>;
    conv_wgrad_borders_{bf16,f16}_to_f32 = Wgrad<T, f32, true>;
}
