//! Mangles good inputs at random.

use std::{
    env,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    time::{Duration, Instant},
};

use sluis_core::hash::mix;
use sluis_lab::FUZZ_VARIABLE;

const MAX_KEPT: usize = 4096;
const MAX_INPUT_BYTES: usize = 8192;

pub struct Random(u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 += 1;
        (mix(self.0) % bound.max(1) as u64) as usize
    }

    fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// A few bytes, a word, or a line.
    fn piece(&mut self, input: &[u8]) -> Range<usize> {
        let at = self.below(input.len() + 1);
        let borders: &[u8] = self.pick::<&[u8]>(&[b"", b"\"' ,=\n", b"\n"]);
        if borders.is_empty() {
            return at..input.len().min(at + self.below(5));
        }
        let start = input[..at].iter().rposition(|byte| borders.contains(byte)).map_or(0, |border| border + 1);
        start..input[at..].iter().position(|byte| borders.contains(byte)).map_or(input.len(), |border| at + border)
    }
}

/// `check` tells whether an input was accepted; those are then mangled further. Without
/// [`FUZZ_VARIABLE`] it gets `quick_runs` inputs, always the same.
pub fn fuzz(
    mut corpus: Vec<Vec<u8>>,
    dictionary: &[&[u8]],
    quick_runs: u64,
    mut check: impl FnMut(&[u8], &mut Random) -> bool,
) {
    let long_run = env::var(FUZZ_VARIABLE)
        .ok()
        .map(|text| text.split(' ').map(|number| number.parse().unwrap()).collect::<Vec<u64>>());
    let (mut random, start, originals) =
        (Random(long_run.as_ref().map_or(0, |run| mix(run[0]) >> 1)), Instant::now(), corpus.len());
    let (mut runs, mut accepted) = (0, 0u64);
    while long_run.as_ref().map_or(runs < quick_runs, |run| start.elapsed() < Duration::from_secs(run[1])) {
        let among = if random.below(3) == 0 { originals } else { corpus.len() };
        let mut input = random.pick(&corpus[..among]).clone();
        for _ in 0..=random.below(3) {
            let (place, other) = (random.piece(&input), random.pick(&corpus));
            let replacement = match random.below(6) {
                0 => Vec::new(),
                1 => place.clone().map(|_| random.below(256) as u8).collect(),
                2 => [&input[place.clone()], b"\n", &other[random.piece(other)]].concat(),
                3 => other[random.piece(other)].to_vec(),
                _ => random.pick(dictionary).to_vec(),
            };
            input.splice(place, replacement);
        }
        input.truncate(MAX_INPUT_BYTES);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| check(&input, &mut random)));
        if outcome.unwrap_or_else(|_| panic!("on the input \"{}\"", input.escape_ascii())) {
            accepted += 1;
            match corpus.len() {
                ..MAX_KEPT => corpus.push(input),
                _ => corpus[originals + random.below(MAX_KEPT - originals)] = input,
            }
        }
        runs += 1;
    }
    println!("{runs} inputs, of which {accepted} were accepted");
    assert!(accepted > 0 && accepted < runs, "the inputs miss one side of the parser");
}
