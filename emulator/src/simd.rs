//! Picks the host's widest vector instructions at run time.

/// Calls `work`, which must be `#[inline(always)]`, compiled for the best instruction set that the host has.
///
/// A closure handed straight to pulp is called through an `FnOnce` shim, which is not always inlined and then
/// stays at the baseline instruction set. An `FnMut` is called directly.
#[inline(always)]
pub(crate) fn widest<T>(work: impl FnMut() -> T) -> T {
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
