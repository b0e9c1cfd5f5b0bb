use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::Device;
use crate::backend::launch::Region;
use crate::testing::on_both_back_ends;

on_both_back_ends!(random_copies_are_exact_and_leave_the_gaps);

/// A job's description, with a source that starts `offset` bytes into its buffer.
#[derive(Debug)]
struct Case {
    size: u64,
    offset: u64,
    row: Row,
    outer: Vec<Axis>,
}

impl Case {
    fn random(sizes: &[u64], random: &mut Rng) -> Self {
        let size = *random.choice(sizes).unwrap();
        // Most sizes are multiples of this, so that wide loads have their turn.
        let unit = random.choice([1, 2, 4, 8]).unwrap();
        let (mut sizes, mut budget) = (Vec::new(), 12_000);
        for _ in 0..random.usize(1..=AXES + 1) {
            let most = random.choice([3, 9, 70, 700]).unwrap();
            let size = random.u64(1..=most).next_multiple_of(unit).min(budget).max(1);
            sizes.push(size);
            budget /= size;
        }
        random.shuffle(&mut sizes);

        let (mut from, mut stride) = (vec![0; sizes.len()], random.choice([1, 1, 1, 1, 2]).unwrap());
        let mut order: Vec<usize> = (0..sizes.len()).collect();
        random.shuffle(&mut order);
        for &axis in &order {
            from[axis] = if random.u32(..12) == 0 { random.u64(..3) } else { stride };
            stride = stride * sizes[axis] + random.choice([0, 0, 0, 1, unit]).unwrap();
        }
        let vector = VECTOR_BYTES / size;
        let padded = sizes[0].next_multiple_of(vector) + random.choice([0, 0, 0, 2 * vector]).unwrap();
        if random.bool() {
            random.shuffle(&mut order);
        }
        let (mut outer, mut to) = (Vec::new(), padded);
        for axis in order.into_iter().filter(|&axis| axis > 0) {
            to += random.choice([0, 0, 0, vector]).unwrap();
            outer.push(Axis { size: sizes[axis], from: from[axis], to });
            to *= sizes[axis];
        }
        random.shuffle(&mut outer);
        let offset = random.choice([0, 0, 0, size, 8]).unwrap();
        Self { size, offset, row: Row { length: sizes[0], stride: from[0], padded }, outer }
    }

    fn job(&self) -> Option<Job> {
        Job::new(self.size as u32, if self.offset == 0 { 16 } else { self.offset }, self.row, &self.outer)
    }

    /// A source of random bits, and what a destination of ones then holds.
    fn data(&self, random: &mut Rng) -> [Vec<u8>; 2] {
        let mut starts = vec![[0, 0]];
        for axis in &self.outer {
            let moved = |[from, to]: [u64; 2]| (0..axis.size).map(move |i| [from + i * axis.from, to + i * axis.to]);
            starts = starts.into_iter().flat_map(moved).collect();
        }
        let (Row { length, stride, padded }, last) = (self.row, starts[starts.len() - 1]);
        let bytes = |elements: u64| (elements * self.size) as usize;
        let mut source = vec![0; self.offset as usize + bytes(last[0] + (length - 1) * stride + 1)];
        random.fill(&mut source);
        let mut expected = vec![0xff; bytes(last[1] + padded)];
        for [from, to] in starts {
            expected[bytes(to)..][..bytes(padded)].fill(0);
            for i in 0..length {
                let element = &source[self.offset as usize + bytes(from + i * stride)..][..bytes(1)];
                expected[bytes(to + i)..][..bytes(1)].copy_from_slice(element);
            }
        }
        [source, expected]
    }
}

fn random_copies_are_exact_and_leave_the_gaps(device: &Device) {
    let (stream, mut variants) = (device.stream().unwrap(), BTreeSet::new());
    for seed in 0..550 {
        let random = &mut Rng::with_seed(seed);
        let sizes: &[u64] = if seed < 400 { &[2, 2, 4, 8] } else { &[1] };
        let cases: Vec<_> = (0..random.u32(1..=2)).map(|_| Case::random(sizes, random)).collect();
        let jobs: Vec<_> = cases.iter().map(|case| case.job().unwrap()).collect();
        variants.extend(jobs.iter().map(|job| job.for_kernel().0).map(|job| (job.group_rows, job.load_bytes)));

        let (mut regions, mut buffers, mut sources, mut repack) = (Vec::new(), Vec::new(), [0; 2], Repack::default());
        for (i, case) in cases.iter().enumerate() {
            let [source, expected] = case.data(random);
            let [from, to] = [&source, &vec![0xff; expected.len()]].map(|bytes| stream.upload(bytes).unwrap());
            let (address, bytes) = (from.address() + case.offset, source.len() as u64 - case.offset);
            regions.push(Region { name: "source", address, bytes, writable: false });
            regions.push(to.region("copy", true));
            (sources[i], repack.copies[i]) = (address, Some(("source", jobs[i].clone(), to.address())));
            buffers.push((from, to, expected));
        }
        let queue = &Queue::new(device.backend(), stream.as_raw(), &regions).unwrap();
        // SAFETY: the buffers were sized for the jobs, and the downloads wait for the launch.
        unsafe { repack.enqueue(queue, sources, 0) }.unwrap();
        for (case, (_, to, expected)) in cases.iter().zip(&buffers) {
            assert!(stream.download(to).unwrap() == *expected, "seed {seed}: {case:?}");
        }
    }
    let all = [(0, 1), (0, 2), (0, 4), (0, 8), (0, 16), (1, 1), (1, 2), (1, 4), (1, 8), (4, 1), (4, 2), (4, 4)];
    assert_eq!(variants, BTreeSet::from(all), "the rows in a row group, and the bytes in a load");
}

#[test]
fn only_the_kernels_counts_limit_a_job() {
    let planes = |images: u64, channels: u64, pixels: u64| {
        let outer = [(pixels, 1, channels), (images, channels * pixels, channels * pixels)];
        let row = Row { length: channels, stride: pixels, padded: channels };
        Job::new(2, 16, row, &outer.map(|(size, from, to)| Axis { size, from, to }))
    };
    assert_eq!(planes(1 << 10, 1 << 8, 1 << 20).unwrap().for_kernel().1, 1 << 25);
    assert!(planes(1 << 11, 8, 1 << 20).is_none());
    assert!(planes(1, 1 << 31, 2).is_none());
    assert!(planes(1, 1 << 20, 1 << 30).is_none());
}
