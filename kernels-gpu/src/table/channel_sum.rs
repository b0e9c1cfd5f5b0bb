//! The sum of each channel: of a tensor, and of its gradient through an activation.

use crate::ops::conv::channel_sum::ChannelSum;

rows! { bool;
    channel_sum = ChannelSum<false>;
    channel_sum_activation = ChannelSum<true>;
}
