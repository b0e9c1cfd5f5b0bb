//! Main loops and epilogues, which operations put together.

pub mod activation;
pub mod epilogue;
