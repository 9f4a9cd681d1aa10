//! A point of a domain: one value for every axis and feature.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dsconform_tensor::{DType, Setting};

use super::{ABSENT, Domain};

/// An axis or a feature, by its index in the domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Coordinate {
    /// Its value is a size.
    Axis(usize),
    /// Its value is an index into the feature's values.
    Feature(usize),
}

/// A shape and a set of features. Asking for a name that the domain lacks is a bug, and panics.
#[derive(Clone)]
pub struct Point {
    /// The domain that it lies in.
    pub domain: Arc<Domain>,
    sizes: Vec<usize>,
    choices: Vec<usize>,
}

impl Domain {
    /// Features, and then axes.
    pub(crate) fn coordinates(&self) -> impl Iterator<Item = Coordinate> + use<> {
        (0..self.features.len()).map(Coordinate::Feature).chain((0..self.axes.len()).map(Coordinate::Axis))
    }

    pub(crate) fn name_of(&self, coordinate: Coordinate) -> &'static str {
        match coordinate {
            Coordinate::Axis(index) => self.axes[index].name,
            Coordinate::Feature(index) => self.features[index].name,
        }
    }

    pub(crate) fn coordinate(&self, name: &str) -> Option<Coordinate> {
        self.coordinates().find(|&own| self.name_of(own) == name)
    }

    /// Parses assignments such as `length=32768,cache=e4m3`.
    pub(crate) fn parse(&self, text: &str) -> Result<Vec<(Coordinate, usize)>> {
        let assignment = |part: &str| {
            let (name, value) =
                part.split_once('=').with_context(|| format!("write NAME=VALUE, not `{part}`"))?;
            let name = name.trim();
            let value = value.trim();
            let coordinate = self.coordinate(&name.to_ascii_lowercase()).with_context(|| {
                let names = Vec::from_iter(self.coordinates().map(|own| self.name_of(own)));
                format!("there is no `{name}`; the names are {}", names.join(", "))
            })?;
            let value = self.parse_value(coordinate, value).with_context(|| format!("`{name}={value}`"))?;
            Ok((coordinate, value))
        };
        text.split(',').filter(|part| !part.trim().is_empty()).map(assignment).collect()
    }

    /// Parses the `needs` of one of the domain's own axes or far dimensions.
    pub(crate) fn needed(&self, needs: &str) -> Vec<(Coordinate, usize)> {
        self.parse(needs).expect("`needs` names values of its own domain")
    }

    fn parse_value(&self, coordinate: Coordinate, text: &str) -> Result<usize> {
        match coordinate {
            Coordinate::Axis(index) => {
                let axis = self.axes[index];
                let size = text.replace('_', "").parse::<usize>().ok();
                let least = if axis.small.contains(&0) { 0 } else { axis.step };
                let most = 16 * axis.most;
                let size = size.filter(|size| (least..=most).contains(size));
                let size = size.with_context(|| format!("give a whole number from {least} to {most}"))?;
                ensure!(size.is_multiple_of(axis.step), "give a multiple of {}", axis.step);
                Ok(size)
            }
            Coordinate::Feature(index) => {
                let values = self.features[index].values;
                let as_type = text.parse().map(DType::short_name);
                let is_meant = |own: &&str| {
                    own.eq_ignore_ascii_case(text)
                        || as_type.as_ref().is_ok_and(|name| name == own)
                        || own.parse::<f64>().is_ok_and(|number| text.parse() == Ok(number))
                };
                values
                    .iter()
                    .position(is_meant)
                    .with_context(|| format!("the values are {}", values.join(", ")))
            }
        }
    }
}

impl Point {
    /// The point with the cheapest sizes and the default features.
    pub(crate) fn origin(domain: Domain) -> Self {
        let sizes = domain.axes.iter().map(|axis| axis.small[0]).collect();
        let choices = vec![0; domain.features.len()];
        Self { domain: Arc::new(domain), sizes, choices }
    }

    pub(crate) fn get(&self, coordinate: Coordinate) -> usize {
        match coordinate {
            Coordinate::Axis(index) => self.sizes[index],
            Coordinate::Feature(index) => self.choices[index],
        }
    }

    /// A copy with these `values` changed.
    pub(crate) fn with(&self, values: &[(Coordinate, usize)]) -> Self {
        let mut other = self.clone();
        for &(coordinate, value) in values {
            match coordinate {
                Coordinate::Axis(index) => other.sizes[index] = value,
                Coordinate::Feature(index) => other.choices[index] = value,
            }
        }
        other
    }

    /// All of its values, which identify it within its domain.
    pub(crate) fn key(&self) -> Vec<usize> {
        [&self.sizes[..], &self.choices].concat()
    }

    /// The value of an axis.
    pub(crate) fn size(&self, name: &str) -> usize {
        self.sizes
            [self.domain.axes.iter().position(|axis| axis.name == name).expect("the domain has the axis")]
    }

    /// The value of a feature, if the domain has it.
    pub(crate) fn feature(&self, name: &str) -> Option<&'static str> {
        let index = self.domain.features.iter().position(|feature| feature.name == name)?;
        Some(self.domain.features[index].values[self.choices[index]])
    }

    pub(crate) fn text(&self, name: &str) -> &'static str {
        self.feature(name).expect("the domain has the feature")
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        matches!(self.text(name), "yes" | "true")
    }

    /// The activation type.
    pub(crate) fn dtype(&self) -> DType {
        self.text("dtype").parse().expect("the feature's values are types")
    }

    pub(crate) fn number(&self, name: &str) -> f64 {
        self.text(name).parse().expect("the feature's values are numbers")
    }

    /// Maps the feature's n-th value to the n-th of `options`.
    pub(crate) fn pick<T: Clone>(&self, name: &str, options: &[T]) -> T {
        options[self.get(self.domain.coordinate(name).expect("the domain has the feature"))].clone()
    }

    /// The features that are settings of the call.
    pub(crate) fn settings(&self) -> impl Iterator<Item = (&'static str, Setting)> {
        let features =
            self.domain.features.iter().zip(&self.choices).filter(|(feature, _)| feature.is_setting);
        features.filter_map(|(feature, &choice)| {
            let text = Some(feature.values[choice]).filter(|&text| text != ABSENT)?;
            let typed = text.parse().map(Setting::Flag).ok().or(text.parse().map(Setting::Count).ok());
            Some((feature.name, typed.or(text.parse().map(Setting::Number).ok()).unwrap_or(text.into())))
        })
    }
}

/// Writes its sizes and its non-default features in the syntax of `--shape`.
impl std::fmt::Display for Point {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sizes =
            self.domain.axes.iter().zip(&self.sizes).map(|(axis, size)| format!("{}={size}", axis.name));
        let features = self.domain.features.iter().zip(&self.choices).filter(|&(_, &choice)| choice > 0);
        let features =
            features.map(|(feature, &choice)| format!("{}={}", feature.name, feature.values[choice]));
        formatter.write_str(&Vec::from_iter(sizes.chain(features)).join(","))
    }
}

impl std::fmt::Debug for Point {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{self}")
    }
}
