//! Finds where each branch reconverges: at its immediate post-dominator, wherever that is laid out.

use crate::kernel::{Op, Pc, Step};

/// The steps that can follow each step. The index `steps.len()` stands for having exited, or left a routine.
fn successors(steps: &[Step]) -> Vec<Vec<usize>> {
    let of = |(pc, step): (usize, &Step)| {
        let mut next = match &step.op {
            Op::Branch(branch) => branch.targets.iter().map(|&target| target as usize).collect(),
            // Lanes that exit under a guard block nobody, so they do not move the reconvergence point.
            Op::Exit | Op::Return | Op::Trap | Op::FailAssertion(_) if step.guard.is_none() => {
                vec![steps.len()]
            }
            _ => return vec![pc + 1],
        };
        next.extend(step.guard.map(|_| pc + 1));
        next
    };
    steps.iter().enumerate().map(of).collect()
}

/// The steps from which the exit can be reached, in post-order of a search backwards from it.
fn backward_post_order(successors: &[Vec<usize>]) -> Vec<usize> {
    let exit = successors.len();
    let mut predecessors = vec![Vec::new(); exit + 1];
    for (pc, next) in successors.iter().enumerate() {
        next.iter().for_each(|&next| predecessors[next].push(pc));
    }
    let mut order = Vec::new();
    let mut stack = vec![exit];
    let mut seen = vec![false; exit + 1];
    while let Some(&top) = stack.last() {
        match predecessors[top].pop() {
            Some(pc) if !std::mem::replace(&mut seen[pc], true) => stack.push(pc),
            Some(_) => {}
            None => order.extend(stack.pop()),
        }
    }
    order
}

/// Fills in every branch's `join` and every step's `may_join`, by the iteration of Cooper, Harvey and Kennedy.
pub(super) fn assign(steps: &mut [Step]) {
    const UNKNOWN: usize = usize::MAX;
    let exit = steps.len();
    let successors = successors(steps);
    let order = backward_post_order(&successors);
    let mut rank = vec![0; exit + 1];
    order.iter().enumerate().for_each(|(position, &pc)| rank[pc] = position);

    let mut dominator = vec![UNKNOWN; exit + 1];
    dominator[exit] = exit;
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for &pc in order.iter().rev().skip(1) {
            let known = successors[pc].iter().copied().filter(|&next| dominator[next] != UNKNOWN);
            let common = known.reduce(|mut a, mut b| {
                while a != b {
                    if rank[a] < rank[b] { a = dominator[a] } else { b = dominator[b] }
                }
                a
            });
            let common = common.unwrap_or(UNKNOWN);
            changed |= std::mem::replace(&mut dominator[pc], common) != common;
        }
    }
    for (pc, &join) in dominator[..exit].iter().enumerate() {
        let join = match &mut steps[pc] {
            Step { op: Op::Branch(branch), .. } => {
                branch.join = (join < exit).then_some(join as Pc);
                join
            }
            Step { op: Op::Call(_), .. } => pc + 1,
            // The lanes that skip such a step wait after it for those that it holds.
            Step {
                guard: Some(_),
                op: Op::Matrix(_) | Op::Collective(_) | Op::Barrier(_) | Op::Wait(_),
                ..
            } => pc + 1,
            _ => continue,
        };
        if let Some(step) = steps.get_mut(join) {
            step.may_join = true;
        }
    }
}
