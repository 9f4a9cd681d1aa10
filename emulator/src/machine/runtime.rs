//! The functions that the driver provides: `printf`, and the report of a failed `assert`.

use super::turn::Turn;
use crate::FaultKind;
use crate::kernel::{Assertion, Print, Semantics};
use crate::memory::{Checked, Violation, resolve, violation};
use crate::printing::{Arguments, format};
use crate::registers::{LANES, Mask, Slot, little_endian, members};
use crate::simd::Simd;
use crate::syntax::Space;

/// A longer string is cut.
const MAX_STRING_BYTES: usize = 1 << 16;

/// One thread's memory, which is read with all checks on.
struct Caller<'c, 't, 'a> {
    turn: &'c mut Turn<'t, 'a>,
    lane: usize,
    /// The generic address past the last argument that was read, and how many were.
    next: u64,
    count: u32,
}

impl Caller<'_, '_, '_> {
    fn byte(&mut self, generic: u64) -> Checked<u8> {
        let window =
            [Space::Shared, Space::Local, Space::Param].into_iter().find(|own| own.is_window_of(generic));
        let space = window.unwrap_or(Space::Global);
        let address = match space {
            Space::Global => generic,
            Space::Shared => resolve(Simd::Portable.words([generic as u32; LANES]), 0).to_array()[0].into(),
            _ => (generic as u32).into(),
        };
        let access = self.turn.access(Semantics::default()).by(self.lane);
        let mut byte = [0];
        self.turn.read_outlined(space, &access, address, &mut byte).map(|()| byte[0])
    }

    fn number(&mut self, generic: u64, size: usize) -> Checked<u64> {
        let bytes = (0..size as u64).map(|offset| self.byte(generic.wrapping_add(offset)));
        Ok(little_endian(&bytes.collect::<Checked<Vec<_>>>()?))
    }

    /// A `.param` variable of the call.
    fn parameter(&mut self, local: Slot, size: usize) -> Checked<u64> {
        self.number(Space::Local.window() + u64::from(self.turn.warp.registers.get(local)[self.lane]), size)
    }

    /// The string that a parameter points to. A bad pointer must not hide the assertion that it describes.
    fn text(&mut self, local: Slot) -> String {
        let bytes = self.parameter(local, 8).and_then(|address| self.string(address, None));
        bytes.map_or_else(|_| "?".to_owned(), |bytes| String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl Arguments for Caller<'_, '_, '_> {
    type Error = Box<Violation>;

    fn next(&mut self, size: usize) -> Checked<u64> {
        let start = self.next.wrapping_add(size as u64 - 1) & !(size as u64 - 1);
        self.next = start.wrapping_add(size as u64);
        self.count += 1;
        self.number(start, size)
    }

    fn string(&mut self, address: u64, limit: Option<usize>) -> Checked<Vec<u8>> {
        let offsets = 0..limit.unwrap_or(MAX_STRING_BYTES) as u64;
        let bytes = offsets.map(|offset| self.byte(address.wrapping_add(offset)));
        bytes.take_while(|byte| !matches!(byte, Ok(0))).collect()
    }
}

impl Turn<'_, '_> {
    /// `vprintf`, lane by lane. It returns the number of arguments, or -1 without a format.
    #[inline(never)]
    pub fn print(&mut self, print: &Print, lanes: Mask) -> Checked {
        for lane in members(lanes) {
            let mut caller = Caller { turn: self, lane, next: 0, count: 0 };
            let address = caller.parameter(print.format, 8)?;
            caller.next = caller.parameter(print.arguments, 8)?;
            if address != 0 && !caller.turn.cluster.printed.is_full() {
                let text = format(&caller.string(address, None)?, &mut caller)?;
                caller.turn.cluster.printed.push(&text);
            }
            let returned = if address == 0 { u32::MAX } else { caller.count };
            if let Some(result) = print.result {
                let access = self.access(Semantics::default()).by(lane);
                let address = self.warp.registers.get(result)[lane].into();
                self.write_outlined(Space::Local, &access, address, &returned.to_le_bytes())?;
            }
        }
        Ok(())
    }

    /// `__assertfail`
    #[cold]
    pub fn fail_assertion<T>(&mut self, assertion: &Assertion, lane: usize) -> Checked<T> {
        let mut caller = Caller { turn: self, lane, next: 0, count: 0 };
        let [message, file, function] =
            [assertion.message, assertion.file, assertion.function].map(|local| caller.text(local));
        let line = caller.parameter(assertion.line, 4)?;
        violation(
            FaultKind::Trap,
            lane,
            format!("fails the assertion `{message}` at {file}:{line}, in {function}"),
        )
    }
}
