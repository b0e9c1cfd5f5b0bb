//! The adapter against candle's own operations, on the emulator and, with `--include-ignored`, on a GPU.

mod epilogue;
mod options;
mod second_derivatives;
mod support;

use candle_core::{DType, Device, IndexOp, Module, Result, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};
use warpweft_candle::{self as ours, ConvConfig, PaddingMode, Pattern, conv};

use self::support::{assert_close, assert_same, integers, on_both_devices};

on_both_devices!(
    layers_match_candles_with_the_same_weights,
    every_kind_of_convolution_has_its_gradients,
    padding_matches_a_gather_of_the_input,
    views_are_read_where_they_lie,
    channels_last_stays_channels_last,
    sparse_products_match_gathers,
    attention_matches_a_masked_softmax,
    causal_convolution_matches_shifted_products,
    normalisation_matches_candles_arithmetic,
    empty_tensors_are_legal,
    bad_operands_are_explained,
);

fn layers_match_candles_with_the_same_weights(device: &Device) -> Result<()> {
    let weights = VarMap::new();
    let named = |name: &str| VarBuilder::from_varmap(&weights, DType::F32, device).pp(name);
    let (line, image) = (integers(&[2, 4, 11], device)?, integers(&[2, 4, 7, 6], device)?);
    let same = |ours: &dyn Module, theirs: &dyn Module, input| {
        assert_close(&ours.forward(input)?, &theirs.forward(input)?);
        Result::Ok(())
    };

    let config = ours::Conv1dConfig { padding: 2, stride: 2, dilation: 3, groups: 2, ..Default::default() };
    same(&ours::conv1d(4, 6, 3, config, named("a"))?, &candle_nn::conv1d(4, 6, 3, config, named("a"))?, &line)?;
    let config = ours::Conv2dConfig { padding: 1, stride: 2, groups: 4, ..Default::default() };
    let (layer, candles) =
        (ours::conv2d_no_bias(4, 8, 3, config, named("b"))?, candle_nn::conv2d_no_bias(4, 8, 3, config, named("b"))?);
    same(&layer, &candles, &image)?;
    let norm = candle_nn::batch_norm(8, 0.5, named("norm"))?;
    same(&layer.absorb_bn(&norm)?, &candles.absorb_bn(&norm)?, &image)?;
    let config = ours::ConvTranspose1dConfig { padding: 1, output_padding: 1, stride: 2, dilation: 1, groups: 2 };
    same(
        &ours::conv_transpose1d(4, 6, 3, config, named("c"))?,
        &candle_nn::conv_transpose1d(4, 6, 3, config, named("c"))?,
        &line,
    )?;
    let config = ours::ConvTranspose2dConfig { padding: 1, output_padding: 2, stride: 3, dilation: 2 };
    same(
        &ours::conv_transpose2d(4, 5, 3, config, named("d"))?,
        &candle_nn::conv_transpose2d(4, 5, 3, config, named("d"))?,
        &image,
    )?;

    let volume = ours::conv3d(4, 6, [2, 3, 3], ConvConfig::new().transposed().groups(2), named("e"))?;
    assert_eq!(volume.forward(&image.unsqueeze(2)?)?.dims(), [2, 6, 2, 9, 8]);
    Ok(())
}

fn every_kind_of_convolution_has_its_gradients(device: &Device) -> Result<()> {
    let (x, w, bias) = (integers(&[2, 4, 7, 7], device)?, integers(&[6, 2, 3, 3], device)?, integers(&[6], device)?);
    for dtype in [DType::F32, DType::F64] {
        let (config, [x, w, bias]) =
            (ConvConfig::new().stride(2).padding(1).groups(2), [&x, &w, &bias].map(|it| it.to_dtype(dtype).unwrap()));
        assert_same(
            [&x, &w, &bias],
            [&|[x, w, bias]| conv(x, w, Some(bias), &config), &|[x, w, bias]| {
                x.conv2d(w, 1, 2, 1, 2)?.broadcast_add(&bias.reshape((6, 1, 1))?)
            }],
        )?;
    }

    let config = ConvConfig::new().transposed().stride(2).padding(1);
    let w = integers(&[4, 3, 3, 3], device)?;
    assert_same([&x, &w], [&|[x, w]| conv(x, w, None, &config), &|[x, w]| x.conv_transpose2d(w, 1, 0, 2, 1)])?;

    let (line, taps) = (integers(&[1, 3, 9], device)?, integers(&[2, 3, 2], device)?);
    assert_same([&line, &taps], [&|[x, w]| conv(x, w, None, &ConvConfig::new()), &|[x, w]| x.conv1d(w, 0, 1, 1, 1)])?;

    // A 3-D filter as deep as its input is a 2-D one over the channels of all planes.
    let (volume, w) = (integers(&[2, 3, 2, 5, 5], device)?, integers(&[4, 3, 2, 3, 3], device)?);
    assert_same(
        [&volume, &w],
        [&|[x, w]| conv(x, w, None, &ConvConfig::new()), &|[x, w]| {
            x.flatten(1, 2)?.conv2d(&w.flatten(1, 2)?, 0, 1, 1, 1)?.unsqueeze(2)
        }],
    )
}

