//! Depthwise convolution of 8-bit integers, by the lines of a group and the taps of a line, and the packing of its filter.

use crate::ops::conv::quantized_depthwise::{Depthwise, Spec, pack::Pack};

rows! { Option<Spec>;
    quantized_depthwise_3x2 = Depthwise<3, 2>;
    quantized_depthwise_3x3 = Depthwise<3, 3>;
    quantized_depthwise_3x5 = Depthwise<3, 5>;
    quantized_depthwise_4x7 = Depthwise<4, 7>;
    quantized_depthwise_pack = Pack;
}
