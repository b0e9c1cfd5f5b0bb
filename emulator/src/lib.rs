//! A checking model of an NVIDIA GPU.