fn padding_matches_a_gather_of_the_input(device: &Device) -> Result<()> {
    let (x, w) = (integers(&[2, 3, 5], device)?, integers(&[4, 3, 3], device)?);
    for (mode, sources) in [
        (PaddingMode::Reflect, [3u32, 2, 1, 2, 3, 4, 3, 2]),
        (PaddingMode::Replicate, [1, 1, 1, 2, 3, 4, 4, 4]),
        (PaddingMode::Circular, [3, 4, 1, 2, 3, 4, 1, 2]),
    ] {
        let (config, sources) =
            (ConvConfig::new().crop(1, 0).padding(2).padding_mode(mode), Tensor::new(&sources, device)?);
        let gathered = |[x, w]: [&Tensor; 2]| conv(&x.index_select(&sources, 2)?, w, None, &ConvConfig::new());
        assert_same([&x, &w], [&|[x, w]| conv(x, w, None, &config), &gathered])?;
    }
    Ok(())
}

fn views_are_read_where_they_lie(device: &Device) -> Result<()> {
    let (x, w, bias) = (integers(&[3, 5, 8, 9], device)?, integers(&[3, 4, 2, 2], device)?, integers(&[4], device)?);
    let views: [fn(&Tensor) -> Result<Tensor>; 3] = [
        |x| x.i((1.., 1..3, 1.., 2..)),
        |x| x.i((.., 3..))?.transpose(2, 3),
        |x| x.i((1..2, ..2))?.broadcast_as((2, 2, 8, 9)),
    ];
    for view in views {
        assert_same(
            [&x, &w, &bias],
            [
                &|[x, w, bias]| conv(&view(x)?, &w.i((.., 1..3))?, Some(&bias.i(1..)?), &ConvConfig::new()),
                &|[x, w, bias]| {
                    view(x)?
                        .contiguous()?
                        .conv2d(&w.i((.., 1..3))?.contiguous()?, 0, 1, 1, 1)?
                        .broadcast_add(&bias.i(1..)?.reshape((3, 1, 1))?)
                },
            ],
        )?;
    }
    Ok(())
}

fn channels_last_stays_channels_last(device: &Device) -> Result<()> {
    let (x, w, bias) = (integers(&[2, 5, 5, 8], device)?, integers(&[16, 2, 2, 8], device)?, integers(&[16], device)?);
    let logical = |tensor: &Tensor| tensor.permute((0, 3, 1, 2));
    let theirs = |[x, w, bias]: [&Tensor; 3]| {
        logical(x)?
            .contiguous()?
            .conv2d(&logical(w)?.contiguous()?, 0, 1, 1, 1)?
            .broadcast_add(&bias.reshape((16, 1, 1))?)
    };
    let ours = |[x, w, bias]: [&Tensor; 3]| conv(&logical(x)?, &logical(w)?, Some(bias), &ConvConfig::new());
    assert_same([&x, &w, &bias], [&ours, &theirs])?;
    for dtype in [DType::BF16, DType::F16] {
        let result = ours([&x, &w, &bias].map(|it| it.to_dtype(dtype).unwrap()).each_ref())?;
        assert_eq!((result.dtype(), result.stride()), (dtype, &[256, 1, 64, 16][..]));
        assert_close(&result, &theirs([&x, &w, &bias])?);
    }
    Ok(())
}

