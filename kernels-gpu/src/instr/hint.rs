//! Hints to the compiler.

/// The same value, at no cost, but LLVM cannot see how it came about.
///
/// LLVM takes registers to be free. It regroups sums so that each term that stays the same over a loop has its own, and
/// gives each that grows steadily a counter. This keeps a sum grouped as it is written.
#[inline(always)]
pub fn opaque(value: u32) -> u32 {
    pure! { gpu: reg32, "mov.b32 {out}, {v};", v = in(reg32) value; emulator: value }
}

/// [`opaque`] for each word of a value. Words that are never used leave no code.
///
/// LLVM moves what two branches both compute up to before either, where it holds a register over all that lies between.
/// Given this copy of the parameters, a rare branch has nothing in common with the others.
#[inline(always)]
pub fn opaque_copy<T: bytemuck::Pod>(mut value: T) -> T {
    let words: &mut [u32] = bytemuck::cast_slice_mut(core::slice::from_mut(&mut value));
    for i in 0..size_of::<T>() / size_of::<u32>() {
        words[i] = opaque(words[i]);
    }
    value
}
