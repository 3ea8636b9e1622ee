//! Pinned buffers that take turns, on a stream of their own. The host fills one while others are copied, and the
//! device goes on computing with what came before.

use std::sync::Arc;

use cudarc::driver::CudaEvent;
use rayon::prelude::*;

use super::{DriverError, Gpu, Staging, Stream};
use crate::{Error, Result};

const BUFFERS: usize = 8;
/// Pinning memory is slow, so a buffer starts small, and grows when it first has to.
const SIZES: [usize; 2] = [256 << 10, 16 << 20];
/// The bytes that one thread fills at a time.
const SHARE: usize = 1 << 20;

struct Buffer {
    staging: Staging,
    /// Recorded once the computing stream has taken what it wants from the device's side.
    taken: CudaEvent,
}

pub struct Uploads {
    computing: Arc<Stream>,
    copying: Arc<Stream>,
    buffers: [Option<Buffer>; BUFFERS],
}

/// Is given the place of a piece's first byte, its length, and the buffer that holds it.
type Take<'a> = &'a dyn Fn(usize, usize, &Staging) -> Result<()>;

impl Uploads {
    pub fn new(gpu: &Gpu, computing: &Arc<Stream>) -> std::result::Result<Self, DriverError> {
        Ok(Self { computing: computing.clone(), copying: gpu.stream()?, buffers: Default::default() })
    }

    /// Sends `count` values of type `T`, which `fill` writes from some value on. `take` queues each piece's use on
    /// the computing stream.
    pub fn send<T: bytemuck::Pod + Send>(
        &mut self,
        count: usize,
        fill: impl Fn(usize, &mut [T]) -> std::result::Result<(), String> + Sync,
        take: Take,
    ) -> Result<()> {
        let (all, size) = (count * size_of::<T>(), size_of::<T>());
        for start in (0..all).step_by(SIZES[1]) {
            let len = SIZES[1].min(all - start);
            let (computing, copying) = (self.computing.clone(), self.copying.clone());
            let Buffer { staging, taken } = self.next(len)?;
            let shares = staging.host()?[..len].par_chunks_mut(SHARE).enumerate();
            let fill = |(at, bytes)| fill((start + at * SHARE) / size, bytemuck::cast_slice_mut(bytes));
            shares.try_for_each(fill).map_err(Error::Read)?;
            copying.wait(taken)?;
            staging.upload(len)?;
            computing.wait(staging.fence()?)?;
            take(start, len, staging)?;
            taken.record(&computing)?;
        }
        Ok(())
    }

    /// The buffer that was used longest ago, with room for `len` bytes.
    fn next(&mut self, len: usize) -> std::result::Result<&mut Buffer, DriverError> {
        self.buffers.rotate_left(1);
        let place = &mut self.buffers[0];
        if let Some(small) = place.as_ref().filter(|buffer| buffer.staging.size() < len) {
            small.taken.synchronize()?;
            *place = None;
        }
        match place {
            Some(buffer) => Ok(buffer),
            None => {
                let staging = Staging::new(self.copying.clone(), SIZES[usize::from(len > SIZES[0])])?;
                Ok(place.insert(Buffer { staging, taken: self.copying.context().new_event(None)? }))
            }
        }
    }
}

impl Drop for Uploads {
    fn drop(&mut self) {
        // A buffer waits only for its own stream before it is freed.
        _ = self.computing.synchronize();
    }
}
