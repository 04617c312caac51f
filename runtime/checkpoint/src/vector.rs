//! Reads any vector of the graph.

use plimsoll_ir::{Vector, tensor_name};

use crate::grid::{Float, Place, widen};
use crate::random::Random;
use crate::{Error, Result, Weights};

impl Weights {
    /// One layer's and one expert's numbers, with the vector's offset added.
    pub fn vector(&self, vector: &Vector, layer: usize, expert: usize) -> Result<Vec<f32>> {
        let name = tensor_name(&vector.name, layer, expert);
        let place = Place::new(&name, vector.part, vector.length, expert)?;
        let is_gain = name.contains("norm") && !name.ends_with("bias");
        let centre = if is_gain { 1.0 - vector.offset } else { 0.0 };
        let all = self.flat(&name, place, place.part.outputs as usize, (centre, 0.1))?;
        // Adding zero would change the sign of a negative zero.
        let shifted = |value: f32| if vector.offset == 0.0 { value } else { value + vector.offset };
        Ok((0..vector.length as usize).map(|row| shifted(all[place.output(row)])).collect())
    }

    /// The expert's `count` floats, in whatever dimensions they are stored.
    pub(crate) fn flat(
        &self,
        name: &str,
        place: Place,
        count: usize,
        random_range: (f32, f32),
    ) -> Result<Vec<f32>> {
        let mut out = vec![0.0; count];
        if let Some(seed) = self.seed {
            Random::new(seed, name).fill(place.expert, random_range, &mut out, widen);
            return Ok(out);
        }
        let (found, needed) = (&self.tensor(name)?.shape, place.shape(&[count]));
        let fits = found.iter().product::<usize>() == needed.iter().product::<usize>()
            && (place.part.experts.is_none() || found.first() == needed.first());
        let tensor = self.find(name, if fits { found } else { &needed })?;
        let bytes = self.share(tensor, place, 1);
        Float::of(name, tensor.dtype)?.read(bytes.bytes(), &mut out, widen, |value| value);
        finite(name, out)
    }
}

/// A NaN that reaches only a choice of experts or of keys would change answers and fail none.
pub(crate) fn finite(name: &str, values: Vec<f32>) -> Result<Vec<f32>> {
    match values.iter().all(|value| value.is_finite()) {
        true => Ok(values),
        false => Err(Error::NotFinite(name.into())),
    }
}
