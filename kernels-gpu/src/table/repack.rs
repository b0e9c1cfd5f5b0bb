//! The copy into whole vectors, by whether it also pads and whether it is of bytes.

use crate::ops::repack::{PaddingRepack, Repack, Spec};

rows! { Spec;
    repack = Repack<false>;
    repack_padding = PaddingRepack<false>;
    repack_bytes = Repack<true>;
    repack_padding_bytes = PaddingRepack<true>;
}
