//! How the operands of a sparse product lie in memory, gathered from setters that may come in any order.

use warpweft::{Error, Result, Storage};

use crate::boundary::axes;
use crate::codes::{WW_OPERAND_VALUES, ww_operand};

/// One dense operand.
#[derive(Clone, Copy, Default)]
pub struct Dense {
    pub strides: Option<[usize; 3]>,
    pub alignment: Option<usize>,
}

impl Dense {
    /// The same, with the `default`'s settings in place of those that it lacks.
    pub fn or(self, default: Self) -> Self {
        Self { strides: self.strides.or(default.strides), alignment: self.alignment.or(default.alignment) }
    }

    pub fn storage(self) -> Storage {
        let storage = self.strides.map_or_else(Storage::default, Storage::strided);
        self.alignment.map_or(storage, |bytes| storage.alignment(bytes))
    }
}

/// Two dense operands, and the values.
#[derive(Clone, Copy)]
pub struct Operands {
    codes: [ww_operand; 2],
    pub dense: [Dense; 2],
    pub value_strides: Option<[usize; 2]>,
}

impl Operands {
    /// Packed operands, of which the dense ones go by `codes`.
    pub fn new(codes: [ww_operand; 2]) -> Self {
        Self { codes, dense: Default::default(), value_strides: None }
    }

    /// Which of the two dense operands has this code.
    pub fn position(&self, operand: ww_operand) -> Result<usize> {
        let position = self.codes.iter().position(|&code| code == operand);
        position.ok_or_else(|| Error::InvalidArgument(format!("{operand} is not a dense ww_operand of this product")))
    }

    /// # Safety
    ///
    /// `strides` is null, or points to `count` values.
    pub unsafe fn set_strides(&mut self, operand: ww_operand, strides: *const usize, count: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        let strides = unsafe { axes(strides, count, "strides") }?;
        if operand == WW_OPERAND_VALUES {
            self.value_strides = Some(exactly(strides)?);
        } else {
            let position = self.position(operand)?;
            self.dense[position].strides = Some(exactly(strides)?);
        }
        Ok(())
    }

    pub fn set_alignment(&mut self, operand: ww_operand, bytes: usize) -> Result<()> {
        self.position(operand).map(|position| self.dense[position].alignment = Some(bytes))
    }
}

pub fn exactly<const N: usize>(strides: &[usize]) -> Result<[usize; N]> {
    let count = strides.len();
    strides
        .try_into()
        .map_err(|_| Error::InvalidArgument(format!("there are {count} strides, but the operand has {N} axes")))
}
