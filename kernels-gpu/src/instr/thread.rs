//! A thread's place in the grid, and barriers among the threads of a block.

macro_rules! special_registers {
    ($($what:literal, $model:ident: $($name:ident = $intrinsic:ident[$axis:literal]),+;)*) => {$($(
        #[doc = concat!($what, ", along the axis in the function's name.")]
        #[inline(always)]
        pub fn $name() -> u32 {
            // SAFETY: reads a special register.
            by_back_end! { gpu: unsafe { core::arch::nvptx::$intrinsic() }, emulator: isa::$model($axis) }
        }
    )+)*};
}

special_registers! {
    "The thread's index in its block", thread_idx:
        thread_idx_x = _thread_idx_x[0], thread_idx_y = _thread_idx_y[1], thread_idx_z = _thread_idx_z[2];
    "The block's index in the grid", block_idx:
        block_idx_x = _block_idx_x[0], block_idx_y = _block_idx_y[1], block_idx_z = _block_idx_z[2];
    "The number of threads in a block", block_dim:
        block_dim_x = _block_dim_x[0], block_dim_y = _block_dim_y[1], block_dim_z = _block_dim_z[2];
    "The number of blocks in the grid", grid_dim:
        grid_dim_x = _grid_dim_x[0], grid_dim_y = _grid_dim_y[1], grid_dim_z = _grid_dim_z[2];
}

/// Waits for every thread of the block that has not exited, and orders memory accesses among them.
///
/// # Safety
///
/// Collective over the block.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn sync_threads() {
    collective! { gpu: asm!("bar.sync 0;"), emulator: isa::sync_threads() }
}

/// The named barriers of a block.
pub const BARRIERS: u32 = 16;

/// Arrives at barrier `id` and waits until `threads` have arrived.
///
/// # Safety
///
/// Collective over the warp. `id` is 1 to 15, and all who use it give the same multiple of 32 as `threads`.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn barrier_sync(id: u32, threads: u32) {
    collective! {
        gpu: asm!("bar.sync {}, {};", in(reg32) id, in(reg32) threads),
        emulator: isa::barrier_sync(id, threads),
    }
}

/// Arrives at barrier `id` without waiting.
///
/// # Safety
///
/// Collective over the warp. `id` is 1 to 15, and all who use it give the same multiple of 32 as `threads`.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn barrier_arrive(id: u32, threads: u32) {
    collective! {
        gpu: asm!("bar.arrive {}, {};", in(reg32) id, in(reg32) threads),
        emulator: isa::barrier_arrive(id, threads),
    }
}

/// Lets the next kernel on the stream start while this one still runs. Without PDL, it does nothing.
///
/// # Safety
///
/// Called from a running kernel.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn launch_dependents() {
    instruction! { gpu: asm!("griddepcontrol.launch_dependents;"), emulator: isa::launch_dependents() }
}

/// Waits until the kernel before this one has ended and its writes are visible. Without PDL, it does nothing.
///
/// # Safety
///
/// Called from a running kernel that never uses [`Global::load_constant`](super::global::Global::load_constant), which
/// ptxas may move above the wait.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn wait_for_predecessor() {
    instruction! { gpu: asm!("griddepcontrol.wait;"), emulator: isa::wait_for_predecessor() }
}

/// What a kernel with [`PDL`](crate::kernel::Kernel::PDL) calls after its set-up, before it touches global memory.
///
/// Any tier may: the PTX builder comments both instructions out, and the loader restores them for devices with PDL.
///
/// # Safety
///
/// Called from a running kernel that never uses [`Global::load_constant`](super::global::Global::load_constant).
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn launch_dependents_and_wait() {
    launch_dependents();
    wait_for_predecessor();
}

/// Returns registers to the block's pool, leaving `COUNT` a thread (`sm_90a`).
///
/// # Safety
///
/// Collective over the warpgroup. `COUNT` is a multiple of 8 from 24 up.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn shrink_registers<const COUNT: u32>() {
    collective! {
        gpu: asm!("setmaxnreg.dec.sync.aligned.u32 {};", const COUNT),
        emulator: isa::set_max_registers(COUNT),
    }
}

/// Takes registers from the block's pool, up to `COUNT` a thread, waiting until they are free (`sm_90a`).
///
/// # Safety
///
/// Collective over the warpgroup. `COUNT` is a multiple of 8 up to 256, and other warpgroups return enough.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn grow_registers<const COUNT: u32>() {
    collective! {
        gpu: asm!("setmaxnreg.inc.sync.aligned.u32 {};", const COUNT),
        emulator: isa::set_max_registers(COUNT),
    }
}
