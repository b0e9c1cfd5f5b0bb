//! The fitted constants of the cost models. `docs/calibration.md` says how to refit them.
//!
//! Only the command, `warpweft-fit` and `refit` may use this module from outside. None of it is public API.
//!
//! The constants are effective values, which hold only together. All are positive. A name ends in its unit, or in:
//!
//! - `share`: a fraction of the device's peak clock or bandwidth, which passes 1 where L2 helps;
//! - `penalty`: an extra cost as a fraction of the ordinary one, so that 0.2 is 20% more;
//! - `factor`: a multiple of the ordinary cost;
//! - `sharpness`: the exponent of a `soft_max`.
//!
//! In every model that has them, `clock_share` is the clock that its kernels sustain, and `memory_share` the bandwidth
//! that they reach.

pub mod file;
#[cfg(feature = "emulator")]
pub mod hooks;

use std::slice;

use crate::Arch;

/// The table of each measured architecture. Any other borrows the first, which holds only as far as cycles and shares
/// carry over.
static TABLES: &[(Arch, Calibration)] = &[(Arch::Sm90, include!("sm_90.rs"))];

impl Calibration {
    /// The table that plans for `arch` use.
    pub fn of(arch: Arch) -> &'static Self {
        &TABLES.iter().find(|(measured, _)| *measured == arch).unwrap_or(&TABLES[0]).1
    }
}

/// One field of a [`Calibration`].
pub struct Field<'a> {
    /// The name of its cost model, and of that model's struct.
    pub model: [&'static str; 2],
    pub name: &'static str,
    pub values: &'a mut [f64],
}