fn causal_convolution_matches_shifted_products(device: &Device) -> Result<()> {
    let plain = |x: &Tensor, state: &Tensor, w: &Tensor, dilation: usize| {
        let extended = Tensor::cat(&[state, x], 2)?;
        let term = |tap| extended.narrow(2, tap * dilation, 21)?.broadcast_mul(&w.narrow(1, tap, 1)?);
        (1..4).try_fold(term(0)?, |sum, tap| sum + term(tap)?)
    };
    let (x, w, bias) = (integers(&[2, 21, 8], device)?, integers(&[8, 4], device)?, integers(&[8], device)?);
    let (zeros, config) = (Tensor::zeros((2, 8, 3), DType::F32, device)?, ours::CausalConfig::new());
    assert_same(
        [&x, &w, &bias],
        [&|[x, w, bias]| ours::causal_conv1d(&x.transpose(1, 2)?, w, Some(bias), &config.silu()), &|[x, w, bias]| {
            plain(&x.transpose(1, 2)?, &zeros, w, 1)?.broadcast_add(&bias.unsqueeze(1)?)?.silu()
        }],
    )?;
    let with_state = |[x, state, w]: [&Tensor; 3]| {
        let (output, state) = ours::causal_conv1d_with_state(x, state, &w.unsqueeze(1)?, None, &config.dilation(2))?;
        Tensor::cat(&[output, state], 2)
    };
    let (line, state) = (integers(&[2, 8, 21], device)?, integers(&[2, 8, 6], device)?);
    let (output, next) = ours::causal_conv1d_with_state(&line, &state, &w, None, &config.dilation(2))?;
    assert!(output.is_contiguous() && next.is_contiguous());
    assert_same(
        [&line, &state, &w],
        [&with_state, &|[x, state, w]| Tensor::cat(&[plain(x, state, w, 2)?, x.narrow(2, 15, 6)?], 2)],
    )
}

fn normalisation_matches_candles_arithmetic(device: &Device) -> Result<()> {
    let affine = |x: Tensor, w: &Tensor, b: &Tensor| x.broadcast_mul(&w.unsqueeze(1)?)?.broadcast_add(&b.unsqueeze(1)?);
    let standardized = |x: &Tensor, axes: &[usize]| {
        let centered = x.broadcast_sub(&x.mean_keepdim(axes)?)?;
        centered.broadcast_div(&(centered.sqr()?.mean_keepdim(axes)? + 0.25)?.sqrt()?)
    };
    let (x, w) = (integers(&[3, 7, 8], device)?, integers(&[8], device)?);
    let (residual, bias) = (integers(&[3, 8, 7], device)?, (w.sqr()? + 0.3)?);
    let [relu, silu] = [ours::Activation::Relu, ours::Activation::Silu]
        .map(|activation| ours::NormConfig::new().epsilon(0.25).activation(activation));
    assert_same(
        [&x, &w, &bias, &residual],
        [&|[x, w, b, r]| Ok(ours::batch_norm_training(&x.t()?, w, b, Some(r), &relu)?.0), &|[x, w, b, r]| {
            (affine(standardized(&x.t()?, &[0, 2])?, w, b)? + r)?.relu()
        }],
    )?;
    assert_same(
        [&residual, &w, &bias, &x],
        [&|[x, w, b, r]| ours::group_norm(x, 2, w, b, Some(&r.t()?), &silu), &|[x, w, b, r]| {
            (affine(standardized(&x.reshape((3, 2, 28))?, &[2])?.reshape(x.shape())?, w, b)? + r.t()?)?.silu()
        }],
    )?;

    let (filter, config) = (integers(&[8, 8, 3], device)?, ours::ConvConfig::new().padding(1));
    let convolved = |x: &Tensor, filter: &Tensor, bias: &Tensor| ours::conv(&x.t()?, filter, Some(bias), &config);
    let tensors = [&x, &filter, &w, &bias, &residual];
    assert_same(
        tensors,
        [
            &|[x, f, w, b, r]| {
                Ok(ours::conv_batch_norm_training(&x.t()?, (f, Some(b), &config), w, b, Some(r), &silu)?.0)
            },
            &|[x, f, w, b, r]| Ok(ours::batch_norm_training(&convolved(x, f, b)?, w, b, Some(r), &silu)?.0),
        ],
    )?;
    assert_same(
        tensors,
        [
            &|[x, f, w, b, r]| ours::conv_group_norm(&x.t()?, (f, Some(w), &config), 2, w, b, Some(r), &relu),
            &|[x, f, w, b, r]| ours::group_norm(&convolved(x, f, w)?, 2, w, b, Some(r), &relu),
        ],
    )?;

    let (_, mean, variance) = ours::batch_norm_training(&residual, &w, &bias, None, &relu)?;
    let by_channel = residual.transpose(0, 1)?.reshape((8, 21))?;
    assert_close(&mean, &by_channel.mean(1)?);
    assert_close(&variance, &by_channel.var(1)?);
    let inferred = |[x, w, b]: [&Tensor; 3]| {
        let scaled = x.broadcast_sub(&mean.unsqueeze(1)?)?.broadcast_div(&(&variance + 0.25)?.sqrt()?.unsqueeze(1)?)?;
        affine(scaled, w, b)?.silu()? + x
    };
    let fused = |[x, w, b]: [&Tensor; 3]| {
        ours::batch_norm_inference(x, [&mean, &variance], w, b, Some(x), &silu.residual_last())
    };
    assert_same([&residual, &w, &bias], [&fused, &inferred])?;

    // In 16 bits, the saved statistics are f32.
    let gradient_in = |dtype| {
        let x = Var::from_tensor(&residual.narrow(1, 0, 3)?.to_dtype(dtype)?)?;
        let ones = Tensor::ones(3, dtype, device)?;
        let gradients = ours::group_norm(&x, 3, &ones, &ones, None, &silu)?.sum_all()?.backward()?;
        gradients.get(&x).unwrap().to_dtype(DType::F32)
    };
    let error = (gradient_in(DType::F16)? - gradient_in(DType::F32)?)?.abs()?.max_all()?.to_scalar::<f32>()?;
    assert!(error < 1e-3, "{error}");
    Ok(())
}

