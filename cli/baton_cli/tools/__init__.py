"""The commands of the benchmarks and the planner, which load only when they are asked for."""
