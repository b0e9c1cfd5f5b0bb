//! Sparse patterns, from a caller's indices or from a mask's parameters.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;

use warpweft::{Error, Index, Indices, Mask, Pattern, RawStream, Result, Stream};

use crate::boundary::{Growable, address, create, read_growable, require, required};
use crate::codes::{
    WW_INDEX_I32, WW_INDEX_I64, WW_INDEX_U32, WW_INDEX_U64, WW_MEMORY_DEVICE, WW_MEMORY_DEVICE_TRUSTED, WW_MEMORY_HOST,
    ww_index_type, ww_memory,
};
use crate::device::ww_device;
use crate::status::{guard, ww_status};

/// The positions of a sparse matrix's entries, in a device's memory.
///
/// Entries may come in any order and more than once, and values always follow the order in which they were given.
/// Making a pattern checks every index and waits for the device, unless they are trusted. It keeps nothing of the caller's.
pub struct ww_pattern(pub(crate) Pattern);

/// The handle that stands for each thread's own default stream.
const STREAM_PER_THREAD: usize = 2;

/// What the two arrays of a pattern have in common.
#[derive(Clone, Copy)]
struct Source {
    index_type: ww_index_type,
    memory: ww_memory,
    stream: *mut c_void,
}

impl Source {
    /// A stream that may read the arrays.
    ///
    /// # Safety
    ///
    /// If they are on the device, their stream belongs to its primary context, and is as their `ww_memory` asks.
    unsafe fn reader(self, device: Option<&ww_device>) -> Result<Stream> {
        let (device, stream) = (required(device, "device")?, RawStream::from_ptr(self.stream));
        let (is_shared, is_trusted) =
            (self.stream.addr() != STREAM_PER_THREAD, self.memory == WW_MEMORY_DEVICE_TRUSTED);
        require!(is_shared || !is_trusted, "trusted indices need a stream that all threads share");
        if is_shared && (is_trusted || self.memory == WW_MEMORY_DEVICE) {
            // SAFETY: the caller's contract. A pattern keeps the stream only if its indices are trusted.
            return Ok(unsafe { device.device.borrow_stream(stream) });
        }
        let reader = device.stream()?;
        if self.memory == WW_MEMORY_DEVICE {
            // SAFETY: the caller's contract.
            unsafe { reader.wait_for_raw(stream) }?;
        }
        Ok(reader.clone())
    }

    /// # Safety
    ///
    /// `data` is null, or points to `count` indices as described, which do not change during `'a`.
    unsafe fn array<'a>(self, data: *const c_void, count: usize, name: &str) -> Result<Indices<'a>> {
        let typed = match self.index_type {
            WW_INDEX_I32 => Self::array_of::<i32>,
            WW_INDEX_U32 => Self::array_of::<u32>,
            WW_INDEX_I64 => Self::array_of::<i64>,
            WW_INDEX_U64 => Self::array_of::<u64>,
            code => return Err(Error::InvalidArgument(format!("{code} is not a ww_index_type"))),
        };
        // SAFETY: the caller's contract.
        unsafe { typed(self, data, count, name) }
    }

    /// # Safety
    ///
    /// `data` is null, or points to `count` indices of type `I` in the described memory, which do not change during `'a`.
    unsafe fn array_of<'a, I: Index>(self, data: *const c_void, count: usize, name: &str) -> Result<Indices<'a>> {
        require!(count <= u32::MAX as usize, "`{name}` would have {count} indices, more than any pattern has");
        require!(count == 0 || !data.is_null(), "`{name}` is null");
        require!(count == 0 || data.cast::<I>().is_aligned(), "`{name}` is not aligned to {} bytes", align_of::<I>());
        match self.memory {
            WW_MEMORY_HOST if count == 0 => Ok(<&[I]>::default().into()),
            // SAFETY: the caller's contract, and the checks above.
            WW_MEMORY_HOST => Ok(unsafe { slice::from_raw_parts(data.cast::<I>(), count) }.into()),
            // SAFETY: the caller's contract, and the reader waits for the writes.
            WW_MEMORY_DEVICE => Ok(unsafe { Indices::from_raw::<I>(address(data), count) }),
            // SAFETY: the caller's contract, and the reader is their own stream.
            WW_MEMORY_DEVICE_TRUSTED => Ok(unsafe { Indices::from_raw::<I>(address(data), count) }.trusted()),
            code => Err(Error::InvalidArgument(format!("{code} is not a ww_memory"))),
        }
    }
}

/// Makes the pattern of a `height` x `width` matrix with an entry at each of `count` pairs of a row and a column.
///
/// Indices on the device are read after the work that `stream` has been given so far. For the host's it is ignored.
///
/// # Safety
///
/// Both arrays have `count` indices of `index_type` in `memory`, or are null if that is 0. The stream belongs to the
/// device's primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_pattern_create_coo(
    device: Option<&ww_device>,
    height: usize,
    width: usize,
    rows: *const c_void,
    columns: *const c_void,
    count: usize,
    index_type: ww_index_type,
    memory: ww_memory,
    stream: *mut c_void,
    pattern: Option<&mut MaybeUninit<*mut ww_pattern>>,
) -> ww_status {
    let source = Source { index_type, memory, stream };
    // SAFETY: the caller's contract.
    let import = || unsafe {
        let (rows, columns) = (source.array(rows, count, "rows")?, source.array(columns, count, "columns")?);
        Pattern::coo(&source.reader(device)?, [height, width], rows, columns).map(ww_pattern)
    };
    guard(|| create(pattern, "pattern", import))
}

