//! Recording a result, which is already computed, in candle's graph.
//!
//! A custom operation of candle's has at most three operands. Any more hang from a *link*: a node with a scalar result,
//! which stands in as the third. Their gradients are handed to the link's backward pass directly, so nothing is copied.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    Context, CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Layout, Result, Shape, Storage, Tensor,
};

const MAX_OPERANDS: usize = 3;

/// From a result and its gradient to the gradient of each operand.
type Backward = Box<dyn Fn(&Tensor, &Tensor) -> Result<Vec<Tensor>> + Send + Sync>;

/// Makes a tensor of a `result` that depends on these `operands`, all of which need a gradient.
pub(super) fn record(
    name: &'static str,
    result: (Storage, Shape),
    operands: Vec<Tensor>,
    backward: impl Fn(&Tensor, &Tensor) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    if operands.is_empty() {
        return Ok(result.into());
    }
    Node { name, result: Mutex::new(Some(result)), backward: Box::new(backward) }.attach(operands)
}

struct Node {
    name: &'static str,
    /// What the forward pass hands to candle. A link has none.
    result: Mutex<Option<(Storage, Shape)>>,
    backward: Backward,
}

impl Node {
    fn attach(self, mut operands: Vec<Tensor>) -> Result<Tensor> {
        match &operands[..] {
            [a] => return a.apply_op1(self),
            [a, b] => return a.apply_op2(b, self),
            [a, b, c] => return a.apply_op3(b, c, self),
            _ => {}
        }
        // A backward pass stays on one thread, but several threads may each run one through the same graph.
        let outbox = Arc::new(Mutex::new(HashMap::new()));
        let (inbox, Self { name, result, backward }) = (outbox.clone(), self);
        let receive = move |_: &Tensor, _: &Tensor| {
            lock(&inbox).remove(&thread::current().id()).context("candle reached a link before the node that uses it")
        };
        let link = Self { name, result: Mutex::new(None), backward: Box::new(receive) };
        let link = link.attach(operands.split_off(MAX_OPERANDS - 1))?;
        let zero = link.detach();
        let send = move |result: &Tensor, gradient: &Tensor| {
            let mut gradients = backward(result, gradient)?;
            lock(&outbox).insert(thread::current().id(), gradients.split_off(MAX_OPERANDS - 1));
            gradients.push(zero.clone());
            Ok(gradients)
        };
        operands.push(link);
        Self { name, result, backward: Box::new(send) }.attach(operands)
    }

    fn gradients<const N: usize>(&self, result: &Tensor, gradient: &Tensor) -> Result<[Option<Tensor>; N]> {
        let gradients: [_; N] = (self.backward)(result, gradient)?.try_into().expect("each operand gets a gradient");
        Ok(gradients.map(Some))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A link's result, with the device and the type of an operand.
fn zero<S: BackendStorage<Device: BackendDevice<Storage = S>>>(operand: &S) -> Result<(S, Shape)> {
    let shape = Shape::from(());
    Ok((operand.device().zeros_impl(&shape, operand.dtype())?, shape))
}

/// Stamps the forward methods of a custom operation with these operands after its first.
macro_rules! forward_methods {
    ($($other:ident),*) => {
        fn name(&self) -> &'static str {
            self.name
        }

        forward_methods!(@on cpu_fwd, Cpu, CpuStorage $(, $other)*);
        forward_methods!(@on cuda_fwd, Cuda, CudaStorage $(, $other)*);
    };
    (@on $method:ident, $variant:ident, $storage:ty $(, $other:ident)*) => {
        fn $method(&self, first: &$storage, _: &Layout $(, $other: &$storage, _: &Layout)*) -> Result<($storage, Shape)> {
            match lock(&self.result).take() {
                Some((Storage::$variant(storage), shape)) => Ok((storage, shape)),
                Some(_) => unreachable!("a result is on its operands' device"),
                None => zero(first),
            }
        }
    };
}

impl CustomOp1 for Node {
    forward_methods!();

    fn bwd(&self, _: &Tensor, result: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.gradients(result, gradient).map(|[gradient]| gradient)
    }
}

impl CustomOp2 for Node {
    forward_methods!(_second);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        result: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.gradients(result, gradient).map(Into::into)
    }
}

impl CustomOp3 for Node {
    forward_methods!(_second, _third);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        result: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.gradients(result, gradient).map(Into::into)
    }
}