fn sparse_products_match_gathers(device: &Device) -> Result<()> {
    let (rows, columns) = (Tensor::new(&[0u32, 0, 2, 2, 2, 4], device)?, Tensor::new(&[3u32, 1, 0, 0, 2, 3], device)?);
    let pattern = Pattern::csr([5, 4], &Tensor::new(&[0i64, 2, 2, 5, 5, 6], device)?, &columns)?;
    let gathered =
        |matrices: &Tensor, indices: &Tensor| matrices.contiguous()?.index_select(indices, matrices.rank() - 2);

    // Three heads side by side in each row, and the last of them alone.
    let (a, b) = (integers(&[5, 3, 7], device)?, integers(&[4, 3, 7], device)?);
    let views: [fn(&Tensor) -> Result<Tensor>; 2] = [|heads| heads.transpose(0, 1), |heads| heads.i((.., 2))];
    for view in views {
        let products = |[a, b]: [&Tensor; 2]| {
            (gathered(&view(a)?, &rows)? * gathered(&view(b)?, &columns)?)?.sum(candle_core::D::Minus1)
        };
        assert_same([&a, &b], [&|[a, b]| pattern.sddmm(&view(a)?, &view(b)?), &products])?;
    }

    let (values, [a, b]) = (integers(&[6], device)?, [5, 4].map(|rows| integers(&[rows, 8], device).unwrap()));
    let scattered = |[values, dense]: [&Tensor; 2], [from, to]: [&Tensor; 2], outputs: usize| {
        Tensor::zeros((outputs, 8), DType::F32, device)?.index_add(
            to,
            &gathered(dense, from)?.broadcast_mul(&values.unsqueeze(1)?)?,
            0,
        )
    };
    assert_same(
        [&values, &b],
        [&|[values, b]| pattern.spmm(values, b), &|both| scattered(both, [&columns, &rows], 5)],
    )?;
    assert_same(
        [&values, &a],
        [&|[values, a]| pattern.spmm_transposed(values, a), &|both| scattered(both, [&rows, &columns], 4)],
    )
}

