//! The copy into whole vectors, by whether it overlaps the launch before it.

use crate::ops::repack::Repack;

rows! { ();
    repack = Repack<false>;
    repack_early = Repack<true>;
}
