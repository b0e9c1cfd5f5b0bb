//! The types and the zero points of a convolution with 8-bit operands.

use std::ops::RangeInclusive;

use crate::conv::problem::Problem;
use crate::conv::problem::geometry::Axis;
use crate::prelude::*;
use crate::{Operand, Pass};

/// What a description says that only 8-bit operands have a use for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Quantization {
    /// The filter's type. A problem has it only if it is not the input's.
    pub filter_dtype: Option<DType>,
    /// Indexed by [`Operand`].
    pub zero_points: [i32; 3],
    /// Whether each run gives the filter a zero point for each output channel.
    pub has_channel_zero_points: bool,
}

/// The values of an 8-bit integer type.
pub(in crate::conv) fn range_of(dtype: DType) -> Option<RangeInclusive<i32>> {
    match dtype {
        DType::I8 => Some(i8::MIN.into()..=i8::MAX.into()),
        DType::U8 => Some(u8::MIN.into()..=u8::MAX.into()),
        _ => None,
    }
}

impl Quantization {
    /// Validates it, and the types of the input and the result, for a `pass`.
    pub fn checked(self, pass: Pass, [dtype, result]: [DType; 2]) -> Result<Self> {
        let filter = self.filter_dtype.unwrap_or(dtype);
        let is_alike = |other: DType| other.size() == 1 && sum_type(other) == sum_type(dtype);
        require!(dtype != DType::I32, "the operands are i32, which only a result of 8-bit integers may be");
        require!(
            filter == dtype || (dtype.size() == 1 && is_alike(filter)),
            "the filter is {filter} and the input {dtype}, but they may differ only as i8 and u8 or as e4m3 and e5m2"
        );
        if dtype.size() == 1 {
            require!(pass == Pass::Forward, "the operands are {dtype}, but only the forward pass has 8-bit types");
            require!(
                is_alike(result) || [sum_type(dtype), DType::Bf16, DType::F16, DType::F32].contains(&result),
                "the result is {result} and the operands {dtype}, but it must be {}, bf16, f16 or f32",
                if sum_type(dtype) == DType::I32 { "i8, u8, i32" } else { "e4m3, e5m2" }
            );
        }

        for (operand, dtype) in [(Operand::Input, dtype), (Operand::Filter, filter), (Operand::Output, result)] {
            let zero_point = self.zero_points[operand as usize];
            let Some(range) = range_of(dtype) else {
                require!(
                    zero_point == 0 && !(operand == Operand::Filter && self.has_channel_zero_points),
                    "the {operand} is {dtype} and has a zero point, but only i8 and u8 have one"
                );
                continue;
            };
            require!(
                range.contains(&zero_point),
                "the {operand}'s zero point is {zero_point}, but {dtype} holds only {} to {}",
                range.start(),
                range.end()
            );
        }
        require!(
            !self.has_channel_zero_points || self.zero_points[Operand::Filter as usize] == 0,
            "the filter has one zero point, and also one for each output channel"
        );
        Ok(Self { filter_dtype: (filter != dtype).then_some(filter), ..self })
    }

    /// Whether the filter has any zero point but 0.
    pub fn has_filter_zero_point(&self) -> bool {
        self.has_channel_zero_points || self.zero_points[Operand::Filter as usize] != 0
    }
}

impl Problem {
    /// Whether its operands have 8 bits.
    pub fn is_quantized(&self) -> bool {
        self.dtype.size() == 1
    }

    pub fn filter_dtype(&self) -> DType {
        self.quantization.filter_dtype.unwrap_or(self.dtype)
    }

    /// The values that the input's elements, and the filter's, can have less their zero points, if they are integers.
    pub fn centred_ranges(&self) -> Option<[RangeInclusive<i32>; 2]> {
        let Quantization { zero_points, has_channel_zero_points, .. } = self.quantization;
        let centred =
            |dtype, zero_point| range_of(dtype).map(|range| range.start() - zero_point..=range.end() - zero_point);
        let filter = centred(self.filter_dtype(), zero_points[Operand::Filter as usize])?;
        let input = centred(self.dtype, zero_points[Operand::Input as usize])?;
        Some([input, if has_channel_zero_points { -255..=255 } else { filter }])
    }

    /// Refuses sums of integers that some values would take past the range of an i32.
    pub(super) fn check_sums(&self) -> Result<()> {
        let Some(ranges) = self.centred_ranges() else { return Ok(()) };
        let largest: u64 = ranges
            .iter()
            .map(|range| u64::from(range.start().unsigned_abs().max(range.end().unsigned_abs())))
            .product();
        // In a transposed convolution, each output meets only the taps of its phase.
        let taps = |axis: &Axis| {
            if self.transposed && axis.dilation == 1 { axis.taps.div_ceil(axis.stride) } else { axis.taps }
        };
        let channels = if self.transposed { self.group_outputs() } else { self.group_inputs() };
        let (terms, most) = (self.axes.iter().map(taps).fold(channels, u64::saturating_mul), i32::MAX as u64 / largest);
        require!(
            terms <= most,
            "each output sums {terms} products of up to {largest}, which could overflow an i32: with these types and zero \
             points it may sum at most {most}"
        );
        Ok(())
    }
}