/// Declares a struct for each cost model, which starts with `launch_us`, and [`Calibration`] with a field for each.
macro_rules! models {
    ($(#[$about:meta] $model:ident: $Model:ident { $($fields:tt)* })*) => {
        models! { @ $(#[$about] $model: $Model { #[doc = "The fixed cost of a launch."] launch_us: f64, $($fields)* })* }
    };
    (@ $(#[$about:meta] $model:ident: $Model:ident { $($(#[$doc:meta])? $name:ident: $type:ty,)* })*) => {
        /// The constants of every cost model, for one architecture.
        #[derive(Clone, Copy, PartialEq, derive_more::Debug)]
        pub struct Calibration {
            $(#[$about] #[debug(skip)] pub $model: $Model,)*
        }

        impl Calibration {
            /// Every field, in order.
            pub fn fields(&mut self) -> Vec<Field<'_>> {
                vec![$($(Field {
                    model: [stringify!($model), stringify!($Model)],
                    name: stringify!($name),
                    values: bytemuck::cast_slice_mut(slice::from_mut(&mut self.$model.$name)),
                },)*)*]
            }
        }

        $(
            #[$about]
            #[derive(Clone, Copy, Debug, PartialEq)]
            pub struct $Model {
                $($(#[$doc])? pub $name: $type,)*
            }
        )*
    };
}

models! {
    /// The implicit GEMM on `wgmma`.
    hopper: Hopper {
        clock_share: f64,
        /// What a `wgmma` spends reading its 64 rows of the A tile, which narrow tiles cannot hide.
        a_read_cycles: f64,
        /// What TMA brings one multiprocessor.
        copy_bytes_per_cycle: f64,
        /// The least time of a k-tile, however small: in fprop and dgrad, and in wgrad.
        k_tile_cycles: [f64; 2],
        /// What each TMA copy adds to the least time of a k-tile.
        copy_issue_cycles: f64,
        /// The latency of a copy, which the stages in flight must cover.
        copy_latency_cycles: f64,
        /// For copying rows that straddle cache lines: of A, and of B.
        ragged_copy_penalty: [f64; 2],
        /// What a warp takes to gather a slab: once, and for each of a lane's copies.
        gather_cycles: [f64; 2],
        /// How long each of those copies keeps shared memory from the MMAs.
        gather_shared_cycles: f64,
        /// What a warp takes to transpose half a box of a TF32 B tile.
        transpose_cycles: f64,
        /// How long that keeps shared memory from the MMAs.
        transpose_shared_cycles: f64,
        /// What blocks lose to each other for every hundred bytes that each copies.
        contention_cycles: f64,
        /// The time until the first k-tile has landed, as a multiple of the time of copying one.
        fill_k_tiles: f64,
        /// What a consumer stores: vectors along N, vectors along M, elements along M, partials, and elements along N.
        store_bytes_per_cycle: [f64; 5],
        /// What an epilogue that is not plain adds to each accumulator's store: if it loads vectors ahead, and if not.
        fusion_cycles: [f64; 2],
        /// For a consumer's stores of single elements, per element of the gap between them.
        spaced_store_penalty: f64,
        /// For MMAs that take A from registers: cooperative, and ping-pong.
        register_a_penalty: [f64; 2],
        /// What the three MMAs of a 3xTF32 k-block take for each column.
        tf32x3_column_cycles: f64,
        /// Loading a k-block of A and taking it apart for 3xTF32: K-major, and MN-major.
        tf32x3_a_cycles: [f64; 2],
        /// Taking one column of a B tile apart for 3xTF32.
        tf32x3_b_cycles: f64,
        /// A consumer's waits in a 3xTF32 k-tile, which the other consumers partly fill.
        tf32x3_wait_cycles: f64,
        /// What a ping-pong consumer spends on a tile besides its mainloop and its stores.
        ping_pong_tile_cycles: f64,
        /// How long the tensor cores idle between two ping-pong consumers.
        ping_pong_gap_cycles: f64,
        /// For the MMAs of cooperative consumers, which stall together.
        cooperative_penalty: f64,
        /// How long the tensor cores idle between cooperative tiles, besides the stores.
        cooperative_gap_cycles: f64,
        /// The barriers of a cluster that reduces its splits.
        cluster_barrier_cycles: f64,
        /// What a block reads from the others in its cluster.
        cluster_bytes_per_cycle: f64,
        /// What a warp there takes to reduce and store an item: in pairs of columns, and as single elements.
        cluster_item_cycles: [f64; 2],
        /// What each of those elements adds, per element of the gap between them.
        cluster_gap_cycles: f64,
        /// The bandwidth at which operands are read.
        read_share: f64,
        /// For reads in wgrad, whose blocks stream from distant addresses.
        wgrad_read_penalty: f64,
        /// The bandwidth at which results are written.
        write_share: f64,
        /// For writes where neighbouring tiles share cache lines.
        shared_line_penalty: f64,
        /// For the memory traffic of writing single elements.
        element_write_penalty: f64,
        /// For that same traffic, per element of the gap between the written ones.
        spaced_write_penalty: f64,
        /// The cost of writing partials, which mostly stay in L2, against a result's.
        partial_write_factor: f64,
        /// For memory traffic, per 256 rows of a tile, as tall tiles come and go in bursts.
        burst_penalty: f64,
        /// Of the overlap between memory and the multiprocessors.
        sharpness: f64,
    }
    /// The implicit GEMM on `mma.sync`.
    ampere: Ampere {
        clock_share: f64,
        /// The time of a 3xTF32 product against a TF32 one: three MMAs, and the arithmetic around them.
        tf32x3_factor: f64,
        /// What shared memory moves beside the MMAs, counting copies in and fragments out.
        shared_bytes_per_cycle: f64,
        /// What L2 brings one multiprocessor.
        copy_bytes_per_cycle: f64,
        /// For copying A, per further cache line that 128 bytes of it touch.
        scattered_copy_penalty: f64,
        /// Of the overlap between the tensor cores, shared memory and copies.
        k_tile_sharpness: f64,
        /// For a k-tile when all multiprocessors are busy, and share L2 and the card's power.
        contention_penalty: f64,
        /// What wgrad's warps spend in each k-tile on finding their positions.
        wgrad_position_cycles: f64,
        /// The latency of a copy, which the stages in flight must cover.
        copy_latency_cycles: f64,
        /// What a block spends on a tile besides its mainloop and its stores.
        tile_cycles: f64,
        /// Starting the copies into one stage, ahead of the mainloop.
        fill_cycles: f64,
        /// The start of a block, and the wait for its first copies.
        block_cycles: f64,
        /// What a warp stores as partials.
        partial_bytes_per_cycle: f64,
        /// What a warp stores as vectors.
        vector_bytes_per_cycle: f64,
        /// What a warp stores as single elements.
        element_bytes_per_cycle: f64,
        /// The bandwidth at which operands are read.
        read_share: f64,
        /// The bandwidth at which results are written.
        write_share: f64,
        /// The bandwidth at which phases without taps are written, whose stores wait for no mainloop.
        zeros_share: f64,
        /// For writes where neighbouring groups share cache lines, and where they even share sectors.
        shared_line_penalty: [f64; 2],
        /// For writing single elements between those of other phases.
        phase_write_penalty: f64,
        /// Of the overlap between memory and the multiprocessors.
        sharpness: f64,
    }
    /// The implicit GEMM on FMA units.
    fma: Fma {
        clock_share: f64,
        /// What a multiprocessor spends on loading an element.
        load_cycles: f64,
        /// What a multiprocessor spends on storing an accumulator.
        store_cycles: f64,
        /// The latency of a k-tile's loads.
        k_tile_cycles: f64,
        /// The latency of a tile's start and end.
        tile_cycles: f64,
        /// On the FMA units, and on the f64 tensor cores, whose copies run further ahead.
        memory_share: [f64; 2],
        /// On the f64 tensor cores, for a channels-first wgrad whose k-tiles take only part of each cache line.
        partial_line_penalty: f64,
        /// On the f64 tensor cores, for loading an element of a k-tile that takes whole lines.
        whole_line_load_penalty: f64,
    }
    /// The kernels for few channels in a group, which multiply from a halo tile. Instructions are a warp's.
    halo: Halo {
        /// The launch that packs the filter.
        pack_us: f64,
        clock_share: f64,
        /// What a multiprocessor issues.
        instructions_per_cycle: f64,
        /// Starting a block.
        block_instructions: f64,
        /// Starting the copy of a halo tile.
        copy_instructions: f64,
        /// Starting a warp's share of a tile.
        warp_tile_instructions: f64,
        /// Tabulating the address of a pixel, and of a position.
        table_instructions: [f64; 2],
        /// Copying a whole vector, gathering one, and each element of a gathered one.
        vector_instructions: [f64; 3],
        /// A k-block, besides its loads and MMAs.
        k_block_instructions: f64,
        /// A store from the staging buffer: of any element, of a vector, and of an element on a fast path.
        store_instructions: [f64; 3],
        /// What an epilogue adds for each of a lane's accumulators.
        epilogue_instructions: f64,
        /// Storing a lane's columns of one row straight from its accumulators.
        register_store_instructions: f64,
        /// What shared memory and L1 move.
        shared_bytes_per_cycle: f64,
        /// For reading a halo tile whose width is no multiple of 8.
        bank_conflict_penalty: f64,
        /// For MMAs, against the peak rate of `mma.sync`.
        mma_penalty: f64,
        /// The wait for one batch of a halo tile's loads.
        load_cycles: f64,
        /// The least time of a warp's k-block: in fprop and dgrad, and in wgrad.
        k_block_cycles: [f64; 2],
        /// The time of an instruction in a warp that runs alone.
        instruction_cycles: f64,
        memory_share: f64,
        /// The cost of reading a byte again from L2, against the first time.
        reread_factor: f64,
        /// Per further contiguous segment that 128 bytes lie in: for reads, and for writes.
        segment_penalty: [f64; 2],
        /// Of the overlap between all limits.
        sharpness: f64,
    }
    /// The depthwise kernels. Instructions are a warp's.
    depthwise: Depthwise {
        clock_share: f64,
        /// What a multiprocessor issues.
        instructions_per_cycle: f64,
        /// Finding a thread's pixels: in fprop and dgrad, and in wgrad.
        thread_tile_instructions: [f64; 2],
        /// Starting a filter tile: in fprop and dgrad, and in wgrad.
        filter_tile_instructions: [f64; 2],
        /// One load or store, besides widening its elements.
        access_instructions: f64,
        /// Reducing one of wgrad's accumulators across the block.
        reduce_instructions: f64,
        /// What L1 spends on a warp's access, and on each cache line that it touches.
        l1_cycles: [f64; 2],
        /// What a warp's store takes for each sector that it touches.
        stored_sector_cycles: f64,
        /// A thread's wait for its first loads, and for those of each filter tile.
        load_cycles: [f64; 2],
        memory_share: f64,
        /// The cost of reading a byte again from L2, against the first time.
        reread_factor: f64,
        /// For memory traffic, per other block that shares a cache line with a warp's access.
        shared_line_penalty: f64,
        /// The traffic for a sector that leaves L1 before the group's next channel wants it.
        evicted_sector_bytes: f64,
        /// Of the overlap between all limits.
        sharpness: f64,
    }
    /// The kernel for small pointwise layers.
    gemv: Gemv {
        /// The latency of one round of loads.
        round_cycles: f64,
        /// What a warp takes of a multiprocessor, besides its loads.
        warp_cycles: f64,
        /// What a load takes of it for each cache line.
        line_cycles: f64,
        /// Each halving of a result's threads in the reduction.
        halving_cycles: f64,
    }
    /// The general kernel for fprop and dgrad. An item is one thread's channels of one pixel.
    direct: Direct {
        /// What a multiprocessor loads.
        loads_per_cycle: f64,
        /// What a multiprocessor spends on finding an item.
        item_cycles: f64,
        /// What a multiprocessor spends on storing each channel of an item.
        channel_cycles: f64,
        /// What a lone thread spends on a term of its sum, besides the loads.
        term_cycles: f64,
        /// What a lone thread spends on a load.
        load_cycles: f64,
        /// What a lone thread spends on moving to the next tap.
        tap_cycles: f64,
        /// What multiplies `tap_cycles` where padding makes a warp diverge.
        divergence_factor: f64,
    }
    /// The general kernel for wgrad.
    wgrad: Wgrad {
        /// The products that a multiprocessor adds up.
        terms_per_cycle: f64,
        /// The latency of one product's loads.
        term_cycles: f64,
        /// What a multiprocessor spends on finding a weight's tap and channels, and on reducing its lanes.
        weight_cycles: f64,
    }
    /// Winograd's F(2×2, 3×3) in one kernel.
    winograd_fused: WinogradFused {
        clock_share: f64,
        /// What a k-tile takes besides its FMAs.
        k_tile_cycles: f64,
        /// What a block takes besides its mainloop.
        block_cycles: f64,
    }
    /// Winograd's separate transforms.
    winograd_transform: WinogradTransform {
        memory_share: f64,
        /// What multiplies a filter's bytes where accesses scatter: in a channels-first wgrad, and in dgrad.
        scattered_filter_factor: [f64; 2],
    }
    /// The copy of windows into a matrix.
    im2col: Im2col {
        memory_share: f64,
        /// What multiplies the bytes read as 16-bit elements or parts of sectors, as too few are in flight.
        short_read_factor: f64,
        /// What a multiprocessor copies.
        elements_per_cycle: f64,
    }
    /// The overlap-add of a matrix into a tensor.
    col2im: Col2im {
        memory_share: f64,
        /// What a multiprocessor spends on an element of the result, and on each batch of its loads.
        element_cycles: [f64; 2],
        /// A lone thread's wait for a batch of loads.
        load_cycles: f64,
    }
    /// The reduction of partials that lie as fragments.
    split_k: SplitK {
        /// The bandwidth at which partials are read.
        read_share: f64,
        /// The bandwidth at which the result is written.
        write_share: f64,
    }
    /// The reduction of partials that are packed tensors.
    split_k_packed: SplitKPacked {
        /// What memory could move in the time of writing and reducing one element of a partial.
        partial_bytes: f64,
    }
    /// The merge of a strided dgrad's phases.
    interleave: Interleave {
        memory_share: f64,
        /// The threads that a multiprocessor completes.
        threads_per_cycle: f64,
    }
    /// The copy to or from a block-diagonal filter.
    merged_groups: MergedGroups {
        /// The elements of the block-diagonal filter that a multiprocessor handles.
        elements_per_cycle: f64,
    }
    /// The copy of an operand into a kernel's layout.
    repack: Repack {
        /// The bandwidth that the kernel reaches: as a rule, and when it transposes with loads of 2 bytes.
        memory_share: [f64; 2],
    }
    /// SDDMM's tile kernels, whose launch lasts until its first k-tile has landed.
    sddmm_tiles: SddmmTiles {
        clock_share: f64,
        /// What L2 brings one multiprocessor.
        copy_bytes_per_cycle: f64,
        /// What shared memory moves.
        shared_bytes_per_cycle: f64,
        /// How much of TMA's writing to shared memory delays `wgmma`: cooperative, and ping-pong.
        copy_conflict_factor: [f64; 2],
        /// What a k-tile of Hopper's 3xTF32 takes, besides its MMAs: while both consumers multiply, and while one does.
        tf32x3_cycles: [f64; 2],
        /// What the warps that split B take for each of its columns.
        tf32x3_b_cycles: f64,
        /// A k-tile without `wgmma` at Hopper's rates, against the peak of `wgmma`: in 16 bits, TF32, 3xTF32 and FMA.
        mainloop_factor: [f64; 4],
        /// How long the tensor cores idle between two tiles, besides any sampling.
        gap_cycles: f64,
        /// What a multiprocessor spends on a subtile's stores: at least, and besides if it is full.
        store_cycles: [f64; 2],
        /// The time that one warp takes over a subtile.
        subtile_cycles: f64,
        /// Of the overlap between one tile's mainloop and another's stores.
        sharpness: f64,
    }
    /// SDDMM's gather kernel, in which a subwarp of lanes computes an entry.
    sddmm_gather: SddmmGather {
        /// The latency of one vector's load in each lane.
        load_us: f64,
        /// What L1 and L2 together bring one multiprocessor, on patterns with some reuse.
        bytes_per_cycle: f64,
        /// What indices and shuffles cost each lane of a subwarp, as traffic.
        lane_bytes: f64,
        /// What storing an entry costs, as traffic.
        entry_bytes: f64,
        /// The size of subwarp whose loads cost double, as they take only part of a cache line at a time.
        narrow_subwarp_lanes: f64,
    }
}
