//! The host's side: a safe function for each kernel, which checks the shapes that the kernel relies on.

use kernels::gemm::{DEPTH, THREADS, TILE};
use warpweft::{Buffer, Conv, ConvPlan, Device, LaunchConfig, Module, Result, Stream, bf16};

const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"));

/// The kernels, for one device.
pub struct Kernels(Module);

impl Kernels {
    pub fn new(device: &Device) -> Result<Self> {
        Module::from_ptx(device, PTX).map(Self)
    }

    /// `sum = a + b`.
    pub fn add(&self, stream: &Stream, a: &Buffer<f32>, b: &Buffer<f32>, sum: &mut Buffer<f32>) -> Result<()> {
        assert!(a.len() == sum.len() && b.len() == sum.len(), "the lengths differ");
        let config = LaunchConfig::new(count(sum.len().div_ceil(256).max(1)), 256);
        // SAFETY: each thread writes its own element.
        unsafe { self.0.get_function(kernels::add)?.launch(stream, config, (a, b, sum)) }
    }

    /// RMS norm of rows that are as long as `weight`, which is a multiple of 8 up to 32,768.
    pub fn rms_norm(
        &self,
        stream: &Stream,
        x: &Buffer<bf16>,
        weight: &Buffer<bf16>,
        y: &mut Buffer<bf16>,
    ) -> Result<()> {
        let width = weight.len();
        assert!(width.is_multiple_of(kernels::VECTOR) && x.len().is_multiple_of(width) && y.len() == x.len());
        let threads = width.div_ceil(kernels::VECTOR * kernels::THREAD_VECTORS).next_multiple_of(32);
        assert!(threads <= 1024, "a row of {width} elements does not fit a block's registers");
        let config = LaunchConfig::new(count(x.len() / width), count(threads));
        // SAFETY: each thread writes its own vectors, and all reach the reduction.
        unsafe { self.0.get_function(kernels::rms_norm)?.launch(stream, config, (x, weight, y, 1e-6)) }
    }

    /// `c = a · bᵀ`, where `a` is M × K and `b` is N × K. M and N are multiples of 64, and K of 32.
    pub fn gemm(
        &self,
        stream: &Stream,
        [m, n, k]: [usize; 3],
        [a, b]: [&Buffer<bf16>; 2],
        c: &mut Buffer<f32>,
    ) -> Result<()> {
        assert!(
            m.is_multiple_of(TILE) && n.is_multiple_of(TILE) && k.is_multiple_of(DEPTH),
            "the sizes are not whole tiles"
        );
        assert!([a.len(), b.len(), c.len()] == [m * k, n * k, m * n], "the buffers have other sizes");
        let config = LaunchConfig::new((count(n / TILE), count(m / TILE)), count(THREADS));
        // SAFETY: the sizes are whole tiles, so every copy is in bounds, and each block writes its own tile.
        unsafe { self.0.get_function(kernels::gemm::gemm)?.launch(stream, config, (a, b, c, n, k)) }
    }

    /// Plans a convolution that ends in Snake. Its runs take an α for each output channel.
    pub fn snake_conv(&self, conv: &Conv) -> Result<ConvPlan<bf16>> {
        // SAFETY: the PTX is that of these kernels, and Snake is only arithmetic.
        unsafe { conv.forward_with(&self.0, kernels::snake) }
    }
}

fn count(count: usize) -> u32 {
    count.try_into().expect("a grid counts in 32 bits")
}
