//! The kernels that read a caller's sparse pattern, and analyse it.

use core::any::TypeId;

use crate::ops::sparse::analysis::{ForEach, Maximum, census, cover, cut, import, rows, scan, sort};

rows! { TypeId;
    analysis_import = import::Import;
    analysis_scan = scan::Scan;
    analysis_sort = sort::SortPass;
    analysis_is_unsorted = Maximum<rows::IsUnsorted>;
    analysis_starts = ForEach<rows::FindStarts>;
    analysis_permute = ForEach<rows::Permute>;
    analysis_longest = Maximum<rows::Longest>;
    analysis_count_segments = ForEach<cut::Cutter>;
    analysis_rank_segments = ForEach<cut::RankSegments>;
    analysis_segments = ForEach<cut::ListSegments>;
    analysis_pieces = ForEach<cut::ListPieces>;
    analysis_first_slots = ForEach<cut::ListFirstSlots>;
    analysis_tally = ForEach<census::Tally>;
    analysis_cells = ForEach<census::ListCells>;
    analysis_mark = ForEach<cover::Marks>;
    analysis_count_bits = ForEach<cover::CountBits>;
    analysis_fill = ForEach<cover::Fill>;
    analysis_claim = ForEach<cover::Cover>;
    analysis_is_shuffled = Maximum<cover::IsShuffled>;
    analysis_words = ForEach<cover::ListWords>;
    analysis_masks = ForEach<cover::ListMasks>;
    analysis_mark_others = ForEach<cover::MarkOthers>;
    analysis_others = ForEach<cover::ListOthers>;
}
