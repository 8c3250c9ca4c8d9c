//! The algebra of flat operations: a call, its derivatives of any order, and batches of them.
//!
//! Every operation is kept in a normal form in which batches over the call's own inputs sit
//! directly on the call. So all derivatives of a batched call share that call's one run.

/// One flag per input or output.
pub type Mask = Vec<bool>;

/// For each array, a label or none for each axis.
pub type Labels<T> = Vec<Vec<Option<T>>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mode {
    Vjp,
    Jvp,
}

impl Mode {
    /// Orders a pair of (inputs, outputs) as (seeds, results), or back.
    pub fn orient<T>(self, inputs: T, outputs: T) -> (T, T) {
        match self {
            Self::Vjp => (outputs, inputs),
            Self::Jvp => (inputs, outputs),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Step {
    /// The derivative of the marked outputs of the operation so far, with respect to its marked
    /// inputs. It takes all of that operation's inputs, and then its seeds.
    Derive { mode: Mode, inputs: Mask, outputs: Mask },
    /// The operation so far, over the first axis of the marked inputs. They are all seeds.
    Map(Mask),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Recipe {
    /// The call's tracked inputs.
    pub active: Mask,
    /// For each batch of the call, outermost first, the inputs that it maps.
    pub levels: Vec<Mask>,
    pub steps: Vec<Step>,
}

/// An operation over one more batch, and where that batch's axis lies.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Batched {
    pub recipe: Recipe,
    /// `None` for an input that the rows share.
    pub input_axes: Vec<Option<usize>>,
    /// `None` for axis 0 of every result.
    pub result_axes: Option<Vec<usize>>,
}

/// The items whose flag is set.
pub fn marked<T>(items: impl IntoIterator<Item = T>, mask: &[bool]) -> impl Iterator<Item = T> {
    items.into_iter().zip(mask).filter_map(|(item, &flag)| flag.then_some(item))
}

/// The inverse of [`marked`]: one item at each set flag.
pub fn spread<T>(items: impl IntoIterator<Item = T>, mask: &[bool]) -> Vec<Option<T>> {
    let mut items = items.into_iter();
    mask.iter().map(|&flag| if flag { items.next() } else { None }).collect()
}

fn count(mask: &[bool]) -> usize {
    mask.iter().filter(|&&flag| flag).count()
}

fn union(left: &[bool], right: &[bool]) -> Mask {
    left.iter().zip(right).map(|(a, b)| a | b).collect()
}

/// The flags of `mask` that `subset`, which has one flag for each of them, keeps.
fn narrowed(mask: &[bool], subset: &[bool]) -> Mask {
    spread(subset, mask).into_iter().map(|flag| flag == Some(&true)).collect()
}

impl Recipe {
    pub fn call(primals: usize) -> Self {
        Self { active: vec![false; primals], levels: Vec::new(), steps: Vec::new() }
    }

    pub fn primals(&self) -> usize {
        self.active.len()
    }

    /// The number of inputs.
    pub fn arity(&self) -> usize {
        match self.steps.last() {
            None => self.primals(),
            Some(Step::Map(mapped)) => mapped.len(),
            Some(Step::Derive { mode, inputs, outputs }) => {
                inputs.len() + count(mode.orient(inputs, outputs).0)
            }
        }
    }

    /// The number of inputs before the last derivative's seeds.
    pub fn kept(&self) -> usize {
        self.derivatives().last().map_or(self.primals(), |(_, inputs, _)| inputs.len())
    }

    /// The number of results, unless this is the call itself.
    pub fn results(&self) -> Option<usize> {
        let (mode, inputs, outputs) = self.derivatives().last()?;
        Some(count(mode.orient(inputs, outputs).1))
    }

    pub fn order(&self) -> usize {
        self.derivatives().count()
    }

    pub fn derivatives(&self) -> impl Iterator<Item = (Mode, &Mask, &Mask)> {
        self.steps.iter().filter_map(|step| match step {
            Step::Derive { mode, inputs, outputs } => Some((*mode, inputs, outputs)),
            Step::Map(_) => None,
        })
    }

    /// A label for each axis of the operation's inputs and results, from those of its call. An
    /// axis along which seeds are stacked gets `None`.
    pub fn label_axes<T: Clone>(&self, primals: Labels<T>, results: Labels<T>) -> [Labels<T>; 2] {
        self.steps.iter().fold([primals, results], |[mut given, mut results], step| {
            match step {
                Step::Derive { mode, inputs, outputs } => {
                    let of_inputs: Vec<_> = marked(&given, inputs).cloned().collect();
                    let seeds;
                    (seeds, results) = mode.orient(of_inputs, marked(results, outputs).collect());
                    given.extend(seeds);
                }
                Step::Map(mapped) => {
                    marked(&mut given, mapped).chain(&mut results).for_each(|l| l.insert(0, None));
                }
            }
            [given, results]
        })
    }

    /// Tracks the primals among the marked inputs as well.
    #[must_use]
    pub fn tracking(mut self, inputs: &[bool]) -> Self {
        self.active = union(&self.active, inputs);
        self
    }

    #[must_use]
    pub fn derive(mut self, mode: Mode, inputs: &[bool], outputs: &[bool]) -> Self {
        match self.steps.pop() {
            // A derivative is linear in its seeds, so with respect to them alone its derivative
            // is itself or its transpose, and the order does not rise.
            Some(Step::Derive { mode: inner, inputs: wrt, outputs: of })
                if !inputs[..wrt.len()].contains(&true) =>
            {
                let (seeds, results) = inner.orient(&wrt, &of);
                let seeds = narrowed(seeds, &inputs[wrt.len()..]);
                let (wrt, of) = inner.orient(seeds, narrowed(results, outputs));
                let transposed = if inner == Mode::Vjp { Mode::Jvp } else { Mode::Vjp };
                self.derive(if mode == Mode::Jvp { inner } else { transposed }, &wrt, &of)
            }
            // Rows are independent, so with respect to mapped inputs the two steps commute.
            Some(Step::Map(mut mapped)) if marked(&mapped, inputs).all(|&flag| flag) => {
                let mut derived = self.derive(mode, inputs, outputs);
                mapped.truncate(derived.kept());
                mapped.resize(derived.arity(), true);
                derived.steps.push(Step::Map(mapped));
                derived
            }
            last => {
                self.steps.extend(last);
                self.steps.push(Step::Derive {
                    mode,
                    inputs: inputs.to_vec(),
                    outputs: outputs.to_vec(),
                });
                self.tracking(inputs)
            }
        }
    }

    pub fn batched(mut self, mapped: &[bool]) -> Batched {
        let (input_axes, result_axes) =
            if self.steps.is_empty() || mapped[..self.primals()].contains(&true) {
                self.batch_call(self.steps.len(), mapped)
            } else {
                // With all the last seeds mapped, the transpose is again a plain map.
                let mut mapped = mapped[..self.kept()].to_vec();
                mapped.resize(self.arity(), true);
                let axes = mapped.iter().map(|flag| flag.then_some(0)).collect();
                self.steps.push(Step::Map(mapped));
                (axes, None)
            };
        Batched { recipe: self, input_axes, result_axes }
    }

    /// Moves a batch inward, through the first `depth` steps, onto the call.
    fn batch_call(
        &mut self,
        depth: usize,
        mapped: &[bool],
    ) -> (Vec<Option<usize>>, Option<Vec<usize>>) {
        let Some(step) = depth.checked_sub(1).map(|last| self.steps[last].clone()) else {
            // Each row needs its own derivative, so it needs its own copy of a tracked input.
            let level = union(mapped, &self.active);
            let axes = level.iter().map(|flag| flag.then_some(0)).collect();
            self.levels.insert(0, level);
            return (axes, None);
        };
        match step {
            Step::Derive { mode, inputs, outputs } => {
                let (mut axes, results) = self.batch_call(depth - 1, &union(mapped, &inputs));
                let results = results.unwrap_or_else(|| vec![0; outputs.len()]);
                let (seeds, results): (Vec<_>, Vec<_>) = mode.orient(
                    marked(&axes, &inputs).flatten().copied().collect(),
                    marked(results, &outputs).collect(),
                );
                axes.extend(seeds.into_iter().map(Some));
                (axes, Some(results))
            }
            Step::Map(stacked) => {
                let (axes, results) = self.batch_call(depth - 1, mapped);
                let shift = |(axis, flag): (Option<usize>, bool)| Some(axis? + usize::from(flag));
                let results = results.map(|axes| axes.iter().map(|axis| axis + 1).collect());
                (axes.into_iter().zip(stacked).map(shift).collect(), results)
            }
        }
    }
}
