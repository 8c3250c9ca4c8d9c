//! Takes the arrays out of a nested value.

use std::sync::OnceLock;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyList, PyString, PyTuple, PyType};

use crate::array::ingest::describes_memory;
use crate::array::spec::PySpec;
use crate::framework::handle::Framework;
use crate::framework::kinds::{Kind, classify};
use crate::py::objects::{Object, type_name};
use crate::tree::container::{Container, entries, split_builtin, split_custom};
use crate::tree::fault::Fault;
use crate::tree::hashing::mix;
use crate::tree::structure::{Part, Tree};

const MAX_DEPTH: usize = 200;
const MAX_ARRAYS: usize = 1_000_000;
/// Bounds the work on a small value whose containers appear in it over and over.
const MAX_VISITS: usize = 20_000_000;

/// Which leaves count as arrays.
#[derive(Clone, Copy)]
pub enum Take<'a> {
    /// The source's. The target's own and NumPy's pass as they are, if `strays` are allowed.
    Arguments {
        source: &'a Framework,
        target: &'a Framework,
        strays: bool,
    },
    /// The target's, and no other framework's may appear.
    Results(&'a Framework),
    Only(&'a Framework),
    Every,
    /// Every framework's, and whatever else describes memory.
    Memory,
    Specs,
    /// The engine's tracked values, and the arrays that must cross or be guarded for this target.
    Taped(&'a Framework),
    Tracked,
    /// Every leaf but `None`, whether or not it is an array.
    Leaves,
}

impl Take<'_> {
    /// Whether the arrays are on their way to another framework.
    fn crosses(self) -> bool {
        matches!(self, Self::Arguments { .. } | Self::Results(_) | Self::Memory | Self::Taped(_))
    }
}

/// The type of the engine's tracked values, and the fault for one that stands among plain arrays.
static TRACKED: OnceLock<(Py<PyType>, Misplaced)> = OnceLock::new();

type Misplaced = fn(&Object<'_>) -> Fault;

pub fn set_tracked(class: Py<PyType>, misplaced: Misplaced) {
    TRACKED.get_or_init(|| (class, misplaced));
}

fn tracked(value: &Object<'_>) -> Option<Misplaced> {
    let (class, misplaced) = TRACKED.get()?;
    (value.get_type_ptr() == class.as_ptr().cast()).then_some(*misplaced)
}

struct Flattener<'a, 'py> {
    take: Take<'a>,
    parts: Vec<Part>,
    arrays: Vec<Object<'py>>,
    /// The containers being visited, and whether something inside refers back to each.
    ancestors: Vec<(*mut pyo3::ffi::PyObject, bool)>,
    /// How many of them are not built in. Such an object may be a `self`, which holds anything.
    objects: usize,
    visits: usize,
    met_stray: bool,
}

impl Tree {
    pub fn of<'py>(
        value: &Object<'py>,
        take: Take<'_>,
        function: &str,
        root: &str,
    ) -> PyResult<(Self, Vec<Object<'py>>)> {
        let mut flattener = Flattener::new(take);
        flattener.visit(value).map_err(|fault| fault.raise(&format!("{function}: {root}"), "."))?;
        Ok(flattener.finish(value.py()))
    }

    pub fn of_call<'py>(
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
        take: Take<'_>,
        function: &str,
    ) -> PyResult<(Self, Vec<Object<'py>>)> {
        let py = args.py();
        let mut flattener = Flattener::new(take);
        flattener.parts.push(Part::Branch(Container::Call, 2));
        let named = |root| move |fault: Fault| fault.raise(&format!("{function}: {root}"), ".");
        flattener.branch(py, Container::Tuple, args.iter().collect()).map_err(named("args"))?;
        let (keys, values) = entries(kwargs);
        flattener.branch(py, keys, values).map_err(named("kwargs"))?;
        match take {
            // With no array of the source at all, a stray one is a mistake.
            Take::Arguments { source, target, strays: true }
                if flattener.met_stray && flattener.arrays.is_empty() =>
            {
                let strict = Take::Arguments { source, target, strays: false };
                Self::of_call(args, kwargs, strict, function)
            }
            _ => Ok(flattener.finish(py)),
        }
    }
}

