//! How a tensor is cut into one kernel's thread tiles, and how lanes are laid over those.

use warpweft_kernels::ops::conv::depthwise::thread_map::ThreadMap;
use warpweft_kernels::ops::conv::depthwise::{Spec, THREADS};
use warpweft_kernels::ops::conv::tap_range::Axis;
use warpweft_kernels::table::Row;

use crate::conv::families::distinct;
use crate::conv::families::gemm::greatest_common_divisor;
use crate::conv::families::prelude::*;

const WIDE_SPACINGS: [u64; 4] = [4, 8, 16, LANES as u64];
const LANE_COUNTS: [u64; 3] = [8, 16, LANES as u64];

#[derive(Clone, Debug)]
pub(super) struct Tiling {
    pub row: &'static Row<Spec>,
    pub gemm: Arc<Gemm>,
    /// The axis along the thread tiles and the two others, among the width, height and depth.
    pub order: [usize; 3],
    pub map: ThreadMap,
    /// The vectors in a range of channels, which neighbouring lanes take.
    pub lanes: u64,
}

impl Tiling {
    /// Whether a kernel can take a GEMM at all.
    pub fn suit(spec: &Spec, gemm: &Gemm) -> bool {
        // A filter tile that is mostly past the last tap loses to a longer thread tile.
        let fills_filter_tile = |dim: &WindowDim| 2 * dim.taps.div_ceil(dim.period()) >= spec.taps.into();
        (spec.channels == 1 || has_vectors(gemm, spec.channels.into()))
            && (spec.positions > 1 || gemm.dims.iter().any(fills_filter_tile))
    }

    /// Calls `visit` with each tiling that is legal and could be the best.
    pub fn each(row: &'static Row<Spec>, gemm: &Arc<Gemm>, mut visit: impl FnMut(&Self)) {
        let (spec, tiled, mut by_stride) = (&row.spec, tiled(gemm), [0, 1, 2]);
        by_stride.sort_by_key(|&i| (tiled.sizes[SPATIAL[i]] == 1, tiled.strides[SPATIAL[i]]));
        let lanes_reach_pixels = !tiled.is_channels_last() || gemm.groups * gemm.columns() < LANE_COUNTS[0];
        for place in (0..3).filter(|&place| place == 0 || tiled.sizes[SPATIAL[by_stride[place]]] > 1) {
            let mut order = by_stride;
            order[..=place].rotate_right(1);
            for spacing in spacings(spec, &gemm.dims[order[0]], place == 0 && lanes_reach_pixels) {
                let Some(map) = thread_map(spec, gemm, order, spacing, place == 0) else { continue };
                let mut tiling = Self { row, gemm: gemm.clone(), order, map, lanes: 0 };
                for lanes in lane_counts(spec, gemm, tiling.thread_tiles().saturating_mul(gemm.images())) {
                    tiling.lanes = lanes;
                    visit(&tiling);
                }
            }
        }
    }

    /// The tiled tensor's channels.
    pub fn channels(&self) -> u64 {
        self.gemm.groups * self.gemm.columns()
    }

    /// The ranges that cover the channels.
    pub fn channel_ranges(&self) -> u64 {
        self.channels().div_ceil(self.lanes * u64::from(self.row.spec.channels))
    }

    /// The thread tiles of one channel of one image.
    pub fn thread_tiles(&self) -> u64 {
        self.map.radices.iter().map(|radix| u64::from(radix.get())).product()
    }

    /// The taps along each axis of the phase that has the most.
    pub fn taps(&self) -> [u32; 3] {
        self.map.axes.map(|axis| axis.window.taps.div_ceil(axis.window.period.get()))
    }

    /// The remainders of the first axis's taps modulo their spacing, and the filter tiles of the largest class.
    pub fn remainders_and_filter_tiles(&self) -> [u32; 2] {
        let (taps, spacing) = (self.taps()[0], self.map.tap_spacing);
        [taps.min(spacing), taps.div_ceil(spacing).div_ceil(self.row.spec.taps)]
    }
}

/// The tensor that thread tiles cover.
pub(super) fn tiled(gemm: &Gemm) -> &View {
    if gemm.pass == Pass::Filter { &gemm.b } else { &gemm.result }
}

/// Whether a thread would meet a new sector at each pixel of A, and want the rest of it only for the group's later
/// channels, when L1 has long forgotten it.
pub(super) fn has_distant_pixels(gemm: &Gemm) -> bool {
    let a = &gemm.a;
    a.is_channels_last() && gemm.channels() * a.element_bytes >= SECTOR_BYTES
}

/// Whether each group is one channel, and one access can move `count` of them in every tensor but wgrad's result.
fn has_vectors(gemm: &Gemm, count: u64) -> bool {
    let filter = &gemm.b;
    (gemm.channels(), gemm.columns()) == (1, 1)
        && gemm.groups.is_multiple_of(count)
        && [&gemm.a, tiled(gemm)].iter().all(|view| view.has_channel_vectors(count))
        && (gemm.pass == Pass::Filter || filter.has_channel_vectors(count))
}

