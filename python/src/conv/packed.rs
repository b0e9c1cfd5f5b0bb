//! The options of the operators that compiled graphs call. They come as one list, as the dispatcher spends more time on
//! 21 arguments than a launch takes.

use std::array;

use warpweft::Layout;

use crate::activation::Function;
use crate::torch::cxx::Geometry;
use crate::torch::stack::{Argument, arguments};

arguments! {
    pub struct Listed {
        /// As `_Options.packed` in `_conv.py` lists them.
        options: Vec<i64>,
        slope: Option<f64>,
    }
}

/// In a schema, it is `int[] options, float? slope`.
pub struct Packed {
    pub geometry: Geometry,
    pub function: Function,
    pub is_residual_last: bool,
    pub saves_pre_activation: bool,
    pub channels_last: bool,
}

impl Packed {
    pub fn layout(&self) -> Layout {
        if self.channels_last { Layout::ChannelsLast } else { Layout::ChannelsFirst }
    }
}

impl Argument for Packed {
    const WORDS: usize = Listed::WORDS;

    unsafe fn take(words: &[u64]) -> Self {
        // SAFETY: the caller's contract.
        let Listed { options, slope } = unsafe { Listed::take(words) };
        // Too few numbers make a geometry that is declined.
        let (&[transposed, groups, activation, is_residual_last, saves_pre_activation, channels_last], lists) =
            options.split_first_chunk().unwrap_or((&[0; 6], &[]));
        let rank = lists.len() / 4;
        let [stride, padding, dilation, output_padding] = array::from_fn(|i| lists[i * rank..][..rank].to_vec());
        Self {
            geometry: Geometry { stride, padding, dilation, transposed: transposed != 0, output_padding, groups },
            function: Function { number: activation, slope },
            is_residual_last: is_residual_last != 0,
            saves_pre_activation: saves_pre_activation != 0,
            channels_last: channels_last != 0,
        }
    }
}
