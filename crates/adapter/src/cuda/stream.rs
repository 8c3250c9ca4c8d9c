//! Names a stream.

/// A raw stream of a device's primary context.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stream {
    pub device: i32,
    pub raw: usize,
}

impl Stream {
    /// DLPack's name for the legacy default stream, which is also the driver's.
    pub const LEGACY: usize = 1;
    const PER_THREAD: usize = 2;

    /// The per-thread default stream means another stream on each thread. All of them are in
    /// step with the legacy one, which therefore stands in.
    pub fn new(device: i32, raw: usize) -> Self {
        match raw {
            0..=Self::PER_THREAD => Self::legacy(device),
            _ => Self { device, raw },
        }
    }

    pub fn legacy(device: i32) -> Self {
        let raw = Self::LEGACY;
        Self { device, raw }
    }

    /// `stream` if it belongs to `device`, or else that device's legacy stream.
    pub fn on(device: i32, stream: Option<Self>) -> Self {
        let stream = stream.filter(|stream| stream.device == device);
        stream.unwrap_or(Self::legacy(device))
    }
}
