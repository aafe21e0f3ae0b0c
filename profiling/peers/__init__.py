"""Other projects' code, as peers for benchmarks and as oracles for tests."""
