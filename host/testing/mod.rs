//! The tests that need this crate's insides, and what they share.

mod both;
mod conformance;
pub(crate) mod tour;

pub(crate) use self::both::on_both_back_ends;
