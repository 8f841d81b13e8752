//! Tunes the C library's allocator for streaming.
#![allow(unsafe_code)]

/// More than an HTTP/2 connection has in flight.
const KEPT_BYTES: libc::c_int = 8 << 20;
/// Setting the other limit freezes this one, which would otherwise rise by itself above the size of our buffers.
const SMALLEST_MAPPED_BYTES: libc::c_int = 2 << 20;

/// The frames of an HTTP/2 body are freed in bursts. By default glibc then gives their memory back to the kernel, and
/// the next frames cost a page fault for every 4 KiB.
pub(crate) fn keep_freed_memory() {
    // SAFETY: these calls take no pointer, and glibc changes its settings under its own lock. If one fails, the
    // default stays.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_BYTES);
        libc::mallopt(libc::M_MMAP_THRESHOLD, SMALLEST_MAPPED_BYTES);
    }
}
