//! Causal convolution: the vector kernels of each layout, the one for a single position, and the general ones.

use crate::ops::conv::causal::{Spec, channels_first, channels_last, general, step};

rows! { Spec;
    conv_causal_ncl_{bf16,f16} = channels_first::Fprop<T, 8, 4>;
    conv_causal_ncl_f32 = channels_first::Fprop<f32, 4, 4>;
    conv_causal_nlc_{bf16,f16} = channels_last::Fprop<T, 4, 16>;
    conv_causal_nlc_f32 = channels_last::Fprop<f32, 4, 8>;
    conv_causal_ncl_backward_{bf16,f16} = channels_first::Backward<T, 8, 11, 2>;
    conv_causal_ncl_backward_f32 = channels_first::Backward<f32, 4, 7, 2>;
    conv_causal_nlc_backward_{bf16,f16} = channels_last::Backward<T, 4, 8>;
    conv_causal_nlc_backward_f32 = channels_last::Backward<f32, 4, 4>;
    conv_causal_step_{bf16,f16,f32} = step::Step<T>;
    conv_causal_{bf16,f16,f32,f64} = general::Fprop<T>;
    conv_causal_dgrad_{bf16,f16,f32,f64} = general::Dgrad<T>;
    conv_causal_wgrad_{bf16,f16,f32,f64} = general::Wgrad<T>;
}
