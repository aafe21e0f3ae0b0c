"""Sessions, their queues and pages, and who runs next. No tensors, no I/O and no clock. Internal."""