/// The choices of the spacing between a thread tile's positions. Lanes fill the gaps if they go along the tile.
fn spacings(spec: &Spec, dim: &WindowDim, lanes_go_along: bool) -> impl Iterator<Item = u64> {
    let dilation = dim.dilation / greatest_common_divisor(dim.phases, dim.dilation);
    // Only at multiples of this do neighbouring positions meet the same pixels.
    let least = dilation / greatest_common_divisor(dilation, dim.stride);
    let [a, b, c, d] = WIDE_SPACINGS.map(|spacing| spacing.next_multiple_of(least));
    let all = [1, least, dim.taps.div_ceil(spec.taps.into()).next_multiple_of(least), a, b, c, d];
    distinct(all).filter(move |&spacing| spacing == 1 || (spec.positions > 1 && (lanes_go_along || spacing == least)))
}

/// The choices of a range's vectors: all, or one of [`LANE_COUNTS`]. wgrad needs a power of two within a warp. Where a
/// channel's `tiles` would leave most of its block idle, it takes several channels in any layout.
fn lane_counts(spec: &Spec, gemm: &Gemm, tiles: u64) -> impl Iterator<Item = u64> {
    let (is_last, is_wgrad) = (tiled(gemm).is_channels_last(), gemm.pass == Pass::Filter);
    let vectors = gemm.groups * gemm.columns() / u64::from(spec.channels);
    let most = if is_wgrad { vectors.next_power_of_two().min(LANES.into()) } else { vectors };
    let sharing =
        if is_wgrad { u64::from(THREADS) >> tiles.min(THREADS.into()).next_power_of_two().ilog2() } else { 1 };
    let [a, b, c] = if is_last { LANE_COUNTS } else { [1, sharing.div_ceil(4), sharing] };
    distinct([if is_last { most } else { 1 }, a, b, c].map(|lanes| lanes.min(most)))
}

/// The kernels' thread map, unless it passes their 32 bits.
fn thread_map(spec: &Spec, gemm: &Gemm, order: [usize; 3], spacing: u64, remainders_first: bool) -> Option<ThreadMap> {
    let (tiled, a, size) = (tiled(gemm), &gemm.a, gemm.a.element_bytes);
    let bytes = |count: u64, stride: u64| i32::try_from(count.checked_mul(stride)?.checked_mul(size)?).ok();
    let tap_strides = if gemm.pass == Pass::Filter { [0; 3] } else { gemm.tap_strides().1 };
    let axis = |i: usize| {
        let (dim, axis) = (&gemm.dims[i], SPATIAL[i]);
        let window = dim.for_kernel(i32::try_from(tap_strides[i] * size as i64).ok()?);
        let positions = dim.positions + u64::from(spec.pixels()) * spacing;
        let reach = positions.saturating_mul(dim.stride * dim.phases).saturating_add(dim.taps * dim.dilation);
        (reach.max(dim.pixels).max(dim.lower.unsigned_abs()) < MAX_REACH).then_some(())?;
        Some(Axis {
            window,
            dilation: Divisor::new(window.dilation),
            pixels: dim.pixels as u32,
            pixel_stride: bytes(1, a.strides[axis])?,
            size: tiled.sizes[axis] as u32,
            stride: tiled.strides[axis].try_into().ok()?,
        })
    };
    let axes @ [Axis { window, size: length, stride, .. }, second, third] =
        [axis(order[0])?, axis(order[1])?, axis(order[2])?];
    let position_spacing = spacing as u32 * window.phases.get();
    let pixel_spacing = if spec.positions == 1 { window.dilation } else { spacing as u32 * window.stride };
    let remainders = position_spacing.min(length);
    let [first, second] = if remainders_first { [remainders, second.size] } else { [second.size, remainders] };
    let meets_taps = pixel_spacing.is_multiple_of(window.dilation);
    Some(ThreadMap {
        axes,
        radices: [first, second, length.div_ceil(position_spacing * spec.positions), third.size].map(Divisor::new),
        remainders_first: remainders_first.into(),
        position_spacing: Divisor::new(position_spacing),
        position_stride: bytes(u64::from(position_spacing) * (tiled.element_bytes / size), stride.into())?,
        pixel_spacing: Divisor::new(pixel_spacing),
        pixel_stride: bytes(pixel_spacing.into(), a.strides[SPATIAL[order[0]]])?,
        tap_spacing: if meets_taps { window.taps.min(pixel_spacing / window.dilation) } else { window.taps },
        has_phases: (gemm.dims.iter().any(|dim| dim.phases > 1)).into(),
    })
}

/// A's strides along images, groups, and a group's channels.
pub(super) fn a_strides(view: &View) -> [u64; 3] {
    [view.strides[OUTER], view.group_stride, view.strides[CHANNEL]]
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: along the {}", self.row.entry.name, ["width", "height", "depth"][self.order[0]])?;
        if self.map.position_spacing.get() > 1 {
            write!(f, ", positions {} apart", self.map.position_spacing.get())?;
        }
        if self.lanes > 1 { write!(f, ", {} lanes across channels", self.lanes) } else { Ok(()) }
    }
}
