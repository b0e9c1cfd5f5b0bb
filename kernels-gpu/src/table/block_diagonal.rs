//! The copy between a grouped filter and the block-diagonal filter of merged groups, by whether it is of bytes.

use crate::ops::conv::block_diagonal::BlockDiagonal;

rows! { bool;
    block_diagonal = BlockDiagonal<false>;
    block_diagonal_bytes = BlockDiagonal<true>;
}
