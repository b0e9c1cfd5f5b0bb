//! The copy into packed rows, by the size of an element.

use crate::ops::repack::Repack;

rows! { usize;
    repack_b16 = Repack<u16>;
    repack_b32 = Repack<u32>;
    repack_b64 = Repack<u64>;
}
