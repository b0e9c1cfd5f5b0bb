//! Exchanges among the lanes of a warp.

use std::array;

use crate::{
    fault::require,
    machine::{LANES, collective, require_capability, uniform},
};

/// `bar.warp.sync`.
pub fn sync_warp() {
    uniform("bar.warp.sync", (), |machine| machine.warp().syncs += 1);
}

/// `shfl.sync.idx`.
pub fn shuffle(value: u32, source: u32) -> u32 {
    exchange("shfl.sync.idx", value, source, |_, source| source)
}

/// `shfl.sync.bfly`.
pub fn shuffle_xor(value: u32, mask: u32) -> u32 {
    exchange("shfl.sync.bfly", value, mask, |lane, mask| lane ^ mask)
}

/// Gives each lane the value of lane `source(lane, operand % 32)`.
fn exchange(instruction: &'static str, value: u32, operand: u32, source: fn(usize, usize) -> usize) -> u32 {
    collective(instruction, [value, operand], |machine, operands| {
        let live = machine.warp().live;
        array::from_fn(|lane| {
            let source = source(lane, operands[lane][1] as usize % LANES);
            if live >> lane & 1 == 0 {
                return operands[lane][0];
            }
            machine.as_lane(lane, |_| {
                require!(
                    live >> source & 1 == 1,
                    Divergence,
                    "shuffles from lane {source}, which has exited: a whole warp must reach each shuffle or reduction"
                );
            });
            operands[source][0]
        })
    })
}

/// `vote.sync.ballot`.
pub fn ballot(vote: bool) -> u32 {
    collective("vote.sync.ballot", u32::from(vote), |machine, votes| {
        [votes.iter().rfold(0, |bits, vote| bits << 1 | vote & 1) & machine.warp().live; LANES]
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
