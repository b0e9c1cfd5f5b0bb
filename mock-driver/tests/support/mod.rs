//! What the tests on the mock share.

/// Calls one of the mock's functions that take one word.
pub fn call<A, R>(name: &str, argument: A) -> R {
    // SAFETY: the mock is loaded already, and each caller names the function's types.
    unsafe {
        libloading::Library::new("libcuda.so.1").unwrap().get::<extern "system" fn(A) -> R>(name.as_bytes()).unwrap()(
            argument,
        )
    }
}
