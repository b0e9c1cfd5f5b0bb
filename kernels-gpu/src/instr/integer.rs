//! Integer arithmetic that Rust's operators do not reliably reach.

/// `a × b / 2^(32 + shift)`, rounded down, for a `shift` under 32.
///
/// Written with operators, it widens one factor and masks the shift, and the optimiser holds both in registers.
#[inline(always)]
pub fn shifted_high_product(a: u32, b: u32, shift: u32) -> u32 {
    cfg_select! {
        // SAFETY: arithmetic on registers.
        target_arch = "nvptx64" => unsafe {
            asm_value!(reg32: u32, "{{ .reg .b32 t; mul.hi.u32 t, {a}, {b}; shr.u32 {out}, t, {s}; }}",
                a = in(reg32) a, b = in(reg32) b, s = in(reg32) shift, options(pure, nomem))
        },
        _ => ((u64::from(a) * u64::from(b)) >> (32 + shift)) as u32,
    }
}
