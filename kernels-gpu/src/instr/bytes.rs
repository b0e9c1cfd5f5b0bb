//! Instructions on the four bytes of a word, of which the first is the lowest.

/// The bytes that the four hexadecimal digits of `selector` name: 0 to 3 are those of `low`, and 4 to 7 those of `high`.
#[inline(always)]
pub fn permute(low: u32, high: u32, selector: u32) -> u32 {
    pure! {
        gpu: reg32, "prmt.b32 {out}, {l}, {h}, {s};", l = in(reg32) low, h = in(reg32) high, s = in(reg32) selector;
        emulator: isa::permute(low, high, selector)
    }
}

/// `acc` plus the dot product of the bytes of `a`, which may be unsigned, and the signed bytes of `b`. It wraps (`dp4a`).
#[inline(always)]
pub fn dot(is_unsigned: bool, a: u32, b: u32, acc: i32) -> i32 {
    if is_unsigned {
        pure! {
            gpu: reg32, "dp4a.u32.s32 {out}, {a}, {b}, {c};", a = in(reg32) a, b = in(reg32) b, c = in(reg32) acc;
            emulator: isa::dp4a([isa::Format::U8, isa::Format::I8], a, b, acc)
        }
    } else {
        pure! {
            gpu: reg32, "dp4a.s32.s32 {out}, {a}, {b}, {c};", a = in(reg32) a, b = in(reg32) b, c = in(reg32) acc;
            emulator: isa::dp4a([isa::Format::I8; 2], a, b, acc)
        }
    }
}

/// The nearest i8 or u8 to each value, ties to even and saturating. A NaN becomes 0 (`sm_75`).
///
/// From `sm_80` on, ptxas makes two instructions of these six.
#[inline(always)]
pub fn pack_integers(is_unsigned: bool, values: [f32; 4]) -> u32 {
    let round = |x: f32| -> i32 {
        pure! { gpu: reg32, "cvt.rni.s32.f32 {out}, {x};", x = in(reg32) x; emulator: isa::round_to_i32(x) }
    };
    // Shifts `rest` up by the two new bytes.
    let push = |rest: u32, [low, high]: [i32; 2]| -> u32 {
        if is_unsigned {
            pure! {
                gpu: reg32, "cvt.pack.sat.u8.s32.b32 {out}, {h}, {l}, {r};",
                    h = in(reg32) high, l = in(reg32) low, r = in(reg32) rest;
                emulator: isa::pack_saturated(isa::Format::U8, low, high, rest)
            }
        } else {
            pure! {
                gpu: reg32, "cvt.pack.sat.s8.s32.b32 {out}, {h}, {l}, {r};",
                    h = in(reg32) high, l = in(reg32) low, r = in(reg32) rest;
                emulator: isa::pack_saturated(isa::Format::I8, low, high, rest)
            }
        }
    };
    push(push(0, [round(values[2]), round(values[3])]), [round(values[0]), round(values[1])])
}

/// The nearest E4M3 or E5M2 to each value, ties to even. Infinities saturate too, and a NaN stays one (`sm_89`).
///
/// ptxas makes two instructions of these three.
#[inline(always)]
pub fn pack_fp8(is_e5m2: bool, [a, b, c, d]: [f32; 4]) -> u32 {
    macro_rules! pack {
        ($cvt:literal, $format:ident) => {
            pure! {
                gpu: reg32, concat!("{{ .reg .b16 l, h; ", $cvt, " l, {b}, {a}; ", $cvt, " h, {d}, {c}; mov.b32 {out}, {{l, h}}; }}"),
                    a = in(reg32) a, b = in(reg32) b, c = in(reg32) c, d = in(reg32) d;
                emulator: bytemuck::cast([[a, b], [c, d]].map(|[low, high]| isa::pack_fp8(isa::Format::$format, low, high)))
            }
        };
    }
    if is_e5m2 { pack!("cvt.rn.satfinite.e5m2x2.f32", E5m2) } else { pack!("cvt.rn.satfinite.e4m3x2.f32", E4m3) }
}

/// Two E4M3 or E5M2 as f16, packed into one word (`sm_89`).
#[inline(always)]
pub fn widen_fp8(is_e5m2: bool, pair: u16) -> u32 {
    if is_e5m2 {
        pure! { gpu: reg32, "cvt.rn.f16x2.e5m2x2 {out}, {p};", p = in(reg16) pair; emulator: isa::widen_fp8(isa::Format::E5m2, pair) }
    } else {
        pure! { gpu: reg32, "cvt.rn.f16x2.e4m3x2 {out}, {p};", p = in(reg16) pair; emulator: isa::widen_fp8(isa::Format::E4m3, pair) }
    }
}
