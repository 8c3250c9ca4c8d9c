//! The choice of how a body runs.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// What the user has asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// A program could tell if a body that XLA does not compile anyway were fused.
    Auto {
        is_compiled: bool,
    },
    Callback,
    Fused,
    Replay,
}

/// What came of trying to fuse or replay a call.
pub enum Outcome {
    Fused,
    Refused(String),
}

impl Route {
    pub fn named(name: &str, is_compiled: bool) -> PyResult<Self> {
        match name {
            "auto" => Ok(Self::Auto { is_compiled }),
            "callback" => Ok(Self::Callback),
            "fused" => Ok(Self::Fused),
            "replay" => Ok(Self::Replay),
            _ => Err(PyValueError::new_err(format!("crossgrad: there is no route {name:?}."))),
        }
    }

    pub fn may_fuse(self) -> bool {
        matches!(self, Self::Fused | Self::Auto { is_compiled: true })
    }

    /// The route that a call takes, and why `auto` did not fuse it.
    pub fn taken(self, outcome: Option<&Outcome>) -> (&'static str, Option<&str>) {
        let why = match (self, outcome) {
            (Self::Fused, _) | (_, Some(Outcome::Fused)) => return ("fused", None),
            (Self::Callback, _) => return ("callback", None),
            (_, Some(Outcome::Refused(cause))) => cause,
            (Self::Replay, None) => return ("replay", None),
            (Self::Auto { is_compiled: true }, None) => {
                "the caller neither compiles through XLA nor is exporting"
            }
            (Self::Auto { is_compiled: false }, None) => {
                "XLA does not compile the body, or it has rules, effects or declared results"
            }
        };
        ("callback", Some(why))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_auto_has_a_reason() {
        let (auto, refused) = (Route::Auto { is_compiled: true }, Outcome::Refused("why".into()));
        assert_eq!(auto.taken(Some(&refused)), ("callback", Some("why")));
        assert_eq!(auto.taken(Some(&Outcome::Fused)), ("fused", None));
        assert!(auto.taken(None).1.is_some_and(|why| why.contains("caller")));
        assert_eq!(Route::Callback.taken(None), ("callback", None));
        assert!(!Route::Auto { is_compiled: false }.may_fuse());
    }
}
