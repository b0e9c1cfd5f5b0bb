//! Sparse patterns in a captured graph, on a mock that emulates its launches. `test.sh` runs this.

mod support;

use warpweft::{Buffer, Device, Indices, Pattern, Result, Spmm, SpmmOperands, Stream};

use self::support::call;

const ROWS: usize = 300;
const ENTRIES: usize = 1000;

/// Operands whose addresses a graph can hold. Each test has a GPU of its own, as it counts that GPU's memory.
struct Operands {
    stream: Stream,
    indices: [Buffer<u32>; 2],
    ones: Buffer<f32>,
    /// Each row's number of entries, and each column's.
    degrees: [Buffer<f32>; 2],
    workspace: Buffer<u8>,
}

impl Operands {
    fn new(ordinal: usize) -> Self {
        let stream = Device::cuda(ordinal).unwrap().stream().unwrap();
        Self {
            indices: [ENTRIES; 2].map(|len| stream.zeros(len).unwrap()),
            ones: stream.upload(&[1.0; ENTRIES]).unwrap(),
            degrees: [ROWS; 2].map(|len| stream.zeros(len).unwrap()),
            workspace: stream.zeros(1 << 12).unwrap(),
            stream,
        }
    }

    fn pattern(&self, is_trusted: bool) -> Result<Pattern> {
        let given = self.indices.each_ref().map(Indices::from);
        let [rows, columns] = if is_trusted { given.map(Indices::trusted) } else { given };
        Pattern::coo(&self.stream, [ROWS; 2], rows, columns)
    }

    /// Plans and runs the product that gives the degrees on one `side`.
    fn count(&self, pattern: &Pattern, side: usize) -> Result<()> {
        let (spmm, stream) = (Spmm::new(pattern, 1), self.stream.as_raw());
        let plan = if side == 1 { spmm.transposed() } else { spmm }.plan::<f32>(pattern.device())?;
        let mut operands = SpmmOperands::new(self.ones.address(), self.ones.address(), self.degrees[side].address());
        operands.workspace = self.workspace.address();
        assert!(plan.workspace_bytes() <= self.workspace.len());
        // SAFETY: the buffers are long enough, and only this stream uses them.
        unsafe { pattern.track_raw(stream, &plan, || plan.run_raw(stream, &operands)) }
    }

    fn capture<R>(&self, work: impl FnOnce() -> R) -> R {
        call::<_, ()>("mockBeginCapture", self.stream.as_raw().as_ptr());
        let result = work();
        assert_eq!(call::<_, u32>("mockEndCapture", self.stream.as_raw().as_ptr()), 0);
        result
    }

    fn used_bytes(&self) -> usize {
        self.stream.device().release_unused_memory().unwrap();
        self.stream.device().memory_usage().unwrap().used_bytes
    }
}

#[test]
fn each_replay_analyses_the_indices_that_it_finds() {
    let mut operands = Operands::new(0);
    let before = operands.used_bytes();
    // The mock fails a capture in which anything waits for its stream, or memory is freed.
    operands.capture(|| {
        let pattern = operands.pattern(true).unwrap();
        (0..2).for_each(|side| operands.count(&pattern, side).unwrap());
    });

    for moduli in [[3, 299], [ROWS, 1]] {
        let lists = moduli.map(|modulus| Vec::from_iter((0..ENTRIES).map(|entry| (entry * entry % modulus) as u32)));
        (0..2).for_each(|side| operands.stream.upload_into(&lists[side], &mut operands.indices[side]).unwrap());
        assert!(operands.used_bytes() > before);
        call::<_, ()>("mockLaunchGraph", 2usize);
        for (list, degrees) in lists.iter().zip(&operands.degrees) {
            let expected = (0..ROWS as u32).map(|line| list.iter().filter(|&&index| index == line).count() as f32);
            assert_eq!(operands.stream.download(degrees).unwrap(), Vec::from_iter(expected));
        }
    }
    call::<_, ()>("mockDestroyGraph", 0usize);
    assert_eq!(operands.used_bytes(), before);
}

#[test]
fn what_a_graph_cannot_capture_is_refused_and_spares_the_capture() {
    let (operands, other) = (Operands::new(1), Operands::new(1));
    let earlier = operands.pattern(true).unwrap();
    let (inner, plan) = operands.capture(|| {
        let on_host = Indices::from(&[0]).trusted();
        assert!(message(operands.pattern(false)).contains("a graph captures only trusted ones"));
        assert!(message(operands.count(&earlier, 0)).contains("allows only captured runs of earlier plans"));
        assert!(message(Pattern::coo(&operands.stream, [1, 1], on_host, on_host)).contains("a graph cannot capture"));
        // Another stream wrote these.
        let [rows, columns] = other.indices.each_ref().map(|list| Indices::from(list).trusted());
        let inner = Pattern::coo(&operands.stream, [ROWS; 2], rows, columns).unwrap();
        assert!(message(other.count(&inner, 0)).contains("only raw runs in that capture"));
        let plan = Spmm::new(&inner, 1).plan::<f32>(inner.device()).unwrap();
        (inner, plan)
    });

    let (mut output, ones) = (other.stream.zeros(ROWS).unwrap(), &other.ones);
    let in_another = operands.capture(|| operands.count(&inner, 0));
    for refusal in [operands.count(&inner, 1), plan.run(&other.stream, ones, ones, &mut output), in_another] {
        assert!(message(refusal).contains("only raw runs in that capture"));
    }
}

fn message<T>(result: Result<T>) -> String {
    result.err().expect("it should be refused").to_string()
}
