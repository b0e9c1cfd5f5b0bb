//! Main loops and epilogues, which operations put together.

pub mod activation;
pub mod destination;
pub mod drain;
pub mod epilogue;
pub mod ring;
