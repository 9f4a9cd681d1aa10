//! NumPy's `default_rng(seed).integers(bound)`, whose draws are constants of V4.1's Engram.

/// PCG64: a 128-bit linear congruential generator with the XSL RR output.
pub(super) struct DefaultRng {
    state: u128,
    increment: u128,
}

impl DefaultRng {
    pub(super) fn new(seed: u32) -> Self {
        let words = seed_sequence(seed);
        // Each half is a little-endian pair of words, and the high half comes first.
        let number =
            |at: usize| [1, 0, 3, 2].iter().fold(0, |high, word| high << 32 | u128::from(words[at + word]));
        let increment = number(4) << 1 | 1;
        let mut generator = Self { state: increment.wrapping_add(number(0)), increment };
        generator.word();
        generator
    }

    fn word(&mut self) -> u64 {
        const MULTIPLIER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;
        self.state = self.state.wrapping_mul(MULTIPLIER).wrapping_add(self.increment);
        ((self.state >> 64) as u64 ^ self.state as u64).rotate_right((self.state >> 122) as u32)
    }

    /// A draw by Lemire's method. NumPy takes another path unless `bound` exceeds 2³².
    pub(super) fn below(&mut self, bound: u64) -> u64 {
        loop {
            let product = u128::from(self.word()) * u128::from(bound);
            if product as u64 >= bound.wrapping_neg() % bound {
                return (product >> 64) as u64;
            }
        }
    }
}

/// The first words of `SeedSequence(seed)`.
fn seed_sequence(seed: u32) -> [u32; 8] {
    let hasher = |mut constant: u32, factor: u32| {
        move |word: u32| {
            let before = constant;
            constant = constant.wrapping_mul(factor);
            let product = (word ^ before).wrapping_mul(constant);
            product ^ product >> 16
        }
    };
    let mut hash = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed, 0, 0, 0].map(&mut hash);
    for source in 0..pool.len() {
        for target in (0..pool.len()).filter(|&target| target != source) {
            let mixed = pool[target]
                .wrapping_mul(0xca01_f9dd)
                .wrapping_sub(hash(pool[source]).wrapping_mul(0x4973_f715));
            pool[target] = mixed ^ mixed >> 16;
        }
    }
    let mut hash = hasher(0x8b51_f9dd, 0x58f3_8ded);
    std::array::from_fn(|index| hash(pool[index % pool.len()]))
}
