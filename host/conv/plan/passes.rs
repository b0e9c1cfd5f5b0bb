//! The calls that plan each pass of a description.

use crate::conv::problem::Problem;
use crate::planner::Planner;
use crate::{
    Activation, ActivationPlan, BiasPlan, Conv, ConvCandidate, ConvPlan, DType, Device, Element, Pass,
    PreActivationPlan, Result, Untyped,
};

impl Conv {
    /// Plans the forward pass with the kernel that is expected to be fastest, and loads it.
    ///
    /// # Errors
    ///
    /// If the description is illegal, a forced algorithm cannot take it, or the driver fails.
    pub fn forward<T: Element>(&self, device: &Device) -> Result<ConvPlan<T>> {
        self.plan(Pass::Forward, device)
    }

    /// As [`Self::forward`], with a result of `V`: the operands' type or, if that has 16 bits, f32. Operands of 8
    /// bits may also give the other 8-bit type of their kind, their sums' type, bf16, f16 or f32.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`], or if sums of integers could overflow.
    pub fn forward_mixed<T: Element, V: Element>(&self, device: &Device) -> Result<ConvPlan<T, V>> {
        self.plan(Pass::Forward, device)
    }

    /// Plans the input's gradient, whose runs take the output's gradient and the filter.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn data_gradient<T: Element>(&self, device: &Device) -> Result<ConvPlan<T>> {
        self.plan(Pass::Data, device)
    }

    /// As [`Self::data_gradient`], with types as for [`Self::forward_mixed`].
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn data_gradient_mixed<T: Element, V: Element>(&self, device: &Device) -> Result<ConvPlan<T, V>> {
        self.plan(Pass::Data, device)
    }

    /// Plans the filter's gradient, whose runs take the input and the output's gradient.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn filter_gradient<T: Element>(&self, device: &Device) -> Result<ConvPlan<T>> {
        self.plan(Pass::Filter, device)
    }

    /// As [`Self::filter_gradient`], with a result of `V`: the operands' type or, if that has 16 bits, f32.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn filter_gradient_mixed<T: Element, V: Element>(&self, device: &Device) -> Result<ConvPlan<T, V>> {
        self.plan(Pass::Filter, device)
    }

    /// Plans the bias's gradient, whose runs take the output's gradient.
    ///
    /// # Errors
    ///
    /// If the description is illegal, or the driver fails.
    pub fn bias_gradient<T: Element>(&self, device: &Device) -> Result<BiasPlan<T>> {
        self.bias_gradient_mixed(device)
    }

    /// As [`Self::bias_gradient`], with types as for [`Self::filter_gradient_mixed`].
    ///
    /// # Errors
    ///
    /// As [`Self::bias_gradient`].
    pub fn bias_gradient_mixed<T: Element, V: Element>(&self, device: &Device) -> Result<BiasPlan<T, V>> {
        self.bias_gradient_untyped(T::DTYPE, V::DTYPE, device)?.typed_mixed()
    }

    /// As [`Self::bias_gradient_mixed`], for types that are known only at run time.
    ///
    /// # Errors
    ///
    /// As [`Self::bias_gradient`].
    pub fn bias_gradient_untyped(&self, dtype: DType, result: DType, device: &Device) -> Result<BiasPlan<Untyped>> {
        BiasPlan::new(self, [dtype, result], device)
    }

    /// Plans the backward pass of a fused activation, which yields the bias's gradient on its way.
    ///
    /// # Errors
    ///
    /// If the description is illegal, the output overlaps itself, or the driver fails.
    pub fn activation_gradient<T: Element>(&self, device: &Device) -> Result<ActivationPlan<T>> {
        self.activation_gradient_mixed(device)
    }

    /// As [`Self::activation_gradient`], with a bias's gradient of `V`, as for [`Self::bias_gradient_mixed`].
    ///
    /// # Errors
    ///
    /// As [`Self::activation_gradient`].
    pub fn activation_gradient_mixed<T: Element, V: Element>(&self, device: &Device) -> Result<ActivationPlan<T, V>> {
        self.activation_gradient_untyped(T::DTYPE, V::DTYPE, device)?.typed_mixed()
    }

    /// As [`Self::activation_gradient_mixed`], for types that are known only at run time.
    ///
    /// # Errors
    ///
    /// As [`Self::activation_gradient`].
    pub fn activation_gradient_untyped(
        &self,
        dtype: DType,
        bias: DType,
        device: &Device,
    ) -> Result<ActivationPlan<Untyped>> {
        ActivationPlan::new(self, [dtype, bias], device)
    }

    /// Plans the data gradient of a layer whose input is the output of an `activation`, on through that activation.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn pre_activation_gradient<T: Element>(
        &self,
        activation: Activation,
        device: &Device,
    ) -> Result<PreActivationPlan<T>> {
        self.pre_activation_gradient_untyped(activation, T::DTYPE, T::DTYPE, device)?.typed()
    }

    /// As [`Self::pre_activation_gradient`], with types as for [`Self::activation_gradient_untyped`].
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn pre_activation_gradient_untyped(
        &self,
        activation: Activation,
        dtype: DType,
        bias: DType,
        device: &Device,
    ) -> Result<PreActivationPlan<Untyped>> {
        PreActivationPlan::new(self, activation, [dtype, bias], device)
    }

    fn plan<T: Element, V: Element>(&self, pass: Pass, device: &Device) -> Result<ConvPlan<T, V>> {
        self.plan_untyped(pass, T::DTYPE, V::DTYPE, device)?.typed_mixed()
    }

    /// As [`Self::forward`], for any pass, and for types that are known only at run time.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`], or if the pass cannot write a `result` of that type.
    pub fn plan_untyped(&self, pass: Pass, dtype: DType, result: DType, device: &Device) -> Result<ConvPlan<Untyped>> {
        let planner = Planner::new(Problem::new(self, pass, [dtype, result])?, self.constraints, device);
        ConvCandidate(planner.choose()?).plan()
    }
}
