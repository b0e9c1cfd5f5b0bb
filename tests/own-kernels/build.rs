//! Compiles the kernels as a user's build script would.

fn main() {
    let ptx = warpweft_builder::CudaBuilder::new("kernels").build().unwrap();
    println!("cargo::rustc-env=KERNELS_PTX={}", ptx.display());
}
