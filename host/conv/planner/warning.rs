//! What a convolution adds to the planner's [warnings](crate::planner::warning).

use crate::conv::problem::Problem;
use crate::planner::warning::Warns;
use crate::problem::constraints::Constraints;
use crate::{ConvCandidate, DType, Precision};

impl ConvCandidate {
    /// Says so if it is far slower than its problem deserves, and says what would help, in a form that may change.
    ///
    /// That is when it takes a millisecond or more, and either runs on the general kernel or would be four times as fast
    /// with more workspace. A plan that is nearly as fast as memory has no warning. To find what would help, this
    /// plans the problem a few times more.
    pub fn warning(&self) -> Option<String> {
        self.0.warning()
    }
}

impl Warns for Problem {
    fn least_bytes(&self) -> f64 {
        self.bytes_touched()
    }

    fn is_general(recipe: &Self::Recipe) -> bool {
        recipe.is_general
    }

    fn changes(&self, constraints: Constraints) -> Vec<(&'static str, Self, Constraints)> {
        let full = Self { precision: Precision::Full, ..self.clone() };
        let single = Self { dtype: DType::F32, result_dtype: DType::F32, ..self.clone() };
        let unforced = Constraints { algorithm: None, ..constraints };
        let changes = [
            constraints.algorithm.map(|_| ("with any algorithm allowed", self.clone(), unforced)),
            (self.precision == Precision::Strict).then_some(("with the default precision", full, constraints)),
            (self.dtype == DType::F64).then_some(("in f32", single, constraints)),
        ];
        changes.into_iter().flatten().collect()
    }
}
