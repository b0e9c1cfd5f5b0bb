//! What `split` makes of a kernel's body.

use warpweft_ptx_builder::split;

/// The statements of the module that is made of a kernel with this body, joined by spaces.
fn processed(body: &str) -> String {
    let marker = "// warpweft: target=80 threads=128 resident_blocks=1 signature=0";
    let assembly = format!(".version 7.0\n.visible .entry k(.param .b8 k_param_0[8])\n{{\n{marker}\n{body}\n}}\n");
    let modules = split(&assembly).expect("the kernel is well formed");
    let body = modules[0].ptx.split_once("\n{\n").and_then(|(_, body)| body.strip_suffix("\n}\n"));
    body.expect("a module has a body").replace('\n', " ")
}

#[test]
fn registers_are_shortened_but_for_the_special_ones() {
    let body = ".reg .b64 %rd<2>; mov.u32 %r1, %tid.x; @%p1 cvt.u64.u16 %rd1, %rs12; mov.u32 %r2, %cluster_ctarank;";
    assert_eq!(
        processed(body),
        ".reg .b64 d<2>; mov.u32 r1,%tid.x; @p1 cvt.u64.u16 d1,h12; mov.u32 r2,%cluster_ctarank;"
    );
}

#[test]
fn each_scratch_scope_becomes_a_register_of_its_own() {
    let body = "{ .reg .b32 tmp; mov.b64 {tmp, %r1}, %rd1; }
        { .reg .b64 t; mul.wide.s32 t, %r1, %r1; add.s64 %rd2, %rd1, t; }
        { .reg .pred p; setp.ne.b32 p, %r1, 0; @!p trap; }
        { .reg .b32 x; mov.u32 x, %tid.x; st.shared::cta.b32 [x+4], x; }";
    let expected = ".reg .b32 t<2>; .reg .b64 u<1>; .reg .pred q<1>; mov.b64 {t0,r1},d1; \
        mul.wide.s32 u0,r1,r1; add.s64 d2,d1,u0; setp.ne.b32 q0,r1,0; @!q0 trap; \
        mov.u32 t1,%tid.x; st.shared::cta.b32 [t1+4],t1;";
    assert_eq!(processed(body), expected);
}

#[test]
fn a_scope_with_a_label_or_several_registers_stays() {
    for scope in [
        "{ .reg .pred p; WAIT: mbarrier.try_wait.parity.b64 p,[0],1; @!p bra WAIT; }",
        "{ .reg .b32 a; .reg .b32 b; mov.b64 {a,b},1; }",
        "{ .reg .b32 a,b; mov.b64 {a,b},1; }",
    ] {
        assert_eq!(processed(scope), scope);
    }
}
