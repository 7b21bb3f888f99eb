"""Timing kernels: `plan` reads a sweep file, `worker` times, `ncu` reads the profiler, and `measure` joins them."""
