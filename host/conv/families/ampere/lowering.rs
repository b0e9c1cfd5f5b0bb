//! A GEMM's operands as the kernels read them, whatever the tile.

use warpweft_kernels::gemm::split_k::FRAGMENT_ROWS;

use crate::conv::families::gemm::{Gathering, Packing};
use crate::conv::families::prelude::*;

pub(super) struct Lowering {
    /// The GEMM, with its operands repacked into whole vectors where they need it.
    pub gemm: Arc<Gemm>,
    pub gathering: Gathering,
}

impl Lowering {
    pub fn new(gemm: &Gemm, target: &Target) -> Result<Self, String> {
        let elements = VECTOR_BYTES / gemm.a.element_bytes;
        // A vector that went past the end of an axis would bring in whatever lies there.
        let is_whole = |view: &View, axis: usize| view.sizes[axis].is_multiple_of(elements);
        let in_place = |view: &View| view.has_vectors_along(CHANNEL) && is_whole(view, CHANNEL);
        let b_is_mn_major = gemm.pass != Pass::Filter
            && !gemm.is_quantized()
            && gemm.b.has_vectors_along(OUTER)
            && [OUTER, CHANNEL].iter().all(|&axis| is_whole(&gemm.b, axis));
        let stays = [in_place(&gemm.a), b_is_mn_major || in_place(&gemm.b)];
        let gemm = gemm.repacked(stays.map(|stays| (!stays).then_some(Packing::Channels(VECTOR_BYTES))), target)?;
        let gathering = Gathering::new(&gemm, elements, FRAGMENT_ROWS.into(), b_is_mn_major)?;
        Ok(Self { gemm: Arc::new(gemm), gathering })
    }
}
