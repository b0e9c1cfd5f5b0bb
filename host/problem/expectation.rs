//! The checks that stand between a caller's operands and a launch.

use arrayvec::ArrayVec;

use crate::prelude::*;
use crate::{View, ViewMut};

/// The memory of a run's operands and its workspace.
pub(crate) type Regions = ArrayVec<Region, 16>;

/// What a plan needs of one operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expectation {
    pub name: &'static str,
    /// The operand whose alignment it was planned with.
    pub planned_as: &'static str,
    pub elements: u64,
    /// The bytes in an element.
    pub size: u64,
    pub alignment: u64,
    pub writable: bool,
}

impl Expectation {
    /// An input of so many `elements`, whose address is a multiple of `alignment` bytes.
    pub fn new(name: &'static str, dtype: DType, elements: u64, alignment: u64) -> Self {
        Self { name, planned_as: name, elements, size: dtype.size() as u64, alignment, writable: false }
    }

    /// The address of a view that is long enough, which `stream` may then read.
    pub fn read<T>(&self, view: View<'_, T>, stream: &Stream) -> Result<u64> {
        self.check_len(view.len())?;
        view.read_on(stream, self.name)
    }

    /// The address of a view that is long enough, which `stream` may then write.
    pub fn write<T>(&self, mut view: ViewMut<'_, T>, stream: &Stream) -> Result<u64> {
        self.check_len(view.len())?;
        view.write_on(stream, self.name)
    }

    fn check_len(&self, len: usize) -> Result<()> {
        let Self { name, elements, .. } = *self;
        require!(len as u64 >= elements, "the {name} has {len} elements, but the plan needs {elements}");
        Ok(())
    }

    /// Expects nothing of an optional operand, unless the run `has` it.
    pub fn only_if(self, has: bool) -> Self {
        if has { self } else { Self { elements: 0, ..self } }
    }

    /// The memory that a run touches, if `address` is as planned.
    fn region(&self, address: u64) -> Result<Region> {
        let Self { name, planned_as, elements, size, alignment, writable } = *self;
        if elements > 0 {
            require!(address != 0, "the {name} is null");
            let actual = 1u64 << address.trailing_zeros();
            require!(actual >= size, "the {name}'s address {address:#x} is not aligned to its {size}-byte elements");
            require!(
                actual >= alignment,
                "the {name} is aligned to {actual} bytes, but the plan needs {alignment}: plan with the {planned_as}'s \
                 alignment set to {actual}"
            );
        }
        Ok(Region { name, address, bytes: elements * size, writable })
    }
}

/// The memory that a run touches, if the `addresses` of its operands and its workspace of so many `bytes` are as
/// `expected`.
///
/// No operand may start where a writable one does, except the last if `in_place` gives its name for messages. Strided
/// tensors may lie in each other's gaps, so only where an operand starts can prove an overlap.
pub(crate) fn checked_regions<const N: usize>(
    expected: [Expectation; N],
    addresses: [u64; N],
    in_place: Option<&str>,
    (workspace, bytes): (u64, usize),
) -> Result<Regions> {
    let regions = expected.iter().zip(addresses).map(|(expected, address)| expected.region(address));
    let mut regions: ArrayVec<_, _> = regions.collect::<Result<_>>()?;
    let exception = || in_place.map(|name| format!(", and only the {name} may")).unwrap_or_default();
    for output in regions.iter().filter(|region| region.writable && region.bytes > 0) {
        let others = regions[..N - usize::from(in_place.is_some())].iter().filter(|&it| !std::ptr::eq(it, output));
        for other in others.filter(|it| it.bytes > 0) {
            require!(other.address != output.address, "the {} overlaps the {}{}", output.name, other.name, exception());
        }
    }

    let bytes = bytes as u64;
    if bytes > 0 {
        require!(workspace != 0, "the workspace is null, but the plan needs {bytes} bytes");
        require!(
            workspace.is_multiple_of(VECTOR_BYTES),
            "the workspace's address {workspace:#x} is not a multiple of {VECTOR_BYTES}"
        );
    }
    for operand in regions.iter().filter(|operand| operand.bytes > 0) {
        let apart = operand.address.wrapping_sub(workspace) >= bytes;
        require!(apart, "the workspace overlaps the {}, which starts within its {bytes} bytes", operand.name);
    }
    regions.push(Region { name: "workspace", address: workspace, bytes, writable: true });
    Ok(regions)
}