fn attention_matches_a_masked_softmax(device: &Device) -> Result<()> {
    let (rows, columns) = ([0u32, 0, 1, 2, 2, 2], [3u32, 1, 0, 0, 2, 3]);
    let pattern = Pattern::coo([3, 4], &Tensor::new(&rows, device)?, &Tensor::new(&columns, device)?)?;
    let places = Tensor::from_iter(rows.iter().zip(columns).map(|(row, column)| 4 * row + column), device)?;
    // Two heads of 3 x 4 scores, of which only the entries count.
    let dense_softmax = |scores: Tensor| {
        let masked = Tensor::full(-1e4f32, 12, device)?.index_add(
            &places,
            &Tensor::full(1e4f32, 6, device)?.contiguous()?,
            0,
        )?;
        candle_nn::ops::softmax(&scores.broadcast_add(&masked.reshape((3, 4))?)?, 2)
    };
    let spread =
        |values: &Tensor| Tensor::zeros((2, 12), DType::F32, device)?.index_add(&places, values, 1)?.reshape((2, 3, 4));
    let [q, k, v, bias] = [&[2, 3, 4][..], &[4, 4], &[4, 8], &[2, 6]].map(|shape| integers(shape, device).unwrap());
    assert_same(
        [&bias],
        [&|[scores]| pattern.softmax(scores), &|[scores]| {
            dense_softmax(spread(scores)?)?.flatten_from(1)?.index_select(&places, 1)
        }],
    )?;

    let config = ours::AttentionConfig::new();
    assert_same(
        [&q, &k, &v],
        [&|[q, k, v]| pattern.attention(q, k, v, None, &config), &|[q, k, v]| {
            dense_softmax((q.broadcast_matmul(&k.t()?)? / 2.0)?)?.broadcast_matmul(v)
        }],
    )?;
    let causal = Pattern::mask([3, 4], ours::Mask::new().causal().offset(1), device)?;
    let later = Tensor::new(&[[0f32, 0.0, -1e4, -1e4], [0.0, 0.0, 0.0, -1e4], [0.0; 4]], device)?;
    assert_same(
        [&q, &k, &v],
        [&|[q, k, v]| causal.attention(q, k, v, None, &config), &|[q, k, v]| {
            candle_nn::ops::softmax(&(q.broadcast_matmul(&k.t()?)? / 2.0)?.broadcast_add(&later)?, 2)?
                .broadcast_matmul(v)
        }],
    )?;
    let stack = Pattern::stack(&[pattern.clone(), causal.clone()])?;
    let [keys, of_both] = [&[2, 4, 4][..], &[stack.len()]].map(|shape| integers(shape, device).unwrap());
    assert_same(
        [&q, &keys, &of_both],
        [&|[q, k, bias]| stack.attention(q, k, k, Some(bias), &config), &|[q, k, bias]| {
            let first = pattern.attention(&q.i(0)?, &k.i(0)?, &k.i(0)?, Some(&bias.i(..6)?), &config)?;
            Tensor::stack(&[first, causal.attention(&q.i(1)?, &k.i(1)?, &k.i(1)?, Some(&bias.i(6..)?), &config)?], 0)
        }],
    )?;
    let additive = |[q, k, v, bias]: [&Tensor; 4]| {
        let sums = ((q.i((.., .., ..1))?.broadcast_add(&k.i((.., 0))?)? * 0.3)? + spread(bias)?)?;
        dense_softmax(sums.gt(0.0)?.where_cond(&sums, &(&sums * 0.25)?)?)?.broadcast_matmul(v)
    };
    let fused = |[q, k, v, bias]: [&Tensor; 4]| {
        pattern.attention(&q.i((.., .., ..1))?, &k.i((.., ..1))?, v, Some(bias), &config.additive(0.25).scale(0.3))
    };
    assert_same([&q, &k, &v, &bias], [&fused, &additive])
}

