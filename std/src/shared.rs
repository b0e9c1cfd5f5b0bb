//! The memory that a block's threads share. It starts out unwritten.

use bytemuck::Pod;
use warpweft_kernels::instr::{generic, shared::Shared};

use crate::SliceMut;

/// A [`SliceMut`] of so many elements in static shared memory: `shared_array![f32; 256]`.
///
/// Each place where it is written has one array for the whole block, however often it is reached. A kernel's arrays may
/// have 48 KiB together. Each is aligned to 128 bytes or, if it has 1024, to those, as a swizzled tile must be.
#[macro_export]
macro_rules! shared_array {
    ($element:ty; $len:expr) => {
        $crate::SliceMut::<$element>::in_shared(
            $crate::ptr::Shared::static_array::<
                [$element; $len],
                { $crate::__private::array_key(::core::module_path!(), $crate::__private::next_number!()) },
            >(),
            const { $len },
        )
    };
}

/// The launch's dynamic shared memory, as many whole elements as it holds. It is aligned to 1024 bytes.
///
/// Every call gives the same memory. [`SliceMut::split_at`] and [`SliceMut::cast`] divide it.
pub fn dynamic_shared_slice<T: Pod>() -> SliceMut<'static, T> {
    SliceMut::in_shared(Shared::base(), Shared::dynamic_bytes() as usize / size_of::<T>())
}

/// The start of the launch's dynamic shared memory. The emulator cannot check accesses through it.
#[track_caller]
pub fn dynamic_shared_mem<T>() -> *mut T {
    let start = Shared::base().as_ptr();
    generic::will_escape(start, Shared::dynamic_bytes() as usize);
    start
}
