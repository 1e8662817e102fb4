"""The code that runs inside a sandbox. The host sends it over stdin at each start.

It imports nothing of the host. The supervisor (PID 1) uses the standard library alone, so that it
stays small enough to outlive the kernel; `worker` and what it imports run in the kernel's process.
"""
