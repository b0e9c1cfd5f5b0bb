//! What the tests share.

use candle_core::{DType, Device, Result, Tensor, Var};
use warpweft_candle::Activation;

/// For each `fn name(&Device) -> Result<()>`, stamps the tests `name::emulator` and `name::gpu`.
macro_rules! on_both_devices {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            #[cfg(feature = "emulator")]
            fn emulator() {
                super::$name(&candle_core::Device::Cpu).unwrap();
            }

            #[test]
            #[ignore = "needs a GPU and the `cuda` feature"]
            fn gpu() {
                super::$name(&candle_core::Device::new_cuda(0).unwrap()).unwrap();
            }
        }
    )*};
}
pub(crate) use on_both_devices;

pub type Function<'a, const N: usize> = &'a dyn Fn([&Tensor; N]) -> Result<Tensor>;

/// Small whole numbers, whose sums are exact in any order.
pub fn integers(shape: &[usize], device: &Device) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(shape.iter().fold(1, |seed, &size| 31 * seed + size as u64));
    let values: Vec<_> = (0..shape.iter().product()).map(|_| f32::from(random.i8(-2..=2))).collect();
    Tensor::from_vec(values, shape, device)
}

#[track_caller]
pub fn assert_close(ours: &Tensor, theirs: &Tensor) {
    assert_eq!(ours.dims(), theirs.dims());
    let [ours, theirs] = [ours, theirs]
        .map(|tensor| tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1::<f64>().unwrap());
    let largest = theirs.iter().fold(1.0, |largest, value| value.abs().max(largest));
    assert!(ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= 1e-5 * largest), "{ours:?}\n{theirs:?}");
}

/// Checks that two functions of some tensors agree, and so do their gradients.
#[track_caller]
pub fn assert_same<const N: usize>(tensors: [&Tensor; N], functions: [Function<'_, N>; 2]) -> Result<()> {
    let variables = tensors.map(|tensor| Var::from_tensor(tensor).unwrap());
    let [ours, theirs] = functions.map(|function| function(variables.each_ref().map(Var::as_tensor)));
    let (ours, theirs) = (ours?, theirs?);
    assert_close(&ours, &theirs);
    let weights = integers(ours.dims(), ours.device())?.to_dtype(ours.dtype())?;
    let [ours, theirs] =
        [ours, theirs].map(|result| (result * &weights).unwrap().sum_all().unwrap().backward().unwrap());
    variables.iter().for_each(|variable| assert_close(ours.get(variable).unwrap(), theirs.get(variable).unwrap()));
    Ok(())
}

/// Values in f64 between -1 and 1. No sum of their products is at a kink of an activation.
pub fn reals(shape: &[usize], seed: u64, device: &Device) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed);
    let values: Vec<_> = (0..shape.iter().product()).map(|_| 2.0 * random.f64() - 1.0).collect();
    Tensor::from_vec(values, shape, device)
}

/// Every activation, and each that has a slope with a positive and a negative one too.
pub const ACTIVATIONS: [(Activation, Option<f64>); 15] = [
    (Activation::Identity, None),
    (Activation::Relu, None),
    (Activation::Relu6, None),
    (Activation::LeakyRelu, None),
    (Activation::LeakyRelu, Some(0.3)),
    (Activation::LeakyRelu, Some(-0.3)),
    (Activation::Elu, None),
    (Activation::Elu, Some(0.3)),
    (Activation::Elu, Some(-0.3)),
    (Activation::Silu, None),
    (Activation::Hardswish, None),
    (Activation::Gelu, None),
    (Activation::GeluTanh, None),
    (Activation::Sigmoid, None),
    (Activation::Tanh, None),
];

/// An activation by candle's operations. The GELUs are spelled out, as candle's own have derivatives of only six digits.
pub fn activated(z: &Tensor, activation: Activation, slope: Option<f64>) -> Result<Tensor> {
    match activation {
        Activation::Identity => Ok(z.clone()),
        Activation::Relu => z.relu(),
        Activation::Relu6 => z.clamp(0.0, 6.0),
        Activation::LeakyRelu => candle_nn::ops::leaky_relu(z, slope.unwrap_or(0.01)),
        Activation::Elu => z.elu(slope.unwrap_or(1.0)),
        Activation::Silu => z.silu(),
        Activation::Hardswish => z * ((z + 3.0)?.clamp(0.0, 6.0)? / 6.0)?,
        Activation::Gelu => z * (z / std::f64::consts::SQRT_2)?.erf()?.affine(0.5, 0.5)?,
        Activation::GeluTanh => {
            let inner = ((z * z.sqr()?.affine(0.044715, 1.0)?)? * std::f64::consts::FRAC_2_PI.sqrt())?;
            z * inner.tanh()?.affine(0.5, 0.5)?
        }
        Activation::Sigmoid => candle_nn::ops::sigmoid(z),
        Activation::Tanh => z.tanh(),
        other => unreachable!("{other:?} is not among the tested activations"),
    }
}

/// A vector of channels, or a matrix of images × channels, in the shape that broadcasts over 2-D images.
pub fn per_plane(term: &Tensor) -> Result<Tensor> {
    term.unsqueeze(term.rank())?.unsqueeze(term.rank() + 1)
}

/// The same values with the channels innermost in memory.
pub fn channels_last(images: &Tensor) -> Result<Tensor> {
    images.permute((0, 2, 3, 1))?.contiguous()?.permute((0, 3, 1, 2))
}
