//! Main loops and epilogues, which operations put together.

pub mod activation;
pub mod consumers;
pub mod destination;
pub mod drain;
pub mod epilogue;
pub mod partials;
pub mod reader;
pub mod repair;
pub mod ring;
pub mod sample;
pub mod values;
pub mod window;
