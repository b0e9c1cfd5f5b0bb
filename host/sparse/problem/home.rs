//! The stream on which a pattern's tables are made and freed, and how that is ordered with other streams and graphs.

use super::analysis::Analysis;
use super::tables::ONLY_IN_ITS_CAPTURE;
use crate::prelude::*;

/// An analysis that allocates more than this hands its scratch memory back to the driver, for a framework's allocator.
/// Smaller ones leave it in the pool, as the next would take longer to get it again than to run.
const MOST_POOLED_BYTES: usize = 256 << 20;

/// A pattern's stream, and whether the host may wait for it.
#[derive(Debug)]
pub(crate) struct Home {
    pub stream: Stream,
    /// With trusted indices the stream is the caller's, and nothing waits for it. With checked ones it is the pattern's
    /// own, and each analysis waits until its tables are complete.
    pub is_trusted: bool,
    /// The ID of the capture in which the pattern was made, if any. Only that graph's replays fill its tables.
    capture: Option<u64>,
}

impl Home {
    /// A home with a new stream, for checked indices or none.
    pub fn checked(device: &Device) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { stream: device.stream()?, is_trusted: false, capture: None }))
    }

    /// A home for indices that are read after the `stream`'s work so far.
    pub fn after(stream: &Stream, is_trusted: bool) -> Result<Arc<Self>> {
        let capture = stream.capture_id()?;
        if is_trusted {
            return Ok(Arc::new(Self { stream: stream.clone(), is_trusted, capture }));
        }
        require!(
            capture.is_none(),
            "checking a pattern's indices waits for the GPU, so a graph captures only trusted ones"
        );
        let home = Self::checked(stream.device())?;
        home.stream.wait_for(stream).map(|()| home)
    }

    /// Lets `work` make tables.
    pub fn analyse<R>(&self, work: impl FnOnce(&mut Analysis) -> Result<R>) -> Result<R> {
        self.require_same_capture()?;
        if self.capture.is_some() {
            return Analysis::capture(&self.stream, work);
        }
        let mut analysis = Analysis::new(&self.stream);
        let result = work(&mut analysis)?;
        if !self.is_trusted {
            let is_large = analysis.into_bytes() > MOST_POOLED_BYTES;
            self.stream.synchronize()?;
            if is_large {
                self.stream.backend().trim_pool()?;
            }
        }
        Ok(result)
    }

    /// Checks that a `stream` may run the pattern's plans, and orders its later work after the analyses so far. If it
    /// `is_captured`, and the pattern was made before, that order is left to whoever launches the graph.
    ///
    /// # Safety
    ///
    /// It is a live stream of the device.
    pub unsafe fn lead(&self, stream: RawStream, is_captured: bool) -> Result<()> {
        let is_own = stream == self.stream.as_raw();
        if !self.is_trusted || (is_captured && self.capture.is_none()) {
            return Ok(());
        }
        require!(is_own || self.capture.is_none(), "{ONLY_IN_ITS_CAPTURE}");
        self.require_same_capture()?;
        // SAFETY: both streams are live.
        if is_own { Ok(()) } else { unsafe { self.stream.backend().order(self.stream.as_raw(), stream) } }
    }

    /// Orders the release of any table after a `stream`'s work so far.
    ///
    /// # Safety
    ///
    /// It is a live stream of the device, and is not being captured.
    pub unsafe fn follow(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's contract.
        if stream == self.stream.as_raw() { Ok(()) } else { unsafe { self.stream.wait_for_raw(stream) } }
    }

    /// Checks that the stream is in the capture in which the pattern was made, or in none if there was none.
    fn require_same_capture(&self) -> Result<()> {
        let is_same = !self.is_trusted || self.stream.capture_id()? == self.capture;
        require!(is_same || self.capture.is_none(), "{ONLY_IN_ITS_CAPTURE}");
        require!(
            is_same,
            "the pattern's stream is now being captured, which allows only captured runs of earlier plans"
        );
        Ok(())
    }
}
