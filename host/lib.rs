//! Convolution for NVIDIA GPUs, with every kernel written in Rust.
