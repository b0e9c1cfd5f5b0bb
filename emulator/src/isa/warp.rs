//! Exchanges among the lanes of a warp.

use std::array;

use crate::{
    fault::require,
    machine::{CHUNK_BYTES, LANES, collective, require_capability, uniform},
};

/// `bar.warp.sync`.
pub fn sync_warp() {
    uniform("bar.warp.sync", (), |_| ());
}

/// `shfl.sync.idx`.
pub fn shuffle(value: u32, source: u32) -> u32 {
    collective("shfl.sync.idx", [value, source % LANES as u32], |machine, operands| {
        let live = machine.warp().live;
        array::from_fn(|lane| {
            if live >> lane & 1 == 0 {
                return 0;
            }
            let [_, source] = operands[lane];
            machine.as_lane(lane, |_| {
                require!(live >> source & 1 == 1, Divergence, "shuffles from lane {source}, which has exited");
            });
            operands[source as usize][0]
        })
    })
}

/// `elect.sync`.
pub fn elect_one() -> bool {
    require_capability("elect.sync", 90);
    let elected = collective("elect.sync", (), |machine, _| {
        let first = machine.warp().live.trailing_zeros() as usize;
        array::from_fn(|lane| u8::from(lane == first))
    });
    elected != 0
}

/// `stmatrix.x4`.
pub fn store_matrices(address: u32, words: [u32; 4]) {
    require_capability("stmatrix", 90);
    let [a, b, c, d] = words;
    collective("stmatrix", [a, b, c, d, address], |machine, operands| {
        machine.require_whole_warp("stmatrix");
        array::from_fn(|lane| {
            let (matrix, row) = (lane / 8, lane % 8);
            let data: [u32; 4] = array::from_fn(|pair| operands[4 * row + pair][matrix]);
            machine.as_lane(lane, |machine| {
                let offset = machine.block().shared.offset(operands[lane][4], CHUNK_BYTES, CHUNK_BYTES);
                machine.write_shared(machine.rank, offset, bytemuck::bytes_of(&data));
            });
        })
    })
}
