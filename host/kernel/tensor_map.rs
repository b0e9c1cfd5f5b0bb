//! The argument through which a user's kernel copies boxes of a tensor with TMA.

use warpweft_std::tma::TensorMapRef;

use super::arguments::{Argument, Packed};
use crate::View;
use crate::backend::launch::{MapCopy, MapLayout};
use crate::prelude::*;

const MAX_RANK: usize = 5;
const MAX_BOX_SIZE: u32 = 256;

/// A packed tensor, and the box of it that one TMA load copies. It is the argument for a `TensorMapRef`.
///
/// Axes go from the innermost out, as in CUDA. What a box has outside the tensor arrives as zeros.
#[derive(Clone, Debug)]
#[must_use]
pub struct TensorMap<'a, T> {
    tensor: View<'a, T>,
    sizes: Vec<usize>,
    box_sizes: Vec<u32>,
    swizzle_bytes: u32,
}

impl<'a, T: Pod> TensorMap<'a, T> {
    /// For a tensor of these `sizes`, with 1 to 5 axes. The launch checks TMA's rules: the tensor's address, its rows and the
    /// box's are multiples of 16 bytes, and no side of the box passes 256.
    pub fn tiled<const RANK: usize>(
        tensor: impl Into<View<'a, T>>,
        sizes: [usize; RANK],
        box_sizes: [u32; RANK],
    ) -> Self {
        const { assert!(RANK >= 1 && RANK <= MAX_RANK, "a tensor map has 1 to 5 axes") };
        const { assert!(matches!(size_of::<T>(), 1 | 2 | 4 | 8), "a tensor map's elements have 1, 2, 4 or 8 bytes") };
        Self { tensor: tensor.into(), sizes: sizes.into(), box_sizes: box_sizes.into(), swizzle_bytes: 0 }
    }

    /// Swizzles the box in shared memory, as `wgmma` needs. Its rows then have exactly these 32, 64 or 128 `bytes`.
    pub fn swizzle(self, bytes: u32) -> Self {
        Self { swizzle_bytes: bytes, ..self }
    }

    fn layout(&self, name: &str, address: u64) -> Result<MapLayout> {
        let Self { tensor, sizes, box_sizes, swizzle_bytes } = self;
        let (size, len) = (size_of::<T>() as u64, tensor.len());
        let elements = sizes.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
        require!(
            elements.is_some_and(|elements| (1..=len).contains(&elements))
                && sizes.iter().all(|&it| it as u64 <= 1 << 32),
            "the tensor of `{name}` has the sizes {sizes:?}, which must be from 1 to 2^32 and fit its {len} elements"
        );
        require!(
            box_sizes.iter().all(|size| (1..=MAX_BOX_SIZE).contains(size)),
            "the box of `{name}` has the sizes {box_sizes:?}, but each must be from 1 to {MAX_BOX_SIZE}"
        );
        let (row, box_row) = (sizes[0] as u64 * size, u64::from(box_sizes[0]) * size);
        let pitch = if sizes.len() > 1 { row } else { 0 };
        for (what, bytes) in [("address", address), ("row, in bytes,", pitch), ("box's row, in bytes,", box_row)] {
            require!(
                bytes.is_multiple_of(VECTOR_BYTES),
                "the {what} of `{name}` is {bytes}, but must be a multiple of 16"
            );
        }
        require!(
            *swizzle_bytes == 0 || (matches!(swizzle_bytes, 32 | 64 | 128) && box_row == u64::from(*swizzle_bytes)),
            "the swizzle of `{name}` has {swizzle_bytes} bytes and its box's row {box_row}, but both must have 32, 64 or 128"
        );
        let sizes: Vec<_> = sizes.iter().map(|&size| size as u64).collect();
        Ok(MapLayout {
            element_bytes: size as u32,
            byte_strides: (1..sizes.len()).map(|axis| size * sizes[..axis].iter().product::<u64>()).collect(),
            sizes,
            swizzle_bytes: *swizzle_bytes,
            rounds_to_tf32: false,
            copy: MapCopy::Tiled(box_sizes.clone()),
        })
    }
}

#[diagnostic::do_not_recommend]
impl<T: Pod> Argument<TensorMapRef> for TensorMap<'_, T> {
    fn pack(self, packed: &mut Packed<'_>) -> Result<()> {
        let [address, _] = packed.read(self.tensor)?;
        packed.push(packed.stream.backend().tensor_map(&self.layout(packed.name(), address)?, address)?);
        Ok(())
    }
}
