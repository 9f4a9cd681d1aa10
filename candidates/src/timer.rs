//! A candidate's timer, for calls in the operation's own conventions.

use std::time::Duration;

use dsconform_kernels::KernelError;
use dsconform_tensor::Call;

use crate::{Manifest, Signature, Timed, Timer};

pub(crate) struct InConventions<'a> {
    /// It takes calls in the candidate's conventions.
    pub timer: Timer<'a>,
    pub manifest: &'a Manifest,
    pub signature: &'a Signature,
}

impl Timed for InConventions<'_> {
    fn time(&mut self, calls: u64) -> Result<Duration, KernelError> {
        self.timer.time(calls)
    }

    fn finish(&mut self, call: &mut Call) -> Result<(), KernelError> {
        let conventions = &self.manifest.declarations.conventions;
        let given = conventions.adapt(self.signature, call)?;
        let mut finished = given.clone();
        self.timer.finish(&mut finished)?;
        conventions.restore(self.signature, [&given, &finished], call)?;
        self.manifest.allowances().declare(self.signature.dtype(call), &mut call.settings);
        Ok(())
    }

    fn caveat(&self) -> Option<&'static str> {
        self.timer.caveat()
    }
}
