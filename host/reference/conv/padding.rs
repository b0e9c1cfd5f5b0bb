//! A crop, and padding other than zeros, as a tensor that is written out in full.

use std::iter::repeat_n;

use crate::conv::Axis;
use crate::{Conv, Element, Error, PaddingMode, Result};

/// The input as the filter sees it.
#[derive(Debug)]
pub(super) struct Padding<T> {
    /// In logical order. It is empty if the pass does not read the input.
    pub input: Vec<T>,
    /// For the depth, the height and the width: the positions that hold each index of the whole input.
    positions: [Vec<Vec<usize>>; 3],
    /// Its depth, height and width.
    sizes: [usize; 3],
}

impl<T: Element> Padding<T> {
    /// Crops and pads an `input`, and changes the `axes` to those over the result. None if there is nothing to do.
    pub fn new(conv: &Conv, axes: &mut [Axis; 3], input: &[T]) -> Result<Option<Self>> {
        let (crops, mode) = (conv.crops()?, conv.padding_mode);
        let shape = conv.shape_of(crate::Operand::Input)?;
        if (crops == [[0; 2]; 3] && mode == PaddingMode::Zeros) || shape.contains(&0) {
            return Ok(None);
        }
        let wholes = [0, 1, 2].map(|i| (crops[i][0] + axes[i].input + crops[i][1]) as usize);
        let (mut sources, mut positions) = ([const { Vec::new() }; 3], wholes.map(|size| vec![Vec::new(); size]));
        for (i, axis) in axes.iter_mut().enumerate() {
            let kept: Vec<usize> = (0..wholes[i]).skip(crops[i][0] as usize).take(axis.input as usize).collect();
            sources[i] = if mode == PaddingMode::Zeros { kept } else { padded(&kept, mode, axis)? };
            axis.input = sources[i].len() as u64;
            sources[i].iter().enumerate().for_each(|(position, &source)| positions[i][source].push(position));
        }

        let (sizes, [_, height, width]) = (sources.each_ref().map(Vec::len), wholes);
        let channels = input.chunks(wholes.iter().product());
        let mut values = with_room(sizes.into_iter().fold(channels.len(), usize::saturating_mul))?;
        for channel in channels {
            for plane in sources[0].iter().map(|z| &channel[z * height * width..]) {
                for line in sources[1].iter().map(|y| &plane[y * width..]) {
                    values.extend(sources[2].iter().map(|&x| line[x]));
                }
            }
        }
        Ok(Some(Self { input: values, positions, sizes }))
    }

    /// The indices of the padded input that hold the element of the whole input with this `index`.
    pub fn copies(&self, index: usize) -> Vec<usize> {
        let [depth, height, width] = self.positions.each_ref().map(Vec::len);
        let pixel = [index / width / height % depth, index / width % height, index % width];
        (0..3).fold(vec![index / width / height / depth], |outer, i| {
            let positions = &self.positions[i][pixel[i]];
            outer
                .iter()
                .flat_map(|outer| positions.iter().map(move |position| outer * self.sizes[i] + position))
                .collect()
        })
    }
}

/// The `kept` indices with the padding of an `axis` around them, as far as its windows reach. The axis then has none.
fn padded(kept: &[usize], mode: PaddingMode, axis: &mut Axis) -> Result<Vec<usize>> {
    let end = axis.output.saturating_sub(1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
    let before = std::mem::take(&mut axis.before) as usize;
    let after = (end as usize).saturating_sub(before + kept.len());
    let mut all = with_room(before + kept.len() + after)?;
    match mode {
        _ if kept.is_empty() => (),
        PaddingMode::Reflect => {
            all.extend(kept[1..=before].iter().rev().chain(kept).chain(kept.iter().rev().skip(1).take(after)));
        }
        PaddingMode::Circular => all.extend(kept[kept.len() - before..].iter().chain(kept).chain(&kept[..after])),
        _ => all.extend(repeat_n(&kept[0], before).chain(kept).chain(repeat_n(&kept[kept.len() - 1], after))),
    }
    Ok(all)
}

fn with_room<E>(len: usize) -> Result<Vec<E>> {
    let mut values = Vec::new();
    let too_large = |_| Error::Unsupported(format!("the reference has no room for a padded input of {len} elements"));
    values.try_reserve_exact(len).map_err(too_large)?;
    Ok(values)
}