fn empty_tensors_are_legal(device: &Device) -> Result<()> {
    let (x, w) = (integers(&[1, 2, 5], device)?, integers(&[3, 2, 2], device)?);
    assert_eq!(conv(&x.narrow(0, 0, 0)?, &w, None, &ConvConfig::new())?.dims(), [0, 3, 4]);
    let bias = integers(&[3], device)?;
    let without_channels = conv(&x.narrow(1, 0, 0)?, &w.narrow(1, 0, 0)?, Some(&bias), &ConvConfig::new())?;
    assert_close(&without_channels, &bias.reshape((1, 3, 1))?.broadcast_as((1, 3, 4))?);

    let (w, bias) = (Var::from_tensor(&w)?, Var::from_tensor(&bias)?);
    let epilogue = ours::ConvEpilogue::new().scale(&bias).bias(&bias).activation(ours::Activation::Silu);
    let gradients = ours::conv_fused(&x.narrow(0, 0, 0)?, &w, &epilogue, &ConvConfig::new())?.backward()?;
    for variable in [&w, &bias] {
        assert_close(gradients.get(variable).unwrap(), &variable.zeros_like()?);
    }
    Ok(())
}

fn bad_operands_are_explained(device: &Device) -> Result<()> {
    let (x, w, plain) = (integers(&[1, 2, 5], device)?, integers(&[3, 2, 2], device)?, ConvConfig::new());
    let (zero, whole) = (Tensor::new(&[0u32], device)?, |tensor: &Tensor| tensor.to_dtype(DType::U32));
    let pattern = Pattern::coo([2, 3], &zero, &zero)?;
    let none = Tensor::zeros(0, DType::U32, device)?;
    let (tall, empty) = (Pattern::coo([1 << 30, 0], &none, &none)?, |shape: &[usize]| integers(shape, device));
    let no_groups = ours::Conv2dConfig { groups: 0, ..Default::default() };
    let (input, config) = (Var::from_tensor(&x)?, ours::NormConfig::new());
    let (ones, scores) = (Tensor::ones(2, DType::F32, device)?, Var::from_tensor(&x.i((0, 0, ..1))?)?);
    let twice = |result: Result<Tensor>, variable: &Var| {
        result?.sum_all()?.backward()?.remove(variable).unwrap().sum_all()?.backward().map(|_| x.clone())
    };
    let fused = |epilogue: ours::ConvEpilogue<'_>| ours::conv_fused(&x, &w, &epilogue, &plain);
    for (result, cause) in [
        (tall.spmm(&empty(&[0])?, &empty(&[0, 1 << 40])?), "which no memory can hold"),
        (ours::conv2d(2, 2, 1, no_groups, VarBuilder::zeros(DType::F32, device)).map(|_| x.clone()), "into 0 groups"),
        (twice(ours::group_norm(&input, 1, &ones, &ones, None, &config), &input), "a gradient of warpweft-norm"),
        (twice(pattern.softmax(&scores), &scores), "backward is not supported for a gradient of warpweft-softmax"),
        (fused(ours::ConvEpilogue::new().scale(&ones)), "the scale has the shape [2], but the output has 3 channels"),
        (fused(ours::ConvEpilogue::new().bias(&x.i(0)?)), "it must be [3], or [1, 3] for each image"),
        (
            fused(ours::ConvEpilogue::new().residual(&x)),
            "the residual has the shape [1, 2, 5], but the output [1, 3, 4]",
        ),
        (
            fused(ours::ConvEpilogue::new().bias(&w.i((.., 0, 0))?.to_dtype(DType::F16)?)),
            "dtype mismatch in warpweft-conv",
        ),
        (fused(ours::ConvEpilogue::new().slope(0.1)), "only LeakyRelu and Elu have one"),
        (conv(&x, &w.transpose(0, 1)?, None, &plain), "takes 3 channels, but the input [1, 2, 5] has 2"),
        (conv(&x.i((0, 0))?, &w, None, &plain), "has 1 axes, but must have 3 to 5"),
        (conv(&x, &w, Some(&x.i((0, 0))?), &plain), "the bias has the shape [5], but the output has 3 channels"),
        (conv(&x, &w.to_dtype(DType::F64)?, None, &plain), "dtype mismatch in warpweft-conv"),
        (conv(&whole(&x)?, &whole(&w)?, None, &plain), "unsupported dtype U32"),
        (
            pattern.sddmm(&x.i(0)?, &x.i(0)?),
            "B has the shape [2, 5], but the pattern and the other operand need [3, 5]",
        ),
        (Pattern::coo([0, 3], &zero, &zero).map(|_| x.clone()), "entry 0 has row 0, but the matrix has 0 rows"),
        (Pattern::coo([2, 3], &x.i((0, 0))?, &zero).map(|_| x.clone()), "indices are F32, but must be integers"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}
