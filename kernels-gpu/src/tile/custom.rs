//! A user's function in the activation's place, with parameters for each channel.
//!
//! The user's crate compiles the tensor cores' GEMM kernels again, each with the function. The host launches such a kernel
//! in place of ours, with any long activation, which [points to the parameters](crate::gemm::epilogue::activation::Function::parameters).
//! Where ours would apply that activation, theirs applies the function. So the two share every other line.

use crate::prelude::*;

/// The most parameters that a function has for each channel.
pub const MAX_PARAMETERS: usize = 4;

/// The parameters of one channel, which zeros follow.
pub type Parameters = [f32; MAX_PARAMETERS];

/// An elementwise function.
pub trait Custom {
    /// Whether there is one. If not, the kernel has the built-in activations.
    const EXISTS: bool = true;
    /// Its parameters for each channel.
    const PARAMETERS: usize;

    /// Its value.
    fn apply(x: f32, parameters: Parameters) -> f32;

    /// The parameters of a `channel` if they are `wanted`, and otherwise zeros. In the `table`, each channel's lie together.
    ///
    /// # Safety
    ///
    /// If they are `wanted`, the table has that channel.
    unsafe fn load(table: Global<f32>, channel: u64, wanted: bool) -> Parameters {
        let mut parameters = Parameters::default();
        for i in 0..Self::PARAMETERS {
            parameters[i] = table.offset(channel * Self::PARAMETERS as u64 + i as u64).load_if(wanted);
        }
        parameters
    }
}

/// No user's function.
pub struct BuiltIn;

impl Custom for BuiltIn {
    const EXISTS: bool = false;
    const PARAMETERS: usize = 0;

    fn apply(x: f32, _: Parameters) -> f32 {
        x
    }
}

/// A kernel that a user's function can be compiled into.
pub trait Customizable: Kernel {
    /// The type of its results, unless it computes only filter gradients.
    const DTYPE: Option<DType>;
    /// The same kernel with a function. It cannot reduce splits in a cluster.
    type With<F: Custom>: Kernel<Params = Self::Params>;
}

/// The arithmetic `M`, whose results pass through `F`.
pub struct Then<M, F>(PhantomData<(M, F)>);

impl<M: Math, F: Custom> Math for Then<M, F> {
    type Element = M::Element;
    type Operand = M::Operand;
    type Function = F;
    const ARITHMETIC: Arithmetic = M::ARITHMETIC;
    const MMA_TIER: Tier = M::MMA_TIER;
}
