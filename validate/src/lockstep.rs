//! Replicas on threads of their own, which meet at each matrix so that it is read once for all of them.
//!
//! Their choices are frozen, so they ask for the same matrices in the same order.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use dsconform_reference::{Error, Linear, Result, Tensor, Weights};

/// Runs `replica(index, weights)` on `count` threads.
///
/// Their GEMMs run on rayon's pool, so a caller that is itself a task of that pool can deadlock.
pub(crate) fn in_lockstep<T: Send>(
    weights: &dyn Weights,
    count: usize,
    replica: impl Fn(usize, &dyn Weights) -> anyhow::Result<T> + Sync,
) -> anyhow::Result<Vec<T>> {
    // With one for each core, a core would idle whenever its replica waits for a GEMM.
    let free_turns = 2 * rayon::current_num_threads();
    let round = Round { requests: vec![None; count], answers: vec![None; count], closed: None, free_turns };
    let rendezvous = Rendezvous { round: Mutex::new(round), changed: Condvar::new() };
    std::thread::scope(|scope| {
        let rendezvous = &rendezvous;
        let replica = &replica;
        let spawn = |index| {
            scope.spawn(move || {
                rendezvous.take_turn(rendezvous.lock(), |_| true);
                let own = ReplicaWeights { rendezvous, index, weights };
                replica(index, &own).inspect_err(|error| rendezvous.close(format!("{error:#}")))
            })
        };
        let threads = Vec::from_iter((0..count).map(spawn));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

struct Rendezvous {
    round: Mutex<Round>,
    changed: Condvar,
}

struct Round {
    /// Each replica's request, once it has arrived: the rows to multiply, or `None` to read the matrix itself.
    requests: Vec<Option<Option<Tensor>>>,
    answers: Vec<Option<Tensor>>,
    /// Why no further round can complete.
    closed: Option<String>,
    /// How many more replicas may compute now. Those that wait hold no temporaries.
    free_turns: usize,
}

impl Rendezvous {
    fn lock(&self) -> MutexGuard<'_, Round> {
        self.round.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until `is_ready` and a turn is free, and takes it.
    fn take_turn(&self, round: MutexGuard<Round>, is_ready: impl Fn(&Round) -> bool) {
        let is_waiting = |round: &mut Round| round.free_turns == 0 || !is_ready(round);
        self.changed.wait_while(round, is_waiting).unwrap_or_else(PoisonError::into_inner).free_turns -= 1;
    }

    fn close(&self, reason: String) {
        self.lock().closed.get_or_insert(reason);
        self.changed.notify_all();
    }
}

struct ReplicaWeights<'a> {
    rendezvous: &'a Rendezvous,
    index: usize,
    weights: &'a dyn Weights,
}

/// A replica that leaves, even by a panic, must not keep the others waiting.
impl Drop for ReplicaWeights<'_> {
    fn drop(&mut self) {
        self.rendezvous.lock().free_turns += 1;
        self.rendezvous.close("the replicas fell out of step".to_owned());
    }
}

impl ReplicaWeights<'_> {
    /// Waits for every replica. The last to arrive runs `serve`, which gives an answer for each.
    fn meet(
        &self,
        request: Option<Tensor>,
        serve: impl FnOnce(Vec<Tensor>, usize) -> Result<Vec<Tensor>>,
    ) -> Result<Tensor> {
        let mut round = self.rendezvous.lock();
        round.requests[self.index] = Some(request);
        if round.requests.iter().all(Option::is_some) {
            let requests = round.requests.iter_mut().filter_map(|request| request.take()?).collect();
            round.answers = serve(requests, round.answers.len())?.into_iter().map(Some).collect();
        }
        round.free_turns += 1;
        self.rendezvous.changed.notify_all();
        self.rendezvous
            .take_turn(round, |round| round.answers[self.index].is_some() || round.closed.is_some());
        let mut round = self.rendezvous.lock();
        round.answers[self.index].take().ok_or_else(|| Error::Msg(round.closed.clone().unwrap_or_default()))
    }
}

impl Weights for ReplicaWeights<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.weights.tensor(name)
    }

    fn linear(&self, name: &str) -> Result<Arc<dyn Linear + '_>> {
        Ok(Arc::new(SharedMatrix { replica: self, matrix: self.weights.linear(name)? }))
    }
}

struct SharedMatrix<'a> {
    replica: &'a ReplicaWeights<'a>,
    matrix: Arc<dyn Linear + 'a>,
}

impl Linear for SharedMatrix<'_> {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.replica.meet(Some(x.clone()), |inputs, _| {
            let all = self.matrix.apply(&Tensor::cat(&inputs, 0)?)?;
            let mut end = 0;
            let own_rows = |input: &Tensor| {
                let count = input.dim(0)?;
                end += count;
                all.narrow(0, end - count, count)
            };
            inputs.iter().map(own_rows).collect()
        })
    }

    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        // Reading one embedding row costs less than waiting for the other replicas.
        if rows.len() == 1 {
            return self.matrix.rows(rows);
        }
        self.replica.meet(None, |_, replicas| Ok(vec![self.matrix.rows(rows)?; replicas]))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use dsconform_reference::math::{tensor, values};

    use super::*;

    fn doubling() -> BTreeMap<String, Tensor> {
        BTreeMap::from([("w".to_owned(), tensor(vec![2.0], (1, 1)).unwrap())])
    }

    #[test]
    fn each_replica_gets_its_own_rows_back() {
        let results = in_lockstep(&doubling(), 5, |index, weights| {
            let matrix = weights.linear("w")?;
            let x = tensor(vec![index as f64; 1 + index], (1 + index, 1))?;
            Ok(values(&matrix.apply(&matrix.apply(&x)?)?)?)
        });
        assert_eq!(results.unwrap(), Vec::from_iter((0..5).map(|index| vec![4.0 * index as f64; 1 + index])));
    }

    #[test]
    fn one_failure_ends_them_all_with_its_cause() {
        let result = in_lockstep(&doubling(), 4, |index, weights| {
            anyhow::ensure!(index != 2, "the disk is gone");
            Ok(weights.linear("w")?.apply(&tensor(vec![1.0], (1, 1))?)?)
        });
        assert!(result.unwrap_err().to_string().contains("the disk is gone"));
    }
}
