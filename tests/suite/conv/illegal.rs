//! Bad input gets an error that names the cause, and changes nothing.

use warpweft::{Conv, ConvEpilogue, ConvOperands, DType, Device, Layout, Operand, Pass, RawStream, bf16};

use crate::message;
use crate::testing::on_both_back_ends;

on_both_back_ends!(a_run_checks_its_operands_before_it_writes, a_raw_run_checks_its_addresses);

#[test]
fn an_illegal_description_names_the_rule() {
    let conv = || Conv::new([1, 6, 8, 8], [4, 6, 3, 3]);
    let transposed = || Conv::new([1, 6, 8], [6, 4, 3]).transposed();
    let huge = 1 << 40;
    for (conv, expected) in [
        (Conv::new([1, 6], [4, 6]), "the input [1, 6] has 2 axes, but must have 3 to 5"),
        (Conv::new([1, 6, 8, 8], [4, 6, 3]), "the filter [4, 6, 3] has 3 axes, but the input [1, 6, 8, 8] has 4"),
        (Conv::new([1, 5, 8], [4, 6, 3]), "the filter [4, 6, 3] takes 6 channels, but the input [1, 5, 8] has 5"),
        (Conv::new([1, 8, 8, 6], [4, 6, 3, 3]), "has 8: shapes are in logical order, whatever the layout"),
        (Conv::new([1, 8, 8, 6], [4, 3, 3, 3]).groups(2), "shapes are in logical order"),
        (Conv::new([1, 9, 9, 6], [4, 5, 5, 3]).groups(2), "shapes are in logical order"),
        (Conv::new([1, 6, 8], [4, 6, 0]), "the filter's size along spatial axis 0 is 0"),
        (conv().groups(0), "the group count is 0"),
        (conv().groups(4), "the input's 6 channels do not divide into 4 groups"),
        (conv().groups(3), "the filter's 4 output channels do not divide into 3 groups"),
        (conv().groups(2), "has 3 in each of 2 groups"),
        (conv().stride([1, 0]), "the stride along spatial axis 1 is 0"),
        (conv().stride([1, 1, 1]), "the stride has 3 values, but the input has 2 spatial axes"),
        (conv().dilation(0), "the dilation along spatial axis 0 is 0"),
        (conv().dilation(4), "the filter is larger than the padded input along spatial axis 0"),
        (conv().dilation(usize::MAX), "the filter is larger than the padded input"),
        (conv().padding(usize::MAX), "overflows 63 bits"),
        (conv().padding(huge), "the output [1, 4, 2199023255558, 2199023255558] is too large"),
        (Conv::new([huge, 1, huge], [1, 1, 1]), "the input [1099511627776, 1, 1099511627776] is too large"),
        (conv().memory_strides(Operand::Input, [1, 1]), "has 4 axes, but 2 memory strides"),
        (conv().memory_strides(Operand::Filter, [usize::MAX, 1, 1, 1]), "spans more than 2^63 bytes"),
        (conv().output_padding(1), "only a transposed convolution has any"),
        (conv().transposed(), "a transposed convolution's filter has its input channels first"),
        (transposed().stride(2).output_padding(2), "must be less than the stride or the dilation"),
        (transposed().padding(6), "removes more than the output's 10 elements"),
        (transposed().stride(usize::MAX).dilation(usize::MAX), "overflows 63 bits"),
        (conv().alignment(Operand::Filter, 12), "the filter's alignment is 12, but must be a power of two"),
    ] {
        let message = message(conv.shape_of(Operand::Output));
        assert!(message.contains(expected), "{message}");
    }
}

fn a_run_checks_its_operands_before_it_writes(device: &Device) {
    let stream = device.stream().unwrap();
    let plan = Conv::new([1, 2, 4], [3, 2, 1]).forward::<f32>(device).unwrap();
    let (ones, mut output) = (stream.upload(&[1.0f32; 16]).unwrap(), stream.upload(&[7.0f32; 12]).unwrap());
    let first = |len| ones.view(..len).unwrap();
    let mut run = |input, filter, epilogue| message(plan.run_fused(&stream, input, filter, &mut output, epilogue));

    let none = ConvEpilogue::new();
    assert_eq!(run(first(7), first(6), none), "the input has 7 elements, but the plan needs 8");
    assert_eq!(run(first(8), first(5), none), "the filter has 5 elements, but the plan needs 6");
    assert_eq!(run(first(8), first(6), none.bias(first(2))), "the bias has 2 elements, but the plan needs 3");
    assert_eq!(
        run(first(8), first(6), none.residual(1.0, first(11))),
        "the residual has 11 elements, but the plan needs 12"
    );
    assert_eq!(
        run(ones.view(2..).unwrap(), first(6), none),
        "the input is aligned to 8 bytes, but the plan needs 16: plan with the input's alignment set to 8"
    );
    let short = message(plan.run(&stream, &ones, &ones, output.view_mut(..11).unwrap()));
    assert_eq!(short, "the output has 11 elements, but the plan needs 12");
    assert_eq!(stream.download(&output).unwrap(), [7.0; 12]);
}

fn a_raw_run_checks_its_addresses(device: &Device) {
    let conv = Conv::new([1, 1024, 4], [8, 1024, 3]).layout(Layout::ChannelsLast);
    let ranking = conv.rank(Pass::Forward, DType::F16, DType::F16, device).unwrap();
    let plan = ranking.candidates().iter().find(|candidate| candidate.workspace_bytes() > 0).unwrap().plan().unwrap();
    // SAFETY: each of these is refused before anything is launched.
    let run = |operands| message(unsafe { plan.run_raw(RawStream::DEFAULT, &operands) });

    let mut operands = ConvOperands::new(256, 0, 513);
    assert_eq!(run(operands), "the output's address 0x201 is not aligned to its 2-byte elements");
    operands.output = 512;
    assert_eq!(run(operands), "the filter is null");
    (operands.filter, operands.beta) = (768, 1.0);
    assert_eq!(run(operands), "the residual is null");
    operands.beta = 0.0;
    assert!(run(operands).starts_with("the workspace is null"));

    let apart = |index: u64| index << 32;
    let mut operands = ConvOperands::new(apart(1), apart(2), apart(3));
    (operands.residual, operands.bias, operands.workspace, operands.beta) = (apart(4), apart(5), apart(6), 1.0);
    let changed = |change: fn(&mut ConvOperands)| {
        let mut operands = operands;
        change(&mut operands);
        run(operands)
    };
    assert!(changed(|o| o.output = o.input).starts_with("the output overlaps the input"));
    assert!(changed(|o| o.bias = o.output).starts_with("the output overlaps the bias"));
    assert!(changed(|o| o.filter = o.workspace + 16).starts_with("the workspace overlaps the filter"));
    assert!(changed(|o| o.workspace = o.output).starts_with("the workspace overlaps the output"));
    assert_eq!(message(plan.typed::<bf16>()), "the plan is for f16, not bf16");
}
