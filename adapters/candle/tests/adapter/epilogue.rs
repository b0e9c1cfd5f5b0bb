//! The fused epilogue and its gradients, against candle's separate operations.

use candle_core::{DType, Device, IndexOp, Module, Result, Tensor, Var};
use warpweft_candle::{Activation, Conv2d, ConvConfig, ConvEpilogue, conv_fused};

use crate::support::{
    ACTIVATIONS, activated, assert_close, assert_same, channels_last, integers, on_both_devices, per_plane, reals,
};

on_both_devices!(
    every_activation_takes_a_residual_before_or_after,
    each_image_may_have_its_own_bias,
    a_scale_follows_the_output_channels_of_any_filter,
    any_one_operand_may_be_the_only_variable,
    sixteen_bit_operands_take_f32_terms,
    a_layers_own_bias_is_scaled_with_its_convolution,
    threads_may_differentiate_one_graph_at_once,
);

/// An input, a filter, a scale, a bias and a residual for a padding of 1. The sums reach past ReLU6's cap.
pub fn operands(device: &Device) -> Result<[Tensor; 5]> {
    Ok([
        (reals(&[2, 3, 4, 4], 1, device)? * 3.0)?,
        reals(&[4, 3, 3, 3], 2, device)?,
        (reals(&[4], 3, device)? + 1.0)?,
        reals(&[4], 4, device)?,
        reals(&[2, 4, 4, 4], 5, device)?,
    ])
}

/// The activation, its slope, and whether the residual comes last.
#[derive(Clone, Copy)]
pub struct Block(pub Activation, pub Option<f64>, pub bool);

impl Block {
    pub fn fused(self, [x, w, scale, bias, residual]: [&Tensor; 5]) -> Result<Tensor> {
        let Self(activation, slope, is_last) = self;
        let epilogue = ConvEpilogue::new().scale(scale).bias(bias).residual(residual).activation(activation);
        let epilogue = slope.map_or(epilogue, |slope| epilogue.slope(slope));
        conv_fused(x, w, &if is_last { epilogue.residual_last() } else { epilogue }, &ConvConfig::new().padding(1))
    }

    pub fn separate(self, [x, w, scale, bias, residual]: [&Tensor; 5]) -> Result<Tensor> {
        let Self(activation, slope, is_last) = self;
        let z = x.conv2d(w, 1, 1, 1, 1)?.broadcast_mul(&per_plane(scale)?)?.broadcast_add(&per_plane(bias)?)?;
        if is_last {
            activated(&z, activation, slope)? + residual
        } else {
            activated(&(z + residual)?, activation, slope)
        }
    }
}

fn every_activation_takes_a_residual_before_or_after(device: &Device) -> Result<()> {
    let operands = operands(device)?;
    for (activation, slope) in ACTIVATIONS {
        for block in [false, true].map(|is_last| Block(activation, slope, is_last)) {
            assert_same(operands.each_ref(), [&|all| block.fused(all), &|all| block.separate(all)])?;
        }
    }
    Ok(())
}

fn each_image_may_have_its_own_bias(device: &Device) -> Result<()> {
    let ([x, w, scale, _, residual], bias) = (operands(device)?, reals(&[2, 4], 6, device)?);
    for block in [Block(Activation::Silu, None, false), Block(Activation::Identity, None, true)] {
        // The residual is not in the output's layout, and so must be copied.
        let last =
            |[x, w, scale, bias, residual]: [&Tensor; 5]| block.fused([&channels_last(x)?, w, scale, bias, residual]);
        assert_same([&x, &w, &scale, &bias, &residual], [&|all| block.fused(all), &|all| block.separate(all)])?;
        assert_same([&x, &w, &scale, &bias, &residual], [&last, &|all| block.separate(all)])?;
    }
    Ok(())
}

fn a_scale_follows_the_output_channels_of_any_filter(device: &Device) -> Result<()> {
    let (x, scale) = (reals(&[2, 4, 4, 4], 1, device)?, reals(&[6], 2, device)?);
    let fused = |[x, w, scale]: [&Tensor; 3], config: ConvConfig| {
        conv_fused(x, w, &ConvEpilogue::new().scale(scale), &config.groups(2))
    };
    assert_same(
        [&x, &reals(&[6, 2, 3, 3], 3, device)?, &scale],
        [&|all| fused(all, ConvConfig::new()), &|[x, w, scale]| {
            x.conv2d(w, 0, 1, 1, 2)?.broadcast_mul(&per_plane(scale)?)
        }],
    )?;
    let transposed = |[x, w, scale]: [&Tensor; 3]| {
        let group = |first| x.narrow(1, first, 2)?.conv_transpose2d(&w.narrow(0, first, 2)?, 0, 0, 1, 1);
        Tensor::cat(&[group(0)?, group(2)?], 1)?.broadcast_mul(&per_plane(scale)?)
    };
    assert_same(
        [&x, &reals(&[4, 3, 2, 2], 4, device)?, &scale],
        [&|all| fused(all, ConvConfig::new().transposed()), &transposed],
    )
}

