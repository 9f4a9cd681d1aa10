//! A candidate's timer, for calls in the operation's own conventions.

use std::time::Duration;

use dsconform_kernels::KernelError;
use dsconform_tensor::Call;

use crate::conventions::Conventions;
use crate::{Signature, Timed, Timer};

pub(crate) struct InConventions<'a> {
    /// It takes calls in the candidate's conventions.
    pub timer: Timer<'a>,
    pub conventions: &'a Conventions,
    pub signature: &'a Signature,
}

impl Timed for InConventions<'_> {
    fn time(&mut self, calls: u64) -> Result<Duration, KernelError> {
        self.timer.time(calls)
    }

    fn finish(&mut self, call: &mut Call) -> Result<(), KernelError> {
        let given = self.conventions.adapt(self.signature, call)?;
        let mut finished = given.clone();
        self.timer.finish(&mut finished)?;
        self.conventions.restore(self.signature, [&given, &finished], call)
    }

    fn caveat(&self) -> Option<&'static str> {
        self.timer.caveat()
    }
}
