"""`make gpu-check`: the tests and measurements that need a GPU."""
