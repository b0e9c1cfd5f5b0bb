//! A checking model of an NVIDIA GPU.
#![allow(missing_docs, unused, clippy::missing_safety_doc)]
mod fault;
pub mod tensor_map;
pub use fault::{Fault, FaultKind};
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    pub name: &'a str,
    pub kernel: unsafe fn(&[u8]),
    pub params: &'a [u8],
    pub blocks: u32,
    pub threads: u32,
    pub cluster: u32,
    pub shared_bytes: u32,
    pub overlaps_predecessor: bool,
    pub regions: &'a [Region],
}
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub name: &'static str,
    pub address: u64,
    pub bytes: u64,
    pub writable: bool,
}
#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    pub capability: u32,
    pub shared_bytes_per_block: u32,
    pub seed: u64,
}
impl Gpu {
    pub unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), Fault> {
        todo!()
    }
}
pub mod isa {
    pub enum Format {
        Bf16,
        F16,
    }
    pub fn cluster_rank() -> u32 {
        todo!()
    }
    pub fn sync_cluster() {
        todo!()
    }
    pub fn fma_f32(a: f32, b: f32, c: f32) -> f32 {
        todo!()
    }
    pub fn fma_f64(a: f64, b: f64, c: f64) -> f64 {
        todo!()
    }
    pub fn exp2_approx(a: f32) -> f32 {
        todo!()
    }
    pub fn reciprocal_approx(a: f32) -> f32 {
        todo!()
    }
    pub fn pack_f16(a: f32, b: f32) -> u32 {
        todo!()
    }
    pub fn pack_bf16(a: f32, b: f32) -> u32 {
        todo!()
    }
    pub fn load_global<T>(a: u64) -> T {
        todo!()
    }
    pub fn load_global_constant<T>(a: u64) -> T {
        todo!()
    }
    pub fn store_global<T>(a: u64, v: T) {
        todo!()
    }
    pub fn prefetch_global(a: u64) {
        todo!()
    }
    pub fn mbarrier_init(a: u32, b: u32) {
        todo!()
    }
    pub fn mbarrier_arrive(a: u32) {
        todo!()
    }
    pub fn mbarrier_arrive_in_block(a: u32, b: u32) {
        todo!()
    }
    pub fn mbarrier_arrive_expecting(a: u32, b: u32) {
        todo!()
    }
    pub fn mbarrier_wait(a: u32, b: u32) {
        todo!()
    }
    pub fn fence_mbarrier_init() {
        todo!()
    }
    pub fn shared_base() -> u32 {
        todo!()
    }
    pub fn load_shared<T>(a: u32) -> T {
        todo!()
    }
    pub fn store_shared<T>(a: u32, v: T) {
        todo!()
    }
    pub fn store_matrices(a: u32, v: [u32; 4]) {
        todo!()
    }
    pub fn fence_async_proxy() {
        todo!()
    }
    pub fn thread_idx() -> u32 {
        todo!()
    }
    pub fn block_idx() -> u32 {
        todo!()
    }
    pub fn grid_dim() -> u32 {
        todo!()
    }
    pub fn sync_threads() {
        todo!()
    }
    pub fn barrier_sync(a: u32, b: u32) {
        todo!()
    }
    pub fn barrier_arrive(a: u32, b: u32) {
        todo!()
    }
    pub fn launch_dependents() {
        todo!()
    }
    pub fn wait_for_predecessor() {
        todo!()
    }
    pub fn set_max_registers(a: u32) {
        todo!()
    }
    pub fn prefetch_tensor_map(a: u64) {
        todo!()
    }
    pub fn tma_load_tiled(a: u64, b: u32, c: u32, d: &[i32], e: Option<u16>) {
        todo!()
    }
    pub fn tma_load_im2col(a: u64, b: u32, c: u32, d: &[i32], e: &[u16]) {
        todo!()
    }
    pub fn tma_store_im2col(a: u64, b: u32, d: &[i32]) {
        todo!()
    }
    pub fn tma_commit_stores() {
        todo!()
    }
    pub fn tma_wait_stores_read(a: u32) {
        todo!()
    }
    pub fn sync_warp() {
        todo!()
    }
    pub fn shuffle(a: u32, b: u32) -> u32 {
        todo!()
    }
    pub fn elect_one() -> bool {
        todo!()
    }
    pub fn wgmma(f: Format, s: &mut [f32], a: u64, b: u64, k: bool) -> u64 {
        todo!()
    }
    pub fn wgmma_check_complete(a: u64) {
        todo!()
    }
    pub fn wgmma_fence() {
        todo!()
    }
    pub fn wgmma_commit() {
        todo!()
    }
    pub fn wgmma_wait(a: u32) {
        todo!()
    }
}
