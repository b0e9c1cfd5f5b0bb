//! Running one test on both back ends.

/// For each `fn name(&Device)`, stamps the tests `name::emulator` and `name::gpu`. The latter is skipped unless asked
/// for.
macro_rules! on_both_back_ends {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            #[cfg(feature = "emulator")]
            fn emulator() {
                super::$name(&crate::Device::emulated(crate::Arch::Sm90));
            }

            #[test]
            #[ignore = "needs a GPU and the `cuda` feature"]
            fn gpu() {
                super::$name(&crate::Device::cuda(0).unwrap());
            }
        }
    )*};
}
pub(crate) use on_both_back_ends;