/// Makes the pattern of a `height` x `width` matrix whose row i has entries at the `columns` from `offsets[i]` up to
/// `offsets[i + 1]`. Later columns are not read.
///
/// # Safety
///
/// `offsets` has `height + 1` indices of `index_type` in `memory`, and `columns` has `count` or is null if that is 0.
/// The stream belongs to the device's primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_pattern_create_csr(
    device: Option<&ww_device>,
    height: usize,
    width: usize,
    offsets: *const c_void,
    columns: *const c_void,
    count: usize,
    index_type: ww_index_type,
    memory: ww_memory,
    stream: *mut c_void,
    pattern: Option<&mut MaybeUninit<*mut ww_pattern>>,
) -> ww_status {
    // SAFETY: the caller's contract.
    unsafe {
        ww_pattern_create_blocks(
            device, height, width, 1, 1, offsets, columns, count, index_type, memory, stream, pattern,
        )
    }
}

/// Makes the pattern of a `height` x `width` matrix of full blocks, whose places are given as for
/// `ww_pattern_create_csr` but counted in blocks. Entries are in the order of the blocks, and row by row within each.
///
/// # Safety
///
/// `offsets` has `height / block_height + 1` indices of `index_type` in `memory`, and `columns` has `count` or is null
/// if that is 0. The stream belongs to the device's primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_pattern_create_blocks(
    device: Option<&ww_device>,
    height: usize,
    width: usize,
    block_height: usize,
    block_width: usize,
    offsets: *const c_void,
    columns: *const c_void,
    count: usize,
    index_type: ww_index_type,
    memory: ww_memory,
    stream: *mut c_void,
    pattern: Option<&mut MaybeUninit<*mut ww_pattern>>,
) -> ww_status {
    let source = Source { index_type, memory, stream };
    let (shape, block) = ([height, width], [block_height, block_width]);
    let offset_count = height.checked_div(block_height).map_or(0, |rows| rows.saturating_add(1));
    // SAFETY: the caller's contract.
    let import = || unsafe {
        let offsets = source.array(offsets, offset_count, "offsets")?;
        let columns = source.array(columns, count, "columns")?;
        Pattern::blocks(&source.reader(device)?, shape, block, offsets, columns).map(ww_pattern)
    };
    guard(|| create(pattern, "pattern", import))
}

/// The keys that each query attends to. Start from `WW_MASK_INIT`, which allows all.
///
/// Row i is the query at position i + `offset`, and column j the key at position j. They have an entry if the key is in
/// the query's window or either is global, unless the mask is causal and the key comes after the query.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ww_mask {
    /// The size of this struct.
    pub struct_size: u32,
    /// Nonzero for a causal mask.
    pub causal: u32,
    /// The window's keys before the query's position, or `SIZE_MAX` for all.
    pub before: usize,
    /// The window's keys after that position, or `SIZE_MAX` for all.
    pub after: usize,
    /// The queries at the first so many positions are global.
    pub global_queries: usize,
    /// The first so many keys are global.
    pub global_keys: usize,
    /// The position of the first query. With a cache of keys it is width - height.
    pub offset: isize,
}

// SAFETY: two 32-bit integers, then integers as wide as pointers.
unsafe impl Growable for ww_mask {
    const FIRST_SIZE: usize = 48;
}

/// Makes the pattern of a `height` x `width` matrix with the entries that a mask allows, row by row and from left to
/// right. Attention never lists them.
///
/// # Safety
///
/// `mask` is null, or points to as many bytes as its `struct_size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_pattern_create_mask(
    device: Option<&ww_device>,
    height: usize,
    width: usize,
    mask: *const ww_mask,
    pattern: Option<&mut MaybeUninit<*mut ww_pattern>>,
) -> ww_status {
    let make = || {
        // SAFETY: the caller's contract.
        let ww_mask { causal, before, after, global_queries, global_keys, offset, .. } =
            unsafe { read_growable(mask, "mask") }?;
        let mask = Mask::new().window(before, after).global(global_queries, global_keys).offset(offset);
        let mask = if causal != 0 { mask.causal() } else { mask };
        Pattern::mask(&required(device, "device")?.device, [height, width], mask).map(ww_pattern)
    };
    guard(|| create(pattern, "pattern", make))
}

/// Makes a stack of `count` patterns of one shape, for attention with one for each batch or head. The key heads are
/// divided evenly among them, in order. Its entries are those of one pattern after another, so a bias has the heads of
/// one pattern and the entries of all.
///
/// # Safety
///
/// `patterns` is null, or points to `count` pointers, each null or a live pattern.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_pattern_create_stack(
    patterns: *const *const ww_pattern,
    count: usize,
    pattern: Option<&mut MaybeUninit<*mut ww_pattern>>,
) -> ww_status {
    let make = || {
        require!(!patterns.is_null(), "`patterns` is null");
        require!(count <= i32::MAX as usize, "there are {count} patterns, more than attention has heads");
        let part = |index| {
            // SAFETY: the caller's contract.
            required(unsafe { patterns.add(index).read().as_ref() }, &format!("patterns[{index}]"))
                .map(|it| it.0.clone())
        };
        Pattern::stack(&(0..count).map(part).collect::<Result<Vec<_>>>()?).map(ww_pattern)
    };
    guard(|| create(pattern, "pattern", make))
}

/// Writes the number of entries.
#[unsafe(no_mangle)]
pub extern "C" fn ww_pattern_get_count(
    pattern: Option<&ww_pattern>,
    count: Option<&mut MaybeUninit<usize>>,
) -> ww_status {
    guard(|| {
        required(count, "count")?.write(required(pattern, "pattern")?.0.len());
        Ok(())
    })
}

/// Frees a pattern's handle. Its descriptions, rankings and plans stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ww_pattern_destroy(pattern: Option<Box<ww_pattern>>) {
    drop(pattern);
}
