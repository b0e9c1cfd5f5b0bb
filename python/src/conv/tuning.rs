//! What `torch.backends.cudnn.benchmark` turns on: timing a problem's candidates, and keeping the times on disk.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use warpweft::{Conv, ConvPlan, Pass, TuningCache, Untyped};

use super::layer::Layer;
use crate::error::Result;

/// No candidate is started after this long. They are timed in the order of their estimates, so the likely winners are.
const BUDGET: Duration = Duration::from_millis(30);

/// The plan of the fastest candidate. While a graph is being captured nothing can be timed, only recalled.
pub fn tune(conv: &Conv, pass: Pass, &Layer { place, dtype, result_dtype, .. }: &Layer) -> Result<ConvPlan<Untyped>> {
    let mut ranking = conv.rank(pass, dtype, result_dtype, &place.device()?)?;
    let budget = if place.is_capturing()? {
        Duration::ZERO
    } else {
        // The model's pending work would otherwise share the GPU with the candidates.
        place.following_stream()?.synchronize()?;
        BUDGET
    };
    match ranking.tune_with(folder().map(TuningCache::new).as_ref(), budget, |_, _| ()) {
        // Tuning needs operands of its own. If they do not fit beside PyTorch's memory, the default choice stays first.
        Ok(_) | Err(warpweft::Error::OutOfMemory { .. }) => Ok(ranking.best()?.plan()?),
        Err(error) => Err(error.into()),
    }
}

/// The cache's folder. An empty `WARPWEFT_TUNING_CACHE` means none.
fn folder() -> Option<PathBuf> {
    let path = |value: std::ffi::OsString| (!value.is_empty()).then(|| PathBuf::from(value));
    if let Some(chosen) = env::var_os("WARPWEFT_TUNING_CACHE") {
        return path(chosen);
    }
    let caches = env::var_os("XDG_CACHE_HOME").and_then(path).or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(caches.join("warpweft/tuning"))
}
