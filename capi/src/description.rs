//! What the descriptions of all operations share: their setters, and the way from one to a plan or a ranking.

use std::mem::MaybeUninit;

use warpweft::{DType, Device, Result};

use crate::boundary::{create, required};
use crate::codes::{Coded, ww_dtype};
use crate::device::ww_device;
use crate::plan::{Plan, ww_plan};
use crate::ranking::{Candidates, ww_ranking};
use crate::status::{guard, ww_status};

/// A handle that describes an operation.
pub(crate) trait Description {
    /// The name of its parameter in the header.
    const NAME: &str;
    /// The library's description.
    type Inner: Clone;

    /// What the setters change.
    fn inner(&mut self) -> &mut Self::Inner;

    /// The same, with the settings that the handle keeps beside it.
    fn described(&self) -> Self::Inner;
}

/// Stamps [`Description`] on a handle that only wraps the library's.
macro_rules! impl_description {
    ($handle:ident($inner:ty), $name:literal) => {
        impl $crate::description::Description for $handle {
            const NAME: &str = $name;
            type Inner = $inner;

            fn inner(&mut self) -> &mut $inner {
                &mut self.0
            }

            fn described(&self) -> $inner {
                Clone::clone(&self.0)
            }
        }
    };
}
pub(crate) use impl_description;

/// Applies a setter. If it fails, the description stays as it was.
pub(crate) fn set<D: Description>(
    handle: Option<&mut D>,
    setter: impl FnOnce(D::Inner) -> Result<D::Inner>,
) -> ww_status {
    guard(|| {
        let inner = required(handle, D::NAME)?.inner();
        *inner = setter(inner.clone())?;
        Ok(())
    })
}

/// Hands the caller the plan that `make` makes of a description, for these types and this device.
pub(crate) fn create_plan<D: Description, P: Into<Plan>, const N: usize>(
    handle: Option<&D>,
    dtypes: [ww_dtype; N],
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
    make: impl FnOnce(D::Inner, [DType; N], &Device) -> Result<P>,
) -> ww_status {
    guard(|| create(plan, "plan", || Ok(ww_plan::new(with_checked(handle, dtypes, device, make)?.into()))))
}

/// As [`create_plan`], for a ranking.
pub(crate) fn create_ranking<D: Description, const N: usize>(
    handle: Option<&D>,
    dtypes: [ww_dtype; N],
    device: Option<&ww_device>,
    ranking: Option<&mut MaybeUninit<*mut ww_ranking>>,
    rank: impl FnOnce(D::Inner, [DType; N], &Device) -> Result<Candidates>,
) -> ww_status {
    guard(|| create(ranking, "ranking", || with_checked(handle, dtypes, device, rank).map(ww_ranking::new)))
}

fn with_checked<D: Description, R, const N: usize>(
    handle: Option<&D>,
    codes: [ww_dtype; N],
    device: Option<&ww_device>,
    work: impl FnOnce(D::Inner, [DType; N], &Device) -> Result<R>,
) -> Result<R> {
    let (description, device) = (required(handle, D::NAME)?.described(), &required(device, "device")?.device);
    let mut dtypes = [DType::F32; N];
    for (dtype, code) in dtypes.iter_mut().zip(codes) {
        *dtype = DType::decode(code)?;
    }
    work(description, dtypes, device)
}
