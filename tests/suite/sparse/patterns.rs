//! Every form of pattern gives the entries that it lists, and a bad one an error that names the place.

use warpweft::{Device, Index, Indices, Pattern, Sddmm, Stream};

use crate::message;
use crate::testing::on_both_back_ends;

on_both_back_ends!(
    every_index_type_is_read_from_the_host_and_the_device,
    blocks_are_listed_one_by_one_and_row_by_row,
    columns_past_the_last_offset_are_never_read,
    a_bad_pattern_is_explained_and_the_device_still_works,
);

/// The row and the column of each entry, read back from a product that encodes them.
fn entries(stream: &Stream, pattern: &Pattern) -> Vec<[u32; 2]> {
    let [rows, columns] = pattern.shape();
    let a: Vec<_> = (0..rows).flat_map(|row| [row as f32, 1.0]).collect();
    let b: Vec<_> = (0..columns).flat_map(|column| [1000.0, column as f32]).collect();
    let (a, b, mut values) =
        (stream.upload(&a).unwrap(), stream.upload(&b).unwrap(), stream.zeros(pattern.len()).unwrap());
    Sddmm::new(pattern, 2).plan::<f32>(stream.device()).unwrap().run(stream, &a, &b, &mut values).unwrap();
    stream.download(&values).unwrap().into_iter().map(|value| [value as u32 / 1000, value as u32 % 1000]).collect()
}

fn every_index_type_is_read_from_the_host_and_the_device(device: &Device) {
    fn run<I: Index + From<u8>>(stream: &Stream) {
        // Empty rows at both ends and within, columns out of order, and a repeat.
        let expected = [[1, 4], [1, 0], [4, 2], [4, 2], [4, 3], [5, 1]];
        let offsets = [0, 0, 2, 2, 2, 5, 6, 6].map(I::from);
        let [rows, columns] = [0, 1].map(|i| expected.map(|entry| I::from(entry[i] as u8)));
        let (on_offsets, on_columns) = (stream.upload(&offsets).unwrap(), stream.upload(&columns).unwrap());
        // SAFETY: the upload has ended, and the buffer outlives the call.
        let raw = unsafe { Indices::from_raw::<I>(on_columns.address(), columns.len()) };
        for pattern in [
            Pattern::csr(stream, [7, 5], &offsets, &columns),
            Pattern::csr(stream, [7, 5], &on_offsets, &on_columns),
            Pattern::coo(stream, [7, 5], &rows, raw),
        ] {
            assert_eq!(entries(stream, &pattern.unwrap()), expected);
        }
    }

    let stream = device.stream().unwrap();
    [run::<i32>, run::<u32>, run::<i64>, run::<u64>, run::<usize>].into_iter().for_each(|run| run(&stream));
}

fn blocks_are_listed_one_by_one_and_row_by_row(device: &Device) {
    let stream = device.stream().unwrap();
    for [height, width] in [[2, 3], [16, 16], [64, 32]] {
        let pattern =
            Pattern::blocks(&stream, [3 * height, 4 * width], [height, width], &[0, 2, 2, 3], &[3, 0, 1]).unwrap();
        let block = |[down, across]: [usize; 2]| {
            (0..height * width).map(move |i| [down * height + i / width, across * width + i % width].map(|i| i as u32))
        };
        assert_eq!(
            entries(&stream, &pattern),
            [[0, 3], [0, 0], [2, 1]].into_iter().flat_map(block).collect::<Vec<_>>()
        );
    }
}

fn columns_past_the_last_offset_are_never_read(device: &Device) {
    let stream = device.stream().unwrap();
    let pattern = Pattern::csr(&stream, [3, 5], &[0, 3, 4, 7], &[0, 1, 4, 2, 0, 3, 4, 99, 99, 99, 99, 99]).unwrap();
    assert_eq!(entries(&stream, &pattern), [[0, 0], [0, 1], [0, 4], [1, 2], [2, 0], [2, 3], [2, 4]]);
}

fn a_bad_pattern_is_explained_and_the_device_still_works(device: &Device) {
    let stream = device.stream().unwrap();
    let csr = |offsets: &[i64], columns: &[i32]| Pattern::csr(&stream, [3, 5], offsets, columns);
    for (result, expected) in [
        (csr(&[0, 3, 4, 7], &[0, 1, 4, 2, 99, 3, 77]), "entry 4 has column 99, but the matrix has 5 columns"),
        (csr(&[0, 1, 1, 1], &[-1]), "entry 0 has column -1, but the matrix has 5 columns"),
        (csr(&[1, 1, 1, 1], &[0]), "the first offset is 1, but must be 0"),
        (csr(&[0, 2, 1, 2], &[0, 0]), "offset 2 is 1, less than the 2 before it"),
        (csr(&[0, -4, 1, 2], &[0, 0]), "offset 1 is -4, less than the 0 before it"),
        (csr(&[0, 1, 2, 1 << 40], &[0, 0]), "offset 3 is 1099511627776, but there are only 2 column indices"),
        (csr(&[0, 0, 0], &[]), "there are 3 offsets, but 3 rows need 4"),
        (Pattern::blocks(&stream, [4, 6], [2, 3], &[0, 0], &[0]), "there are 2 offsets, but 2 rows of blocks need 3"),
        (Pattern::csr(&stream, [0, 5], &[3], &[0, 0, 0]), "the first offset is 3, but must be 0"),
        (Pattern::coo(&stream, [3, 5], &[0, 1u64 << 32], &[0, 0]), "entry 1 has row 4294967296"),
        (Pattern::coo(&stream, [0, 0], &[0], &[0]), "entry 0 has row 0, but the matrix has 0 rows"),
        (Pattern::coo(&stream, [3, 5], &[0, 1], &[0]), "there are 2 row indices, but 1 column indices"),
        (Pattern::coo(&stream, [1 << 31, 5], &[0], &[0]), "a side is at most 2147483647"),
        (
            Pattern::blocks(&stream, [4, 6], [2, 4], &[0, 0, 0], &[0]),
            "blocks of [2, 4] do not divide a matrix of [4, 6]",
        ),
        (
            Pattern::blocks(&stream, [4, 6], [2, 3], &[0, 1, 1], &[2]),
            "block 0 has column 2, but the matrix has 2 columns of blocks",
        ),
        (Pattern::blocks(&stream, [2, 1 << 30], [2, 1 << 30], &[0, 2], &[0, 0]), "stand for 4294967296 entries"),
    ] {
        let message = message(result);
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(entries(&stream, &csr(&[0, 0, 1, 1], &[4]).unwrap()), [[1, 4]]);
}
