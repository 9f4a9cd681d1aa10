//! Picks the host's widest vector instructions at run time.

/// Evaluates the expression in code that is compiled for the host's best instruction set. Only inlined code benefits.
macro_rules! widest {
    ($body:expr) => {
        crate::simd::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use widest;

/// The implementation of [`widest!`].
///
/// A closure handed straight to pulp is called through an `FnOnce` shim, which is not always inlined and then
/// stays at the baseline instruction set. An `FnMut` is called directly.
#[inline(always)]
pub(crate) fn dispatch<T>(work: impl FnMut() -> T) -> T {
    struct Direct<F>(F);

    impl<T, F: FnMut() -> T> pulp::NullaryFnOnce for Direct<F> {
        type Output = T;

        #[inline(always)]
        fn call(mut self) -> T {
            (self.0)()
        }
    }

    pulp::Arch::new().dispatch(Direct(work))
}
