//! The copy into whole vectors, by whether it also pads.

use crate::ops::repack::{PaddingRepack, Repack};

rows! { bool;
    repack = Repack;
    repack_padding = PaddingRepack;
}
