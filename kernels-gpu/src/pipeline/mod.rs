//! Main loops and epilogues, which operations put together.

pub mod activation;
pub mod consumers;
pub mod destination;
pub mod drain;
pub mod epilogue;
pub mod reader;
pub mod repair;
pub mod ring;
pub mod sample;
pub mod values;
