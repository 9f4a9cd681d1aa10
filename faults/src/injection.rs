//! The hook that applies a fault's edits to probed values, and passes everything on to the judge's probe.

use std::cell::RefCell;

use anyhow::Result;
use dsconform_reference::{Chosen, Error, Hook, Origin, Point, Probe, Tensor, TopK};

use crate::fault::{Edit, Fault};
use crate::site::{NotHere, Scene, Seen, Site, matches};

impl Fault {
    /// Runs `compute`, and applies this fault's edits to values and top-k selections before `probe` sees them.
    pub fn injected<T>(
        &self,
        scene: &Scene,
        probe: &Probe,
        compute: impl FnOnce(&Probe) -> dsconform_reference::Result<T>,
    ) -> dsconform_reference::Result<(T, Seen)> {
        let hook = Injected { edits: self.edits, scene, probe, seen: RefCell::default() };
        Ok((compute(&Probe::new(&hook))?, hook.seen.into_inner()))
    }
}

struct Injected<'a> {
    edits: &'a [Edit],
    scene: &'a Scene<'a>,
    probe: &'a Probe<'a>,
    seen: RefCell<Seen>,
}

fn or_unchanged<T>(edited: Result<T>, unchanged: T) -> dsconform_reference::Result<T> {
    match edited {
        Err(error) if error.is::<NotHere>() => Ok(unchanged),
        edited => edited.map_err(|error| Error::Msg(format!("{error:#}"))),
    }
}

impl Hook for Injected<'_> {
    fn value(&self, point: Point<'_>, mut value: Tensor) -> dsconform_reference::Result<Tensor> {
        let name = self.seen.borrow_mut().arrive(self.scene.scope, point.name);
        for edit in self.edits {
            if let Edit::Value(ending, edit) = edit
                && matches(&name, ending)
            {
                let site = Site { point, scene: self.scene, seen: &self.seen.borrow() };
                value = or_unchanged(edit(&site, value.clone()), value)?;
            }
        }
        let probe = if point.wide { &self.probe.wide() } else { self.probe };
        let value = probe.visit(point.name, point.origin, value)?;
        self.seen.borrow_mut().keep(name, value.clone());
        Ok(value)
    }

    fn choice(&self, top_k: TopK<'_>, mut chosen: Chosen) -> dsconform_reference::Result<Chosen> {
        let general = self.seen.borrow_mut().arrive(self.scene.scope, top_k.name);
        for edit in self.edits {
            if let Edit::Choice(ending, edit) = edit
                && matches(&general, ending)
            {
                let point = Point { name: top_k.name, origin: Origin::Given, wide: false };
                let site = Site { point, scene: self.scene, seen: &self.seen.borrow() };
                chosen = or_unchanged(edit(&site, top_k.ranking, chosen.clone()), chosen)?;
            }
        }
        let chosen = self.probe.choose(top_k.name, top_k.ranking, top_k.groups, chosen)?;
        self.seen.borrow_mut().chosen.clone_from(&chosen);
        Ok(chosen)
    }
}
