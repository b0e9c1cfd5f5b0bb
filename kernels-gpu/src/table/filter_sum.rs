//! The second launch of a direct kernel's filter gradient, by whether it overlaps the launch before it.

use crate::ops::filter_sum::FilterSum;

rows! { ();
    filter_sum = FilterSum<false>;
    filter_sum_early = FilterSum<true>;
}
