//! The allocator.

use mimalloc::sys::{mi_option_arena_max_object_size, mi_option_arena_reserve};
use rlimit::Resource;

/// Replay makes and drops large tensors all the time. The C library returns each to the kernel, and faulting the
/// pages in again takes as long as the arithmetic.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const CAPPED_ARENA_KIB: std::ffi::c_long = 32 << 10;

/// mimalloc takes address space a gibibyte at a time and never returns it. Under `ulimit -v`, as some clusters set,
/// that would end the process with half of its allowance unused. Call this before anything is allocated.
pub fn fit_address_space() {
    if [Resource::AS, Resource::DATA].iter().any(|it| it.get_soft().is_ok_and(|cap| cap != rlimit::INFINITY)) {
        mimalloc::option_set(mi_option_arena_reserve, CAPPED_ARENA_KIB);
        mimalloc::option_set(mi_option_arena_max_object_size, CAPPED_ARENA_KIB / 2);
    }
}
