"""The parts that the benchmarks of a training round share."""