impl<'a, 'py> Flattener<'a, 'py> {
    fn new(take: Take<'a>) -> Self {
        Self {
            take,
            parts: Vec::new(),
            arrays: Vec::new(),
            ancestors: Vec::new(),
            objects: 0,
            visits: 0,
            met_stray: false,
        }
    }

    fn visit(&mut self, value: &Object<'py>) -> Result<(), Fault> {
        self.visits += 1;
        if self.visits > MAX_VISITS {
            return Err(too_many());
        }
        if let Some((container, children)) = split_builtin(value) {
            return self.container(value, container, children);
        }
        let taken = match (classify(value)?, self.take) {
            (Kind::Atom | Kind::Number(_), Take::Leaves) => !value.is_none(),
            (Kind::Atom, Take::Memory) => value.is_instance_of::<PyBytes>(),
            (Kind::Array(owner), take) => {
                let taken = self.takes(value, owner.get())?;
                if taken
                    && take.crosses()
                    && let Some(stand_in) = owner.get().arrays.stand_in(value)?
                {
                    return self.visit(&stand_in);
                }
                taken
            }
            (Kind::Number(owner), Take::Results(target)) => owner.get().is(target),
            (Kind::Atom | Kind::Number(_), _) => false,
            (Kind::Other, take) if let Some(misplaced) = tracked(value) => match take {
                Take::Taped(_) | Take::Tracked | Take::Leaves => true,
                _ => return Err(misplaced(value)),
            },
            (Kind::Other, Take::Specs) if value.is_instance_of::<PySpec>() => true,
            (Kind::Other, Take::Memory) if describes_memory(value)? => true,
            (Kind::Other, _) => match split_custom(value)? {
                Some((container, children)) => return self.container(value, container, children),
                None => matches!(self.take, Take::Leaves),
            },
        };
        if taken {
            if self.arrays.len() == MAX_ARRAYS {
                return Err(too_many());
            }
            self.parts.push(Part::Array);
            self.arrays.push(value.clone());
        } else {
            self.parts.push(Part::Static(value.clone().unbind()));
        }
        Ok(())
    }

    fn takes(&mut self, array: &Object<'py>, owner: &Framework) -> Result<bool, Fault> {
        let accepts =
            |side: &Framework| owner.is(side) || (side.profile.takes_numpy && owner.is_numpy());
        let wrong = |role: &str, side: &Framework, remedy: &str| {
            Err(Fault::of::<PyTypeError>(format!(
                "is an array of {} ({}), but the {role} is {}. {remedy}",
                owner.name,
                type_name(array),
                side.name,
            )))
        };
        match self.take {
            Take::Arguments { source: side, .. } | Take::Results(side) if accepts(side) => Ok(true),
            Take::Arguments { .. } if self.objects > 0 => Ok(false),
            Take::Arguments { target, strays: true, .. }
                if owner.is(target) || owner.is_numpy() =>
            {
                self.met_stray = true;
                Ok(false)
            }
            Take::Arguments { source, .. } => {
                wrong("source", source, "Convert it with crossgrad.convert, or change source=")
            }
            Take::Results(_) if owner.is_numpy() => Ok(false),
            Take::Results(target) => {
                wrong("target", target, "Return the target's arrays, or change target=")
            }
            Take::Only(framework) => Ok(owner.is(framework)),
            Take::Every | Take::Memory | Take::Leaves => Ok(true),
            Take::Taped(target) if owner.is(target) => {
                Ok(target.profile.mutable && self.objects == 0)
            }
            Take::Taped(_) => Ok(true),
            Take::Tracked => Ok(false),
            Take::Specs => {
                Err(Fault::of::<PyTypeError>("is an array, not a crossgrad.Spec".into()))
            }
        }
    }