fn any_one_operand_may_be_the_only_variable(device: &Device) -> Result<()> {
    let operands = operands(device)?;
    for block in [false, true].map(|is_last| Block(Activation::Gelu, None, is_last)) {
        assert!(!block.fused(operands.each_ref())?.track_op());
        for index in 0..operands.len() {
            let with = |variable: &Tensor| {
                let mut all = operands.clone();
                all[index] = variable.clone();
                all
            };
            assert_same(
                [&operands[index]],
                [&|[it]| block.fused(with(it).each_ref()), &|[it]| block.separate(with(it).each_ref())],
            )?;
        }
    }
    Ok(())
}

fn sixteen_bit_operands_take_f32_terms(device: &Device) -> Result<()> {
    let (x, w) = (integers(&[2, 8, 3, 3], device)?, integers(&[8, 8, 1, 1], device)?);
    // Halves keep every result exact in f16, and the sums off ReLU's kink.
    let (scale, bias) = (integers(&[8], device)?, (integers(&[8], device)? + 0.5)?);
    let residual = integers(&[2 * 8 * 3 * 3 + 1], device)?;
    let fused = |[x, w, scale, bias, residual]: [&Tensor; 5]| {
        let [x, w, residual] = [x, w, residual].map(|it| it.to_dtype(DType::F16).unwrap());
        // This view is aligned only to its elements.
        let residual = residual.i(1..)?.reshape((2, 3, 3, 8))?.permute((0, 3, 1, 2))?;
        let epilogue = ConvEpilogue::new().scale(scale).bias(bias).residual(&residual).activation(Activation::Relu);
        conv_fused(&channels_last(&x)?, &w, &epilogue, &ConvConfig::new())?.to_dtype(DType::F32)
    };
    let separate = |[x, w, scale, bias, residual]: [&Tensor; 5]| {
        let z = x.conv2d(w, 0, 1, 1, 1)?.broadcast_mul(&per_plane(scale)?)?.broadcast_add(&per_plane(bias)?)?;
        (z + residual.i(1..)?.reshape((2, 3, 3, 8))?.permute((0, 3, 1, 2))?)?.relu()
    };
    assert_same([&x, &w, &scale, &bias, &residual], [&fused, &separate])
}

fn a_layers_own_bias_is_scaled_with_its_convolution(device: &Device) -> Result<()> {
    let ([x, w, scale, own, _], bias) = (operands(device)?, reals(&[2, 4], 6, device)?);
    let layer = |w: &Tensor, own: &Tensor| candle_nn::Conv2d::new(w.clone(), Some(own.clone()), Default::default());
    let fused = |[x, w, own, scale, bias]: [&Tensor; 5]| {
        let epilogue = ConvEpilogue::new().scale(scale).bias(bias).activation(Activation::Tanh);
        Conv2d::from(layer(w, own)).forward_fused(x, &epilogue)
    };
    let separate = |[x, w, own, scale, bias]: [&Tensor; 5]| {
        layer(w, own).forward(x)?.broadcast_mul(&per_plane(scale)?)?.broadcast_add(&per_plane(bias)?)?.tanh()
    };
    assert_same([&x, &w, &own, &scale, &bias], [&fused, &separate])
}

fn threads_may_differentiate_one_graph_at_once(device: &Device) -> Result<()> {
    let variables = operands(device)?.map(|operand| Var::from_tensor(&operand).unwrap());
    let output = Block(Activation::Identity, None, false).fused(variables.each_ref().map(Var::as_tensor))?;
    let (output, residual) = (&output, &variables[4]);
    let check = |factor: f64| {
        let gradients = (output * factor)?.sum_all()?.backward()?;
        assert_close(gradients.get(residual).unwrap(), &(residual.ones_like()? * factor)?);
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [1.0, 2.0, 3.0].map(|factor| scope.spawn(move || check(factor)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}
