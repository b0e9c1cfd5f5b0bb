//! The builder's PTX runs in plain cust, with rust-cuda's way of passing slices.

use cust::prelude::*;

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_ported_kernel_runs_in_cust() {
    // The driver's compiler runs on the stack of the thread that loads a module.
    std::thread::Builder::new().stack_size(64 << 20).spawn(load_and_run).unwrap().join().unwrap().unwrap();
}

fn load_and_run() -> cust::error::CudaResult<()> {
    let _context = cust::quick_init()?;
    let (module, stream) =
        (Module::from_ptx(warpweft_own_kernels::PTX, &[])?, Stream::new(StreamFlags::NON_BLOCKING, None)?);
    let (a, b, c) = ([3.0f32, 5.0].as_dbuf()?, [4.0f32, 12.0].as_dbuf()?, [0.0f32; 2].as_dbuf()?);
    // SAFETY: each thread writes its own element, in bounds.
    unsafe {
        launch!(module.hypotenuses<<<1, 32, 0, stream>>>(a.as_device_ptr(), a.len(), b.as_device_ptr(), b.len(), c.as_device_ptr()))?;
    }
    stream.synchronize()?;
    assert_eq!(c.as_host_vec()?, [5.0, 13.0]);
    Ok(())
}
