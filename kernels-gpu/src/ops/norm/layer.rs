//! What a normalisation has for each channel and each group, in global memory.

use super::{gather, scatter};
use crate::prelude::*;

/// A packed vector of the tensors' type, or of the type that those are summed in.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Vector {
    /// Its first element, or null if it is absent.
    pub data: Global<u8>,
    /// Whether it has the tensors' type.
    pub is_narrow: u64,
}

impl Vector {
    /// An element, or the `default` if the vector is absent. It has no branch, so that several loads overlap.
    ///
    /// # Safety
    ///
    /// The tensors are of `T`. The vector is absent or has that element, and no other thread is writing it.
    pub(super) unsafe fn load_or<T: Element>(&self, index: u64, default: f64) -> T::Acc {
        let (is_present, is_narrow) = (!self.data.is_null(), self.is_narrow::<T>());
        let wide = self.data.cast::<T::Acc>().offset(index).load_if(is_present && !is_narrow);
        let narrow = self.data.cast::<T>().offset(index).load_if(is_present && is_narrow).widen();
        let value = if is_narrow { narrow } else { wide };
        if is_present { value } else { T::Acc::of(default) }
    }

    /// Writes an element, unless the vector is absent.
    ///
    /// # Safety
    ///
    /// The tensors are of `T`. The vector is absent or has that element, and no other thread is accessing it.
    pub(super) unsafe fn store<T: Element>(&self, index: u64, value: T::Acc) {
        let (is_present, is_narrow) = (!self.data.is_null(), self.is_narrow::<T>());
        self.data.cast().offset(index).store_if(is_present && !is_narrow, value);
        self.data.cast().offset(index).store_if(is_present && is_narrow, T::narrow(value));
    }

    fn is_narrow<T: Element>(&self) -> bool {
        size_of::<T>() < size_of::<T::Acc>() && self.is_narrow != 0
    }
}

/// The operands that are not of the input's shape. Each is aligned to its elements.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Layer {
    /// For each channel.
    pub weight: Vector,
    /// For each channel.
    pub bias: Vector,
    /// For each channel. The backward pass writes it.
    pub weight_gradient: Vector,
    /// For each channel. The backward pass writes it.
    pub bias_gradient: Vector,
    /// The mean and the variance of each group. In training, the forward pass updates them.
    pub running: [Vector; 2],
    /// The mean and the inverse deviation of each group of each image. The forward pass writes them.
    pub saved: [Vector; 2],
    /// Image × channel × part, each a few packed numbers of the type of sums, or null if no launch reads them.
    ///
    /// In the forward pass they are [`Moments`](crate::tile::moments::Moments). The parts may divide a channel's values
    /// in any way, and may be empty, so any kernel that sees each value once can write them.
    pub partials: Global<u8>,
    /// Image × group, each two numbers of the type of sums, or null if no launch reads them.
    pub summaries: Global<u8>,
    /// What is added to the variance.
    pub epsilon: Scalar,
    /// The share of a batch in the running statistics.
    pub momentum: Scalar,
    /// One over the values in a group, or 0 if there are none.
    pub inverse_count: Scalar,
    /// One over one less than the values in a group.
    pub inverse_degrees: Scalar,
    /// The groups of an image.
    pub groups: WideDivisor,
    /// The channels of an image.
    pub channels: Divisor,
    /// The channels of a group.
    pub group_channels: Divisor,
    /// The partials of each channel of each image. Times `group_channels` or the images, they are under 2³¹.
    pub parts: Divisor,
    /// Unused.
    pub padding: u32,
    /// Whether it is batch normalisation: there is one image, and a group is one channel.
    pub is_batch: u32,
    /// Whether the running statistics stand in for the input's own.
    pub is_inference: u32,
}

/// What a thread knows of one channel of one image.
#[derive(Clone, Copy, Debug)]
pub(super) struct Channel<R> {
    pub weight: R,
    pub bias: R,
    /// The mean and the inverse deviation, unless the launch is to find them.
    pub statistics: [R; 2],
}

impl<R: Real> Channel<R> {
    /// For a thread that has none.
    pub const NONE: Self = Self { weight: R::ZERO, bias: R::ZERO, statistics: [R::ZERO; 2] };
}

impl Layer {
    /// The group of a channel, counted over all images.
    pub(super) fn group_of(&self, image: u32, channel: u32) -> u64 {
        u64::from(image) * self.groups.get() + u64::from(self.group_channels.div_rem(channel).0)
    }

    /// # Safety
    ///
    /// The contract of [`Layer`] holds for tensors of `T`, and it has this `channel` of this `image`.
    pub(super) unsafe fn channel<T: Element>(&self, image: u32, channel: u32, is_backward: bool) -> Channel<T::Acc> {
        let group = self.group_of(image, channel);
        let (weight, bias) =
            (self.weight.load_or::<T>(channel.into(), 1.0), self.bias.load_or::<T>(channel.into(), 0.0));
        let load = |vectors: &[Vector; 2]| [vectors[0].load_or::<T>(group, 0.0), vectors[1].load_or::<T>(group, 0.0)];
        let statistics = if self.is_inference != 0 {
            let [mean, variance] = load(&self.running);
            [mean, self.inverse_deviation(variance)]
        } else if is_backward {
            load(&self.saved)
        } else {
            [T::Acc::ZERO; 2]
        };
        Channel { weight, bias, statistics }
    }

    pub(super) fn inverse_deviation<R: Real>(&self, variance: R) -> R {
        (variance + R::from_scalar(self.epsilon)).square_root().reciprocal()
    }

    /// The index of a partial.
    pub(super) fn partial(&self, image: u32, channel: u32, part: u32) -> u64 {
        let channel = u64::from(image) * u64::from(self.channels.get()) + u64::from(channel);
        channel * u64::from(self.parts.get()) + u64::from(part)
    }
}

/// Reads a partial or a summary from an `array` of them.
///
/// # Safety
///
/// The array has that `index`, and no other thread is writing it.
pub(super) unsafe fn load<R: Real, A: Pod + AsMut<[R]>>(array: Global<u8>, index: u64) -> A {
    gather(|i| array.cast::<A>().offset(index).cast::<R>().offset(i.into()).load())
}

/// Writes a partial or a summary into an `array` of them.
///
/// # Safety
///
/// The array has that `index`, and no other thread is accessing it.
pub(super) unsafe fn store<R: Real, A: Pod + AsRef<[R]>>(array: Global<u8>, index: u64, value: A) {
    scatter(value, |i, number| array.cast::<A>().offset(index).cast::<R>().offset(i.into()).store(number));
}
