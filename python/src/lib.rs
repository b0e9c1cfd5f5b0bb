//! The native half of the Python package: kernels that PyTorch's dispatcher calls without passing through Python.
//!
//! The functions of this module only register those kernels and report on them. `warpweft/_native.pyi` has their types.

mod activation;
mod attempt;
mod cache;
mod calibration;
mod causal;
mod conv;
mod error;
mod norm;
mod place;
mod sparse;
mod stats;
mod torch;
mod tuning;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock here guards anything that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pyo3::pymodule]
mod _native {
    use std::mem;
    use std::path::PathBuf;
    use std::sync::Mutex;

    use pyo3::exceptions::{PyImportError, PyRuntimeError, PyValueError};
    use pyo3::prelude::*;
    use warpweft::Card;

    use crate::attempt::Attempt;
    use crate::conv::activation::ActivationGradient;
    use crate::conv::fused::{CompiledConv, FusedConv};
    use crate::conv::{
        gradient::ConvGradient, normalized::Normalized, overrides, pre_activation::PreActivationGradient,
        quantized::QuantizedConv,
    };
    use crate::error::Result;
    use crate::sparse::pattern::{self, Import, MakeMask};
    use crate::sparse::products::{Sddmm, Spmm};
    use crate::sparse::{attention, softmax};
    use crate::torch::library::{Library, Namespace};
    use crate::{causal, lock, norm, place, stats, torch};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The device that is enabled, and its overrides.
    static ENABLED: Mutex<Option<(String, Library)>> = Mutex::new(None);

    /// Finds PyTorch's functions through its `extension` module, and defines the operators of `torch.ops.warpweft`.
    #[pyfunction]
    fn load(extension: PathBuf) -> PyResult<()> {
        torch::load(&extension).map_err(PyImportError::new_err)?;
        define_operators().map_err(|error| PyImportError::new_err(error.to_string()))
    }

    /// The definitions last as long as the process, so their libraries are never dropped.
    fn define_operators() -> Result<()> {
        let namespace = Namespace::new(c"warpweft")?.add::<FusedConv>()?.add::<ConvGradient>()?;
        let namespace = namespace.add::<ActivationGradient>()?.add::<Normalized>()?.add::<QuantizedConv>()?;
        let namespace = namespace.add::<causal::Forward>()?.add::<causal::Backward>()?.add::<causal::Update>()?;
        let namespace = namespace.add::<norm::fused::Forward>()?.add::<norm::fused::Backward>()?;
        let namespace = namespace.add::<softmax::Softmax>()?.add::<softmax::SoftmaxBackward>()?;
        let namespace = namespace.add::<attention::Forward>()?.add::<attention::Backward>()?;
        mem::forget(namespace.add::<Import>()?.add::<MakeMask>()?.add::<Sddmm>()?.add::<Spmm>()?);
        let attempts = Namespace::new(c"warpweft_attempt")?.add::<Attempt<CompiledConv>>()?;
        let attempts = attempts.add::<Attempt<Normalized>>()?.add::<Attempt<PreActivationGradient>>()?;
        mem::forget(attempts.add::<Attempt<norm::fused::Forward>>()?.add::<Attempt<norm::fused::Backward>>()?);
        Ok(())
    }

    /// Overrides convolution and normalisation on `cuda`, on an emulated GPU or, given none, nowhere.
    #[pyfunction]
    fn select(device: Option<String>) -> PyResult<()> {
        let emulated = device.as_deref().map(emulated_card).transpose()?.flatten();
        let mut enabled = lock(&ENABLED);
        if enabled.as_ref().map(|(name, _)| name) == device.as_ref() {
            return Ok(());
        }
        *enabled = None;
        place::emulate(emulated);
        if let Some(device) = device {
            let library = overrides::register(if emulated.is_some() { c"CPU" } else { c"CUDA" });
            let library = library.and_then(norm::overrides::register);
            *enabled = Some((device, library.map_err(|error| PyRuntimeError::new_err(error.to_string()))?));
        }
        Ok(())
    }

    /// The card or architecture in a device's name, unless that is `cuda`.
    fn emulated_card(device: &str) -> PyResult<Option<Card>> {
        match device.strip_prefix("emulated:") {
            Some(card) => card.parse().map(Some).map_err(|error: warpweft::Error| error.to_string()),
            None if device == "cuda" => Ok(None),
            None => Err(format!("the device is {device:?}, but must be \"cuda\" or like \"emulated:sm_90\"")),
        }
        .map_err(PyValueError::new_err)
    }

    #[pyfunction]
    fn read_stats() -> (u64, u64, Vec<stats::Row>, Vec<stats::Row>) {
        stats::read()
    }

    #[pyfunction]
    fn reset_stats() {
        stats::reset();
    }

    /// Stacks the patterns with these numbers, and returns the stack's.
    #[pyfunction]
    fn stack_patterns(numbers: Vec<i64>) -> PyResult<i64> {
        pattern::stack(&numbers).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    /// The entries of the pattern with this number.
    #[pyfunction]
    fn count_entries(number: i64) -> PyResult<usize> {
        let pattern = pattern::Pattern::numbered(number).map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(pattern.entries.len())
    }

    /// Frees a pattern, once its products have ended. It waits for nothing.
    #[pyfunction]
    fn release_pattern(number: i64) {
        pattern::release(number);
    }
}