    fn container(
        &mut self,
        value: &Object<'py>,
        container: Container,
        children: Vec<Object<'py>>,
    ) -> Result<(), Fault> {
        let cyclic =
            || Fault::of::<PyValueError>("is cyclic: it contains itself. Break the cycle".into());
        let is_object = matches!(container, Container::Custom { .. });
        if let Some(ancestor) = self.ancestors.iter_mut().find(|(seen, _)| *seen == value.as_ptr())
        {
            // An object may refer to itself, as long as it need not be rebuilt.
            ancestor.1 = true;
            self.parts.push(Part::Static(value.clone().unbind()));
            return if self.objects > 0 { Ok(()) } else { Err(cyclic()) };
        }
        if self.ancestors.len() == MAX_DEPTH {
            let problem = format!("is nested more than {MAX_DEPTH} deep. Flatten it");
            return Err(Fault::of::<PyValueError>(problem));
        }
        let (parts_before, arrays_before) = (self.parts.len(), self.arrays.len());
        self.ancestors.push((value.as_ptr(), false));
        self.objects += usize::from(is_object);
        self.branch(value.py(), container, children)?;
        self.objects -= usize::from(is_object);
        let refers_to_itself = self.ancestors.pop().is_some_and(|(_, flag)| flag);
        if self.arrays.len() == arrays_before {
            self.parts.truncate(parts_before);
            self.parts.push(Part::Static(value.clone().unbind()));
        } else if refers_to_itself {
            return Err(cyclic());
        }
        Ok(())
    }

    fn branch(
        &mut self,
        py: Python<'py>,
        container: Container,
        children: Vec<Object<'py>>,
    ) -> Result<(), Fault> {
        let place = self.parts.len();
        self.parts.push(Part::Array);
        for (i, child) in children.iter().enumerate() {
            self.visit(child).map_err(|fault| fault.inside(py, &container, i))?;
        }
        self.parts[place] = Part::Branch(container, children.len());
        Ok(())
    }

    fn finish(self, py: Python<'py>) -> (Tree, Vec<Object<'py>>) {
        let (mut structure, mut statics) = (0, 0);
        for part in &self.parts {
            match part {
                Part::Array => mix(&mut structure, 1),
                Part::Static(value) => {
                    mix(&mut structure, 2);
                    mix(&mut statics, flavor(value.bind(py)));
                }
                Part::Branch(container, count) => {
                    mix(&mut structure, 3 + count);
                    match container {
                        Container::Call | Container::Tuple => {}
                        Container::List => mix(&mut structure, 0),
                        Container::Dict(keys) => {
                            let hash = |key: &Py<PyAny>| key.bind(py).hash().unwrap_or(0) as usize;
                            keys.iter().for_each(|key| mix(&mut structure, hash(key)));
                        }
                        Container::Custom { class, .. } => {
                            mix(&mut structure, class.as_ptr() as usize)
                        }
                    }
                }
            }
        }
        let tree = Tree {
            parts: self.parts,
            arrays: self.arrays.len(),
            structure,
            flavor: structure ^ statics.rotate_left(17),
        };
        (tree, self.arrays)
    }
}

fn too_many() -> Fault {
    Fault::of::<PyValueError>(format!(
        "is past the limit of {MAX_ARRAYS} arrays and {MAX_VISITS} values in a tree. Stack small \
         values into arrays"
    ))
}

/// Flags, strings and objects choose a body's branches. Numbers and arrays mostly do not.
fn flavor(value: &Object<'_>) -> usize {
    let is_container = value.is_instance_of::<PyTuple>()
        || value.is_instance_of::<PyList>()
        || value.is_instance_of::<PyDict>();
    if value.is_exact_instance_of::<PyBool>() || value.is_exact_instance_of::<PyString>() {
        value.hash().unwrap_or(0) as usize
    } else if !is_container && matches!(classify(value), Ok(Kind::Other)) {
        value.as_ptr() as usize
    } else {
        value.get_type_ptr() as usize
    }
}
